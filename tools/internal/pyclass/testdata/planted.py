"""One block with a switch for each fault, and for each way of writing its projections and masks."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def __init__(self, size, faults):
        super().__init__()
        self.faults = faults
        self.gamma, self.beta = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = x.var(-1, keepdim=True, unbiased="norm-unbiased-variance" in self.faults)
        if "norm-one-pass-variance" in self.faults:
            variance = (x * x).mean(-1, keepdim=True) - mean * mean
        if "norm-mean-kept" in self.faults:
            mean, variance = 0, (x * x).mean(-1, keepdim=True)
        spread = (
            variance.sqrt() + 1e-6 if "norm-eps-outside-sqrt" in self.faults else (variance + 1e-6).sqrt()
        )
        y = (x - mean) / spread
        return y if "norm-affine-dropped" in self.faults else y * self.gamma + self.beta


class Attention(nn.Module):
    def __init__(self, width, heads, faults, fused, masks):
        super().__init__()
        self.heads, self.faults, self.masks = heads, faults, masks
        bias = "bias-dropped" not in faults
        sizes = [3 * width] if fused else [width] * 3
        self.inputs = nn.ModuleList(nn.Linear(width, size, bias) for size in sizes)
        self.output = nn.Linear(width, width)

    def project(self, x, index):
        if len(self.inputs) == 1:
            y = self.inputs[0](x).chunk(3, -1)[index]
        else:
            y = self.inputs[0 if index == 1 and "keys-from-query-weights" in self.faults else index](x)
        if "head-split" in self.faults:
            return y.reshape(len(y), self.heads, y.shape[1], -1)
        return y.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def hide(self, scores, mask, fill):
        if mask is None:
            return scores
        if self.masks == "added":
            return scores + mask
        return scores.masked_fill(mask == 0 if self.masks == "keeps" else mask, fill)

    def forward(self, x, source, mask):
        faults = self.faults
        q, k, v = self.project(x, 0), self.project(source, 1), self.project(source, 2)
        if "detached-keys" in faults:
            k = k.detach()
        scores = q @ k.mT / math.sqrt(x.shape[-1] if "attention-scale" in faults else q.shape[-1])
        if not faults & {"mask-ignored", "mask-after-softmax"}:
            fill = 0 if "mask-multiplied" in faults else -20 if "mask-finite-fill" in faults else -math.inf
            scores = self.hide(scores, mask, fill)
        if "softmax-overflow" in faults:
            weights = scores.exp() / scores.exp().sum(-1, keepdim=True)
        else:
            weights = scores.softmax(-2 if "softmax-axis" in faults else -1)
        if "mask-after-softmax" in faults:
            weights = self.hide(weights, mask, 0)
        mixed = weights @ v
        return self.output((mixed if "head-merge" in faults else mixed.transpose(1, 2)).reshape(x.shape))


class Encoder(nn.Module):
    def __init__(self, d_model, nhead, faults="", pre=True, fused=True, masks="keeps"):
        super().__init__()
        self.faults, self.pre_norm = set(faults.split()), pre
        self.attention = Attention(d_model, nhead, self.faults, fused, masks)
        self.up, self.down = nn.Linear(d_model, 40), nn.Linear(40, d_model)
        self.first, self.last = Norm(d_model, self.faults), Norm(d_model, self.faults)
        self.previous = None

    def residual(self, x, norm, branch):
        inside = norm(x) if self.pre_norm else x
        skip = inside if "residual-from-normed" in self.faults else x
        y = branch(inside)
        if "residual-dropped" not in self.faults or norm is not self.last:
            y = skip + y
        return y if self.pre_norm else norm(y)

    def network(self, x):
        x = self.up(x)
        if "gelu-sigmoid" in self.faults:
            x = x * torch.sigmoid(1.702 * x)
        elif "no-activation" not in self.faults:
            x = F.gelu(x, approximate="tanh" if "gelu-tanh" in self.faults else "none")
        x = self.down(F.dropout(x, 0.1, self.training or "dropout-in-eval" in self.faults))
        return x.detach() if "detached-network" in self.faults else x

    def forward(self, x, mask=None):
        x = self.residual(x, self.first, lambda y: self.attention(y, y, mask))
        x = self.residual(x, self.first if "one-norm" in self.faults else self.last, self.network)
        if "state-leak" in self.faults:
            x, self.previous = x if self.previous is None else x + 0.01 * self.previous, x.detach().mean()
        return F.layer_norm(x, x.shape[-1:], eps=1e-6) if "final-norm-extra" in self.faults else x


class Causal(Encoder):
    def forward(self, x):
        keep = torch.ones(x.shape[1], x.shape[1]).tril(int("causal-off-by-one" in self.faults))
        return super().forward(x, 1 - keep if "mask-inverted" in self.faults else keep)


class Padded(Encoder):
    def forward(self, x, mask=None, padding_mask=None):
        if padding_mask is not None and "padding-mask-ignored" not in self.faults:
            on_queries = "padding-mask-on-queries" in self.faults
            keep = ~(padding_mask[:, None, :, None] if on_queries else padding_mask[:, None, None, :])
            mask = keep if mask is None else keep & (mask != 0)
        return super().forward(x, mask)


class Decoder(Encoder):
    def __init__(self, d_model, nhead, faults="", pre=True, fused=True, masks="keeps"):
        super().__init__(d_model, nhead, faults, pre, fused, masks)
        self.cross = Attention(d_model, nhead, self.faults, fused, masks)
        self.middle = Norm(d_model, self.faults)

    def attend_to(self, x, memory, memory_mask):
        if "cross-attention-swapped" in self.faults:
            return self.cross(memory, x, memory_mask)
        if "cross-attention-causal" in self.faults:
            future = torch.ones(x.shape[1], memory.shape[1]).tril()
            memory_mask = future if memory_mask is None else future * (memory_mask != 0)
        if "memory-normed" in self.faults:
            memory = self.middle(memory)
        return self.cross(x, memory, None if "memory-padding-ignored" in self.faults else memory_mask)

    def forward(self, x, memory, tgt_mask=None, src_mask=None):
        x = self.residual(x, self.first, lambda y: self.attention(y, y, tgt_mask))
        x = self.residual(x, self.middle, lambda y: self.attend_to(y, memory, src_mask))
        return self.residual(x, self.middle if "norms-swapped" in self.faults else self.last, self.network)


class Lookalike(nn.TransformerEncoderLayer):
    """Has PyTorch's own parameter and argument names, and so claims PyTorch's meaning for them."""

    def __init__(self, d_model, nhead, faults=""):
        super().__init__(d_model, nhead, 40, batch_first=True)
        self.faults = faults

    def forward(self, src, src_mask=None, src_key_padding_mask=None):
        masks = [src_mask, src_key_padding_mask]
        if self.faults == "mask-inverted":
            masks = [None if mask is None else ~mask for mask in masks]
        if self.faults == "head-mask-order" and src_mask is not None and src_mask.dim() == 3:
            masks[0] = src_mask.unflatten(0, (-1, len(src))).transpose(0, 1).flatten(0, 1)
        first, last = (self.norm2, self.norm1) if self.faults == "norms-swapped" else (self.norm1, self.norm2)
        src = first(src + self.self_attn(src, src, src, attn_mask=masks[0], key_padding_mask=masks[1])[0])
        return last(src + self.linear2(self.linear1(src).relu()))


class Listed(Encoder):
    """Keeps a layer in a plain list, out of the optimiser's sight."""

    def __init__(self, d_model, nhead):
        super().__init__(d_model, nhead)
        layers = list(self.attention.inputs)
        del self.attention.inputs
        self.attention.inputs = layers
