"""The built-in cases of nn.TransformerEncoderLayer and nn.TransformerDecoderLayer."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from . import Config
from .plan import Plan

LAYERS = ("encoder", "decoder")
PRE = {"norm_first": True, "activation": "gelu"}
POST = {"norm_first": False, "activation": "relu"}
ORDERS = {"pre": PRE, "post": POST}
DROPOUT = {"training": True, "dropout": 0.25}

_MODES: dict[str, Config] = {
    "eval": {},
    "eval-p": {"dropout": 0.25},
    "train-p0": {"training": True},
    "train": DROPOUT,
}

# Masks by the name that they give a case. "self" stands for src or tgt.
_SELF_MASKS = {
    "nomask": (),
    "causal": ("self:causal",),
    "causal-float": ("self:causal-float",),
    "bool": ("self:random",),
    "finite": ("self:finite",),
    "heads": ("self:heads",),
    "heads-float": ("self:heads-float",),
    "padding": ("self:padding",),
    "padding-float": ("self:random-float", "self:padding-float"),
}
_MEMORY_MASKS = {
    "memory-bool": ("memory:random",),
    "memory-float": ("memory:heads-float", "memory:padding-float"),
    "memory-padding": ("memory:padding",),
}
CAUSAL = ("self:causal",)
EVERY_MASK = ("self:causal", "self:padding", "memory:heads", "memory:padding")
FULLY_MASKED = {
    "left-padding": ("self:causal", "self:left-padding"),
    "empty-row": ("self:empty-row", "memory:empty-row"),
    "empty-row-float": ("self:empty-row-float", "memory:empty-row-float"),
    "all-padding": ("self:all-padding", "memory:all-padding"),
}


def case(
    group: str, name: str, layer: str, settings: Config, masks: tuple[str, ...] = (), **plan: Any
) -> Plan:
    """Plans a case at the small default size. Masks that the layer does not take are left out."""
    crossing = layer in ("decoder", "decoder_stack", "transformer")
    own = "tgt" if crossing else "src"
    masks = tuple(m.replace("self:", f"{own}:") for m in masks if crossing or not m.startswith("memory:"))
    config = {
        "protocol": 1,
        "layer": layer,
        "d_model": 12,
        "nhead": 3,
        "dim_feedforward": 20,
        "activation": "gelu",
        "layer_norm_eps": 1e-5,
        "norm_first": True,
        "batch_first": True,
        "bias": True,
        "dropout": 0.0,
        "training": False,
        "causal": layer == "gpt" or any(mask.startswith(f"{own}:causal") for mask in masks),
        **settings,
    }
    stem = layer.replace("_", "-")
    name = f"{stem}-{name}" if group == layer else f"{group}-{stem}-{name}"
    return Plan(group, name, config, masks, **plan)


def plans() -> Iterator[Plan]:
    for layer in LAYERS:
        yield from _grid(layer)
    for family in (_options, _shapes, _hard_inputs, _fully_masked, _storage, _textbook):
        for layer in LAYERS:
            yield from family(layer)


def _grid(layer: str) -> Iterator[Plan]:
    """Mode, mask, norm order and activation, in every combination."""
    kinds = {**_SELF_MASKS, **(_MEMORY_MASKS if layer == "decoder" else {}), "allmasks": EVERY_MASK}
    for mode, mask, order, activation in itertools.product(_MODES, kinds, ORDERS, ("gelu", "relu")):
        usual = ORDERS[order]["activation"] == activation
        if mask == "nomask":
            stages = mode == "eval" or (mode == "train" and usual)
        else:
            stages = mode == "eval" and usual and order == ("pre" if layer == "encoder" else "post")
        settings = {**ORDERS[order], "activation": activation, **_MODES[mode]}
        yield case(layer, f"{order}-{activation}-{mask}-{mode}", layer, settings, kinds[mask], stages=stages)


def _options(layer: str) -> Iterator[Plan]:
    sequence_first = {"batch_first": False}
    for order, base in ORDERS.items():
        for name, settings, masks, plan in (
            ("seq-first", sequence_first, (), {"stages": order == "post"}),
            ("seq-first-allmasks", sequence_first, EVERY_MASK, {}),
            ("seq-first-heads", sequence_first, ("self:heads-float",), {}),
            ("seq-first-train", {**sequence_first, **DROPOUT}, EVERY_MASK, {}),
            # With every length equal, the wrong layout raises no error.
            ("seq-first-square", sequence_first, (), {"batch": 5, "memory": 5}),
            ("square", {}, (), {"batch": 5, "memory": 5}),
            ("nobias", {"bias": False}, (), {"stages": order == "pre"}),
            ("nobias-train", {"bias": False, **DROPOUT}, EVERY_MASK, {}),
            ("eps-small", {"layer_norm_eps": 1e-12}, (), {}),
            ("eps-large", {"layer_norm_eps": 0.05}, (), {}),
            ("dropout-light", {**DROPOUT, "dropout": 0.1}, CAUSAL, {}),
            ("dropout-heavy", {**DROPOUT, "dropout": 0.7}, (), {}),
        ):
            yield case("options", f"{order}-{name}", layer, {**base, **settings}, masks, **plan)


def _shapes(layer: str) -> Iterator[Plan]:
    shapes = (
        ("batch-1", 1, 5, 7, 3, 4, 20, CAUSAL),
        ("length-1", 2, 1, 7, 3, 4, 20, CAUSAL),
        ("memory-1", 2, 5, 1, 3, 4, 20, ()),
        ("one-token", 1, 1, 1, 3, 4, 20, ()),
        ("short-memory", 2, 9, 6, 3, 4, 20, EVERY_MASK),
        ("one-head", 2, 5, 7, 1, 12, 20, EVERY_MASK),
        ("head-width-1", 2, 5, 7, 12, 1, 20, CAUSAL),
        ("hidden-1", 2, 5, 7, 3, 4, 1, ()),
        ("all-1", 1, 1, 1, 1, 1, 1, ()),
        ("primes", 3, 17, 19, 5, 7, 67, EVERY_MASK),
        ("many-heads", 2, 7, 5, 16, 3, 13, ("self:heads", "memory:heads")),
        ("wide-heads", 1, 13, 9, 2, 33, 131, CAUSAL),
        ("long", 1, 531, 67, 2, 3, 9, ("self:padding",)),
        ("long-causal", 1, 259, 3, 2, 3, 9, CAUSAL),
        ("long-memory", 2, 3, 1031, 2, 3, 9, ("memory:padding",)),
    )
    for index, (name, batch, length, memory, heads, width, hidden, masks) in enumerate(shapes):
        if layer == "encoder" and "memory" in name:
            continue
        order = (PRE, POST)[(index + LAYERS.index(layer)) % 2]
        settings = {**order, "d_model": heads * width, "nhead": heads, "dim_feedforward": hidden}
        yield case("shapes", name, layer, settings, masks, batch=batch, length=length, memory=memory)


def _hard_inputs(layer: str) -> Iterator[Plan]:
    """A pre-norm layer's first norm is strained through the input, and a post-norm one through weights."""
    quiet_branches = (("out_proj|linear2", 1e-3, 0.0),)

    def sharpened(factor: float) -> dict[str, Any]:
        return {"weight_changes": (("in_proj", factor, 0.0), (r"out_proj\.weight", 1 / factor, 0.0))}

    for name, order, masks, plan in (
        ("tiny-variance", "pre", (), {"input_scale": 1e-3, "stages": True}),
        ("tiny-variance", "post", (), {"input_scale": 1e-3, "weight_changes": quiet_branches}),
        ("zero-input", "pre", CAUSAL, {"input_scale": 0.0}),
        ("large-mean", "pre", (), {"input_shift": 1000.0, "stages": layer == "encoder"}),
        ("large-mean", "post", (), {"weight_changes": ((r"(out_proj|linear2)\.bias", 1.0, 1000.0),)}),
        # exp overflows at 89 in float32, and at 710 in float64.
        ("large-scores", "pre", (), {**sharpened(8), "stages": True}),
        ("huge-scores", "post", (), sharpened(30)),
        ("huge-scores-masked", "pre", EVERY_MASK, sharpened(150)),
        ("large-activations", "pre", (), {"weight_changes": (("linear1", 30.0, 0.0),), "stages": True}),
        ("large-activations", "post", (), {"weight_changes": (("linear1", 1e4, 0.0),)}),
        ("large-input", "pre", CAUSAL, {"input_scale": 1e4}),
    ):
        if layer == "decoder" and name in ("large-mean", "large-input") and order == "pre":
            # The memory is not normed, so these would only make cross-attention chaotic.
            plan = {**plan, "weight_changes": ((r"multihead_attn\.in_proj_weight", 1e-3, 0.0),)}
        yield case("hard", f"{order}-{name}", layer, ORDERS[order], masks, **plan)


def _fully_masked(layer: str) -> Iterator[Plan]:
    for (name, masks), (order, settings) in itertools.product(FULLY_MASKED.items(), ORDERS.items()):
        stages = name == "left-padding" and order == "pre"
        yield case("masked-rows", f"{order}-{name}", layer, settings, masks, stages=stages)
    yield case("masked-rows", "train", layer, DROPOUT, FULLY_MASKED["left-padding"])


def _storage(layer: str) -> Iterator[Plan]:
    """float64 storage holds values that float32 cannot, so rounding them on the way in shows."""
    subnormal = (("linear1", 1e-4, 0.0), (r"linear2\.weight", 1e4, 0.0))
    for order, settings in ORDERS.items():
        for dtype in ("float16", "bfloat16", "float64"):
            yield case("storage", f"{order}-{dtype}-weights", layer, settings, storage=getattr(torch, dtype))
        masks = ("self:finite", "memory:finite")
        yield case("storage", f"{order}-float64-masks", layer, settings, masks, storage=torch.float64)
    yield case("storage", "subnormal-weights", layer, POST, storage=torch.float16, weight_changes=subnormal)


def _textbook(layer: str) -> Iterator[Plan]:
    settings = {**PRE, "d_model": 64, "nhead": 4, "dim_feedforward": 256}
    for name, masks in (("nomask", ()), ("causal", CAUSAL)):
        yield case("textbook", name, layer, settings, masks, batch=8, length=12, memory=10, default_init=True)
