"""Chooses a reference's other builds, so that each thing which a small one loses is in some case."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from pyref.against.cases import miniature, models, sides
from pyref.against.cases.builds import USUAL, Build
from pyref.against.cases.inputs import LONG
from pyref.against.cases.subject import Subject
from pyref.against.trace.parts import layers_of
from pyref.against.trace.watching import generic
from pyref.base.errors import Refusal, guess
from pyref.subject.building import Recipe

# Each stretches a few axes, and so stays cheap.
_STRETCHED = {
    "long": {"d_model": 32, "nhead": 2, "num_kv_heads": 1, "dim_feedforward": 40, "context": LONG + 3},
    "many-heads": {"d_model": 256, "nhead": 32, "num_kv_heads": 8, "dim_feedforward": 72},
    "wide": {"d_model": 1024, "nhead": 8, "num_kv_heads": 8, "dim_feedforward": 4096},
}
_MOST_PARAMETERS, _MOST_LAYERS, _MOST_EXPERTS = 15_000_000, 12, 64


@dataclasses.dataclass(frozen=True)
class Variant:
    name: str
    sizes: Mapping[str, Any]
    words: str  # what it tries, for a scope
    needs: tuple[str, ...]  # the settings that a class must take


def variants(usual: Build) -> Iterator[Variant]:
    """The other builds, as far as the reference takes other sizes and they are not pinned."""
    recipe, settings = usual.reference.recipe, usual.request.settings
    if not recipe or usual.request.own is not None:
        return
    if recipe.is_lent:  # a miniature has all the rest
        words = "its own counts of heads and experts"
        yield Variant("own-counts", {"keeps_counts": True}, words, ("fields",))
        yield from _of_layers(usual, recipe)
        return
    # A config has a count of heads even where the class has no use for one.
    tape = guess(usual.reference.tape, usual.inputs.sized(2, 9), torch.float32)
    has_heads = not tape or any(s.is_data_product() or any(v.dim() > 3 for v in s.values) for s in tape.steps)
    of_layers = list(_of_layers(usual, recipe))
    # A length may count in only one kind of layer.
    deepest = of_layers[-1].sizes if of_layers and "num_layers" in of_layers[-1].sizes else usual.sizes
    of_lengths = _of_lengths(usual, deepest)
    for variant in (*_stretched(usual.reference), *_of_counts(usual, recipe), *of_layers, *of_lengths):
        if not has_heads and variant.name in ("many-heads", "other-head-width"):
            continue
        if not has_heads:
            variant = dataclasses.replace(variant, needs=tuple(k for k in variant.needs if "head" not in k))
        if all(key not in settings and (key == "fields" or recipe.takes(key)) for key in variant.needs):
            yield variant


def fit(build: Build, variant: Variant, usual: Build) -> None:
    """Settles a build with its class. Raises Refusal if the class cannot follow the reference there."""
    assert usual.candidate and usual.candidate.recipe
    recipe = usual.candidate.recipe
    own, its = (type(models.config_of(side.module)) for side in (usual.candidate, usual.reference))
    for key in variant.needs:
        if not (own is its and not recipe.new if key == "fields" else recipe.takes(key)):
            raise Refusal(f"it is not built from the reference's {key}")
    mine, before = build.settle().pairing, usual.pairing
    unpaired = [{generic(piece.name) for piece in (*p.missing, *p.extra)} for p in (mine, before)]
    if unpaired[0] != unpaired[1] or (usual.swaps and len(mine.links) != len(before.links)):
        raise Refusal("its weights no longer go with the reference's at those sizes")


def _stretched(reference: Subject) -> Iterator[Variant]:
    size = sum(parameter.numel() for parameter in reference.module.parameters())
    for name, sizes in _STRETCHED.items():
        growth = size * (sizes["d_model"] / USUAL["d_model"]) ** 2 / _MOST_PARAMETERS
        if growth > 1:  # as for a stack, or many experts
            sizes = {**sizes, "dim_feedforward": 328, "d_model": sizes["d_model"] // (2 if growth > 3 else 1)}
        words = f"d_model {sizes['d_model']} in {sizes['nhead']} heads"
        yield Variant(name, {"context": USUAL["context"], **sizes}, words, ("d_model", "nhead"))


def _of_counts(usual: Build, recipe: Recipe) -> Iterator[Variant]:
    """A head width that is not d_model / heads, and the real counts of heads, groups and experts."""
    words = "a head width other than d_model / heads"
    yield Variant("other-head-width", {**usual.sizes, "head_dim": 24}, words, ("head_dim",))
    counts = {key: recipe.defaults[key] for key in ("nhead", "num_kv_heads") if key in recipe.defaults}
    if 1 < recipe.defaults.get("num_experts", 0) <= _MOST_EXPERTS:
        counts.update({key: n for key, n in recipe.defaults.items() if key in sides.OF_EXPERTS})
    if "nhead" in counts and any(usual.sizes.get(key) != count for key, count in counts.items()):
        narrow = {"d_model": 8 * counts["nhead"], "dim_feedforward": 24}
        sizes = {**usual.sizes, "num_kv_heads": counts["nhead"], **counts, **narrow}
        words = ", ".join(f"{key} {count}" for key, count in counts.items())
        yield Variant("own-counts", sizes, words, ("d_model", *counts))


def _of_layers(usual: Build, recipe: Recipe) -> Iterator[Variant]:
    """The shortest run of a model's layers that has every kind or, for one layer, each other kind of it."""
    own = sides.stated(usual.reference) if recipe.is_lent else recipe.defaults
    count = min(own.get("num_layers", 0), _MOST_LAYERS)
    is_layer = "layer_index" in recipe.claims and not layers_of(usual.reference.module)
    if recipe.is_lent and not is_layer:
        return
    firsts = guess(_first_of_each_kind, recipe, count, is_layer) or []
    if is_layer:
        for index in firsts[1:]:
            sizes = {**usual.sizes, "layer_index": index}
            yield Variant(f"layer-{index}", sizes, f"the kind of layer {index}", ("layer_index",))
    elif firsts and firsts[-1] >= recipe.offered["num_layers"]:
        sizes = {**usual.sizes, "num_layers": firsts[-1] + 1}
        yield Variant("every-kind-of-layer", sizes, f"the kind of layer {firsts[-1]}", ("num_layers",))


def _first_of_each_kind(recipe: Recipe, count: int, is_layer: bool) -> list[int]:
    with torch.device("meta"):
        if is_layer:
            layers = [recipe.changed({"layer_index": index}).build() for index in range(count)]
        else:
            model = recipe.changed({"num_layers": count}).build()
            stacks = (m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count)
            layers = list(next(stacks))
    config = models.config_of(layers[0] if is_layer else model)
    return miniature.first_of_each_kind(layers, models.fields(config) if config else {})


def lengths(reference: Subject) -> dict[str, int]:
    """The reference's windows, chunks and original lengths."""
    own = sides.fields(reference)
    found = {**own, **(own.get("rope_parameters") or {})}
    is_unused = own.get("use_sliding_window") is False
    sizes = {name: n for name, n in found.items() if miniature.LENGTHS.search(name) and type(n) is int}
    return {name: n for name, n in sizes.items() if n > 0 and not (is_unused and "window" in name)}


def _of_lengths(usual: Build, sizes: Mapping[str, Any]) -> Iterator[Variant]:
    own = sides.fields(usual.reference)
    long = [key for key, value in lengths(usual.reference).items() if value > 64]
    if long and models.config_of(usual.reference.module) is not None:
        fields: dict[str, Any] = {key: miniature.SHORT for key in long if key in own}
        if nested := {key: miniature.SHORT for key in long if key in (own.get("rope_parameters") or {})}:
            fields["rope_parameters"] = {**own["rope_parameters"], **nested}
        yield Variant("short-lengths", {**sizes, "fields": fields}, f"lengths past {long[0]}", ("fields",))
