"""The parts that torch.nn lacks, taken from the transformers library, which is imported only on use."""

import contextlib
import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pyref.base.errors import Refusal

from . import Config


def library(module: str = "transformers") -> Any:
    """Imports transformers, or one of its modules."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Refusal(f"needs the transformers package ({error})") from error


def uninitialised() -> Any:
    """The context in which a model is built with no weights drawn. It moved in version 5."""
    is_old = library().__version__.startswith("4.")
    owner = "transformers.modeling_utils" if is_old else "transformers.initialization"
    return library(owner).no_init_weights()


def _family(name: str) -> Any:
    return library(f"transformers.models.{name}.modeling_{name}")


# Some families write the constants of tanh GELU, and of its derivative, with a few digits only.
_ROOT = math.sqrt(2 / math.pi)
_EXACT = {0.79788456: _ROOT, 0.7978845608: _ROOT, 0.1070322243: 3 * 0.044715 * _ROOT}


def _exact(value: Any) -> Any:
    return _EXACT.get(value, value) if isinstance(value, float) else value


class _KeepFloat64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def lift(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else _exact(value)

        func = Tensor.double if func is Tensor.float else func
        return func(*map(lift, args), **{key: lift(value) for key, value in (kwargs or {}).items()})


class ExactConstants(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Does for the constants of a handwritten backward pass what precision does for the forward pass."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map(_exact, args), **(kwargs or {}))


def precision(dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    """Lifts casts to float32 when dtype is float64.

    transformers drops to float32 in RMSNorm, RoPE, softmax and the router whatever the model's dtype,
    which would leave a float64 reference accurate to float32 only.
    """
    return _KeepFloat64() if dtype == torch.float64 else contextlib.nullcontext()


def norm(kind: str, gain: str, width: int, eps: float, bias: bool) -> Any:
    """A norm that nn.LayerNorm cannot be: Llama's, Gemma's, Llama 4's with no weight, or Nemotron's."""
    if kind == "layer":
        return _family("nemotron").NemotronLayerNorm1P(width, eps, bias=bias)
    if gain == "none":
        return _family("llama4").Llama4TextL2Norm(eps)
    return (_family("gemma").GemmaRMSNorm if gain == "offset" else _family("llama").LlamaRMSNorm)(width, eps)


def relu_squared(x: Tensor) -> Tensor:
    out: Tensor = library("transformers.activations").ReLUSquaredActivation().forward(x)
    return out


def rotate(pairing: str, parameters: dict[str, Any], q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """RoPE over (batch, heads, length, width). Llama pairs halves of a head, and Cohere pairs neighbours."""
    name = {"halves": "Llama", "neighbours": "Cohere"}[pairing]
    family = _family(name.lower())
    settings = _rope_settings(name, q.shape[-1], tuple(parameters.items()))
    positions = torch.arange(q.shape[2], device=q.device)[None]
    cos, sin = getattr(family, f"{name}RotaryEmbedding")(settings)(q, positions)
    q, k = family.apply_rotary_pos_emb(q, k, cos, sin)
    return q, k


@functools.cache
def _rope_settings(name: str, width: int, parameters: tuple[tuple[str, Any], ...]) -> Any:
    kind = getattr(_family(name.lower()), f"{name}Config")
    return kind(hidden_size=width, num_attention_heads=1, rope_parameters=dict(parameters))


def alibi_slopes(heads: int, like: Tensor) -> Tensor:
    """BLOOM's slopes: its bias for the second key."""
    bias: Tensor = _family("bloom").build_alibi_tensor(like.new_ones(1, 2), heads, like.dtype)
    return bias[:, 0, 1]


def relative_buckets(ahead: Tensor, causal: bool, buckets: int, distance: int) -> Tensor:
    """T5's bucket for each key, by how far it lies ahead of its query."""
    found: Tensor = _family("t5").T5Attention._relative_position_bucket(ahead, not causal, buckets, distance)
    return found


def unpadded_positions(ids: Tensor, pad: int) -> Tensor:
    """RoBERTa's rows in the table of positions."""
    rows: Tensor = _family("roberta").RobertaEmbeddings.create_position_ids_from_input_ids(ids, pad)
    return rows


def share_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats key or value heads for grouped-query attention, in Llama's order."""
    return x if x.shape[1] == heads else _family("llama").repeat_kv(x, heads // x.shape[1])


def router(config: Config, renormalises: bool) -> nn.Module:
    """Mixtral's router or Qwen3's. It returns the logits, the top-k shares, and the experts chosen."""
    module, name = ("mixtral", "Mixtral") if renormalises else ("qwen3_moe", "Qwen3Moe")
    settings = getattr(_family(module), f"{name}Config")(
        hidden_size=config["d_model"],
        num_attention_heads=1,
        num_local_experts=config["num_experts"],
        num_experts_per_tok=config["experts_per_token"],
    )
    built: nn.Module = getattr(_family(module), f"{name}TopKRouter")(settings)
    return built
