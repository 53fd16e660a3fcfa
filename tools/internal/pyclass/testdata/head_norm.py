"""A block with QK-norm, and faults that show only at scores which its gains make large."""

import torch
import torch.nn.functional as F
from torch import nn


class HeadNormed(nn.Module):
    def __init__(self, d_model, nhead, dim_feedforward):
        super().__init__()
        self.heads = nhead
        self.qkv, self.out = nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)
        self.q_norm, self.k_norm = (nn.LayerNorm(d_model // nhead) for _ in "qk")
        self.up, self.down = nn.Linear(d_model, dim_feedforward), nn.Linear(dim_feedforward, d_model)
        self.first, self.second = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def weigh(self, scores, hidden):
        return scores.masked_fill(hidden, -torch.inf).softmax(-1)

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = self.q_norm(q) @ self.k_norm(k).mT * q.shape[-1] ** -0.5
        weights = self.weigh(scores, torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1))
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class UnshiftedSoftmax(HeadNormed):
    def weigh(self, scores, hidden):
        weights = scores.masked_fill(hidden, -torch.inf).exp()
        return weights / weights.sum(-1, keepdim=True)


class FiniteFill(HeadNormed):
    def weigh(self, scores, hidden):
        return scores.masked_fill(hidden, -1e4).softmax(-1)
