"""Tells whether an answer differs only because a router's tie fell the other way, as rounding lets it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyref.against.edits.search import Target, size
from pyref.against.trace.watching import Alterations, Call, Make, Site, Watcher

# Two votes tie within this share of a token's largest, which is a few dozen roundings in float32.
_TIE = 4e-6
_MOST_TIES = 8


class _Ties(Watcher):
    def __init__(self, target: Target) -> None:
        super().__init__(target.case.build.reference.instance(target.dtype).module, Alterations())
        self.found: list[tuple[Site, Make]] = []

    def wants(self, name: str) -> bool:
        return name == "topk"

    def see(self, call: Call) -> Any:
        result = super().see(call)
        if call.site.name != "topk":
            return result
        with self.paused():
            votes, count = call.args[0].detach(), result[1].shape[-1]
            if votes.is_floating_point() and count < votes.shape[-1]:
                self.found += [(call.site, make) for make in _flips(votes, count)]
        return result


def _flips(votes: Tensor, count: int) -> Iterator[Make]:
    """For each tie, the change that lets its loser win."""
    best, which = votes.topk(count + 1)
    width = _TIE * best.abs().amax(-1)
    gap = best[..., -2] - best[..., -1]
    for row in ((gap < width) & (best[..., -1] != 0)).nonzero().tolist():  # a 0 stands for no vote
        nudge = torch.zeros_like(votes)
        nudge[(*row, int(which[(*row, -1)]))] = 2 * gap[tuple(row)] + width[tuple(row)] / 8
        yield lambda call, *_, nudge=nudge: call.again({0: call.args[0] + nudge})


def explain(target: Target) -> bool:
    if target.dtype is not torch.float32 or target.case.input.has_gradients:
        return False
    case, ties = target.case, _Ties(target)
    case.build.load(case.input.weights)
    error = target.error_of(case.build.reference.run(case.input, target.dtype, ties))
    kept: dict[Site, list[tuple[Make, float]]] = {}
    for site, make in ties.found[:_MOST_TIES]:
        tried = {**kept, site: [*kept.get(site, []), (make, 1.0)]}
        left = target.error_of(case.build.reference.altered(case.input, target.dtype, Alterations(tried)))
        kept, error = (tried, left) if size(left) < 0.9 * size(error) else (kept, error)
    return bool(kept) and target.is_met(error)
