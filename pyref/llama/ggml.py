"""The little of ggml that llama.cpp's binding leaves out."""

import ctypes
import importlib
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

binding: Any = importlib.import_module("llama_cpp.llama_cpp")
_FLOAT32 = 0


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, binding._lib))


name_of = _function("ggml_get_name", c_char_p, c_void_p)
operation_of = _function("ggml_op_desc", c_char_p, c_void_p)
_size_of = _function("ggml_nbytes", c_size_t, c_void_p)
_copy = _function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_quantise = _function("ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p)


class _Head(ctypes.Structure):
    """The first fields of a ggml_tensor."""

    _fields_ = (("type", c_int), ("buffer", c_void_p), ("sizes", c_int64 * 4), ("strides", c_size_t * 4))


def is_float(tensor: int) -> bool:
    return bool(_Head.from_address(tensor).type == _FLOAT32)


def values_of(tensor: int) -> Any:
    head, raw = _Head.from_address(tensor), np.empty(_size_of(tensor), np.uint8)
    _copy(tensor, raw.ctypes.data, 0, raw.size)
    return np.ndarray(head.sizes[::-1], np.float32, raw, strides=head.strides[::-1])


def quantised(rows: Any, format: int) -> Any:
    """The bytes of some float32 rows in a format, with every column equally important."""
    raw, importance = np.empty(rows.nbytes, np.uint8), np.ones(rows.shape[1], np.float32)
    size = _quantise(format, rows.ctypes.data, raw.ctypes.data, 0, *rows.shape, importance.ctypes.data)
    return raw[:size].reshape(len(rows), -1)


def build() -> str:
    """llama.cpp does not give its own number, but the copy of ggml in it has its commit."""
    words = f"llama-cpp-python {importlib.import_module('llama_cpp').__version__}"
    if hasattr(binding._lib, "ggml_commit"):
        words += f", commit {_function('ggml_commit', c_char_p)().decode()}"
    return words
