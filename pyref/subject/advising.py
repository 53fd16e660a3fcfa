"""Writes a --new and a --call for the user to complete. As they stand they would repeat what was tried."""

from __future__ import annotations

from typing import Any

from pyref.base import vocabulary
from pyref.subject import sizing
from pyref.subject.building import Recipe
from pyref.subject.calling import Call
from pyref.subject.options import EMPTY
from pyref.subject.signatures import declared_class, parameters_of

# The settings, other than the sizes, whose values are spelled out.
_SHOWN = (*sizing.MODEL, "dropout", "device", "head_dim", "layer_norm_eps")


def side(recipe: Recipe) -> str:
    return recipe.name if recipe.flag == "--" else f"the reference {recipe.name}"


def advice(recipe: Recipe, call: Call | None) -> str:
    """The flags that could help, and have not been given."""
    text = ""
    if call and call.expression is None:
        flag = f"{recipe.flag}call '{_call(call)}'"
        text += f"\nTo say how to call it with block, x, memory and mask, complete {flag}"
    if recipe.new is None:
        new = _filled_in(recipe, recipe.namespace[recipe.name])
        new = new if "..." in new else f"{new[:-1]}, ...)".replace("(, ", "(")
        flag = f"{recipe.flag}new '{new}'"
        text += f"\nTo say how to build it from d_model, nhead and dim_feedforward, complete {flag}"
    return text


def _call(call: Call) -> str:
    spelled = {"input": "x", "memory": "memory", "mask": "mask"}
    shown = [a for a in call.arguments if a.required or a.role in spelled]
    masks = iter(["mask", *(f"mask{number}" for number in range(2, len(shown) + 1))])
    values = [next(masks) if a.role == "mask" else spelled.get(a.role, "...") for a in shown]
    arguments = [v if a.positional else f"{a.name}={v}" for a, v in zip(shown, values)]
    return f"block({', '.join(arguments if '...' in values else [*arguments, '...'])})"


def _filled_in(recipe: Recipe, cls: Any) -> str:
    """A call with what is known of its sizes and its required arguments, and ... for the rest."""
    arguments, parameters = [], parameters_of(cls)
    config = recipe.config_class(cls) if cls is recipe.namespace[recipe.name] else None
    for name, parameter in parameters.items():
        meaning = vocabulary.meaning(name, parameters)
        if config and (meaning == "config" or declared_class(parameter, cls) is config):
            arguments.append(f"{name}={_filled_in(recipe, config)}")
        elif meaning in sizing.SMALL:
            arguments.append(f"{name}={meaning}")
        elif parameter.default is EMPTY:
            value = recipe.named.get(name, recipe.offered[meaning] if meaning in _SHOWN else ...)
            arguments.append(f"{name}={value!r}".replace("'", '"').replace("Ellipsis", "..."))
    return f"{getattr(cls, '__name__', recipe.name)}({', '.join(arguments)})"
