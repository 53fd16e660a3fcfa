"""Answers torchparity's cases. Put your own block in forward(), then run:

    torchparity review -- python adapter.py

Needs numpy and safetensors.
"""

from __future__ import annotations

import json
import math
import sys
import traceback
from pathlib import Path
from typing import Any, Callable

import numpy as np
from safetensors.numpy import save_file

Array = Any  # a NumPy array

KNOWN_KEYS = {
    "protocol", "layer", "d_model", "nhead", "dim_feedforward", "activation", "layer_norm_eps",
    "norm_first", "batch_first", "bias", "dropout", "training", "causal", "dtype",
}  # fmt: skip


class Skip(Exception):
    """Raise this, with the reason, for a case that does not apply to your block."""


def forward(config: dict[str, Any], weights: dict[str, Array], inputs: dict[str, Array]) -> dict[str, Array]:
    """The part to replace. As written, it is PyTorch's encoder and decoder layer in NumPy.

    Only "output" is needed. To hand over more, return them under their stages' names, as in stages["norm1"]:
    each shows more exactly where a difference starts.
    With --set dtype=bfloat16 or float16 the arrays are float32: cast them to config["dtype"] for your block.
    """
    if config["layer"] not in ("encoder", "decoder"):
        raise Skip(f"no {config['layer']} layer")
    if config["activation"] not in ("relu", "gelu"):
        raise Skip(f"no {config['activation']} activation")
    stages: dict[str, Array] = {}
    heads = config["nhead"]
    heads_first = (0, 2, 1, 3) if config["batch_first"] else (1, 2, 0, 3)

    def linear(prefix: str, x: Array, rows: slice = slice(None)) -> Array:
        y = np.tensordot(x, weights[prefix + "weight"][rows], (-1, -1))
        return y + weights[prefix + "bias"][rows] if config["bias"] else y

    def norm(name: str, x: Array) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        stages[name] = x * weights[name + ".weight"] + weights.get(name + ".bias", 0)
        return stages[name]

    def dropout(site: str, x: Array) -> Array:
        keep = inputs.get("keep." + site)  # the mask that PyTorch drew, given only in training
        return x if keep is None else np.where(keep, x / (1 - config["dropout"]), 0)

    def hide(scores: Array, mask: Array) -> Array:
        keep, added = keep_mask(mask)
        return np.where(keep, scores + added, -np.inf)

    def attention(name: str, masks: str, x: Array, source: Array) -> Array:
        q = linear(name + ".in_proj_", x, slice(config["d_model"]))
        k, v = np.split(linear(name + ".in_proj_", source, slice(config["d_model"], None)), 2, axis=-1)
        q, k, v = (t.reshape(*t.shape[:2], heads, -1).transpose(heads_first) for t in (q, k, v))
        scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])  # (batch, heads, queries, keys)
        if (mask := inputs.get(masks + "_mask")) is not None:
            scores = hide(scores, mask.reshape(scores.shape) if mask.ndim == 3 else mask)
        if (padding := inputs.get(masks + "_key_padding_mask")) is not None:
            scores = hide(scores, padding[:, None, None, :])
        top = scores.max(-1, keepdims=True)
        attended = np.exp(scores - np.where(np.isneginf(top), 0, top))
        attended /= np.maximum(attended.sum(-1, keepdims=True), 1)  # the sum is 0 where every key is hidden
        context = (dropout(name, attended) @ v).transpose(np.argsort(heads_first)).reshape(x.shape)
        stages[name] = linear(name + ".out_proj.", context)
        return stages[name]

    def feed_forward(x: Array) -> Array:
        x = linear("linear1.", x)
        if config["activation"] == "gelu":
            x = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)).astype(x.dtype)) / 2
        else:
            x = np.maximum(x, 0)
        stages["linear2"] = linear("linear2.", dropout("dropout", x))
        return stages["linear2"]

    def residual(n: int, x: Array, branch: Callable[[Array], Array]) -> Array:
        if config["norm_first"]:
            return x + dropout(f"dropout{n}", branch(norm(f"norm{n}", x)))
        return norm(f"norm{n}", x + dropout(f"dropout{n}", branch(x)))

    if config["layer"] == "encoder":
        x = residual(1, inputs["src"], lambda x: attention("self_attn", "src", x, x))
        stages["output"] = residual(2, x, feed_forward)
    else:
        x = residual(1, inputs["tgt"], lambda x: attention("self_attn", "tgt", x, x))
        x = residual(2, x, lambda x: attention("multihead_attn", "memory", x, inputs["memory"]))
        stages["output"] = residual(3, x, feed_forward)
    return stages


def keep_mask(mask: Array) -> tuple[Array, Array]:
    """Turns one of PyTorch's masks into a keep-mask, and what to add to the scores that it keeps.

    PyTorch's True hides a key, and so does its -inf. A block that takes only a keep-mask should skip a case
    in which anything is added.
    """
    if mask.dtype == bool:
        return ~mask, 0
    keep = ~np.isneginf(mask)
    return keep, np.where(keep, mask, 0)


def load_file(path: Path) -> dict[str, Array]:
    """Maps a file's tensors, since a real layer's take long to copy.

    Those in half precision become float32, which loses nothing: NumPy has no bfloat16.
    """
    dtypes = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "BOOL": "?"}
    raw = np.asarray(np.memmap(path, mode="c"))
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    header, tensors = json.loads(raw[8:start].tobytes()), {}
    header.pop("__metadata__", None)
    for name, stored in header.items():
        values = (
            raw[start:][slice(*stored["data_offsets"])].view(dtypes[stored["dtype"]]).reshape(stored["shape"])
        )
        if stored["dtype"] == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        tensors[name] = values.astype(np.float32) if stored["dtype"] == "F16" else values
    return tensors


def answer(case: Path) -> None:
    """Runs one case and writes its outputs.

    With --against, a case has "layer": "reference", and is skipped. To port that model, add "reference" to
    KNOWN_KEYS: it holds the model's config. Weights and inputs then have the model's own names and
    conventions: its attention_mask is 1 for a token to keep. Answer its logits or last hidden state as
    "output". Any other tensors, under any names, are matched with the model's by value.
    """
    config = json.loads((case / "config.json").read_text(encoding="utf-8"))
    if config["protocol"] != 1:
        raise ValueError(f"this adapter speaks protocol 1, and the case is in {config['protocol']}")
    if further := sorted(config.keys() - KNOWN_KEYS):  # these ask for a variant, which must not be ignored
        raise Skip(f"does not know {', '.join(further)}")
    outputs = forward(config, load_file(case / "weights.safetensors"), load_file(case / "inputs.safetensors"))
    # safetensors saves an array's memory as it lies, so a transposed view has to be copied.
    save_file({name: np.array(t, order="C") for name, t in outputs.items()}, case / "outputs.safetensors")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("this program is run by: torchparity review -- python adapter.py")
    for config in sorted(Path(sys.argv[1]).glob("*/config.json")):
        case = config.parent
        try:
            answer(case)
        except Skip as reason:
            (case / "skip.txt").write_text(str(reason), encoding="utf-8")
        except Exception:  # it fails this case, and the others still run
            (case / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")


if __name__ == "__main__":
    main()
