"""The forms that a mask argument can take, and how PyTorch's masks are put into them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# A shape names its axes: Batch, Head, query (T) and key (S). "*" is batch and head in one, as PyTorch has it.
ATTENTION_SHAPES = ("TS", "BTS", "B1TS", "*TS", "BHTS")
PADDING_SHAPES = ("BS", "B1S", "B11S")
# These often run by an accident of broadcasting, so they count only where they are seen to work.
RARE_SHAPES = ("1TS", "11TS", "SB", "TSB", "TS1")

TRUE_HIDES = "true hides"
TRUE_KEEPS = "true keeps"
ONE_KEEPS = "1 keeps"
ONE_HIDES = "1 hides"
ADDED = "floats are added"
ENCODINGS = (TRUE_HIDES, TRUE_KEEPS, ONE_KEEPS, ONE_HIDES, ADDED)
LENGTHS = "counts the keys before the padding"

_AXIS_NAMES = {"B": "batch", "H": "heads", "T": "queries", "S": "keys", "*": "batch*heads", "1": "1"}


class Unsupported(Exception):
    """The class was not written to take this case."""


@dataclasses.dataclass(frozen=True)
class Mask:
    """A mask of any kind, as what is added to the scores: (batch, heads, queries, keys), or 1 on an axis."""

    bias: Tensor
    axes: str  # those, of B, H and T, along which a mask of its kind may vary
    is_float: bool = False

    def __add__(self, other: Mask) -> Mask:
        return Mask(self.bias + other.bias, self.axes + other.axes, self.is_float or other.is_float)

    @staticmethod
    def from_pytorch(mask: Tensor, batch: int, is_padding: bool) -> Mask:
        bias = mask if mask.is_floating_point() else torch.zeros(mask.shape).masked_fill(mask, -torch.inf)
        if is_padding:
            return Mask(bias[:, None, None], "B", mask.is_floating_point())
        if mask.dim() == 2:
            return Mask(bias[None, None], "T", mask.is_floating_point())
        return Mask(bias.view(batch, -1, *bias.shape[1:]), "BHT", mask.is_floating_point())

    def is_finite_somewhere(self) -> bool:
        return bool((self.bias.isfinite() & (self.bias != 0)).any())


def encode(bias: Tensor, shape: str, encoding: str, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Writes a bias in one form. The sizes are those of batch, heads, queries and keys."""
    axes = shape.replace("*", "BH").replace("1", "")
    size = {**dict(zip("BHTS", sizes)), "1": 1, "*": sizes[0] * sizes[1]}
    bias = bias.expand([size[axis] if axis in axes else 1 for axis in "BHTS"])
    order = [*axes, *(axis for axis in "BHTS" if axis not in axes)]
    bias = bias.permute(["BHTS".index(axis) for axis in order]).reshape([size[axis] for axis in shape])
    if encoding == LENGTHS:
        return bias.isfinite().sum(-1)
    if encoding == ADDED:
        return bias.to(dtype).contiguous()
    hidden = bias.isneginf().contiguous()
    mask = hidden if encoding in (TRUE_HIDES, ONE_HIDES) else ~hidden
    return mask if encoding in (TRUE_HIDES, TRUE_KEEPS) else mask.to(dtype)


@dataclasses.dataclass(frozen=True)
class Form:
    shape: str
    encoding: str  # of a mask that only hides
    takes_floats: bool  # whether it also takes a float mask to add

    def holds(self, mask: Mask) -> bool:
        if self.encoding == LENGTHS and bool((mask.bias.isneginf().int().diff() < 0).any()):
            return False  # a length says only that the end is padding
        return set(mask.axes) <= set(self.shape.replace("*", "BH"))

    def write(self, mask: Mask, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        encoding = ADDED if mask.is_float and self.takes_floats else self.encoding
        return encode(mask.bias, self.shape, encoding, sizes, dtype)


@dataclasses.dataclass
class MaskArgument:
    name: str
    is_cross: bool  # it masks the memory
    forms: list[Form]  # the preferred first
    is_padding: bool  # by its name
    required: bool  # None will not do
    state: str = "works"  # or "faulty", or "ignored"

    def form_for(self, mask: Mask) -> Form | None:
        forms = [form for form in self.forms if form.holds(mask)]
        if mask.is_finite_somewhere():
            forms = [form for form in forms if form.takes_floats]
        return forms[0] if forms else None

    def write(self, mask: Mask | None, sizes: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """The argument's value. With no mask, it hides nothing."""
        mask = mask or Mask(torch.zeros(1, 1, 1, 1), "")
        return (self.form_for(mask) or self.forms[0]).write(mask, sizes, dtype)

    def describe(self) -> str:
        form = self.forms[0]
        if form.encoding == LENGTHS:
            return f"{self.name}: {LENGTHS}"
        shapes = [f"({', '.join(_AXIS_NAMES[axis] for axis in f.shape)})" for f in self.forms[:2]]
        meaning = " and ".join(dict.fromkeys([form.encoding, *([ADDED] if form.takes_floats else [])]))
        more = " and more" if len(self.forms) > 2 else ""
        return f"{self.name}: {meaning}, shaped {' or '.join(shapes)}{more}"


def route(arguments: Sequence[MaskArgument], attention: Mask | None, padding: Mask | None) -> dict[str, Mask]:
    """Says which argument takes each of one attention's masks. They are merged where one must take both."""
    routed: dict[str, Mask] = {}
    for mask, kind in ((attention, "an attention mask"), (padding, "a padding mask")):
        if mask is None:
            continue
        if mask is attention:
            takers = [a for a in arguments if not a.is_padding]
        else:
            takers = sorted(arguments, key=lambda a: (not a.is_padding, a.name in routed))
        merged = {a.name: routed[a.name] + mask if a.name in routed else mask for a in takers}
        taker = next((a for a in takers if a.form_for(merged[a.name])), None)
        if taker is None:
            raise Unsupported(f"the class does not take {_kind(mask, kind, takers)}")
        routed[taker.name] = merged[taker.name]
    return routed


def routes(
    arguments: Sequence[MaskArgument], attention: Mask | None, padding: Mask | None
) -> list[dict[str, Mask]]:
    """The first route, and then others until each argument that could take one of the masks has had it."""
    found = [route(arguments, attention, padding)]
    for spare in arguments:
        used = {name for routed in found for name in routed}
        rivals = [a for a in arguments if a.name in used and a.is_padding == spare.is_padding]
        if spare.name not in used and rivals:
            with contextlib.suppress(Unsupported):
                routed = route([a for a in arguments if a not in rivals], attention, padding)
                found += [routed] if spare.name in routed else []
    return found


def _kind(mask: Mask, kind: str, takers: Sequence[MaskArgument]) -> str:
    if not any(form.holds(mask) for argument in takers for form in argument.forms):
        return "a mask for each head" if takers and "H" in mask.axes else kind
    if not any(argument.form_for(mask) for argument in takers):
        return "a mask of finite floats"
    return "an attention mask together with a padding mask"


def write(
    arguments: Sequence[MaskArgument], routed: Mapping[str, Mask], sizes: Sequence[int], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The value of each argument that has a mask, or must have one. Sizes end with the memory's length."""
    batch, heads, length, _ = sizes
    return {
        a.name: a.write(routed.get(a.name), sizes if a.is_cross else (batch, heads, length, length), dtype)
        for a in arguments
        if a.name in routed or a.required
    }
