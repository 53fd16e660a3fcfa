"""Keeps every step of one run: its call, its values, and the steps that it came from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pyref.against.trace import watching
from pyref.against.trace.watching import CONSTRUCTOR, MODULE, Alterations, Call, Make, Place, Site, Watcher
from pyref.flow.tracing import address, flatten
from pyref.subject.instance import PRODUCTS

RESHAPES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
TRANSPOSES = {"transpose", "permute", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT"}
_COPIES = {"contiguous", "clone", "detach", "copy", "cpu"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
_COMPLEX = {"view_as_real", "view_as_complex", "real", "imag", "complex"}
_REPEATS = {"expand", "expand_as", "broadcast_to", "repeat", "tile", "repeat_interleave"}
_PICKS = {"getitem", "index_select", "gather"}
_CUTS = {"select", "narrow", "squeeze", "chunk", "split", "split_with_sizes", "tensor_split", "unbind"}
_JOINS = {"cat", "concat", "concatenate", "stack", "unsqueeze", "pad", "setitem"}
REORDERINGS = {"flip", "roll"}
# Calls that only move, copy or convert elements.
MOVES = RESHAPES.union(TRANSPOSES, REORDERINGS, _COPIES, _CASTS, _COMPLEX, _REPEATS, _PICKS, _CUTS, _JOINS)
# Calls that read only the shape of their first argument.
_SHAPED = re.compile(r"new_.*|.*_like")
_SHAPED_BY_OTHERS = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_QUERIES = frozenset(("size", "dim", "numel", "is_floating_point", "is_contiguous", "len", "item"))
# A result with more elements is not kept.
LARGE = 1 << 22

_WEIGHT_NAMES: weakref.WeakKeyDictionary[nn.Module, list[str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class Step:
    index: int
    call: Call
    parents: list[Step]
    is_data: bool  # it depends on the input's values
    weights: tuple[str, ...]  # the weights that it is made of, if it is not data
    used: tuple[str, ...]  # the weights that it brings to the data
    results: list[Tensor]  # as autograd knows them
    values: list[Tensor]  # as they were when the step ended
    size: int
    is_computed: bool = False  # it comes after a matrix product
    moments: tuple[float, ...] = ()  # all that is kept of a large result
    children: list[Step] = dataclasses.field(default_factory=list)
    makers: dict[int, Step] = dataclasses.field(default_factory=dict)  # of its operands, by id
    edits: Sequence[tuple[Make, float]] = ()  # those that are made whenever it is computed again

    @property
    def site(self) -> Site:
        return self.call.site

    @property
    def name(self) -> str:
        return self.call.site.name

    def maker(self, operand: Any) -> Step | None:
        return self.makers.get(id(operand))

    def data_parents(self) -> list[Step]:
        return [parent for parent in self.parents if parent.is_data]

    def is_weight_product(self) -> bool:
        return self.name in PRODUCTS and bool(self.used)

    def is_data_product(self) -> bool:
        return self.name in PRODUCTS and not self.used and len(self.data_parents()) > 1


class Tape(Watcher):
    def __init__(self, root: nn.Module, inputs: Iterable[Tensor], alterations: Alterations) -> None:
        super().__init__(root, alterations)
        self.sees_constructor = True
        self.steps: list[Step] = []
        self.lines: list[tuple[int, Place]] = []  # those that ran, each with the index of the next step
        self.output: Tensor = torch.zeros(0)
        self.visits_every_expert = False
        self.is_whole = False  # it keeps large values too
        self._calls = 0
        self._inputs = {id(tensor) for tensor in inputs}
        self._weights = {id(weight): name for name, weight in weights_of(root, once=True).items()}
        self._makers: Any = WeakIdKeyDictionary()
        self._sharers: dict[int, list[Step]] = {}  # by storage: the steps whose values a write would change
        self._writers: dict[int, Step] = {}

    @contextlib.contextmanager
    def noting_lines(self) -> Iterator[None]:
        def note(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line":
                self.lines.append((len(self.steps), Place(frame.f_code.co_filename, frame.f_lineno, ())))
            return note if watching.is_own(frame.f_code.co_filename) else None

        before = sys.gettrace()
        sys.settrace(note)
        try:
            yield
        finally:
            sys.settrace(before)

    def wants(self, name: str) -> bool:
        return name not in _QUERIES

    def see(self, call: Call) -> Any:
        with self.paused():
            before = self._before_write(call) if call.is_in_place else call
        is_followed = self.needs_gradients and call.site.module != CONSTRUCTOR
        with _gradients() if is_followed else contextlib.nullcontext():
            result = super().see(call)
            if self.visits_every_expert and call.site.name == "topk":
                result = _in_turn(call.args[0], result)
        with self.paused():
            fields = list(result.values()) if isinstance(result, dict) else result
            results = [call.args[0]] if call.is_in_place else flatten(fields)
            if results and not any(map(nn.parameter.is_lazy, results)):
                self._keep(call, before, results[:1] if call.site.name == MODULE else results)
        return result

    def _before_write(self, call: Call) -> Call:
        """Saves the values that a call is about to overwrite, and returns it with its own copy of them."""
        for step in self._sharers.pop(address(call.args[0]), []):
            step.values = [value.clone() for value in step.values]
        return dataclasses.replace(call, args=(call.args[0].detach().clone(), *call.args[1:]))

    def _keep(self, call: Call, before: Call, results: list[Tensor]) -> None:
        name, operands = call.site.name, call.tensors()
        read = [] if _SHAPED.fullmatch(name) else operands[:1] if name in _SHAPED_BY_OTHERS else operands
        if name == MODULE and results[0] in self._makers:
            read = results
        found = [self._makers.get(t) for t in read] + [self._writers.get(address(t)) for t in read]
        parents = list(dict.fromkeys(step for step in found if step))
        weights = tuple(dict.fromkeys(name for t in read for name in self._made_of(t)))
        is_data = any(id(t) in self._inputs for t in read) or any(parent.is_data for parent in parents)
        is_data |= name == "embedding"  # a table of positions is looked up by a constant
        is_late = any(parent.is_computed for parent in parents)
        # A weight that a router picks is still a weight, but a row that a token picks is data.
        if name in _PICKS and self._made_of(operands[0]) and is_late:
            is_data = False
        size, values = sum(result.numel() for result in results), [result.detach() for result in results]
        own, used = ((), weights) if is_data else (weights, ())
        step = Step(len(self.steps), before, parents, is_data, own, used, results, values, size)
        step.is_computed = is_data and (name in PRODUCTS or is_late)
        copies = zip(operands, before.tensors())
        step.makers = {id(copy): self._makers[t] for t, copy in copies if t in self._makers}
        self.steps.append(step)
        for result in results:
            if id(result) not in self._weights:
                self._makers[result] = step
        if call.is_in_place:
            self._writers[address(results[0])] = step
        if size > LARGE and not own and not self.is_whole:
            step.moments, step.results, step.values = moments(results[0]), [], []
        keeps_operands = self.needs_gradients or self.is_whole
        if not keeps_operands and any(_is_large(t) and id(t) not in self._weights for t in operands):
            small = [t.to("meta") if _is_large(t) else t for t in before.args]
            step.call = dataclasses.replace(before, args=tuple(small), passed={})
        for value in step.values:
            self._sharers.setdefault(address(value), []).append(step)

    def _made_of(self, tensor: Tensor) -> tuple[str, ...]:
        if id(tensor) in self._weights:
            return (self._weights[id(tensor)],)
        return self._makers[tensor].weights if tensor in self._makers else ()

    def finish(self, output: Tensor) -> None:
        """Drops the steps that the output does not depend on."""
        self.output = output
        last = [step for step in (self._makers.get(output), self._writers.get(address(output))) if step]
        needed = set(reach(last, lambda step: step.parents))
        self._calls, self.steps = len(self.steps), [step for step in self.steps if step in needed]
        for step in self.steps:
            for parent in step.parents:
                parent.children.append(step)

    @functools.cached_property
    def seconds(self) -> float:
        """Roughly what a run costs. It is counted and not timed, so that a search always ends alike."""
        return 8e-5 * (self._calls - len(self.steps)) + seconds_of(self.steps)


def seconds_of(steps: list[Step]) -> float:
    products = sum(s.size * s.call.tensors()[0].shape[-1] for s in steps if s.name in PRODUCTS)
    return 8e-5 * len(steps) + products / 3e10 + sum(step.size for step in steps) / 2e9


class Keeper(Watcher):
    """Keeps the values that a run computes, and nothing of where they came from."""

    def __init__(self, root: nn.Module, alterations: Alterations) -> None:
        super().__init__(root, alterations)
        self.values: list[Tensor] = []

    def wants(self, name: str) -> bool:
        return super().wants(name) or not (name in _QUERIES or name in MOVES)

    def see(self, call: Call) -> Any:
        result = super().see(call)
        if isinstance(result, Tensor) and call.site.module != CONSTRUCTOR and not _is_large(result):
            with self.paused():
                self.values.append(result.detach().clone())
        return result


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > LARGE


def _in_turn(ranked: Tensor, best: Any) -> Any:
    """In place of a router's choice, sends the tokens to the experts in turn."""
    chosen = torch.arange(best.indices.numel()).view(best.indices.shape) % ranked.shape[-1]
    is_by_token = best.indices.shape[:-1] == ranked.shape[:-1]
    return type(best)((ranked.gather(-1, chosen), chosen)) if is_by_token else best


@contextlib.contextmanager
def _gradients() -> Iterator[None]:
    """Overrules the code's own no_grad."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def reach(start: Iterable[Step], neighbours: Callable[[Step], Iterable[Step]]) -> Iterator[Step]:
    """Yields the steps at the start, and all that can be reached from them, the nearest first."""
    queue = list(dict.fromkeys(start))
    seen = set(queue)
    for step in queue:
        yield step
        for other in neighbours(step):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def weights_of(module: nn.Module, once: bool = False) -> dict[str, Tensor]:
    """What training sets: parameters, and buffers that hold statistics or biases, but no table or mask."""
    state = module.state_dict(keep_vars=True)
    if module not in _WEIGHT_NAMES:  # told while the buffers are as the constructor left them
        _WEIGHT_NAMES[module] = [name for name, tensor in state.items() if _is_trained(name, tensor)]
    found = {name: state[name] for name in _WEIGHT_NAMES[module]}
    first = {id(tensor): name for name, tensor in reversed(found.items())}
    return {name: tensor for name, tensor in found.items() if not once or first[id(tensor)] == name}


def _is_trained(name: str, tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return False
    if isinstance(tensor, nn.Parameter):
        return True
    has_usual_name = bool(re.search(r"running_|bias$", name))
    return tensor.dim() == 1 and (has_usual_name or (len(tensor) > 1 and not tensor.any()))


def telling(tensor: Tensor) -> Tensor:
    """The elements, less those that say nothing: zeros, and whatever stands for a hidden key."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().flatten().double()
    return flat[(flat != 0) & ~is_fill(flat)]


def is_fill(tensor: Tensor) -> Tensor:
    return ~(tensor > -9e3) | (tensor == torch.inf)


def moments(tensor: Tensor) -> tuple[float, ...]:
    """Sums that no rearrangement changes."""
    values = telling(tensor)
    return float(len(values)), float(values.abs().sum()), float(values @ values), float(values.sum())
