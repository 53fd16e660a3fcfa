"""Translates between a setting of config.json and the way that one constructor argument spells it."""

from __future__ import annotations

import functools
import inspect
import re
from typing import Any

import torch.nn.functional as F
from torch import nn

from pyref.base.vocabulary import GATED, UNGATED, squeeze

EMPTY = inspect.Parameter.empty

# The ways in which a required argument may want its activation, each shown by an example.
ACTIVATION_FORMS = ("relu", nn.ReLU(), nn.ReLU)

_SETTINGS = {"norm_last": "norm_first", "norm_order": "norm_first", "some_bias": "bias"}
_SETTINGS.update(attention_scalar="attention_scale", renormalises="routing")
# Matched in order against the name of a string, function or class, in lower case and without underscores.
_FUNCTIONS = {
    "gelu_tanh": r".*(gelu|geglu).*(tanh|new|fast).*|(new|fast|tanh)gelu.*",
    "gelu": r".*(gelu|geglu).*",
    "relu": r"relu|reglu",
    "silu": r"(silu|swish|swiglu)(activation)?",
    "relu_squared": r"relu2|relusquared?(activation)?|squared?relu",
}
_MODULES = {"relu": (nn.ReLU, F.relu), "gelu": (nn.GELU, F.gelu), "silu": (nn.SiLU, F.silu)}
_ORDER = re.compile(r"(pre|post)([-_ ]?(layer)?_?(norm|ln))?", re.IGNORECASE)


def setting(meaning: str | None) -> str | None:
    return _SETTINGS.get(meaning or "", meaning)


def write(meaning: str, value: Any, like: Any) -> Any:
    """The argument that asks for a value, in the form that `like` has. EMPTY if that form cannot say it."""
    if meaning == "activation":
        return _activation(value, like)
    if meaning == "norm_order":
        found = _ORDER.fullmatch(like) if isinstance(like, str) else None
        word = "pre" if value else "post"
        return _cased(word, found[1]) + (found[2] or "") if found else EMPTY
    if meaning == "renormalises":
        return not value
    if meaning == "attention_scalar" and value:
        return round(value**-2) if isinstance(like, int) else value**-2
    if type(like) is float and type(value) is int:  # JSON does not tell 1.0 from 1
        return float(value)
    if like is not EMPTY and like is not None and not _same_kind(like, value):
        return EMPTY
    return not value if meaning == "norm_last" else value


def read(meaning: str, argument: Any) -> Any:
    """The value that an argument asks for, or None if it does not plainly ask for one."""
    if meaning == "activation":
        function = argument.func if isinstance(argument, functools.partial) else argument
        own = getattr(function, "__name__", type(function).__name__)
        name = squeeze(argument if isinstance(argument, str) else own)
        name += "tanh" if getattr(function, "approximate", "") == "tanh" else ""
        return next((known for known, pattern in _FUNCTIONS.items() if re.fullmatch(pattern, name)), None)
    if meaning == "renormalises":
        return {True: "", False: "plain"}.get(argument)
    if meaning == "attention_scalar":
        return argument**-0.5 if type(argument) in (int, float) and argument > 0 else None
    if meaning == "norm_order":
        found = _ORDER.fullmatch(argument) if isinstance(argument, str) else None
        return found[1].lower() == "pre" if found else None
    if meaning in ("norm_first", "norm_last", "causal", "batch_first", "bias", "final_norm", "tie_weights"):
        return argument != (meaning == "norm_last") if isinstance(argument, bool) else None
    return argument if type(argument) in (int, float) and meaning != "some_bias" else None


def _same_kind(like: Any, value: Any) -> bool:
    if isinstance(like, bool) or isinstance(value, bool):
        return isinstance(like, bool) and isinstance(value, bool)
    return isinstance(like, (int, float) if isinstance(value, float) else type(value))


def _cased(word: str, like: str) -> str:
    return word.upper() if like.isupper() else word.capitalize() if like[0].isupper() else word


def _activation(name: str, like: Any) -> Any:
    name = UNGATED.get(name, name)
    if like is not EMPTY and read("activation", like) == name:
        return like
    if isinstance(like, str) and like.lower() in UNGATED:
        return _cased(GATED.get(name, name), like)
    if name not in _MODULES or like is None:
        return name if isinstance(like, str) else EMPTY
    cls, function = _MODULES[name]
    if isinstance(like, str):
        return cls.__name__ if hasattr(nn, like) and like[0].isupper() else _cased(name, like or name)
    if isinstance(like.func if isinstance(like, functools.partial) else like, type):
        return cls
    return cls() if isinstance(like, nn.Module) else function if callable(like) else EMPTY
