"""PyTorch's side of one `lab prepost` run: a pre-norm stack of torch.nn's layers learns to sort digits."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from pyref.record import modules

from . import Config


class Sorter(modules.TokenModel):
    def __init__(self, settings: Config) -> None:
        fixed = {"norm_first": True, "final_norm": True, "batch_first": True, "bias": True, "dropout": 0.0}
        model = {"layer": "gpt", "layer_norm_eps": 1e-5, "context": settings["seq"]}
        super().__init__({**settings, **fixed, **model})
        self.head = nn.Linear(settings["d_model"], settings["vocab_size"])

    def logits(self, digits: Tensor) -> Tensor:
        """Unlike a GPT's, these see the whole input."""
        x = self.embed_tokens(digits) + self.embed_positions.weight
        for layer in self.layers:
            x = layer(x)
        assert self.norm is not None
        logits: Tensor = self.head(self.norm(x))
        return logits


def train(folder: Path, settings: Config, betas: tuple[float, float], steps: int) -> dict[str, Any]:
    """Times only the steps. Fused Adam is PyTorch's fastest."""
    model = Sorter(settings).train()
    model.load_state_dict(load_file(folder / "weights.safetensors"), strict=True)
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"], betas, fused=True)
    batches = load_file(folder / "inputs.safetensors")["digits"][:steps]
    losses = []
    start = time.perf_counter()
    for digits, targets in zip(batches, batches.sort().values):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model.logits(digits).flatten(0, 1), targets.flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "losses": [loss if math.isfinite(loss) else None for loss in losses]}
