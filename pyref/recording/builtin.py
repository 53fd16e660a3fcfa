"""Records the built-in suite."""

from __future__ import annotations

import fnmatch

import torch

from . import CannotRecord, layer_cases, model_cases
from .plan import Planner
from .store import Dump


def record(seed: int, pattern: str) -> Dump:
    """Records the cases whose name matches. One that this environment cannot run is listed as skipped."""
    torch.set_num_threads(1)  # faster at these sizes, and the same sums on any number of cores
    planner = Planner(seed)
    dump = Dump("the built-in cases", planner.weights)
    for plan in (*layer_cases.plans(), *model_cases.plans()):
        if not fnmatch.fnmatchcase(plan.name, pattern):
            continue
        try:
            dump.records.append(planner.record(plan))
        except CannotRecord as error:
            dump.skipped[plan.name] = str(error)
        except (AssertionError, AttributeError, RuntimeError, TypeError) as error:  # how an old PyTorch declines
            dump.skipped[plan.name] = f"{type(error).__name__}: {error}"
    return dump
