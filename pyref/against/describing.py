"""Tells the Go side how a class was built, called and filled beside its reference."""

from collections.abc import Mapping
from typing import Any

import torch

from pyref.against.cases import recorder
from pyref.against.cases.builds import Build
from pyref.against.cases.inputs import Input
from pyref.against.cases.sides import OPTIONS
from pyref.against.cases.subject import Subject
from pyref.against.trace.parts import Parts
from pyref.against.trace.tape import weights_of
from pyref.against.weights.pieces import Piece
from pyref.base import lines
from pyref.base.errors import guess
from pyref.load import source
from pyref.subject.calling import role_of

_OF_THE_CACHE = ("cache", "cache_flag", "start")


def describe(build: Build, inputs: list[Input]) -> dict[str, Any]:
    candidate, found = build.candidate, build.pairing
    assert candidate and candidate.recipe
    theirs, mine = weights_of(build.reference.module), weights_of(candidate.module)
    links = sorted(found.links, key=lambda link: link[0].step.index)
    others = {its: name for name, its in found.named.items() if name.split(".")[-2:] != its.split(".")[-2:]}
    count = len(found.named) - len(others)
    pairs: list[dict[str, Any]] = [{"name": f"{count} weights", "source": "the same names"}] if count else []
    pairs += [{"name": its, "source": name} for its, name in others.items()]
    for a, b in links:
        pair = {"name": a.spell(theirs[a.name]), "source": b.spell(mine[b.name])}
        pairs.append({**pair, "surprising": _is_surprising(build, a, b)})
    # The optional arguments that both sides name, and that no case gives.
    optional = [name for name, p in build.reference.parameters().items() if p.default is not p.empty]
    shared = [name for name in optional if name in candidate.parameters()]
    short = [input for input in inputs if input.sizes()[1] < 50]
    tried = {name for input in short for name in guess(build.reference.arguments, input, torch.float32) or ()}
    tried |= {name for name in shared if role_of(name) in _OF_THE_CACHE}
    attention = guess(_attention, candidate, build.inputs.sized(2, 9))
    return {
        "built": candidate.recipe.spelled(),
        "weight_map": pairs,
        "missing": [_unpaired(piece, theirs) for piece in found.missing],
        "extra": [_unpaired(piece, mine) for piece in found.extra],
        "idle": found.idle,
        "untried": [f"forward's {name}" for name in shared if name not in tried],
        "is_live": candidate.recipe.is_live,
        "misloaded": build.loaded.differing if build.loaded else [],
        "told": candidate.recipe.overruled(OPTIONS),
        "masks": [argument.describe() for argument in candidate.runnable.masks] if candidate.runnable else [],
        "given_tables": bool(candidate.runnable and candidate.runnable.trial.tables.packing),
        "sources": {**lines.methods(candidate.module), **({"self_attn": attention} if attention else {})},
        "notes": source.skipped(candidate.recipe.namespace),
    }


def _is_surprising(build: Build, theirs: Piece, mine: Piece) -> bool:
    """Whether a plain loader would get a pair wrong in silence: it is square and turned, or out of order."""
    is_turned = theirs.axes != mine.axes and len(mine.rows) == mine.width > 1
    links = build.pairing.links
    return is_turned or any(links[i][1] is mine for swap in build.swaps for i in swap if i < len(links))


def _attention(candidate: Subject, input: Input) -> dict[str, Any]:
    scores = Parts(candidate.tape(input, torch.float32)).scores
    return recorder.source(min(scores, key=lambda step: step.index).site.stack[0])


def first_nan(candidate: Subject, input: Input, dtype: torch.dtype) -> dict[str, Any]:
    """The line at which a class first makes a NaN."""
    steps = (step for step in candidate.tape(input, dtype).steps if step.site.stack)
    first = next(step for step in steps if any(value.isnan().any() for value in step.values))
    return recorder.source(first.site.stack[0])


def _unpaired(piece: Piece, weights: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    site = piece.step.site
    return {
        "name": piece.spell(weights[piece.name]),
        "stage": recorder.stage(site.module),
        "source": recorder.source(site.line),
    }
