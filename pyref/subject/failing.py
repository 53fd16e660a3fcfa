"""Says what an exception of a class is a sign of. From that the review tells a limit from a fault."""

from __future__ import annotations

import dataclasses
import dis
import functools
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyref.base import lines, tensorfile
from pyref.base.errors import Refusal, attempt, one_line
from pyref.subject.masks import Unsupported

# The plainest call has this batch and this length.
_BATCH, _LENGTH = 2, 7
# A longer sequence than this is too slow to try in passing.
_LONGEST_TRIED = 4200
# The operations that bring a tensor's values into Python.
_READS = {
    "bool",
    "int",
    "float",
    "index",
    "item",
    "tolist",
    "numpy",
    "equal",
    "allclose",
    "nonzero",
    "unique",
}
_CASTS = (Tensor.bool, Tensor.int, Tensor.float)


class InBackward(Exception):
    """Its cause was raised by the backward pass."""


@dataclasses.dataclass(frozen=True)
class Question:
    """One case, as either engine puts it to a class."""

    run: Callable[[torch.dtype], Mapping[str, Tensor]]
    dtype: torch.dtype
    batch: int
    length: int
    has_masks: bool
    takes: Callable[[int, int], bool]  # whether the same build runs on a plain input of that batch and length

    def answer(self, folder: Path) -> dict[str, Any]:
        """Writes the tensors into the folder, or else returns why there are none."""
        result = attempt(self.run, self.dtype)
        if isinstance(result, Refusal):
            raise result
        if isinstance(result, Unsupported):
            return {"skip": str(result)}
        if isinstance(result, InBackward):
            return {"raised": described(result.__cause__ or result, "backward")}
        if isinstance(result, Exception):
            return {"raised": described(result, self._sign(result))}
        folder.mkdir(exist_ok=True)
        tensorfile.save(folder / "outputs.safetensors", result)
        return {}

    def _sign(self, error: Exception) -> str:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            return "memory"
        if stated(error, lambda: self.run(self.dtype)):
            return "stated"
        if self.dtype is not torch.float32 and not isinstance(attempt(self.run, torch.float32), Exception):
            return "dtype"
        if not self.takes(_BATCH, _LENGTH):
            return "build"
        of_length = functools.partial(self.takes, min(self.batch, _BATCH))
        if self.length > _LENGTH and not of_length(self.length):
            return "length" if limit(of_length, _LENGTH, self.length) else ""
        if self.length and not self.takes(self.batch, self.length):
            is_limit = self.batch > _BATCH and limit(lambda n: self.takes(n, self.length), _BATCH, self.batch)
            return "batch" if is_limit else ""
        return "mask" if self.has_masks and not _raising_code(error) else ""


def described(error: BaseException, sign: str) -> dict[str, Any]:
    return {"text": one_line(error), "source": lines.line(lines.raised_at(error)), "sign": sign}


def limit(takes: Callable[[int], bool], low: int, high: int) -> int:
    """The size past which all fail, between one that runs and one that does not. 0 if a larger one runs."""
    power = 2 ** ((high - 1).bit_length() - 1)  # most limits are a power of two
    likely, failing = [power + 1, power], high
    while high - low > 1:
        middle = likely.pop() if likely else (low + high) // 2
        if low < middle < high:
            low, high = (middle, high) if takes(middle) else (low, middle)
    # Code that works in chunks, or in pairs, runs again at a multiple of the last size that it took.
    larger = {2 * low, 2 ** low.bit_length(), min(2 * failing, 2048)}
    return 0 if any(takes(size) for size in sorted(larger) if low < size <= _LONGEST_TRIED) else low


def stated(error: BaseException, again: Callable[[], object]) -> str:
    """The sign of a raise or an assert of the class's own that reads no values. It is empty for any other."""
    code, reads = _raising_code(error), _Reads()
    if code:
        with reads:
            attempt(again)
    return "stated" if code and code not in reads.by else ""


def _raising_code(error: BaseException) -> CodeType | None:
    """The function of the class whose raise or assert began an error. Wrapping an error begins none."""
    while error.__context__:
        error = error.__context__
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or (code := last.tb_frame.f_code).co_filename.startswith(lines.LIBRARIES):
        return None
    return code if dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS" else None


class _Reads(TorchFunctionMode):
    """Notes which functions read a tensor's values, by themselves or through a helper."""

    def __init__(self) -> None:
        super().__init__()
        self.by: set[CodeType] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").strip("_") in _READS and func not in _CASTS:
            running = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
            self.by.update([code for code in running if not code.co_filename.startswith(lines.LIBRARIES)][:2])
        return func(*args, **(kwargs or {}))
