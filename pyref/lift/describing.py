"""Puts what was observed of a class into the reply that the Go side reads."""

from __future__ import annotations

from typing import Any

import torch

from pyref import checks
from pyref.base.errors import guess
from pyref.base.lines import line, methods
from pyref.base.versions import versions
from pyref.lift import dropout, inferring, training
from pyref.lift.claims import Claims
from pyref.lift.inferring import Inference
from pyref.load import source


def describe(found: Inference, claims: Claims) -> dict[str, Any]:
    only, longest = found.lengths
    builds = [found, *claims.others.values()]
    measured = checks.measure([*builds])
    has_cache = any("gap" in result for result in measured.get("pieces", ()))
    steps = {path: line(origin) for path, origin in found.anatomy.origins.items() if origin}
    return {
        "config": claims.config,
        "another_design": found.anatomy.is_another_design,
        "seen": found.anatomy.config,
        "sources": {**methods(found.trial.instance.module), **steps},
        "offset_gains": found.anatomy.offsets,
        "given_tables": bool(found.trial.tables.packing),
        "varies": claims.varies,
        "fixed_feedforward": claims.fixed_feedforward,
        "built": found.recipe.spelled(),
        "weight_map": found.weights.describe(),
        "parameters": _parameters(found),
        "counts": claims.counts,
        "heads": claims.heads,
        "masks": [argument.describe() for argument in found.masks],
        "idle_masks": [argument.name for argument in found.masks if argument.state == "ignored"],
        "only_length": only,
        "max_length": longest,
        "training": training.measure(found),
        "dropout": dropout.measure(found, builds[1:]),
        "checks": measured,
        "environment": versions(),
        "upcasts": bool(guess(lambda: inferring.in_dtype(found, torch.float64).casts.lifted_data)),
        "untried": claims.untried + _untried(found, has_cache),
        "notes": [*found.anatomy.notes, *found.weights.notes, *source.skipped(found.recipe.namespace)],
    }


def describe_wide(found: Inference, claims: Claims, wide: Inference) -> dict[str, Any]:
    """Describes a narrow build, with the sizes of a wide one."""
    widths = {
        key: shape[axis]
        for key, role, axis in (("d_model", "in_proj_weight", 1), ("dim_feedforward", "linear1.weight", 0))
        for name, shape in wide.weights.shapes.items()
        if name.endswith(role)
    }
    return {
        **describe(found, claims),
        "config": {**claims.config, **widths},
        "seen": {**found.anatomy.config, **widths},
        "built": wide.recipe.spelled(),
        "weight_map": wide.weights.describe(),
        "parameters": _parameters(wide),
    }


def _parameters(found: Inference) -> list[int]:
    """The number of parameters that PyTorch sees, and that number evened out for what is no fault."""
    instance = found.trial.instance
    hidden = tuple(f"{path}." for path in instance.unregistered)
    counted = [name for name in instance.parameters if not name.startswith(hidden) and name not in found.idle]
    count = sum(instance.parameters[name].numel() for name in counted)
    for attention in found.anatomy.attentions:
        # The softmax cancels a bias on the keys, so leaving that one out changes nothing.
        if attention.q.bias.any() and not attention.k.bias.any() and not attention.rope:
            name = next(name for name in found.weights.roles if name.endswith("in_proj_weight"))
            count += len(attention.k.bias) * found.weights.shapes[name][0] // len(found.weights.roles[name])
    return [
        sum(p.numel() for name, p in instance.parameters.items() if not name.startswith(hidden)),
        count - found.anatomy.head_biases,
    ]


def _untried(found: Inference, has_cache: bool) -> list[str]:
    call, masker = found.trial.call, found.masker
    exercised = {argument.name for argument in found.masks} | {masker.flag}
    roles = ["input", "memory", "training", "targets", "types", "echo"]
    roles += ["boundaries"] if any(a.required for a in call.named("boundaries")) else []
    roles += ["rotation"] if found.trial.tables.packing else ["alibi"] if found.trial.tables.alibi else []
    roles += ["cache", "cache_flag", "start", "positions"] if has_cache else []
    left = [a.name for a in call.arguments if a.role not in roles and a.name not in exercised]
    untried = [f"forward's {name}" for name in left]
    if masker.flag and not masker.flag_acts_alone:
        untried.append(f"{masker.flag} with no mask")
    fixed = [name for name in dict.fromkeys(found.recipe.left_alone) if name not in ("device", "dtype")]
    return untried + [f"the constructor's {name}" for name in fixed]
