"""For each port that differs, the change to transformers that makes the two agree. It confirms the cause.

A cure has new values for fields of the config, and under "then" a function that alters the loaded model.
"""

from unittest.mock import patch

import torch


def _each(ending, alter):
    def then(model):
        for name, part in model.named_modules():
            if name.endswith(ending):
                alter(part)

    return {"then": then}


def _set(ending, **attributes):
    return _each(ending, lambda part: vars(part).update(attributes))


def _rope(**fields):
    return {"rope_parameters": lambda config: {**config.rope_parameters, **fields}}


def _rescale_shares(router):
    router.register_forward_hook(lambda _, __, out: (out[0], out[1] / out[1].sum(-1, keepdim=True), out[2]))


def _softmax_for_sigmoid(router):
    router.forward = patch.object(torch.Tensor, "sigmoid", lambda x: x.softmax(-1))(router.forward)


_NO_WINDOW, _GELU = {"sliding_window": 10**6}, {"hidden_act": "gelu"}
_HEAD_SCALE = {"query_pre_attn_scalar": lambda config: config.head_dim}
_UNSCALED = {"scale_attn_by_inverse_layer_idx": False}
_LONG_FACTORS = {
    "rope_parameters": lambda c: {**c.rope_parameters, "short_factor": c.rope_parameters["long_factor"]}
}
_NO_YARN = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
_QK_EPS = _set(("q_norm", "k_norm"), variance_epsilon=1e-5)
_LATENT_EPS = _set("_a_layernorm", variance_epsilon=1e-5)

_BY_RUNTIME = {
    "mlx-lm": {
        "dbrx": _rope(rope_theta=5e5),
        "ernie4_5_moe": _each("moe_statics", lambda part: part.e_score_correction_bias.zero_()),
        "gemma starcoder2": _GELU,
        "gemma2 mistral phi3:window": _NO_WINDOW,
        "gemma3_text gemma3_text:scaled": _each(
            "embed_tokens", lambda part: part.embed_scale.copy_(part.embed_scale.bfloat16())
        ),
        "glm": _rope(partial_rotary_factor=1.0),
        "gpt2:by-layer": _UNSCALED,
        "gpt_bigcode": {"activation_function": "gelu"},
        "gpt_neox gpt_neox:sequential": {"hidden_act": "gelu_pytorch_tanh"},
        "jamba": _each("router", _rescale_shares),
        "llama:resaved": _rope(rope_theta=1e4),
        "glm4_moe_lite longcat_flash": _LATENT_EPS,
        "mamba2": _each("mixer.norm", lambda part: vars(part).update(group_size=len(part.weight))),
        "mimo_v2_flash": {"sliding_window": lambda config: config.sliding_window - 1},
        "minicpm3": {**_LATENT_EPS, "dim_model_base": lambda config: config.hidden_size},
        "minimax_m3_vl": _rope(partial_rotary_factor=0.5),
        "phi3:longrope": _LONG_FACTORS,
        "recurrent_gemma": {
            "then": lambda model: setattr(
                model.model, "normalizer", torch.tensor(model.config.hidden_size**0.5)
            )
        },
        "starcoder2:window": {**_NO_WINDOW, **_GELU},
    },
    "llama.cpp": {
        "dbrx": _rope(rope_theta=5e5),
        "deepseek_v3:resaved": _each("mlp.gate", _softmax_for_sigmoid),
        "exaone4": {"sliding_window": None, "layer_types": lambda c: ["full_attention"] * len(c.layer_types)},
        "falcon_mamba": {"mixer_rms_eps": 1e-5},
        "gemma2 gemma3 gemma3_text gemma3_text:scaled": _HEAD_SCALE,
        "gemma4 gemma4_text gemma4_unified": {"final_logit_softcapping": 30.0},
        "glm": {"rms_norm_eps": 1e-5},
        "gpt2:by-layer": _UNSCALED,
        "laguna": {"layer_types": ["full_attention", "sliding_attention"]},
        "llama4 llama4_text": {"attention_chunk_size": 8192},
        "minicpm3": {**_LATENT_EPS, "dim_model_base": 256},
        "mistral phi3:window starcoder2:window": _NO_WINDOW,
        "phi3:longrope": _LONG_FACTORS,
        "qwen3_moe": {"norm_topk_prob": True},
    },
    "ctranslate2": {
        "gemma4 gemma4_text": {"hidden_size_per_layer_input": 0},
        "gpt2:by-layer": _UNSCALED,
        "phi3:longrope": _LONG_FACTORS,
        "phi3:window": _NO_WINDOW,
    },
    "keras-hub": {
        "gemma2 gemma3_text gemma3_text:scaled": _HEAD_SCALE,
        "gpt2:by-layer": _UNSCALED,
        "mistral mistral:no-window": {"then": lambda model: [w.copy_(w.half()) for w in model.parameters()]},
        "qwen2:yarn": _NO_YARN,
        "qwen3": _QK_EPS,
        "qwen3:yarn": {**_NO_YARN, **_QK_EPS},
    },
}
OF_PORT = {
    f"{runtime}/{design}": cure
    for runtime, cures in _BY_RUNTIME.items()
    for designs, cure in cures.items()
    for design in designs.split()
}
