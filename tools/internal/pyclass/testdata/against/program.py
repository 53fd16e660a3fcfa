"""program.py CODE FOLDER answers cases with the reference's own model, after code that plants a fault."""

import json
import sys
from pathlib import Path

import reference
import torch
from safetensors.torch import load_file, save_file

for case in sorted(Path(sys.argv[2]).iterdir()):
    config = json.loads((case / "config.json").read_text())
    torch.set_default_dtype(getattr(torch, config["dtype"]))
    model, seen = reference.Model(**config["reference"]), {}
    model.load_state_dict(load_file(case / "weights.safetensors"))

    def give_layers(model=model, seen=seen):
        for index, layer in enumerate(model.layers):
            layer.register_forward_hook(
                lambda _, __, y, index=index: seen.update({f"h{index}": y.mT.contiguous()})
            )

    exec(sys.argv[1])
    seen["output"] = model(**load_file(case / "inputs.safetensors"))
    save_file({name: t.detach().clone() for name, t in seen.items()}, case / "outputs.safetensors")
