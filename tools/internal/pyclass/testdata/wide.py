"""Blocks for reviews at the widths of real models."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    """Queries, keys and values lie head by head in one transposed matrix."""

    approximate = "none"

    def __init__(self, d_model, nhead, dim_feedforward):
        super().__init__()
        self.heads = nhead
        self.qkv = nn.Parameter(torch.empty(d_model, 3 * d_model))
        self.qkv_bias = nn.Parameter(torch.empty(3 * d_model))
        self.out = nn.Linear(d_model, d_model)
        self.up, self.down = nn.Linear(d_model, dim_feedforward), nn.Linear(dim_feedforward, d_model)
        self.first, self.second = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def scale(self, width):
        return width**-0.5

    def activate(self, x):
        return F.gelu(x, approximate=self.approximate)

    def forward(self, x):
        fused = self.first(x) @ self.qkv + self.qkv_bias
        q, k, v = fused.unflatten(-1, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        weights = (q @ k.mT * self.scale(q.shape[-1])).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.down(self.activate(self.up(self.second(x))))


class RightOnlyWhenWide(Block):
    def scale(self, width):
        return 128**-0.5


class Tanh(Block):
    approximate = "tanh"


class TanhAndRightOnlyWhenWide(Tanh, RightOnlyWhenWide):
    pass


class WrongBackward(Block):
    def activate(self, x):
        return F.gelu(x).detach() + x - x.detach()


class WrongBackwardAndRightOnlyWhenWide(WrongBackward, RightOnlyWhenWide):
    pass
