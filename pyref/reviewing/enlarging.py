"""Turns the weight map of a narrow build into that of a wide one, which would take too long to trace.

Each feature becomes several in a row. That is right where neighbouring features of a head are stored side
by side, in whatever order the heads and projections are. For any other layout there is no result.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from reviewing.weights import WeightMap

Shapes = Mapping[str, tuple[int, ...]]


def enlarge(weights: WeightMap, small: Shapes, large: Shapes, factor: int) -> WeightMap | None:
    if list(small) != list(large):
        return None
    # Where each element of the small flat vector lands, and how far apart neighbours can then be.
    origins, blanks, strides, start = [torch.zeros(1, dtype=torch.int64)], [weights.blank[:1]], {0}, 1
    for name, blank in zip(small, torch.split(weights.blank[1:], [math.prod(s) for s in small.values()])):
        origin, blank = torch.tensor(start), blank.view(small[name])
        for axis, (size, wide) in enumerate(zip(small[name], large[name])):
            if wide not in (size, size * factor):
                return None
            stride = math.prod(large[name][axis + 1 :])
            origin = origin[..., None] + torch.arange(size) * (wide // size * stride)
            blank = blank.repeat_interleave(wide // size, axis)
            strides |= {stride} if wide > size else set()
        origins.append(origin.flatten())
        blanks.append(blank.flatten())
        start += math.prod(large[name])

    landing, roles = torch.cat(origins), {}
    # The feed-forward network may keep its width. Its first matrix then grows along one axis only.
    owners = [weights.owner(labels) for name, labels in weights.roles.items() if "linear1.weight" in name]
    keeps_hidden = any(math.prod(large[owner]) < math.prod(small[owner]) * factor**2 for owner in owners)
    for name, labels in weights.roles.items():
        kept = _kept_axis(name, keeps_hidden)
        axes = [axis for axis, size in enumerate(labels.shape) if size > 1 and axis != kept]
        axes = [] if name.endswith("relative_bias.weight") else axes
        spread = _spread(landing[labels], axes, factor, strides)
        if spread is None:
            return None
        roles[name] = spread
    return weights.with_roles(roles, torch.cat(blanks))


def _kept_axis(name: str, keeps_hidden: bool) -> int | None:
    """The axis of one of PyTorch's weights that counts something other than features which grow."""
    has_fixed_rows = re.search(r"^embed_(?!norm)|^head\.|router\.", name)
    if has_fixed_rows or (keeps_hidden and ("linear1." in name or "linear_gate." in name)):
        return 0
    return 1 if keeps_hidden and name.endswith("linear2.weight") else None


def _spread(origins: Tensor, axes: list[int], factor: int, strides: set[int]) -> Tensor | None:
    """Fills in the elements that follow each origin along these axes."""
    shape = [size * factor if axis in axes else size for axis, size in enumerate(origins.shape)]
    spaced = [n for size in origins.shape for n in (size, 1)]
    spread = origins.view(spaced)
    for axis in axes:
        if origins.shape[axis] % 2:
            return None
        gaps = torch.unflatten(origins, axis, (-1, 2)).diff(dim=axis + 1).squeeze(axis + 1)
        if not torch.isin(gaps, torch.tensor(list(strides)) * factor).all():
            return None
        steps = torch.arange(factor).view([factor if n == 2 * axis + 1 else 1 for n in range(len(spaced))])
        spread = spread + (gaps // factor).repeat_interleave(2, axis).view(spaced) * steps
    return spread.reshape(shape)
