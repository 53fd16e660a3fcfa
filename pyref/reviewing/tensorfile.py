"""Reads and writes safetensors with PyTorch alone: a user's environment need have nothing else."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "I64": torch.int64, "BOOL": torch.bool}


def load(path: Path) -> dict[str, Tensor]:
    raw = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(raw[:8], "little")
    data = torch.frombuffer(raw, dtype=torch.uint8)[start:]
    return {
        name: data[slice(*entry["data_offsets"])].clone().view(_DTYPES[entry["dtype"]]).view(entry["shape"])
        for name, entry in json.loads(raw[8:start]).items()
        if name != "__metadata__"
    }


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    codes = {torch.float16: "F16", torch.bfloat16: "BF16", **{dtype: code for code, dtype in _DTYPES.items()}}
    header, parts, end = {}, [], 0
    for name, tensor in tensors.items():
        parts.append(tensor.detach().flatten().contiguous().view(torch.uint8))
        offsets = [end, end := end + len(parts[-1])]
        header[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    data = bytearray(end)
    torch.cat(parts, out=torch.frombuffer(data, dtype=torch.uint8))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
