"""Reads and writes safetensors with NumPy alone, which is all that comes with llama.cpp's binding."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}


def load(path: Path) -> dict[str, Any]:
    """Views of the mapped file. A bfloat16 stays as its bits, and an unlisted dtype is left out."""
    raw = np.asarray(np.memmap(path, mode="r"))
    start = 8 + int.from_bytes(raw[:8].tobytes(), "little")
    return {
        name: raw[start:][slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(raw[8:start].tobytes()).items()
        if name != "__metadata__" and entry["dtype"] in _DTYPES
    }


def widened(stored: Any) -> Any:
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def save(path: Path, floats: Mapping[str, Any]) -> None:
    header, end = {}, 0
    for name, value in floats.items():
        start, end = end, end + value.nbytes
        header[name] = {"dtype": "F32", "shape": value.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(value.tobytes() for value in floats.values())
