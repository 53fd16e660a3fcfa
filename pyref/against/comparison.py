"""Serves one review against a reference.

A process that holds the reference alone records its cases. Another holds a class beside a copy of the
reference, which says how to fill and call the class, and never what is expected of it.
"""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pyref import checks
from pyref.against import describing
from pyref.against.cases import builds, hub, recorder
from pyref.against.cases.builds import Build, Request
from pyref.against.cases.recorder import DTYPES, NAMES, Case, Recorder
from pyref.against.cases.sides import Side
from pyref.against.edits import stepping
from pyref.against.edits.explaining import Explanation
from pyref.against.edits.search import Target
from pyref.against.trace.parts import layers_of
from pyref.against.weights import loading
from pyref.base import tensorfile
from pyref.base.errors import Refusal, attempt, guess, one_line
from pyref.load import source
from pyref.record import folder
from pyref.subject import discovery
from pyref.subject.failing import Question
from pyref.subject.masks import Unsupported

# A larger module is not built again only to find how it takes a cache.
_MOST_TO_PROBE = 30_000_000


def request_of(asked: Mapping[str, Any]) -> Request:
    settings, against, remarks = asked["settings"], asked["against"], hub.Remarks()
    reference, candidate = (
        Side(
            given["class"],
            given["new"] or None,
            given["call"] or None,
            functools.partial(source.namespace, given),
        )
        if given and given["class"]
        else None
        for given in (against, asked["candidate"])
    )
    given = recorder.read_inputs(Path(asked["inputs"])) if asked["inputs"] else {}
    dtype = DTYPES[settings["dtype"]] if settings.get("dtype", "").endswith("16") else torch.float32
    model = reference or hub.load(against["hub"], asked["own_weights"], remarks)
    stored = tensorfile.load(Path(asked["weights"])) if asked["weights"] else {}
    own = stored if asked["own_weights"] and reference else None
    return Request(model, candidate, settings, given, asked["seed"], dtype, own, remarks)


class Comparison:
    """Each public method takes one of the review's requests, and returns the reply."""

    def __init__(self, asked: Mapping[str, Any]) -> None:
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
        for name, sizes in builds.stretched(request, usual):
            build = guess(Build, request, name, sizes, usual)
            if not build:
                fitted[name] = sizes  # the recording says why the reference does not take them
            elif error := attempt(builds.fit, build, usual):
                words = f"d_model {sizes['d_model']} in {sizes['nhead']} heads"
                reason = str(error).partition("\n")[0] if isinstance(error, Refusal) else one_line(error)
                unbuilt.update(
                    {} if name == "long" else {words: reason.rstrip(".")}
                )  # the usual build can be long too
            else:
                every.append(build)
                fitted[name] = build.sizes
        self._plan(every)
        loaded = NAMES[usual.loaded.dtype] if usual.loaded else ""
        return {**describing.describe(usual), "sizes": fitted, "unbuilt": unbuilt, "loaded": loaded}

    def _plan(self, every: list[Build]) -> None:
        longest = next((build for build in every if build.name == "long"), self._usual)
        for build in every:
            for input in build.planned(build is longest):
                self._cases[input.name] = Case(recorder.rounded(input, self._request.dtype), build)

    def record(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        request, fitted = self._request, asked["sizes"]
        usual, recording = self._usual.settle(fitted and fitted["usual"]), Recorder(request.dtype, not fitted)
        usual.loaded = (
            loading.of_reference(usual.reference, DTYPES[asked["loaded"]]) if asked["loaded"] else None
        )
        every = [usual]
        for name, sizes in builds.stretched(request, usual):
            if fitted and name not in fitted:
                continue
            build = attempt(
                lambda n, s: Build(request, n, s, usual).settle(fitted and fitted[n]), name, sizes
            )
            if isinstance(build, Build):
                every.append(build)
            else:
                recording.skip(
                    name, Unsupported(str(build)), [f"d_model {sizes['d_model']} in {sizes['nhead']} heads"]
                )
        self._plan(every)

        def fill(staging: Path) -> folder.Contents:
            for build in every:
                for case in (case for case in self._cases.values() if case.build is build):
                    recording.record(case)
                if build is not usual:
                    build.reference.forget()
            return recording.write(staging, self._name, request.remarks)

        folder.write(Path(asked["out"]), fill, request.seed)
        self._cases.update(recording.aliases)
        return {"built": usual.reference.recipe.spelled() if usual.reference.recipe else ""}

    def check(self, _: Mapping[str, Any]) -> dict[str, Any]:
        """Compares the class with itself or, where there is none, the reference."""
        usual, side = self._usual, self._request.candidate or self._request.reference
        subject = usual.candidate or usual.reference
        usual.load("usual")
        found, is_small = subject.runnable, subject.instance(torch.float32).size() <= _MOST_TO_PROBE
        if (
            not found
            and subject.recipe
            and isinstance(side, Side)
            and is_small
            and usual.inputs.small("")[0].x is not None
        ):
            recipe = dataclasses.replace(subject.recipe)
            found = guess(
                discovery.runnable,
                recipe,
                discovery.build(recipe, torch.float32),
                side.call,
                self._request.settings,
            )
        return checks.measure([found]) if found else {}

    def answer(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        if asked["name"] not in self._cases:
            raise Refusal(f"the class has changed the reference, which then has no case {asked['name']}")
        case, dtype = self._cases[asked["name"]], DTYPES[asked["dtype"]]
        input, candidate, outputs = case.input, case.build.candidate, []
        assert candidate
        case.build.load(input.weights)

        def run(dtype: torch.dtype) -> dict[str, torch.Tensor]:
            outputs.append(candidate.answer(input, dtype))
            return {"output": outputs[-1]}

        def takes(batch: int, length: int) -> bool:
            return (
                guess(lambda: candidate.run(case.build.inputs.sized(batch, length), torch.float32))
                is not None
            )

        reply = Question(run, dtype, *input.sizes(), input.has_masks(), takes).answer(Path(asked["folder"]))
        if not reply and not input.is_extreme and not outputs[0].isfinite().all():
            reply["not_finite"] = guess(describing.first_nan, candidate, input, dtype)
        return reply

    def run_zeroed(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        case, zeroed, out = self._cases[asked["name"]], asked["zeroed"] or [], Path(asked["out"])
        reference, weights = case.build.reference, case.build.load(case.input.weights)
        reference.load({key: torch.zeros_like(w) if key in zeroed else w for key, w in weights.items()})
        dtypes = {"rough": self._request.dtype, "truth": torch.float64}
        outputs = {key: reference.run(case.input, dtype).detach() for key, dtype in dtypes.items()}
        tensorfile.save(out, {key: value.masked_fill(~case.real(value), 0) for key, value in outputs.items()})
        return {}

    def explain(self, request: Mapping[str, Any]) -> dict[str, Any]:
        answers = tensorfile.load(Path(request["answers"]))
        wrong, right = (
            [
                Target(
                    t["id"],
                    self._cases[t["name"]],
                    DTYPES[t["dtype"]],
                    answers[t["id"]],
                    t["threshold"],
                )
                for t in request[key] or []
            ]
            for key in ("wrong", "right")
        )
        explanation = Explanation(wrong, right, request["suspects"] or [])
        if self._request.candidate and not explanation.is_as_recorded(answers):
            raise Refusal("its file or constructor changes the reference, which was recorded apart from it")
        explanation.find()
        tensorfile.save(Path(request["out"]), explanation.tensors)
        return {"causes": explanation.findings, "layers": layers_of(wrong[0].case.build.reference.module)}
