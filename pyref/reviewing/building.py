"""Works out a call of the class's constructor from the names of its arguments."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import nn

from reviewing import CannotInfer, vocabulary

_EMPTY = inspect.Parameter.empty

# Small, so that a review is quick; all different, so that no two axes can be taken for each other.
_SMALL = {"d_model": 24, "nhead": 6, "dim_feedforward": 52}
_LARGER = {"d_model": 128, "nhead": 8, "dim_feedforward": 208}
_USUAL = {"d_model": 768, "nhead": 12, "dim_feedforward": 3072}
_MODEL = {"num_layers": 2, "vocab_size": 37, "context": 160}

# Other settings whose values advice spells out.
_SHOWN = (*_MODEL, "dropout", "device", "head_dim", "layer_norm_eps")

# For arguments that have no default and that --set does not give.
_FALLBACKS = {
    "activation": "gelu",
    "batch_first": True,
    "bias": True,
    "causal": False,
    "drop_path": 0.0,
    "final_norm": True,
    "layer_index": 0,
    "layer_norm_eps": 1e-5,
    "norm_first": True,
    "ratio": 4,
    "rope_base": 10000.0,
    "tie_weights": False,
}


@dataclasses.dataclass
class Recipe:
    """One way to build the class."""

    namespace: dict[str, Any]
    name: str
    new: str | None
    imposed: dict[str, Any]  # settings that replace a default
    offered: dict[str, Any]  # settings for arguments that have none
    own_config: bool = True  # whether a config found in the file may be the class's
    given: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that the constructor took

    def build(self) -> nn.Module:
        if self.new is None:
            module = self._construct(self.namespace[self.name], ())
        else:
            module = eval(self.new, {**self.namespace, **self.offered})
        if not isinstance(module, nn.Module):
            raise CannotInfer(f"{self.new or self.name} gives a {type(module).__name__}, not an nn.Module")
        return module

    def advice(self) -> str:
        """A --new for the user to complete."""
        arguments = []
        parameters = _parameters(self.namespace[self.name])
        for name, parameter in parameters.items():
            meaning = vocabulary.meaning(name, parameters)
            if meaning in _SMALL:
                arguments.append(f"{name}={meaning}")
            elif parameter.default is _EMPTY:
                arguments.append(
                    f"{name}={json.dumps(self.offered[meaning]) if meaning in _SHOWN else '...'}"
                )
        return f"--new '{self.name}({', '.join(arguments)})'"

    def _construct(self, cls: Any, outer: tuple[Any, ...]) -> Any:
        parameters = _parameters(cls)
        takes_parts = any(
            vocabulary.part(name) == "attention" and p.default is _EMPTY for name, p in parameters.items()
        )
        args, kwargs = [], {}
        for name, parameter in parameters.items():
            meaning = vocabulary.meaning(name, parameters)
            declared = self._declared_class(parameter.annotation, cls)
            is_module = declared is not None and issubclass(declared, nn.Module)
            is_part = is_module or (vocabulary.part(name) is not None and (takes_parts or meaning is None))
            is_config = meaning == "config" or (declared is not None and _is_config_class(declared))
            if parameter.default is _EMPTY and is_part:
                value = self._part(name, declared, (*outer, cls))
            elif is_config and (parameter.default is _EMPTY or len(parameters) == 1):
                value = self._config(declared, parameter.default, (*outer, cls))
            else:
                value = self.value(meaning, parameter.default)
            if value is _EMPTY:
                raise CannotInfer(f"cannot tell what {cls.__name__}'s argument {name} should be")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(value)
            elif value is not parameter.default:
                kwargs[name] = value
        return cls(*args, **kwargs)

    def value(self, meaning: str | None, default: Any) -> Any:
        """What to pass for an argument with this meaning and this default."""
        values = self.offered if default is _EMPTY else self.imposed
        if meaning is None or meaning not in values:
            return default
        value = values[meaning]
        if meaning == "activation":
            return _activation_like(value, default)
        if default is None and meaning in ("head_dim", "num_kv_heads") and meaning not in self.demanded():
            return default  # the class derives it
        if default is not _EMPTY and default is not None and not _same_kind(default, value):
            return default
        self.given[meaning] = value
        return value

    def demanded(self) -> set[str]:
        """The derived sizes that differ from what the class would derive."""
        heads = self.offered["nhead"]
        derived = {"head_dim": self.offered["d_model"] // heads, "num_kv_heads": heads}
        return {key for key, value in derived.items() if self.offered[key] != value}

    def _declared_class(self, annotation: Any, owner: Any) -> type | None:
        if isinstance(annotation, str):
            annotation = getattr(inspect.getmodule(owner), annotation.strip("'\""), None)
        return annotation if isinstance(annotation, type) and annotation is not _EMPTY else None

    def _part(self, name: str, declared: type | None, outer: tuple[Any, ...]) -> Any:
        """Builds a submodule that the constructor wants, if only one class in the file can be meant."""
        kind = vocabulary.part(name)
        if declared is not None and declared is not nn.Module:
            return self._construct(declared, outer)
        if kind == "norm":
            return nn.LayerNorm(self.offered["d_model"])
        classes = [
            cls
            for cls in self._classes()
            if issubclass(cls, nn.Module) and cls not in outer and vocabulary.part(cls.__name__) == kind
        ]
        if kind == "layer":
            classes = [cls for cls in classes if cls.__name__.startswith(outer[-1].__name__)] or classes
        return self._construct(classes[0], outer) if kind and len(classes) == 1 else _EMPTY

    def _classes(self) -> list[type]:
        return list(dict.fromkeys(value for value in self.namespace.values() if isinstance(value, type)))

    def _config(self, declared: type | None, default: Any, outer: tuple[Any, ...]) -> Any:
        """The file's own config with our sizes in it; failing that, one that answers to any usual name."""
        if default is not _EMPTY and default is not None:
            return self._resized(default)
        named = getattr(outer[-1], "config_class", None)
        for cls in (declared, named):
            if isinstance(cls, type) and _is_config_class(cls):
                return self._resized(self._construct(cls, outer))
        if not self.own_config:
            return _AnyConfig(self)
        own = [v for k, v in self.namespace.items() if not k.startswith("__") and _is_config_value(v)]
        if _indexes_config(outer[-1]):
            own = [value for value in own if isinstance(value, dict)]
        elif classes := [cls for cls in self._classes() if _is_config_class(cls)]:
            # Of several, a base class has the fields that all share and a subclass has the rest.
            return self._resized(self._construct(min(classes, key=_foreignness(outer[-1])), outer))
        return self._resized(own[0]) if own else _AnyConfig(self)

    def _resized(self, config: Any) -> Any:
        """Sets the fields that a config's constructor does not reach, such as class attributes."""
        fields = _fields(config)
        values = {name: self.value(vocabulary.meaning(name, fields), old) for name, old in fields.items()}
        changed = {name: value for name, value in values.items() if value != fields[name]}
        if any("scale" in name.lower() and type(value) is float for name, value in fields.items()):
            return config  # that was worked out from the sizes as they are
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


class _AnyConfig:
    """A config for a file that defines none: it has every field whose name is a usual one."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._read: dict[str, Any] = {}

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._read:
            value = self._recipe.value(vocabulary.meaning(name, self._read), default)
            if value is default:
                return default
            self._read[name] = value
        return self._read[name]

    def __getattr__(self, name: str) -> Any:
        value = _EMPTY if name.startswith("_") else self.get(name, _EMPTY)
        if value is _EMPTY:
            raise AttributeError(f"cannot tell what the config's field {name} should be")
        return value

    __getitem__ = __getattr__

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None


def recipes(
    namespace: dict[str, Any], name: str, new: str | None, settings: Mapping[str, Any]
) -> Iterator[Recipe]:
    """Ways to build the class, smallest first. The later ones serve classes with a size written into them."""
    if not callable(namespace.get(name)):
        modules = [k for k, v in namespace.items() if isinstance(v, type) and issubclass(v, nn.Module)]
        raise CannotInfer(f"the file has no class {name}. Its modules are: {', '.join(modules) or 'none'}")
    constants: dict[Any, int] = {
        meaning: value
        for key, value in namespace.items()
        if type(value) is int and (meaning := vocabulary.meaning(key, namespace)) in _SMALL and len(key) > 1
    }
    floats = {
        key: float(settings[key]) for key in ("dropout", "layer_norm_eps", "rope_base") if key in settings
    }
    always = {"dropout": 0.1, "device": "cpu", **settings, **floats}
    if "rope" in settings:
        always.setdefault("rope_base", _FALLBACKS["rope_base"])
    candidates = [_SMALL, _LARGER]
    if constants:  # other constants may be derived from these, so they come first if they are small enough
        candidates.insert(constants.get("d_model", 0) > _LARGER["d_model"], {**_SMALL, **constants})
    for sizes in candidates:
        imposed = {**_sizes(sizes, settings), **always}
        yield Recipe(namespace, name, new, imposed, {**_FALLBACKS, **imposed})
    yield Recipe(namespace, name, new, always, {**_FALLBACKS, **_sizes(_USUAL, settings), **always})
    imposed = {**_sizes(_SMALL, settings), **always}
    yield Recipe(namespace, name, new, imposed, {**_FALLBACKS, **imposed}, own_config=False)


def _sizes(base: Mapping[Any, int], settings: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {**_MODEL, **base, **settings}
    if "d_model" not in settings and sizes["d_model"] % sizes["nhead"] and "nhead" in settings:
        sizes["d_model"] = 4 * sizes["nhead"]
    if "nhead" not in settings:
        groups = settings.get("num_kv_heads", 1)
        fitting = [n for n in (sizes["nhead"], 4, 8, 12, 2, 3, 5) if sizes["d_model"] % n == 0 == n % groups]
        sizes["nhead"] = fitting[0] if fitting else groups
    if "context" not in settings:
        sizes["context"] = max(sizes["context"], settings.get("seq", 0))
    return {"head_dim": sizes["d_model"] // sizes["nhead"], "num_kv_heads": sizes["nhead"], **sizes}


def _parameters(cls: Any) -> dict[str, inspect.Parameter]:
    """The named arguments of a constructor, with those that it hands on to a base class through **kwargs."""
    found: dict[str, inspect.Parameter] = {}
    for owner in getattr(cls, "__mro__", [cls]):
        if owner in (nn.Module, object) or (owner is not cls and "__init__" not in vars(owner)):
            continue
        is_module = isinstance(owner, type) and issubclass(owner, nn.Module)
        parameters = list(inspect.signature(owner.__init__ if is_module else owner).parameters.values())
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found.update({p.name: p for p in named[is_module:] if p.name not in found})
        if len(named) == len(parameters) or found:
            return found
    return found or _keywords_read(cls)


def _keywords_read(cls: Any) -> dict[str, inspect.Parameter]:
    """For a constructor that takes only **kwargs: the sizes that its code asks for by name."""
    code = getattr(cls.__init__, "__code__", None)
    if code is None or not code.co_flags & inspect.CO_VARKEYWORDS:
        return {}
    keys = [key for key in code.co_consts if isinstance(key, str) and key.isidentifier()]
    return {
        key: inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY)
        for key in keys
        if vocabulary.meaning(key, keys) in (*_SMALL, *_MODEL, "dropout")
    }


def _same_kind(default: Any, value: Any) -> bool:
    if isinstance(default, bool) or isinstance(value, bool):
        return isinstance(default, bool) and isinstance(value, bool)
    if isinstance(value, float):
        return isinstance(default, (int, float))
    return isinstance(default, type(value))


def _activation_like(name: str, default: Any) -> Any:
    """The activation in the form that the default has: a string, a class, a module or a function."""
    if default is _EMPTY or isinstance(default, str):
        return name
    if name not in ("relu", "gelu") or default is None:
        return default
    cls, function = (nn.ReLU, F.relu) if name == "relu" else (nn.GELU, F.gelu)
    if isinstance(default, type):
        return cls
    return cls() if isinstance(default, nn.Module) else function


def _fields(config: Any) -> dict[str, Any]:
    if isinstance(config, dict):
        items = [(key, value) for key, value in config.items() if isinstance(key, str)]
    else:
        items = [(name, inspect.getattr_static(config, name, None)) for name in dir(config)]
    return {k: v for k, v in items if not k.startswith("_") and isinstance(v, (int, float, str))}


def _has_width(names: Any) -> bool:
    return any(vocabulary.meaning(name, names) == "d_model" for name in names)


def _is_config_class(cls: type) -> bool:
    if issubclass(cls, nn.Module) or cls.__module__.partition(".")[0] in ("builtins", "torch", "typing"):
        return False
    try:
        return _has_width([*_parameters(cls), *_fields(cls)])
    except ValueError:  # a built-in type with no signature
        return False


def _is_config_value(value: Any) -> bool:
    is_record = isinstance(value, dict) or type(value).__name__.endswith("Namespace")
    return is_record and _has_width(_fields(value))


def _indexes_config(cls: Any) -> bool:
    """Whether the constructor spells a size as a string, as in config["d_model"]."""
    constants = getattr(getattr(cls.__init__, "__code__", None), "co_consts", ())
    return _has_width([key for key in constants if isinstance(key, str)])


def _foreignness(cls: Any) -> Callable[[type], tuple[bool, int]]:
    """Ranks config classes for a module: one that shares its name's start, and then the fullest."""
    return lambda config: (config.__name__[:3] != cls.__name__[:3], -len(_parameters(config)))
