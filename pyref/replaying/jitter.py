"""Shows how far rounding can move the results of code that we know nothing about."""

import re
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The operations whose rounding depends on the order of a sum or on a library's approximation. The others
# are exact or correctly rounded, and code may rely on that.
INEXACT = re.compile(
    r"(add|badd)?b?mm|(add)?mv|dot|matmul|linear|einsum|.*convolution|.*(softmax|attention|norm|loss).*"
    r"|_transformer_encoder_layer_fwd|mkldnn_rnn_layer|_cudnn_rnn|_?linalg_.*|_fft_.*|(cum)?sum|mean|var|std"
    r"|logsumexp|(gelu|silu|tanh|sigmoid|softplus)(_backward)?|erf|exp|log|sin|cos|pow|rsqrt"
)


class Jitter(TorchDispatchMode):
    """Moves the results of inexact operations up or down by one ulp, without touching PyTorch's seed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if INEXACT.fullmatch(name) and not name.endswith("_"):
            first = result[0] if isinstance(result, tuple) else result
            if isinstance(first, torch.Tensor) and first.is_floating_point() and not first.is_nested:
                self.move(first)
        return result

    def move(self, tensor: torch.Tensor) -> None:
        signs = torch.randint(0, 2, tensor.shape, generator=self.generator).to(tensor) * 2 - 1
        moved = tensor + tensor * signs * torch.finfo(tensor.dtype).eps
        # Whole numbers are counts and masks, which come out exact in any order.
        tensor.copy_(torch.where(tensor == tensor.round(), tensor, moved))
