"""Tells whether a live module was loaded from its reference, and which of its weights differ if so."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pyref.against.cases.subject import Subject, Weights
from pyref.against.trace.tape import weights_of
from pyref.against.weights.pairing import Pairing


@dataclasses.dataclass
class Loaded:
    """The weights that the two sides came with, each rounded to the coarsest dtype of either."""

    dtype: torch.dtype
    reference: Weights
    candidate: Weights = dataclasses.field(default_factory=dict)
    differing: list[dict[str, Any]] = dataclasses.field(default_factory=list)


def of_reference(reference: Subject, dtype: torch.dtype) -> Loaded:
    return Loaded(dtype, _rounded(weights_of(reference.build(torch.float32)), dtype))


def find(reference: Subject, candidate: Subject, pairing: Pairing, dtype: torch.dtype) -> Loaded | None:
    """None unless most of its weights that are not constant are the reference's in any layout."""
    stored = weights_of(candidate.build(torch.float32))
    dtype = max([dtype, *(weight.dtype for weight in stored.values())], key=lambda d: torch.finfo(d).eps)
    loaded, mine = of_reference(reference, dtype), _rounded(stored, dtype)
    meant = pairing.fill(loaded.reference, mine)
    placed = {*pairing.named, *(piece.name for _, piece in pairing.links)}
    expected = [*loaded.reference.values(), *(meant[name] for name in placed)]
    known = torch.cat([sums for weight in expected for sums in _sums(weight)])
    telling = [weight for weight in mine.values() if weight.min() != weight.max()]
    copied = sum(any(torch.isin(sums, known).float().mean() > 0.5 for sums in _sums(w)) for w in telling)
    if not copied or 2 * copied < len(telling):
        return None
    for name, weight in mine.items():
        if not torch.equal(weight, meant[name]):
            owner = candidate.module.get_submodule(name.rpartition(".")[0])
            is_reordered = bool(next(_sums(weight)) == next(_sums(meant[name])))
            is_table = isinstance(owner, nn.Embedding)
            loaded.differing.append({"name": name, "is_reordered": is_reordered, "is_table": is_table})
    return dataclasses.replace(loaded, candidate=mine)


def _rounded(weights: Weights, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: weight.detach().to(dtype).float() for name, weight in weights.items()}


def _sums(weight: Tensor) -> Iterator[Tensor]:
    """Checksums that no order changes: of the whole, and for a matrix of each row and each column."""
    bits = weight.contiguous().view(torch.int32).long()
    mixed = (bits + 0x9E3779B1).mul_(bits).mul_(bits)
    yield mixed.sum().view(1)
    if weight.dim() > 1:
        yield from (mixed.flatten(1).sum(axis) for axis in (0, 1))
