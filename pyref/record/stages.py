"""Records a module's intermediate values as it runs, without changing what it computes."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, Callable
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import Tensors, variants

_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, variants.Layer)

# Submodules whose output is a stage. The insides of an expert are not.
_STAGE = re.compile(
    r"(.*\.)?(?<!experts\.\d\.)"
    r"((post_)?norm\d?|linear(1|2|_gate)|(self|multihead)_attn|experts|layers\.\d+|encoder|decoder)"
)


class Recorder(contextlib.ExitStack):
    """Collects stages in the order computed. Leaving the context removes its hooks."""

    def __init__(self) -> None:
        super().__init__()
        self.stages: Tensors = {}

    def put(self, name: str, value: Tensor) -> None:
        if name.endswith("router"):  # it flattens batch and length, unlike the stage before it
            value = value.reshape(*next(reversed(self.stages.values())).shape[:2], -1)
        self.stages[name] = value.detach().clone(memory_format=torch.contiguous_format)

    def input_of(self, module: nn.Module, name: str) -> None:
        self.callback(module.register_forward_pre_hook(lambda _, args: self.put(name, args[0])).remove)

    def output_of(self, module: nn.Module, name: str) -> None:
        def hook(_: nn.Module, args: Any, output: Any) -> None:
            self.put(name, output[0] if isinstance(output, tuple) else output)

        self.callback(module.register_forward_hook(hook).remove)


@contextlib.contextmanager
def recorded(root: nn.Module) -> Iterator[Tensors]:
    """Yields a dict that fills with the stages of a module from modules.build, as it is called."""
    with Recorder() as recorder:
        for path, module in root.named_modules():
            if isinstance(module, _LAYERS):
                _watch_layer(recorder, module, f"{path}." if path else "")
            if isinstance(module, nn.MultiheadAttention):
                recorder.enter_context(mock.patch.object(module, "forward", _spied(recorder, module, path)))
            if _STAGE.fullmatch(path) or isinstance(module, variants.Stage):
                recorder.output_of(module, path)
        yield recorder.stages


def _watch_layer(recorder: Recorder, layer: Any, prefix: str) -> None:
    """Records the values of a layer that no submodule returns."""
    if hasattr(layer, "router"):
        recorder.output_of(layer.router, prefix + "router")
    else:
        recorder.input_of(layer.dropout, prefix + "activation")
    if isinstance(layer, variants.Layer):  # whose sums are modules
        return
    sites = 3 if hasattr(layer, "norm3") else 2
    for site in range(1, sites + 1):
        # A sum goes into its own norm in a post-norm layer, and into the next one in a pre-norm layer.
        reader = getattr(layer, f"norm{site + layer.norm_first}", None)
        if reader is None:
            recorder.output_of(layer, f"{prefix}residual{site}")
        else:
            recorder.input_of(reader, f"{prefix}residual{site}")


def _spied(recorder: Recorder, attention: nn.MultiheadAttention, path: str) -> Callable[..., Any]:
    """Wraps attention's forward. Every PyTorch projects with _in_projection_packed and ends with linear."""
    forward = attention.forward

    def split_heads(x: Tensor, length: int, batch: int) -> Tensor:
        return x.reshape(length, batch, attention.num_heads, -1).permute(1, 2, 0, 3)

    def spy(*args: Any, **kwargs: Any) -> Any:
        with _last_call("_in_projection_packed") as projection, _last_call("linear") as out_proj:
            result = forward(*args, **kwargs)
        q, k, v = (split_heads(x.detach(), *x.shape[:2]) for x in projection["result"])
        offsets = variants.score_offsets(q, kwargs.get("attn_mask"), kwargs.get("key_padding_mask"))
        context = split_heads(out_proj["input"], q.shape[2], q.shape[0])
        weights = variants.attention_weights(q, k, offsets)
        for name, value in {"q": q, "k": k, "v": v, "weights": weights, "context": context}.items():
            recorder.put(f"{path}.{name}", value)
        return result

    return spy


@contextlib.contextmanager
def _last_call(name: str) -> Iterator[dict[str, Any]]:
    """Yields the first argument and the result of the latest call to a function of torch.nn.functional."""
    function = getattr(functional, name)
    call: dict[str, Any] = {}

    def spy(*args: Any, **kwargs: Any) -> Any:
        call.update(input=args[0], result=function(*args, **kwargs))
        return call["result"]

    with mock.patch.object(functional, name, spy):
        yield call
