"""A port of references.py's Encoder, with one projection for Q, K and V, and the norm spelled out."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class LayerNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().sum(-1, keepdim=True) / x.shape[-1]
        unit = centred / torch.sqrt(variance + 1e-5)
        return unit * self.gamma + self.beta


class Port(nn.Module):
    def __init__(self, dim, heads, ffn_dim):
        super().__init__()
        self.heads, self.size = heads, dim // heads
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.fc1, self.fc2 = nn.Linear(dim, ffn_dim), nn.Linear(ffn_dim, dim)
        self.ln1, self.ln2 = LayerNorm(dim), LayerNorm(dim)

    def forward(self, x, padding_mask=None):
        batch, length, dim = x.shape
        parts = self.qkv(x).chunk(3, -1)
        q, k, v = (t.reshape(batch, length, self.heads, self.size).transpose(1, 2) for t in parts)
        scores = q @ k.transpose(-1, -2) / math.sqrt(self.size)
        if padding_mask is not None:
            scores = scores.masked_fill(padding_mask[:, None, None, :], -math.inf)
        shares = torch.softmax(scores, dim=-1)
        context = shares @ v
        merged = context.transpose(1, 2).reshape(batch, length, dim)
        attended = self.out(merged)
        y = self.ln1(x + attended)
        wide = self.fc1(y)
        bent = F.gelu(wide)
        fed = self.fc2(bent)
        return self.ln2(y + fed)
