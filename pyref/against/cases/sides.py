"""Builds a reference and a candidate class to the same sizes and options."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyref.against.cases import models
from pyref.against.cases.subject import Subject
from pyref.against.trace.tape import weights_of
from pyref.base import vocabulary
from pyref.base.errors import guess
from pyref.subject import discovery, live, options, signatures
from pyref.subject.building import Recipe
from pyref.subject.calling import Call
from pyref.subject.instance import Instance
from pyref.subject.runnable import Runnable

SIZES = (
    *(
        "d_model",
        "nhead",
        "num_kv_heads",
        "head_dim",
        "dim_feedforward",
        "num_layers",
        "vocab_size",
        "context",
    ),
    *("num_experts", "experts_per_token"),
)
# A port is told these, as it would be from a checkpoint's config.
OPTIONS = (
    *("layer_norm_eps", "rope_base", "rope_fraction", "window", "score_cap", "logit_cap", "attention_scale"),
    *("relative_distance", "activation", "norm_first", "bias", "tie_weights", "routing"),
)


@dataclasses.dataclass(frozen=True)
class Side:
    """A class, and what the user said of how to build and call it."""

    name: str
    new: str | None
    call: str | None
    load: Callable[[], dict[str, Any]]

    @functools.cached_property
    def namespace(self) -> dict[str, Any]:
        """Its file is run only now, so a candidate's does not run until the reference has been looked at."""
        return self.load()

    def recipes(self, sizes: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[Recipe]:
        """Ways to build it at these sizes, and then at its own."""
        for imposed in ({**sizes, **settings}, settings):
            yield from live.recipes(self.namespace, self.name, self.new, imposed)

    def subject(
        self,
        recipe: Recipe,
        settings: Mapping[str, Any],
        like: Subject | None,
        is_plain: bool,
        owed: Collection[str] | None = None,
    ) -> Subject:
        """`like` is another build of the class. A plain subject is called by its arguments' names alone."""
        instance = discovery.build(recipe, torch.float32)
        call = Call((), self.call and compile(self.call.strip(), "--call", "eval"), self.namespace)
        recipe.tables = recipe.tables or models.tables_of(instance.module)
        found = None
        if like and like.runnable:
            found = _resized(like.runnable, recipe, instance)
        elif not like and not is_plain and (self.call or not models.is_model(instance.module)):
            found = discovery.runnable(recipe, instance, self.call, settings, owed)
            if signatures.is_transformers_module(instance.module):
                for mask in found.masks:  # other shapes broadcast too, but a model gives its layers four axes
                    mask.forms.sort(key=lambda form: len(form.shape) != 4)
        built = dataclasses.replace(recipe)  # later builds must not disturb what this one claimed
        subject = Subject(
            self.name, lambda _: built.build(), instance, found.trial.call if found else call, found
        )
        subject.recipe = recipe
        return subject


def _resized(found: Runnable, recipe: Recipe, instance: Instance) -> Runnable:
    old, new = found.recipe.offered, recipe.offered
    width = found.trial.width and (
        new["d_model"] if found.trial.width == old["d_model"] else found.trial.width
    )
    heads = new["nhead"] if "nhead" in recipe.claims else found.trial.heads
    trial = dataclasses.replace(found.trial, instance=instance, width=width, heads=heads)
    if recipe.tables and trial.tables.packing:
        form = dataclasses.replace(trial.tables, rates=recipe.tables.rates, gain=recipe.tables.gain)
        trial = dataclasses.replace(trial, tables=form)
    only, longest = found.lengths
    longest = new["context"] if longest and "context" in recipe.claims else longest
    return dataclasses.replace(found, recipe=recipe, trial=trial, lengths=(only, longest))


def fields(subject: Subject) -> dict[str, Any]:
    """The fields of a module's config, and the arguments of its constructor, as far as JSON can hold them."""
    config = models.config_of(subject.module)
    arguments = {
        name: _plain(value) for name, value in (subject.recipe.arguments if subject.recipe else {}).items()
    }
    records = [
        value for value in arguments.values() if isinstance(value, dict) and signatures.is_config_value(value)
    ]
    found = models.fields(config) if config is not None else records[0] if records else {}
    return found if models.is_model(subject.module) else {**found, **arguments}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "to_json_string"):
        return models.fields(value)
    if callable(value) or isinstance(value, (Tensor, torch.dtype, torch.device)):
        return getattr(value, "__name__", None) or type(value).__name__
    return {
        **signatures.fields_of(value),
        **{k: _plain(v) for k, v in getattr(value, "__dict__", {}).items()},
    }


def stated(subject: Subject) -> dict[str, Any]:
    """The sizes and options that a module says it has: in its config or arguments, or else its attributes."""
    own = fields(subject)
    config = models.config_of(subject.module)
    usual = {name: getattr(config, name, None) for name in ("hidden_size", "num_attention_heads")}
    kept = [
        vars(m)
        for m in subject.module.modules()
        if not type(m).__module__.startswith("torch.nn.modules.linear")
    ]
    found: dict[str, Any] = {}
    for record in (usual, own.get("rope_parameters") or {}, own, *kept):
        for name, value in record.items():
            meaning = vocabulary.meaning(name, record)
            is_attribute = any(record is attributes for attributes in kept)
            if name == "hidden_size" and config is not None:
                meaning = "d_model"  # whatever else an image model's config calls its channels
            if not meaning or (is_attribute and (meaning not in SIZES[1:4] or config is not None)):
                continue
            if (read := options.read(meaning, value)) is not None:
                found.setdefault(options.setting(meaning) or meaning, read)
    if subject.runnable and subject.runnable.trial.width:
        found["d_model"] = subject.runnable.trial.width
    return {key: value for key, value in found.items() if key in SIZES + OPTIONS}


def is_successor(a: Side, b: Side) -> bool:
    """Whether two constructors take the same arguments, as in two commits. Each then keeps its defaults."""
    return list(signatures.parameters_of(a.namespace[a.name])) == list(
        signatures.parameters_of(b.namespace[b.name])
    )


def is_drop_in(reference: Subject, candidate: nn.Module) -> bool:
    """Whether a class has the reference's call and most of its weights. It then gets the same arguments."""
    theirs, mine = weights_of(reference.module).keys(), weights_of(candidate).keys()
    names = [list(inspect.signature(module.forward).parameters) for module in (reference.module, candidate)]
    return names[0] == names[1] and len(theirs & mine) > 0.7 * len(theirs | mine)


def by_name(reference: Subject, is_successor: bool) -> dict[str, Any]:
    """The values that go to any argument or field of the same name."""
    if is_successor and reference.recipe:
        parameters = signatures.parameters_of(reference.recipe.namespace[reference.recipe.name])
        given = reference.recipe.arguments.items()
        return {
            name: v for name, v in given if not isinstance(v, nn.Module) and v is not parameters[name].default
        }
    own, has_config = fields(reference), models.config_of(reference.module) is not None
    return {
        name: value
        for name, value in own.items()
        if value is not None and name not in ("dtype", "device", "config")
        if vocabulary.meaning(name, own) is None
        or (has_config and type(value) is not str and vocabulary.is_plain(name))
    }


def following(reference: Subject, candidate: Subject, free: set[str]) -> dict[str, Any]:
    """The sizes that the reference must take from a candidate which has them written in, or derives them."""
    if not reference.recipe or not candidate.recipe:
        return {}
    recipe, its, theirs = reference.recipe, stated(candidate), stated(reference)
    free = (free & recipe.claims.keys()) - candidate.recipe.claims.keys()
    sizes = {
        key: its[key]
        for key in free & {"d_model", "nhead"}
        if its.get(key, theirs.get(key)) != theirs.get(key)
    }
    if "nhead" in sizes and "num_kv_heads" in recipe.claims:
        sizes["num_kv_heads"] = its.get("num_kv_heads", sizes["nhead"])

    def count(changes: Mapping[str, Any]) -> int | None:
        with torch.device("meta"):
            return guess(lambda: _count(recipe.changed({**sizes, **changes}).build()))

    wanted, base = _count(candidate.module), count({})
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
    guesses = [
        (
            abs(base + sum(gain for _, gain in picks) - wanted),
            {k: v for change, _ in picks for k, v in change.items()},
        )
        for picks in itertools.product(*gains)
        if sum(bool(change) for change, _ in picks) < 4
    ]
    nearest = [changes for _, changes in sorted(guesses, key=lambda near: (near[0], len(near[1])))[:40]]
    # One more changed size must make up for more than a few missing biases would.
    slack = wanted // 200
    best = min([{}, *nearest], key=lambda changes: abs((count(changes) or 0) - wanted) + slack * len(changes))
    return {**sizes, **best}


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
