"""A checkpoint's matrices stay mapped as its file has them, and are widened a block at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_WIDE = (torch.float32, torch.float64)
# A smaller matrix is not worth the trouble. A block of this many elements fits the processor's cache.
_SMALL, _BLOCK = 1 << 14, 1 << 19
_VIEWS = ("detach", "alias", "t", "transpose", "permute", "select", "slice", "expand", "unsqueeze")


class Stored(Tensor):
    """It says that it is float32 or float64. `alter` is applied to whatever is read of it."""

    stored: Tensor
    alter: Callable[[Tensor], Tensor] | None
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, stored: Tensor, dtype: torch.dtype, alter: Any = None) -> Stored:
        made = Tensor._make_wrapper_subclass(cls, stored.shape, stored.stride(), dtype=dtype)
        made.stored, made.alter = stored, alter
        return made

    def read(self, part: Tensor) -> Tensor:
        if not self.alter:
            return part.to(self.dtype)
        is_turned = part.stride(-1) != 1  # it is altered as it lies in the file
        return (self.alter(part.mT.float()).mT if is_turned else self.alter(part.float())).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, first, last, kwargs = func.overloadpacket.__name__, args[0], args[-1], kwargs or {}
        if isinstance(first, Stored) and name in _VIEWS:
            return Stored(func(first.stored, *args[1:], **kwargs), first.dtype, first.alter)
        if isinstance(first, Stored) and name == "_to_copy" and kwargs.get("dtype") in _WIDE:
            return Stored(first.stored, kwargs["dtype"], first.alter)
        if isinstance(first, Stored) and name in ("embedding", "index", "index_select"):
            return first.read(func(first.stored, *args[1:], **kwargs))
        if name in ("stack", "cat") and all(isinstance(part, Stored) for part in first):  # experts are joined
            return Stored(func([part.stored for part in first], *args[1:], **kwargs), first[0].dtype)
        if isinstance(last, Stored) and name in ("mm", "bmm", "addmm"):
            return _product(func, [widened(arg) for arg in args[:-1]], last, kwargs)
        args, kwargs = tree_map_only(Stored, widened, (args, kwargs))
        return func(*args, **kwargs)


def _product(func: Any, operands: list[Tensor], matrix: Stored, kwargs: Any) -> Tensor:
    if matrix.stored.dtype is matrix.dtype and not matrix.alter:
        return func(*operands, matrix.stored, **kwargs)  # type: ignore[no-any-return]
    (*bias, x), width = operands, matrix.shape[-1]
    result, step = x.new_empty(*x.shape[:-1], width), max(64, _BLOCK // matrix.shape[-2] // 32 * 32)
    for columns in (slice(start, start + step) for start in range(0, width, step)):
        shift = [b.expand_as(result)[..., columns] for b in bias]
        result[..., columns] = func(*shift, x, matrix.read(matrix.stored[..., columns]), **kwargs)
    return result


def widened(tensor: Tensor) -> Tensor:
    return tensor.read(tensor.stored) if isinstance(tensor, Stored) else tensor


def as_stored(tensor: Tensor) -> Tensor:
    return tensor.stored if isinstance(tensor, Stored) else tensor


def narrowest(tensor: Tensor) -> Tensor:
    """The same values, in the dtype that holds them."""
    return tensor if getattr(tensor, "alter", None) else as_stored(tensor)


def times(weight: Tensor, factor: float) -> Tensor:
    """A large matrix is multiplied only as it is read."""
    if weight.dim() > 1 and weight.numel() > _BLOCK:
        return Stored(as_stored(weight), weight.dtype, lambda rows: rows * factor)
    return weight * factor


def assign(weight: Tensor, value: Tensor) -> None:
    """Gives a weight other values, and does not write over its own."""
    if isinstance(weight, Stored):
        weight.stored, weight.alter = as_stored(value), getattr(value, "alter", None)
    else:
        weight.data = widened(value).to(weight.dtype)


class _Unwidened(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and type(x := args[0]) is Tensor and x.is_cpu and x.is_floating_point():
            dtype = next((v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)), None)
            if dtype in _WIDE and x.dim() > 1 and x.numel() >= _SMALL:
                return Stored(x, dtype)
        return func(*args, **kwargs)


@contextlib.contextmanager
def unwidened() -> Iterator[None]:
    """Whatever matrix transformers casts as it loads becomes Stored. A mode sees only its own thread."""
    with patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), _Unwidened():
        yield
