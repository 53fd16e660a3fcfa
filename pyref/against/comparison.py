"""Serves one review: records a reference's cases, answers them with a class, and explains failures."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from pyref.against.cases import builds, models, recorder
from pyref.against.cases.builds import Build, Request
from pyref.against.cases.recorder import DTYPES, Recorder
from pyref.against.cases.sides import OPTIONS, Side
from pyref.against.edits import stepping
from pyref.against.edits.explaining import Explanation
from pyref.against.edits.search import Target
from pyref.against.trace.parts import Parts, layers_of
from pyref.against.trace.tape import weights_of
from pyref.against.weights.pieces import Piece
from pyref.base import lines, tensorfile
from pyref.base.errors import Refusal, one_line
from pyref.base.lines import raised_at
from pyref.checks import cache
from pyref.lift import inferring
from pyref.load import source
from pyref.record import folder
from pyref.subject.masks import Unsupported
from pyref.subject.subject import Subject


def request_of(asked: Mapping[str, Any], notes: list[str]) -> Request:
    """Loads the two sides."""
    settings, against = asked["settings"], asked["against"]
    reference, candidate = (
        Side(source.namespace(given), given["class"], given["new"] or None, given["call"] or None)
        if given and given["class"]
        else None
        for given in (against, asked["candidate"])
    )
    given = recorder.read_inputs(Path(asked["inputs"])) if asked["inputs"] else {}
    dtype = DTYPES[settings["dtype"]] if settings.get("dtype", "").endswith("16") else torch.float32
    model = reference or models.load(against["hub"], asked["own_weights"], notes)
    stored = tensorfile.load(Path(asked["weights"])) if asked["weights"] else {}
    own = stored if asked["own_weights"] and reference else None
    return Request(model, candidate, settings, given, asked["seed"], dtype, own, notes)


class Comparison:
    def __init__(self, asked: Mapping[str, Any]) -> None:
        self._notes: list[str] = []
        if asked["against"]["hub"]:
            torch.set_num_threads(os.cpu_count() or 1)  # a small class is quicker on one
        self._request = request = request_of(asked, self._notes)
        self._recorder = Recorder(request.dtype, request.seed, has_steps=not request.candidate)
        self._usual = Build(self._request, "usual", builds.USUAL)
        stepping.arrange(self._usual)
        self._name = asked["against"]["name"]

    def record(self, out: Path) -> None:
        def fill(staging: Path) -> folder.Contents:
            every = [self._usual, *builds.stretched(self._request, self._usual)]
            for build in every:
                self._recorder.record(build, build.planned(any(other.name == "long" for other in every)))
                if build is not self._usual:
                    build.reference.forget()
            return self._recorder.write(staging, self._name, self._notes)

        try:
            folder.write(out, fill, self._request.seed)
        except Refusal as error:
            raise Refusal(str(error)) from error

    def describe(self) -> dict[str, Any]:
        """How the two sides were built, called and filled."""
        build = self._usual
        reference, candidate = build.reference, build.candidate
        reply: dict[str, Any] = {"reference_built": reference.recipe.spelled() if reference.recipe else ""}
        if not candidate or not candidate.recipe:
            return reply
        theirs, mine = weights_of(reference.module), weights_of(candidate.module)
        found = build.pairing
        links = sorted(found.links, key=lambda link: link[0].step.index)
        weight_map = [{"name": a.spell(theirs[a.name]), "source": b.spell(mine[b.name])} for a, b in links]
        pieces = self._cached_pieces(candidate)
        whole = f"{len(found.named)} weights"
        return {
            **reply,
            "built": candidate.recipe.spelled(),
            "weight_map": [
                *([{"name": whole, "source": "the same names"}] if found.named else []),
                *weight_map,
            ],
            "missing": [_unpaired(piece, theirs) for piece in found.missing],
            "extra": [_unpaired(piece, mine) for piece in found.extra],
            "idle": found.idle,
            "told": candidate.recipe.overruled(OPTIONS),
            "masks": [argument.describe() for argument in candidate.runnable.masks]
            if candidate.runnable
            else [],
            "is_made_causal": bool(
                candidate.runnable
                and candidate.runnable.is_causal
                and reference.runnable
                and not reference.runnable.is_causal
            ),
            "given_tables": bool(candidate.runnable and candidate.runnable.trial.tables.packing),
            "pieces": pieces,
            "sources": {
                **lines.methods(candidate.module),
                "attention": self._attention(candidate) if pieces else {},
            },
            "notes": source.skipped(candidate.recipe.namespace),
        }

    def _cached_pieces(self, candidate: Subject) -> list[dict[str, Any]]:
        """Compares the class, fed through its cache, with its own full pass."""
        assert candidate.recipe and self._request.candidate
        with contextlib.suppress(Exception):
            found = candidate.runnable
            if not found and not models.is_model(candidate.module) and self._usual.reference.runnable:
                built = dataclasses.replace(candidate.recipe)
                found = inferring.runnable(
                    built,
                    inferring.build(built, torch.float32),
                    self._request.candidate.call,
                    self._request.settings,
                )
            return cache.measure(found) if found else []
        return []

    def _attention(self, candidate: Subject) -> dict[str, Any]:
        with contextlib.suppress(Exception):
            scores = Parts(candidate.tape(self._usual.inputs.plain("attention"), torch.float32)).scores
            return recorder.source(min(scores, key=lambda step: step.index).site.stack[0])
        return {}

    def answer(self, name: str, dtype: str, into: Path) -> dict[str, Any]:
        case = self._recorder.cases[name]
        candidate = case.build.candidate
        assert candidate
        try:
            case.build.load(case.input.weights)
            tensorfile.save(
                into / "outputs.safetensors", {"output": candidate.run(case.input, DTYPES[dtype])}
            )
        except Unsupported as reason:
            (into / "skip.txt").write_text(str(reason), encoding="utf-8")
        except Exception as error:
            (into / "error.txt").write_text(one_line(error), encoding="utf-8", errors="replace")
            return {"raised": lines.line(raised_at(error))}
        return {}

    def run_zeroed(self, name: str, zeroed: Collection[str], out: Path) -> None:
        case = self._recorder.cases[name]
        reference, weights = case.build.reference, case.build.load(case.input.weights)
        reference.load({key: torch.zeros_like(w) if key in zeroed else w for key, w in weights.items()})
        dtypes = {"rough": self._request.dtype, "truth": torch.float64}
        outputs = {key: reference.run(case.input, dtype).detach() for key, dtype in dtypes.items()}
        tensorfile.save(out, {key: value.masked_fill(~case.real(value), 0) for key, value in outputs.items()})

    def explain(self, request: Mapping[str, Any]) -> dict[str, Any]:
        answers = tensorfile.load(Path(request["answers"]))
        wrong, right = (
            [
                Target(
                    t["id"],
                    self._recorder.cases[t["name"]],
                    DTYPES[t["dtype"]],
                    answers[t["id"]],
                    t["threshold"],
                )
                for t in request[key] or []
            ]
            for key in ("wrong", "right")
        )
        explanation = Explanation(wrong, right, request["suspects"] or [])
        explanation.find()
        tensorfile.save(Path(request["out"]), explanation.tensors)
        return {"causes": explanation.findings, "layers": layers_of(wrong[0].case.build.reference.module)}


def _unpaired(piece: Piece, weights: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    site = piece.step.site
    return {
        "name": piece.spell(weights[piece.name]),
        "stage": recorder.stage(site.module),
        "source": recorder.source(site.stack[0] if site.stack else None),
    }
