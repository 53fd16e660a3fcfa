"""The parts that torch.nn lacks, taken from the transformers library, which is imported only on use."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import CannotRecord, Config


def library(module: str = "transformers") -> Any:
    """Imports transformers, or one of its modules."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CannotRecord(f"needs the transformers package ({error})") from error


def _family(name: str) -> Any:
    return library(f"transformers.models.{name}.modeling_{name}")


class _KeepFloat64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def lift(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(lift, args), **{key: lift(value) for key, value in (kwargs or {}).items()})


def precision(dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    """Lifts casts to float32 when dtype is float64.

    transformers drops to float32 in RMSNorm, RoPE, softmax and the router whatever the model's dtype,
    which would leave a float64 reference accurate to float32 only.
    """
    return _KeepFloat64() if dtype == torch.float64 else contextlib.nullcontext()


def rms_norm(config: Config) -> nn.Module:
    """Llama's RMSNorm."""
    module: nn.Module = _family("llama").LlamaRMSNorm(config["d_model"], config["layer_norm_eps"])
    return module


def rotate(config: Config, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """RoPE over (batch, heads, length, width). Llama pairs halves of a head, and Cohere pairs neighbours."""
    name = {"halves": "Llama", "neighbours": "Cohere"}[config["rope"]]
    family = _family(name.lower())
    settings = getattr(family, f"{name}Config")(
        hidden_size=q.shape[-1], num_attention_heads=1, rope_theta=config.get("rope_base", 10000.0)
    )
    positions = torch.arange(q.shape[2], device=q.device)[None]
    cos, sin = getattr(family, f"{name}RotaryEmbedding")(settings)(q, positions)
    q, k = family.apply_rotary_pos_emb(q, k, cos, sin)
    return q, k


def share_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats key or value heads for grouped-query attention, in Llama's order."""
    return x if x.shape[1] == heads else _family("llama").repeat_kv(x, heads // x.shape[1])


def router(config: Config) -> nn.Module:
    """Mixtral's router. It returns the logits, the renormalised top-k shares, and the experts chosen."""
    mixtral = _family("mixtral")
    module: nn.Module = mixtral.MixtralTopKRouter(
        mixtral.MixtralConfig(
            hidden_size=config["d_model"],
            num_attention_heads=1,
            num_local_experts=config["num_experts"],
            num_experts_per_tok=config["experts_per_token"],
        )
    )
    return module
