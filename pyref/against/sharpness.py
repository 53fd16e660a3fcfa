"""Tests the cases: changes the reference in each likely way, and measures whether any judged case moves."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn

from pyref.against.cases import miniature, models, sides
from pyref.against.cases.builds import Build
from pyref.against.cases.inputs import Input
from pyref.against.cases.recorder import Case
from pyref.against.cases.subject import Subject
from pyref.against.edits import edits
from pyref.against.trace.tape import weights_of
from pyref.against.trace.watching import is_own
from pyref.base import vocabulary
from pyref.base.errors import guess
from pyref.record import borrowed
from pyref.subject import options
from pyref.subject.instance import Instance

# What says how to start, train or report on a model, and not what it computes.
_IDLE = re.compile(
    r"^_|init|drop|jitter|cache|output_|return_|token_id|aux_loss|checkpoint|flash|device|dtype|problem|label"
)
# The multiplications that may be spent on each change, beside its first case.
_MOST_PRODUCTS = 2e9
# Listing the edits of a larger model takes longer than they are worth, where rounding is fine.
_MOST_PARAMETERS, _MOST_SECONDS = 30_000_000, 4

Path = tuple[str, ...]  # to a field, through the records that hold it


@dataclasses.dataclass(frozen=True, eq=False)
class Judged:
    """A case that was judged, and the error that it allows."""

    case: Case
    is_float64: bool
    threshold: float

    def kind(self) -> Hashable:
        input = self.case.input
        scale = [round(float(t.abs().max().log10()) / 2) for t in input.data()[:1] if t.is_floating_point()]
        if self.is_float64:
            return input.weights
        return self.case.build, input.weights, input.sizes()[1] // 64, *input.traits(), *scale

    def cost(self) -> int:
        batch, length = self.case.input.sizes()
        return batch * (length or 200) * (self.case.build.reference.first.size() + 1000 * length)

    def output(self, subject: Subject | None = None, made: Sequence[edits.Edit] = ()) -> Tensor:
        """That of the reference, or of another build of it, with any edits."""
        build, input = self.case.build, self.case.input
        subject, dtype = subject or build.reference, torch.float64 if self.is_float64 else torch.float32
        subject.load(build.load(input.weights))
        if made:
            return subject.altered(input, dtype, edits.alterations(made))
        return subject.run(input, dtype).detach()

    @functools.cached_property
    def unchanged(self) -> Tensor:
        return self.output()


class Sharpness:
    def __init__(self, judged: Sequence[Judged], is_half: bool) -> None:
        def is_new(input: Input) -> bool:
            return bool(input.options) or not (input.repeats or input.has_gradients or input.chunks)

        # The first case of each kind stands for the rest.
        kinds = {each.kind(): each for each in reversed(judged) if is_new(each.case.input)}
        self._judged = sorted(kinds.values(), key=lambda each: each.cost() * (1 + 9 * each.is_float64))
        self._first, self._is_half = judged[0], is_half
        self._reference = self._first.case.build.reference

    def measure(self) -> dict[str, float]:
        """For each field and each fault: how far it moves the case that shows it best, over its threshold."""
        fields = _read(self._first) or {}
        return {**dict(self._of_fields(fields)), **self._of_faults()}

    def _loudness(self, run: Callable[[Judged], Tensor], shortest: int = -1) -> float:
        loudest, room = 0.0, _MOST_PRODUCTS
        for each in self._judged:
            if loudest > 1 or room < 0 or each.case.input.sizes()[1] <= shortest:
                continue
            changed, room = guess(run, each), room - each.cost()
            if changed is not None and changed.shape == each.unchanged.shape:
                gap = each.case.gap(each.unchanged, changed.nan_to_num(1e30))
                loudest = max(loudest, gap / (each.threshold or 1e-30))
            elif each is self._judged[0]:
                return torch.inf  # a port that had it would not answer
        return loudest

    def _of_fields(self, fields: Mapping[Path, Any]) -> Iterator[tuple[str, float]]:
        for path, value in fields.items():
            if _other(path[-1], value) is not None and not any(map(_IDLE.search, path)):
                is_length = miniature.LENGTHS.search(path[-1]) and self._reference.is_checkpoint
                yield ".".join(path), self._loudness(_misreading(path), value if is_length else -1)

    def _of_faults(self) -> dict[str, float]:
        """A fault is as loud as the faintest of its edits that changes anything."""
        if self._reference.first.size() > _MOST_PARAMETERS and not self._is_half:
            return {}
        self._first.case.build.load(self._first.case.input.weights)
        found: dict[str, float] = {}
        tape = self._reference.tape(self._first.case.input, torch.float32)
        listed = [e for e in edits.of(tape, onset=0) if e.change.fault and e.is_everywhere and e.steps]
        # Float32 shows a gross fault in any case, so a slow model is tried only with other numbers.
        is_slow = not self._is_half and len(listed) * tape.seconds > _MOST_SECONDS
        for edit in (edit for edit in listed if not is_slow or edit.change.own is not None):
            if found.get(fault := edit.change.fault, 2) > 1:
                wrong = edit if edit.change.own is None else edit.at(10 if edit.change.own < 1e-2 else 2)
                loudness = self._loudness(functools.partial(Judged.output, made=[wrong]))
                # In float32, an edit that only rounds otherwise moves a case by a few hundredths.
                found.update({fault: loudness} if loudness > (1e-3 if self._is_half else 0.1) else {})
        return found


def _misreading(path: Path) -> Callable[[Judged], Tensor]:
    misread = functools.cache(functools.partial(_misread, path))
    return lambda each: each.output(misread(each.case.build))


def _read(first: Judged) -> dict[Path, Any] | None:
    """A constructor's arguments, or the fields of a config that the code looks at. None if they are fixed."""
    reference = first.case.build.reference
    config, names = models.config_of(reference.module), set()
    if config is None:
        if not reference.recipe or reference.recipe.new or reference.is_checkpoint:
            return None
        met = reference.recipe.met
        return {(name,): value for name, value in sides.fields(reference).items() if name in met}
    base = next(cls for cls in type(config).__mro__ if cls.__module__ == "transformers.configuration_utils")
    usual: Any = base.__getattribute__

    def noting(held: Any, name: str) -> Any:
        file = sys._getframe(1).f_code.co_filename
        if name != "attribute_map" and is_own(file) and "configuration" not in file:
            names.add(held.attribute_map.get(name, name))
        return usual(held, name)

    with patch.object(base, "__getattribute__", noting):
        again = guess(lambda: first.output(_rebuilt(reference, {}, config)))
    if again is None or not torch.equal(again, first.unchanged):
        return None  # it is more than its config, as when it was changed after it was built
    names -= config.sub_configs.keys()
    return {path: value for path, value in _leaves(config.to_dict()) if names.intersection(path)}


def _leaves(fields: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    for name, value in fields.items():
        inner = _leaves(value) if isinstance(value, dict) else [((), value)]
        yield from (((str(name), *path), leaf) for path, leaf in inner)


def _other(name: str, value: Any) -> Any:
    """What a field may be misread as, or None. A size is left out, since the weights would not fit."""
    meaning = vocabulary.meaning(name, ())
    if meaning in (*sides.SIZES, "hidden", "layer_index"):
        return None
    if meaning == "activation" and isinstance(value, str):
        return "relu" if options.read(meaning, value) != "relu" else "gelu"
    if type(value) is float and value:
        return value * (10 if value < 1e-2 else 2)
    return not value if type(value) is bool else value + 1 if type(value) is int else None


def _misread(path: Path, build: Build) -> Subject:
    """A build's reference with another value in one field."""
    reference = build.reference
    config = copy.deepcopy(models.config_of(reference.module))
    record = config or sides.fields(reference)
    for name in path[:-1]:
        record = record[name] if isinstance(record, dict) else getattr(record, name)
    record = record if isinstance(record, dict) else vars(record)
    record[path[-1]] = _other(path[-1], record[path[-1]])
    return _rebuilt(reference, {} if config else {path[-1]: record[path[-1]]}, config)


def _rebuilt(reference: Subject, named: Mapping[str, Any], config: Any) -> Subject:
    def build() -> nn.Module:
        own_config = getattr(reference.module, "config", None)
        if models.is_model(reference.module) and own_config is models.config_of(reference.module):
            with borrowed.uninitialised():
                model: Any = type(reference.module)(config)
            # A checkpoint's weights are shared as they are stored. A frozen table is never drawn.
            own = {name: weight.detach() for name, weight in weights_of(reference.module).items()}
            model.load_state_dict(own, strict=False, assign=reference.is_checkpoint)
            model.tie_weights()
            return cast(nn.Module, model)
        assert reference.recipe
        lent = dataclasses.replace(reference.recipe, lent_config=config) if config else reference.recipe
        return lent.changed({}, **named).build()

    first = Instance(build, torch.float32)
    if _shapes(first.module) != _shapes(reference.module):
        raise ValueError("its weights are others")
    other = dataclasses.replace(reference, first=first, build=lambda _: build())
    if reference.runnable and config:
        recipe = dataclasses.replace(reference.runnable.recipe, tables=models.tables_of(first.module))
        other.runnable = sides.resized(reference.runnable, recipe, first)
        other.window = models.window_of(first.module)
    return other


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights_of(module, once=True).items()}
