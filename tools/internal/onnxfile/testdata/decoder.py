"""A tiny language model with a past. Run, it exports itself, rightly and with positions that restart."""

import torch
from torch import nn


class Decoder(nn.Module):
    restarts = False

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(30, 8), nn.Embedding(64, 8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 30)
        for weight in self.parameters():
            weight.data = (torch.arange(weight.numel()) ** 2 % 37 / 37 - 0.5).view(weight.shape)

    def step(self, ids, past):
        start = 0 if self.restarts else past.shape[1]
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]) + start)
        q, new = self.qkv(x).split([8, 16], -1)
        present = torch.cat([past, new], 1)
        future = torch.arange(present.shape[1]) > torch.arange(ids.shape[1])[:, None] + past.shape[1]
        scores = (q @ present[..., :8].transpose(1, 2)).masked_fill(future, -torch.inf)
        return self.head(x + scores.softmax(-1) @ present[..., 8:]), present

    def forward(self, input_ids):
        return self.step(input_ids, self.head.weight.new_zeros(len(input_ids), 0, 16))[0]


if __name__ == "__main__":
    for name, restarts in ("past", False), ("restarts", True):
        model = Decoder()
        model.forward, model.restarts = model.step, restarts
        names = {"input_names": ["input_ids", "past.0"], "output_names": ["logits", "present.0"]}
        free = {name: {0: "batch", 1: f"length of {name}"} for some in names.values() for name in some}
        example = torch.ones(2, 3, dtype=torch.int64), torch.zeros(2, 4, 16)
        torch.onnx.export(model, example, f"{name}.onnx", dynamic_axes=free, dynamo=False, **names)
