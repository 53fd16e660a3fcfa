"""Records what a reference computes on its inputs, and how far rounding moves that, as a fixture folder."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pyref.against.cases import sides, stored, structure
from pyref.against.cases.builds import Build
from pyref.against.cases.hub import Remarks
from pyref.against.cases.inputs import ALONE, OWN, Input, generator
from pyref.against.cases.subject import FEW, Results, Subject, Weights
from pyref.against.trace.parts import is_move
from pyref.against.trace.tape import Step, Tape, is_fill, reach, weights_of
from pyref.against.trace.watching import CONSTRUCTOR, Alterations, Place
from pyref.base import lines, tensorfile
from pyref.base.errors import Refusal, attempt, one_line
from pyref.base.lines import with_line
from pyref.record import folder
from pyref.record.measure import long_sums_in_order
from pyref.subject.masks import Unsupported

DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16")}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

# A step's values are kept as this many of them, at ranks that crowd towards both ends.
_SKETCH = 64
# One gap can be small by luck, so a small case is measured again at this many points a few ulps away.
_NEARBY_POINTS = 2
# A case is small up to this many tokens.
_FEW_TOKENS = 64
# More weights than this are not written out for a program in float64.
_MOST_SENT_WIDE = 500_000_000


@dataclasses.dataclass
class Case:
    input: Input
    build: Build

    def real(self, output: Tensor) -> Tensor:
        return self.build.reference.real(self.input, output)

    def results(self, dtype: torch.dtype, alterations: Alterations | None = None) -> Results:
        """What the reference gives, of all that can be judged."""
        reference, (batch, _) = self.build.reference, self.input.sizes()
        results = self.judged(reference.answer(self.input, dtype, alterations))
        output = results["output"]

        def is_fair(name: str, value: Tensor) -> bool:
            """With padding, only an output by token, or a pooled one that is not of the first token."""
            if self.input.is_extreme:
                return False
            is_by_example = value.shape[:1] in ((), (batch,)) and value.dim() < 3
            is_pooled = is_by_example and "padding" in self.input.traits()
            is_by_token = value.dim() > 2 and value.shape[:2] == output.shape[:2]
            return self.input.padding is None or is_by_token or is_pooled

        if self.input.options:
            return results
        return {name: v for name, v in results.items() if not name.startswith("output.") or is_fair(name, v)}

    def judged(self, results: Results) -> Results:
        """Leaves out the gradients that the reference freezes and, for a large one, those past a budget."""
        reference, room = self.build.reference, FEW
        kept = dict(results)
        for name, weight in weights_of(reference.module, once=True).items():
            if name in reference.frozen or weight.numel() > room:
                kept.pop(f"grad.{name}", None)
            else:
                room -= weight.numel()
        for path, table in reference.module.named_modules():
            key = f"grad.{path}.weight"
            if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None and key in kept:
                kept[key][table.padding_idx] = 0
        return kept

    def gap(self, a: Tensor, b: Tensor) -> float:
        return float((a - b).abs_().masked_fill_(~self.real(a), 0).max())


def source(place: Place | None) -> dict[str, Any]:
    return lines.line(place and (place.file, place.line))


def stage(path: str) -> str:
    return "forward" if path in ("", CONSTRUCTOR) else path


class Recorder:
    """`has_steps` also keeps a sketch of every step, which places a fault once the reference is gone."""

    def __init__(self, dtype: torch.dtype, has_steps: bool, has_weights: bool) -> None:
        self._names: list[str] = []
        self._longest: dict[Build, Case] = {}
        self._moved: dict[tuple[Build, str, int], Weights] = {}  # weights a few ulps away
        self._basics: dict[str, Tensor] = {}  # the outputs that later cases may repeat
        self._dtype, self._has_steps, self._has_weights = dtype, has_steps, has_weights
        self._whole: dict[tuple[int, str], dict[str, Any]] = {}  # the entries of full passes, by their tokens
        self._entries: list[dict[str, Any]] = []
        self._skipped: list[dict[str, Any]] = []
        self._files: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        # How much larger the error is with long sums in order, by build.
        self._in_order: dict[Build, float] = {}

    def record(self, case: Case) -> None:
        input = case.input
        whole = self._whole.get((id(input.x), input.weights)) if input.chunks else None
        error = attempt(self._copy, whole, input) if whole else attempt(self._record, case)
        if error is None:
            self._names.append(input.name)
            longest = self._longest.setdefault(case.build, case)
            self._longest[case.build] = max(longest, case, key=lambda c: c.input.sizes()[1])
        elif not self._names or input.trait == OWN:
            message = f"the reference does not run on the case {input.name}: {with_line(error)}"
            raise Refusal(message) from error
        else:
            self.skip(input.name, error, input.traits())

    def skip(self, name: str, error: Exception, traits: list[str]) -> None:
        """Lists a case that the reference does not take, or takes and fails."""
        is_worded = isinstance(error, (Unsupported, Refusal))
        reason = str(error) if is_worded else one_line(error.__cause__ or error)
        fails = not isinstance(error, Unsupported)
        self._skipped.append({"name": name, "reason": reason, "traits": traits, "fails": fails})

    def crosses(self, field: str) -> bool:
        """Whether some case was longer than the length that a field of its own reference gives."""
        cases = self._longest.values()
        return any(c.input.sizes()[1] > structure.lengths(c.build.reference).get(field, 0) for c in cases)

    def write(self, into: Path, name: str, remarks: Remarks) -> folder.Contents:
        for stem, tensors in self._files.items():
            tensorfile.save(into / f"{stem}.safetensors", tensors)
        self._files.clear()
        return folder.Contents(name, self._entries, self._skipped, remarks.notes, remarks.cautions)

    def _copy(self, whole: dict[str, Any], input: Input) -> None:
        """The truth for pieces is the full pass."""
        group, prefix = "extreme" if input.is_extreme else "ordinary", f"{whole['name']}."
        for key, value in list(self._files[whole["group"]].items()):
            if key.startswith(prefix):
                self._files[group][f"{input.name}.{key.removeprefix(prefix)}"] = value
        tags = ["extreme"] * input.is_extreme + [tag for tag in whole["tags"] if tag != "extreme"]
        own = {"name": input.name, "group": group, "tags": tags, "traits": input.traits(), "steps": []}
        config = {**whole["config"], "chunks": input.chunks}
        self._entries.append({**whole, **own, "config": config, "dtypes": whole["dtypes"][:1]})

    def _record(self, case: Case) -> None:
        input, build, reference = case.input, case.build, case.build.reference
        weights = build.load(input.weights)
        batch, length = input.sizes()
        is_light = sum(weight.numel() for weight in weights.values()) <= FEW
        is_small = 0 < batch * length <= _FEW_TOKENS and all(t.numel() < 1 << 17 for t in input.data())
        is_variant = bool(input.repeats or input.chunks or input.has_gradients)
        rough, truth = (case.results(dtype) for dtype in (self._dtype, torch.float64))
        self._check(case, rough, truth)
        is_finite = bool((rough["output"] + truth["output"]).isfinite().all())

        is_half = self._dtype is not torch.float32
        is_plain = not input.is_extreme and (not is_variant or input.has_gradients)
        is_thorough = not is_half and not build.request.is_judged_by_steps
        is_sendable = not self._has_weights or reference.first.size() <= _MOST_SENT_WIDE
        has_float64 = is_thorough and is_plain and is_sendable and (is_light or len(self._names) < 2)
        kept = {NAMES[self._dtype]: rough, **({"float64": truth} if is_half or has_float64 else {})}
        tensors = {
            f"{dtype}.{name}": value.nan_to_num(0, 0, 0)
            for dtype, results in kept.items()
            for name, value in results.items()
        }
        gaps = [_gaps(case, rough, truth)]
        if is_thorough:
            gaps += self._other_gaps(case, truth, gaps[0], is_small, is_light)
        tensors["gaps"] = torch.stack(gaps, 1)
        tensors.update({f"inputs.{name}": value for name, value in _exported(reference, input).items()})
        if input.has_gradients:
            tensors["inputs.grad_output"] = reference.incoming(input, truth["output"])
        if not (real := case.real(truth["output"])).all():
            tensors["padded"] = ~real.flatten(2)[:, :, 0]
        has_steps = not self._names or is_small or (is_light and length <= 300)
        steps = self._steps(case, tensors) if self._has_steps and has_steps and not is_variant else []

        group, prefix = "extreme" if input.is_extreme else "ordinary", f"{build.name}-{input.weights}"
        state = {**reference.module.state_dict(), **weights}
        if not self._has_weights:  # nobody is sent them, and a folder must have some
            state = dict([min(weights.items(), key=lambda item: item[1].numel())])
        state = {name: stored.narrowest(value) for name, value in state.items() if _is_storable(value)}
        self._files["weights"].update({f"{prefix}.{name}": value for name, value in state.items()})
        self._files[group].update({f"{input.name}.{key}": value for key, value in tensors.items()})
        config = {"protocol": 1, "layer": "reference", "reference": sides.fields(reference)}
        self._entries.append(
            {
                "name": input.name,
                "group": group,
                "config": {**config, "chunks": input.chunks or None, "gradients": input.has_gradients},
                "tags": ["extreme"] * input.is_extreme + ["not-finite-at-padding"] * (not is_finite),
                "traits": input.traits(),
                "repeats": input.repeats,
                "options": list(input.options),
                "weights": prefix,
                "results": list(truth),
                "dtypes": [NAMES[self._dtype], *(["float64"] if has_float64 else [])],
                "sizes": {"batch": batch, "length": length, **_widths(reference)},
                "steps": steps,
            }
        )
        if not is_variant:
            self._whole[id(input.x), input.weights] = self._entries[-1]

    def _check(self, case: Case, rough: Results, truth: Results) -> None:
        """Raises if the reference gives nothing to compare with, or fails a check that needs no reference."""
        input = case.input
        for name, value in truth.items():
            if not (rough[name].isfinite() & value.isfinite() | ~case.real(value)).all():
                raise Refusal(f"its {name} has NaN or infinity")
        if input.is_basic and not input.repeats:
            self._basics[input.name] = truth["output"]
        if input.repeats and input.repeats not in self._names:
            raise Unsupported(f"it does not take {input.repeats}")
        if input.trait == ALONE and self._basics[input.repeats].shape == truth["output"].shape:
            raise Unsupported("its output is not by example")
        must_repeat = input.repeats and not input.options
        if must_repeat and not _ends_with(self._basics[input.repeats], truth["output"]):
            raise Refusal(f"it does not give what it gave on {input.repeats}")

    def _steps(self, case: Case, tensors: dict[str, Tensor]) -> list[dict[str, Any]]:
        """Describes the steps, and adds their sketches to the case's tensors."""
        rough, truth = (case.build.reference.tape(case.input, d) for d in (self._dtype, torch.float64))
        found = list(_sketches(rough, truth))
        tensors.update({"sketches": torch.stack([sketch for _, sketch in found])} if found else {})
        return _described([step for step, _ in found])

    def _other_gaps(
        self, case: Case, truth: Results, gap: Tensor, is_small: bool, is_light: bool
    ) -> list[Tensor]:
        input, build, reference = case.input, case.build, case.build.reference
        weights, gaps = build.load(input.weights), []
        has_long_sums = any(max(w.shape, default=0) >= 1024 for w in weights.values())
        if is_small and has_long_sums and build not in self._in_order:
            with long_sums_in_order():
                in_order = case.gap(reference.run(input, torch.float32).detach(), truth["output"])
            self._in_order[build] = in_order / (float(gap[0]) or 1)
        if is_small and is_light:
            weights = {name: w.clone() for name, w in weights.items()}  # a checkpoint's are the module's own
            alone = Case(dataclasses.replace(input, after=()), build)
            for point in range(_NEARBY_POINTS):
                reference.load(self._nearby(build, input.weights, weights, point))
                gaps.append(_gaps(case, alone.results(torch.float32), alone.results(torch.float64)))
            reference.load(weights)
            reference.instance(torch.float32)
            build.load(input.weights)
        if build in self._in_order:
            gaps = [*(gaps or [gap] * _NEARBY_POINTS), gap * self._in_order[build]]
        return gaps

    def _nearby(self, build: Build, kind: str, weights: Weights, point: int) -> Weights:
        if (build, kind, point) not in self._moved:
            random = generator(point, "nearby")
            noise = {name: torch.randn(w.shape, generator=random) for name, w in weights.items()}
            self._moved = {key: value for key, value in self._moved.items() if key[:2] == (build, kind)}
            self._moved[build, kind, point] = {k: w * (1 + 2.0**-21 * noise[k]) for k, w in weights.items()}
        return self._moved[build, kind, point]


def _gaps(case: Case, rough: Results, truth: Results) -> Tensor:
    """One for each result. A gradient that is 0 in theory is in practice the rounding of the larger ones."""
    gradients = [value for name, value in truth.items() if name.startswith("grad.")]
    floor = 2.0**-24 * max((float(value.abs().max()) for value in gradients), default=0)
    gaps = [max(case.gap(rough[name], v), floor * name.startswith("grad.")) for name, v in truth.items()]
    return torch.tensor(gaps, dtype=torch.float64)


def _widths(reference: Subject) -> dict[str, int]:
    sizes = sides.stated(reference)
    heads, width = sizes.get("nhead", 0), sizes.get("d_model", 0)
    head_width = sizes.get("head_dim") or width // (heads or 1)
    feedforward = sizes.get("dim_feedforward", 0)
    return {"d_model": width, "heads": heads, "head_width": head_width, "feedforward": feedforward}


def _described(steps: list[Step]) -> list[dict[str, Any]]:
    places = {step: place for place, step in enumerate(steps)}

    def nearest(step: Step) -> list[int]:
        before = reach(step.data_parents(), lambda parent: [] if parent in places else parent.data_parents())
        return sorted(places[parent] for parent in before if parent in places)

    return [
        {"module": stage(s.site.module), "source": source(s.site.line), "from": nearest(s)} for s in steps
    ]


def _ends_with(first: Tensor, again: Tensor) -> bool:
    """Whether an output is an earlier one, or the last example of that."""
    if first.dim() != again.dim():
        return False
    last = first[tuple(slice(-size, None) for size in again.shape)]
    noise = 1e-6 * float(first.nan_to_num(0, 0, 0).abs().max())
    return last.shape == again.shape and torch.allclose(last, again, rtol=0, atol=noise, equal_nan=True)


def rounded(input: Input, dtype: torch.dtype) -> Input:
    if dtype is torch.float32:
        return input
    parts = {name: getattr(input, name) for name in ("x", "memory", "mask")}

    def exact(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).float() if tensor.is_floating_point() else tensor

    return dataclasses.replace(input, **tree_map_only(Tensor, exact, {**parts, "named": dict(input.named)}))


def _is_storable(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_complex() or value.is_sparse) and value.numel() > 0


def _exported(reference: Subject, input: Input) -> dict[str, Tensor]:
    """The arguments as tensors. Those of a tuple are numbered, and a complex number becomes a pair."""

    def leaves(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, (tuple, list)):
            for index, item in enumerate(value):
                yield from leaves(f"{name}.{index}", item)
        elif isinstance(value, Tensor):
            yield name, torch.view_as_real(value) if value.is_complex() else value
        elif isinstance(value, (bool, int)) and name != "training":
            yield name, torch.tensor(value)

    dtype = torch.float32 if input.is_extreme else torch.float64
    arguments = reference.arguments(input, dtype)
    return dict(leaf for name, value in arguments.items() for leaf in leaves(name, value))


def read_inputs(path: Path) -> dict[str, Any]:
    """The inverse of _exported, for the user's own inputs."""
    given: dict[str, Any] = {}
    for name, tensor in sorted(tensorfile.load(path).items()):
        stem, _, index = name.rpartition(".")
        value = tensor.float() if tensor.is_floating_point() else tensor.clone()
        if stem and index.isdigit():
            given[stem] = (*given.get(stem, ()), value)
        else:
            given[name] = value if value.dim() else value.item()
    return given


def _sketches(rough: Tape, truth: Tape) -> Iterator[tuple[Step, Tensor]]:
    """For each step that computes something: its size, its rounding error, and some of its sorted values."""
    others: Mapping[Any, list[Step]] = collections.defaultdict(list)
    for step in rough.steps:
        others[step.site].append(step)
    for step in truth.steps:
        with contextlib.suppress(IndexError):
            value, other = step.values[0], others[step.site].pop(0).values[0]
            is_computed = step.is_data and not is_move(step)
            is_kept = is_computed and value.is_floating_point() and value.shape == other.shape
            if is_kept and value.numel() > 1 and not is_fill(value).any() and other.isfinite().all():
                ranks = (value.numel() - 1) * (1 - np.cos(np.linspace(0, np.pi, _SKETCH))) / 2
                ranks = np.round(ranks).astype(np.int64)
                ranked = np.sort(value.flatten().numpy())[ranks]
                yield step, torch.tensor([value.numel(), float((value - other).abs().max()), *ranks, *ranked])
