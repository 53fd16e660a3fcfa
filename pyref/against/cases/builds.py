"""A reference at one set of sizes, with its inputs, its weights, and any candidate class built to match."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pyref.against.cases import models, plan, shipped, sides
from pyref.against.cases.sides import Side
from pyref.against.trace.tape import weights_of
from pyref.against.weights import pairing
from pyref.against.weights.pairing import Pairing
from pyref.base.errors import Refusal, one_line
from pyref.base.lines import at, raised_at
from pyref.lift import inferring
from pyref.subject.building import Recipe
from pyref.subject.inputs import LONG, Input
from pyref.subject.masks import Unsupported
from pyref.subject.subject import Subject, Weights

# Six heads, since a power of two hides faults. They are wide enough to tell RoPE's base from a scaling.
USUAL = {"d_model": 96, "nhead": 6, "num_kv_heads": 2, "dim_feedforward": 208, "context": 320}
# Each stretches a few axes, and so stays cheap.
STRETCHED = {
    "long": {"d_model": 32, "nhead": 2, "num_kv_heads": 1, "dim_feedforward": 40, "context": LONG + 3},
    "many-heads": {"d_model": 256, "nhead": 32, "num_kv_heads": 8, "dim_feedforward": 72},
    "wide": {"d_model": 1024, "nhead": 8, "num_kv_heads": 8, "dim_feedforward": 4096},
}
_SHORT_WINDOW = 24
_MOST_PARAMETERS = 15_000_000


@dataclasses.dataclass(frozen=True)
class Request:
    reference: Side | Subject  # a class, or a model that is already loaded
    candidate: Side | None
    settings: Mapping[str, Any]
    given: Mapping[str, Any]  # the user's own inputs
    seed: int
    dtype: torch.dtype  # every weight is exact in it, so that the truth starts from the same numbers
    # If the candidate has its own weights: those that its file gives, which may be none.
    own: Weights | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


class Build:
    def __init__(
        self, request: Request, name: str, sizes: Mapping[str, Any], like: Build | None = None
    ) -> None:
        self.name, self._request, self._like = name, request, like
        self.candidate: Subject | None = None
        self.pairing = Pairing([], [], [], [], [])
        self.swaps: list[tuple[int, int]] = []
        self._build_reference(sizes)
        if request.candidate:
            self._build_candidate(request.candidate)
        if self._can_shorten_window():
            sizes = {**sizes, "window": _SHORT_WINDOW}
            self._build_both(sizes)
        free = set(sides.SIZES) - request.settings.keys()
        if self.candidate and (changes := sides.following(self.reference, self.candidate, free)):
            self._build_both({**sizes, **changes})
        self._sets: dict[str, tuple[Weights, Weights]] = {}
        module = self.reference.module
        own = {name: weight.detach() for name, weight in weights_of(module).items()}
        self._weights = own if self.reference.is_checkpoint else pairing.draw(module, request.seed)
        filled = None
        if request.own is not None and not self.reference.is_checkpoint:
            filled = shipped.Filled(self.reference, request.own, request.notes)
            self._weights, self.reference.is_checkpoint = filled.weights, True
        self.reference.load(self._weights)
        self.inputs = plan.of(self.reference, self.candidate, request.settings, request.given, request.seed)
        if filled:
            filled.check(self.inputs.plain("trial"))
        if self.candidate:
            self._match(self.candidate)

    def _build_both(self, sizes: Mapping[str, Any]) -> None:
        self._like = self._like or self
        self._build_reference(sizes)
        if self._request.candidate:
            self._build_candidate(self._request.candidate)

    def _can_shorten_window(self) -> bool:
        """A short window is passed in every case, and not only in the longest."""
        recipes = [side.recipe for side in (self.reference, self.candidate) if side]
        is_free = (
            self.name == "usual" and "window" not in self._request.settings and self._request.own is None
        )
        is_claimed = all(recipe and not recipe.new and "window" in recipe.claims for recipe in recipes)
        return is_free and is_claimed and sides.stated(self.reference).get("window", 0) > _SHORT_WINDOW

    def _build_reference(self, sizes: Mapping[str, Any]) -> None:
        side, settings = self._request.reference, self._request.settings
        if isinstance(side, Subject):
            self.reference = side
            return
        like = self._like.reference if self._like else None
        if settings.keys() & {"d_model", "nhead"} and "num_kv_heads" in sizes:
            # The other sizes were chosen to go together.
            heads = settings.get("nhead", 0)
            sizes = {k: v for k, v in sizes.items() if k not in ("d_model", "nhead", "num_kv_heads")}
            sizes = {"d_model": 16 * heads, **sizes} if heads else sizes

        def attempt(recipe: Recipe) -> Subject:
            try:
                return side.subject(recipe, settings, like, is_plain=False)
            except Refusal:
                plain = side.subject(recipe, settings, None, is_plain=True)
                if not self._request.given and not plan.guess(plain, self._request.seed):
                    raise
                return plain

        has_own = self._request.own is not None
        recipes = [shipped.recipe(side, settings)] if has_own else side.recipes(sizes, settings)
        self.reference = inferring.first_success(recipes, attempt)
        self.reference.window = models.window_of(self.reference.module) if self.reference.runnable else 0

    def _build_candidate(self, side: Side) -> None:
        reference, request = self.reference, self._request
        is_successor = isinstance(request.reference, Side) and sides.is_successor(request.reference, side)
        told = sides.stated(reference)
        if reference.runnable and models.config_of(reference.module) is not None:
            told = {
                **{k: v for k, v in told.items() if k != "window"},
                **({"window": reference.window} if reference.window else {}),
            }
        if is_successor or side.new:
            told = {key: value for key, value in told.items() if key in sides.SIZES}
        if reference.recipe:
            told = {**reference.recipe.imposed, **told}
        elif "dim_feedforward" in told and "d_model" in told:
            told["ratio"] = told["dim_feedforward"] / told["d_model"]
        named = {} if side.new else sides.by_name(reference, is_successor)
        like = self._like.candidate if self._like else None

        def attempt(recipe: Recipe) -> Subject:
            recipe.named, recipe.lent_config = named, models.config_of(reference.module)
            recipe.tables = plan.tables_of(reference)
            plain = side.subject(recipe, request.settings, like, is_plain=True)
            takes_sequences = (
                reference.runnable or getattr(reference.module, "main_input_name", "") == "input_ids"
            )
            is_seq2seq = getattr(models.config_of(reference.module), "is_encoder_decoder", False) and hasattr(
                reference.module, "decoder"
            )
            if (
                like
                or not takes_sequences
                or is_seq2seq
                or (not side.call and sides.is_drop_in(reference, plain.module))
            ):
                return plain
            return side.subject(recipe, request.settings, None, is_plain=False)

        self.candidate = candidate = inferring.first_success(side.recipes(told, request.settings), attempt)
        candidate.original = reference
        if not candidate.runnable:
            if reference.runnable and not side.call and sides.is_drop_in(reference, candidate.module):
                candidate.call = reference.call
            return
        assert candidate.recipe
        if not candidate.runnable.is_causal and "window" not in candidate.recipe.claims:
            candidate.window = reference.window

    def _match(self, candidate: Subject) -> None:
        self._own = pairing.draw(candidate.module, self._request.seed + 1)
        candidate.load(self._own)
        try:
            self.pairing = pairing.match(self.reference, candidate, self.inputs.for_matching())
        except Exception as error:
            where = "" if isinstance(error, Unsupported) else at(raised_at(error))
            built = candidate.recipe.spelled() if candidate.recipe else candidate.name
            raise Refusal(
                f"cannot call {candidate.name} on the reference's input: {one_line(error)}{where}. "
                f"It was built as {built}; --new and --call say how to build and call it"
            ) from error
        if self._like and self._like is not self:
            for a, b in self._like.swaps:
                self.swap(a, b)

    def swap(self, a: int, b: int) -> None:
        self.pairing = self.pairing.swapped(a, b)
        self.swaps = self.swaps[:-1] if self.swaps[-1:] == [(a, b)] else [*self.swaps, (a, b)]
        self._sets.clear()

    def load(self, kind: str) -> Weights:
        """Gives both sides one set of weights, and returns the reference's."""
        if kind not in self._sets:
            scaled = pairing.scaled(self._weights, kind)
            rounded = {name: weight.to(self._request.dtype).float() for name, weight in scaled.items()}
            self._sets[kind] = rounded, self.pairing.fill(rounded, self._own) if self.candidate else {}
        weights, filled = self._sets[kind]
        self.reference.load(weights)
        if self.candidate:
            self.candidate.load(filled)
        return weights

    def _own_input(self, given: Mapping[str, Any]) -> Input:
        """The user's inputs, as a sequence where they are one, so that each side takes them its own way."""
        like, found = self.inputs.plain("own-inputs"), self.reference.runnable
        if found and list(given) == [found.trial.call.arguments[0].name] and like.memory is None:
            (x,) = given.values()
            return Input(
                like.name, x if found.trial.batch_first else x.transpose(0, 1), is_causal=like.is_causal
            )
        if not found and like.x is not None and "input_ids" in given and given.keys() <= like.named.keys():
            x, kept = given["input_ids"], given.get("attention_mask")
            padding = None if kept is None or kept.all() else kept == 0
            # A program is sent the same arguments in every case.
            plain = {name: torch.full_like(x, name == "attention_mask") for name in like.named}
            return Input(like.name, x, named={**plain, **given}, is_causal=like.is_causal, padding=padding)
        return Input(like.name, named=given)

    def planned(self, has_long_build: bool) -> list[Input]:
        if self.name not in ("usual", "long"):
            return [self.inputs.plain(self.name)]
        inputs = list(self.inputs.usual()) if self.name == "usual" else []
        if self.name == "usual" and self._request.given:
            inputs.append(self._own_input(self._request.given))
        is_free = "seq" not in self._request.settings and (self.name == "long" or not has_long_build)
        return inputs + [input for input in [self.inputs.longest() if is_free else None] if input]


def stretched(request: Request, usual: Build) -> Iterator[Build]:
    """The other builds, as far as both sides take other sizes and their weights still go together."""
    recipe = usual.reference.recipe
    if not recipe or request.own is not None or request.settings.keys() & {"d_model", "nhead"}:
        return
    recipes = [recipe, *([usual.candidate.recipe] if usual.candidate and usual.candidate.recipe else [])]
    follows = [
        {key for key, claims in r.claims.items() if any(not c.is_fixed for c in claims)} for r in recipes
    ]
    size = sum(parameter.numel() for parameter in usual.reference.module.parameters())
    for name, sizes in STRETCHED.items():
        if not all({"d_model", "nhead"} <= keys for keys in follows):
            return
        growth = size * (sizes["d_model"] / USUAL["d_model"]) ** 2 / _MOST_PARAMETERS
        if growth > 1:  # as for a stack, or many experts
            sizes = {**sizes, "dim_feedforward": 328, "d_model": sizes["d_model"] // (2 if growth > 3 else 1)}
        with contextlib.suppress(Exception):  # a size that a class refuses only narrows the scope
            build = Build(request, name, {"context": USUAL["context"], **sizes}, usual)
            counts = [[len(p.links), len(p.missing), len(p.extra)] for p in (build.pairing, usual.pairing)]
            if counts[0][1:] == counts[1][1:] and (counts[0] == counts[1] or not usual.swaps):
                yield build
