"""Makes the tables of positions that a layer's forward expects from its model: RoPE's, and ALiBi's."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from pyref.base import vocabulary
from pyref.flow.tracing import flatten
from pyref.subject.calling import Call
from pyref.subject.instance import PRODUCTS

# Where a table has its positions (T) and its features (W).
_AXES = ("TW", "1TW", "11TW", "1T1W", "T1W", "T11W")
# How the frequencies are laid along a head: once each, as two halves, or each beside its repeat.
_SPREADS = ("halves", "once", "neighbours")
_ALIBI_AXES = ("*TS", "1HTS", "HTS")


@dataclasses.dataclass(frozen=True)
class Tables:
    """One form of the tables. With no packing RoPE's are not given, and with no alibi ALiBi's is not."""

    packing: str = ""  # of an argument that takes both cosine and sine
    spread: str = "once"
    axes: str = "TW"
    fraction: float = 1.0
    base: float = 10000.0
    alibi: str = ""
    # A reference's own frequencies, in place of the base and the fraction, and the factor on its tables.
    rates: tuple[float, ...] = ()
    gain: float = 1.0

    def values(
        self, call: Call, sizes: tuple[int, int, int], places: range, dtype: torch.dtype
    ) -> dict[str, Any]:
        """The arguments for tokens at these places. The sizes are the batch, the heads and their width."""
        values: dict[str, Any] = {}
        if self.alibi:
            values.update({a.name: self._alibi(*sizes[:2], places).to(dtype) for a in call.named("alibi")})
        if self.packing:
            angles = self._angles(sizes[2], places, dtype)
            values.update({a.name: self._packed(a.name, angles, dtype) for a in call.named("rotation")})
        return values

    def frequencies(self, head_width: int) -> Tensor:
        if self.rates:
            return torch.tensor(self.rates, dtype=torch.float64)
        width = int(self.fraction * head_width)
        return self.base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)

    def _angles(self, head_width: int, places: range, dtype: torch.dtype) -> Tensor:
        rates = self.frequencies(head_width)
        if self.rates and dtype is not torch.float64:
            rates = rates.float()  # as a model has them, so that its rounding counts in the threshold
        angles = torch.arange(places.start, places.stop, places.step)[:, None] * rates
        if self.spread != "once":
            angles = angles.repeat(1, 2) if self.spread == "halves" else angles.repeat_interleave(2, 1)
        return angles.view([{"T": len(places), "W": -1}.get(axis, 1) for axis in self.axes])

    def _packed(self, name: str, angles: Tensor, dtype: torch.dtype) -> Any:
        cos, sin = (self.gain * angles.cos()).to(dtype), (self.gain * angles.sin()).to(dtype)
        if _is_one_part(name):
            return cos if "cos" in name.lower() else sin
        wide = torch.promote_types(dtype, torch.float32)  # half precision cannot hold an angle
        if self.packing == "complex":
            return torch.complex(angles.cos().to(wide), angles.sin().to(wide))
        if self.packing == "stacked":
            return torch.stack([cos, sin], -1)
        return {"pair": (cos, sin), "sine first": (sin, cos)}.get(self.packing) or angles.to(wide)

    def _alibi(self, batch: int, heads: int, places: range) -> Tensor:
        gaps = torch.arange(places.start, places.stop)[:, None] - torch.arange(places.stop)
        bias = -_slopes(heads)[:, None, None] * gaps.abs()
        return bias.repeat(batch, 1, 1) if self.alibi == "*TS" else bias[None] if "1" in self.alibi else bias


class SineFinder(TorchFunctionMode):
    """Tells whether a table is used as the sine: only that meets a minus sign. No output can show this."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.is_sine = False
        self._marks: Any = WeakIdKeyDictionary({table: {"table"}})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        each = [self._marks.get(tensor, set()) for tensor in flatten(list(args))]
        marks = set().union(*each, ["minus"] if name == "neg" else [])
        self.is_sine |= "table" in each[-1] if name == "sub" else name in ("mul", "neg") and len(marks) == 2
        for tensor in flatten(result) if name not in ("add", "sub", *PRODUCTS) else ():
            self._marks[tensor] = marks
        return result


def _slopes(heads: int) -> Tensor:
    """Those of Press et al.: of the power of two below, and then every other one of the power above."""
    power = 2 ** int(math.log2(heads))
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return torch.exp2(-4 * torch.tensor(steps, dtype=torch.float64) / power)


def _is_one_part(name: str) -> bool:
    return ("cos" in name.lower()) != ("sin" in name.lower())


def forms(call: Call, base: float, fraction: float) -> Iterator[Tables]:
    """The forms to try, the likeliest first."""
    names = " ".join(argument.name for argument in call.named("rotation"))
    packed = [("pair", spread) for spread in _SPREADS]
    if not all(map(_is_one_part, names.split())):
        whole = [("complex", "once"), ("stacked", "once"), *(("angles", spread) for spread in _SPREADS)]
        packed = whole + packed if "freq" in names else packed + whole
    axes = sorted(_AXES, key=lambda axes: (axes != "1TW") if "embeddings" in names else 0)
    fractions = dict.fromkeys([fraction, 1.0, 0.5, 0.25])
    for share, order, (packing, spread) in itertools.product(fractions, axes, packed if names else []):
        yield Tables(packing, spread, order, share, base)
    for order in _ALIBI_AXES if call.named("alibi") else ():
        yield Tables(alibi=order)


def head_width(module: nn.Module) -> int | None:
    """The width of a head, if the class keeps it under a usual name."""
    kept = (item for part in module.modules() for item in vars(part).items() if type(item[1]) is int)
    return next((size for name, size in kept if vocabulary.meaning(name, ()) == "head_dim"), None)
