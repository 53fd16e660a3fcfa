"""torch.nn's layers with variant parts, in any mix, under torch.nn's parameter names.

The parts are the transformers library's own. Only the wiring is written here, and the tests hold it to
torch.nn's layers and to whole models of every family.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyref.base.vocabulary import UNGATED

from . import Config, Tensors, borrowed

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "relu_squared": borrowed.relu_squared,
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
    biases: str = ""
    norm_gain: str = ""
    branch_norm: str = ""
    parallel: str = ""
    qk_norm: str = ""
    qk_norm_kind: str = ""
    qk_norm_eps: float = 0.0
    qk_norm_gain: str = ""
    rope_base: float = 10000.0
    rope_fraction: float = 1.0
    rope_scaling: str = "default"
    rope_factor: float = 0.0
    rope_context: int = 0
    rope_low: float = 1.0
    rope_high: float = 0.0
    rope_magnitude: float = 0.0
    window_rope_base: float = 0.0
    score_bias: str = ""
    relative_buckets: int = 32
    relative_distance: int = 128
    window: int = 0
    window_layers: str = "1"
    attention_scale: float = 0.0
    score_cap: float = 0.0
    routing: str = ""

    @classmethod
    def of(cls, config: Config) -> Options:
        return cls(**{key: config[key] for key in config.keys() & vars(cls())})

    def in_layer(self, index: int) -> Options:
        """The window, and the RoPE that goes with it, may be those of some layers only."""
        if self.window_layers[index % len(self.window_layers)] == "0":
            return dataclasses.replace(self, window=0)
        if self.window_rope_base:
            return dataclasses.replace(self, rope_base=self.window_rope_base, rope_scaling="default")
        return self

    def rope_parameters(self) -> dict[str, Any]:
        """RoPE's settings, under the transformers library's names."""
        plain = {"rope_type": self.rope_scaling, "rope_theta": float(self.rope_base)}
        linear = {**plain, "factor": float(self.rope_factor)}
        blended = {**linear, "original_max_position_embeddings": self.rope_context}
        low, high, magnitude = float(self.rope_low), float(self.rope_high), float(self.rope_magnitude) or None
        llama3 = {**blended, "low_freq_factor": low, "high_freq_factor": high or 4.0}
        yarn = {**blended, "beta_slow": low, "beta_fast": high or 32.0, "attention_factor": magnitude}
        return {"default": plain, "linear": linear, "llama3": llama3, "yarn": yarn}[self.rope_scaling]


def needed(config: Config) -> bool:
    """Whether the config goes beyond what torch.nn's layers can be asked for."""
    new_activation = config["activation"] in (*UNGATED, "silu", "relu_squared")
    return new_activation or Options.of(config) != Options() or config["layer"] == "attention"


def has_bias(config: Config, part: str) -> bool:
    listed = Options.of(config).biases
    return part in listed.split("+") if listed else config["bias"] and part != "head"


def norm(config: Config, width: int = 0) -> nn.Module:
    """LayerNorm or RMSNorm, by default over the model's width."""
    options, width, eps = Options.of(config), width or config["d_model"], config["layer_norm_eps"]
    bias = has_bias(config, "norm")
    if options.norm == "rms" or options.norm_gain == "offset":
        module: nn.Module = borrowed.norm(options.norm, options.norm_gain, width, eps, bias)
        return module
    rest: dict[str, Any] = {} if bias else {"bias": False}
    return nn.LayerNorm(width, eps, options.norm_gain != "none", **rest)


def capped(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def arrange(owner: nn.Module, layers: Iterable[Any], config: Config, causal: bool = False) -> None:
    """Gives each layer the window of its place, and the relative bias that owner holds for them all."""
    options = Options.of(config)
    if options.score_bias.startswith("relative"):
        owner.relative_bias = nn.Embedding(options.relative_buckets, config["nhead"])
        options = dataclasses.replace(options, score_bias="relative_causal") if causal else options
    for index, layer in enumerate(layers):
        if isinstance(layer.self_attn, Attention):
            layer.self_attn.options, layer.self_attn.owner = options.in_layer(index), [owner]


def score_offsets(q: Tensor, mask: Tensor | None, padding: Tensor | None) -> Tensor:
    """What PyTorch's two masks add to the scores of queries shaped (batch, heads, length, width)."""

    def additive(m: Tensor) -> Tensor:
        if m.is_floating_point():
            return m.to(q.dtype)
        return q.new_zeros(m.shape).masked_fill(m.bool(), -math.inf)

    total = q.new_zeros(1, 1, 1, 1)
    if mask is not None:
        total = total + additive(mask if mask.dim() == 2 else mask.reshape(*q.shape[:3], -1))
    if padding is not None:
        total = total + additive(padding)[:, None, None, :]
    return total


def attention_weights(q: Tensor, k: Tensor, offsets: Tensor, cap: float = 0.0) -> Tensor:
    """The softmax that scaled_dot_product_attention does not return, with zeros in a fully masked row."""
    scores = capped(q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1]), cap) + offsets
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)


class Stage(nn.Identity):
    """Gives a value a dotted path, so that it can be recorded."""


class Attention(nn.Module):
    """nn.MultiheadAttention with grouped heads of any width, and what acts on queries, keys and scores."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.batch_first = config, config["batch_first"]
        self.heads, self.options = config["nhead"], Options.of(config)
        self.owner: list[Any] = []  # of the relative bias; in a list it is no submodule
        self.width = self.options.head_dim or config["d_model"] // self.heads
        kv_heads = self.options.num_kv_heads or self.heads
        self.rows = [self.heads * self.width, kv_heads * self.width, kv_heads * self.width]
        self.in_proj_weight = nn.Parameter(torch.zeros(sum(self.rows), config["d_model"]))
        self.in_proj_bias = nn.Parameter(torch.zeros(sum(self.rows))) if has_bias(config, "qkv") else None
        if self.options.qk_norm:
            whole = self.options.qk_norm == "whole"
            own = {
                **config,
                "norm": self.options.qk_norm_kind or self.options.norm,
                "layer_norm_eps": self.options.qk_norm_eps or config["layer_norm_eps"],
                "norm_gain": (self.options.qk_norm_gain or self.options.norm_gain).replace("weight", ""),
            }
            self.q_norm, self.k_norm = (norm(own, rows if whole else self.width) for rows in self.rows[:2])
        self.out_proj = nn.Linear(self.rows[0], config["d_model"], bias=has_bias(config, "out"))
        self.q, self.k, self.v, self.weights, self.context = (Stage() for _ in range(5))

    def forward(self, x: Tensor, source: Tensor, site: str, masks: Tensors) -> Tensor:
        """masks has torch.nn's arguments, of which this takes those for src, tgt or memory."""
        q, k, v = self._project(x, 0), self._project(source, 1), self._project(source, 2)
        offsets = score_offsets(q, masks.get(f"{site}_mask"), masks.get(f"{site}_key_padding_mask"))
        if site != "memory":
            (q, k), offsets = self._rotate(q, k), self._by_distance(q, offsets)
        q, k, v = self.q(q), self.k(k), self.v(v)
        k, v = borrowed.share_heads(k, self.heads), borrowed.share_heads(v, self.heads)
        if self.options.attention_scale:
            q = q * (self.options.attention_scale * math.sqrt(self.width))
        offsets = offsets.expand(*q.shape[:3], k.shape[2])
        weights = self.weights(attention_weights(q, k, offsets, self.options.score_cap))
        dropout = self.config["dropout"] if self.training else 0.0
        if self.options.score_cap:  # which scaled_dot_product_attention has no place for
            context = functional.dropout(weights, dropout) @ v
        else:
            context = functional.scaled_dot_product_attention(q, k, v, offsets, dropout)
        merged = self.context(context).transpose(1, 2).flatten(2)
        out: Tensor = self.out_proj(merged if self.batch_first else merged.transpose(0, 1))
        return out

    def _project(self, x: Tensor, part: int) -> Tensor:
        rows = slice(sum(self.rows[:part]), sum(self.rows[: part + 1]))
        bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
        y = functional.linear(x if self.batch_first else x.transpose(0, 1), self.in_proj_weight[rows], bias)
        if self.options.qk_norm and part < 2:
            runs = y if self.options.qk_norm == "whole" else y.reshape(*y.shape[:2], -1, self.width)
            y = (self.q_norm, self.k_norm)[part](runs)
        return y.reshape(*y.shape[:2], -1, self.width).transpose(1, 2)

    def _rotate(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        options = self.options
        if not options.rope:
            return q, k
        width = int(options.rope_fraction * self.width)
        turned = borrowed.rotate(options.rope, options.rope_parameters(), q[..., :width], k[..., :width])
        if width == self.width:
            return turned
        return torch.cat([turned[0], q[..., width:]], -1), torch.cat([turned[1], k[..., width:]], -1)

    def _by_distance(self, q: Tensor, offsets: Tensor) -> Tensor:
        """Adds what depends on how far a key is from its query: a bias, and the window."""
        options, positions = self.options, torch.arange(q.shape[2], device=q.device)
        ahead = positions[None] - positions[:, None]
        if options.score_bias == "alibi":
            offsets = offsets - borrowed.alibi_slopes(self.heads, q)[:, None, None] * ahead.abs()
        elif options.score_bias:
            sizes = options.relative_buckets, options.relative_distance
            buckets = borrowed.relative_buckets(ahead, options.score_bias == "relative_causal", *sizes)
            offsets = offsets + self.owner[0].relative_bias(buckets).permute(2, 0, 1)
        return offsets + score_offsets(q, ahead.abs() >= options.window, None) if options.window else offsets


class FeedForward(nn.Module):
    """The dense feed-forward network: a layer's own, or one expert."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, hidden = config["d_model"], config["dim_feedforward"]
        self.kind = config["activation"]
        if self.kind in UNGATED:
            self.linear_gate = nn.Linear(width, hidden, has_bias(config, "up"))
        self.linear1 = nn.Linear(width, hidden, has_bias(config, "up"))
        self.linear2 = nn.Linear(hidden, width, has_bias(config, "down"))
        self.dropout = nn.Dropout(config["dropout"])

    def dense(self, x: Tensor) -> Tensor:
        if self.kind in UNGATED:
            hidden = _ACTIVATIONS[UNGATED[self.kind]](self.linear_gate(x)) * self.linear1(x)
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
            self.router = borrowed.router(config, options.routing != "plain")
            self.experts = Experts(FeedForward(config) for _ in range(options.num_experts))
        else:
            super().__init__(config)
        self.config, self.norm_first, self.parallel = config, config["norm_first"], options.parallel
        self.self_attn = Attention(config)
        for site in range(1, branches + 1):
            if options.branch_norm != "after" and (site == 1 or options.parallel != "shared"):
                self.add_module(f"norm{site}", norm(config))
            if options.branch_norm:
                self.add_module(f"post_norm{site}", norm(config))
            if site == 1 or not options.parallel:
                self.add_module(f"residual{site}", Stage())
            self.add_module(f"dropout{site}", nn.Dropout(config["dropout"]))
            size = {"channel": config["d_model"], "scalar": 1}.get(options.layer_scale)
            if size:
                self.add_module(f"scale{site}", Scale(size))

    def feed_forward(self, x: Tensor) -> Tensor:
        if "num_experts" not in self.config:
            return self.dense(x)
        _, shares, chosen = self.router(x)
        out: Tensor = self.experts(x, shares, chosen)
        return out

    def residuals(self, x: Tensor, *branches: Callable[[Tensor], Tensor]) -> Tensor:
        def through(x: Tensor, site: int, *parts: str) -> Tensor:
            for part in parts:
                x = getattr(self, f"{part}{site}", lambda same: same)(x)
            return x

        total = read = x
        for site, branch in enumerate(branches, 1):
            if site == 1 or self.parallel != "shared":
                read = through(x, site, "norm") if self.norm_first else x
            total = total + through(branch(read), site, "post_norm", "scale", "dropout")
            if not self.parallel:
                total = x = through(total, site, "residual", *(() if self.norm_first else ("norm",)))
        return through(total, 1, "residual") if self.parallel else x


class AttentionOnly(nn.Module):
    """Self-attention with nothing around it, called as nn.TransformerEncoderLayer is."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attn = Attention(config)

    def forward(self, src: Tensor, **masks: Tensor) -> Tensor:
        out: Tensor = self.self_attn(src, src, "src", masks)
        return out


class EncoderLayer(Layer):
    """Called as nn.TransformerEncoderLayer is, with its masks by name."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, branches=2)

    def forward(self, src: Tensor, **masks: Tensor) -> Tensor:
        return self.residuals(src, lambda x: self.self_attn(x, x, "src", masks), self.feed_forward)


class DecoderLayer(Layer):
    """Called as nn.TransformerDecoderLayer is, with its masks by name."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, branches=3)
        self.multihead_attn = Attention(config)

    def forward(self, tgt: Tensor, memory: Tensor, **masks: Tensor) -> Tensor:
        return self.residuals(
            tgt,
            lambda x: self.self_attn(x, x, "tgt", masks),
            lambda x: self.multihead_attn(x, memory, "memory", masks),
            self.feed_forward,
        )
