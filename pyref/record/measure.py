"""Records a case in both dtypes, and how far PyTorch's float32 results are from its float64 ones."""

from __future__ import annotations

import contextlib
import dataclasses
import zlib
from collections.abc import Iterator
from typing import Callable
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pyref.base.errors import Refusal

from . import Config, Tensors, cast
from .execute import DIFFERENTIABLE_INPUTS

# One gap can be small by luck. It is measured again at this many nearby points, a few ulps away.
NEARBY_POINTS = 3
_NEARBY_DISTANCE = 2.0**-21
_LONG_SUM = 1024

Run = Callable[[nn.Module, Tensors], Tensors]


class Random:
    """Draws that depend on the seed and a label alone, and so stay the same under every PyTorch."""

    def __init__(self, seed: int, label: str) -> None:
        self._state = np.random.RandomState([seed % 2**32, seed // 2**32 % 2**32, zlib.crc32(label.encode())])

    def normal(self, *shape: int) -> Tensor:
        return torch.tensor(self._state.standard_normal(shape))

    def uniform(self, *shape: int) -> Tensor:
        return torch.tensor(self._state.random_sample(shape))

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.tensor(self._state.randint(limit, size=shape, dtype=np.int64))


@dataclasses.dataclass
class Measurement:
    """PyTorch's results. gaps has a row for each: its gap at the case itself, then at nearby points."""

    float32: Tensors
    float64: Tensors
    gaps: Tensor


@dataclasses.dataclass
class Record:
    """A case as it is stored."""

    name: str
    group: str
    config: Config
    weights: str  # the dotted prefix of its weights in the weights file
    inputs: Tensors
    measurement: Measurement
    tags: tuple[str, ...] = ()
    shared: dict[str, str] | None = None  # the stored names of weights outside the prefix


def measure(narrow: nn.Module, wide: nn.Module, run: Run, inputs: Tensors) -> Measurement:
    """Calls run on a float32 module and on its float64 copy.

    If the inputs are float64, the copy's weights may be too, and it is left with them rounded to float32.
    """
    results32 = run(narrow, cast(inputs, torch.float32))
    results64 = comparable = run(wide, cast(inputs, torch.float64))
    for name, value in (*results32.items(), *results64.items()):
        if not value.isfinite().all():
            raise Refusal(f"this PyTorch gives NaN or infinity at {name}")
    rounded = cast(inputs, torch.float32)
    if any(value.dtype == torch.float64 for value in inputs.values()):
        # A gap must come from arithmetic alone, so both sides start from the same numbers.
        wide.load_state_dict(narrow.state_dict())
        comparable = run(wide, cast(rounded, torch.float64))

    columns = [_gaps(results32, comparable)]
    for point in range(NEARBY_POINTS):
        with _nearby(narrow, wide, rounded, Random(point, "nearby")) as moved:
            with long_sums_in_order() if point == 0 else contextlib.ExitStack():
                nearby32 = run(narrow, moved)
            columns.append(_gaps(nearby32, run(wide, cast(moved, torch.float64))))
    return Measurement(results32, results64, torch.tensor(columns, dtype=torch.float64).T)


def _gaps(results32: Tensors, results64: Tensors) -> list[float]:
    return [float((value - results32[name].to(value.dtype)).abs().max()) for name, value in results64.items()]


@contextlib.contextmanager
def _nearby(narrow: nn.Module, wide: nn.Module, inputs: Tensors, random: Random) -> Iterator[Tensors]:
    """Moves the inputs and the vector weights, which draws every rounding afresh and copies no matrix."""

    def moved(value: Tensor) -> Tensor:
        return (value * (1 + _NEARBY_DISTANCE * random.normal(*value.shape))).float()

    pairs = zip(narrow.parameters(), wide.parameters())
    vectors = [(a, b, a.detach().clone()) for a, b in pairs if a.dim() == 1]

    def assign(change: Callable[[Tensor], Tensor]) -> None:
        for a, b, original in vectors:
            b.data.copy_(a.data.copy_(change(original)))

    assign(moved)
    try:
        yield {name: moved(x) if name in DIFFERENTIABLE_INPUTS else x for name, x in inputs.items()}
    finally:
        assign(lambda original: original)


@contextlib.contextmanager
def long_sums_in_order() -> Iterator[None]:
    """Makes wide linear layers add their terms one by one, as a plain loop does and a BLAS does not.

    Trained models have single activations in the thousands. A BLAS gets those right to an ulp, while
    a correct plain loop is off by ten or more, and must not be accused for it.
    """
    blocked = functional.linear

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.shape[-1] < _LONG_SUM or weight.numel() > 1 << 26:  # a vocabulary's head is too large to turn
            return blocked(x, weight, bias)
        total = x.new_zeros(*x.shape[:-1], len(weight))
        for term, row in zip(x.detach().split(1, -1), weight.detach().T.contiguous()):  # type: ignore[no-untyped-call]
            total.addcmul_(term, row)
        return total if bias is None else total + bias

    def addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:  # GPT-2's linear layer
        return linear(x, weight.T, bias)

    with mock.patch.object(functional, "linear", linear), mock.patch.object(torch, "addmm", addmm):
        yield
