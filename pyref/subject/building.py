"""Works out a call of the class's constructor from the names of its arguments."""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from pyref.base import vocabulary
from pyref.base.errors import Refusal
from pyref.subject import options, signatures, sizing
from pyref.subject.instance import BUILT_FOR
from pyref.subject.options import EMPTY
from pyref.subject.signatures import indexes_config, is_config_class, is_of_transformers, parameters_of
from pyref.subject.tables import Tables

# The settings that are passed on where --new leaves them out.
_OPTIONS = (
    "num_kv_heads",
    "ratio",
    "activation",
    "batch_first",
    "bias",
    "causal",
    "dropout",
    "layer_norm_eps",
    "norm_first",
    "rope_base",
    "window",
)


@dataclasses.dataclass(frozen=True)
class Claim:
    """What one argument, or one field of a config, says that the class is."""

    name: str
    value: Any  # as config.json has it
    is_field: bool
    is_fixed: bool = False  # it is written into --new


@dataclasses.dataclass
class Recipe:
    """One way to build the class."""

    namespace: dict[str, Any]
    name: str
    new: str | None
    imposed: dict[str, Any]  # settings that replace a default
    offered: dict[str, Any]  # settings for arguments that have none
    own_config: bool = True  # whether a config found in the file may be the class's
    borrows_config: bool = True  # whether the reference's may be
    own_sizes: bool = False  # whether the class keeps its default sizes
    fills_none: bool = False  # whether a size whose default is None is given, and not left to the class
    activation_form: Any = options.ACTIVATION_FORMS[0]
    named: dict[str, Any] = dataclasses.field(default_factory=dict)  # values for single arguments
    aliased: dict[str, Any] = dataclasses.field(default_factory=dict)  # the same, by names in transformers
    lent_config: Any = None  # a reference's, for a class that takes a config and has none of its own
    tables: Tables | None = None  # what is known of those that forward takes: frequencies, or form too
    most_values: int | None = None  # what its constructor may allocate, in place of the usual budget
    is_sized_by_user: bool = False
    flag: str = "--"  # how the flags for this side begin
    is_live = False  # whether it copies a module that is already built
    # What the last build met: defaults and claims by setting, arguments that no setting reaches, its calls.
    defaults: dict[str, Any] = dataclasses.field(init=False, default_factory=dict)
    claims: dict[str, list[Claim]] = dataclasses.field(init=False, default_factory=dict)
    left_alone: list[str] = dataclasses.field(init=False, default_factory=list)
    # The arguments and fields that were met, and the values of those that no setting reaches.
    met: set[str] = dataclasses.field(init=False, default_factory=set)
    loose: dict[str, Any] = dataclasses.field(init=False, default_factory=dict)
    arguments: dict[str, Any] = dataclasses.field(init=False, default_factory=dict)  # the class's own
    is_lent: bool = dataclasses.field(init=False, default=False)  # it took the reference's config
    _overruled: dict[str, tuple[str, str]] = dataclasses.field(init=False, default_factory=dict)
    _made: list[tuple[Any, str, dict[str, Any]]] = dataclasses.field(init=False, default_factory=list)

    def changed(self, settings: Mapping[str, Any], **named: Any) -> Recipe:
        """The recipe with other settings, and with the sizes that follow from those."""
        values, offered = dict(settings), {**self.offered, **settings}
        if {"d_model", "nhead"} & values.keys():
            demanded = self.demanded()
            derived = {key: size for key, size in sizing.derived(offered).items() if key not in demanded}
            values = {**derived, **values}
        imposed, offered = {**self.imposed, **values}, {**offered, **values}
        return dataclasses.replace(self, imposed=imposed, offered=offered, named={**self.named, **named})

    def build(self) -> nn.Module:
        self.claims, self.left_alone, self._made, self.loose = {}, [], [], {}
        module = self.construct(self.namespace[self.name]) if self.new is None else self._evaluate(self.new)
        if not isinstance(module, nn.Module):
            raise Refusal(f"{self.new or self.name} gives a {type(module).__name__}, not an nn.Module")
        config = self.arguments.get("config")
        if signatures.is_transformers_module(module) and is_of_transformers(type(config)):
            vars(module).setdefault("config", config)  # most keep it, and it is looked for there
        return module

    def rotary(self) -> dict[str, float]:
        """What the last build's arguments say of RoPE, for a layer that is given its tables."""
        claimed = [key for key in ("rope_base", "rope_fraction") if key in self.claims]
        stated = {key: self.claims[key][0].value for key in claimed}
        for made, _, _ in self._made:
            nested = vars(made).get("rope_parameters") if is_of_transformers(type(made)) else None
            for name, value in (nested or {}).items():
                if (meaning := vocabulary.meaning(name, ())) in ("rope_base", "rope_fraction") and value:
                    stated[meaning] = value
        return stated

    def overruled(self, settings: Collection[str]) -> list[str]:
        """The arguments with these meanings that were not left at their defaults."""
        return [words for setting, words in self._overruled.values() if setting in settings]

    def spelled(self) -> str:
        """The call that the last build made."""
        if self.new is None:
            return self._spell(self._made[-1][0])
        used = [f"{name}={self.offered[name]!r}" for name in _names(self.new) if name in self.offered]
        used += [f"{k}={self._spell(v)}" for _, _, added in self._made for k, v in added.items()]
        return self.new + (f" with {', '.join(used)}" if used else "")

    def _spell(self, value: Any) -> str:
        for made, name, arguments in reversed(self._made):
            if made is value:
                return f"{name}({', '.join(f'{k}={self._spell(v)}' for k, v in arguments.items())})"
        if value is not None and type(value) is type(self.lent_config):
            is_candidate = self.flag == "--"
            return "the reference's config" if is_candidate else f"a miniature of {type(value).__name__}()"
        return getattr(value, "__name__", None) or repr(value)

    def _evaluate(self, expression: str) -> Any:
        """The settings that --new names are claims. So are the class's arguments, if it is one call."""
        for name in _names(expression):
            if name in self.offered:
                self._claim(name, name, self.offered[name], is_field=False)
        lent = {} if self.lent_config is None else {"config": copy.deepcopy(self.lent_config)}
        scope = {**lent, **self.namespace, **self.offered, **self.named}
        call, cls = ast.parse(expression.strip(), mode="eval").body, self.namespace[self.name]
        if not (isinstance(call, ast.Call) and getattr(call.func, "id", None) == self.name):
            return eval(expression, scope)

        def construct(*args: Any, **kwargs: Any) -> Any:
            parameters = parameters_of(cls)
            given, added = {**dict(zip(parameters, args)), **kwargs}, {}
            for name, parameter in parameters.items():
                meaning = vocabulary.meaning(name, parameters)
                if name in given and meaning:
                    self._claim(name, meaning, given[name], is_field=False, is_fixed=True)
                elif name not in given and options.setting(meaning) in _OPTIONS:
                    value = self.value(name, meaning, parameter.default, is_field=False)
                    added.update({} if value is parameter.default else {name: value})
            self.arguments = signatures.with_defaults({**given, **added}, parameters)
            self._made.append((cls(*args, **kwargs, **added), self.name, added))
            return self._made[-1][0]

        call.func = ast.copy_location(ast.Name("__construct__", ast.Load()), call.func)
        return eval(compile(ast.Expression(call), "--new", "eval"), {**scope, "__construct__": construct})

    def construct(self, cls: Any, outer: tuple[Any, ...] = ()) -> Any:
        parameters = parameters_of(cls)
        required = [name for name, p in parameters.items() if p.default is EMPTY]
        takes_parts = any(vocabulary.part(name) == "attention" for name in required)
        builds_config = isinstance(cls, type) and not issubclass(cls, nn.Module)
        passed = {}
        for name, parameter in parameters.items():
            meaning = vocabulary.meaning(name, parameters)
            declared = signatures.declared_class(parameter, cls)
            is_module = declared is not None and issubclass(declared, nn.Module) and meaning != "activation"
            is_part = is_module or (vocabulary.part(name) is not None and (takes_parts or meaning is None))
            is_config = meaning == "config" or (declared is not None and is_config_class(declared))
            if parameter.default is EMPTY and is_part:
                value = self._part(name, declared, (*outer, cls))
            elif is_config and (parameter.default is EMPTY or len(parameters) == 1):
                value = self._config(declared, parameter.default, (*outer, cls))
            elif is_of_transformers(cls) and builds_config and self._is_for_models(meaning, outer[-1]):
                value = parameter.default
            else:
                value = self.value(name, meaning, parameter.default, builds_config)
                if value is EMPTY and (builds_config or parameter.annotation in (bool, "bool")):
                    value = None  # nothing may read it, and whatever does will say so
            if value is EMPTY:
                raise Refusal(f"cannot tell what {cls.__name__}'s argument {name} should be")
            if parameter.kind is parameter.POSITIONAL_ONLY or value is not parameter.default:
                passed[name] = value
        by_place = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_ONLY]
        in_effect = {name: passed.get(name, p.default) for name, p in parameters.items()}
        passed.update(sizing.by_layer(in_effect, self.defaults))
        made = cls(*map(passed.get, by_place), **{k: v for k, v in passed.items() if k not in by_place})
        self._made.append((made, cls.__name__, passed))
        if cls is self.namespace[self.name]:
            self.arguments = signatures.with_defaults(passed, parameters)
        return made

    def _is_for_models(self, meaning: str | None, owner: Any) -> bool:
        """Whether a field can keep its default. A layer needs no fewer layers, whose kinds may be listed."""
        return meaning in ("num_layers", "vocab_size") and bool(re.search(r"(Layer|Block)$", owner.__name__))

    def value(self, name: str, meaning: str | None, default: Any, is_field: bool) -> Any:
        """What to pass for an argument with this meaning and this default."""
        self.met.add(name)
        if default is EMPTY and meaning is None and name not in self.named:
            meaning = vocabulary.loose_meaning(name)
        if meaning == "d_model" and type(default) is int and 0 < default < 4:
            meaning = None  # such as the channels of an image or a sound
        if meaning == "dtype" and (default is EMPTY or isinstance(default, torch.dtype)):
            return BUILT_FOR.get()
        # A cache needs to be told which layer is calling, and the reference needs to know RoPE's base.
        is_needed = default is EMPTY or (default is None and meaning in ("layer_index", "rope_base"))
        setting = options.setting(meaning)
        if setting in ("num_experts", "experts_per_token") and type(default) is int:
            is_needed = default > self.offered[setting]  # fewer will do, but a dense layer stays dense
        values = self.offered if is_needed else self.imposed
        is_derived = default is None and setting in sizing.derived(self.offered).keys() - self.demanded()
        is_filled = self.fills_none and setting in ("head_dim", "num_experts", "experts_per_token")
        if is_filled and default is None:
            values, is_derived = self.offered, False
        if setting and type(default) is int:
            self.defaults.setdefault(setting, default)
        value = EMPTY
        if name in self.named:
            value = self.named[name]
        elif (alias := vocabulary.alias(name)) in self.aliased and type(default) is not bool:
            value, meaning = self.aliased[str(alias)], None
        elif meaning and setting in values and not is_derived:
            like = self.activation_form if default is EMPTY and setting == "activation" else default
            value = options.write(meaning, values[setting], like)
        value = default if value is EMPTY else value
        if meaning in (None, "some_bias") or vocabulary.alias(name):
            self.loose[name] = value
        is_option = setting or (type(value) in (bool, functools.partial) and name in self.named)
        is_plain = type(value) in (bool, int, float, str, functools.partial)
        if default is not EMPTY and is_option and is_plain and value != default:
            words = f"{name}={value!r} in place of its default {default!r}"
            self._overruled[name] = setting or "switch", words
        if meaning and is_derived:
            self._claim(name, meaning, self.offered[meaning], is_field)
        elif meaning in (None, "drop_path") or not self._claim(name, str(meaning), value, is_field):
            self.left_alone += [name] if value is default and not is_field else []
        return value

    def _claim(self, name: str, meaning: str, argument: Any, is_field: bool, is_fixed: bool = False) -> bool:
        value = options.read(meaning, argument)
        if value is None and meaning == "activation" and argument is not None and argument is not EMPTY:
            value = "other"
        if value is not None:
            claims = self.claims.setdefault(options.setting(meaning) or meaning, [])
            others = [c for c in claims if (c.name, c.is_field, c.is_fixed) != (name, is_field, is_fixed)]
            claims[:] = [*others, Claim(name, value, is_field, is_fixed)]
        return value is not None

    def demanded(self) -> set[str]:
        """The derived sizes that differ from what the class would derive."""
        return {key for key, value in sizing.derived(self.offered).items() if self.offered[key] != value}

    def _part(self, name: str, declared: type | None, outer: tuple[Any, ...]) -> Any:
        """Builds a submodule that the constructor wants, if only one class in the file can be meant."""
        kind = vocabulary.part(name)
        if declared is not None and declared is not nn.Module:
            return self.construct(declared, outer)
        if kind == "norm":
            return nn.LayerNorm(self.offered["d_model"])
        modules = [cls for cls in self._classes() if issubclass(cls, nn.Module) and cls not in outer]
        classes = [cls for cls in modules if vocabulary.part(cls.__name__) == kind]
        if kind == "layer":
            classes = [cls for cls in classes if cls.__name__.startswith(outer[-1].__name__)] or classes
        return self.construct(classes[0], outer) if kind and len(classes) == 1 else EMPTY

    def _classes(self) -> list[type]:
        return list(dict.fromkeys(value for value in self.namespace.values() if isinstance(value, type)))

    def _config(self, declared: type | None, default: Any, outer: tuple[Any, ...]) -> Any:
        """The file's own config with our sizes in it; failing that, one that answers to any usual name."""
        if default is not EMPTY and default is not None:
            return self._resized(default)
        cls = self.config_class(outer[-1])
        if self.lent_config is not None and type(self.lent_config) in (declared, cls):
            return self._lent()
        if cls:
            return self._resized(self.construct(cls, outer))
        values = [value for name, value in self.namespace.items() if not name.startswith("__")]
        own = list(filter(signatures.is_config_value, values))
        own = [value for value in own if isinstance(value, dict) or not indexes_config(outer[-1])]
        return self._resized(own[0]) if own and self.own_config else self._any_config()

    def config_class(self, owner: Any) -> type | None:
        """The one that a class declares, or else the likeliest in its file."""
        declared = [signatures.declared_class(p, owner) for p in parameters_of(owner).values()]
        for cls in (*declared, getattr(owner, "config_class", None)):
            if isinstance(cls, type) and is_config_class(cls):
                return cls
        takes_one = any(vocabulary.meaning(name, ()) == "config" for name in parameters_of(owner))
        if not takes_one or not self.own_config or indexes_config(owner):
            return None
        # Of several, a base class has the fields that all share and a subclass has the rest.
        configs = filter(is_config_class, self._classes())
        return min(configs, key=signatures.foreignness(owner), default=None)

    def _lent(self) -> Any:
        self.is_lent = True
        return copy.deepcopy(self.lent_config)

    def takes(self, setting: str) -> bool:
        """Whether the class would be built with another value of a setting."""
        return self.is_lent or any(not claim.is_fixed for claim in self.claims.get(setting, ()))

    def _any_config(self) -> Any:
        may_borrow = self.lent_config is not None and self.borrows_config
        if may_borrow and not indexes_config(self.namespace[self.name]):
            return self._lent()
        read: dict[str, Any] = {}
        config = AnyConfig(self, read)
        self._made.append((config, "config", read))
        return config

    def _resized(self, config: Any) -> Any:
        """Sets the fields that a config's constructor does not reach, such as class attributes."""
        if is_of_transformers(type(config)):
            self.met |= signatures.set_inner_fields(config, self.named)
            # A model would choose this for its layers. Its special tokens may lie past a small vocabulary.
            config._attn_implementation = "eager"
            if (vars(config).get("pad_token_id") or 0) >= vars(config).get("vocab_size", math.inf):
                config.pad_token_id = None
            return config
        fields = signatures.fields_of(config)
        changed = {}
        # A scale was worked out from the sizes as they are.
        if not any("scale" in name.lower() and type(value) is float for name, value in fields.items()):
            values = {k: self.value(k, vocabulary.meaning(k, fields), v, True) for k, v in fields.items()}
            values.update(sizing.by_layer(values, self.defaults))
            changed = {name: value for name, value in values.items() if value != fields[name]}
        passed = next((arguments for made, _, arguments in self._made if made is config), {})
        resized = signatures.replaced(config, changed)
        self._made.append((resized, type(config).__name__, {**passed, **changed}))
        return resized


class AnyConfig:
    """A config for a file that defines none: it has every field whose name is a usual one."""

    def __init__(self, recipe: Recipe, read: dict[str, Any]) -> None:
        self._recipe, self._read = recipe, read

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._read:
            meaning = vocabulary.meaning(name, [*self._read, name])
            value = self._recipe.value(name, meaning, default, is_field=True)
            if value is default:
                return default
            self._read[name] = value
        return self._read[name]

    def __getattr__(self, name: str) -> Any:
        value = EMPTY if name.startswith("_") else self.get(name, EMPTY)
        if value is EMPTY:
            raise AttributeError(f"cannot tell what the config's field {name} should be")
        return value

    __getitem__ = __getattr__

    def to_dict(self) -> dict[str, Any]:
        return dict(self._read)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None


def recipes(
    namespace: dict[str, Any], name: str, new: str | None, settings: Mapping[str, Any]
) -> Iterator[Recipe]:
    """Ways to build the class, smallest first. The later ones serve classes with a size written into them."""
    if not callable(namespace.get(name)):
        modules = [k for k, v in namespace.items() if isinstance(v, type) and issubclass(v, nn.Module)]
        raise Refusal(f"the file has no class {name}. Its modules are: {', '.join(modules) or 'none'}")
    floats = {k: float(settings[k]) for k in ("dropout", "layer_norm_eps", "rope_base") if k in settings}
    always = {"dropout": 0.1, "device": "cpu", **settings, **floats}

    def sized(sizes: Mapping[str, int], **how: Any) -> Recipe:
        imposed = {**sizing.fitted(sizes, settings), **always}
        return Recipe(namespace, name, new, imposed, {**sizing.FALLBACKS, **imposed}, **how)

    parameters = parameters_of(namespace[name])
    required = [vocabulary.meaning(key, parameters) for key, p in parameters.items() if p.default is EMPTY]
    forms = options.ACTIVATION_FORMS if "activation" in required else options.ACTIVATION_FORMS[:1]
    for sizes, form in itertools.product(sizing.candidates(namespace), forms):
        yield sized(sizes, activation_form=form, is_sized_by_user="d_model" in settings)
    yield sized(sizing.SMALL, fills_none=True)
    yield dataclasses.replace(sized(sizing.USUAL, own_sizes=True), imposed=always)
    for borrows in (True, False):
        yield sized(sizing.SMALL, own_config=False, borrows_config=borrows)


def _names(expression: str) -> list[str]:
    tree = ast.parse(expression.strip(), mode="eval")
    return list(dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name)))
