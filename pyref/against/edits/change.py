"""A change to one step of a run. The modules beside this one list those that a step could have."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from pyref.against.trace.tape import Step
from pyref.against.trace.watching import Call, Site, generic

# Among changes that give the same numbers, the lower rank says more.
NAMED, PLAIN, ROUNDABOUT = range(3)


@dataclasses.dataclass(frozen=True)
class Change:
    # It follows "as if", with {} for a fitted number. Changes with the same words can be made together.
    what: str
    make: Callable[[Call, Any, float], Any]  # from the call, its own result, and the fitted number over `own`
    fault: str = ""  # its id in the catalogue, if it has one
    own: float | None = None  # the number that the reference has, for a change that is fitted
    rank: int = PLAIN
    is_joint: bool = False  # it means something only at all its steps in a layer
    is_wiring: bool = False  # it changes which value goes where, and not how a step computes
    is_masking: bool = False  # it changes which keys are seen, where the mask is used
    looks_back: Site | None = None  # an earlier step whose call it makes again
    is_smooth: bool = True  # gradients say what it does to the output


def named(fault: str, what: str, make: Callable[[Call, Any, float], Any], **fields: Any) -> Change:
    return Change(what, make, fault, **{"rank": NAMED if fault else PLAIN, **fields})


def quoted(step: Step) -> str:
    """A step as its source has it."""
    if step.site.inner or not step.site.stack:
        return f"the `{step.name}` inside " + (
            f"`{_short(step.site.stack[0].expression())}`" if step.site.stack else "the inputs"
        )
    return f"`{_short(step.site.stack[0].expression())}`"


def module_name(step: Step) -> str:
    """A submodule's name, with its parent's if it is only a number."""
    names = generic(step.site.module).split(".")
    return ".".join(names[-1 - (names[-1] == "*" or names[-1].isdigit()) :])


def _short(text: str) -> str:
    return (text if len(text) < 80 else f"{text[:76]} ...").replace("{}", "{ }")
