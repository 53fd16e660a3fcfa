"""A causal layer with a KV cache, in a design that a review with no reference knows."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Layer(nn.Module):
    def __init__(self, d_model, nhead, dim_feedforward, dropout=0.1):
        super().__init__()
        self.width, self.rate = d_model // nhead, dropout
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)
        self.norm1, self.norm2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)
        self.up, self.down = nn.Linear(d_model, dim_feedforward), nn.Linear(dim_feedforward, d_model)

    def drop(self, x):
        return F.dropout(x, self.rate, self.training)

    def forward(self, x, key_padding_mask=None, past_key_value=None):
        batch, length, d_model = x.shape
        normed = self.norm1(x)
        q, k, v = (t.unflatten(-1, (-1, self.width)).transpose(1, 2) for t in self.qkv(normed).chunk(3, -1))
        if past_key_value is not None:
            k, v = torch.cat([past_key_value[0], k], 2), torch.cat([past_key_value[1], v], 2)
        offset = k.shape[2] - length
        hidden = torch.arange(k.shape[2]) > torch.arange(length)[:, None] + offset
        if key_padding_mask is not None:
            hidden = hidden | key_padding_mask[:, None, None]
        scores = q @ k.mT / math.sqrt(self.width)
        shares = scores.masked_fill(hidden, torch.finfo(x.dtype).min).softmax(-1)
        context = self.drop(shares) @ v
        x = x + self.drop(self.out(context.transpose(1, 2).reshape(batch, length, d_model)))
        wide = F.gelu(self.up(self.norm2(x)))
        return x + self.drop(self.down(self.drop(wide))), (k, v)
