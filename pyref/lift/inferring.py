"""Finds a build and a call of a class in which it turns out to be a Transformer block."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pyref.base.errors import Refusal, attempt
from pyref.base.lines import with_line
from pyref.lift.anatomy import Anatomy, dissect
from pyref.lift.weights import WeightMap
from pyref.subject import probing
from pyref.subject.building import Recipe
from pyref.subject.calling import calls
from pyref.subject.discovery import LONG, NotABlock, advice, build, find_trial, first_success, lengths
from pyref.subject.instance import Instance
from pyref.subject.runnable import Runnable
from pyref.subject.trial import Trial

# A head this wide can tell RoPE's base from a scaling, and its pairing if it is partial.
ROTARY_WIDTH = 16


@dataclasses.dataclass
class Inference(Runnable):
    """A class that runs, and what it is made of."""

    anatomy: Anatomy
    weights: WeightMap
    # Parameters that only serve another output, or a cross-attention which this build lacks.
    idle: list[str]

    @property
    def config(self) -> Mapping[str, Any]:
        return self.anatomy.config


def infer(recipes: Iterable[Recipe], expression: str | None, settings: Mapping[str, Any]) -> Inference:
    found = first_success(recipes, lambda recipe: _run_and_dissect(recipe, expression, settings))
    found = _refitted(found, expression)
    probe(found)
    return found


def _refitted(found: Inference, expression: str | None) -> Inference:
    """Builds the class again wherever the first build shows that another would say more about it."""
    for suggest in (_later_layer, _own_key_heads, _wider_heads, _wider_heads):
        changes = suggest(found)
        if changes and changes.keys() <= found.recipe.claims.keys() - found.settings.keys():
            with contextlib.suppress(Refusal):
                found = _run_and_dissect(found.recipe.changed(changes), expression, found.settings)
    return found


def _later_layer(found: Inference) -> dict[str, int]:
    """A model's first layer may leave its norm to the embeddings."""
    return {"layer_index": 1} if found.anatomy.lacks_a_norm else {}


def _own_key_heads(found: Inference) -> dict[str, int]:
    """A class whose defaults share key heads is reviewed with shared ones."""
    defaults, heads = found.recipe.defaults, found.anatomy.config["nhead"]
    shared = defaults.get("num_kv_heads", 0)
    if not 0 < shared < defaults.get("nhead", heads):
        return {}
    return {"num_kv_heads": next(n for n in (shared, 2, 1) if heads % n == 0 and (n < heads or n == 1))}


def _wider_heads(found: Inference) -> dict[str, int]:
    config = found.anatomy.config
    width = ROTARY_WIDTH * (4 if "rope_scaling" in config else 1)
    is_narrow = "rope" in config and found.anatomy.attentions[0].head_dim < width
    return {"d_model": config["nhead"] * width} if is_narrow else {}


def in_dtype(found: Inference, dtype: torch.dtype) -> Instance:
    instance = build(dataclasses.replace(found.recipe), dtype)
    instance.make_parameters(dataclasses.replace(found.trial, instance=instance).attempt)
    return instance


def _run_and_dissect(recipe: Recipe, expression: str | None, settings: Mapping[str, Any]) -> Inference:
    failures: list[Refusal] = []
    instance = build(recipe, torch.float32)
    likeliest = None
    for index, call in enumerate(calls(instance.module, expression, recipe.namespace)):
        try:
            found = match(recipe, find_trial(recipe, instance, call, settings), settings)
        except Refusal as failure:
            failures.append(failure)
            continue
        if not found.weights.unused:
            return found
        # An optional memory that the class runs with and has no attention for, though it may have the norm.
        is_off = any(isinstance(failure, NotABlock) for failure in failures) and not call.named("memory")
        if is_off and all(len(instance.shapes()[name]) == 1 for name in found.weights.unused):
            return dataclasses.replace(found, idle=found.idle + found.weights.unused)
        # Unused parameters are the class's fault only under the likeliest reading. Under another, a decoder
        # may just have been called without its memory.
        likeliest = found if index == 0 else likeliest
    if likeliest:
        return likeliest
    raise next((failure for failure in failures if isinstance(failure, NotABlock)), failures[0])


def match(
    recipe: Recipe, trial: Trial, settings: Mapping[str, Any], is_another_design: bool | None = None
) -> Inference:
    def dissected() -> Inference:
        # One example if it can be, so that a loop over the batch does not look like a stack.
        single = dataclasses.replace(trial, batch=1)
        graph = (trial if single.attempt() is None else single).trace()
        anatomy = dissect(graph, settings, is_another_design)
        weights = WeightMap(anatomy)
        if anatomy.config["layer"].startswith(("decoder", "transformer")) != bool(trial.call.named("memory")):
            raise Refusal("it has two attentions and no memory, or a memory and one attention")
        return Inference(recipe, trial, settings, [], False, (0, 0), anatomy, weights, anatomy.beside)

    found = attempt(dissected)  # code can be stranger than any rule here expects
    if isinstance(found, Inference):
        return found
    cause = found if isinstance(found, Refusal) else f"following it failed with {with_line(found)}"
    raise NotABlock(
        f"{recipe.name} runs, but cannot be matched with PyTorch's block: {cause}."
        f"{advice(recipe, trial.call)}"
    ) from found


def probe(found: Inference) -> None:
    """Finds what the masks take, whether the class hides the future, and how long a sequence may be."""
    heads = found.anatomy.config["nhead"]
    trial = dataclasses.replace(found.trial, heads=heads)
    if found.anatomy.config["layer"] == "transformer":
        trial = dataclasses.replace(trial, call=trial.call.with_encoder())
    if trial.batch == heads:
        trial = dataclasses.replace(trial, batch=5)
    queries = [attention.q.weight for attention in found.anatomy.attentions]
    try:
        found.masks, found.trial = probing.mask_arguments(trial, queries)
    except Refusal as failure:
        hint = advice(found.recipe, trial.call)
        raise Refusal(f"cannot call {found.recipe.name}: {failure}.{hint}") from failure
    found.is_causal = probing.means_to_hide_future(found.trial, found.trial.trace())
    found.lengths = lengths(found.trial, found.settings)
    config = {**found.anatomy.config, "batch_first": trial.batch_first, "causal": found.is_causal}
    found.anatomy = dataclasses.replace(found.anatomy, config=config)
    if "vocab_size" in config:
        if not trial.batch_first and not found.anatomy.positions_first:
            found.anatomy.notes.append("Attention runs along the batch axis: is batch_first=True missing?")
        config.setdefault("context", min(found.lengths[1] or LONG, found.recipe.offered["context"]))
