"""Draws a reference's weights, and finds the place of each in a candidate."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor, nn

from pyref.against.cases import stored
from pyref.against.cases.inputs import Input, generator
from pyref.against.cases.subject import FEW, Subject, Weights
from pyref.against.trace.tape import weights_of
from pyref.against.trace.watching import generic
from pyref.against.weights import pieces
from pyref.against.weights.pieces import OTHER, TABLE, Piece

# What the matrices are multiplied by, so that scores are far from zero, and so that every eps counts.
QUIET = 1e-3
FACTORS = {"usual": 1.0, "sharp": 6.0, "faint": 0.02}


def draw(subject: Subject, seed: int) -> dict[str, Tensor]:
    """Every weight at random: default ones and zeros would hide whole paths."""
    drawn: dict[int, Tensor] = {}
    module = subject.module
    weights = weights_of(module)
    for name, weight in weights_of(module, once=True).items():
        owner = type(module.get_submodule(name.rpartition(".")[0])).__name__
        noise = torch.randn(weight.shape, generator=generator(seed, name))
        if name in subject.fixed_tables:
            drawn[id(weight)] = weight.detach().clone()
        elif _is_matrix(weight):
            inner = weight[0].numel() if "Conv" in owner else weight.shape[-1]
            fan_in = len(weight) if owner == "Conv1D" else inner
            drawn[id(weight)] = noise * (0.5 if "Embedding" in owner else fan_in**-0.5)
        else:
            drawn[id(weight)] = 0.3 * noise if _is_shift(name) else (0.25 * noise).exp()
    return {name: drawn[id(weight)] for name, weight in weights.items()}


def scaled(subject: Subject, weights: Weights, kind: str, quiet: Mapping[str, float] | None) -> Weights:
    """`quiet`, if it is given, has a factor for the only weights to change."""

    def factor(name: str, weight: Tensor) -> float:
        if name in subject.fixed_tables:
            return 1.0
        if quiet is not None:
            return quiet.get(name, 1.0)
        return FACTORS[kind] if _is_matrix(weight) or (kind == "faint" and _is_shift(name)) else 1.0

    if kind == "usual":
        return weights
    return {name: stored.times(weight, factor(name, weight)) for name, weight in weights.items()}


def _is_matrix(weight: Tensor) -> bool:
    return sum(size > 1 for size in weight.shape) > 1 or (weight.dim() == 2 and len(weight) == 1)


def _is_shift(name: str) -> bool:
    return bool(re.search(r"(bias|beta|shift|mean|\bb(_?\d)?)$", name))


@dataclasses.dataclass
class Pairing:
    """Which of the candidate's weights holds each of the reference's."""

    named: dict[str, str]  # filled whole, as load_state_dict would: the reference's name by the candidate's
    links: list[tuple[Piece, Piece]]  # the reference's piece first
    # What each side uses and the other lacks.
    missing: list[Piece]
    extra: list[Piece]
    idle: list[str]  # the candidate's weights that its output does not depend on

    def fill(self, weights: Weights, own: Weights) -> Weights:
        """The candidate's weights. Those with no pair keep their own values."""
        filled = {**own, **{mine: weights[theirs] for mine, theirs in self.named.items()}}
        filled.update({mine.name: own[mine.name].clone() for _, mine in self.links})
        for theirs, mine in reversed(self.links):  # a weight with two parts keeps its first
            mine.write(filled[mine.name], theirs.read(weights[theirs.name]))
        return filled

    def gradients(self, found: Weights, reference: nn.Module, candidate: nn.Module) -> dict[str, Tensor]:
        """The candidate's gradients by the reference's names. A tied weight gets their sum."""
        theirs, mine = _first_names(reference), _first_names(candidate)
        weights = weights_of(reference, once=True)
        sums = {name: found["output"].new_zeros(w.shape) for name, w in weights.items() if w.numel() <= FEW}
        held = {(theirs[its], mine[name]): None for name, its in self.named.items()}
        parts = {(theirs[a.name], mine[b.name], int(b.rows[0])): (a, b) for a, b in self.links}
        for their_name, my_name in (pair for pair in held if pair[0] in sums):
            sums[their_name] += found.get(f"grad.{my_name}", torch.nan)
        for (their_name, my_name, _), (a, b) in parts.items():
            if (their_name, my_name) not in held and their_name in sums:
                gradient = found.get(f"grad.{my_name}")
                total, more = sums[their_name], torch.nan if gradient is None else b.read(gradient)
                a.write(total, a.read(total) + more)
        others = {name: value for name, value in found.items() if name not in {f"grad.{key}" for key in mine}}
        known = {f"grad.{name}": total for name, total in sums.items() if not total.isnan().all()}
        return {**others, **known}

    def misfit(self, reference: nn.Module, candidate: nn.Module) -> str:
        """Names two weights that play one part and differ in size, if there are any."""
        for a, b in itertools.product(self.missing, self.extra):
            if (a.kind, a.role) == (b.kind, b.role):
                theirs, mine = weights_of(reference)[a.name].shape, weights_of(candidate)[b.name].shape
                return f"the reference's {a.name} is {list(theirs)}, and the class's {b.name} is {list(mine)}"
        return ""

    def ties(self, reference: nn.Module, candidate: nn.Module) -> bool:
        """Whether one weight of the candidate is both the reference's table of tokens and its other head."""
        theirs, mine = _first_names(reference), _first_names(candidate)
        pairs = {(mine[name], theirs[its]) for name, its in self.named.items()}
        whole = [(a, b) for a, b in self.links if len(b.rows) == len(weights_of(candidate)[b.name])]
        pairs |= {(mine[b.name], theirs[a.name]) for a, b in whole}
        return len(pairs) > len(dict(pairs))

    def swaps(self) -> Iterator[tuple[int, int]]:
        """Pairs of the reference's pieces that might change places. The missing follow the linked."""
        theirs = [piece for piece, _ in self.links] + self.missing
        claimed = {i for i, (its, mine) in enumerate(self.links) if its.is_claimed and mine.is_claimed}
        free = [i for i in range(len(theirs)) if i not in claimed]
        for a, b in itertools.combinations(free, 2):
            if a < len(self.links) and _shape(theirs[a]) == _shape(theirs[b]):
                yield a, b

    def swapped(self, a: int, b: int) -> Pairing:
        theirs = [piece for piece, _ in self.links] + self.missing
        theirs[a], theirs[b] = theirs[b], theirs[a]
        links = [(piece, mine) for piece, (_, mine) in zip(theirs, self.links)]
        return dataclasses.replace(self, links=links, missing=theirs[len(links) :])


def _first_names(module: nn.Module) -> dict[str, str]:
    """For each name of a weight, the first that the same weight has."""
    firsts = {id(weight): name for name, weight in weights_of(module, once=True).items()}
    return {name: firsts[id(weight)] for name, weight in weights_of(module).items()}


def _shape(piece: Piece) -> Hashable:
    return piece.kind, len(piece.rows), piece.width


def match(reference: Subject, candidate: Subject, input: Input) -> Pairing:
    """Both must hold weights that let every signal through."""
    theirs, mine = weights_of(reference.module), weights_of(candidate.module)
    named = {
        name: its
        for name, its in _by_name(theirs, mine).items()
        if _is_turned(candidate.module, name) == _is_turned(reference.module, its)
    }
    if len(named) == len(mine) == len(theirs):
        return Pairing(named, [], [], [], [])
    cut = [pieces.cut(side.survey(input)) for side in (reference, candidate)]
    used = {id(mine[piece.name]) for piece in cut[1]}
    taken = set(named.values())
    missing = [piece for piece in cut[0] if piece.name not in taken]
    extra = [piece for piece in cut[1] if piece.name not in named]
    idle = [name for name, weight in mine.items() if id(weight) not in used and name not in named]
    found = Pairing(named, [], missing, extra, idle)
    # From the surest likeness to the least sure.
    names = _last_names(theirs, cut[0]), _last_names(mine, cut[1])
    _pair(found, lambda p: (_shape(p), names[0].get(p) or names[1].get(p) or p), _in_order)
    # A name that both sides give a module is a claim, whatever part it plays.
    found.links = [(a.claimed(a.role), b.claimed(b.role)) for a, b in found.links]
    _pair(found, lambda p: (_shape(p), p.role), _in_order)
    _pair(found, lambda p: (p.kind, p.role, p.width), _end_to_end)
    _pair(found, _shape, _in_order)
    _pair(found, lambda p: (_shape(p), p.role), _by_depth)
    _pair(found, lambda p: (p.kind, p.width), _end_to_end)
    for side in (found.missing, found.extra):
        side[:] = [piece.flat() if piece.kind in (TABLE, OTHER) else piece for piece in side]
    _pair(found, _shape, _by_depth)
    _pair_whole(found, theirs, mine)
    found.missing = [piece for piece in found.missing if piece.name not in reference.fixed_tables]
    return found


def _is_turned(module: nn.Module, name: str) -> bool:
    """Whether a matrix is that of transformers' Conv1D, which is a Linear's transposed."""
    path, _, last = name.rpartition(".")
    return last == "weight" and type(module.get_submodule(path)).__name__ == "Conv1D"


def _by_name(theirs: Weights, mine: Weights) -> dict[str, str]:
    """Equal names and shapes, less the prefix of a wrapper on either side."""

    def under(my_prefix: str, their_prefix: str) -> dict[str, str]:
        meant = {name: their_prefix + name.removeprefix(my_prefix) for name in mine}
        shared = {name: its for name, its in meant.items() if its in theirs}
        return {name: its for name, its in shared.items() if theirs[its].shape == mine[name].shape}

    def prefixes(names: Weights) -> list[str]:
        starts = (name.split(".")[:depth] for name in names for depth in range(3) if name.count(".") > depth)
        return list(dict.fromkeys(["", *("".join(f"{word}." for word in start) for start in starts)]))[:12]

    best = max(itertools.starmap(under, itertools.product(prefixes(mine), prefixes(theirs))), key=len)
    return best if 2 * len(best) > len(mine) else under("", "")


def _pair_whole(found: Pairing, theirs: Weights, mine: Weights) -> None:
    """Weights that are left over and have one shape go together whole, whatever is done with them."""

    def left(pieces: list[Piece], weights: Weights, shape: list[int]) -> list[str]:
        return list(dict.fromkeys(p.name for p in pieces if list(weights[p.name].shape) == shape))

    for shape in [list(theirs[piece.name].shape) for piece in found.missing]:
        its, own = left(found.missing, theirs, shape), left(found.extra, mine, shape)
        if len(its) == len(own):
            found.named.update(zip(own, its))
            found.links = [(a, b) for a, b in found.links if a.name not in its and b.name not in own]
            found.missing = [piece for piece in found.missing if piece.name not in its]
            found.extra = [piece for piece in found.extra if piece.name not in own]


Links = list[tuple[Piece, Piece]]


def _pair(
    found: Pairing, likeness: Callable[[Piece], Hashable], link: Callable[[list[Piece], list[Piece]], Links]
) -> None:
    for key in dict.fromkeys(map(likeness, found.missing)):
        theirs = [piece for piece in found.missing if likeness(piece) == key]
        mine = [piece for piece in found.extra if likeness(piece) == key]
        links = link(theirs, mine)
        is_whole = link is _end_to_end and bool(links)
        taken = {*theirs, *mine} if is_whole else {piece for pair in links for piece in pair}
        found.links += links
        found.missing = [piece for piece in found.missing if piece not in taken]
        found.extra = [piece for piece in found.extra if piece not in taken]


def _last_names(weights: Weights, cut: list[Piece]) -> dict[Piece, str]:
    """The last names, such as w1.weight, of the whole weights that have theirs just once in a layer."""
    paths = collections.defaultdict(set)
    for name in weights:
        paths[".".join(name.split(".")[-2:])].add(generic(name))
    portions = collections.Counter(piece.name for piece in cut)
    ends = {piece: ".".join(piece.name.split(".")[-2:]) for piece in cut if portions[piece.name] == 1}
    telling = {end for end, held in paths.items() if len(held) == 1 and not end[0].isdigit() and "." in end}
    return {piece: end for piece, end in ends.items() if end in telling}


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
        start = 1 + min(choices, key=lambda choice: abs(more[choice].depth - piece.depth))
        links.append((piece, more[start - 1]) if fewer is theirs else (more[start - 1], piece))
    return links
