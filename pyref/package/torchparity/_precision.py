"""Says which dtypes live modules can fairly be run in."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

_HALVES = (torch.float16, torch.bfloat16)


def settings(modules: Sequence[nn.Module]) -> list[dict[str, object]]:
    """The settings of each review to run. The first module is the one under review.

    A table such as RoPE's was rounded when it was made. No cast restores it, so a finer dtype would take its
    rounding for a fault. Short of that, a module in half precision is also run in the finer dtypes, in which
    small faults show.
    """
    rounded = {table.real.dtype for module in modules for table in _tables(module) if _has_fractions(table)}
    dtypes = {parameter.dtype for parameter in modules[0].parameters()} | rounded
    half: list[dict[str, object]] = [{"dtype": dtype} for dtype in _HALVES if dtype in dtypes]
    if rounded.intersection(_HALVES):
        return half
    return [{"dtype": torch.float32} if torch.float32 in rounded else {}, *half]


def _tables(module: nn.Module) -> Iterator[Tensor]:
    yield from module.buffers()
    for part in module.modules():
        for value in vars(part).values():
            held = value if isinstance(value, (list, tuple)) else [value]
            # One that has a grad_fn is left over from a call, as attention weights kept for a plot are.
            yield from (item for item in held if isinstance(item, Tensor) and item.grad_fn is None)


def _has_fractions(table: Tensor) -> bool:
    """A mask has none, and so is exact in any dtype."""
    if table.is_meta or not (table.is_floating_point() or table.is_complex()):
        return False
    return table.is_complex() or bool(table.nan_to_num().frac().any())
