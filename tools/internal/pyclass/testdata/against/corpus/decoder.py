"""A port of references.py's Decoder, with a table of rates, einsum, and a mask that keeps."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        unit = x / torch.sqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return unit * self.gain


def turn(x, angles):
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Port(nn.Module):
    def __init__(self, dim, heads, kv_heads, ffn_dim):
        super().__init__()
        self.size, self.copies = dim // heads, heads // kv_heads
        self.wq, self.o_proj = (nn.Linear(dim, dim, bias=False) for _ in range(2))
        self.wk, self.wv = (nn.Linear(dim, kv_heads * self.size, bias=False) for _ in range(2))
        self.ln1, self.ln2 = RMSNorm(dim), RMSNorm(dim)
        self.ln_q, self.ln_k = RMSNorm(self.size), RMSNorm(self.size)
        self.gate, self.up = (nn.Linear(dim, ffn_dim, bias=False) for _ in range(2))
        self.down = nn.Linear(ffn_dim, dim, bias=False)
        self.register_buffer("rates", 10000.0 ** -(torch.arange(self.size // 2) * 2 / self.size))

    def forward(self, x, keep=None):
        batch, length, dim = x.shape
        y = self.ln1(x)
        q, k, v = (w(y).unflatten(-1, (-1, self.size)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        angles = torch.outer(torch.arange(length), self.rates)
        q, k = turn(self.ln_q(q), angles), turn(self.ln_k(k), angles)
        k, v = (t.repeat_interleave(self.copies, 1) for t in (k, v))
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(self.size)
        capped = 20.0 * torch.tanh(scores / 20.0)
        seen = torch.ones(length, length, dtype=torch.bool).tril().triu(-5)
        if keep is not None:
            seen = seen & keep.view(batch, 1, 1, length)
        shares = capped.masked_fill(~seen, torch.finfo(x.dtype).min).softmax(-1)
        merged = (shares @ v).transpose(1, 2).reshape(batch, length, dim)
        h = x + self.o_proj(merged)
        z = self.ln2(h)
        inner = F.silu(self.gate(z)) * self.up(z)
        return h + self.down(inner)
