"""Lines up the sizes of two classes. Names have proposed them, and the weights' shapes decide."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from pyref.against.cases import sides
from pyref.against.cases.sides import stated
from pyref.against.cases.subject import Subject
from pyref.against.trace.tape import weights_of
from pyref.base.errors import attempt, guess
from pyref.subject import discovery
from pyref.subject.building import Recipe
from pyref.subject.options import EMPTY

Shapes = collections.Counter[tuple[int, ...]]
# What stands in for a required size until shapes have decided it.
_ANY_SIZE = 8


def _shapes(module: nn.Module) -> Shapes:
    return collections.Counter(tuple(sorted(n for n in p.shape if n > 1)) for p in module.parameters())


def _built(recipe: Recipe) -> Shapes | None:
    with torch.device("meta"):
        built = attempt(recipe.build)
    if isinstance(built, RuntimeError):
        return guess(lambda: _shapes(discovery.build(recipe, torch.float32).module))  # it needs values
    return None if isinstance(built, Exception) else guess(_shapes, built)


def _total(shapes: Shapes) -> int:
    return sum(torch.Size(shape).numel() * count for shape, count in shapes.items())


def leading(recipe: Recipe, reference: Subject) -> Recipe:
    """Gives a candidate's arguments of unknown meaning the values at which it has the reference's weights."""
    wanted = _shapes(reference.module)
    shapes, guessed = _built(recipe), []
    while shapes is None and (unknown := [k for k, v in recipe.loose.items() if v is EMPTY]):
        guessed += unknown
        recipe = recipe.changed({}, **dict.fromkeys(unknown, _ANY_SIZE))
        shapes = _built(recipe)

    def misfit(found: Shapes) -> tuple[int, int]:
        return abs(_total(found) - _total(wanted)), _total(wanted - found)

    numbers = {value for value in sides.fields(reference).values() if type(value) is int}
    sizes = sorted(numbers.union(*wanted))
    for name, value in [*recipe.loose.items()] * 2 if shapes else ():
        for other in _others(recipe, name, value, sizes) if shapes and misfit(shapes)[0] else ():
            found = _built(recipe.changed({}, **{name: other})) if shapes and misfit(shapes)[0] else None
            if not shapes or not found:
                continue
            (apart, unlike), (_, unlike_before) = misfit(found), misfit(shapes)
            # A total can come nearer by chance, so some shape must come right too, and none go wrong.
            if (apart == 0 or unlike < unlike_before) and not (shapes & wanted) - found:
                recipe, shapes = recipe.changed({}, **{name: other}), found
    # A guess that no shape confirms could be anything, such as a count of heads.
    doubled = {name: _built(recipe.changed({}, **{name: 2 * recipe.named[name]})) for name in guessed}
    idle = [name for name, found in doubled.items() if found == shapes]
    recipe.named = {name: value for name, value in recipe.named.items() if name not in idle}
    return _with_eps(recipe)


def _with_eps(recipe: Recipe) -> Recipe:
    """An image model takes its eps inside a class of norm."""
    eps = recipe.imposed.get("layer_norm_eps")
    with torch.device("meta"):
        module = guess(recipe.build) if eps and "norm_layer" in recipe.loose else None
    norms = [part for part in module.modules() if isinstance(part, nn.LayerNorm)] if module else []
    if not eps or not norms or norms[0].eps == eps:
        return recipe
    return recipe.changed({}, norm_layer=functools.partial(type(norms[0]), eps=eps))


def _others(recipe: Recipe, name: str, value: Any, sizes: list[int]) -> Iterator[Any]:
    if type(value) is bool:
        yield not value
    elif value is None or type(value) is int:
        now = _built(recipe)
        if _built(recipe.changed({}, **{name: 2 * (value or _ANY_SIZE)})) not in (now, None):
            yield from (size for size in sizes if 1 < size < 1 << 14)


def following(reference: Subject, candidate: Subject, free: set[str]) -> dict[str, Any]:
    """The sizes that the reference must take from a candidate which has them written in, or derives them."""
    if not reference.recipe or not candidate.recipe:
        return {}
    recipe, its, theirs = reference.recipe, stated(candidate), stated(reference)
    free = (free & recipe.claims.keys()) - candidate.recipe.claims.keys()
    written = free & its.keys() & {"d_model", "nhead"}
    sizes = {key: its[key] for key in written if its[key] != theirs.get(key)}
    if "nhead" in sizes and "num_kv_heads" in recipe.claims:
        sizes["num_kv_heads"] = its.get("num_kv_heads", sizes["nhead"])

    def count(changes: Mapping[str, Any]) -> int | None:
        with torch.device("meta"):
            return guess(lambda: _count(recipe.changed({**sizes, **changes}).build(), fixed))

    fixed = [reference.module.get_parameter(name).shape for name in reference.fixed_tables]
    wanted, base = _count(candidate.module, fixed), count({})
    if base is None or base == wanted:
        return sizes
    lengths = {size for weight in weights_of(candidate.module).values() for size in weight.shape}
    lengths |= {size // 2 for size in lengths if size % 2 == 0}
    heads = sizes.get("nhead", recipe.offered["nhead"])
    choices = {
        "num_kv_heads": [n for n in range(1, heads + 1) if heads % n == 0],
        "num_layers": range(1, 13),
        "num_experts": range(2, 17),
        "head_dim": [size // heads for size in lengths if size % heads == 0],
        **dict.fromkeys(("dim_feedforward", "vocab_size", "context"), sorted(lengths)),
    }
    # Each size is taken to add parameters by itself. The nearest few guesses are then built.
    gains = [
        [({}, 0), *(({key: n}, total - base) for n in values if (total := count({key: n})) and total != base)]
        for key, values in choices.items()
        if key in free
    ]
    guesses = []
    for picks in itertools.product(*gains):
        if sum(bool(change) for change, _ in picks) < 4:
            distance = abs(base + sum(gain for _, gain in picks) - wanted)
            guesses.append((distance, {key: n for change, _ in picks for key, n in change.items()}))
    nearest = [changes for _, changes in sorted(guesses, key=lambda near: (near[0], len(near[1])))[:40]]
    # One more changed size must make up for more than a few missing biases would.
    slack = wanted // 200

    def misfit(changes: dict[str, Any]) -> tuple[int, int]:
        """Two totals can be equal by chance, and then the shapes decide."""
        shapes = _built(recipe.changed({**sizes, **changes})) or Shapes()
        return abs((count(changes) or 0) - wanted) + slack * len(changes), _total(shapes - own_shapes)

    own_shapes = _shapes(candidate.module)
    best = min([{}, *nearest], key=misfit)
    return {**sizes, **best}


def _count(module: nn.Module, without: list[torch.Size]) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.shape not in without)
