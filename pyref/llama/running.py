"""Feeds tokens to llama.cpp, and keeps what its evaluation callback shows."""

import ctypes
import itertools
import os
from typing import Any

import numpy as np

from pyref.base.errors import Refusal
from pyref.llama import ggml
from pyref.llama.ggml import binding

_MOVES = (b"NONE", b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE", b"CONT", b"CPY", b"SET_ROWS")


class Model:
    def __init__(self, path: str) -> None:
        binding.llama_backend_init()
        settings = binding.llama_model_default_params()
        self._model = binding.llama_model_load_from_file(os.fsencode(path), settings)
        if not self._model:
            raise Refusal("the model does not load")
        self.vocabulary: int = binding.llama_vocab_n_tokens(binding.llama_model_get_vocab(self._model))

    def run(self, tokens: list[int], chunks: list[int], is_watched: bool) -> dict[str, Any]:
        """The logits as "output" and, if it is watched, every step. The pieces of each are joined."""
        settings, shown = binding.llama_context_default_params(), dict[str, Any]()
        settings.n_ctx = max(settings.n_ctx, len(tokens))
        settings.n_threads = settings.n_threads_batch = min(settings.n_threads, os.cpu_count() or 1)
        if is_watched:
            settings.cb_eval = binding.ggml_backend_sched_eval_callback(
                lambda tensor, is_question, _: _see(tensor, is_question, shown)
            )
        context = binding.llama_init_from_model(self._model, settings)
        if not context:
            raise Refusal("llama.cpp cannot make a context for the model")
        # It would split a longer piece by itself, and show each step once for each part.
        most, pieces = settings.n_ubatch, []
        sizes = [min(most, size - start) for size in chunks for start in range(0, size, most)]
        for piece in np.split(np.array(tokens, np.int32), np.cumsum(sizes)[:-1]):
            logits = self._decode(context, piece)
            pieces.append({**shown, "output": logits})
            shown.clear()
        binding.llama_free(context)
        return _joined(pieces, sizes)

    def _decode(self, context: Any, tokens: Any) -> Any:
        batch = binding.llama_batch_get_one(np.ctypeslib.as_ctypes(tokens), len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if status := binding.llama_decode(context, batch):
            raise Refusal(f"llama_decode returned {status}")
        logits = binding.llama_get_logits(context)
        return np.ctypeslib.as_array(logits, (1, len(tokens), self.vocabulary)).copy()


def _see(tensor: int, is_question: bool, shown: dict[str, Any]) -> bool:
    """llama.cpp asks which nodes are wanted, and calls again once such a one is computed."""
    name, operation = ggml.name_of(tensor), ggml.operation_of(tensor)
    if is_question:
        return ggml.is_float(tensor) and operation not in _MOVES
    key = f"{name.decode(errors='replace')} ({operation.decode()})"
    while key in shown:
        key += "'"
    shown[key] = value = ggml.values_of(tensor)
    # Attention's scores and weights are as long as the whole cache, so they are like no step of a reference.
    if operation == b"SOFT_MAX" and value.shape[1] > 1:
        for scores in list(itertools.takewhile(lambda k: shown[k].shape == value.shape, reversed(shown))):
            del shown[scores]
    return True


def _joined(pieces: list[dict[str, Any]], sizes: list[int]) -> dict[str, Any]:
    """Joins each tensor along the axis that counts its piece's tokens, if it has one."""
    joined = {}
    for name, first in pieces[0].items():
        parts = [piece[name] for piece in pieces if name in piece]
        for axis in range(first.ndim):
            others = {part.shape[:axis] + part.shape[axis + 1 :] for part in parts}
            if [part.shape[axis] for part in parts] == sizes and len(others) == 1:
                joined[name] = np.concatenate(parts, axis)
    return joined
