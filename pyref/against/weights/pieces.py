"""Cuts a module's weights into pieces that each play one part, such as the keys' rows of a fused weight."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pyref.against.trace.parts import NONLINEAR, Parts, back_to_products
from pyref.against.trace.tape import Step, Tape, reach, weights_of
from pyref.base.errors import guess
from pyref.subject.instance import PRODUCTS

QUERY, KEY, VALUE, ACTIVATED, UP, ONWARD = "query", "key", "value", "activated", "up", "onward"
MATRIX, TABLE, GAIN, SHIFT, OTHER = "matrix", "table", "gain", "shift", "other"

# A plain name is a claim: with `up` under the activation and `gate` beside it, the code is wrong.
_WORDS = {QUERY: "w?q|query|queries", KEY: "w?k|keys?", VALUE: "w?v|values?", ACTIVATED: "w?gate", UP: "w?up"}
_FUSED = {"qkv|query_key_value": (QUERY, KEY, VALUE), "(?<!q)kv": (KEY, VALUE), "gate_?up": (ACTIVATED, UP)}


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """Some rows of a weight, which is seen as a matrix with the axes that it sums over last."""

    name: str
    kind: str
    role: str
    axes: tuple[int, ...]
    rows: Tensor
    width: int
    step: Step  # its first use
    depth: int  # how many projections come before that
    is_claimed: bool = False  # its name gives its role

    def part(self, start: int, count: int) -> Piece:
        return dataclasses.replace(self, rows=self.rows[start : start + count])

    def flat(self) -> Piece:
        """A whole table as single elements, which is how one that is only sliced and added is seen."""
        rows = torch.arange(len(self.rows) * self.width)
        return dataclasses.replace(self, kind=SHIFT, axes=(), rows=rows, width=1)

    def claimed(self, role: str) -> Piece:
        return dataclasses.replace(self, role=role, is_claimed=True)

    def _turned(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.axes, tuple(range(-len(self.axes), 0)))

    def read(self, weight: Tensor) -> Tensor:
        matrix = self._turned(weight).reshape(-1, self.width)
        return matrix if len(matrix) == len(self.rows) else matrix[self.rows]

    def write(self, weight: Tensor, values: Tensor) -> None:
        turned = self._turned(weight)
        matrix = turned.reshape(-1, self.width)
        matrix[self.rows] = values
        if matrix.data_ptr() != turned.data_ptr():
            turned.copy_(matrix.view(turned.shape))

    def spell(self, weight: Tensor) -> str:
        first, count = int(self.rows[0]), len(self.rows)
        turned = " transposed" if self.kind == MATRIX and weight.dim() - 1 not in self.axes else ""
        if count * self.width == weight.numel():
            return self.name + turned
        if int(self.rows[-1]) == first + count - 1:
            return f"{self.name}{turned}[{first}:{first + count}]"
        return f"{self.name}{turned} (its {self.role} rows)"


def cut(tape: Tape) -> list[Piece]:
    """The pieces in the order of their use. The tape must have gradients."""
    parts, weights = Parts(tape), weights_of(tape.root)
    depths: dict[Step, int] = {}
    uses: dict[tuple[str, str], list[Step]] = {}
    for step in tape.steps:
        depths[step] = max((depths[p] + p.is_weight_product() for p in step.parents), default=0)
        for name in step.used:
            uses.setdefault((name, _kind(name, weights[name], step)), []).append(step)
    pieces = []
    for (name, kind), steps in uses.items():
        weight, first = weights[name], steps[0]
        axes = _summed_axes(weight, first) if kind == MATRIX else (weight.dim() - 1,) if kind == TABLE else ()
        width = math.prod(weight.shape[axis] for axis in axes)
        rows = torch.arange(weight.numel() // width)
        whole = Piece(name, kind, "", axes, rows, width, first, depths[first])
        found = [whole] if kind == TABLE else list(_by_role(whole, weight, steps, parts, depths))
        pieces += _as_named(found)
    return sorted(_with_claims(pieces), key=lambda piece: piece.step.index)


def _kind(name: str, weight: Tensor, step: Step) -> str:
    if step.name in PRODUCTS:
        return MATRIX if weight.dim() > 1 else SHIFT
    if step.name in ("embedding", "getitem", "index_select"):
        return TABLE
    if "norm" in step.name and "running" not in name:
        return GAIN if name == next(used for used in step.used if "running" not in used) else SHIFT
    return {"mul": GAIN, "add": SHIFT}.get(step.name, OTHER)


def _gradient(value: Tensor, weight: Tensor, along: Tensor | None = None) -> Tensor | None:
    try:
        return torch.autograd.grad(value, weight, along, retain_graph=True, allow_unused=True)[0]
    except RuntimeError:  # the code wrote over something that the backward pass needs
        return None


def _summed_axes(weight: Tensor, step: Step) -> tuple[int, ...]:
    """One element of a product depends on one row of its matrix."""
    if any(operand is weight for operand in step.call.tensors()) and re.match("linear|conv", step.name):
        return tuple(range(1, weight.dim()))
    # A tied matrix has made the data too, and that path would bring in every row.
    data = {key: t.detach() for key, t in step.call.arguments().items() if (m := step.maker(t)) and m.is_data}
    with torch.enable_grad():
        product = guess(step.call.again, data)
        gradient = None if product is None else _gradient(product.flatten()[0], weight)
    places = torch.zeros(0, weight.dim()) if gradient is None else gradient.nonzero()
    summed = tuple(axis for axis in range(weight.dim()) if len(torch.unique(places[:, axis])) > 1)
    return summed or (weight.dim() - 1,)


def _sinks(start: Step, parts: Parts) -> Iterator[tuple[Tensor, str]]:
    """The next values whose part is plain to see, in the order computed."""

    def ends(step: Step) -> bool:
        return step is not start and (step.name in PRODUCTS or step.name in NONLINEAR)

    reached = set(reach([start], lambda step: [] if ends(step) else step.children))
    for step in sorted(reached - {start}, key=lambda step: step.index):
        operands = [(t, maker) for t in step.call.tensors() if (maker := step.maker(t)) and maker.is_data]
        for place, (operand, maker) in enumerate(operands):
            if maker not in reached or ends(maker) or not operand.is_floating_point():
                continue
            others = back_to_products(its_maker for t, its_maker in operands if t is not operand)
            if step.is_data_product():
                yield operand, VALUE if step in parts.contexts else KEY if place else QUERY
            elif ends(step):
                yield operand, ACTIVATED if step.name in NONLINEAR else ONWARD
            elif step.name == "mul" and any(other.name in NONLINEAR for other in others):
                yield operand, UP


def _by_role(
    whole: Piece, weight: Tensor, steps: list[Step], parts: Parts, depths: Mapping[Step, int]
) -> Iterator[Piece]:
    """Gives each row the role of the first value that depends on it."""
    roles = {ONWARD: steps[0]}
    chosen = torch.full((len(whole.rows),), -1)
    for step in steps:
        sinks = list(_sinks(step, parts))
        for value, role in sinks:
            if chosen.min() >= 0:
                break
            is_only = len(steps) == 1 and len({role for _, role in sinks}) == 1
            gradient = None if is_only else _gradient(value, weight, torch.randn_like(value))
            reached = whole.read(gradient).abs().sum(1) > 0 if gradient is not None else chosen < 0
            roles.setdefault(role, step)
            chosen[reached & (chosen < 0)] = list(roles).index(role)
    if weight.dim() - len(whole.axes) > 1 and chosen.min() < 0:
        # An expert that no token went to is like the others.
        chosen = chosen.view(len(weight), -1).amax(0).repeat(len(weight))
    chosen = chosen.clamp(min=0)
    for index, (role, step) in enumerate(roles.items()):
        if len(rows := whole.rows[chosen == index]):
            yield dataclasses.replace(whole, role=role, rows=rows, step=step, depth=depths[step])


def _as_named(pieces: list[Piece]) -> list[Piece]:
    """A name such as qkv says in which order a weight's pieces lie."""
    ordered = sorted(pieces, key=lambda piece: int(piece.rows[0]))
    for pattern, roles in _FUSED.items():
        if re.search(pattern, pieces[0].name.lower()) and sorted(p.role for p in pieces) == sorted(roles):
            return list(map(Piece.claimed, ordered, roles))
    return pieces


def _with_claims(pieces: list[Piece]) -> Iterator[Piece]:
    def claim(piece: Piece) -> str | None:
        words = re.split(r"[._]", ".".join(piece.name.lower().split(".")[-2:]))
        claims = [role for role, word in _WORDS.items() if any(re.fullmatch(word, w) for w in words)]
        is_whole = sum(other.name == piece.name for other in pieces) == 1
        return claims[0] if len(claims) == 1 and is_whole else None

    claims = {piece: claim(piece) for piece in pieces}
    families = [{QUERY, KEY, VALUE}, *([{ACTIVATED, UP}] if {ACTIVATED, UP} <= set(claims.values()) else [])]
    for piece, role in claims.items():
        if role and any({role, piece.role} <= family for family in families):
            piece = piece.claimed(role)
        # Shared experts may run before the routed ones or after them.
        yield dataclasses.replace(piece, role=f"shared {piece.role}") if "shared" in piece.name else piece
