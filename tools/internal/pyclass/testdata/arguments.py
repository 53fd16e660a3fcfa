"""Blocks whose forward takes more than its input, each right unless `slip` names a way to get that wrong."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Base(nn.Module):
    def __init__(self, d_model, nhead, slip=""):
        super().__init__()
        self.heads, self.slip = nhead, slip
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)
        self.mlp = nn.Sequential(nn.Linear(d_model, 40), nn.GELU(), nn.Linear(40, d_model))
        self.first, self.last = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def project(self, x):
        return self.qkv(self.first(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def finish(self, x, q, k, v, hidden=None, bias=0):
        scores = q @ k.mT / math.sqrt(q.shape[-1]) + bias
        scores = scores if hidden is None else scores.masked_fill(hidden, -math.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.last(x))


def future(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).triu(1 + keys - queries)


class Flagged(Base):
    def forward(self, *, padding_mask=None, x, attn_mask=None, is_causal=False):
        hidden = torch.zeros(1, 1, dtype=torch.bool) if attn_mask is None else attn_mask
        if is_causal and self.slip != "flag-ignored":
            hidden = hidden | future(x.shape[1], x.shape[1])
        if padding_mask is not None and not (is_causal and self.slip == "flag-drops-padding"):
            hidden = hidden | padding_mask[:, None, None, :]
        return self.finish(x, *self.project(x), hidden)


class Hinted(Base):
    """Has PyTorch's names, under which is_causal is only a hint and floats are added."""

    def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
        bias = 0
        padding = None if src_key_padding_mask is None else src_key_padding_mask[:, None, None, :]
        for mask in (src_mask, padding):
            if mask is not None and self.slip == "bools-added":
                bias = bias + mask
            elif mask is not None and (mask.dtype is torch.bool or self.slip == "floats-as-bools"):
                bias = bias + torch.zeros(mask.shape).masked_fill(mask.bool(), -math.inf)
            elif mask is not None:
                bias = bias + mask
        return self.finish(src, *self.project(src), bias=bias)


class Counted(Base):
    def forward(self, x, lengths):
        limit = lengths[:, None, None, None] + (self.slip == "one-too-long")
        hidden = None if self.slip == "lengths-ignored" else torch.arange(x.shape[1]) >= limit
        return self.finish(x, *self.project(x), hidden)


class TwoMasks(Base):
    def forward(self, x, mask=None, extra_mask=None):
        hidden = torch.zeros(1, 1, dtype=torch.bool) if mask is None else ~mask[None, None]
        if extra_mask is not None:
            hidden = hidden | ~extra_mask[None, None].roll(int(self.slip == "second-shifted"), -2)
        return self.finish(x, *self.project(x), hidden)


class IdleMask(Base):
    def forward(self, x, mask=None):
        return self.finish(x, *self.project(x), future(x.shape[1], x.shape[1]))


class Biased(Base):
    """Its bias, once computed, holds the mask. It has a norm for a memory that it does not attend to."""

    def __init__(self, d_model, nhead):
        super().__init__(d_model, nhead)
        self.memory_norm = nn.LayerNorm(d_model)

    def forward(self, x, context=None, attention_mask=None, position_bias=None):
        bias = attention_mask if position_bias is None else position_bias
        return self.finish(x, *self.project(x), bias=0 if bias is None else bias)


class Returned(Base):
    """Takes a tuple of keys and values, and returns the next."""

    def forward(self, x, past=None, use_cache=False):
        q, k, v = self.project(x)
        if past is not None and self.slip != "past-ignored":
            assert x.shape[1] == 1 or self.slip != "single-tokens-asserted"
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        hidden = future(q.shape[2], k.shape[2])
        if self.slip == "mask-not-offset":
            hidden = torch.ones_like(hidden).triu(1)
        elif past is not None and self.slip.startswith("single-tokens"):
            hidden = None
        y = self.finish(x, q, k, v, hidden)
        return (y, (k, v)) if use_cache else y


class Mutated(Base):
    """Fills a list, and hides the future only if its mask says so."""

    def forward(self, x, mask=None, cache=None):
        q, k, v = self.project(x)
        if cache is not None:
            cache.append((k, v))
            kept = cache[-2:] if self.slip == "forgets" else cache
            k, v = (torch.cat(part, 2) for part in zip(*kept))
            mask = None if mask is None else mask[..., -k.shape[2] :]
        return self.finish(x, q, k, v, mask)


class Unmasked(Mutated):
    def forward(self, x, cache=None):
        return (super().forward(x, None, cache),)


class Positioned(Base):
    """Keeps its cache to itself, for inference only."""

    def __init__(self, d_model, nhead, slip="", max_len=2048):
        super().__init__(d_model, nhead, slip)
        self.register_buffer("kept", torch.zeros(2, 8, nhead, max_len, d_model // nhead))

    @torch.no_grad()
    def forward(self, x, start_pos):
        q, k, v = self.project(x)
        start = start_pos - (start_pos > 0 and self.slip == "overwrites")
        end = start + x.shape[1]
        self.kept[:, : len(x), :, start:end] = torch.stack([k, v])
        return self.finish(x, q, *self.kept[:, : len(x), :, :end], future(x.shape[1], end))


class Limited(Base):
    """Has a causal buffer as long as it is told to."""

    def __init__(self, d_model, nhead, block_size=256):
        super().__init__(d_model, nhead)
        self.register_buffer("hidden", future(block_size, block_size))

    def forward(self, x):
        return self.finish(x, *self.project(x), self.hidden[: x.shape[1], : x.shape[1]])


class Interleaved(Base):
    """Stores q, k and v head by head, and may clip its widest features."""

    def project(self, x):
        parts = self.qkv(self.first(x)).unflatten(-1, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        return F.pad(parts[..., :64], (0, max(0, parts.shape[-1] - 64))) if self.slip == "narrow" else parts

    def forward(self, x):
        return self.finish(x, *self.project(x))
