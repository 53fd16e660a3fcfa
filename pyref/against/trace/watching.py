"""Sees each call of a torch function or a submodule as the code wrote it, with its place in the source."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import linecache
import math
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyref.base.lines import LIBRARIES, traced
from pyref.flow.tracing import flatten
from pyref.subject import masking, masks, tables

# The name of a call of a submodule, and the module of whatever runs in the constructor.
MODULE, CONSTRUCTOR = "module", "__init__"

_TORCH = Path(torch.__file__).parent
_SPELLED_OUT = (__file__, F.__file__, tables.__file__, masking.__file__, masks.__file__)
_TORCHS_LAYERS = str(_TORCH / "nn" / "modules" / "transformer.py")
_PLUMBING = re.compile(r".*[/\\](einops[/\\].*|transformers[/\\](utils[/\\].*|modeling_layers\.py))")
_WATCHING = ("see", "again", "_forward", "__torch_function__")
_OPERATORS = {"radd": "add", "rmul": "mul", "truediv": "div", "true_divide": "div", "multiply": "mul"}
_IN_PLACE = re.compile(r"(?!requires_grad_)[^_].*[^_]_|__i(add|sub|mul|div|truediv|pow|and|or)__|__setitem__")


class Place(NamedTuple):
    """An expression in a source file. Before Python 3.11 only its line is known."""

    file: str
    line: int
    span: tuple[Any, ...]  # the last line and the two columns, or else the instruction

    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def expression(self) -> str:
        if len(self.span) < 3 or None in self.span:
            return self.text()
        last, start, end = self.span
        lines = [linecache.getline(self.file, n).encode() for n in range(self.line, last + 1)]
        lines[-1] = lines[-1][:end]
        lines[0] = lines[0][start:]
        return " ".join(line.decode(errors="replace").strip() for line in lines)


class Site(NamedTuple):
    """What tells a call from the others, but for the turns of a loop. It is the same in every run."""

    module: str
    stack: tuple[Place, ...]  # the lines of the module's own code that are running, the innermost first
    inner: tuple[Place, ...]  # those of libraries, below the innermost of them
    name: str

    @property
    def line(self) -> Place | None:
        return self.stack[0] if self.stack else None


class Boundary(NamedTuple):
    """Where a value goes into a submodule, or comes out of it."""

    module: str  # with its layer left open
    is_output: bool

    def words(self) -> str:
        return f"the {'output' if self.is_output else 'input'} of `{self.module or 'forward'}`"


@dataclasses.dataclass
class Call:
    site: Site
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_in_place: bool
    module: nn.Module | None  # the one that is called, or else the one that is running
    root: nn.Module
    passed: Mapping[Boundary, Tensor]  # the latest value at each, the oldest first
    earlier: Mapping[Site, Call]  # the latest call at each site that an edit looks back to

    def tensors(self) -> list[Tensor]:
        return flatten([*self.args, *self.kwargs.values()])

    def arguments(self) -> dict[int | str, Any]:
        return dict([*enumerate(self.args), *self.kwargs.items()])

    def numbers(self) -> list[float]:
        return [value for value in self.arguments().values() if type(value) in (int, float)]

    def again(self, changes: Mapping[Any, Any] | None = None) -> Any:
        """The result with some arguments changed, by place or by name. No argument is written to."""
        given = {**self.arguments(), **(changes or {})}
        if self.is_in_place:
            given[0] = given[0].clone()
        args = [value for key, value in given.items() if isinstance(key, int)]
        result = self.func(*args, **{key: value for key, value in given.items() if isinstance(key, str)})
        return given[0] if self.is_in_place else result


# Makes another result from a call, its own result, and a fitted number over the reference's.
Make = Callable[[Call, Any, float], Any]


@dataclasses.dataclass(frozen=True)
class Alterations:
    """What a run does differently. It lasts for that run alone."""

    makers: Mapping[Site, Sequence[tuple[Make, float]]] = dataclasses.field(default_factory=dict)
    # A module's path, the dotted name of one of its attributes, and a value.
    attributes: Sequence[tuple[str, str, Any]] = ()
    remembered: Collection[Site] = ()


class Watcher(TorchFunctionMode):
    """Fused attention is spelled out, so that every style of code shows its scores."""

    def __init__(self, root: nn.Module, alterations: Alterations) -> None:
        super().__init__()
        self.root = root
        self.names: set[str] = set()  # every attribute that the running code names
        self.sees_constructor = any(site.module == CONSTRUCTOR for site in alterations.makers)
        self.needs_gradients = False
        self._alterations = alterations
        self._altered_names = {site.name for site in (*alterations.makers, *alterations.remembered)}
        self._earlier: dict[Site, Call] = {}
        self._running: list[tuple[str, nn.Module | None]] = [("", None)]
        self._passed: dict[Boundary, Tensor] = {}
        self._is_paused = False

    def wants(self, name: str) -> bool:
        return name in self._altered_names

    def see(self, call: Call) -> Any:
        """Makes the call."""
        if call.site in self._alterations.remembered:
            self._earlier[call.site] = call
        makers = self._alterations.makers.get(call.site)
        if not makers:
            return call.func(*call.args, **call.kwargs)
        whole = call.again()
        with self.paused():
            is_wrapped = call.site.name == MODULE and isinstance(whole, (tuple, list))
            result = whole[0] if is_wrapped else whole
            for make, factor in makers:
                result = make(call, result, factor)
            if call.is_in_place:
                return call.args[0].copy_(result)
        return (result, *whole[1:]) if is_wrapped else result

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for path, dotted, value in self._alterations.attributes:
                *owners, name = dotted.split(".")
                owner = functools.reduce(getattr, owners, self.root.get_submodule(path))
                undo.enter_context(patch.dict(vars(owner), {name: value}))
            for path, module in self.root.named_modules():
                forward = functools.partial(self._forward, path, module, module.forward)
                undo.callback(_restore, vars(module), vars(module).get("forward"))
                vars(module)["forward"] = functools.update_wrapper(forward, module.forward)
            # nn.MultiheadAttention would otherwise arrive as one call.
            with patch.object(F, "has_torch_function", lambda _: False), self:
                yield

    @contextlib.contextmanager
    def inside(self, path: str, module: nn.Module | None = None) -> Iterator[None]:
        self._running.append((path, module))
        try:
            yield
        finally:
            self._running.pop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _forward(self, path: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_paused or _is_mapped():
            return forward(*args, **kwargs)
        call = self._call(self._site(path, MODULE), module, forward, args, kwargs, False)
        self._note(Boundary(generic(path), is_output=False), call.tensors())
        with self.inside(path, module):
            result = self.see(call)
        self._note(Boundary(generic(path), is_output=True), flatten(result))
        return result

    def _call(self, site: Site, module: Any, func: Any, args: Any, kwargs: Any, is_in_place: bool) -> Call:
        return Call(site, func, args, kwargs, is_in_place, module, self.root, self._passed, self._earlier)

    def _note(self, at: Boundary, tensors: list[Tensor]) -> None:
        if tensors:  # a new dict, since earlier calls keep theirs
            self._passed = {**{k: v for k, v in self._passed.items() if k != at}, at: tensors[0]}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        spelled = getattr(func, "__name__", "")
        if spelled == "__get__":
            spelled = func.__self__.__name__ if func.__self__.__name__ in ("T", "mT", "real", "imag") else ""
        if self._is_paused or not spelled or _is_mapped():
            return func(*args, **kwargs)
        if spelled == "scaled_dot_product_attention":
            with self:
                return _attention(*args, **kwargs)
        is_in_place = bool(_IN_PLACE.fullmatch(spelled) or kwargs.get("inplace"))
        if is_in_place and not (args and isinstance(args[0], Tensor)):  # as an initialiser is called
            return func(*args, **kwargs)
        name = spelled.strip("_")
        name = name[1:] if is_in_place and spelled.startswith("__i") else name
        name = _OPERATORS.get(name, name)
        if not self.wants(name):
            return func(*args, **kwargs)
        path, module = self._running[-1]
        return self.see(self._call(self._site(path, name), module, func, args, kwargs, is_in_place))

    def _site(self, path: str, name: str) -> Site:
        stack: list[Place] = []
        inner: list[Place] = []
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code is not traced.__code__:
            code = frame.f_code
            if is_own(code.co_filename):
                stack.append(_place(code, code.co_filename, frame.f_lasti, frame.f_lineno))
                self.names.update(code.co_names if len(stack) < 3 else ())
            elif not stack and code.co_filename in _SPELLED_OUT and code.co_name not in _WATCHING:
                inner.append(_place(code, code.co_filename, frame.f_lasti, frame.f_lineno))
            frame = frame.f_back
        return Site(path, tuple(stack), () if name == MODULE else tuple(inner), name)


def _is_mapped() -> bool:
    """Whether vmap is running. Its tensors mean nothing outside it, so it is one opaque step."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def _restore(attributes: dict[str, Any], forward: Any) -> None:
    del attributes["forward"]
    if forward is not None:
        attributes["forward"] = forward


@functools.cache
def generic(path: str) -> str:
    """A module's path with its layer left open."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path, count=1)


@functools.cache
def is_own(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    is_library = file.startswith(LIBRARIES) or _PLUMBING.fullmatch(file) or is_standard
    return file == _TORCHS_LAYERS or not is_library


@functools.cache
def _place(code: CodeType, file: str, instruction: int, line: int) -> Place:
    """The file is part of the key, since equal functions in two files have equal code."""
    if not hasattr(code, "co_positions"):
        return Place(file, line, (instruction,))
    first, *span = list(code.co_positions())[instruction // 2]
    return Place(file, first or line, tuple(span))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    scores = query @ key.mT
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    if sees_nothing.any():
        return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0) @ value
    return F.dropout(scores.softmax(-1), dropout_p) @ value
