"""Observes a class in train mode, with each dropout replaced by its average.

Dropout that is scaled as it should be averages to no change. So the class must then give what it gives in
eval mode, wherever it drops and however it lays out its masks.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pyref.base.errors import attempt, guess, one_line
from pyref.flow.tracing import PRODUCTS, Watcher, address, flatten
from pyref.subject import failing
from pyref.subject.masking import Wanted
from pyref.subject.masks import Mask, Unsupported
from pyref.subject.runnable import Runnable
from pyref.subject.trial import Trial

_DRAWS = {"bernoulli", "rand", "rand_like", "uniform"}


class Unfamiliar(BaseException):
    """The class is random in a way that is no dropout. No handler of its own must catch this."""


@dataclasses.dataclass
class _Drop:
    """One place where random zeros met the data."""

    index: int
    rate: float
    average: float  # of what the data is multiplied by
    draws: int
    shape: torch.Size
    is_signed: bool
    is_first: bool  # no product came before it


class Averaging(Watcher):  # type: ignore[no-untyped-call]
    """Multiplies by `factor(drop)` where the class would multiply by a random mask."""

    def __init__(self, factor: Callable[[_Drop], float] = lambda drop: drop.average) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.drops: list[_Drop] = []
        self._factor = factor
        self._has_multiplied = False
        # What was computed from a draw alone, with the probabilities that went into it.
        self._random: dict[int, tuple[Tensor, set[float]]] = {}

    def watch(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        self._has_multiplied |= name in PRODUCTS
        if name in _DRAWS:
            return self._draw(func(*args, **kwargs), name, args, kwargs)
        if name.startswith(("rand", "normal", "native_dropout", "rrelu", "multinomial", "exponential")):
            raise Unfamiliar(name)
        tensors = flatten([*args, *kwargs.values()])
        drawn = [t for t in tensors if t.numel() and address(t) in self._random]
        if not drawn or func.is_view:
            return func(*args, **kwargs)
        chances = set().union(*(self._random[address(t)][1] for t in drawn))
        if name == "local_scalar_dense" and (chances or drawn[0].dtype is not torch.bool):
            raise Unfamiliar("a random branch")  # unless it is one with no chance, as at a rate of 0
        others = [t for t in tensors if address(t) not in self._random]
        if data := [t for t in others if t.is_floating_point() and t.numel() > 1]:
            largest = max(data, key=lambda t: float(t.abs().max()))
            return self._drop(func, args, kwargs, largest, chances, drawn[0].numel())
        scalars = {id(t) for t in others if t.dim() == 0}
        numbers = [v for v in args if isinstance(v, float) or id(v) in scalars]
        result = func(*args, **kwargs)
        for tensor in flatten(result):
            self._random[address(tensor)] = tensor, chances | {float(n) for n in numbers if 0 < n < 1}
        return result

    def _draw(self, result: Tensor, name: str, args: Any, kwargs: Any) -> Tensor:
        """Spreads the values evenly, so that even a few show what share is kept."""
        even = ((torch.arange(result.numel()) * 0.618034 + 0.5) % 1).view(result.shape)
        chances = set()
        if name == "bernoulli":
            default = 0.5 if result is args[0] else args[0]
            chance = float(torch.as_tensor(args[1] if args[1:] else kwargs.get("p", default)).double().mean())
            even, chances = even < chance, {chance}
        self._random[address(result)] = result, chances
        return result.copy_(even)

    def _drop(self, func: Any, args: Any, kwargs: Any, data: Tensor, chances: set[float], draws: int) -> Any:
        def applied_to(value: float) -> Tensor:
            copies = [torch.full_like(a, value) if a is data else _copy(a) for a in args]
            result: Tensor = func(*copies, **kwargs)
            return result.nan_to_num(0, 0, 0)

        factors = applied_to(1)
        if factors.shape != data.shape or applied_to(0).any():
            raise Unfamiliar("noise")
        seen = float((factors != 0).float().mean())
        kept = min((*chances, *(1 - c for c in chances)), key=lambda c: abs(c - seen), default=seen)
        average = kept * float(factors.max())
        is_signed, is_first = bool((data < 0).any()), not self._has_multiplied
        drop = _Drop(len(self.drops), 1 - kept, average, draws, data.shape, is_signed, is_first)
        self.drops.append(drop)
        values = data * self._factor(drop)
        result = func(*args, **kwargs)
        self._random.pop(address(result), None)
        return result.copy_(values)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


class _Raised(Exception):
    """Train mode raises where eval mode runs. Its argument describes that."""


def measure(builds: list[Runnable]) -> dict[str, Any]:
    try:
        calls = attempt(lambda: [call for build in builds for call in _calls(build)])
        drops = guess(_drops, builds[0])
    except Unfamiliar as what:
        return {"unfamiliar": str(what)}
    if isinstance(calls, _Raised):
        return {"train_raised": calls.args[0]}
    if isinstance(calls, Exception):
        return {"unfamiliar": one_line(calls)}
    return {"calls": calls, "drops": drops}


def _drops(found: Runnable) -> list[int]:
    """How many dropouts act in train mode: in a first call, and after a call in eval mode."""
    counts, inputs = [], found.trial.inputs()
    for is_after_eval in (False, True):
        found.trial.restart()
        if is_after_eval:
            found.trial.resume(None, inputs)
        found.trial.instance.module.train()
        with Averaging() as mode:
            found.trial.resume(None, inputs)
        counts.append(len(mode.drops))
    found.trial.restart()
    return counts


def averaged(trial: Trial, mode: Averaging, extra: dict[str, Any] | None = None) -> Tensor:
    trial.restart()
    inputs, before = trial.inputs(), _other_generators()
    with mode:
        output = trial.resume(extra, inputs)[0].detach()
    if _other_generators() != before:
        raise Unfamiliar("numbers from outside PyTorch")
    return output


def _other_generators() -> bytes:
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state()))


def in_training(found: Runnable) -> Trial:
    return dataclasses.replace(found.trial, training_seed=1)


def _calls(found: Runnable) -> Iterator[dict[str, Any]]:
    """Train mode against eval mode, under each kind of mask that the class takes."""
    trial, training = found.trial, in_training(found)
    masker, rounding = found.masker, trial.rounding()

    def padding(length: int) -> Mask:
        hidden = torch.arange(length) >= length - 2
        return Mask.from_pytorch(hidden.expand(trial.batch, -1), trial.batch, is_padding=True)

    for name, wanted in {
        "no mask": Wanted(found.is_causal),
        "the causal mask": Wanted(True),
        "a padding mask": Wanted(found.is_causal, padding=padding(trial.length)),
        "causal and padding masks": Wanted(True, padding=padding(trial.length)),
        "a mask of the memory": Wanted(found.is_causal, memory_padding=padding(trial.memory_length)),
    }.items():
        try:
            ways = masker.ways(wanted, trial.sizes(is_cross=True), torch.float32)
        except Unsupported:
            continue
        for extra in ways:
            if trial.attempt(extra) is None:
                continue
            run = functools.partial(training.run, extra)
            if isinstance(error := attempt(run), Exception):
                raise _Raised(failing.described(error, failing.stated(error, run)))
            expected = averaged(trial, Averaging(), extra)
            mean, shallow, undropped = (
                rounding.compare(averaged(training, Averaging(factor), extra), expected)
                for factor in (
                    lambda drop: drop.average,
                    # Stochastic depth, with one draw for each example, is also in use without a scale.
                    lambda drop: drop.average if drop.draws > trial.batch else 1,
                    lambda _: 1,
                )
            )
            yield {
                "given": name,
                "averaged": min(mean, shallow, key=lambda comparison: comparison["gap"]),
                "undropped": undropped,
                "sees_future": [_sees_future(t, extra) for t in (trial, training)],
            }


def _sees_future(trial: Trial, extra: dict[str, Any]) -> bool:
    moved = trial.dependence(extra)
    return moved is not None and bool(moved[1, : trial.length // 2].any())
