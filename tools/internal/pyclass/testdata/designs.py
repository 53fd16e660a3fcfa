"""Today's designs, each chosen by words in `parts`. A word that starts with "bug" plants a fault."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Rms(nn.Module):
    def __init__(self, width, offset=0):
        super().__init__()
        self.weight, self.offset = nn.Parameter(torch.ones(width)), offset

    def forward(self, x):
        return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6) * (self.offset + self.weight)


def turn(x, cos, sin):
    a, b, rest = x.split([cos.shape[-1], cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


class Attention(nn.Module):
    def __init__(self, dim, heads, parts="", window=None, softcap=None):
        super().__init__()
        self.heads, self.parts, self.window, self.cap = heads, parts.split(), window, softcap
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim)
        if "qk-norm" in parts:
            self.q_norm, self.k_norm = Rms(dim // heads), Rms(dim // heads)
        if "relative" in parts:
            self.by_distance = nn.Embedding(32, heads)

    def tables(self, length, width):
        width = width // 2 if "partial" in self.parts else width
        rates = 50000 ** -(torch.arange(0, width, 2) / (width * 2 if "bug-exponent" in self.parts else width))
        if "linear" in self.parts:
            rates = rates / 4
        if "llama3" in self.parts:
            kept = ((2048 * rates / math.tau - 1) / 3).clamp(0, 1)
            rates = rates * (kept + (1 - kept) / 8)
        angles = torch.arange(length)[:, None] * rates
        return angles.cos(), angles.sin()

    def forward(self, x, cos=None, sin=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if "qk-norm" in self.parts:
            q, k = self.q_norm(q), self.k_norm(k)
        if "rope" in self.parts:
            q, k = (turn(t, *self.tables(*q.shape[2:])) for t in (q, k))
        if "given" in self.parts:
            q, k = turn(q, cos, sin), k if "bug-keys" in self.parts else turn(k, cos, sin)
        scores = q @ k.mT * (1 if "unscaled" in self.parts else q.shape[-1] ** -0.5)
        if self.cap and "bug-cap" not in self.parts:
            scores = self.cap * torch.tanh(scores / self.cap)
        gaps = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        if "alibi" in self.parts:
            scores = scores - gaps * 2 ** (-8 * torch.arange(1, self.heads + 1) / self.heads)[:, None, None]
        if "relative" in self.parts:
            far = (16 + 16 * torch.log(gaps.clamp(min=16) / 16) / math.log(8)).long().clamp(max=31)
            buckets = torch.where(gaps < 16, gaps.clamp(min=0), far)
            scores = scores + self.by_distance(buckets).permute(2, 0, 1)
        window = (self.window or math.inf) + ("bug-window" in self.parts)
        weights = scores.masked_fill((gaps < 0) | (gaps >= window), -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, dim, act):
        super().__init__()
        self.both, self.down, self.act = nn.Linear(dim, 4 * dim), nn.Linear(2 * dim, dim), act

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return self.down(value * self.act(gate))


class Experts(nn.Module):
    def __init__(self, dim, act, parts):
        super().__init__()
        self.router, self.parts = nn.Linear(dim, 3, bias=False), parts
        self.experts = nn.ModuleList(Gated(dim, act) for _ in range(3 + ("always" in parts)))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        shares = shares if "plain" in self.parts else shares / shares.sum(-1, keepdim=True)
        result = self.experts[3](x) if "always" in self.parts else torch.zeros_like(x)
        for number, expert in enumerate(self.experts[:3]):
            example, position, rank = torch.where(chosen == number)
            result[example, position] += shares[example, position, rank, None] * expert(x[example, position])
        return result


class Layer(nn.Module):
    def __init__(self, dim, heads, parts="", hidden_act="silu", window=None, softcap=None):
        super().__init__()
        act = F.silu if "bug-act" in parts else getattr(F, hidden_act)
        self.parts, self.attention = parts, Attention(dim, heads, parts, window, softcap)
        self.network = Experts(dim, act, parts) if "experts" in parts else Gated(dim, act)
        self.before, self.after = (
            nn.ModuleList(Rms(dim, "offset" in parts) if wanted else nn.Identity() for _ in range(2))
            for wanted in ("after" not in parts, "after" in parts or "sandwich" in parts)
        )

    def forward(self, x, cos=None, sin=None):
        y = x + self.after[0](self.attention(self.before[0](x), cos, sin))
        return y + self.after[1](self.network(self.before[1](x if "parallel" in self.parts else y)))


class Bert(nn.Module):
    def __init__(self, vocab_size, dim, heads):
        super().__init__()
        self.tokens, self.places, self.types = (nn.Embedding(rows, dim) for rows in (vocab_size, 16, 2))
        self.norm, self.pooler = nn.LayerNorm(dim), nn.Linear(dim, dim)
        self.layer = nn.TransformerEncoderLayer(dim, heads, 40, batch_first=True)

    def forward(self, input_ids, token_type_ids, padding_mask=None):
        places = self.places(torch.arange(input_ids.shape[1]))
        x = self.tokens(input_ids) + self.types(token_type_ids) + places
        x = self.layer(self.norm(x), src_key_padding_mask=padding_mask)
        return x, self.pooler(x[:, 0]).tanh()
