"""Finds where a class drops in train mode, and at what rates."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from pyref.base import vocabulary
from pyref.base.errors import guess
from pyref.checks.train import Averaging, Unfamiliar, averaged, in_training
from pyref.lift.inferring import Inference
from pyref.lift.rebuilding import rebuild

_RATE = 0.25


def measure(found: Inference, others: list[Inference]) -> dict[str, Any]:
    """`others` are builds with other options, which may drop elsewhere. The checks report any error."""
    try:
        drops = [drop for build in (found, *others) for drop in guess(_drops, build) or []]
        return {"asked": list(_asked(found)), "drops": drops}
    except Unfamiliar:
        return {}


def _asked(found: Inference) -> Iterator[dict[str, Any]]:
    """The rates at which the class drops when each of its arguments alone asks for dropout."""
    made = [claim for claim in found.recipe.claims.get("dropout", []) if not claim.is_field]
    for claim in made:
        if vocabulary.is_plain(claim.name):
            is_given = claim.is_fixed or "dropout" in found.settings
            alone = functools.partial(rebuild, found, {"dropout": 0.0}, **{claim.name: _RATE})
            build = found if is_given else guess(alone)
            mode = Averaging()
            if build and guess(averaged, in_training(build), mode) is not None:
                rate = claim.value if is_given else _RATE
                yield {"argument": claim.name, "rate": rate, "seen": [drop.rate for drop in mode.drops]}


def _drops(found: Inference) -> list[dict[str, Any]]:
    """Where each dropout acts. With every branch silenced, only one on the skip still moves the output."""
    trial, mode = in_training(found), Averaging()
    averaged(trial, mode)
    config = found.anatomy.config
    widths = config["d_model"], config["dim_feedforward"], found.anatomy.attentions[0].head_dim
    scores = {(trial.length, keys) for keys in (trial.length, trial.memory_length) if keys not in widths}
    if trial.length in (*widths, trial.heads):
        scores.clear()  # they could not be told from features

    original = trial.instance.flat()
    silenced = original.clone()
    for name, labels in found.weights.roles.items():
        if "out_proj" in name or "linear2" in name or "post_norm" in name:
            silenced[labels] = 0
    has_all_outputs = all(attention.out for attention in found.anatomy.attentions)
    trial.instance.load(silenced)
    try:
        outputs = [
            averaged(trial, Averaging(lambda drop, off=off: drop.index != off)).nan_to_num()  # type: ignore[misc]
            for off in range(-1, len(mode.drops))
        ]
    finally:
        trial.instance.load(original)
    return [
        {
            "on_scores": drop.is_signed and tuple(drop.shape[-2:]) in scores,
            "on_skip": has_all_outputs and not torch.equal(output, outputs[0]),
            "is_first": drop.is_first,
            "is_last": drop is mode.drops[-1],
        }
        for drop, output in zip(mode.drops, outputs[1:])
    ]
