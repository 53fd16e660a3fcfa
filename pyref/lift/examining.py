"""Examines the class that a request names, and describes it for the Go side.

It is examined at narrower widths than the request demands where that is possible.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from pyref import checks
from pyref.base.errors import Refusal, guess
from pyref.base.lines import line, methods
from pyref.base.versions import versions
from pyref.lift import inferring, rebuilding, training
from pyref.lift.answering import Answerer, Demanded
from pyref.lift.claims import Claims, read
from pyref.lift.inferring import Inference
from pyref.load import source
from pyref.subject import live
from pyref.subject.building import Recipe

_WIDTHS = ("d_model", "dim_feedforward")
# From this d_model on, tracing and training a class take longer than all its cases.
_WIDE = 512


def examine(request: Mapping[str, Any]) -> tuple[dict[str, Any], Answerer]:
    """Returns the class's description, and what answers its cases."""
    request = {**request, **request["candidate"]}
    namespace, settings = source.namespace(request), request["settings"]
    with contextlib.suppress(Refusal):
        if settings.get("d_model", 0) >= _WIDE and (examined := _examine_narrow(namespace, request)):
            return examined
    recipes = live.recipes(namespace, request["class"], request["new"] or None, settings)
    try:
        found = inferring.infer(recipes, request["call"] or None, settings)
    except Refusal as failure:
        raise Refusal("\n".join([str(failure), *source.skipped(namespace)])) from failure
    claims = read(found)
    return _describe(found, claims, found), Answerer(found, claims)


def _examine_narrow(
    namespace: dict[str, Any], request: Mapping[str, Any]
) -> tuple[dict[str, Any], Answerer] | None:
    """None unless the class is seen to be the same design at any width."""
    arguments, settings = (namespace, request["class"], request["new"] or None), request["settings"]
    demanded = {key: settings[key] for key in _WIDTHS if key in settings}
    others = {key: value for key, value in settings.items() if key not in _WIDTHS}
    others["nhead"] = next(live.recipes(*arguments, settings)).offered["nhead"]
    recipes = [recipe for recipe in live.recipes(*arguments, others) if not recipe.own_sizes]
    if not _may_be_narrow(recipes[0], demanded["d_model"]):
        return None
    found = inferring.infer(recipes, request["call"] or None, others)
    claims = read(found)
    wide = rebuilding.widen(found, demanded, torch.float32) if "d_model" in claims.varies else None
    if wide is None:
        return None
    description = _describe(found, claims, wide)
    description["narrow"] = {key: found.config[key] for key in _WIDTHS}
    widths = {
        key: shape[axis]
        for key, role, axis in (("d_model", "in_proj_weight", 1), ("dim_feedforward", "linear1.weight", 0))
        for name, shape in wide.weights.shapes.items()
        if name.endswith(role)
    }
    config = {**claims.config, **widths}
    description.update(config=config, seen={**found.config, **widths})
    return description, Answerer(found, claims, Demanded(demanded, {key: config[key] for key in _WIDTHS}))


def _may_be_narrow(recipe: Recipe, d_model: int) -> bool:
    """False for a class that is as wide whatever it is given."""
    if recipe.is_live:
        return False
    with rebuilding.undrawn():
        built = guess(recipe.build)
    return built is None or all(sum(size >= d_model for size in p.shape) < 2 for p in built.parameters())


def _describe(found: Inference, claims: Claims, built: Inference) -> dict[str, Any]:
    """`built` is the class at the widths that are demanded."""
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
        "built": built.recipe.spelled(),
        "weight_map": built.weights.describe(),
        "parameters": _parameters(built),
        "counts": claims.counts,
        "heads": claims.heads,
        "masks": [argument.describe() for argument in found.masks],
        "idle_masks": [argument.name for argument in found.masks if argument.state == "ignored"],
        "only_length": only,
        "max_length": longest,
        "training": training.measure(found),
        "dropout": training.measure_dropout(found, builds[1:]),
        "checks": measured,
        "environment": versions(),
        "upcasts": bool(guess(lambda: inferring.in_dtype(found, torch.float64).casts.lifted_data)),
        "untried": claims.untried + _untried(found, has_cache),
        "notes": [*found.anatomy.notes, *found.weights.notes, *source.skipped(found.recipe.namespace)],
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
    shown = sum(p.numel() for name, p in instance.parameters.items() if not name.startswith(hidden))
    return [shown, count - found.anatomy.head_biases]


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
