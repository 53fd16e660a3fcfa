"""Lists the edits of a run: each change at one step, in one layer, or wherever it can be made."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from pyref.against.edits import general, transformer, wiring
from pyref.against.edits.change import Change, named
from pyref.against.trace.parts import TRIGONOMETRY, Parts, layer_of
from pyref.against.trace.tape import Step, Tape, reach, weights_of
from pyref.against.trace.watching import Alterations, Call, Make, Site, generic
from pyref.base.errors import guess
from pyref.subject.instance import lifted

_WIDTH = "partial_rotary_factor"


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    change: Change  # that of its first step
    steps: Sequence[tuple[Step, Change]] = ()
    attributes: Sequence[tuple[str, str, Any]] = ()  # for one that sets attributes instead
    factor: float = 1.0  # the fitted number over the reference's own
    is_everywhere: bool = True

    def modules(self) -> list[str]:
        paths = [step.site.module for step, _ in self.steps] + [path for path, _, _ in self.attributes]
        return list(dict.fromkeys(paths))

    def start(self) -> int:
        """How early in a run it is first felt."""
        felt = reach([step for step, _ in self.steps[:1]], lambda step: [] if step.is_data else step.children)
        return min((step.index for step in felt if step.is_data), default=0)

    def value(self) -> float | None:
        return None if self.change.own is None else self.change.own * self.factor

    def at(self, factor: float) -> Edit:
        return dataclasses.replace(self, factor=factor)

    def simplicity(self) -> tuple[int, bool]:
        return self.change.rank, not self.is_everywhere

    def words(self) -> str:
        return self.change.what.replace("{}", f"{self.value() or 0:.7g}")


def alterations(edits: Sequence[Edit]) -> Alterations:
    makers: dict[Site, list[tuple[Make, float]]] = {}
    attributes = []
    for edit in edits:
        for site, change in {step.site: change for step, change in edit.steps}.items():
            makers.setdefault(site, []).append((change.make, edit.factor))
        attributes += [(path, name, edit.value() or value) for path, name, value in edit.attributes]
    changes = [change for edit in edits for _, change in edit.steps]
    return Alterations(makers, attributes, {change.looks_back for change in changes if change.looks_back})


def of(tape: Tape, onset: int, parts: Parts | None = None, only: Sequence[Step] = ()) -> list[Edit]:
    """onset is the first position at which the candidate is wrong. `only` narrows them to some steps."""
    parts = parts or Parts(tape)
    groups: dict[tuple[str, Hashable], list[tuple[Step, Change]]] = {}
    with torch.no_grad():
        # A step with no line makes an input, which both sides were given. RoPE's tables may be made again.
        for step in (step for step in only or tape.steps if step.site.stack or step.name in TRIGONOMETRY):
            for change in _changes(step, parts, onset):
                for scope in dict.fromkeys(_scopes(step.site, change, parts)):
                    groups.setdefault((change.what, scope), []).append((step, change))
    # The widest scope of each change comes first, and so names any others that hold the same steps.
    edits: dict[Hashable, Edit] = {}
    for (what, scope), steps in groups.items():
        key = what, tuple(step.index for step, _ in steps)
        edits.setdefault(key, Edit(steps[0][1], steps, is_everywhere=scope == "everywhere"))
    return [*edits.values(), *(() if only else of_attributes(parts))]


def _changes(step: Step, parts: Parts, onset: int) -> Iterator[Change]:
    particular = transformer.changes(step, parts, onset)
    for source in (general.changes(step, parts), wiring.changes(step, parts), particular):
        while change := guess(next, source):  # code can call anything in stranger ways than a rule expects
            yield change


def _scopes(site: Site, change: Change, parts: Parts) -> list[Hashable]:
    layer = layer_of(site.module, parts.layers)
    wide: list[Hashable] = ["everywhere", ("stack", generic(layer)), ("layer", layer)]
    if change.is_joint:
        return wide
    # A line of a helper may be called from several places, and be wrong in one.
    callers = [site.stack[:depth] for depth in range(1, min(len(site.stack), 4) + 1)]
    paths = generic(site.module), site.module
    # Or it is wrong in a module and in those beside it, as in the norms of both queries and keys.
    beside = ("beside", generic(site.module).rpartition(".")[0], site.stack[:1], site.inner)
    return [*wide, *(("line", path, stack, site.inner) for path in paths for stack in callers), beside]


def of_attributes(parts: Parts) -> Iterator[Edit]:
    yield from _of_rope(parts.tape)
    groups: dict[tuple[str, str, Any], list[str]] = {}
    for path, name, value in general.attributes(parts):
        # Modules of several kinds may each keep one field of the config.
        for scope in (generic(path), "everywhere"):
            groups.setdefault((scope, name, value), []).append(path)
    distinct = dict.fromkeys((name, value, *paths) for (_, name, value), paths in groups.items())
    for name, value, *paths in distinct:
        is_window = "window" in name and type(value) is int
        fault = "sliding-window" if is_window else "soft-cap" if "softcap" in name else ""
        own = value if isinstance(value, float) else None
        for other in dict.fromkeys([*_other_values(value), *[None] * is_window]):
            what = f"`{name}` were {'{}' if own else other}"
            change = Change(what, lambda *_: None, fault, own, is_smooth=False)
            yield Edit(change, attributes=[(path, name, other) for path in paths])


def _other_values(value: Any) -> list[Any]:
    if isinstance(value, float):
        return [value] if value else []  # it is fitted, and no factor moves 0
    return [not value] if type(value) is bool else [value + 1, value - 1, 2 * value, value // 2, 0]


def _of_rope(tape: Tape) -> Iterator[Edit]:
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
            change = named(fault, f"`{name}` were {given or 'ignored'}", lambda *_: None)
            yield Edit(change, attributes=attributes)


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


def of_rounding(tape: Tape) -> Iterator[Edit]:
    """A loader may round the weights. A norm's gains often stay in float32 where the matrices do not."""
    dimensions = {name: weight.dim() for name, weight in weights_of(tape.root).items()}
    for dtype in ("float16", "bfloat16"):
        for which, least in (("weights", 1), ("matrices", 2)):
            steps = [s for s in tape.steps if any(dimensions[name] >= least for name in s.used)]
            what = f"the {which} were rounded to {dtype}"
            change = functools.partial(named, "reduced-precision", what, is_smooth=False)
            if changes := [(step, change(_rounding(step, dtype, least))) for step in steps]:
                yield Edit(changes[0][1], changes)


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
