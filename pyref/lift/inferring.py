"""Tries ways to build and call a class until one runs and turns out to be a Transformer block."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from pyref.base.errors import Refusal, one_line
from pyref.base.lines import at, raised_at
from pyref.flow.graph import Projection
from pyref.lift.anatomy import Anatomy, dissect
from pyref.lift.weights import WeightMap
from pyref.subject import probing, tables
from pyref.subject.building import Recipe
from pyref.subject.calling import Call, calls
from pyref.subject.instance import Instance
from pyref.subject.masks import MaskArgument
from pyref.subject.trial import Trial, trials

# A class that takes this length is taken to have no limit, unless it holds a table of up to this many rows.
_LONG, _TABLE = 300, 4096
# A head this wide can tell RoPE's base from a scaling, and its pairing if it is partial.
ROTARY_WIDTH = 16
# How many of the plainest calls each form of RoPE's tables is tried with.
_CALLS_PER_FORM = 12

Result = TypeVar("Result")


@dataclasses.dataclass
class Inference:
    recipe: Recipe
    trial: Trial
    anatomy: Anatomy
    weights: WeightMap
    special_ids: set[int]
    settings: Mapping[str, Any]  # what --set demands
    # Parameters that only serve another output, or a cross-attention which this build lacks.
    idle: list[str] = dataclasses.field(default_factory=list)
    masks: list[MaskArgument] = dataclasses.field(default_factory=list)
    is_causal: bool = False  # it hides the future with no mask given
    lengths: tuple[int, int] = (0, 0)  # the only length that it takes, and the longest; 0 for no such limit

    @property
    def config(self) -> Mapping[str, Any]:
        return self.anatomy.config


@dataclasses.dataclass(frozen=True)
class Runnable:
    """As much of an Inference as it takes to call a class of any design on a sequence."""

    recipe: Recipe
    trial: Trial
    settings: Mapping[str, Any]
    masks: list[MaskArgument]
    is_causal: bool
    lengths: tuple[int, int]
    config: Mapping[str, Any]


class _NotABlock(Refusal):
    """The class ran, so another size would not help."""


def infer(recipes: Iterable[Recipe], expression: str | None, settings: Mapping[str, Any]) -> Inference:
    found = first_success(recipes, lambda recipe: _run_and_dissect(recipe, expression, settings))
    found = _refitted(found, expression)
    probe(found)
    return found


def first_success(recipes: Iterable[Recipe], attempt: Callable[[Recipe], Result]) -> Result:
    failures: list[Refusal] = []
    defaults: dict[str, Any] = {}
    for recipe in recipes:
        if recipe.own_sizes and not _may_need_own_sizes(
            failures, defaults.get("d_model", recipe.offered["d_model"])
        ):
            continue
        try:
            return attempt(recipe)
        except _NotABlock:
            raise
        except Refusal as failure:
            failures.append(failure)
            defaults = {**recipe.defaults, **defaults}
    raise failures[0]


def _refitted(found: Inference, expression: str | None) -> Inference:
    """Builds the class again wherever the first build shows that another would say more about it."""
    for suggest in (_later_layer, _own_key_heads, _wider_heads, _wider_heads):
        changes = suggest(found)
        if (
            changes
            and not changes.keys() & found.settings.keys()
            and changes.keys() <= found.recipe.claims.keys()
        ):
            with contextlib.suppress(Refusal):
                found = _run_and_dissect(found.recipe.changed(changes), expression, found.settings)
    return found


def _later_layer(found: Inference) -> dict[str, int]:
    """A model's first layer may leave its norm to the embeddings."""
    return {"layer_index": 1} if any(note.startswith("No norm") for note in found.anatomy.notes) else {}


def _own_key_heads(found: Inference) -> dict[str, int]:
    """A class whose defaults share key heads is reviewed with shared ones."""
    defaults, heads = found.recipe.defaults, found.anatomy.config["nhead"]
    shared = defaults.get("num_kv_heads", 0)
    if not 0 < shared < defaults.get("nhead", heads):
        return {}
    return {"num_kv_heads": next(n for n in (shared, 2, 1) if heads % n == 0 and (n < heads or n == 1))}


def _wider_heads(found: Inference) -> dict[str, int]:
    config = found.anatomy.config
    width = ROTARY_WIDTH * (4 if "rope_scaling" in config else 1)
    is_narrow = "rope" in config and found.anatomy.attentions[0].head_dim < width
    return {"d_model": config["nhead"] * width} if is_narrow else {}


def _may_need_own_sizes(failures: list[Refusal], width: int) -> bool:
    """Default sizes can be huge, so they are tried only if the constructor or an error asks for them."""
    if all(failure.__cause__ for failure in failures):  # it was never built
        return True
    first, *_ = re.split(r"\n| at \S+:\d", str(failures[0]).partition("it raised")[2])
    return any(n >= 32 and not (width % n and n % width) for n in map(int, re.findall(r"\d+", first)))


def build(recipe: Recipe, dtype: torch.dtype) -> Instance:
    try:
        return Instance(recipe.build, dtype)
    except Exception as error:
        cause = str(error) if isinstance(error, Refusal) else one_line(error) + at(raised_at(error))
        if recipe.new is not None:
            raise Refusal(f"--new failed: {cause}") from error
        raise Refusal(f"cannot build {recipe.name}: {cause}.{_advice(recipe, None)}") from error


def in_dtype(found: Inference, dtype: torch.dtype) -> Instance:
    instance = build(dataclasses.replace(found.recipe), dtype)
    instance.make_parameters(dataclasses.replace(found.trial, instance=instance).attempt)
    return instance


def _run_and_dissect(recipe: Recipe, expression: str | None, settings: Mapping[str, Any]) -> Inference:
    failures: list[Refusal] = []
    instance = build(recipe, torch.float32)
    likeliest = None
    for index, call in enumerate(calls(instance.module, expression, recipe.namespace)):
        try:
            found = match(recipe, _find_trial(recipe, instance, call, settings), settings)
        except Refusal as failure:
            failures.append(failure)
            continue
        if not found.weights.unused:
            return found
        # An optional memory that the class runs with and has no attention for, though it may have the norm.
        is_off = any(isinstance(failure, _NotABlock) for failure in failures) and not call.named("memory")
        if is_off and all(len(instance.shapes()[name]) == 1 for name in found.weights.unused):
            return dataclasses.replace(found, idle=found.idle + found.weights.unused)
        # Unused parameters are the class's fault only under the likeliest reading. Under another, a decoder
        # may just have been called without its memory.
        likeliest = found if index == 0 else likeliest
    if likeliest:
        return likeliest
    raise next((failure for failure in failures if isinstance(failure, _NotABlock)), failures[0])


def runnable(
    recipe: Recipe, instance: Instance, expression: str | None, settings: Mapping[str, Any]
) -> Runnable:
    """Finds a call and its masks, and does not ask what the class is made of."""
    failures = []
    for call in calls(instance.module, expression, recipe.namespace):
        try:
            trial = _find_trial(recipe, instance, call, settings)
            if not _ignores_memory(trial):
                masks, trial = probing.mask_arguments(trial, None, probing.hides_future(trial))
                lengths = _lengths(trial, max(_LONG, settings.get("seq", 0)))
                config = {"num_layers": recipe.offered["num_layers"]} if "num_layers" in recipe.claims else {}
                return Runnable(recipe, trial, settings, masks, probing.hides_future(trial), lengths, config)
        except Refusal as failure:
            failures.append(failure)
    raise failures[0] if failures else Refusal(f"cannot call {recipe.name}.{_advice(recipe, None)}")


def _ignores_memory(trial: Trial) -> bool:
    """Whether an optional memory has no effect, as in a layer that was built without cross-attention."""
    x, memory = trial.inputs()
    if memory is None or any(argument.required for argument in trial.call.named("memory")):
        return False
    return torch.equal(trial.run(inputs=(x, memory)), trial.run(inputs=(x, -memory)))


def _find_trial(recipe: Recipe, instance: Instance, call: Call, settings: Mapping[str, Any]) -> Trial:
    """The first call in which attention goes along the sequence; failing that, any that runs."""
    tried: list[Trial] = []
    running: list[Trial] = []
    sizes = recipe.offered["d_model"], recipe.offered["nhead"], settings.get("seq")
    for trial in _with_tables(recipe, list(trials(instance, call, *sizes)), settings):
        tried.append(trial)
        if not instance.make_parameters(trial.attempt):
            continue
        running.append(trial)
        if _attends_along_sequence(trial):
            return trial
        if len(running) > 3:
            break
    if running:
        return running[0]
    # With required masks, the trials that pass none say little.
    telling = next((trial for trial in tried if trial.stand_ins and not call.named("maybe_mask")), tried[0])
    try:
        cause = f"for an input of {list(telling.inputs()[0].shape)} it returned {list(telling.run().shape)}"
    except Exception as error:
        raised = one_line(error) + at(raised_at(error))
        cause = f"on an input of {list(telling.inputs()[0].shape)} it raised {raised}"
    if call.expression is not None:
        raise Refusal(f"--call failed: {cause}")
    if (unfilled := call.named("rotation")) and not telling.tables.packing:
        cause = f"it runs with no usual form of RoPE's tables as {unfilled[0].name}, and with none, {cause}"
    if unknown := call.unknown():
        cause = f"nothing says what to pass as {' and '.join(unknown)}, and {cause}"
    raise Refusal(f"cannot call {recipe.name}: {cause}.{_advice(recipe, call)}")


def _with_tables(recipe: Recipe, plain: list[Trial], settings: Mapping[str, Any]) -> list[Trial]:
    """The calls, with tables of positions in the form that forward takes them in, if it takes any."""
    call, instance = plain[0].call, plain[0].instance
    if not call.named("rotation", "alibi"):
        return plain
    bare = [trial for trial in plain[:_CALLS_PER_FORM] if instance.make_parameters(trial.attempt)]
    stated = {**recipe.rotary(), **settings}
    first = None
    forms = tables.forms(call, stated.get("rope_base", 10000.0), stated.get("rope_fraction") or 1.0)
    if known := recipe.tables:
        forms = (dataclasses.replace(form, rates=known.rates, gain=known.gain) for form in forms)
        forms = iter([known]) if known.packing else forms
    for form in forms:
        calls = (dataclasses.replace(trial, tables=form) for trial in bare[:1] or plain[:_CALLS_PER_FORM])
        if trial := next((trial for trial in calls if instance.make_parameters(trial.attempt)), None):
            if trial.is_relative():
                first = form
                break
            # Where no form is right, the cases will show what the class does with the likeliest.
            first = first or (form if not bare or _turns_by_tables(trial, bare[0]) else None)
    return [dataclasses.replace(t, tables=first, needs_tables=not bare) for t in plain] if first else plain


def _turns_by_tables(trial: Trial, bare: Trial) -> bool:
    if torch.equal(trial.run(), bare.run()):
        return False
    return any(node.partners.any() for node in trial.trace().of_kind(Projection))


def _advice(recipe: Recipe, call: Call | None) -> str:
    """The flags that could help, and have not been given."""
    lines = []
    if call and call.expression is None:
        lines.append(f"To say how to call it with block, x, memory and mask, complete {call.advice()}")
    if recipe.new is None:
        lines.append(
            f"To say how to build it from d_model, nhead and dim_feedforward, complete {recipe.advice()}"
        )
    return "".join(f"\n{line}" for line in lines)


def _attends_along_sequence(trial: Trial) -> bool:
    moved = trial.dependence()
    if moved is None:
        return False
    moved[1, trial.length // 2] = False
    along, across = bool(moved[1].any()), bool(moved[:, trial.length // 2].any())
    if along != across:
        return along
    try:
        return trial.trace().keys_attended() != trial.batch  # a fault mixes both ways, or neither
    except Exception:
        return True  # matching it will say what cannot be followed


def match(
    recipe: Recipe, trial: Trial, settings: Mapping[str, Any], is_another_design: bool | None = None
) -> Inference:
    try:
        # One example if it can be, so that a loop over the batch does not look like a stack.
        single = dataclasses.replace(trial, batch=1)
        graph = (trial if single.attempt() is None else single).trace()
        anatomy = dissect(graph, settings, is_another_design)
        weights = WeightMap(graph, anatomy)
        if anatomy.config["layer"].startswith(("decoder", "transformer")) != bool(trial.call.named("memory")):
            raise Refusal("it has two attentions and no memory, or a memory and one attention")
    except Exception as failure:  # code can be stranger than any rule here expects
        cause = str(failure)
        if not isinstance(failure, Refusal):
            cause = f"following it failed{at(raised_at(failure))} with {one_line(failure)}"
        raise _NotABlock(
            f"{recipe.name} runs, but cannot be matched with PyTorch's block: {cause}."
            f"{_advice(recipe, trial.call)}"
        ) from failure
    return Inference(recipe, trial, anatomy, weights, graph.special_ids, settings, anatomy.beside)


def probe(found: Inference) -> None:
    """Finds what the masks take, whether the class hides the future, and how long a sequence may be."""
    heads = found.anatomy.config["nhead"]
    trial = dataclasses.replace(found.trial, heads=heads)
    if found.anatomy.config["layer"] == "transformer":
        trial = dataclasses.replace(trial, call=trial.call.with_encoder())
    if trial.batch == heads:
        trial = dataclasses.replace(trial, batch=5)
    try:
        found.masks, found.trial = probing.mask_arguments(trial, found.anatomy, probing.hides_future(trial))
    except Refusal as failure:
        raise Refusal(
            f"cannot call {found.recipe.name}: {failure}.{_advice(found.recipe, trial.call)}"
        ) from failure
    found.is_causal = probing.means_to_hide_future(found.trial, found.trial.trace())
    found.lengths = _lengths(found.trial, max(_LONG, found.settings.get("seq", 0)))
    config = {**found.anatomy.config, "batch_first": trial.batch_first, "causal": found.is_causal}
    found.anatomy = dataclasses.replace(found.anatomy, config=config)
    if "vocab_size" in config:
        if not trial.batch_first and not found.anatomy.positions_first:
            found.anatomy.notes.append("Attention runs along the batch axis: is batch_first=True missing?")
        config.setdefault("context", min(found.lengths[1] or _LONG, found.recipe.offered["context"]))


def _lengths(trial: Trial, long: int) -> tuple[int, int]:
    trial = dataclasses.replace(trial, batch=2)
    if not trial.takes(trial.length - 1):
        return trial.length, trial.length
    low, high = trial.length, long
    if trial.takes(long):
        # A longer limit shows as a table with that many rows, and a refusal of one more.
        tables = {
            size for held in trial.instance.held_tensors() for size in held.shape if long < size <= _TABLE
        }
        single = dataclasses.replace(trial, batch=1)
        return 0, next((size for size in sorted(tables)[:1] if not single.takes(size + 1)), 0)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if trial.takes(middle) else (low, middle)
    return 0, low
