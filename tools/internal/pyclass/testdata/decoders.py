"""Blocks with cross-attention, all correct but the last."""

import math

import torch
from torch import nn
from torch.nn import TransformerDecoderLayer


class Attention(nn.Module):
    def __init__(self, d_model, num_heads):
        super().__init__()
        self.heads = num_heads
        self.linears = nn.ModuleList(nn.Linear(d_model, d_model) for _ in range(4))

    def forward(self, x, source, mask):
        pairs = zip(self.linears, (x, source, source))
        q, k, v = (
            w(t).view(len(t), -1, self.heads, t.shape[-1] // self.heads).transpose(1, 2) for w, t in pairs
        )
        scores = q @ k.mT / torch.sqrt(torch.tensor(q.shape[-1], dtype=torch.float32))
        if mask is not None:
            scores = scores.masked_fill(mask.unsqueeze(1) == 0, -1e9)
        return self.linears[3]((scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape))


class Textbook(nn.Module):
    """src_mask is the memory's, and both masks are (batch, queries, keys) with 1 to keep."""

    def __init__(self, d_model, num_heads, d_ff, dropout):
        super().__init__()
        self.cross_attn, self.self_attn = Attention(d_model, num_heads), Attention(d_model, num_heads)
        self.ff = nn.Sequential(
            nn.Linear(d_model, d_ff), nn.ReLU(), nn.Dropout(dropout), nn.Linear(d_ff, d_model)
        )
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(d_model) for _ in range(3))

    def forward(self, x, enc_output, src_mask, tgt_mask):
        x = self.norm1(x + self.self_attn(x, x, tgt_mask))
        x = self.norm2(x + self.cross_attn(x, enc_output, src_mask))
        return self.norm3(x + self.ff(x))


class Unnamed(Textbook):
    """Its arguments say nothing, and None will not do for them."""

    def forward(self, a, b, c, d):
        return super().forward(a, b, c.bool(), d.bool())


class MemoryFirst(Textbook):
    """Takes the memory before its input, and is for inference only."""

    @torch.inference_mode()
    def forward(self, encoded, tgt):
        return super().forward(tgt, encoded, None, None)


class SelfMasking(nn.Module):
    """Pre-norm and sequence first, with an optional memory and a causal mask of its own unless given one."""

    def __init__(self, d_model=512, nhead=8, dim_feedforward=2048):
        super().__init__()
        self.own, self.other = nn.MultiheadAttention(d_model, nhead), nn.MultiheadAttention(d_model, nhead)
        self.up, self.down = nn.Linear(d_model, dim_feedforward), nn.Linear(dim_feedforward, d_model)
        self.norms = nn.ModuleList(nn.LayerNorm(d_model) for _ in range(3))

    def forward(self, x, context=None, causal_mask=None, context_padding=None):
        if causal_mask is None:
            causal_mask = torch.full((len(x), len(x)), -math.inf).triu(1)
        y = self.norms[0](x)
        x = x + self.own(y, y, y, attn_mask=causal_mask)[0]
        if context is not None:
            x = x + self.other(self.norms[1](x), context, context, key_padding_mask=context_padding)[0]
        return x + self.down(nn.functional.gelu(self.up(self.norms[2](x))))


class HalfTurned(TransformerDecoderLayer):
    """Batch first, but for its cross-attention."""

    def __init__(self, d_model, nhead):
        super().__init__(d_model, nhead, 40, batch_first=True)
        self.multihead_attn.batch_first = False
