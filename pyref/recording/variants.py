"""torch.nn's layers with variant parts, in any mix, under torch.nn's parameter names.

The parts are the transformers library's own. Only the wiring is written here, and the tests hold it to
torch.nn's layers and to whole Llama and Mixtral models.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import Config, borrowed

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """A config's variants, as the layers below read them. The defaults make torch.nn's layer."""

    norm: str = "layer"
    rope: str = ""
    num_kv_heads: int = 0
    head_dim: int = 0
    num_experts: int = 0
    layer_scale: str = ""

    @classmethod
    def of(cls, config: Config) -> Options:
        return cls(**{key: config[key] for key in config.keys() & vars(cls())})


def needed(config: Config) -> bool:
    """Whether the config goes beyond what torch.nn's layers can be asked for."""
    return config["activation"] == "swiglu" or Options.of(config) != Options()


def norm(config: Config) -> nn.Module:
    """LayerNorm or RMSNorm."""
    if Options.of(config).norm == "rms":
        return borrowed.rms_norm(config)
    options: dict[str, Any] = {} if config["bias"] else {"bias": False}
    return nn.LayerNorm(config["d_model"], config["layer_norm_eps"], **options)


def score_offsets(q: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    """What PyTorch's two masks add to the scores of queries shaped (batch, heads, length, width)."""

    def additive(m: Tensor) -> Tensor:
        return (
            m.to(q.dtype) if m.is_floating_point() else q.new_zeros(m.shape).masked_fill(m.bool(), -math.inf)
        )

    total = q.new_zeros(1, 1, 1, 1)
    if mask is not None:
        total = total + additive(mask if mask.dim() == 2 else mask.reshape(*q.shape[:3], -1))
    if padding is not None:
        total = total + additive(padding)[:, None, None, :]
    return total


def attention_weights(q: Tensor, k: Tensor, offsets: Tensor) -> Tensor:
    """The softmax that scaled_dot_product_attention does not return, with zeros in a fully masked row."""
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1]) + offsets
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)


class Stage(nn.Identity):
    """Gives a value a dotted path, so that it can be recorded."""


class Attention(nn.Module):
    """nn.MultiheadAttention with RoPE, grouped-query heads and any head width."""

    def __init__(self, config: Config, rotary: bool) -> None:
        super().__init__()
        self.config, self.rotary, self.batch_first = config, rotary, config["batch_first"]
        self.heads, options = config["nhead"], Options.of(config)
        self.width = options.head_dim or config["d_model"] // self.heads
        kv_heads = options.num_kv_heads or self.heads
        self.rows = [self.heads * self.width, kv_heads * self.width, kv_heads * self.width]
        self.in_proj_weight = nn.Parameter(torch.zeros(sum(self.rows), config["d_model"]))
        self.in_proj_bias = nn.Parameter(torch.zeros(sum(self.rows))) if config["bias"] else None
        self.out_proj = nn.Linear(self.rows[0], config["d_model"], bias=config["bias"])
        self.q, self.k, self.v, self.weights, self.context = (Stage() for _ in range(5))

    def forward(self, x: Tensor, source: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
        q, k, v = self._project(x, 0), self._project(source, 1), self._project(source, 2)
        if self.rotary:
            q, k = borrowed.rotate(self.config, q, k)
        q, k, v = self.q(q), self.k(k), self.v(v)
        k, v = borrowed.share_heads(k, self.heads), borrowed.share_heads(v, self.heads)
        offsets = score_offsets(q, mask, padding).expand(*q.shape[:3], k.shape[2])
        self.weights(attention_weights(q, k, offsets))
        dropout = self.config["dropout"] if self.training else 0.0
        context = self.context(functional.scaled_dot_product_attention(q, k, v, offsets, dropout))
        merged = context.transpose(1, 2).flatten(2)
        out: Tensor = self.out_proj(merged if self.batch_first else merged.transpose(0, 1))
        return out

    def _project(self, x: Tensor, part: int) -> Tensor:
        rows = slice(sum(self.rows[:part]), sum(self.rows[: part + 1]))
        bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
        y = functional.linear(x if self.batch_first else x.transpose(0, 1), self.in_proj_weight[rows], bias)
        return y.reshape(*y.shape[:2], -1, self.width).transpose(1, 2)


class FeedForward(nn.Module):
    """The dense feed-forward network: a layer's own, or one expert."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, hidden, bias = config["d_model"], config["dim_feedforward"], config["bias"]
        self.kind = config["activation"]
        if self.kind == "swiglu":
            self.linear_gate = nn.Linear(width, hidden, bias)
        self.linear1, self.linear2 = nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)
        self.dropout = nn.Dropout(config["dropout"])

    def dense(self, x: Tensor) -> Tensor:
        if self.kind == "swiglu":
            hidden = functional.silu(self.linear_gate(x)) * self.linear1(x)
        else:
            hidden = _ACTIVATIONS[self.kind](self.linear1(x))
        out: Tensor = self.linear2(self.dropout(hidden))
        return out


class Experts(nn.ModuleList):
    """Sums the experts' outputs, each by its share of the token."""

    def forward(self, x: Tensor, shares: Tensor, chosen: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for index, expert in enumerate(self):
            assert isinstance(expert, FeedForward)
            total = total + expert.dense(x) * (shares * (chosen == index)).sum(-1).reshape(*x.shape[:2], 1)
        return total


class Scale(nn.Module):
    """LayerScale, or ReZero when it has one element."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Layer(FeedForward):
    """What both layers share. The feed-forward weights sit on the layer itself, as they do in torch.nn."""

    def __init__(self, config: Config, branches: int) -> None:
        options = Options.of(config)
        if options.num_experts:
            nn.Module.__init__(self)
            self.router = borrowed.router(config)
            self.experts = Experts(FeedForward(config) for _ in range(options.num_experts))
        else:
            super().__init__(config)
        self.config, self.norm_first = config, config["norm_first"]
        self.self_attn = Attention(config, rotary=bool(options.rope))
        for site in range(1, branches + 1):
            self.add_module(f"norm{site}", norm(config))
            self.add_module(f"dropout{site}", nn.Dropout(config["dropout"]))
            size = {"channel": config["d_model"], "scalar": 1}.get(options.layer_scale)
            self.add_module(f"scale{site}", Scale(size) if size else nn.Identity())

    def feed_forward(self, x: Tensor) -> Tensor:
        if "num_experts" not in self.config:
            return self.dense(x)
        _, shares, chosen = self.router(x)
        out: Tensor = self.experts(x, shares, chosen)
        return out

    def residuals(self, x: Tensor, *branches: Callable[[Tensor], Tensor]) -> Tensor:
        for site, branch in enumerate(branches, 1):
            normed, scaled, dropped = (
                getattr(self, f"{part}{site}") for part in ("norm", "scale", "dropout")
            )
            if self.norm_first:
                x = x + dropped(scaled(branch(normed(x))))
            else:
                x = normed(x + dropped(scaled(branch(x))))
        return x


class EncoderLayer(Layer):
    """Called as nn.TransformerEncoderLayer is."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, branches=2)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        **_: bool,
    ) -> Tensor:
        return self.residuals(
            src, lambda x: self.self_attn(x, x, src_mask, src_key_padding_mask), self.feed_forward
        )


class DecoderLayer(Layer):
    """Called as nn.TransformerDecoderLayer is."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, branches=3)
        self.multihead_attn = Attention(config, rotary=False)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        **_: bool,
    ) -> Tensor:
        return self.residuals(
            tgt,
            lambda x: self.self_attn(x, x, tgt_mask, tgt_key_padding_mask),
            lambda x: self.multihead_attn(x, memory, memory_mask, memory_key_padding_mask),
            self.feed_forward,
        )
