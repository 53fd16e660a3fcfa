"""Tries ways to build and call a class until one runs, and finds what it takes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pyref.base import vocabulary
from pyref.base.errors import Refusal, Result, attempt, guess, one_line
from pyref.base.lines import with_line
from pyref.flow.graph import Projection
from pyref.subject import failing, probing, sizing, tables
from pyref.subject.building import Recipe
from pyref.subject.calling import Call, calls
from pyref.subject.instance import Instance
from pyref.subject.options import EMPTY
from pyref.subject.runnable import Runnable
from pyref.subject.signatures import declared_class, parameters_of
from pyref.subject.trial import Trial, trials

# A class that takes this length is taken to have no limit, unless it holds a table of up to this many rows.
LONG, _TABLE = 300, 4096
# How many of the plainest calls each form of RoPE's tables is tried with.
_CALLS_PER_FORM = 12
# The values that a constructor may allocate: at sizes that we guessed, and at those that the user chose.
_MOST_GUESSED, _MOST_CHOSEN = 200_000_000, 1_000_000_000
_ALLOCATING = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
# The settings, other than the sizes, whose values are spelled out in advice.
_SHOWN = (*sizing.MODEL, "dropout", "device", "head_dim", "layer_norm_eps")


class NotABlock(Refusal):
    """The class ran, so another size would not help."""


class _NotBuilt(Refusal):
    """The constructor raised."""


class _NotRun(Refusal):
    """No call ran. `sizes` are the numbers in the error, which may be those that the class has written in."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        numbers = re.findall(r"\d+", one_line(result)) if isinstance(result, Exception) else []
        self.sizes = list(map(int, numbers))


def first_success(recipes: Iterable[Recipe], use: Callable[[Recipe], Result]) -> Result:
    failures: list[Refusal] = []
    defaults: dict[str, Any] = {}
    for recipe in recipes:
        width = defaults.get("d_model", recipe.offered["d_model"])
        if recipe.own_sizes and not _may_need_own_sizes(failures, width):
            continue
        try:
            return use(recipe)
        except NotABlock:
            raise
        except Refusal as failure:
            failures.append(failure)
            defaults = {**recipe.defaults, **defaults}
    raise failures[0]


def _may_need_own_sizes(failures: list[Refusal], width: int) -> bool:
    """Default sizes can be huge, so they are tried only if the constructor or an error asks for them."""
    if all(isinstance(failure, _NotBuilt) for failure in failures):
        return True
    sizes = failures[0].sizes if isinstance(failures[0], _NotRun) else []
    return any(n >= 32 and not (width % n and n % width) for n in sizes)


class _Budget(TorchFunctionMode):
    """Counts what a constructor asks for, before it is allocated."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most, self._count = most, 0

    def allowing(self, build: Callable[[], Result]) -> Result:
        with self:
            return build()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ALLOCATING and str(kwargs.get("device")) != "meta":
            shape = kwargs.get("size") or (args[0] if args and isinstance(args[0], (tuple, list)) else args)
            self._count += math.prod(map(int, shape))
        if self._count > self._most:
            raise Refusal(f"it asks for more than {self._most:,} values, so it needs smaller sizes")
        return func(*args, **kwargs)


def build(recipe: Recipe, dtype: torch.dtype) -> Instance:
    is_function = inspect.isfunction(recipe.namespace[recipe.name])
    is_chosen = recipe.new is not None or recipe.is_sized_by_user or is_function
    budget = _Budget(recipe.most_values or (_MOST_CHOSEN if is_chosen else _MOST_GUESSED))
    built = attempt(Instance, functools.partial(budget.allowing, recipe.build), dtype)
    if isinstance(built, Instance):
        return built
    cause = built if isinstance(built, Refusal) else with_line(built)
    if recipe.new is not None:
        raise _NotBuilt(f"{recipe.flag}new failed: {cause}") from built
    raise _NotBuilt(f"cannot build {_side(recipe)}: {cause}.{advice(recipe, None)}") from built


def runnable(
    recipe: Recipe,
    instance: Instance,
    expression: str | None,
    settings: Mapping[str, Any],
    owed: Collection[str] | None = None,
) -> Runnable:
    """Finds a call and its masks, and does not ask what the class is made of."""
    failures = []
    for call in calls(instance.module, expression, recipe.namespace):
        try:
            trial = find_trial(recipe, instance, call, settings)
            if not _ignores_memory(trial):
                masks, trial = probing.mask_arguments(trial, owed=owed)
                is_causal = probing.hides_future(trial)
                return Runnable(recipe, trial, settings, masks, is_causal, lengths(trial, settings))
        except Refusal as failure:
            failures.append(failure)
    raise failures[0] if failures else Refusal(f"cannot call {_side(recipe)}.{advice(recipe, None)}")


def _ignores_memory(trial: Trial) -> bool:
    """Whether an optional memory has no effect, as in a layer that was built without cross-attention."""
    x, memory = trial.inputs()
    if memory is None or any(argument.required for argument in trial.call.named("memory")):
        return False
    return torch.equal(trial.run(inputs=(x, memory)), trial.run(inputs=(x, -memory)))


def find_trial(recipe: Recipe, instance: Instance, call: Call, settings: Mapping[str, Any]) -> Trial:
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
    result, shape = attempt(telling.run), list(telling.inputs()[0].shape)
    if isinstance(result, Exception):
        cause = f"on an input of {shape} it raised {with_line(result)}"
    else:
        cause = f"for an input of {shape} it returned {list(result.shape)}"
    if call.expression is not None:
        raise _NotRun(f"{recipe.flag}call failed: {cause}", result)
    if (unfilled := call.named("rotation")) and not telling.tables.packing:
        cause = f"it runs with no usual form of RoPE's tables as {unfilled[0].name}, and with none, {cause}"
    if unknown := call.unknown():
        cause = f"nothing says what to pass as {' and '.join(unknown)}, and {cause}"
    raise _NotRun(f"cannot call {_side(recipe)}: {cause}.{advice(recipe, call)}", result)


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
                is_unordered = form.packing == "pair" and not (known and known.packing)
                is_reversed = is_unordered and guess(trial.takes_sine_first)
                first = dataclasses.replace(form, packing="sine first") if is_reversed else form
                break
            # Where no form is right, the cases will show what the class does with the likeliest.
            first = first or (form if not bare or _turns_by_tables(trial, bare[0]) else None)
    return [dataclasses.replace(t, tables=first, needs_tables=not bare) for t in plain] if first else plain


def _turns_by_tables(trial: Trial, bare: Trial) -> bool:
    if torch.equal(trial.run(), bare.run()):
        return False
    return any(node.partners.any() for node in trial.trace().of_kind(Projection))


def _attends_along_sequence(trial: Trial) -> bool:
    moved = trial.dependence()
    if moved is None:
        return False
    moved[1, trial.length // 2] = False
    along, across = bool(moved[1].any()), bool(moved[:, trial.length // 2].any())
    if along != across:
        return along
    return guess(lambda: trial.trace().keys_attended()) != trial.batch  # a fault mixes both ways, or neither


def lengths(trial: Trial, settings: Mapping[str, Any]) -> tuple[int, int]:
    """The only length that a class takes, and the longest. Each is 0 unless the others all fail."""
    own, long, takes = trial.length, max(LONG, settings.get("seq", 0)), functools.partial(trial.takes, 2)
    if not takes(own - 1):
        shorter = trial.sized(2, own - 1).run
        is_stated = isinstance(error := attempt(shorter), Exception) and failing.stated(error, shorter)
        if is_stated or not any(map(takes, (own + 1, own + 2, 2 * own))):
            return own, own
    if not takes(long):
        return 0, failing.limit(takes, own, long)
    # A longer limit shows as a table with that many rows, and a refusal of one more.
    rows = {size for held in trial.instance.held_tensors() for size in held.shape if long < size <= _TABLE}
    takes = functools.partial(trial.takes, 1)
    return 0, next((failing.limit(takes, n, n + 1) for n in sorted(rows)[:1] if not takes(n + 1)), 0)


def _side(recipe: Recipe) -> str:
    return recipe.name if recipe.flag == "--" else f"the reference {recipe.name}"


def advice(recipe: Recipe, call: Call | None) -> str:
    """The --new and --call that were not given, to complete. As they stand they repeat what was tried."""
    text = ""
    if call and call.expression is None:
        flag = f"{recipe.flag}call '{_call_to_complete(call)}'"
        text += f"\nTo say how to call it with block, x, memory and mask, complete {flag}"
    if recipe.new is None:
        new = _filled_in(recipe, recipe.namespace[recipe.name])
        new = new if "..." in new else f"{new[:-1]}, ...)".replace("(, ", "(")
        flag = f"{recipe.flag}new '{new}'"
        text += f"\nTo say how to build it from d_model, nhead and dim_feedforward, complete {flag}"
    return text


def _call_to_complete(call: Call) -> str:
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
