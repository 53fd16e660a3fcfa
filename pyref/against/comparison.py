"""Serves one review against a reference.

A process that holds the reference alone records its cases. Another holds a class beside a copy of the
reference, which says how to fill and call the class, and never what is expected of it.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pyref import checks
from pyref.against.cases import builds, hub, plan, recorder, stored, structure
from pyref.against.cases.builds import Build, Request
from pyref.against.cases.inputs import Input
from pyref.against.cases.recorder import DTYPES, NAMES, Case, Recorder
from pyref.against.cases.sides import OPTIONS, SIZES, Side
from pyref.against.cases.subject import Subject, Weights
from pyref.against.edits import backward, stepping
from pyref.against.edits.edits import Edit
from pyref.against.edits.explaining import Explanation, is_tie
from pyref.against.edits.search import Target
from pyref.against.sharpness import Judged, Sharpness
from pyref.against.steps.measuring import Measuring, mended
from pyref.against.trace.parts import Parts, layers_of
from pyref.against.trace.tape import weights_of
from pyref.against.weights import loading
from pyref.against.weights.pieces import Piece
from pyref.base import lines, tensorfile, versions, vocabulary
from pyref.base.errors import Refusal, attempt, guess, one_line, refusing
from pyref.load import source
from pyref.record import borrowed, folder
from pyref.subject import discovery
from pyref.subject.calling import role_of
from pyref.subject.failing import Question
from pyref.subject.masks import Unsupported
from pyref.subject.runnable import Runnable

# A larger module is not built again only to find how it takes a cache.
_MOST_TO_PROBE = 30_000_000
# The multiplications of the cases whose steps are followed, beside the first.
_FOLLOWING = 3e9
_OF_THE_CACHE = ("cache", "cache_flag", "start")


def request_of(asked: Mapping[str, Any]) -> Request:
    settings, against, remarks = asked["settings"], asked["against"], hub.Remarks()
    fields = {name: _literal(text) for name, text in (against.get("fields") or {}).items()}
    # A size goes to both sides and to every build, as a setting does.
    meant = {vocabulary.meaning(name, [*fields, "hidden_size"]): value for name, value in fields.items()}
    if against["class"]:
        sizes = {k: v for k, v in meant.items() if k in (*SIZES, "window") and type(v) is int}
        settings = {**sizes, **settings}

    def side(given: Mapping[str, Any] | None, *more: Any) -> Side | None:
        if not given or not given["class"]:
            return None
        load = functools.partial(source.namespace, given)
        return Side(given["class"], given["new"] or None, given["call"] or None, load, *more)

    reference, candidate = side(against, "--against-", fields), side(asked["candidate"])
    given = recorder.read_inputs(Path(asked["inputs"])) if asked["inputs"] else {}
    dtype = DTYPES[settings["dtype"]] if settings.get("dtype", "").endswith("16") else torch.float32
    model = reference or hub.load(against["hub"], fields, asked["own_weights"], remarks)
    shipped = tensorfile.load(Path(asked["weights"])) if asked["weights"] else {}
    own = shipped if asked["own_weights"] and reference else None
    optional = {key: asked[key] for key in ("fixed", "is_trace", "is_gguf") if asked.get(key)}
    return Request(model, candidate, settings, given, asked["seed"], dtype, own, remarks, **optional)


def _folder_of(model: str) -> str:
    return str(Path(borrowed.library("transformers.utils").cached_file(model, "config.json")).parent)


def _literal(text: str) -> Any:
    """A value as JSON or Python has it, or else the text itself."""
    for read in (json.loads, ast.literal_eval):
        if not isinstance(value := attempt(read, text), Exception):
            return value
    return text


class Comparison:
    """Each public method takes one of the review's requests, and returns the reply."""

    def __init__(self, asked: Mapping[str, Any]) -> None:
        versions.require_for_a_reference()
        if asked["against"]["hub"]:
            torch.set_num_threads(os.cpu_count() or 1)  # a small class is quicker on one
        self._request, self._name = request_of(asked), asked["against"]["name"]
        self._usual = Build(self._request, "usual", builds.USUAL)
        self._cases: dict[str, Case] = {}

    def open(self, _: Mapping[str, Any]) -> dict[str, Any]:
        """Builds any class to match the reference, at each size that it takes."""
        request, usual = self._request, self._usual
        if not request.candidate:
            return {}
        stepping.arrange(usual.settle())
        assert usual.candidate and usual.candidate.recipe
        if usual.candidate.recipe.is_live and usual.reference.recipe and usual.reference.recipe.is_live:
            usual.loaded = loading.find(usual.reference, usual.candidate, usual.pairing, request.dtype)
        every, fitted, unbuilt = [usual], {"usual": usual.sizes}, {}
        for variant in structure.variants(usual):
            build = guess(Build, request, variant.name, variant.sizes, usual)
            error = attempt(structure.fit, build, variant, usual) if build else None
            if not error:  # if the reference does not take the sizes, the recording says why
                every += [build] if build else []
                fitted[variant.name] = build.sizes if build else variant.sizes
            elif variant.name != "long":  # the usual build is then the long one
                reason = str(error) if isinstance(error, Refusal) else one_line(error)
                unbuilt[variant.words] = reason.partition("\n")[0].rstrip(".")
        self._plan(every)
        inputs = [case.input for case in self._cases.values() if case.build is usual]
        loaded = NAMES[usual.loaded.dtype] if usual.loaded else ""
        return {**_describe(usual, inputs), "sizes": fitted, "unbuilt": unbuilt, "loaded": loaded}

    def _plan(self, every: list[Build]) -> None:
        longest = next((build for build in every if build.name == "long"), self._usual)
        for build in every:
            for input in plan.inputs(build, build is longest):
                self._cases[input.name] = Case(recorder.rounded(input, self._request.dtype), build)

    def record(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        request, fitted = self._request, asked["sizes"]
        usual = self._usual.settle(fitted and fitted["usual"])
        recording = Recorder(request.dtype, asked["has_steps"], asked["has_weights"])
        loaded = asked["loaded"]
        usual.loaded = loading.of_reference(usual.reference, DTYPES[loaded]) if loaded else None
        every = [usual]
        for variant in (v for v in structure.variants(usual) if not fitted or v.name in fitted):
            build = attempt(Build, request, variant.name, variant.sizes, usual)
            if isinstance(build, Build):
                build = attempt(build.settle, fitted and fitted[variant.name])
            if isinstance(build, Build):
                every.append(build)
            else:
                recording.skip(variant.name, Unsupported(str(build)), [variant.words])
        self._plan(every)

        def fill(staging: Path) -> folder.Contents:
            for build in every:
                for case in (case for case in self._cases.values() if case.build is build):
                    recording.record(case)
                if build is not usual or build.reference.first.size() > _MOST_TO_PROBE:
                    build.reference.forget()
            for field, length in structure.lengths(usual.reference).items():
                if not recording.crosses(field):
                    trait = f"lengths past {field} {length}"
                    recording.skip(field, Unsupported("no case is that long"), [trait])
            return recording.write(staging, self._name, request.remarks)

        folder.write(Path(asked["out"]), fill, request.seed)
        built = usual.reference.recipe.spelled() if usual.reference.recipe else ""
        return {"built": built, "checkpoint": _folder_of(self._name) if request.is_gguf else ""}

    def check(self, _: Mapping[str, Any]) -> dict[str, Any]:
        """Compares the class with itself or, where there is none, the reference."""
        every = dict.fromkeys(case.build for case in self._cases.values())
        # A cache must also cross the lengths that only one build makes short.
        chosen = [build for build in every if build is self._usual or "fields" in build.sizes]
        runnables = [found for build in chosen if (found := self._runnable(build))]
        return checks.measure(runnables) if runnables else {}

    def _runnable(self, build: Build) -> Runnable | None:
        subject, side = build.candidate or build.reference, self._request.candidate or self._request.reference
        build.load("usual")
        is_small = subject.instance(torch.float32).size() <= _MOST_TO_PROBE
        if subject.runnable or not subject.recipe or not is_small or build.inputs.sized(2, 9).x is None:
            return subject.runnable
        assert isinstance(side, Side)
        recipe = dataclasses.replace(subject.recipe)
        instance = discovery.build(recipe, torch.float32)
        return guess(discovery.runnable, recipe, instance, side.call, self._request.settings)

    def answer(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        if asked["name"] not in self._cases:
            raise Refusal(f"the class has changed the reference, which then has no case {asked['name']}")
        case, dtype = self._cases[asked["name"]], DTYPES[asked["dtype"]]
        input, candidate, outputs = case.input, case.build.candidate, []
        assert candidate
        case.build.load(input.weights)
        if dtype is torch.float32 and input.is_extreme and candidate.first.size() > _MOST_TO_PROBE:
            candidate.forget()  # a long case needs the room

        def run(dtype: torch.dtype) -> dict[str, torch.Tensor]:
            results = candidate.answer(input, dtype)
            outputs.append(results["output"])
            if input.has_gradients:
                results = case.build.pairing.gradients(results, case.build.reference.module, candidate.module)
            return case.judged(results)

        def takes(batch: int, length: int) -> bool:
            output = guess(lambda: candidate.run(case.build.inputs.sized(batch, length), torch.float32))
            return output is not None

        reply = Question(run, dtype, *input.sizes(), input.has_masks(), takes).answer(Path(asked["folder"]))
        if not reply and not input.is_extreme and not outputs[0].isfinite().all():
            reply["not_finite"] = guess(_first_nan, candidate, input, dtype)
        return reply

    def measure_sharpness(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        def judged(each: Mapping[str, Any]) -> Judged:
            return Judged(self._cases[each["name"]], each["dtype"] == "float64", each["threshold"])

        is_half = self._request.dtype is not torch.float32
        return {"loudness": Sharpness(list(map(judged, asked["judged"])), is_half).measure()}

    def follow(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """Measures the steps that a port shows of some cases, as far as that is affordable."""
        known: dict[str, float] = {}
        followed: dict[str, Any] = {}
        room, settings = _FOLLOWING, list[Edit]()
        for name, path in asked["shown"]:
            case = self._cases[name]
            cost = math.prod(case.input.sizes()) * case.build.reference.first.size()
            if cost <= room or not followed or self._request.is_gguf:  # its cases were chosen to be followed
                with refusing(f"the case {name}"):  # the reference is still needed to try edits
                    measuring = mended(
                        Measuring(case, tensorfile.load(Path(path)), asked["margins"], known), settings
                    )
                    followed[name], room = measuring.describe(), room - cost
                    settings += [edit for edit in measuring.settings if edit not in settings]
        return {"followed": followed}

    def find_backward(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        return {"source": lines.line(guess(backward.line, self._cases[asked["name"]]))}

    def run_scaled(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        case, scaled, out = self._cases[asked["name"]], asked["scaled"] or [], Path(asked["out"])
        reference, weights = case.build.reference, case.build.load(case.input.weights)
        factor, outputs = asked["factor"], {}
        reference.load({key: stored.times(w, factor) if key in scaled else w for key, w in weights.items()})
        for key, dtype in (("rough", self._request.dtype), ("truth", torch.float64)):
            output = reference.run(case.input, dtype).detach()
            outputs[f"{key}.output"] = output.masked_fill(~case.real(output), 0)
        tensorfile.save(out, outputs)
        return {}

    def _targets(self, listed: list[Mapping[str, Any]] | None, answers: Weights) -> list[Target]:
        def target(asked: Mapping[str, Any]) -> Target:
            case = self._cases[asked["name"]]
            case = Case(dataclasses.replace(case.input, shown=asked["result"]), case.build)
            return Target(asked["id"], case, DTYPES[asked["dtype"]], answers[asked["id"]], asked["threshold"])

        return list(map(target, listed or []))

    def find_ties(self, request: Mapping[str, Any]) -> dict[str, Any]:
        wrong = self._targets(request["wrong"], tensorfile.load(Path(request["answers"])))
        return {"ties": [each.name for each in wrong if guess(is_tie, each)]}

    def explain(self, request: Mapping[str, Any]) -> dict[str, Any]:
        answers = tensorfile.load(Path(request["answers"]))
        wrong, right = (self._targets(request[key], answers) for key in ("wrong", "right"))
        explanation = Explanation(wrong, right, request["suspects"] or [])
        if self._request.candidate and not explanation.is_as_recorded(answers):
            raise Refusal("its file or constructor changes the reference, which was recorded apart from it")
        explanation.find()
        tensorfile.save(Path(request["out"]), explanation.tensors)
        return {"causes": explanation.findings, "layers": layers_of(wrong[0].case.build.reference.module)}


def _describe(build: Build, inputs: list[Input]) -> dict[str, Any]:
    """How a class was built, called and filled beside its reference."""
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


def _first_nan(candidate: Subject, input: Input, dtype: torch.dtype) -> dict[str, Any]:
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
