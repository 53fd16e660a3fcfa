"""A module that is already built, as the Python package hands one over. It keeps its sizes and options."""

from __future__ import annotations

import collections
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyref.base import vocabulary
from pyref.base.errors import Refusal
from pyref.subject import building, options
from pyref.subject.building import Recipe
from pyref.subject.signatures import fields_of, is_of_transformers, parameters_of

# The name, in a namespace, of the function that makes a new copy of the module.
_COPY = "__live__"
# Any usual name for one of these can mean nothing else.
_LIMITS = ("window", "score_cap", "logit_cap")
# An argument with one of these meanings is a claim, if the module has kept it.
_OF_ANY_PART = ("rope_base", "rope_fraction", "attention_scale", *_LIMITS)
_OF_THE_BLOCK = ("nhead", "norm_first", "causal", "activation", "batch_first")


@dataclasses.dataclass
class _Copying(Recipe):
    is_live = True

    def changed(self, settings: Mapping[str, Any], **named: Any) -> Recipe:
        return dataclasses.replace(self, namespace={**self.namespace, _COPY: _refuse})

    def build(self) -> nn.Module:
        module: nn.Module = self.namespace[_COPY]()
        for parameter in module.parameters():
            if not nn.parameter.is_lazy(parameter):
                parameter.requires_grad_(parameter.is_floating_point())
        self.claims, self._made = {}, []
        for part in module.modules():
            self._take_in(part, is_whole=part is module)
        return module

    def _take_in(self, part: nn.Module, is_whole: bool) -> None:
        for name, value in list(vars(part).items()):
            if isinstance(value, Tensor) and value.dtype is torch.float32:
                vars(part)[name] = value.to(torch.get_default_dtype())  # as the constructor would make it
            elif name == "config" and is_of_transformers(type(value)):
                self._made.append((value, type(value).__name__, {}))
                # Their other kernels need a GPU.
                if value._attn_implementation != "sdpa":
                    value._attn_implementation = "eager"
        for name, meaning, value in _arguments(part):
            if options.setting(meaning) in (_OF_ANY_PART + _OF_THE_BLOCK if is_whole else _OF_ANY_PART):
                self._claim(name, meaning, value, is_field=False, is_fixed=True)

    def spelled(self) -> str:
        return f"copies of a live {self.name}"


def _refuse() -> nn.Module:
    raise Refusal("a live module keeps its own settings")


def recipes(
    namespace: dict[str, Any], name: str, new: str | None, settings: Mapping[str, Any]
) -> Iterator[Recipe]:
    """The one way to make a live module, or the ways to build a class."""
    if _COPY not in namespace:
        yield from building.recipes(namespace, name, new, settings)
        return
    module = namespace[_COPY]()
    forward = inspect.unwrap(type(module).forward)
    scope = {**getattr(forward, "__globals__", {}), name: namespace[name], _COPY: namespace[_COPY]}
    usual = next(building.recipes(scope, name, name, {**settings, **_sizes(module)}))
    yield _Copying(scope, name, name, {}, usual.offered)


def _arguments(part: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """The arguments of the constructor that are still there as attributes, with their meanings."""
    parameters = parameters_of(type(part))
    plain = {m: value for name, value in vars(part).items() if (m := vocabulary.meaning(name, ())) in _LIMITS}
    for name, parameter in parameters.items():
        meaning = vocabulary.meaning(name, parameters)
        value = vars(part).get(name, plain.get(meaning or ""))
        # A scale that the constructor may have worked out is no claim: it could be the fault.
        is_derived = meaning == "attention_scale" and parameter.default is None
        if meaning and value is not None and not isinstance(value, Tensor) and not is_derived:
            yield name, meaning, value


def _sizes(module: nn.Module) -> dict[str, int]:
    """The sizes to call the module at. What it computes with is then observed."""
    configs = [vars(part)["config"] for part in module.modules() if "config" in vars(part)]
    stated: dict[Any, int] = {}
    for record in (*(fields_of(config) for config in configs[:1]), *map(vars, module.modules())):
        for name, value in record.items():
            if type(value) is int and value > 0:
                stated.setdefault(vocabulary.meaning(name, record), value)
    shapes = [p.shape for p in module.parameters() if not nn.parameter.is_lazy(p)]
    counts = collections.Counter(size for shape in shapes for size in shape if size > 1)
    width = next((size for size, _ in counts.most_common(1)), stated.get("d_model", 24))
    heads = stated.get("nhead") or max(1, width // stated.get("head_dim", width))
    return {"d_model": width, "nhead": heads}
