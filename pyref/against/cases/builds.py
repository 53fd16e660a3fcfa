"""A reference at one set of sizes, with its inputs, its weights, and any candidate class built to match."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pyref.against.cases import models, plan, shipped, sides
from pyref.against.cases.hub import Remarks
from pyref.against.cases.inputs import LONG, Input
from pyref.against.cases.sides import Side
from pyref.against.cases.subject import Subject, Weights
from pyref.against.trace.tape import weights_of
from pyref.against.weights import pairing
from pyref.against.weights.loading import Loaded
from pyref.against.weights.pairing import Pairing
from pyref.base.errors import Refusal, attempt, guess
from pyref.base.lines import with_line
from pyref.flow.tracing import flatten
from pyref.subject import discovery
from pyref.subject.building import Recipe

# Six heads, since a power of two hides faults. They are wide enough to tell RoPE's base from a scaling.
USUAL = {"d_model": 96, "nhead": 6, "num_kv_heads": 2, "dim_feedforward": 208, "context": 320}
# Each stretches a few axes, and so stays cheap.
STRETCHED = {
    "long": {"d_model": 32, "nhead": 2, "num_kv_heads": 1, "dim_feedforward": 40, "context": LONG + 3},
    "many-heads": {"d_model": 256, "nhead": 32, "num_kv_heads": 8, "dim_feedforward": 72},
    "wide": {"d_model": 1024, "nhead": 8, "num_kv_heads": 8, "dim_feedforward": 4096},
}
OWN = "your own inputs"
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
    remarks: Remarks = dataclasses.field(default_factory=Remarks)


class Build:
    """It is made with the reference alone, and is ready once it is settled."""

    def __init__(
        self, request: Request, name: str, sizes: Mapping[str, Any], like: Build | None = None
    ) -> None:
        self.name, self.sizes, self._request, self._like = name, sizes, request, like
        self.candidate: Subject | None = None
        self.pairing = Pairing([], [], [], [], [])
        self.swaps: list[tuple[int, int]] = []
        self.loaded: Loaded | None = None
        self._build_reference(sizes)

    def settle(self, fitted: Mapping[str, Any] | None = None) -> Build:
        """Fixes the sizes and draws the weights. `fitted` are those that another process chose."""
        request = self._request
        if request.candidate:
            self._build_candidate(request.candidate)
        if fitted is None and self._can_shorten_window():
            self._resize({"window": _SHORT_WINDOW})
        free = set(sides.SIZES) - request.settings.keys()
        self._resize(
            sides.following(self.reference, self.candidate, free) if self.candidate else fitted or {}
        )
        self._sets: dict[str, tuple[Weights, Weights]] = {}
        module = self.reference.module
        own = {name: weight.detach() for name, weight in weights_of(module).items()}
        self._weights = own if self.reference.is_checkpoint else pairing.draw(module, request.seed)
        filled = None
        if request.own is not None and not self.reference.is_checkpoint:
            filled = shipped.Filled(self.reference, request.own, request.remarks.notes)
            self._weights, self.reference.is_checkpoint = filled.weights, True
        self.reference.load(self._weights)
        self._check_names(request.given if self.name == "usual" else {})
        self._is_for_class = bool(request.candidate or fitted)
        self.inputs = plan.of(
            self.reference, request.settings, request.given, request.seed, self._is_for_class
        )
        if filled:
            filled.check(self.inputs.small("trial")[0])
        if self.candidate:
            self._match(self.candidate)
        return self

    def _resize(self, changes: Mapping[str, Any]) -> None:
        if changes.items() <= self.sizes.items():
            return
        self.sizes, self._like = {**self.sizes, **changes}, self._like or self
        self._build_reference(self.sizes)
        if self._request.candidate:
            self._build_candidate(self._request.candidate)

    def _check_names(self, given: Mapping[str, Any]) -> None:
        """Refuses an input that the reference does not take. One that **kwargs would swallow is tried."""
        call, run = self.reference.call, functools.partial(attempt, self.reference.run)
        names = (
            call.expression.co_names
            if call.expression
            else list(inspect.signature(self.reference.module.forward).parameters)
        )
        for name in sorted(given.keys() - names):
            whole, rest = (
                run(Input("", named=named), torch.float32)
                for named in (given, {k: v for k, v in given.items() if k != name})
            )
            if isinstance(whole, Exception) or (isinstance(rest, Tensor) and torch.equal(whole, rest)):
                raise Refusal(
                    f"--inputs has {name}, which {self.reference.name} does not take. "
                    f"Its arguments are {', '.join(names)}"
                )

    def _can_shorten_window(self) -> bool:
        """A short window is passed in every case, and not only in the longest."""
        recipes = [side.recipe for side in (self.reference, self.candidate) if side]
        is_free = (
            self.name == "usual" and "window" not in self._request.settings and self._request.own is None
        )
        is_claimed = all(recipe and not recipe.new and recipe.takes("window") for recipe in recipes)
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

        def use(recipe: Recipe) -> Subject:
            try:
                return side.subject(recipe, settings, like, is_plain=False)
            except Refusal:
                plain = side.subject(recipe, settings, None, is_plain=True)
                if not self._request.given and not plan.example(plain, self._request.seed):
                    raise
                return plain

        has_own = self._request.own is not None
        recipes = [shipped.recipe(side, settings)] if has_own else side.recipes(sizes, settings)
        self.reference = discovery.first_success(recipes, use)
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
        owed = [mask.name for mask in reference.runnable.masks] if reference.runnable else []

        def use(recipe: Recipe) -> Subject:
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
            return side.subject(recipe, request.settings, None, is_plain=False, owed=owed)

        self.candidate = candidate = discovery.first_success(side.recipes(told, request.settings), use)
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
        found = attempt(pairing.match, self.reference, candidate, self.inputs.for_matching())
        if isinstance(found, Exception):
            built = candidate.recipe.spelled() if candidate.recipe else candidate.name
            raise Refusal(
                f"cannot call {candidate.name} on the reference's input: {with_line(found)}. "
                f"It was built as {built}; --new and --call say how to build and call it"
            ) from found
        self.pairing = found
        if self._like and self._like is not self and self._like.candidate:
            candidate.fills_finitely = self._like.candidate.fills_finitely
            for a, b in self._like.swaps:
                self.swap(a, b)
        elif padded := next((input for input in self.inputs.usual() if input.padding is not None), None):
            candidate.fills_finitely = bool(guess(self._takes_finite_fill, candidate, padded))

    def _takes_finite_fill(self, candidate: Subject, padded: Input) -> bool:
        """A row that is -inf throughout gives NaN. A class is spared that, unless the reference is not."""
        given = flatten(list(self.reference.arguments(padded, torch.float32).values()))
        if any(tensor.isinf().any() for tensor in given):
            return False
        with_infinity, candidate.fills_finitely = candidate.run(padded, torch.float32), True
        return torch.equal(with_infinity, candidate.run(padded, torch.float32))

    def swap(self, a: int, b: int) -> None:
        self.pairing = self.pairing.swapped(a, b)
        self.swaps = self.swaps[:-1] if self.swaps[-1:] == [(a, b)] else [*self.swaps, (a, b)]
        self._sets.clear()

    def load(self, kind: str) -> Weights:
        """Gives both sides one set of weights, and returns the reference's."""
        if kind == "loaded" and self.loaded:
            self._sets[kind] = self.loaded.reference, self.loaded.candidate
        elif kind not in self._sets:
            scaled = pairing.scaled(self._weights, kind)
            rounded = {name: weight.to(self._request.dtype).float() for name, weight in scaled.items()}
            self._sets[kind] = rounded, self.pairing.fill(rounded, self._own) if self.candidate else {}
        weights, filled = self._sets[kind]
        self.reference.load(weights)
        if self.candidate:
            self.candidate.load(filled)
        return weights

    def _own_input(self, like: Input) -> Input:
        """The user's inputs, as a sequence where they are one, so that each side takes them its own way."""
        given, found = self._request.given, self.reference.runnable
        like = dataclasses.replace(like, is_extreme=False, trait=OWN)
        if found and list(given) == [found.trial.call.arguments[0].name] and like.memory is None:
            (x,) = given.values()
            return dataclasses.replace(like, x=x if found.trial.batch_first else x.transpose(0, 1))
        if not found and like.x is not None and "input_ids" in given and given.keys() <= like.named.keys():
            x, kept = given["input_ids"], given.get("attention_mask")
            padding = None if kept is None or kept.all() else kept == 0
            # A program is sent the same arguments in every case.
            plain = {name: torch.full_like(x, name == "attention_mask") for name in like.named}
            return dataclasses.replace(like, x=x, named={**plain, **given}, padding=padding)
        return Input("own-inputs", named=given, trait=OWN)

    def planned(self, is_longest: bool) -> list[Input]:
        """Its inputs, which the reference alone decides. One build of a review has the longest."""
        inputs = [] if self.name == "long" else self.inputs.small(self.name)
        if self.name == "usual":
            inputs = list(self.inputs.usual())
            inputs += plan.repeats(
                self.inputs, inputs, 4 if self._is_for_class else 1, "batch" not in self._request.settings
            )
            own = (
                {i.name: i for i in map(self._own_input, self.inputs.small("own-inputs"))}
                if self._request.given
                else {}
            )
            inputs += own.values()
            for input in (self.inputs.for_matching(), *own.values()) if self.loaded else ():
                inputs.append(dataclasses.replace(input, name=f"{input.name}-as-loaded", weights="loaded"))
        return [*inputs, *(self.inputs.longest() if is_longest else ())]


def stretched(request: Request, usual: Build) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The sizes of the other builds, as far as the reference takes other sizes."""
    if (
        request.own is not None
        or request.settings.keys() & {"d_model", "nhead"}
        or not takes_sizes(usual.reference)
    ):
        return
    size = sum(parameter.numel() for parameter in usual.reference.module.parameters())
    for name, sizes in STRETCHED.items():
        growth = size * (sizes["d_model"] / USUAL["d_model"]) ** 2 / _MOST_PARAMETERS
        if growth > 1:  # as for a stack, or many experts
            sizes = {**sizes, "dim_feedforward": 328, "d_model": sizes["d_model"] // (2 if growth > 3 else 1)}
        yield name, {"context": USUAL["context"], **sizes}


def takes_sizes(subject: Subject) -> bool:
    return bool(subject.recipe and subject.recipe.takes("d_model") and subject.recipe.takes("nhead"))


def fit(build: Build, usual: Build) -> None:
    """Settles a stretched build with its class. Raises Refusal if the class cannot follow there."""
    if usual.candidate and not takes_sizes(usual.candidate):
        raise Refusal("its width or its heads are written into it")
    links, *unpaired = zip(
        *((len(p.links), len(p.missing), len(p.extra)) for p in (build.settle().pairing, usual.pairing))
    )
    if any(a != b for a, b in unpaired) or (usual.swaps and links[0] != links[1]):
        raise Refusal("its weights no longer go with the reference's at those sizes")
