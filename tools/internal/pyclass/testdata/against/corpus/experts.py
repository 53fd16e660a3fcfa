"""A port of references.py's Experts, with fused attention and a loop over the experts."""

import torch.nn.functional as F
from torch import nn


class Port(nn.Module):
    def __init__(self, dim, heads, ffn_dim):
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.ln1, self.ln2 = nn.RMSNorm(dim, 1e-6), nn.RMSNorm(dim, 1e-6)
        self.router = nn.Linear(dim, 4, bias=False)
        self.ups = nn.ModuleList(nn.Linear(dim, ffn_dim, bias=False) for _ in range(4))
        self.downs = nn.ModuleList(nn.Linear(ffn_dim, dim, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        context = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(context.transpose(1, 2).flatten(2))
        y = self.ln2(x)
        odds = self.router(y).softmax(-1)
        best, chosen = odds.topk(2)
        shares = best / best.sum(-1, keepdim=True)
        for index, (up, down) in enumerate(zip(self.ups, self.downs)):
            share = (shares * (chosen == index)).sum(-1, keepdim=True)
            x = x + share * down(F.silu(up(y)))
        return x
