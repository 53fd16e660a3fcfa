"""Reads and writes safetensors with PyTorch alone: a user's environment need have nothing else."""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


def load(path: Path) -> dict[str, Tensor]:
    """The tensors are views of the mapped file, which stays open while any of them lives."""
    with path.open("rb") as file:
        raw = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = 8 + int.from_bytes(raw[:8], "little")
    return {
        name: torch.frombuffer(
            raw,
            dtype=_DTYPES[entry["dtype"]],
            count=math.prod(entry["shape"]),
            offset=start + entry["data_offsets"][0],
        ).view(entry["shape"])
        for name, entry in json.loads(raw[8:start]).items()
        if name != "__metadata__"
    }


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header, parts, end = {}, [], 0
    for name, tensor in tensors.items():
        parts.append(tensor.detach().flatten().contiguous().view(torch.uint8))
        offsets = [end, end := end + len(parts[-1])]
        header[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    data = bytearray(end)
    torch.cat(parts, out=torch.frombuffer(data, dtype=torch.uint8))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
