"""Finds the line at which a class's backward pass goes wrong, where its output is right."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx
from torch.overrides import TorchFunctionMode

from pyref.against.cases.recorder import Case
from pyref.base import lines
from pyref.base.errors import guess
from pyref.base.lines import Origin
from pyref.flow.tracing import flatten


def line(case: Case) -> Origin | None:
    """That of a handwritten backward pass which is not its forward's slope, or else of a cut in the graph."""
    assert case.build.candidate
    case.build.load(case.input.weights)
    watcher, calls = _Lines(), []

    def noting(cls: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def note(*args: Any) -> Any:
            calls.append((cls, args[isinstance(args[0], FunctionCtx) :]))
            with torch._C.DisableTorchFunction():  # what it does inside is no cut
                return forward(*args)

        return note

    with contextlib.ExitStack() as stack:
        for cls in _handwritten(Function):
            stack.enter_context(patch.object(cls, "forward", staticmethod(noting(cls, cls.forward))))
        with watcher:
            case.build.candidate.run(case.input, torch.float64)
    with case.build.candidate.instance(torch.float64).precision():
        return next(filter(None, (guess(_wrong_line, *call) for call in reversed(calls))), watcher.cut)


def _handwritten(base: type) -> Iterator[Any]:
    for cls in base.__subclasses__():
        code = getattr(getattr(vars(cls).get("forward"), "__func__", None), "__code__", None)
        yield from [cls] if code and not code.co_filename.startswith(lines.LIBRARIES) else []
        yield from _handwritten(cls)


def _wrong_line(cls: Any, args: tuple[Any, ...]) -> Origin | None:
    leaves = [a.detach().requires_grad_(a.requires_grad) if isinstance(a, Tensor) else a for a in args]
    variables = [n for n, a in enumerate(leaves) if isinstance(a, Tensor) and a.requires_grad]

    def call(place: int = -1, step: Any = 0) -> list[Tensor]:
        moved = [a + step * (n == place) if n in variables else a for n, a in enumerate(leaves)]
        return flatten([cls.apply(*moved)])

    outputs = call()
    incoming = [torch.randn(output.shape, dtype=torch.float64) for output in outputs]
    given = [gradient.clone() for gradient in incoming]
    with _Lines(list(zip(given, incoming))) as watcher, torch.no_grad():
        node: Any = next(output.grad_fn for output in outputs if output.grad_fn)
        found = node.apply(*given)
    for place, gradient in enumerate(found if isinstance(found, tuple) else [found]):
        if watcher.overwrote or not (isinstance(leaves[place], Tensor) and leaves[place].requires_grad):
            continue
        step = 1e-6 * torch.randn_like(leaves[place])
        moved = zip(call(place, step), call(place, -step), incoming)
        slope = sum(float(((above - below).detach() * weight).sum()) for above, below, weight in moved) / 2
        if gradient is None or abs(float((gradient * step).sum()) - slope) > 1e-5 * abs(slope) + 1e-13:
            code: CodeType = cls.backward.__code__
            return watcher.made.get(id(gradient)) or (code.co_filename, code.co_firstlineno)
    overwrote: Origin | None = watcher.overwrote
    return overwrote


class _Lines(TorchFunctionMode):
    """Notes where each tensor is made, where the graph is first cut, and where `kept` is written over."""

    def __init__(self, kept: list[tuple[Tensor, Tensor]] | None = None) -> None:
        super().__init__()
        self._kept, self._alive = kept or [], list[Tensor]()
        self.made: dict[int, Origin | None] = {}
        self.cut: Origin | None = None
        self.overwrote: Origin | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            self._alive.append(result)
            self.made[id(result)] = lines.here()
            # The maximum that a softmax takes off is smaller than what it came from, and is rightly cut.
            is_whole = any(a.requires_grad and a.numel() <= result.numel() for a in flatten(list(args[:1])))
            name = getattr(func, "__name__", "")
            is_fresh = name.startswith("new_") or "_like" in name
            if is_whole and not result.requires_grad and not is_fresh:
                self.cut = self.cut or lines.here()
        if not all(torch.equal(now, before) for now, before in self._kept):
            self.overwrote = self.overwrote or lines.here()
        return result
