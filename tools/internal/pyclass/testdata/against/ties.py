"""Mixtures whose votes for one token of one length are fixed, so that rounding could choose either expert."""

import torch
from torch import nn


class TiedReference(nn.Module):
    VOTES = (1.0 + 3e-7, 1.0)

    def __init__(self, dim):
        super().__init__()
        self.router, self.experts = nn.Linear(dim, 2), nn.Linear(dim, 2 * dim)

    def forward(self, x):
        votes = self.router(x)
        if x.shape[1] == 125:
            votes = torch.cat([torch.tensor(self.VOTES).expand(len(x), 1, 2), votes[:, 1:]], 1)
        share, chosen = votes.topk(1)
        first, second = self.experts(x).chunk(2, -1)
        return share * torch.where(chosen == 0, first, second)


class Tied(TiedReference):
    VOTES = (1.0, 1.0 + 3e-7)


class WrongReference(TiedReference):
    VOTES = (1.0 + 1e-4, 1.0)


class Wrong(TiedReference):
    VOTES = (1.0, 1.0 + 1e-4)
