"""A design that the catalogue lacks: a gate on the attention's output, and a sink beside its scores."""

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class Attention(nn.Module):
    def __init__(self, d_model, nhead, num_kv_heads, eps):
        super().__init__()
        self.width, self.groups = d_model // nhead, nhead // num_kv_heads
        self.q_proj, self.o_proj = nn.Linear(d_model, d_model), nn.Linear(d_model, d_model, bias=False)
        self.k_proj, self.v_proj = (nn.Linear(d_model, num_kv_heads * self.width, bias=False) for _ in "kv")
        self.q_norm, self.k_norm = Norm(self.width, eps), Norm(self.width, eps)
        self.opening = nn.Linear(d_model, nhead, bias=False)
        self.sinks = nn.Parameter(torch.zeros(nhead))
        self.scaling = self.width**-0.5

    def rotate(self, x):
        rates = 10000.0 ** -(torch.arange(0, self.width, 2).float() / self.width)
        angles = (torch.arange(x.shape[2])[:, None] * rates).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)

    def forward(self, x, hidden):
        q, k, v = (
            f(x).unflatten(-1, (-1, self.width)).transpose(1, 2)
            for f in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.rotate(self.q_norm(q)), self.rotate(self.k_norm(k))
        k, v = k.repeat_interleave(self.groups, 1), v.repeat_interleave(self.groups, 1)
        scores = (q @ k.mT * self.scaling).masked_fill(hidden, -torch.inf)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        context = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v
        return self.o_proj((context.transpose(1, 2) * self.opening(x).sigmoid()[..., None]).flatten(2))


class Layer(nn.Module):
    def __init__(self, d_model, nhead, num_kv_heads, dim_feedforward, eps=1e-6):
        super().__init__()
        self.attention = Attention(d_model, nhead, num_kv_heads, eps)
        self.first_norm, self.second_norm = Norm(d_model, eps), Norm(d_model, eps)
        self.gate_proj, self.up_proj = (nn.Linear(d_model, dim_feedforward, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(dim_feedforward, d_model, bias=False)

    def forward(self, states, padding=None):
        back = torch.arange(states.shape[1])[:, None] - torch.arange(states.shape[1])
        hidden = (back < 0) | (back >= 6)
        if padding is not None:
            hidden = hidden | padding[:, None, None]
        states = states + self.attention(self.first_norm(states), hidden)
        normed = self.second_norm(states)
        return states + self.down_proj(F.gelu(self.gate_proj(normed)) * self.up_proj(normed))


class Model(nn.Module):
    def __init__(self, d_model, nhead, dim_feedforward, vocab_size=40):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, d_model)
        self.layers = nn.ModuleList(Layer(d_model, nhead, 1, dim_feedforward) for _ in range(3))

    def forward(self, input_ids):
        states = self.tokens(input_ids)
        for layer in self.layers:
            states = layer(states)
        return states


class Patches(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.cut, self.norm = nn.Conv2d(3, d_model, 8, 8), nn.LayerNorm(d_model)

    def forward(self, pixel_values):
        return self.norm(self.cut(pixel_values).flatten(2).mT).mean(1)
