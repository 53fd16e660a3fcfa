"""A Llama in MLX that answers torchparity's cases. Put your own model in forward(), then run:

    torchparity review --against hf:HuggingFaceTB/SmolLM2-135M-Instruct -- python adapter.py

Needs mlx, numpy and safetensors.
"""

from __future__ import annotations

import inspect
import json
import sys
from pathlib import Path
from typing import Any

import mlx.core as xp
import numpy as np
from safetensors.numpy import load_file, save_file

steps: dict[str, Any] = {}


def show(x: Any) -> Any:
    """Hands a tensor over under the caller's line. It is matched by value, so any layout will do."""
    caller = inspect.stack(0)[1]
    steps[f"{Path(caller.filename).name}:{caller.lineno} #{len(steps)}"] = x
    return x


def forward(config: dict[str, Any], weights: dict[str, Any], inputs: dict[str, Any]) -> Any:
    """The part to replace. Weights and inputs have the reference's own names."""
    ids, width = inputs["input_ids"], config["head_dim"]
    places = xp.arange(ids.shape[1])
    rates = config["rope_parameters"]["rope_theta"] ** (-xp.arange(0, width, 2) / width)
    angles = inputs.get("position_ids", places[None])[:, None, :, None] * rates
    seen = (places[:, None] >= places) & (inputs["attention_mask"] != 0)[:, None, None]

    def norm(x: Any, name: str) -> Any:
        return (
            x / xp.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def linear(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"].T

    def heads(x: Any) -> Any:
        return x.reshape(*ids.shape, -1, width).swapaxes(1, 2)

    def rotated(x: Any) -> Any:
        (a, b), cos, sin = xp.split(x, 2, -1), xp.cos(angles), xp.sin(angles)
        return xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x = show(weights["model.embed_tokens.weight"][ids])
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        h = show(norm(x, f"{layer}.input_layernorm"))
        q, k, v = (heads(show(linear(h, f"{layer}.self_attn.{name}_proj"))) for name in "qkv")
        q, k = show(rotated(q)), show(rotated(k))
        k, v = (xp.repeat(t, q.shape[1] // t.shape[1], 1) for t in (k, v))
        scores = xp.where(seen, q @ k.swapaxes(2, 3) * width**-0.5, -1e30)
        shares = xp.exp(scores - scores.max(-1, keepdims=True))
        mixed = show((shares / shares.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(*ids.shape, -1))
        x = show(x + linear(mixed, f"{layer}.self_attn.o_proj"))
        h = show(norm(x, f"{layer}.post_attention_layernorm"))
        gate, up = show(linear(h, f"{layer}.mlp.gate_proj")), show(linear(h, f"{layer}.mlp.up_proj"))
        gated = show(gate / (1 + xp.exp(-gate)) * up)
        x = show(x + linear(gated, f"{layer}.mlp.down_proj"))
    return linear(show(norm(x, "model.norm")), "lm_head")


def main() -> None:
    for case in sorted(path.parent for path in Path(sys.argv[1]).glob("*/config.json")):
        job = json.loads((case / "config.json").read_bytes())
        if job["dtype"] != "float32" or job.get("chunks"):
            (case / "skip.txt").write_text("it has only float32, and no cache")
            continue
        weights, inputs = (
            {name: xp.array(value) for name, value in load_file(case / f"{part}.safetensors").items()}
            for part in ("weights", "inputs")
        )
        steps.clear()
        output = forward(job["reference"], weights, inputs)
        answer = {
            **(steps if inputs["input_ids"].size <= 128 else {}),
            "output": output,
        }  # few tokens will do
        save_file({name: np.array(x, order="C") for name, x in answer.items()}, case / "outputs.safetensors")


if __name__ == "__main__":
    main()
