"""Reads the arguments of constructors, and the fields of config classes."""

from __future__ import annotations

import ast
import copy
import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from pyref.base import vocabulary
from pyref.base.errors import guess
from pyref.subject.options import EMPTY

_ASKED_BY_NAME = ("d_model", "nhead", "dim_feedforward", "num_layers", "vocab_size", "context", "dropout")

_PLAIN = (int, float, str, list, torch.dtype)


def parameters_of(cls: Any) -> dict[str, inspect.Parameter]:
    """The named arguments of a constructor, with those that it hands on to a base class through **kwargs."""
    found: dict[str, inspect.Parameter] = {}
    for owner in getattr(cls, "__mro__", [cls]):
        if owner in (nn.Module, object) or (owner is not cls and "__init__" not in vars(owner)):
            continue
        is_module = isinstance(owner, type) and issubclass(owner, nn.Module)
        parameters = list(inspect.signature(_init(owner) if is_module else owner).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found.update({p.name: p for p in named[is_module:] if p.name not in found})
        if len(named) < len(parameters) and not is_module and owner is cls:
            found = {**_keywords_got(cls), **found}
        if len(named) == len(parameters) or found:
            return found
    return found or _keywords_read(cls)


def _keywords_got(cls: Any) -> dict[str, inspect.Parameter]:
    """The fields that a config takes as in kwargs.get("head_dim", 64). A computed default is None."""
    text = guess(inspect.getsource, cls.__init__) if not cls.__module__.startswith("transformers.") else None
    read = re.findall(r"""kwargs\.(?:get|pop)\(\s*["'](\w+)["'](?:,\s*([^,()]*)\))?""", text or "")
    kind = inspect.Parameter.KEYWORD_ONLY
    return {key: inspect.Parameter(key, kind, default=guess(ast.literal_eval, given)) for key, given in read}


def _init(cls: Any) -> Any:
    """The constructor as it was written, which a class decorator may have put inside another."""
    if not inspect.isfunction(cls.__init__) or cls.__init__.__name__ == "__init__":
        return cls.__init__
    inner = inspect.getclosurevars(cls.__init__).nonlocals.values()
    return next((f for f in inner if getattr(f, "__name__", "") == "__init__"), cls.__init__)


def _keywords_read(cls: Any) -> dict[str, inspect.Parameter]:
    """For a constructor that takes only **kwargs: the sizes that its code asks for by name."""
    code = getattr(cls.__init__, "__code__", None)
    if code is None or not code.co_flags & inspect.CO_VARKEYWORDS:
        return {}
    keys = [key for key in code.co_consts if isinstance(key, str) and key.isidentifier()]
    asked = [key for key in keys if vocabulary.meaning(key, keys) in _ASKED_BY_NAME]
    return {key: inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY) for key in asked}


def declared_class(parameter: inspect.Parameter, owner: Any) -> type | None:
    annotation = parameter.annotation
    if isinstance(annotation, str):
        annotation = getattr(inspect.getmodule(owner), annotation.strip("'\""), None)
    return annotation if isinstance(annotation, type) and annotation is not EMPTY else None


def fields_of(config: Any) -> dict[str, Any]:
    if isinstance(config, dict):
        items = [(key, value) for key, value in config.items() if isinstance(key, str)]
    else:
        items = [(name, inspect.getattr_static(config, name, None)) for name in dir(config)]
    return {k: v for k, v in items if not k.startswith("_") and isinstance(v, _PLAIN)}


def _has_width(names: Any) -> bool:
    return any(vocabulary.meaning(name, names) == "d_model" for name in names)


def is_config_class(cls: type) -> bool:
    if issubclass(cls, nn.Module) or cls.__module__.partition(".")[0] in ("builtins", "torch", "typing"):
        return False
    if is_of_transformers(cls):  # one of several parts may have its sizes further in
        return bool(vars(cls).get("model_type")) or _has_width(parameters_of(cls))
    try:
        return _has_width([*parameters_of(cls), *fields_of(cls)])
    except ValueError:  # a built-in type with no signature
        return False


def is_config_value(value: Any) -> bool:
    is_record = isinstance(value, dict) or type(value).__name__.endswith("Namespace")
    return is_record and _has_width(fields_of(value))


def indexes_config(cls: Any) -> bool:
    """Whether the constructor spells a size as a string, as in config["d_model"]."""
    constants = getattr(getattr(cls.__init__, "__code__", None), "co_consts", ())
    return _has_width([key for key in constants if isinstance(key, str)])


def foreignness(cls: Any) -> Callable[[type], tuple[int, int]]:
    """Ranks config classes for a module: one that shares its name's start, and then the fullest."""
    return lambda config: (
        -len(os.path.commonprefix([config.__name__, cls.__name__])),
        -len(parameters_of(config)),
    )


def is_of_transformers(cls: type) -> bool:
    return any(base.__module__ == "transformers.configuration_utils" for base in getattr(cls, "__mro__", ()))


def is_transformers_module(module: object) -> bool:
    return type(module).__module__.startswith("transformers.")


def with_defaults(given: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    return {**{name: p.default for name, p in parameters.items() if p.default is not EMPTY}, **given}


def replaced(config: Any, changed: dict[str, Any]) -> Any:
    if isinstance(config, dict):
        return type(config)({**config, **changed})
    if not changed:
        return config
    if dataclasses.is_dataclass(config) and not isinstance(config, type):
        settable = {field.name for field in dataclasses.fields(config) if field.init}
        if changed.keys() <= settable:
            return dataclasses.replace(config, **changed)
    config = copy.copy(config)
    for name, value in changed.items():
        object.__setattr__(config, name, value)
    return config


def set_inner_fields(config: Any, values: Mapping[str, Any]) -> set[str]:
    """Sets the fields of a config of transformers that lie further in, and returns their names."""
    found: set[str] = set()

    def visit(record: dict[str, Any], path: str) -> None:
        for key, value in record.items():
            names = [name for name in values if path and f"{path}.{key}".endswith(f".{name}")]
            if names and names[0] not in vars(config):
                record[key] = values[names[0]]
                found.update(names)
            elif isinstance(value, dict) or is_of_transformers(type(value)):
                visit(value if isinstance(value, dict) else vars(value), f"{path}.{key}")

    visit(vars(config), "")
    return found
