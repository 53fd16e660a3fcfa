"""Reads and writes safetensors with PyTorch alone: a user's environment need have nothing else."""

import ctypes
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
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def load(path: Path) -> dict[str, Tensor]:
    """The tensors are views of the mapped file, which stays open while any of them lives."""
    with path.open("rb") as file:
        raw = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    start = 8 + int.from_bytes(raw[:8], "little")
    tensors = {}
    for name, entry in json.loads(raw[8:start]).items():
        if name != "__metadata__":
            dtype, shape, offset = _DTYPES[entry["dtype"]], entry["shape"], start + entry["data_offsets"][0]
            flat = torch.frombuffer(raw, dtype=dtype, count=math.prod(shape), offset=offset)
            tensors[name] = flat.view(shape)
    return tensors


def save(path: Path, tensors: Mapping[str, Tensor]) -> None:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.numel() * tensor.element_size()]
        header[name] = {"dtype": codes[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            whole = tensor.detach().clone(memory_format=torch.contiguous_format)
            size = whole.numel() * whole.element_size()
            file.write((ctypes.c_char * size).from_address(whole.data_ptr()))
