"""The built-in cases of stacks, models, variants, caches, gradients and training."""

import itertools
from collections.abc import Iterator

import torch

from . import Config
from .layer_cases import CAUSAL, DROPOUT, EVERY_MASK, FULLY_MASKED, LAYERS, ORDERS, POST, PRE, case
from .plan import Plan

_STACK = {"num_layers": 2, "final_norm": True}
_GPT = {**_STACK, "vocab_size": 23, "context": 16}
_BERT = dict(_GPT | POST, activation="gelu", final_norm=False, type_vocab_size=3, layer_norm_eps=1e-12)
_TRANSFORMER = {**_STACK, "num_decoder_layers": 3}
_SIX_MASKS = ("src:random", "src:padding", *EVERY_MASK)

_GQA = {"nhead": 6, "num_kv_heads": 2}
_MOE = {"num_experts": 4, "experts_per_token": 2, "dim_feedforward": 9}
_LLAMA_PARTS = {"norm": "rms", "activation": "swiglu", "rope": "halves", "bias": False}
_LLAMA = {**_LLAMA_PARTS, **_GQA, "head_dim": 4}
_VARIANTS: dict[str, Config] = {
    "gelu-tanh": {"activation": "gelu_tanh"},
    "rms": {"norm": "rms"},
    "swiglu": {"activation": "swiglu"},
    "rope-halves": {"rope": "halves"},
    "rope-neighbours": {"rope": "neighbours"},
    "rope-base": {"rope": "halves", "rope_base": 100.0, "nhead": 2},
    "gqa": _GQA,
    "mqa": {"num_kv_heads": 1},
    "head-dim": {"head_dim": 6},
    "moe": {**_MOE, "activation": "gelu"},
    "moe-swiglu": {**_MOE, "activation": "swiglu", "bias": False, "num_experts": 5, "experts_per_token": 3},
    "layer-scale": {"layer_scale": "channel"},
    "rezero": {"layer_scale": "scalar"},
    "llama": _LLAMA,
    "everything": {**_LLAMA, **_MOE, "bias": True, "rope": "neighbours", "layer_scale": "channel"},
}
_SMALL = {"dim_feedforward": 10}
_WIDE_HEADS = {"rope": "halves", "nhead": 1, "rope_base": 50.0, "rope_factor": 4.0}
_YARN = {"rope_scaling": "yarn", "rope_context": 40, "rope_fraction": 0.7}
_HEAD_NORM = {"qk_norm": "head", "qk_norm_kind": "layer", "qk_norm_gain": "weight", "qk_norm_eps": 0.01}
_WHOLE_NORM = {"qk_norm": "whole", "qk_norm_kind": "rms", "qk_norm_gain": "none"}
_RELATIVE = {"relative_buckets": 8, "relative_distance": 10}
# What no family's tiny model has, or not in this mix. Each is a layer's own, and keeps its weights small.
_NEWER_VARIANTS: dict[str, Config] = {
    "silu": {"activation": "silu", "biases": "out+up+norm"},
    "relu-squared": {"activation": "relu_squared", "norm_gain": "offset"},
    "geglu": {"activation": "geglu", "norm_gain": "none"},
    "reglu": {"activation": "reglu", "norm": "rms", "norm_gain": "none", **_HEAD_NORM},
    "sandwich": {"branch_norm": "sandwich", **_WHOLE_NORM, "rope": "neighbours", "rope_fraction": 0.5},
    "rope-linear": {**_WIDE_HEADS, "rope_scaling": "linear"},
    "rope-llama3": {**_WIDE_HEADS, "rope_scaling": "llama3", "rope_context": 40, "rope": "neighbours"},
    "rope-yarn": {**_WIDE_HEADS, **_YARN, "rope_low": 2.0, "rope_high": 5.0, "rope_magnitude": 1.3},
    "alibi": {"score_bias": "alibi", "nhead": 6},
    "relative": {"score_bias": "relative", **_RELATIVE},
    "relative-causal": {"score_bias": "relative_causal", **_RELATIVE},
    "window": {"window": 3},
    "score-cap": {"score_cap": 1.5, "attention_scale": 0.9, "score_bias": "alibi"},
}


def plans() -> Iterator[Plan]:
    forward = _stacks, _models, _variants, _caches
    for family in (*forward, _layer_gradients, _model_gradients, _training, _designs):
        yield from family()


def _stacks() -> Iterator[Plan]:
    for layer in ("encoder_stack", "decoder_stack", "transformer"):
        depth, masks = (_TRANSFORMER, _SIX_MASKS) if layer == "transformer" else (_STACK, EVERY_MASK)
        for (order, settings), final in itertools.product(ORDERS.items(), (True, False)):
            name = f"{order}-{'final-norm' if final else 'no-final-norm'}"
            stages = final and order == ("post" if layer == "transformer" else "pre")
            yield case("stacks", name, layer, {**depth, **settings, "final_norm": final}, stages=stages)
            yield case("stacks", f"{name}-masks", layer, {**depth, **settings, "final_norm": final}, masks)
        yield case("stacks", "seq-first", layer, {**depth, **POST, "batch_first": False}, masks)
        yield case("stacks", "train", layer, {**depth, **DROPOUT}, masks)
    yield case("stacks", "deep-nobias", "encoder_stack", {**_STACK, "num_layers": 11, "bias": False}, CAUSAL)


def _models() -> Iterator[Plan]:
    tied = {**_GPT, "tie_weights": True}
    yield case("models", "untied", "gpt", _GPT, stages=True)
    yield case("models", "tied", "gpt", tied)
    yield case("models", "full-context", "gpt", tied, length=16)
    yield case("models", "one-token", "gpt", tied, batch=1, length=1)
    yield case("models", "padding", "gpt", _GPT, ("src:padding",))
    yield case("models", "train", "gpt", {**tied, **DROPOUT})
    yield case("models", "no-positions", "gpt", {**_GPT, "positions": "none"})
    yield case("models", "scaled", "gpt", {**tied, "scale_embeddings": True})
    yield case("models", "sinusoidal", "gpt", {**_GPT, "positions": "sinusoidal"}, length=16)
    original = {**tied, **POST, "final_norm": False, "positions": "sinusoidal", "scale_embeddings": True}
    yield case("models", "translation", "gpt", original)
    yield case("models", "sinusoidal-odd-width", "gpt", {**tied, "positions": "sinusoidal", "d_model": 9})
    yield case("models", "plain", "bert", _BERT, stages=True)
    yield case("models", "padding", "bert", _BERT, ("src:padding",))


def _variants() -> Iterator[Plan]:
    for name, variant in _VARIANTS.items():
        yield case("variants", name, "encoder", {**PRE, **variant}, CAUSAL, stages=True)
        yield case("variants", f"{name}-post", "encoder", {**POST, "batch_first": False, **variant})
        yield case("variants", name, "decoder", {**PRE, **variant}, EVERY_MASK, stages=name == "everything")
    for name in ("swiglu", "gqa", "layer-scale"):
        yield case("variants", f"{name}-train", "decoder", {**POST, **DROPOUT, **_VARIANTS[name]}, CAUSAL)
    yield case("variants", "moe-top-1", "encoder", {**_MOE, "experts_per_token": 1})
    yield case("variants", "moe-all-experts", "encoder", {**_MOE, "experts_per_token": 4})
    yield case("variants", "rms-tiny-variance", "encoder", {"norm": "rms"}, input_scale=1e-3)
    yield case("variants", "rope-long", "encoder", {"rope": "halves", "nhead": 1}, batch=1, length=150)
    yield case("variants", "gqa-head-masks", "decoder", _GQA, ("self:heads-float", "memory:heads"))
    yield case("variants", "llama-float64-weights", "encoder", _LLAMA, CAUSAL, storage=torch.float64)
    yield case("variants", "everything", "transformer", {**_STACK, **_VARIANTS["everything"]}, _SIX_MASKS)


def _designs() -> Iterator[Plan]:
    """Each newer variant forward, through the cache and backward. The families' models have the others."""
    grad, staged = {"gradients": True}, ("reglu", "sandwich", "rope-yarn", "relative", "score-cap")
    for name, own in _NEWER_VARIANTS.items():
        variant = {**_SMALL, **own}
        yield case("designs", name, "encoder", variant, stages=name in staged, batch=1)
        yield case("designs", f"{name}-chunks", "encoder", {**variant, "chunks": [3, 1, 4]}, CAUSAL, length=8)
        yield case("designs", f"{name}-gradients", "encoder", {**variant, **grad})
        order = PRE if "branch_norm" in own else POST
        masks = (*CAUSAL, "memory:heads", "memory:padding")
        yield case("designs", name, "decoder", {**order, "batch_first": False, **variant}, masks)

    # Far enough for whole tiles outside a window, and for every one of T5's buckets.
    narrow = {"d_model": 4, "nhead": 2, "dim_feedforward": 3}
    long: dict[str, Config] = {
        "window": {"window": 37},
        "alibi": {"score_bias": "alibi"},
        "relative": {"score_bias": "relative"},
        "relative-causal": {"score_bias": "relative_causal", "window": 140},
    }
    for name, variant in long.items():
        yield case("designs", f"{name}-long", "encoder", {**narrow, **variant, **grad}, batch=1, length=150)
    chunks = {**narrow, **long["window"], "chunks": [70, 1, 79]}
    yield case("designs", "window-long-chunks", "encoder", chunks, CAUSAL, batch=1, length=150)

    parallel = {"parallel": "separate", "branch_norm": "sandwich", "score_cap": 2.0}
    yield case("designs", "parallel-train", "encoder", {**_SMALL, **DROPOUT, **grad, **parallel}, CAUSAL)
    alone = {"rope": "halves", "qk_norm": "head", "num_kv_heads": 1, "window": 4}
    yield case("designs", "rope", "attention", {**alone, **grad}, CAUSAL, stages=True)
    yield case("designs", "rope-chunks", "attention", {**alone, "chunks": [3, 1, 4]}, CAUSAL, length=8)
    head = {"tie_weights": True, "biases": "down+head", "head_scale": 0.7}
    offset = {**_GPT, **_SMALL, "num_layers": 1, "position_offset": 2, **head}
    yield case("designs", "position-offset-chunks", "gpt", {**offset, "chunks": [3, 1, 12]}, length=16)
    yield case("designs", "position-offset-gradients", "gpt", {**offset, **grad})


def _caches() -> Iterator[Plan]:
    llama = {**_GPT, **_LLAMA, "positions": "none"}
    subjects: tuple[tuple[str, str, Config, tuple[str, ...]], ...] = (
        ("pre", "encoder", PRE, CAUSAL),
        ("rope", "encoder", {**POST, "rope": "neighbours", "batch_first": False}, CAUSAL),
        ("post", "decoder", POST, (*CAUSAL, "memory:padding")),
        ("llama", "decoder", _LLAMA, CAUSAL),
        ("pre", "encoder_stack", _STACK, CAUSAL),
        ("pre", "decoder_stack", _STACK, (*CAUSAL, "memory:padding")),
        ("learned", "gpt", _GPT, ()),
        ("sinusoidal", "gpt", {**_GPT, "positions": "sinusoidal"}, ()),
        ("llama", "gpt", llama, ()),
    )
    for name, layer, settings, masks in subjects:
        for split, chunks in (("steps", [1] * 8), ("chunks", [3, 1, 4])):
            yield case("cache", f"{name}-{split}", layer, {**settings, "chunks": chunks}, masks, length=8)
    for name, model in (("learned", _GPT), ("llama", llama), ("mixtral", {**llama, **_MOE})):
        yield case("cache", f"{name}-greedy", "gpt", {**model, "generate": 11})


def _layer_gradients() -> Iterator[Plan]:
    grad = {"gradients": True}
    calls = {"nomask": ({}, ()), "allmasks": ({}, EVERY_MASK), "train": (DROPOUT, CAUSAL)}
    for layer in LAYERS:
        for (order, base), (name, (settings, masks)) in itertools.product(ORDERS.items(), calls.items()):
            yield case("gradients", f"{order}-{name}", layer, {**base, **settings, **grad}, masks)
        floats = ("self:heads-float", "self:padding-float", "memory:finite")
        yield case("gradients", "float-masks", layer, {**PRE, "activation": "relu", **grad}, floats)
        bare = {"batch_first": False, "bias": False, **grad}
        yield case("gradients", "seq-first-nobias", layer, bare, EVERY_MASK)
        yield case("gradients", "empty-row", layer, grad, FULLY_MASKED["empty-row"])
        yield case("gradients", "left-padding", layer, {**POST, **grad}, FULLY_MASKED["left-padding"])
    odd = {"d_model": 21, "dim_feedforward": 35, **grad}
    yield case("gradients", "odd-sizes", "encoder", odd, CAUSAL, batch=2, length=37)
    yield case("gradients", "one-token", "encoder", grad, batch=1, length=1)
    yield case("gradients", "float64-weights", "encoder", grad, storage=torch.float64)
    for name, variant in _VARIANTS.items():
        layer = "decoder" if name in ("gqa", "rezero", "everything") else "encoder"
        yield case("gradients", name, layer, {**variant, **grad}, CAUSAL)
    yield case("gradients", "llama-train", "encoder", {**_LLAMA, "layer_scale": "channel", **DROPOUT, **grad})


def _model_gradients() -> Iterator[Plan]:
    grad = {"gradients": True}
    entropy = {**_GPT, "num_layers": 1, "loss": "cross_entropy", **grad}
    yield case("gradients", "train", "encoder_stack", {**_STACK, **DROPOUT, **grad}, CAUSAL)
    yield case("gradients", "post", "decoder_stack", {**_STACK, **POST, **grad}, EVERY_MASK)
    yield case("gradients", "masks", "transformer", {**_STACK, "num_layers": 1, **grad}, _SIX_MASKS)
    yield case("gradients", "padding", "bert", {**_BERT, "num_layers": 1, **grad}, ("src:padding",))
    yield case("gradients", "tied", "gpt", {**_GPT, "tie_weights": True, **grad})
    yield case("gradients", "cross-entropy", "gpt", entropy)
    smoothed = {**entropy, "tie_weights": True, "label_smoothing": 0.1, "scale_embeddings": True}
    yield case("gradients", "smoothed-tied", "gpt", smoothed)
    yield case("gradients", "ignore-index", "gpt", {**entropy, "ignore_index": 0, "label_smoothing": 0.2})


def _training() -> Iterator[Plan]:
    """The key bias has a true gradient of zero, and Adam would blow its rounding noise up to full steps.

    So a case either has no biases, or an eps far above that noise, which also shows where eps is added.
    """
    base = {**_GPT, "num_layers": 1, "training": True, "loss": "cross_entropy", "steps": 20, "lr": 0.003}
    adam, adamw = {"optimizer": "adam"}, {"optimizer": "adamw"}
    nobias, damped = {"bias": False}, {"adam_eps": 1e-3}
    inverse_sqrt = {"warmup": 4, "schedule": "inverse_sqrt", "beta1": 0.8, "beta2": 0.98}
    optimizers: dict[str, Config] = {
        "adam": {**adam, **nobias},
        "adam-warmup-l2": {**adam, **damped, "warmup": 6, "weight_decay": 0.05},
        "adam-inverse-sqrt": {**adam, **damped, **inverse_sqrt, "label_smoothing": 0.1},
        "adamw-warmup": {**adamw, **nobias, "warmup": 6, "weight_decay": 0.1, "tie_weights": True},
        "adamw-inverse-sqrt": {**adamw, **damped, **inverse_sqrt, "weight_decay": 0.1, "num_layers": 2},
    }
    for name, settings in optimizers.items():
        yield case("training", name, "gpt", {**base, **settings}, batch=4, length=9)
