"""Builds a reference and a candidate class to the same sizes and options."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyref.against.cases import miniature, models
from pyref.against.cases.subject import Subject
from pyref.against.trace.tape import weights_of
from pyref.base import vocabulary
from pyref.base.errors import guess
from pyref.subject import discovery, live, options, signatures
from pyref.subject.building import AnyConfig, Recipe
from pyref.subject.calling import Call
from pyref.subject.instance import Instance
from pyref.subject.runnable import Runnable

_OF_HEADS, OF_EXPERTS = ("nhead", "num_kv_heads", "head_dim"), ("num_experts", "experts_per_token")
SIZES = ("d_model", *_OF_HEADS, "dim_feedforward", "num_layers", "vocab_size", "context", *OF_EXPERTS)
# A port is told these, as it would be from a checkpoint's config.
OPTIONS = (
    *("layer_norm_eps", "rope_base", "rope_fraction", "window", "score_cap", "logit_cap", "attention_scale"),
    *("relative_distance", "activation", "norm_first", "bias", "tie_weights", "routing", "switch"),
)


@dataclasses.dataclass(frozen=True)
class Side:
    """A class, and what the user said of how to build and call it."""

    name: str
    new: str | None
    call: str | None
    load: Callable[[], dict[str, Any]]
    flag: str = "--"  # how its flags begin
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # those that the user has changed

    @functools.cached_property
    def namespace(self) -> dict[str, Any]:
        """Its file is run only now, so a candidate's does not run until the reference has been looked at."""
        return self.load()

    def recipes(self, sizes: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[Recipe]:
        """Ways to build it at these sizes, and then at its own."""
        for imposed in ({**sizes, **settings}, settings):
            for recipe in live.recipes(self.namespace, self.name, self.new, imposed):
                yield dataclasses.replace(recipe, flag=self.flag, named=dict(self.fields))

    def config_class(self) -> Any:
        """That of transformers which the class is built from, unless the user builds it."""
        recipe = next(self.recipes({}, {}))
        found = None if recipe.new else recipe.config_class(self.namespace[self.name])
        return found if found and signatures.is_of_transformers(found) else None

    def miniatures(self, recipe: Recipe, keeps_counts: bool) -> Iterator[Recipe]:
        def lending(config: Any) -> Recipe:
            return dataclasses.replace(recipe, lent_config=config, most_values=None)

        config, wish = guess(lambda: self.config_class()(**self.fields)), miniature.Wish(keeps_counts)
        signatures.set_inner_fields(config, self.fields) if config else None
        for small in miniature.configs(config, lambda small: lending(small).build(), wish) if config else ():
            sizes = {"d_model": "hidden_size", "nhead": "num_attention_heads"}
            stated = {key: getattr(small, name) for key, name in sizes.items() if hasattr(small, name)}
            yield dataclasses.replace(lending(small), offered={**recipe.offered, **stated})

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
            found = resized(like.runnable, recipe, instance)
        elif not like and not is_plain and (self.call or not models.is_model(instance.module)):
            found = discovery.runnable(recipe, instance, self.call, settings, owed)
            if signatures.is_transformers_module(instance.module):
                for mask in found.masks:  # other shapes broadcast too, but a model gives its layers four axes
                    mask.forms.sort(key=lambda form: len(form.shape) != 4)
        built = dataclasses.replace(recipe)  # later builds must not disturb what this one claimed
        call = found.trial.call if found else call
        return Subject(self.name, lambda _: built.build(), instance, call, found, recipe=recipe)


def resized(found: Runnable, recipe: Recipe, instance: Instance) -> Runnable:
    old, new = found.recipe.offered, recipe.offered
    width = new["d_model"] if found.trial.width and found.trial.width == old["d_model"] else found.trial.width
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
    given = subject.recipe.arguments if subject.recipe else {}
    arguments = {name: _plain(value) for name, value in given.items()}
    records = [v for v in arguments.values() if isinstance(v, dict) and signatures.is_config_value(v)]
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
    if isinstance(value, AnyConfig):
        return _plain(value.to_dict())
    if callable(value) or isinstance(value, (Tensor, torch.dtype, torch.device)):
        return getattr(value, "__name__", None) or type(value).__name__
    public = {k: _plain(v) for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_"}
    return {**signatures.fields_of(value), **public}


def stated(subject: Subject) -> dict[str, Any]:
    """The sizes and options that a module says it has: in its config or arguments, or else its attributes."""
    own = fields(subject)
    config = models.config_of(subject.module)
    usual = {name: getattr(config, name, None) for name in ("hidden_size", "num_attention_heads")}
    modules = subject.module.modules()
    kept = [vars(m) for m in modules if not type(m).__module__.startswith("torch.nn.modules.linear")]
    found: dict[str, Any] = {}
    told = usual, own.get("rope_parameters") or {}, own
    for place, record in enumerate((*told, *kept)):
        for name, value in record.items():
            meaning, is_attribute = vocabulary.meaning(name, record), place >= len(told)
            if name == "hidden_size" and config is not None:
                meaning = "d_model"  # whatever else an image model's config calls its channels
            if not meaning or (is_attribute and (meaning not in _OF_HEADS or config is not None)):
                continue
            if (read := options.read(meaning, value)) is not None:
                found.setdefault(options.setting(meaning) or meaning, read)
    if subject.runnable and subject.runnable.trial.width:
        found["d_model"] = subject.runnable.trial.width
    return {key: value for key, value in found.items() if key in SIZES + OPTIONS}


def is_successor(a: Side, b: Side) -> bool:
    """Whether two constructors take the same arguments, as in two commits. Each then keeps its defaults."""

    def arguments(side: Side) -> list[list[str]]:
        cls = side.namespace[side.name]
        config = next(side.recipes({}, {})).config_class(cls)
        return [list(signatures.parameters_of(each)) for each in (cls, config) if each]

    return arguments(a) == arguments(b)


def is_drop_in(reference: Subject, candidate: nn.Module) -> bool:
    """Whether a class has the reference's call and most of its weights. It then gets the same arguments."""
    theirs, mine = weights_of(reference.module).keys(), weights_of(candidate).keys()
    names = [list(inspect.signature(module.forward).parameters) for module in (reference.module, candidate)]
    return names[0] == names[1] and len(theirs & mine) > 0.7 * len(theirs | mine)


def aliased(reference: Subject) -> dict[str, Any]:
    """The sizes that only some models have, by their names in transformers."""
    own = fields(reference)
    labels = {"num_labels": len(own["id2label"])} if own.get("id2label") else {}
    own = {**(own.get("rope_parameters") or {}), **own, **labels}
    sizes = {name: value for name, value in own.items() if type(value) in (int, list)}
    return {vocabulary.alias(name) or name: value for name, value in sizes.items()}


def by_name(reference: Subject, is_successor: bool) -> dict[str, Any]:
    """The values that go to any argument or field of the same name."""
    if is_successor and reference.recipe:
        parameters = signatures.parameters_of(reference.recipe.namespace[reference.recipe.name])
        given = {name: v for name, v in reference.recipe.arguments.items() if not isinstance(v, nn.Module)}
        return {name: value for name, value in given.items() if value is not parameters[name].default}
    own, has_config = fields(reference), models.config_of(reference.module) is not None
    return {
        name: value
        for name, value in own.items()
        if value is not None and name not in ("dtype", "device", "config")
        if vocabulary.meaning(name, own) is None
        or (has_config and type(value) is not str and vocabulary.is_plain(name))
    }
