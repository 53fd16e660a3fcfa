"""The keys that published checkpoints have, which ports read and transformers 5 does not save."""

_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}


def _marks(kinds, kind):
    return [int(each == kind) for each in kinds]


def _layers(c, kind):
    return [n + 1 for n, each in enumerate(c.layer_types) if each == kind]


def _mimo(c):
    full, sliding = (c.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    return {
        **_ROUTER,
        **{key: full[key] for key in ("rope_theta", "partial_rotary_factor")},
        "swa_rope_theta": sliding["rope_theta"],
        "hybrid_layer_pattern": _marks(c.layer_types, "sliding_attention"),
        "moe_layer_freq": _marks(c.mlp_layer_types, "sparse"),
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": c.sliding_window,
        "n_shared_experts": None,
        "layernorm_epsilon": c.rms_norm_eps,
        "swa_num_attention_heads": c.num_attention_heads,
        "swa_num_key_value_heads": 2 * c.num_key_value_heads,
        "swa_head_dim": c.head_dim,
        "swa_v_head_dim": c.v_head_dim,
    }


def _gemma3(c):
    full, sliding = (c.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    return {**_rope(full), "rope_local_base_freq": sliding["rope_theta"]}


def _gemma4(c):
    return {"global_head_dim": c.per_layer_config[c.layer_types.index("full_attention")].head_dim}


_OF_FAMILY = {
    "afmoe": lambda c: {"route_norm": True},
    "apertus": lambda c: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "bailing_hybrid": lambda c: {"group_norm_size": 1},
    "deepseek_v3": lambda c: _ROUTER,
    "exaone": lambda c: {"num_layers": c.num_hidden_layers, "layer_norm_epsilon": c.rms_norm_eps},
    "exaone4": lambda c: {"sliding_window_pattern": "LLLG"},
    "exaone_moe": lambda c: {"is_moe_layer": _marks(c.mlp_layer_types, "sparse")},
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
    "gemma4_unified_text": lambda c: {**_gemma4(c), "hidden_size_per_layer_input": 0},
    "glm_moe_dsa": lambda c: _ROUTER,
    "gpt2": lambda c: {"n_ctx": c.n_positions},
    "gpt_bigcode": lambda c: {"n_inner": 4 * c.n_embd},
    "gpt_neox": lambda c: {
        "rotary_emb_base": c.rope_parameters["rope_theta"],
        "rotary_pct": c.rope_parameters["partial_rotary_factor"],
    },
    "granitemoehybrid": lambda c: {"layer_types": ["mamba", "attention"]},
    "kimi_linear": lambda c: {
        "rope_theta": 10000.0,
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
        "linear_attn_config": {
            "kda_layers": _layers(c, "linear_attention"),
            "full_attn_layers": _layers(c, "full_attention"),
            "num_heads": c.linear_num_heads,
            "head_dim": c.linear_head_dim,
            "short_conv_kernel_size": c.linear_conv_kernel_dim,
        },
    },
    "lfm2": lambda c: {"block_dim": c.hidden_size, "block_ff_dim": c.intermediate_size},
    "longcat_flash": lambda c: {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": lambda c: {"intermediate_size": c.expand * c.hidden_size},
    "mimo_v2_flash": _mimo,
    "qwen2_vl_text": lambda c: {"tie_word_embeddings": False},
    "qwen2_5_vl_text": lambda c: {"tie_word_embeddings": False},
    "minimax_m2": lambda c: {"shared_intermediate_size": 0, "rotary_dim": c.head_dim},
    "olmo3": lambda c: _rope(c.rope_parameters["full_attention"]),
    "qwen3_vl_text": lambda c: {"tie_word_embeddings": False},
    "qwen3_vl_moe_text": lambda c: {"tie_word_embeddings": False, "norm_topk_prob": True},
    "solar_open": lambda c: {
        "intermediate_size": c.hidden_size,
        "first_k_dense_replace": 0,
        "partial_rotary_factor": 1.0,
    },
}


def older_keys(config, saved):
    keys = {name: saved[own] for name, own in config.attribute_map.items() if type(saved.get(own)) is int}
    is_derived = hasattr(type(config), "head_dim") or "head_dim" in config.attribute_map
    if {"hidden_size", "num_attention_heads"} <= saved.keys() and not is_derived:
        keys["head_dim"] = saved.get("head_dim") or config.hidden_size // config.num_attention_heads
    rope = _rope(saved.get("rope_parameters") or {})
    return {**keys, **rope, **_OF_FAMILY.get(config.model_type, lambda c: {})(config)}


def _rope(parameters):
    if "rope_theta" not in parameters:
        return {}
    rest = dict(parameters)
    keys = {name: rest.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rest}
    is_plain = rest.keys() <= {"rope_type"} and rest.get("rope_type", "default") == "default"
    return {**keys, "rope_scaling": None if is_plain else {**rest, "type": rest["rope_type"]}}
