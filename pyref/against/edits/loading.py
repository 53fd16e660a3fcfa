"""Edits for what a port's loader does to a whole model: it misses a field of RoPE, or rounds the weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pyref.against.edits.change import Change, named
from pyref.against.trace.parts import TRIGONOMETRY
from pyref.against.trace.tape import Step, Tape, weights_of
from pyref.against.trace.watching import Call
from pyref.base.errors import guess
from pyref.subject.instance import lifted

_WIDTH = "partial_rotary_factor"


def of_rope(tape: Tape) -> Iterator[tuple[Change, list[tuple[str, str, Any]]]]:
    """What RoPE's modules would hold if one field of rope_parameters were absent, or another."""
    ran = {step.site.module: step.call.module for step in tape.steps if step.name in TRIGONOMETRY}
    tables = {path: module for path, module in ran.items() if module and "config" in vars(module)}
    fields = {name for table in tables.values() for record in _records(table) for name in record}
    changes = [(name, None) for name in sorted(fields - {"rope_theta", "type"})]
    for name, given in [*changes, (_WIDTH, 0.5), (_WIDTH, 0.25)]:
        others = {path: guess(_rebuilt, table, name, given) for path, table in tables.items()}
        attributes = [
            (path, key, value)
            for path, other in others.items()
            if other
            for key, value in vars(other).items()
            if key in ("_buffers", "rope_type", "config") or key.endswith("scaling")
        ]
        if attributes:
            fault = "rope-width" if name == _WIDTH else "rope-scaling"
            yield named(fault, f"`{name}` were {given or 'ignored'}", lambda *_: None), attributes


def _records(table: nn.Module) -> list[dict[str, Any]]:
    """There may be one for each kind of layer."""
    rope = getattr(vars(table).get("config"), "rope_parameters", None) or {}
    return [record for record in rope.values() if isinstance(record, dict)] or [rope]


def _rebuilt(table: nn.Module, name: str, given: float | None) -> nn.Module | None:
    other: Any = copy.deepcopy(table)
    for record in _records(other):
        record.pop(name, None)
        record.update({"rope_type": record.get("rope_type", "default"), **({name: given} if given else {})})
    with lifted():
        return type(other)(other.config) if _records(other) != _records(table) else None


def of_weights(tape: Tape) -> Iterator[list[tuple[Step, Change]]]:
    """A norm's gains often stay in float32 where the matrices do not."""
    dimensions = {name: weight.dim() for name, weight in weights_of(tape.root).items()}
    for dtype in ("float16", "bfloat16"):
        for which, least in (("weights", 1), ("matrices", 2)):
            steps = [s for s in tape.steps if any(dimensions[name] >= least for name in s.used)]
            what = f"the {which} were rounded to {dtype}"
            yield [
                (s, named("reduced-precision", what, _rounding(s, dtype, least), is_smooth=False))
                for s in steps
            ]


def _rounding(step: Step, dtype: str, least: int) -> Any:
    def is_weight(operand: Any) -> bool:
        maker = step.maker(operand)
        is_made = bool(maker.weights) if maker else isinstance(operand, nn.Parameter)
        return is_made and operand.dim() >= least

    keys = [key for key, operand in step.call.arguments().items() if is_weight(operand)]

    def make(call: Call, result: Any, _: float) -> Any:
        given = call.arguments()
        return call.again({key: given[key].to(getattr(torch, dtype)).to(result.dtype) for key in keys})

    return make
