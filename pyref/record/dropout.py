"""Records the keep-masks that an unmodified module draws, or makes it draw given ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from . import Tensors, variants

PREFIX = "keep."

_SITES = (nn.Dropout, nn.MultiheadAttention, variants.Attention)


class _Draws(TorchDispatchMode):
    """Sees each Bernoulli draw below autograd, where even attention's own dropout shows."""

    def __init__(self, masks: Tensors, heads: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.masks, self.heads, self.replay, self.site = masks, heads, bool(masks), ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = PREFIX + self.site
        if func.overloadpacket is torch.ops.aten.bernoulli_:
            if self.replay:
                return result.copy_(self.masks[name].reshape(result.shape))
            keep = result.bool().contiguous()
            if name.endswith("_attn"):  # PyTorch 1.13 folds the heads into the batch
                keep = keep.reshape(-1, self.heads, *keep.shape[-2:])
            self.masks[name] = keep
        elif func.overloadpacket is torch.ops.aten.native_dropout and self.replay:  # on a GPU
            x, p = args[:2]
            keep = self.masks[name].reshape(x.shape).to(x.device)
            return x * keep * (1 / (1 - p)), keep
        return result


@contextlib.contextmanager
def keep_masks(root: nn.Module, heads: int, masks: Tensors) -> Iterator[None]:
    """Replays masks, named keep.<site>. If masks is empty, it is filled with the module's own draws."""
    draws = _Draws(masks, heads)
    with contextlib.ExitStack() as hooks:
        for path, module in root.named_modules():
            if isinstance(module, _SITES):
                hook = module.register_forward_pre_hook(lambda *_, path=path: setattr(draws, "site", path))
                hooks.callback(hook.remove)
        with draws:
            yield
