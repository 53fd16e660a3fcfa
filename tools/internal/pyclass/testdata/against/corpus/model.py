"""A port of references.py's Model, with fused attention and other names."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, dim, heads, ffn_dim, index):
        super().__init__()
        self.heads, self.index = heads, index
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.ln1, self.ln2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.fc1, self.fc2 = nn.Linear(dim, ffn_dim), nn.Linear(ffn_dim, dim)

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        context = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(context.transpose(1, 2).flatten(2))
        bent = F.relu(self.fc1(self.ln2(x)))
        return x + self.fc2(bent)


class Port(nn.Module):
    def __init__(self, dim, heads, ffn_dim, vocab_size=40):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocab_size, dim), nn.Embedding(512, dim)
        self.blocks = nn.Sequential(*(Block(dim, heads, ffn_dim, index) for index in range(2)))
        self.ln_f = nn.LayerNorm(dim)

    def forward(self, input_ids):
        words = self.wte(input_ids) * math.sqrt(self.wte.embedding_dim)
        places = self.wpe(torch.arange(input_ids.shape[1]))
        x = self.blocks(words + places)
        return F.linear(self.ln_f(x), self.wte.weight)
