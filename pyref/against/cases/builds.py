"""A reference at one set of sizes, with its inputs, its weights, and any candidate class built to match."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyref.against.cases import fitting, miniature, models, shipped, sides, sources
from pyref.against.cases.hub import Remarks
from pyref.against.cases.inputs import Input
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
from pyref.subject.calling import Call

# Six heads, since a power of two hides faults. They are wide enough to tell RoPE's base from a scaling.
USUAL = {"d_model": 96, "nhead": 6, "num_kv_heads": 2, "dim_feedforward": 208, "context": 320}
_SHORT_WINDOW = 24
# What a build's sizes hold besides settings: single fields, the kind of miniature, and the main output.
_NO_SETTINGS = ("fields", "keeps_counts", "output")
# If names leave a config of transformers larger than this, they have missed some of its sizes.
_MOST_BY_NAMES = 6_000_000
# A class that allocates this much more than its reference has not taken that one's sizes.
_MOST_BESIDE = 80_000_000
# The settings that say which cases there are, and not how a class is built.
_OF_CASES = ("batch", "seq", "dtype", "causal", "gradients", "training", "dropout")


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
    # The shapes that a file demands of its inputs, with -1 for any size.
    fixed: Sequence[Mapping[str, Any]] = ()
    is_trace: bool = False  # `given` is all that a port wrote, and the only case
    is_gguf: bool = False

    @property
    def is_judged_by_steps(self) -> bool:
        """Little is then recorded but the output."""
        return self.is_trace or self.is_gguf


def _with_inputs_alone(request: Request, reference: Subject) -> Request:
    """Of a trace's tensors, those with the names of arguments. A port often has no axis for the batch."""
    if not request.is_trace:
        return request
    names = list(reference.parameters()) or [argument.name for argument in reference.call.arguments]
    given = {name: value for name, value in request.given.items() if name in names}
    if not given:
        raise Refusal(f"the trace has no input: name it as {reference.name} does, such as {names[0]}")
    for name, value in given.items():
        if isinstance(value, Tensor) and re.search("(_ids|mask)$|^idx$|^tokens$", name) and value.dim() < 3:
            given[name] = (value if value.dtype is torch.bool else value.long()).view(-1, value.shape[-1])
    return dataclasses.replace(request, given=given)


def _with_fixed_sizes(request: Request, reference: Subject) -> Request:
    """The reference says which axis is the batch, and whether an input has a length: a sound's has none."""
    fixed: dict[str, int] = {}
    for input in request.fixed:
        axes = ["batch", "seq"] if reference.batch_first else ["seq", "batch"]
        is_vectors = len(input["shape"]) == 3 and reference.runnable and reference.runnable.trial.width
        is_sequence = is_vectors if input["is_float"] else len(input["shape"]) == 2
        for key, size in zip(axes if is_sequence else ["batch"], input["shape"]):
            fixed.update({key: size} if size > 0 and key not in fixed else {})
    for key, size in fixed.items():
        if request.settings.get(key, size) != size:
            raise Refusal(f"--set {key} is {request.settings[key]}, and the file has it fixed at {size}")
    return dataclasses.replace(request, settings={**request.settings, **fixed})


class Build:
    """It is made with the reference alone, and is ready once it is settled."""

    def __init__(
        self, request: Request, name: str, sizes: Mapping[str, Any], like: Build | None = None
    ) -> None:
        self.name, self.sizes, self.request, self._like = name, sizes, request, like
        self.candidate: Subject | None = None
        self.pairing = Pairing({}, [], [], [], [])
        self.swaps: list[tuple[int, int]] = []
        self.loaded: Loaded | None = None
        self.quiet: dict[str, dict[str, float]] = {}  # further sets of weights, each by its factors
        self._build_reference(sizes)

    def settle(self, fitted: Mapping[str, Any] | None = None) -> Build:
        """Fixes the sizes and draws the weights. `fitted` are those that another process chose."""
        request = _with_inputs_alone(self.request, self.reference)
        request = self.request = _with_fixed_sizes(request, self.reference)
        if request.candidate:
            self._build_candidate(request.candidate)
        if fitted is None and self._can_shorten_window():
            self._resize({"window": _SHORT_WINDOW})
        free = set(sides.SIZES) - request.settings.keys()
        changes = fitting.following(self.reference, self.candidate, free) if self.candidate else fitted
        self._resize(changes or {})
        self._sets: dict[str, tuple[Weights, Weights]] = {}
        module = self.reference.module
        own = {name: weight.detach() for name, weight in weights_of(module).items()}
        self._weights = own if self.reference.is_checkpoint else pairing.draw(self.reference, request.seed)
        filled = None
        if request.own is not None and not self.reference.is_checkpoint:
            filled = shipped.Filled(self.reference, request.own, request.remarks.notes)
            self._weights, self.reference.is_checkpoint = filled.weights, True
        self.reference.load(self._weights)
        if self.name == "usual":
            self._check_request(knows_both=not fitted)
        self.reference.main = (fitted or {}).get("output", "")
        self.is_for_class = bool(request.candidate or fitted)
        settings, given = request.settings, request.given
        self.inputs = sources.of(self.reference, settings, given, request.seed, self.is_for_class)
        if filled:
            filled.check(self.inputs.sized(2, 9))
        if self.candidate:
            self._choose_channel(self.candidate)
            self._choose_output(self.candidate)
            self._match(self.candidate)
        return self

    def _resize(self, changes: Mapping[str, Any]) -> None:
        if all(key == "output" or self.sizes.get(key) == value for key, value in changes.items()):
            return
        self.sizes, self._like = {**self.sizes, **changes}, self._like or self
        self._build_reference(self.sizes)
        if self.request.candidate:
            self._build_candidate(self.request.candidate)

    def _check_request(self, knows_both: bool) -> None:
        """Refuses a setting that neither side takes, and an input that the reference does not."""
        reference, given = self.reference, self.request.given
        recipes = [side.recipe for side in (reference, self.candidate) if side and side.recipe]
        for key, value in self.request.settings.items() if knows_both else ():
            if key in _OF_CASES or any(key in recipe.claims for recipe in recipes):
                continue
            if sides.stated(reference).get(key, value if key in sides.SIZES else None) != value:
                raise Refusal(f"--set {key} cannot be met: {reference.name} is not built from it")
        side = self.request.reference
        if isinstance(side, Side) and reference.recipe:
            has = reference.recipe.met | sides.fields(reference).keys()
            for name in (name for name in side.fields if name not in has and not reference.recipe.is_lent):
                raise Refusal(f"--against-set {name}: {reference.name} is built from no field of that name")
        expression = reference.call.expression
        names = list(expression.co_names if expression else reference.parameters())
        for name in sorted(given.keys() - names):  # **kwargs may take it, or swallow it
            without = {key: value for key, value in given.items() if key != name}
            whole = guess(reference.run, Input("", named=given), torch.float32)
            rest = guess(reference.run, Input("", named=without), torch.float32)
            if whole is None or (rest is not None and torch.equal(whole, rest)):
                raise Refusal(
                    f"--inputs has {name}, which {reference.name} does not take. "
                    f"Its arguments are {', '.join(names)}"
                )

    def _can_shorten_window(self) -> bool:
        """A short window is passed in every case, and not only in the longest."""
        recipes = [side.recipe for side in (self.reference, self.candidate) if side]
        is_free = self.name == "usual" and "window" not in self.request.settings and self.request.own is None
        is_claimed = all(recipe and not recipe.new and recipe.takes("window") for recipe in recipes)
        return is_free and is_claimed and sides.stated(self.reference).get("window", 0) > _SHORT_WINDOW

    def _build_reference(self, sizes: Mapping[str, Any]) -> None:
        side, settings = self.request.reference, self.request.settings
        if isinstance(side, Subject):
            self.reference = side
            return
        like = self._like.reference if self._like else None
        if self.request.own is None and not self.request.given and (config := side.config_class()):
            small = guess(lambda: miniature.small_image(config()))
            side = dataclasses.replace(side, fields={**small, **side.fields}) if small else side
        if settings.keys() & {"d_model", "nhead"} and "num_kv_heads" in sizes:
            # The other sizes were chosen to go together.
            heads = settings.get("nhead", 0)
            sizes = {k: v for k, v in sizes.items() if k not in ("d_model", "nhead", "num_kv_heads")}
            sizes = {"d_model": 16 * heads, **sizes} if heads else sizes

        def use(recipe: Recipe) -> Subject:
            recipe.named = {**recipe.named, **sizes.get("fields", {})}
            try:
                subject = side.subject(recipe, settings, like, is_plain=False)
            except Refusal:
                plain = side.subject(recipe, settings, None, is_plain=True)
                is_known = self.request.given or models.is_model(plain.module)
                if not is_known and not sources.example(plain, self.request.seed):
                    raise
                subject = plain
            if models.is_model(subject.module) and not subject.runnable and not self.request.given:
                models.Inputs(subject, settings, self.request.seed)  # other sizes may run, if these do not
            return subject

        recipes = side.recipes({k: v for k, v in sizes.items() if k not in _NO_SETTINGS}, settings)
        if self.request.own is not None:
            recipes = iter([shipped.recipe(side, settings)])
        elif like and like.recipe and like.recipe.is_lent:
            recipes = side.miniatures(next(recipes), sizes.get("keeps_counts", False))
        elif not like and side.config_class():
            by_names = dataclasses.replace(next(recipes), most_values=_MOST_BY_NAMES)
            has_unusual_heads = guess(lambda: miniature.has_unusual_heads(side.config_class()()))
            first = [] if has_unusual_heads and not settings.keys() - _OF_CASES else [by_names]
            recipes = itertools.chain(first, side.miniatures(by_names, keeps_counts=False), recipes)
        self.reference = discovery.first_success(recipes, use)
        self.reference.window = models.window_of(self.reference.module) if self.reference.runnable else 0

    def _build_candidate(self, side: Side) -> None:
        reference, request = self.reference, self.request
        is_successor = isinstance(request.reference, Side) and sides.is_successor(request.reference, side)
        told = sides.stated(reference)
        if reference.runnable and models.config_of(reference.module) is not None:
            told = {key: value for key, value in told.items() if key != "window"}
            if reference.window:
                told["window"] = reference.window
        if is_successor or side.new:
            told = {key: value for key, value in told.items() if key in sides.SIZES}
        if reference.recipe:
            # A size that the reference is not built from would only set the two apart.
            untaken = {"num_kv_heads", "head_dim"} - reference.recipe.claims.keys()
            told = {**{k: v for k, v in reference.recipe.imposed.items() if k not in untaken}, **told}
        elif "dim_feedforward" in told and "d_model" in told:
            told["ratio"] = told["dim_feedforward"] / told["d_model"]
        named = {} if side.new else sides.by_name(reference, is_successor)
        like = self._like.candidate if self._like else None
        owed = [mask.name for mask in reference.runnable.masks] if reference.runnable else []

        def use(recipe: Recipe) -> Subject:
            recipe.named, recipe.lent_config = named, models.config_of(reference.module)
            recipe.tables = sources.tables_of(reference)
            if not (side.new or is_successor or recipe.is_live):
                recipe.aliased = sides.aliased(reference)
                recipe.most_values = _MOST_BESIDE + 4 * reference.first.size()
                recipe = fitting.leading(recipe, reference)
            plain = side.subject(recipe, request.settings, like, is_plain=True)
            takes_tokens = getattr(reference.module, "main_input_name", "") == "input_ids"
            has_two_stacks = getattr(models.config_of(reference.module), "is_encoder_decoder", False)
            is_seq2seq = has_two_stacks and hasattr(reference.module, "decoder")
            if like or not (reference.runnable or takes_tokens) or is_seq2seq:
                return plain
            if not side.call and sides.is_drop_in(reference, plain.module):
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

    def _choose_channel(self, candidate: Subject) -> None:
        """A sound may come with an axis for its one channel, or without."""
        input, own = self.inputs.sized(2, 9), candidate.call
        if input.x is None and len(input.named) == 1 and own.expression is None:
            others = (Call((), compile(f"block(x[:, {at}])", "--call", "eval")) for at in ("None", "0"))
            for candidate.call in (own, *others):
                if guess(candidate.run, input, torch.float32) is not None:
                    return
            candidate.call = own

    def _choose_output(self, candidate: Subject) -> None:
        """A class that gives another of the reference's outputs, such as a pooled one, is held to that."""
        input = self.inputs.sized(2, 9)
        theirs, mine = (guess(side.answer, input, torch.float32) for side in (self.reference, candidate))
        shape = mine["output"].shape if mine else None
        alike = [name for name, value in (theirs or {}).items() if value.shape == shape]
        if alike and "output" not in alike:
            self.reference.main = alike[0].removeprefix("output.")
            self.sizes = {**self.sizes, "output": self.reference.main}

    def _match(self, candidate: Subject) -> None:
        self._own = pairing.draw(candidate, self.request.seed + 1)
        candidate.load(self._own)
        found = attempt(pairing.match, self.reference, candidate, self.inputs.for_matching())
        built = candidate.recipe.spelled() if candidate.recipe else candidate.name
        if isinstance(found, Exception):
            raise Refusal(
                f"cannot call {candidate.name} on the reference's input: {with_line(found)}. "
                f"It was built as {built}; --new and --call say how to build and call it"
            ) from found
        self.pairing = found
        self._own = {name: weight for name, weight in self._own.items() if name not in found.named}
        if misfit := found.misfit(self.reference.module, candidate.module):
            raise Refusal(
                f"the two were not built to the same sizes: {misfit}. {candidate.name} was built as "
                f"{built}. --against-set FIELD=VALUE changes a size of the reference, "
                "and --new says how to build the class"
            )
        is_told = not candidate.recipe or candidate.recipe.takes("tie_weights") or candidate.recipe.is_live
        is_untied = sides.fields(self.reference).get("tie_word_embeddings") is False
        is_open = is_untied and not self.reference.is_checkpoint
        if is_open and not is_told and found.ties(self.reference.module, candidate.module):
            raise Refusal(
                f"{candidate.name} always ties its head to its embeddings, and the reference's config "
                "does not. If your model's does, add --against-set tie_word_embeddings=true"
            )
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
            scaled = pairing.scaled(self.reference, self._weights, kind, self.quiet.get(kind))
            rounded = {name: weight.to(self.request.dtype).float() for name, weight in scaled.items()}
            self._sets[kind] = rounded, self.pairing.fill(rounded, self._own) if self.candidate else {}
        weights, filled = self._sets[kind]
        self.reference.load(weights)
        if self.candidate:
            self.candidate.load(filled)
        return weights
