"""Measures how far each tensor of a GGUF file is from the checkpoint's, beside its format's own error."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pyref.llama import arrays, ggml

gguf: Any = importlib.import_module("gguf")

# A form is chosen on a few rows, and then measured this many values at a time.
_SAMPLED_ROWS, _AT_ONCE = 16, 1 << 20
_LEAST_BLOCK, _WIDEST_HEAD = 32, 512
# Against another checkpoint every tensor is off, and each would be looked for among all the others.
_MOST_COMPARISONS = 5000
_EXPERT = re.compile(r"(?<=experts)\.(\d+)")


@dataclasses.dataclass(frozen=True)
class Form:
    """A checkpoint's tensor as a converter may have stored it."""

    name: str
    words: str
    matrix: Any
    order: Any  # for each stored row, which of the matrix's it is
    offset: float = 0

    def rows(self, chosen: Any) -> Any:
        return arrays.widened(self.matrix[self.order[chosen]]) + self.offset


def _forms(name: str, original: Any, shape: tuple[int, int]) -> Iterator[Form]:
    rows, columns = shape
    order = np.arange(rows)
    if original.size == rows * columns:
        matrix = original.reshape(shape)
        yield Form(name, "with its rows not permuted", matrix, order)
        yield Form(name, "plus 1", matrix, order, 1)
        for width in (n for n in range(4, _WIDEST_HEAD + 1, 2) if rows % n == 0):
            dealt = order.reshape(-1, 2, width // 2).swapaxes(1, 2).ravel()
            yield Form(name, "with its rows permuted", matrix, dealt)
    if original.shape == (columns, rows):
        yield Form(name, "transposed", original.T, order)


@functools.cache
def _own_error(format: Any) -> float:
    """What llama.cpp's own quantiser leaves of random weights. A converter may go through float16."""
    format = gguf.GGMLQuantizationType.F16 if format.name == "F32" else format
    weights = np.random.default_rng(0).standard_normal((16, 256), np.float32)
    return float(_errors(gguf.dequantize(ggml.quantised(weights, format), format), weights, format).mean())


def _errors(stored: Any, original: Any, format: Any) -> Any:
    """Each block's error over its largest value, which is what sets a quantiser's step."""
    block = math.gcd(original.size, max(_LEAST_BLOCK, gguf.GGML_QUANT_SIZES[format][0]))
    stored, original = stored.reshape(-1, block), original.reshape(-1, block)
    # A block's scale is a float16, so one that is far smaller than the others is rounded more.
    largest = np.maximum(np.abs(original).max(1), max(original.std(), 1e-4))
    return np.nan_to_num(np.sqrt(np.square(stored - original).mean(1)) / largest, nan=1e9, posinf=1e9)


class Stored:
    """A matrix of the file, or a vector as one column."""

    def __init__(self, name: str, data: Any, format: Any) -> None:
        self._name, self._format = name, format
        self._data = data.reshape(len(data), -1)
        self._shape = len(data), self._rows(slice(1)).size
        count = len(data) if data.ndim == 1 else _SAMPLED_ROWS
        self._sampled = np.random.default_rng(0).permutation(len(data))[:count]

    def _rows(self, chosen: Any) -> Any:
        return gguf.dequantize(np.asarray(self._data[chosen]), self._format)

    def nearest(self, originals: dict[str, Any]) -> tuple[float, Form] | None:
        sample = self._rows(self._sampled)
        forms = (form for name, value in originals.items() for form in _forms(name, value, self._shape))
        # The mean is capped so that a damaged block does not choose the form.
        found = ((_errors(sample, f.rows(self._sampled), self._format).clip(max=1).mean(), f) for f in forms)
        return min(found, key=lambda pair: pair[0], default=None)

    def measure(self, form: Form) -> dict[str, Any]:
        step = max(1, _AT_ONCE // self._shape[1])
        parts = (slice(start, start + step) for start in range(0, self._shape[0], step))
        errors = np.concatenate([_errors(self._rows(part), form.rows(part), self._format) for part in parts])
        return {
            "original": form.name,
            "form": form.words,
            "usual": float(np.median(errors)),
            "worst": float(errors.max()),
            "row": int(errors.argmax()) * self._shape[0] // len(errors),
        }


def measure(paths: list[str], checkpoint: Path) -> Iterator[dict[str, Any]]:
    parts = [gguf.GGUFReader(path) for path in paths]
    originals = {k: v for path in checkpoint.glob("model*.safetensors") for k, v in arrays.load(path).items()}
    sources = _sources(parts[0], originals)
    searches = 2 + _MOST_COMPARISONS // (len(originals) or 1)
    for tensor in (tensor for part in parts for tensor in part.tensors):
        # The experts of a mixture are stacked, where a checkpoint has each by itself.
        is_stack = f"{tensor.name}[0]" in sources
        for index, data in enumerate(tensor.data if is_stack else [tensor.data]):
            name, format = f"{tensor.name}[{index}]" if is_stack else tensor.name, tensor.tensor_type
            stored = Stored(name, data.reshape(-1, data.shape[-1]) if data.ndim > 2 else data, format)
            found = {"name": name, "format": format.name, "own": _own_error(format)}
            if near := stored.nearest(sources.get(name, {})):
                found["expected"] = stored.measure(near[1])
                if near[0] > 2 * found["own"] and searches:
                    found["nearest"] = stored.measure((stored.nearest(originals) or near)[1])
                    searches -= 1
            yield found


def _sources(reader: Any, originals: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The checkpoint's tensors under the names that the gguf package gives them."""
    name = reader.fields["general.architecture"].contents()
    known = {text: architecture for architecture, text in gguf.MODEL_ARCH_NAMES.items()}
    sources: dict[str, dict[str, Any]] = {}
    if name in known:
        names = gguf.get_tensor_name_map(known[name], reader.fields[f"{name}.block_count"].contents())
        for key, value in originals.items():
            stored, expert = names.get_name(_EXPERT.sub("", key), (".weight", ".bias")), _EXPERT.search(key)
            sources.setdefault(f"{stored}[{expert[1]}]" if expert else stored, {})[key] = value
    return sources
