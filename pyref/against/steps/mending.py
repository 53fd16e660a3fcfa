"""Edits the whole reference where no edit of one step explains a port, and follows the port again.

Such an edit may change which steps there are, which experts run, and which tensors the steps match.
"""

import dataclasses
import re
from collections.abc import Iterator

from pyref.against.edits import edits
from pyref.against.edits.change import ROUNDABOUT
from pyref.against.edits.edits import Edit
from pyref.against.steps.measured import HALF, Measured
from pyref.against.steps.measuring import Measuring
from pyref.base.errors import guess

_MOST_EDITS = 3
# What the search for each may spend, in the seconds that a tape counts.
_SECONDS = 18.0
# An edit must leave less than this share of the output's error.
_MENDED = 0.9


def mended(now: Measuring) -> Measuring:
    put_right: dict[Edit, set[str]] = {}
    while len(now.settings) < _MOST_EDITS and _wrong(now, is_explained=True):
        for edit in _likely(now):
            after = guess(lambda: dataclasses.replace(now, settings=(*now.settings, edit)))  # noqa: B023 (it is called at once)
            if after and len(_wrong(after)) < len(_wrong(now)):
                put_right[edit], now.known[edit.words()] = _wrong(now) - _wrong(after), 1
                now = after
                break
        else:
            break
    for edit, tensors in put_right.items():
        shown = [each for name, each in _by_tensor(now).items() if name in tensors]
        for each in shown or list(now.measured.values())[:1]:
            each.settings.append(edit)
    return now


def _by_tensor(now: Measuring) -> dict[str, Measured]:
    return {now.following.matches[step].tensor: each for step, each in now.measured.items()}


def _wrong(now: Measuring, is_explained: bool = False) -> set[str]:
    """The port's tensors that have more error than half precision has, and than its usual products."""
    coarsest = max(HALF, now.usual_level()) if len(now.measured) > 1 else HALF
    errors = {name: each.left if is_explained else each.first for name, each in _by_tensor(now).items()}
    return {name for name, each in _by_tensor(now).items() if each.level(errors[name]) > coarsest}


def _likely(now: Measuring) -> Iterator[Edit]:
    """The first edit that a step showed, made everywhere. Then the switch that best mends the output."""
    tape, parts = now.following.tape, now.following.parts
    made = list({(e.words(), e.steps[0][0]): e for each in now.measured.values() for e in each.made}.values())

    def left(some: list[Edit]) -> float:
        return now.away(now.output(some))

    for first in made[:1]:
        lines = {step.site.stack[:1] for step, _ in first.steps}
        listed = edits.of(tape, now.window, parts, [s for s in tape.steps if s.site.stack[:1] in lines])
        whole = next((e.at(first.factor) for e in listed if e.change.what == first.change.what), None)
        if whole and left([whole]) < _MENDED * left([]):
            yield whole
    routers = [step for each in now.measured.values() for step in each.routing()]
    of_routers = edits.of(tape, 0, parts, routers) if routers else []
    listed = [edit for edit in of_routers if edit.is_everywhere and edit.change.rank < ROUNDABOUT]
    listed = [edit for edit in (*listed, *edits.of_attributes(parts)) if edit.change.own is None]
    listed.sort(key=lambda edit: (edit.words() not in now.known, bool(re.search(" [1-9]", edit.words()))))
    tried = {edit: left([*made, edit]) for edit in listed[: int(_SECONDS / tape.seconds)]}
    best = min(tried, key=tried.__getitem__, default=None)
    if best and tried[best] < _MENDED * left(made):
        yield best
