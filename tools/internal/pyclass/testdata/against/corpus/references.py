"""The references of the corpus. Each has a port in the file of its name."""

import torch
import torch.nn.functional as F
from torch import nn


def split(x, width):
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def distances(length):
    return torch.arange(length)[:, None] - torch.arange(length)


class Attention(nn.Module):
    def __init__(self, d_model, nhead):
        super().__init__()
        self.width = d_model // nhead
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(d_model, d_model) for _ in range(4))

    def forward(self, x, hidden):
        q, k, v = (split(f(x), self.width) for f in (self.q_proj, self.k_proj, self.v_proj))
        scores = q @ k.mT * self.width**-0.5
        if hidden is not None:
            scores = scores.masked_fill(hidden, -torch.inf)
        return self.o_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    """A post-norm layer with LayerNorm, biases and GELU."""

    def __init__(self, d_model, nhead, dim_feedforward):
        super().__init__()
        self.attention = Attention(d_model, nhead)
        self.norm1, self.norm2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)
        self.up_proj = nn.Linear(d_model, dim_feedforward)
        self.down_proj = nn.Linear(dim_feedforward, d_model)

    def forward(self, x, key_padding_mask=None):
        hidden = None if key_padding_mask is None else key_padding_mask[:, None, None]
        x = self.norm1(x + self.attention(x, hidden))
        return self.norm2(x + self.down_proj(F.gelu(self.up_proj(x))))


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


class Decoder(nn.Module):
    """A pre-norm layer with shared key heads, normed and rotated queries and keys, a cap and a window."""

    def __init__(self, d_model, nhead, num_kv_heads, dim_feedforward):
        super().__init__()
        self.width, self.groups = d_model // nhead, nhead // num_kv_heads
        self.q_proj, self.o_proj = (nn.Linear(d_model, d_model, bias=False) for _ in "qo")
        self.k_proj, self.v_proj = (nn.Linear(d_model, num_kv_heads * self.width, bias=False) for _ in "kv")
        self.q_norm, self.k_norm = RMSNorm(self.width), RMSNorm(self.width)
        self.attention_norm, self.mlp_norm = RMSNorm(d_model), RMSNorm(d_model)
        self.gate_proj, self.up_proj = (nn.Linear(d_model, dim_feedforward, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(dim_feedforward, d_model, bias=False)

    def rotate(self, x):
        rates = 10000.0 ** -(torch.arange(0, self.width, 2).float() / self.width)
        angles = (torch.arange(x.shape[2])[:, None] * rates).repeat(1, 2)
        first, second = x.chunk(2, -1)
        return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)

    def forward(self, x, key_padding_mask=None):
        normed = self.attention_norm(x)
        q, k, v = (split(f(normed), self.width) for f in (self.q_proj, self.k_proj, self.v_proj))
        q, k = self.rotate(self.q_norm(q)), self.rotate(self.k_norm(k))
        k, v = k.repeat_interleave(self.groups, 1), v.repeat_interleave(self.groups, 1)
        scores = q @ k.mT * self.width**-0.5
        scores = torch.tanh(scores / 20.0) * 20.0
        back = distances(x.shape[1])
        hidden = (back < 0) | (back >= 6)
        if key_padding_mask is not None:
            hidden = hidden | key_padding_mask[:, None, None]
        shares = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
        x = x + self.o_proj((shares @ v).transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Experts(nn.Module):
    """A pre-norm layer in which each token goes through two of four experts."""

    def __init__(self, d_model, nhead, dim_feedforward):
        super().__init__()
        self.attention = Attention(d_model, nhead)
        self.norm1, self.norm2 = RMSNorm(d_model), RMSNorm(d_model)
        self.router = nn.Linear(d_model, 4, bias=False)
        self.up = nn.Parameter(torch.zeros(4, d_model, dim_feedforward))
        self.down = nn.Parameter(torch.zeros(4, dim_feedforward, d_model))

    def forward(self, x):
        x = x + self.attention(self.norm1(x), distances(x.shape[1]) < 0)
        normed = self.norm2(x)
        top, chosen = self.router(normed).softmax(-1).topk(2)
        top = top / top.sum(-1, keepdim=True)
        shares = x.new_zeros(*x.shape[:2], 4).scatter(-1, chosen, top)
        outputs = F.silu(normed[:, None] @ self.up) @ self.down
        return x + (outputs * shares.mT[..., None]).sum(1)


class Block(nn.Module):
    def __init__(self, d_model, nhead, dim_feedforward):
        super().__init__()
        self.attention = Attention(d_model, nhead)
        self.norm1, self.norm2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)
        self.up_proj = nn.Linear(d_model, dim_feedforward)
        self.down_proj = nn.Linear(dim_feedforward, d_model)

    def forward(self, x):
        x = x + self.attention(self.norm1(x), distances(x.shape[1]) < 0)
        return x + self.down_proj(F.relu(self.up_proj(self.norm2(x))))


class Model(nn.Module):
    """Two causal layers, with scaled embeddings, learned positions and a tied head."""

    def __init__(self, d_model, nhead, dim_feedforward, vocab_size=40):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, d_model), nn.Embedding(512, d_model)
        self.layers = nn.ModuleList(Block(d_model, nhead, dim_feedforward) for _ in range(2))
        self.norm, self.scale = nn.LayerNorm(d_model), d_model**0.5

    def forward(self, input_ids):
        x = self.tokens(input_ids) * self.scale + self.positions(torch.arange(input_ids.shape[1]))
        for layer in self.layers:
            x = layer(x)
        return F.linear(self.norm(x), self.tokens.weight)
