"""The reference's layer as another person would write it: fused, transposed, and with a mask that keeps."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def turn(x, angles):
    a, b = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Port(nn.Module):
    def __init__(self, dim, heads, kv_heads, ffn_dim, eps=1e-5):
        super().__init__()
        self.heads, self.kv_heads, self.size = heads, kv_heads, dim // heads
        self.ln1, self.ln2 = nn.RMSNorm(dim, eps), nn.RMSNorm(dim, eps)
        self.ln_q, self.ln_k = nn.RMSNorm(self.size, eps), nn.RMSNorm(self.size, eps)
        self.mix = nn.Parameter(torch.zeros(dim, (heads + 2 * kv_heads) * self.size))
        self.shift, self.spare = nn.Parameter(torch.zeros(dim)), nn.Parameter(torch.zeros(heads, 1, 1))
        self.valve, self.out = nn.Linear(dim, heads, bias=False), nn.Linear(dim, dim, bias=False)
        self.grow, self.shrink = nn.Linear(dim, 2 * ffn_dim, bias=False), nn.Linear(ffn_dim, dim, bias=False)
        self.register_buffer("rates", 10000.0 ** -(torch.arange(self.size // 2) * 2 / self.size))

    def forward(self, x, keep=None):
        batch, length, dim = x.shape
        y = self.ln1(x)
        v, k, q = (y @ self.mix).split([self.kv_heads * self.size] * 2 + [dim], -1)
        q, k, v = (t.view(batch, length, -1, self.size).transpose(1, 2) for t in (q + self.shift, k, v))
        angles = torch.outer(torch.arange(length), self.rates)
        q = turn(self.ln_q(q), angles)
        k = turn(self.ln_k(k), angles)
        k, v = (t.repeat_interleave(self.heads // self.kv_heads, 1) for t in (k, v))
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(self.size)
        seen = torch.ones(length, length, dtype=torch.bool).tril().triu(-5)
        scores = scores.masked_fill(~seen if keep is None else ~(seen & keep[:, None, None]), -math.inf)
        shares = torch.cat([scores, self.spare.expand(batch, -1, length, 1)], -1).softmax(-1)[..., :length]
        context = shares @ v * self.valve(y).sigmoid().mT[..., None]
        merged = context.transpose(1, 2).reshape(batch, length, dim)
        x = x + self.out(merged)
        linear, bent = self.grow(self.ln2(x)).chunk(2, -1)
        return x + self.shrink(linear * F.gelu(bent))
