"""Stacks, language models and variants of the block, right unless told otherwise."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Stack(nn.Module):
    def __init__(self, d_model, nhead, num_layers, norm_first=True, closed=True, shared=False):
        super().__init__()
        layers = [
            nn.TransformerEncoderLayer(d_model, nhead, 40, batch_first=True, norm_first=norm_first)
            for _ in range(num_layers)
        ]
        self.blocks = nn.ModuleList(layers[:1] * num_layers if shared else layers)
        self.ln_f = nn.LayerNorm(d_model) if closed else nn.Identity()

    def forward(self, x, mask=None, padding=None):
        for block in self.blocks:
            x = block(x, mask, padding)
        return self.ln_f(x)


class DecoderStack(nn.TransformerDecoder):
    def __init__(self, d_model, nhead, num_layers=6):
        super().__init__(nn.TransformerDecoderLayer(d_model, nhead, 40), num_layers)


class GPT(nn.Module):
    """Gives the logits of the last position alone unless it has targets."""

    def __init__(self, vocab_size, d_model, n_heads, n_layers, max_len, tied=True, closed=True):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocab_size, d_model), nn.Embedding(max_len, d_model)
        self.body = Stack(d_model, n_heads, n_layers, closed=closed)
        self.lm_head = nn.Linear(d_model, vocab_size, bias=False)
        if tied:
            self.lm_head.weight = self.wte.weight

    def forward(self, idx, targets=None):
        length = idx.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        logits = self.lm_head(self.body(self.wte(idx) + self.wpe(torch.arange(length)), future))
        if targets is None:
            return logits[:, -1:], None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Untied(GPT):
    def __init__(self, vocab_size, d_model, n_heads, n_layers, max_len):
        super().__init__(vocab_size, d_model, n_heads, n_layers, max_len, tied=False)


class Sinusoidal(nn.Module):
    """Sequence first, with scaled embeddings, a table computed in float32, and a bias in its head."""

    def __init__(self, ntoken, d_model, nhead, d_hid, nlayers):
        super().__init__()
        self.embed, self.head = nn.Embedding(ntoken, d_model), nn.Linear(d_model, ntoken)
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(d_model, nhead, d_hid), nlayers)
        angles = torch.arange(500).float()[:, None] * 10000 ** (
            -torch.arange(0, d_model, 2).float() / d_model
        )
        self.register_buffer("table", torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, None])

    def forward(self, src, src_mask=None):
        x = self.embed(src) * math.sqrt(self.embed.embedding_dim) + self.table[: len(src)]
        return self.head(self.body(x, src_mask))


class RMSNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Llama(nn.Module):
    def __init__(self, dim, n_heads, hidden_dim, n_kv_heads=2, pairing="halves", fault=None):
        super().__init__()
        self.size, self.groups, self.pairing, self.fault = (
            dim // n_heads,
            n_heads // n_kv_heads,
            pairing,
            fault,
        )
        self.wq, self.wo = nn.Linear(dim, dim, False), nn.Linear(dim, dim, False)
        self.wk, self.wv = (nn.Linear(dim, n_kv_heads * self.size, False) for _ in range(2))
        self.up_proj, self.gate_proj = (nn.Linear(dim, hidden_dim, False) for _ in range(2))
        self.down_proj = nn.Linear(hidden_dim, dim, False)
        self.attention_norm, self.ffn_norm = RMSNorm(dim), RMSNorm(dim)

    def rotate(self, x):
        base = 500000 if self.fault == "rope-base" else 10000
        angles = torch.arange(x.shape[2]).float()[:, None] * base ** (
            -torch.arange(0, self.size, 2) / self.size
        )
        if self.pairing == "halves":
            a, b = x.chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)

    def forward(self, x):
        y = self.attention_norm(x)
        q, k, v = (w(y).unflatten(-1, (-1, self.size)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k = self.rotate(q), self.rotate(k)
        if self.fault == "gqa-head-order":
            k, v = (t.repeat(1, self.groups, 1, 1) for t in (k, v))
        else:
            k, v = (t.repeat_interleave(self.groups, 1) for t in (k, v))
        x = x + self.wo(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y = self.ffn_norm(x)
        gate, up = self.gate_proj(y), self.up_proj(y)
        return x + self.down_proj(gate * F.silu(up) if self.fault == "swiglu-swapped" else up * F.silu(gate))


class Scaled(nn.Module):
    """LayerScale, and a gated network whose two halves are one matrix."""

    def __init__(self, dim, num_heads):
        super().__init__()
        self.attn = nn.MultiheadAttention(dim, num_heads, batch_first=True)
        self.both, self.down = nn.Linear(dim, 4 * dim), nn.Linear(2 * dim, dim)
        self.a, self.b = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.gamma1, self.gamma2 = (nn.Parameter(torch.zeros(dim)) for _ in range(2))

    def forward(self, x):
        y = self.a(x)
        x = x + self.gamma1 * self.attn(y, y, y)[0]
        value, gate = self.both(self.b(x)).chunk(2, -1)
        return x + self.gamma2 * self.down(F.silu(gate) * value)
