"""A gated network whose matrices have names that say nothing of their parts."""

import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, d_model, dim_feedforward):
        super().__init__()
        sizes = {
            "w1": (d_model, dim_feedforward),
            "w2": (dim_feedforward, d_model),
            "w3": (d_model, dim_feedforward),
        }
        self.feed_forward = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})

    def forward(self, x):
        m = self.feed_forward
        return x + m.w2(F.silu(m.w1(x)) * m.w3(x))
