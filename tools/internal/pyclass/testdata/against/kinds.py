"""A reference with more than a plain forward pass, and ports that are wrong in just one part of that."""

import torch
import torch.nn.functional as F
from torch import nn


class Mixer(nn.Module):
    """It has a head width of its own, a conditioning vector, packed documents and a second output."""

    def __init__(self, d_model, nhead, head_dim=40, clip=1e6):
        super().__init__()
        self.width, self.heads, self.head_dim, self.clip = d_model, nhead, head_dim, clip
        self.qkv, self.out = nn.Linear(d_model, 3 * nhead * head_dim), nn.Linear(nhead * head_dim, d_model)
        self.norm = nn.LayerNorm(d_model)

    def scale(self):
        return self.head_dim**-0.5

    def conditioned(self, x, style):
        return x if style is None else x * style.sigmoid()

    def seen(self, length, cu_seqlens):
        document = torch.bucketize(
            torch.arange(length), torch.tensor([0]) if cu_seqlens is None else cu_seqlens, right=True
        )
        return (document[:, None] == document).tril()

    def bent(self, x):
        return F.silu(x)

    def second(self, x, change):
        return change

    def forward(self, x, style=None, cu_seqlens=None):
        y = self.conditioned(self.norm(x), style)
        q, k, v = self.qkv(y).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT * self.scale()).clamp(max=self.clip)
        weights = scores.masked_fill(~self.seen(x.shape[1], cu_seqlens), -torch.inf).softmax(-1)
        change = self.out(self.bent((weights @ v).transpose(1, 2).flatten(2)))
        return x + change, self.second(x, change)


class DerivedWidth(Mixer):
    def scale(self):
        return (self.width / self.heads) ** -0.5


class Unconditioned(Mixer):
    def conditioned(self, x, style):
        return x


class OneDocument(Mixer):
    def seen(self, length, cu_seqlens):
        return super().seen(length, None)


class WrongSecond(Mixer):
    def second(self, x, change):
        return x


class QuickInInference(Mixer):
    def bent(self, x):
        return F.silu(x) if torch.is_grad_enabled() else F.hardswish(x)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].sigmoid()


class WrongBackward(Mixer):
    def bent(self, x):
        return Silu.apply(x)


class DropsUntilEval(Mixer):
    def bent(self, x):
        self.rate = getattr(self, "rate", 0.2) * self.training
        return F.dropout(F.silu(x), self.rate)
