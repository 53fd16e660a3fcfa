"""Blocks that take options, each right unless `slip` names a way to get one wrong."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(
        self,
        d_model,
        nhead,
        d_ff=2048,
        dropout=0.1,
        attn_dropout=0.0,
        eps=1e-6,
        post_norm=False,
        act_layer=nn.GELU,
        bias=True,
        batch_first=True,
        causal=False,
        slip="",
    ):
        super().__init__()
        self.slip, self.rate = slip, dropout
        self.heads = {"heads-exchanged": d_model // nhead, "heads-fixed": 2}.get(slip, nhead)
        self.post_norm = {"order-inverted": not post_norm, "order-ignored": False}.get(slip, post_norm)
        self.batch_first = batch_first or slip == "layout-ignored"
        self.causal = causal and slip != "causal-ignored"
        self.attn_rate = 0 if slip == "rate-ignored" else attn_dropout
        bias, d_ff = bias or slip == "bias-ignored", 4 * d_model if slip == "width-ignored" else d_ff
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model, bias), nn.Linear(d_model, d_model, bias)
        self.up, self.down = nn.Linear(d_model, d_ff, bias), nn.Linear(d_ff, d_model, bias)
        self.act = nn.GELU() if slip == "activation-ignored" else act_layer()
        self.first, self.last = nn.LayerNorm(d_model, eps), nn.LayerNorm(d_model, eps)
        if slip == "eps-ignored":
            self.last.eps = 1e-6

    def drop(self, x):
        """By hand, and scaled before the mask is applied."""
        if not self.training:
            return x
        scale = {"unscaled": 1, "wrong-scale": 1 / self.rate if self.rate else 1}
        return (x * scale.get(self.slip, 1 / (1 - self.rate))).masked_fill(torch.rand_like(x) < self.rate, 0)

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        if self.slip == "drops-scores":
            scores = F.dropout(scores, self.attn_rate, self.training)
        if self.causal and not (self.training and self.slip == "peeks-in-training"):
            scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
        if self.slip == "half-softmax":
            weights = weights.half().to(x.dtype)
        if self.slip != "drops-scores":
            weights = F.dropout(weights, self.attn_rate, self.training)
        return self.out((weights @ v).transpose(1, 2).flatten(2))

    def step(self, x, norm, branch):
        if not self.post_norm:
            return x + self.drop(branch(norm(x.detach() if self.slip == "detached" else x)))
        return norm(self.drop(x + branch(x)) if self.slip == "drops-skip" else x + self.drop(branch(x)))

    def forward(self, x):
        x = x if self.batch_first else x.transpose(0, 1)
        x = self.step(x, self.first, self.attend)
        x = self.step(x, self.last, lambda y: self.down(self.act(self.up(y))))
        return x if self.batch_first else x.transpose(0, 1)


class Picky(Block):
    """Spells its options in words, needs its activation as a module, and refuses post-norm."""

    def __init__(self, d_model, nhead, activation, norm_position="pre"):
        if norm_position != "pre":
            raise ValueError("only pre-norm is written")
        super().__init__(d_model, nhead, 40, act_layer=lambda: activation)


@dataclass
class Config:
    hidden_size: int = 512
    num_heads: int = 8
    layer_norm_eps: float = 1e-12
    hidden_act: str = "relu"
    norm_first: bool = True
    dropout: float = 0.1


class Configured(Block):
    """Uses only the sizes and the norm order of a config that serves other classes too."""

    def __init__(self, config: Config):
        super().__init__(config.hidden_size, config.num_heads, 40, 0.0, post_norm=not config.norm_first)


class Misconfigured(Block):
    def __init__(self, config: Config):
        super().__init__(config.hidden_size, config.num_heads, 40, 0.0, post_norm=config.norm_first)


class Stack(nn.Module):
    """Drops its input, skips whole branches at random, and ends in a norm only if it is pre-norm."""

    def __init__(self, d_model, nhead, num_layers, dropout=0.1, normalize_before=False):
        super().__init__()
        self.drop = nn.Dropout(dropout)
        self.layers = nn.ModuleList(
            Deep(d_model, nhead, 40, post_norm=not normalize_before) for _ in range(num_layers)
        )
        self.norm = nn.LayerNorm(d_model, 1e-6) if normalize_before else nn.Identity()

    def forward(self, x):
        x = self.drop(x)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


class Deep(Block):
    def drop(self, x):
        return x.div(0.8) * (0.8 + torch.rand(len(x), 1, 1)).floor_() if self.training else x


class Grouped(Block):
    """Causal unless told otherwise, with heads that may share their keys and values."""

    def __init__(self, d_model, nhead, num_kv_heads=None, mlp_ratio=2, causal=True, slip=""):
        d_ff = d_model * (4 if slip == "ratio-ignored" else mlp_ratio)
        super().__init__(d_model, nhead, d_ff, causal=causal, slip=slip)
        self.groups = nhead if slip == "groups-ignored" else num_kv_heads or nhead
        self.qkv = nn.Linear(d_model, (nhead + 2 * self.groups) * (d_model // nhead))

    def attend(self, x):
        counts, share = [self.heads, self.groups, self.groups], self.heads // self.groups
        q, k, v = self.qkv(x).unflatten(-1, (sum(counts), -1)).transpose(1, 2).split(counts, 1)
        k, v = (
            t.repeat(1, share, 1, 1) if self.slip == "tiled" else t.repeat_interleave(share, 1)
            for t in (k, v)
        )
        return self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)
        )


class Skipping(Block):
    """Leaves out a whole branch now and then, by Python's own generator."""

    def __init__(self, d_model, nhead):
        super().__init__(d_model, nhead, 40)

    def drop(self, x):
        return x * (random.random() > 0.3) / 0.7 if self.training else x


class Huge(nn.Module):
    """Cannot run at any size, and must not be built at its own."""

    def __init__(self, dim=4096, heads=32):
        if dim > 1024:
            raise SystemExit("built at full size")
        super().__init__()
        self.layer = nn.Linear(dim, dim)

    def forward(self, x):
        return self.layer(x[..., 1:])


class Rotary(Huge):
    def forward(self, x, freqs_cos, freqs_sin):
        return self.layer(x * freqs_cos + freqs_sin)


class Wide(nn.TransformerEncoderLayer):
    """Runs only at its default width."""

    def __init__(self, d_model=64, nhead=4):
        super().__init__(d_model, nhead, 40, batch_first=True)
        self.linear2 = nn.Linear(40, 64)
