"""Examines the class that a request names, at narrower widths than it demands where that is possible."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from pyref.base.errors import Refusal, guess
from pyref.lift import claims, describing, inferring, rebuilding
from pyref.lift.answering import Answerer, Demanded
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
    claimed = claims.read(found)
    return describing.describe(found, claimed), Answerer(found, claimed)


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
    claimed = claims.read(found)
    wide = rebuilding.widen(found, demanded, torch.float32) if "d_model" in claimed.varies else None
    if wide is None:
        return None
    description = describing.describe_wide(found, claimed, wide)
    widths = {key: description["config"][key] for key in _WIDTHS}
    description["narrow"] = {key: found.config[key] for key in _WIDTHS}
    return description, Answerer(found, claimed, Demanded(demanded, widths))


def _may_be_narrow(recipe: Recipe, d_model: int) -> bool:
    """False for a class that is as wide whatever it is given."""
    if recipe.is_live:
        return False
    with rebuilding.undrawn():
        built = guess(recipe.build)
    return built is None or all(sum(size >= d_model for size in p.shape) < 2 for p in built.parameters())
