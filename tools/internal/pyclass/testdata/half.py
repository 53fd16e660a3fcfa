"""A causal block with RoPE, and slips that show only in half precision."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, slip=""):
        super().__init__()
        self.slip = slip
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.up, self.down = nn.Linear(32, 40), nn.Linear(40, 32)
        self.gain1, self.gain2 = nn.Parameter(torch.ones(32)), nn.Parameter(torch.ones(32))

    def norm(self, gain, x):
        y = x if self.slip == "squares" else x.float()
        return (y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * gain

    def rotate(self, x):
        angles = torch.arange(x.shape[2])[:, None] * 1e4 ** -(torch.arange(8) / 8)
        cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(self.gain1, x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        q, k = self.rotate(q), self.rotate(k)
        scores = q @ k.mT / 4 if self.slip == "scores" else q / 4 @ k.mT
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -1e9 if self.slip == "fill" else -torch.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm(self.gain2, x))))
