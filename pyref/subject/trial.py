"""Finds inputs on which a built class runs, and lets probes repeat that call with changes."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Optional

import torch
from torch import Tensor, nn

from pyref.base import progress
from pyref.base.errors import guess
from pyref.flow.graph import Graph
from pyref.flow.tracing import trace
from pyref.subject import masks, tables
from pyref.subject.calling import Call, output_of
from pyref.subject.instance import Instance
from pyref.subject.tables import Tables

# Stand-ins tried for masks that are required, the likeliest first. Both show everything.
_STAND_IN_SHAPES = ("B11S", "TS", "BS", "BTS", "B1S", "B1TS", "BHTS", "TSB")
_STAND_IN_ENCODINGS = (masks.TRUE_KEEPS, masks.TRUE_HIDES, masks.ONE_KEEPS, masks.ADDED)
_MAX_STAND_INS = 600
_MAX_TRIALS = 2500
# Other tokens move this far when an expert is given one token more.
_ROUNDING = 4e-6

Inputs = tuple[Tensor, Optional[Tensor]]  # x and the memory


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How far a class's output moves when each parameter moves to the next float32."""

    size: float

    def compare(self, got: Tensor, expected: Tensor) -> dict[str, float]:
        """What Go needs to judge two outputs of the class that should be equal."""
        gap = (got - expected)[expected.isfinite()].nan_to_num(torch.inf).abs()
        largest = float(expected.nan_to_num(0, 0, 0).abs().max())
        return {"gap": float(gap.max()) if gap.numel() else 0.0, "largest": largest, "rounding": self.size}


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
    training_seed: int = 0  # if not 0, the class is in train mode, and this seeds its dropout
    tables: Tables = dataclasses.field(default_factory=Tables)
    needs_tables: bool = False  # it does not run without them

    def supplied(self, places: range, batch: int, dtype: torch.dtype) -> dict[str, Any]:
        """The tables of positions that forward takes, for tokens at these places."""
        if not self.tables.packing and not self.tables.alibi:
            return {}
        width = tables.head_width(self.instance.module) or self.width // self.heads
        return self.tables.values(self.call, (batch, self.heads, width), places, dtype)

    def is_relative(self) -> bool:
        """Whether RoPE's tables act, and only by the distance between tokens, as in the right form."""
        later = self.supplied(range(3, 3 + self.length), self.batch, torch.float32)
        other = dataclasses.replace(self, tables=dataclasses.replace(self.tables, base=3.0))
        first, moved, changed = self.attempt(), self.attempt(later), other.attempt()
        if first is None or moved is None or changed is None:
            return False
        return bool((moved - first).abs().max() < 1e-2 * (changed - first).abs().max())

    def takes_sine_first(self) -> bool:
        """Whether the first of a pair of tables is used as the sine, and the second is not."""
        given = self.supplied(range(self.length), self.batch, torch.float32)
        pair = next(value for value in given.values() if isinstance(value, tuple))
        finders = [tables.SineFinder(table) for table in pair]
        with finders[0], finders[1]:
            self.run(given)
        return finders[0].is_sine and not finders[1].is_sine

    def sizes(self, is_cross: bool) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.length, self.memory_length if is_cross else self.length

    def inputs(self) -> Inputs:
        generator = torch.Generator().manual_seed(1)
        if not self.width:
            return torch.randint(3, 6, (self.batch, self.length), generator=generator), None
        x = torch.randn(self.batch, self.length, self.width, generator=generator)
        memory = torch.randn(self.batch, self.memory_length, self.width, generator=generator)
        return x, memory if self.call.named("memory") else None

    def run(self, extra: Mapping[str, Any] | None = None, inputs: Inputs | None = None) -> Tensor:
        """Calls the class afresh."""
        self.restart()
        return self.resume(extra, inputs or self.inputs())[0]

    def resume(self, extra: Mapping[str, Any] | None, inputs: Inputs) -> tuple[Tensor, Any]:
        """Calls the class as the last call left it. Returns the output, and all that came back."""
        x, memory = self._laid_out(inputs)
        result = self._call(x, memory, extra)
        output = output_of(result, x)
        return self._lay_out(output) if output.dim() > 1 else output, result

    def attempt(self, extra: Mapping[str, Any] | None = None, inputs: Inputs | None = None) -> Tensor | None:
        """The output, or None if the class raises or the output is not one row for each position."""
        output = guess(self.run, extra, inputs)
        is_fit = output is not None and output.dim() == 3 and output.shape[:2] == (self.batch, self.length)
        return output.detach() if output is not None and is_fit else None

    def sized(self, batch: int, length: int) -> Trial:
        return dataclasses.replace(self, batch=batch, length=length, memory_length=length)

    def takes(self, batch: int, length: int) -> bool:
        return self.sized(batch, length).attempt() is not None

    def writes_input(self) -> bool:
        x, memory = self._laid_out(self.inputs())
        before = x.clone()
        self.restart()
        self._call(x, memory, None)
        return not torch.equal(x, before)

    def rounding(self) -> Rounding:
        original, before = self.instance.flat(), self.run().detach()
        signs = torch.randn(original.shape, generator=torch.Generator().manual_seed(5)).sign()
        self.instance.load(original.nextafter(signs * torch.inf))
        after = self.run().detach()
        self.instance.load(original)
        return Rounding(float((after - before).nan_to_num(0, 0, 0).abs().max()))

    def trace(self) -> Graph:
        x, memory = self._laid_out(self.inputs())
        self.restart()
        graph = trace(self.instance.parameters, x, memory, lambda: output_of(self._call(x, memory, None), x))
        graph.numbers = self.instance.held_numbers()
        return graph

    def dependence(self, extra: Mapping[str, Any] | None = None) -> Tensor | None:
        """Which outputs, as (batch, position), move when the second example's middle input does."""
        x, memory = self.inputs()
        before, after = (self.attempt(extra, (given, memory)) for given in (x, nudge(x, 1, self.length // 2)))
        return None if before is None or after is None else (after - before).abs().amax(-1) > _ROUNDING

    def _laid_out(self, inputs: Inputs) -> Inputs:
        x, memory = inputs
        return self._lay_out(x), None if memory is None else self._lay_out(memory)

    def _lay_out(self, tensor: Tensor) -> Tensor:
        laid_out = tensor if self.batch_first else tensor.transpose(0, 1)
        dtype = self.instance.dtype if tensor.is_floating_point() else tensor.dtype
        return laid_out.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def restart(self) -> None:
        self.instance.reset()
        if self.training_seed:
            self.instance.module.train()
        # Dropout that is left on must not look like an effect.
        torch.default_generator.manual_seed(self.training_seed)

    def _call(self, x: Tensor, memory: Tensor | None, extra: Mapping[str, Any] | None) -> Any:
        blank, module, dtype = torch.zeros(1, 1, 1, 1), self.instance.module, self.instance.dtype
        values = {
            name: masks.encode(blank, shape, encoding, self.sizes(is_cross), dtype)
            for name, (shape, encoding, is_cross) in self.stand_ins.items()
        }
        values.update(self.supplied(range(self.length), self.batch, dtype))
        progress.report()
        with self.instance.precision():
            return self.call.invoke(module, self.call.values(module, x, memory, {**values, **(extra or {})}))


def nudge(given: Tensor, example: int, position: int) -> Tensor:
    """A copy with another token at one place."""
    nudged = given.clone()
    old = given[example, position]
    nudged[example, position] = old.flip(0) * 1.5 + 0.3 if given.is_floating_point() else (old + 1) % 3 + 3
    return nudged


def trials(instance: Instance, call: Call, width: int, heads: int, length: int | None) -> Iterator[Trial]:
    """Calls to try, the plainest first. No two of their sizes are equal unless the class needs that."""
    choices = (3, 2), (7, 9), (11, 13)
    batch, usual, other = (next(size for size in sizes if size != heads) for sizes in choices)
    lengths = [(usual, other), (usual, usual), *((n, n) for n in [length, *_table_sizes(instance), 4] if n)]
    if not call.named("memory"):
        lengths = [(n, n) for n, _ in lengths]
    required = [argument.name for argument in call.named("mask", "maybe_mask") if argument.required]
    widths = _widths(instance, width)
    counts_needed = [argument.name for argument in call.named("lengths") if argument.required]
    counted = {name: ("BS", masks.LENGTHS, is_of_memory(call, name)) for name in counts_needed}
    found = (
        Trial(instance, call, size, heads, batch, *sizes, batch_first, {**stand_ins, **counts})
        for sizes in dict.fromkeys(lengths)
        for stand_ins in _stand_ins(required, bool(call.named("memory")))
        for counts in ([counted, {}] if counted else [{}])
        for size, batch_first in itertools.product(widths, (True, False))
    )
    return itertools.islice(found, _MAX_TRIALS)


def is_of_memory(call: Call, name: str) -> bool:
    """Whether an argument's name says that it is about the memory."""
    return bool(call.named("memory") and re.search("mem|cross|enc|src|source|context|ctx|kv", name.lower()))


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
    widths += [m.in_features for m in instance.module.modules() if isinstance(m, nn.Linear)][:1]
    takes_ids = any(isinstance(module, nn.Embedding) for module in instance.module.modules())
    return list(dict.fromkeys([0, *widths] if takes_ids else widths))


def _table_sizes(instance: Instance) -> list[int]:
    """The lengths of square buffers: a causal mask that is never sliced allows that length only."""
    return [t.shape[-1] for t in instance.held_tensors() if t.dim() > 1 and t.shape[-1] == t.shape[-2] > 1]
