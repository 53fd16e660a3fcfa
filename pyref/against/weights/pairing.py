"""Draws a reference's weights, and finds the place of each in a candidate."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor, nn

from pyref.against.cases.inputs import Input, generator
from pyref.against.cases.subject import Subject, Weights
from pyref.against.trace.tape import weights_of
from pyref.against.trace.watching import generic
from pyref.against.weights import pieces
from pyref.against.weights.pieces import OTHER, TABLE, Piece

# What the matrices are multiplied by, so that scores are far from zero, and so that every eps counts.
FACTORS = {"usual": 1.0, "sharp": 6.0, "faint": 0.02}


def draw(module: nn.Module, seed: int) -> dict[str, Tensor]:
    """Every weight at random: default ones and zeros would hide whole paths."""
    drawn: dict[int, Tensor] = {}
    weights = weights_of(module)
    for name, weight in weights_of(module, once=True).items():
        owner = type(module.get_submodule(name.rpartition(".")[0])).__name__
        noise = torch.randn(weight.shape, generator=generator(seed, name))
        if _is_matrix(weight):
            fan_in = (
                len(weight)
                if owner == "Conv1D"
                else weight[0].numel()
                if "Conv" in owner
                else weight.shape[-1]
            )
            drawn[id(weight)] = noise * (0.5 if "Embedding" in owner else fan_in**-0.5)
        else:
            drawn[id(weight)] = 0.3 * noise if _is_shift(name) else (0.25 * noise).exp()
    return {name: drawn[id(weight)] for name, weight in weights.items()}


def scaled(weights: Weights, kind: str) -> Weights:
    def factor(name: str, weight: Tensor) -> float:
        return FACTORS[kind] if _is_matrix(weight) or (kind == "faint" and _is_shift(name)) else 1.0

    return weights if kind == "usual" else {name: w * factor(name, w) for name, w in weights.items()}


def _is_matrix(weight: Tensor) -> bool:
    return sum(size > 1 for size in weight.shape) > 1 or (weight.dim() == 2 and len(weight) == 1)


def _is_shift(name: str) -> bool:
    return bool(re.search(r"(bias|beta|shift|mean|\bb(_?\d)?)$", name))


@dataclasses.dataclass
class Pairing:
    """Which of the candidate's weights holds each of the reference's."""

    named: list[str]  # filled by name, as load_state_dict would
    links: list[tuple[Piece, Piece]]  # the reference's piece first
    # What each side uses and the other lacks.
    missing: list[Piece]
    extra: list[Piece]
    idle: list[str]  # the candidate's weights that its output does not depend on

    def fill(self, weights: Weights, own: Weights) -> Weights:
        """The candidate's weights. Those with no pair keep their own values."""
        filled = {**own, **{name: weights[name] for name in self.named}}
        filled.update({mine.name: own[mine.name].clone() for _, mine in self.links})
        for theirs, mine in reversed(self.links):  # a weight with two parts keeps its first
            mine.write(filled[mine.name], theirs.read(weights[theirs.name]))
        return filled

    def swaps(self) -> Iterator[tuple[int, int]]:
        """Pairs of the reference's pieces that might change places. The missing follow the linked."""
        theirs = [piece for piece, _ in self.links] + self.missing
        free = [
            i
            for i in range(len(theirs))
            if i >= len(self.links) or not all(p.is_claimed for p in self.links[i])
        ]
        for a, b in itertools.combinations(free, 2):
            if a < len(self.links) and _shape(theirs[a]) == _shape(theirs[b]):
                yield a, b

    def swapped(self, a: int, b: int) -> Pairing:
        theirs = [piece for piece, _ in self.links] + self.missing
        theirs[a], theirs[b] = theirs[b], theirs[a]
        links = [(piece, mine) for piece, (_, mine) in zip(theirs, self.links)]
        return dataclasses.replace(self, links=links, missing=theirs[len(links) :])


def _shape(piece: Piece) -> Hashable:
    return piece.kind, len(piece.rows), piece.width


def match(reference: Subject, candidate: Subject, input: Input) -> Pairing:
    """Both must hold weights that let every signal through."""
    theirs, mine = weights_of(reference.module), weights_of(candidate.module)
    named = [name for name, weight in mine.items() if name in theirs and theirs[name].shape == weight.shape]
    if len(named) == len(mine) == len(theirs):
        return Pairing(named, [], [], [], [])
    cut = [pieces.cut(side.survey(input)) for side in (reference, candidate)]
    used = {id(mine[piece.name]) for piece in cut[1]}
    missing, extra = ([piece for piece in side if piece.name not in named] for side in cut)
    idle = [name for name, weight in mine.items() if id(weight) not in used and name not in named]
    found = Pairing(named, [], missing, extra, idle)
    # From the surest likeness to the least sure.
    names = _last_names(theirs, cut[0]), _last_names(mine, cut[1])
    _pair(found, lambda p: (_shape(p), names[0].get(p) or names[1].get(p) or p), _in_order)
    # A name that both sides give a module is a claim, whatever part it plays.
    found.links = [(_claimed(a), _claimed(b)) for a, b in found.links]
    _pair(found, lambda p: (_shape(p), p.role), _in_order)
    _pair(found, lambda p: (p.kind, p.role, p.width), _end_to_end)
    _pair(found, _shape, _in_order)
    _pair(found, lambda p: (_shape(p), p.role), _by_depth)
    _pair(found, lambda p: (p.kind, p.width), _end_to_end)
    for side in (found.missing, found.extra):
        side[:] = [piece.flat() if piece.kind in (TABLE, OTHER) else piece for piece in side]
    _pair(found, _shape, _by_depth)
    return found


Links = list[tuple[Piece, Piece]]


def _pair(
    found: Pairing, likeness: Callable[[Piece], Hashable], link: Callable[[list[Piece], list[Piece]], Links]
) -> None:
    for key in dict.fromkeys(map(likeness, found.missing)):
        theirs, mine = (
            [piece for piece in side if likeness(piece) == key] for side in (found.missing, found.extra)
        )
        links = link(theirs, mine)
        is_whole = link is _end_to_end and bool(links)
        taken = {*theirs, *mine} if is_whole else {piece for pair in links for piece in pair}
        found.links += links
        found.missing, found.extra = (
            [p for p in side if p not in taken] for side in (found.missing, found.extra)
        )


def _claimed(piece: Piece) -> Piece:
    return dataclasses.replace(piece, is_claimed=True)


def _last_names(weights: Weights, cut: list[Piece]) -> dict[Piece, str]:
    """The last names, such as w1.weight, of the whole weights that have theirs just once in a layer."""
    paths = collections.defaultdict(set)
    for name in weights:
        paths[".".join(name.split(".")[-2:])].add(generic(name))
    portions = collections.Counter(piece.name for piece in cut)
    ends = {piece: ".".join(piece.name.split(".")[-2:]) for piece in cut if portions[piece.name] == 1}
    return {
        piece: end
        for piece, end in ends.items()
        if len(paths[end]) == 1 and not end[0].isdigit() and "." in end
    }


def _in_order(theirs: list[Piece], mine: list[Piece]) -> Links:
    return list(zip(theirs, mine)) if len(theirs) == len(mine) else []


def _end_to_end(theirs: list[Piece], mine: list[Piece]) -> Links:
    """Links sides that hold the same rows in other portions, as with a weight for each head or expert."""
    ends = [list(itertools.accumulate(len(piece.rows) for piece in side)) for side in (theirs, mine)]
    if not mine or ends[0][-1] != ends[1][-1]:
        return []

    def between(side: list[Piece], its_ends: list[int], start: int, end: int) -> Piece:
        piece, last = next((piece, last) for piece, last in zip(side, its_ends) if last >= end)
        return piece.part(start - last + len(piece.rows), end - start)

    cuts = [0, *sorted({*ends[0], *ends[1]})]
    return [(between(theirs, ends[0], *span), between(mine, ends[1], *span)) for span in zip(cuts, cuts[1:])]


def _by_depth(theirs: list[Piece], mine: list[Piece]) -> Links:
    """Links each piece of the side that has fewer to the one that lies as deep, keeping their order."""
    fewer, more = sorted((theirs, mine), key=len)
    links, start = [], 0
    for index, piece in enumerate(fewer):
        choices = range(start, len(more) - len(fewer) + index + 1)
        start = 1 + min(choices, key=lambda choice: math.fabs(more[choice].depth - piece.depth))
        links.append((piece, more[start - 1]) if fewer is theirs else (more[start - 1], piece))
    return links
