"""Finds inputs on which a built class runs, and lets probes repeat that call with changes."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reviewing import masks
from reviewing.calling import Call
from reviewing.graph import Graph
from reviewing.instance import Instance
from reviewing.tracing import trace

# Stand-ins tried for masks that are required, the likeliest first. Both show everything.
_STAND_IN_SHAPES = ("B11S", "TS", "BS", "BTS", "B1S", "B1TS", "BHTS", "TSB")
_STAND_IN_ENCODINGS = (masks.TRUE_KEEPS, masks.TRUE_HIDES, masks.ONE_KEEPS, masks.ADDED)
_MAX_STAND_INS = 600


@dataclasses.dataclass(frozen=True)
class Trial:
    """One call. Its tensors go in and come out batch first, whichever layout the class has."""

    instance: Instance
    call: Call
    width: int  # 0 for token ids
    heads: int
    batch: int
    length: int
    memory_length: int
    batch_first: bool
    # For each required mask, a shape, an encoding and whether it is the memory's, in which it hides nothing.
    stand_ins: Mapping[str, tuple[str, str, bool]] = dataclasses.field(default_factory=dict)

    def sizes(self, is_cross: bool) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.length, self.memory_length if is_cross else self.length

    def inputs(self) -> tuple[Tensor, Tensor | None]:
        generator = torch.Generator().manual_seed(1)
        if not self.width:
            return torch.randint(3, 6, (self.batch, self.length), generator=generator), None
        x, memory = (
            torch.randn(self.batch, length, self.width, generator=generator)
            for length in (self.length, self.memory_length)
        )
        return x, memory if self.call.named("memory") else None

    def run(
        self,
        extra: Mapping[str, Any] | None = None,
        inputs: tuple[Tensor, Tensor | None] | None = None,
        training_seed: int = 0,
    ) -> Tensor:
        """Calls the class afresh: in eval mode, or in train mode if given a seed for its dropout."""
        x, memory = inputs or self.inputs()
        self._restart(training_seed)
        output = self._call(self._lay_out(x), None if memory is None else self._lay_out(memory), extra)
        return self._lay_out(output) if output.dim() > 1 else output

    def attempt(
        self, extra: Mapping[str, Any] | None = None, inputs: tuple[Tensor, Tensor | None] | None = None
    ) -> Tensor | None:
        """The output, or None if the class raises or the output is not one row for each position."""
        try:
            output = self.run(extra, inputs).detach()
        except Exception:
            return None
        return output if output.dim() == 3 and output.shape[:2] == (self.batch, self.length) else None

    def trace(self) -> Graph:
        x, memory = (None if given is None else self._lay_out(given) for given in self.inputs())
        assert x is not None
        self._restart(0)
        return trace(self.instance.parameters, x, memory, lambda: self._call(x, memory, None))

    def dependence(self, extra: Mapping[str, Any] | None = None) -> Tensor | None:
        """Which outputs, as (batch, position), move when the second example's middle input does."""
        x, memory = self.inputs()
        before, after = (self.attempt(extra, (given, memory)) for given in (x, nudge(x, 1, self.length // 2)))
        return None if before is None or after is None else (after - before).abs().amax(-1) > 0

    def _lay_out(self, tensor: Tensor) -> Tensor:
        laid_out = tensor if self.batch_first else tensor.transpose(0, 1)
        dtype = self.instance.dtype if tensor.is_floating_point() else tensor.dtype
        return laid_out.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def _restart(self, training_seed: int) -> None:
        self.instance.reset()
        if training_seed:
            self.instance.module.train()
        torch.default_generator.manual_seed(
            training_seed
        )  # dropout that is left on must not look like an effect

    def _call(self, x: Tensor, memory: Tensor | None, extra: Mapping[str, Any] | None) -> Tensor:
        values = {
            name: masks.encode(
                torch.zeros(1, 1, 1, 1), shape, encoding, self.sizes(is_cross), self.instance.dtype
            )
            for name, (shape, encoding, is_cross) in self.stand_ins.items()
        }
        with self.instance.precision():
            return self.call(self.instance.module, x, memory, {**values, **(extra or {})})


def nudge(given: Tensor, example: int, position: int) -> Tensor:
    """A copy with another token at one place."""
    nudged = given.clone()
    old = given[example, position]
    nudged[example, position] = old.flip(0) * 1.5 + 0.3 if given.is_floating_point() else (old + 1) % 3 + 3
    return nudged


def trials(instance: Instance, call: Call, width: int, heads: int, length: int | None) -> Iterator[Trial]:
    """Calls to try, the plainest first. No two of their sizes are equal unless the class needs that."""
    batch, usual, other = (
        next(size for size in sizes if size != heads) for sizes in ((3, 2), (7, 9), (11, 13))
    )
    lengths = [(usual, other), (usual, usual), *((n, n) for n in [length, *_table_sizes(instance), 4] if n)]
    if not call.named("memory"):
        lengths = [(n, n) for n, _ in lengths]
    required = [argument.name for argument in call.named("mask", "maybe_mask") if argument.required]
    widths = _widths(instance, width)
    for sizes in dict.fromkeys(lengths):
        for stand_ins in _stand_ins(required, bool(call.named("memory"))):
            for size, batch_first in itertools.product(widths, (True, False)):
                yield Trial(instance, call, size, heads, batch, *sizes, batch_first, stand_ins)


def _stand_ins(required: list[str], has_memory: bool) -> Iterator[dict[str, tuple[str, str, bool]]]:
    yield {}
    places = list(itertools.product(_STAND_IN_SHAPES, (False, True) if has_memory else (False,)))
    choices = sorted(itertools.product(range(len(places)), repeat=min(len(required), 4)), key=sum)
    for choice, encoding in itertools.islice(itertools.product(choices, _STAND_IN_ENCODINGS), _MAX_STAND_INS):
        if required:
            yield {name: (places[i][0], encoding, places[i][1]) for name, i in zip(required, choice)}


def _widths(instance: Instance, offered: int) -> list[int]:
    """What the input's width may be: the one offered to the constructor, or the parameters' commonest."""
    shapes = [p.shape for p in instance.parameters.values() if not nn.parameter.is_lazy(p)]
    counts = collections.Counter(size for shape in shapes for size in shape if size > 1)
    widths = [size for size, _ in counts.most_common(2)]
    if offered in counts or len(shapes) < len(instance.parameters) or not shapes:
        widths = [offered, *widths[:1]]
    takes_ids = any(isinstance(module, nn.Embedding) for module in instance.module.modules())
    return list(dict.fromkeys([0, *widths] if takes_ids else widths))


def _table_sizes(instance: Instance) -> list[int]:
    """The lengths of square buffers: a causal mask that is never sliced allows that length only."""
    return [t.shape[-1] for t in instance.held_tensors() if t.dim() > 1 and t.shape[-1] == t.shape[-2] > 1]
