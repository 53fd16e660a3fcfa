"""Correct ports that are hard to build or call, beside their references."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

EXAMPLE = {
    "emb_dim": 8192,
    "n_heads": 64,
    "n_layers": 80,
    "kinds": ["full"] * 80,
    "gated": False,
    "dtype": torch.bfloat16,
}


class Stack(nn.Module):
    def __init__(self, d_model, nhead, num_layers=2, rank=20, gated=True, dtype=None):
        super().__init__()
        self.heads = nhead
        self.downs = nn.ModuleList(nn.Linear(d_model, rank, dtype=dtype) for _ in range(num_layers))
        self.ups = nn.ModuleList(nn.Linear(rank, 3 * d_model, dtype=dtype) for _ in range(num_layers))
        self.gate = nn.Linear(d_model, 1, dtype=dtype) if gated else None

    def forward(self, x):
        for down, up in zip(self.downs, self.ups):
            q, k, v = up(down(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x * self.gate(x).sigmoid() if self.gate else x


class ByExample(Stack):
    def __init__(self, cfg):
        assert len(cfg["kinds"]) == cfg["n_layers"]
        super().__init__(cfg["emb_dim"], cfg["n_heads"], cfg["n_layers"], 20, cfg["gated"], cfg["dtype"])


@dataclass
class Shape:
    txt_dim: int
    txt_heads: int
    bottleneck: int
    author: str


class ByUnusualNames(nn.Module):
    def __init__(self, shape: Shape):
        super().__init__()
        self.body = Stack(shape.txt_dim, shape.txt_heads, rank=shape.bottleneck)
        self.register_buffer("unread", torch.eye(3).to_sparse())

    def forward(self, x):
        return torch.vmap(lambda row: row * 1)(self.body(x))


class OneAtATime(Stack):
    def forward(self, sequence):
        assert sequence.dim() == 2
        return super().forward(sequence[None])[0]


class OtherRank(Stack):
    def __init__(self, dim, heads):
        super().__init__(dim, heads, rank=28)


class Huge(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1 << 20, 1 << 20)

    def forward(self, x):
        return self.linear(x)


class Unbuildable(Stack):
    def __init__(self, dim, heads, recipe):
        super().__init__(dim, heads, recipe.layers)


class Pooled(Stack):
    def forward(self, x):
        states = super().forward(x)
        return {"last_hidden_state": states, "mean": states.mean(1)}


def small():
    return Stack(16, 2, 1)


class Turned(nn.Module):
    """Its tables come as (sin, cos)."""

    def __init__(self, dim, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x, rope):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        halves = q.chunk(2, -1), k.chunk(2, -1)
        q, k = (torch.cat([a * rope[1] - b * rope[0], b * rope[1] + a * rope[0]], -1) for a, b in halves)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
