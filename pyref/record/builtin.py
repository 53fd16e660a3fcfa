"""Records the built-in suite."""

from __future__ import annotations

import contextlib
import fnmatch
from collections.abc import Iterator

import torch

from pyref.base.errors import Refusal

from . import Recipe, layer_cases, model_cases, tiny_models
from .plan import Planner
from .store import Dump


def record(seed: int, pattern: str, recipes: list[Recipe]) -> Dump:
    """Records the cases whose name or group matches. One that cannot run here is listed as skipped."""

    def chosen(*names: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for name in names)

    torch.set_num_threads(1)  # faster at these sizes, and the same sums on any number of cores
    planner = Planner(seed)
    pickled = {"weights", "stacks", *(plan.group for plan in layer_cases.plans())}
    dump = Dump("the built-in cases", planner.weights, pickled=pickled)
    for plan in (*layer_cases.plans(), *model_cases.plans()):
        if chosen(plan.name, plan.group):
            with _skipping(dump, plan.name):
                dump.records.append(planner.record(plan))
    for recipe in recipes:
        name = f"{tiny_models.GROUP}-{recipe['name']}"
        if chosen(name, tiny_models.GROUP):
            with _skipping(dump, name):
                tiny_models.record(dump, recipe, seed)
    return dump


@contextlib.contextmanager
def _skipping(dump: Dump, name: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        dump.skipped[name] = str(error)
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:  # how an old release declines
        dump.skipped[name] = f"{type(error).__name__}: {error}"
