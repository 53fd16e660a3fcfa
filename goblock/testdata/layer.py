"""Write layer.pt, and print the output that the package's first example must give."""

from pathlib import Path

import torch

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", norm_first=True, batch_first=True)
torch.save(layer.state_dict(), Path(__file__).with_suffix(".pt"))
x = torch.tensor([[[1.0, 2, 3, 4, 5, 6, 7, 8], [8, 6, 4, 2, 0, 0, 1, 1]]])
y = layer.eval()(x, torch.nn.Transformer.generate_square_subsequent_mask(2))
print(list(y.shape), "[" + " ".join(f"{value:.3f}" for value in y[0, 1].tolist()) + "]")
