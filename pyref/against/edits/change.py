"""A change to one step of a run. The modules beside this one list those that a step could have."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from pyref.against.trace.tape import Step
from pyref.against.trace.watching import Call, Make, Site, generic

# Among changes that give the same numbers, the lower rank says more.
NAMED, PLAIN, ROUNDABOUT = range(3)


@dataclasses.dataclass(frozen=True)
class Change:
    # It follows "as if", with {} for a fitted number. Changes with the same words can be made together.
    what: str
    make: Make
    fault: str = ""  # its id in the catalogue, if it has one
    own: float | None = None  # the number that the reference has, for a change that is fitted
    rank: int = PLAIN
    is_joint: bool = False  # it means something only at all its steps in a layer
    is_wiring: bool = False  # it changes which value goes where, and not how a step computes
    is_masking: bool = False  # it changes which keys are seen, where the mask is used
    looks_back: Site | None = None  # an earlier step whose call it makes again
    is_smooth: bool = True  # gradients say what it does to the output


def named(fault: str, what: str, make: Make, **fields: Any) -> Change:
    return Change(what, make, fault, **{"rank": NAMED if fault else PLAIN, **fields})


def of_step(step: Step, words: str, make: Make, fault: str = "", **fields: Any) -> Change:
    """A change whose words follow the step's own text. Gradients tell nothing of a table or an index."""
    is_smooth = step.is_data and step.values[0].is_floating_point()
    return named(fault, f"{quoted(step)} {words}", make, **{"is_smooth": is_smooth, **fields})


def given(key: Any, value: Any) -> Make:
    """Makes the call with another argument."""
    return lambda call, *_: call.again({key: value})


def on_argument(key: Any, alter: Callable[..., Any], *more: Any) -> Make:
    return lambda call, *_: call.again({key: alter(call.arguments()[key], *more)})


def fitting(key: Any, alter: Callable[[Any, float], Any]) -> Make:
    """Alters an argument by the fitted factor."""
    return lambda call, _, factor: call.again({key: alter(call.arguments()[key], factor)})


def on_result(alter: Callable[..., Any], *more: Any) -> Make:
    return lambda _, result, __: alter(result, *more)


def instead(compute: Callable[..., Any], *more: Any) -> Make:
    """Computes something else of the first operand, and gives it the result's shape."""
    return lambda call, result, _: compute(call.tensors()[0], *more).reshape(result.shape)


def from_call(compute: Callable[..., Any], *more: Any) -> Make:
    return lambda call, *_: compute(call, *more)


def scaled(_: Call, result: Any, factor: float) -> Any:
    return result * factor


def quoted(step: Step) -> str:
    """A step as its source has it."""
    if not step.site.stack:
        return f"the `{step.name}` inside the inputs"
    text = f"`{_short(step.site.stack[0].expression())}`"
    return f"the `{step.name}` inside {text}" if step.site.inner else text


def module_name(step: Step) -> str:
    """A submodule's name, with its parent's if it is only a number."""
    names = generic(step.site.module).split(".")
    return ".".join(names[-1 - (names[-1] == "*" or names[-1].isdigit()) :])


def _short(text: str) -> str:
    return (text if len(text) < 80 else f"{text[:76]} ...").replace("{}", "{ }")
