"""Reads --set."""

from __future__ import annotations

import math
from typing import Any, Callable

from . import CannotRecord, Config


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a whole number, 1 or more")
    return int(text)


def _epsilon(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a finite number, 0 or more")


def _choice(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(" or ".join(words))
        return text.lower()

    return read


def _flag(text: str) -> bool:
    return _choice("true", "false")(text) == "true"


_READERS: dict[str, Callable[[str], Any]] = {
    "batch": _count,
    "seq": _count,
    "nhead": _count,
    "d_model": _count,
    "dim_feedforward": _count,
    "num_layers": _count,
    "bias": _flag,
    "activation": _choice("relu", "gelu", "gelu_tanh"),
    "layer_norm_eps": _epsilon,
    "norm_first": _flag,
    "batch_first": _flag,
}


def parse(text: str, keys: tuple[str, ...] = tuple(_READERS)) -> Config:
    """Reads "key=value,key=value", allowing only the given keys."""
    settings: Config = {}
    for pair in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, pair.partition("="))
        if key not in keys:
            raise CannotRecord(f"--set: {key!r} is not one of {', '.join(keys)}; the model tells the rest")
        if key in settings:
            raise CannotRecord(f"--set: {key} is given twice")
        try:
            settings[key] = _READERS[key](value)
        except ValueError as error:
            raise CannotRecord(f"--set: {key}={value!r} must be {error}") from error
    return settings
