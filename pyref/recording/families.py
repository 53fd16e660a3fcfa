"""Says where each Hugging Face family keeps what torch.nn names: its settings, weights and stages."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import torch
from torch import Tensor

from . import CannotRecord, Config, Tensors

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclasses.dataclass(frozen=True)
class Family:
    """Each dict maps our name to a submodule's path: in the model for parts, in a layer for layer_parts."""

    describe: Callable[[Any], Config]
    layers: str
    parts: dict[str, str]
    qkv: tuple[str, ...]
    layer_parts: dict[str, str]


def _require(settings: Any, **expected: Any) -> None:
    for key, value in expected.items():
        if (found := getattr(settings, key, value)) != value:
            raise CannotRecord(f"the model sets {key}={found!r}, and only {value!r} can be recorded")


def _common(settings: Any, hidden: int, activation: str, eps: float) -> Config:
    _require(settings, add_cross_attention=False, quantization_config=None)
    return {
        "protocol": 1,
        "layer": "gpt",
        "d_model": settings.hidden_size,
        "nhead": settings.num_attention_heads,
        "dim_feedforward": hidden,
        "activation": activation,
        "layer_norm_eps": eps,
        "norm_first": True,
        "batch_first": True,
        "bias": True,
        "dropout": 0.0,
        "training": False,
        "causal": True,
        "num_layers": settings.num_hidden_layers,
        "final_norm": True,
        "vocab_size": settings.vocab_size,
        "context": settings.max_position_embeddings,
    }


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise CannotRecord(f"the model's activation is {name!r}, and not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _gpt2(settings: Any) -> Config:
    _require(
        settings,
        is_causal=True,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        reorder_and_upcast_attn=False,
    )
    hidden = settings.n_inner or 4 * settings.n_embd
    return _common(settings, hidden, _activation(settings.activation_function), settings.layer_norm_epsilon)


def _bert(settings: Any) -> Config:
    _require(settings, is_decoder=False, is_causal=False, position_embedding_type="absolute")
    config = _common(
        settings, settings.intermediate_size, _activation(settings.hidden_act), settings.layer_norm_eps
    )
    config.update(layer="bert", norm_first=False, causal=False, final_norm=False)
    return {**config, "type_vocab_size": settings.type_vocab_size}


def _llama(settings: Any) -> Config:
    _require(settings, hidden_act="silu", is_causal=True)
    rope = settings.rope_parameters
    if rope["rope_type"] != "default" or rope.get("partial_rotary_factor", 1) != 1:
        raise CannotRecord(f"the model scales its RoPE ({rope}), and only the default kind can be recorded")
    config = _common(settings, settings.intermediate_size, "swiglu", settings.rms_norm_eps)
    # A config keeps every key that it was given, also those that its family never reads.
    is_llama, is_mixtral = settings.model_type == "llama", settings.model_type == "mixtral"
    bias = is_llama and (settings.attention_bias or settings.mlp_bias)
    config.update(bias=bias, norm="rms", rope="halves", positions="none")
    # Within its sliding window, attention is plainly causal.
    config["context"] = min(config["context"], getattr(settings, "sliding_window", None) or config["context"])
    heads = config["nhead"]
    for key, value, default in (
        ("rope_base", float(rope["rope_theta"]), 10000.0),
        ("num_kv_heads", settings.num_key_value_heads, heads),
        ("head_dim", settings.head_dim, config["d_model"] / heads),
        ("num_experts", settings.num_local_experts if is_mixtral else None, None),
        ("experts_per_token", settings.num_experts_per_tok if is_mixtral else None, None),
    ):
        if value not in (None, default):
            config[key] = value
    return config


_LLAMA_ATTENTION = {
    "norm1": "input_layernorm",
    "self_attn.out_proj": "self_attn.o_proj",
    "norm2": "post_attention_layernorm",
}
_LLAMA = Family(
    _llama,
    layers="model.layers",
    parts={"embed_tokens": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    layer_parts={
        **_LLAMA_ATTENTION,
        "linear_gate": "mlp.gate_proj",
        "linear1": "mlp.up_proj",
        "linear2": "mlp.down_proj",
    },
)

FAMILIES = {
    "gpt2": Family(
        _gpt2,
        layers="transformer.h",
        parts={
            "embed_tokens": "transformer.wte",
            "embed_positions": "transformer.wpe",
            "norm": "transformer.ln_f",
            "head": "lm_head",
        },
        qkv=("attn.c_attn",),
        layer_parts={
            "norm1": "ln_1",
            "self_attn.out_proj": "attn.c_proj",
            "norm2": "ln_2",
            "linear1": "mlp.c_fc",
            "linear2": "mlp.c_proj",
        },
    ),
    "bert": Family(
        _bert,
        layers="encoder.layer",
        parts={
            "embed_tokens": "embeddings.word_embeddings",
            "embed_positions": "embeddings.position_embeddings",
            "embed_types": "embeddings.token_type_embeddings",
            "embed_norm": "embeddings.LayerNorm",
        },
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        layer_parts={
            "self_attn.out_proj": "attention.output.dense",
            "norm1": "attention.output.LayerNorm",
            "linear1": "intermediate.dense",
            "linear2": "output.dense",
            "norm2": "output.LayerNorm",
        },
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": dataclasses.replace(
        _LLAMA, layer_parts={**_LLAMA_ATTENTION, "router": "mlp.gate", "experts": "mlp"}
    ),
}


def family_of(settings: Any) -> Family:
    """Returns the family of a transformers config."""
    if settings.model_type not in FAMILIES:
        raise CannotRecord(
            f"the model's type is {settings.model_type!r}, and not one of {', '.join(FAMILIES)}"
        )
    return FAMILIES[settings.model_type]


def translate(model: Any) -> tuple[Config, Tensors]:
    """Returns a model's config.json, and its weights under torch.nn's names and layout."""
    family = family_of(model.config)
    config = family.describe(model.config)
    weights: Tensors = {}

    def take(name: str, *modules: Any) -> None:
        """Stacks the modules' weights. A bias that only some linear layers have is zero in the rest."""
        matrices: list[Tensor] = [m.weight.T if type(m).__name__ == "Conv1D" else m.weight for m in modules]
        weights[name + "weight"] = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        if config["bias"] and hasattr(modules[0], "bias") and name != "head.":
            biases = [
                torch.zeros_like(w[:, 0]) if m.bias is None else m.bias for m, w in zip(modules, matrices)
            ]
            weights[name + "bias"] = torch.cat(biases)

    for name, path in family.parts.items():
        if name == "head" and model.get_submodule(path).weight is weights["embed_tokens.weight"]:
            config["tie_weights"] = True
        else:
            take(f"{name}.", model.get_submodule(path))
    for index, layer in enumerate(model.get_submodule(family.layers)):
        prefix = f"layers.{index}."
        take(prefix + "self_attn.in_proj_", *map(layer.get_submodule, family.qkv))
        for name, path in family.layer_parts.items():
            if name != "experts":
                take(f"{prefix}{name}.", layer.get_submodule(path))
        for expert in range(config.get("num_experts", 0)):
            gate, up = layer.mlp.experts.gate_up_proj[expert].chunk(2)
            matrices = {"linear_gate": gate, "linear1": up, "linear2": layer.mlp.experts.down_proj[expert]}
            weights.update((f"{prefix}experts.{expert}.{name}.weight", w) for name, w in matrices.items())
    return config, {name: value.detach() for name, value in weights.items()}
