"""Chooses the inputs that a reference is asked for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pyref.against.cases import models, sides
from pyref.subject import tables
from pyref.subject.inputs import LONG, MEDIUM, MOST_PRODUCTS, MOST_SCORES, Input, Sequences, generator
from pyref.subject.masks import Unsupported
from pyref.subject.subject import Subject
from pyref.subject.tables import Tables


class Inputs(Protocol):
    def usual(self) -> Iterator[Input]: ...

    def plain(self, name: str) -> Input:
        """One small input, for a build at other sizes."""

    def longest(self) -> Input | None: ...

    def for_matching(self) -> Input:
        """One with enough tokens to reach every expert."""


def of(
    reference: Subject,
    candidate: Subject | None,
    settings: Mapping[str, Any],
    given: Mapping[str, Any],
    seed: int,
) -> Inputs:
    if reference.runnable:
        return _OfSequences(reference, candidate, settings, seed)
    if models.is_model(reference.module):
        with contextlib.suppress(*([Exception] if given else [])):
            return models.Inputs(reference, settings, seed)
    return _OfTensors(guess(reference, seed) or given, seed)


def tables_of(reference: Subject) -> Tables | None:
    """The frequencies of a reference's RoPE and the factor on its tables, where it shows them."""
    if reference.runnable and (form := reference.runnable.trial.tables).packing:
        trial = reference.runnable.trial
        rates = form.frequencies(tables.head_width(reference.module) or trial.width // trial.heads)
        return Tables(rates=tuple(rates.tolist()), gain=form.gain)
    for path, module in reference.module.named_modules():
        if isinstance(getattr(module, "inv_freq", None), Tensor):
            wide: Any = reference.instance(torch.float64).module.get_submodule(path)
            return Tables(rates=tuple(wide.inv_freq.tolist()), gain=getattr(wide, "attention_scaling", 1.0))
    return None


class _OfSequences:
    def __init__(
        self, reference: Subject, candidate: Subject | None, settings: Mapping[str, Any], seed: int
    ) -> None:
        assert reference.runnable
        self._reference, self._candidate, self._found = reference, candidate, reference.runnable
        trial = self._found.trial
        embeddings = [m for m in reference.module.modules() if isinstance(m, nn.Embedding)]
        vocabulary = sides.stated(reference).get("vocab_size") or (
            embeddings[0].num_embeddings if embeddings else 6
        )
        ids = torch.tensor([n for n in range(vocabulary) if all(n != m.padding_idx for m in embeddings)])
        memory = trial.width if trial.call.named("memory") else 0
        self._make = Sequences(
            trial.width, ids, memory, self._causalities(settings), self._found.lengths, settings, seed
        )

    def _causalities(self, settings: Mapping[str, Any]) -> tuple[bool, ...]:
        """A causal candidate is compared with the reference under a causal mask, if that takes one."""
        if self._found.is_causal:
            return (True,)
        if not self._reference.leaves_future_to_mask(is_layer=bool(self._found.trial.width)):
            return (False,)
        if "causal" in settings:
            return (settings["causal"],)
        # The attention of a transformers decoder says so, and leaves the rest to its model.
        is_decoder = any(vars(part).get("is_causal") is True for part in self._reference.module.modules())
        theirs = self._candidate and self._candidate.runnable
        if (
            theirs
            and not theirs.is_causal
            and self._candidate
            and not self._candidate.leaves_future_to_mask(True)
        ):
            return (is_decoder,)
        return (True,) if is_decoder or (theirs and theirs.is_causal) else (False, True)

    def usual(self) -> Iterator[Input]:
        make, call = self._make, self._found.trial.call
        inputs = list(make.usual())
        yield from inputs
        if not self._reference.is_checkpoint:
            yield from make.with_other_weights()
        yield from make.with_masks()
        for input, way in itertools.product(inputs, (1, 2)):
            if (
                self._candidate
                and input.name in ("causal", "causal-right-padding")
                and self._has_way(input, way)
            ):
                yield dataclasses.replace(input, name=f"{input.name}-way-{way + 1}", way=way, is_extreme=True)
        if self._candidate and (self._found.trial.tables.packing or call.named("positions")):
            yield make.one("spaced-positions", 2, 9, stride=3)
        yield from make.medium(MEDIUM)

    def _has_way(self, input: Input, way: int) -> bool:
        for side in (side for side in (self._reference, self._candidate) if side and side.runnable):
            with contextlib.suppress(Unsupported):
                ways = side.ways(dataclasses.replace(input, way=way), torch.float32)
                if ways[way].keys() != ways[way - 1].keys():
                    return True
        return False

    def plain(self, name: str) -> Input:
        return self._make.one(name, 2, 9, is_extreme=True)

    def longest(self) -> Input | None:
        size = sum(parameter.numel() for parameter in self._reference.module.parameters())
        length = int(
            min(LONG, math.sqrt(MOST_SCORES / self._found.trial.heads), MOST_PRODUCTS / max(size, 1))
        )
        return self._make.one("long", 1, length, is_extreme=True) if length > MEDIUM else None

    def for_matching(self) -> Input:
        return self._make.one("matching", 4, 16)


@dataclasses.dataclass
class _OfTensors:
    """For a module that takes no sequence: random values in the shapes of some arguments that it runs on."""

    example: Mapping[str, Any]
    seed: int

    def _drawn(self, name: str, scale: float = 1.0, is_extreme: bool = False) -> Input:
        random = generator(self.seed, name)
        data = {id(tensor) for tensor in Input("", named=self.example).data() if tensor.is_floating_point()}
        named = {
            k: torch.randn(v.shape, generator=random) * scale if id(v) in data else v
            for k, v in self.example.items()
        }
        return Input(name, named=named, is_extreme=is_extreme)

    def usual(self) -> Iterator[Input]:
        yield from (
            self._drawn("plain"),
            self._drawn("small-values", 1e-3),
            self._drawn("large-values", 100.0),
        )
        yield dataclasses.replace(self._drawn("large-scores"), weights="sharp")

    def plain(self, name: str) -> Input:
        return self._drawn(name, is_extreme=True)

    def longest(self) -> Input | None:
        return None

    def for_matching(self) -> Input:
        return self._drawn("matching")


def guess(subject: Subject, seed: int) -> dict[str, Tensor]:
    """Arguments on which a module runs, from the sizes of its first layer. It is empty if none is found."""
    parameters = inspect.signature(subject.module.forward).parameters.values()
    names = [
        p.name
        for p in parameters
        if p.default is p.empty and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    ]
    first = next(
        (
            m
            for m in subject.module.modules()
            if isinstance(m, (nn.Conv1d, nn.Conv2d, nn.Linear, nn.Embedding))
        ),
        None,
    )
    held = [
        v for m in subject.module.modules() for k, v in vars(m).items() if k in ("img_size", "image_size")
    ]
    sides = [*(size if isinstance(size, int) else size[0] for size in held), 32, 64, 224, 28]
    shapes: list[tuple[int, ...]] = []
    if isinstance(first, (nn.Conv1d, nn.Conv2d)):
        shapes = [(2, first.in_channels, *[side] * len(first.kernel_size)) for side in sides]
    elif isinstance(first, nn.Linear):
        shapes = [(2, 9, first.in_features), (5, first.in_features), (2, 8, 8, first.in_features)]
        shapes += [(2, channels, side, side) for side in sides for channels in (3, 1)]
    random = generator(seed, "guess")
    draws = [functools.partial(torch.randn, shape) for shape in shapes]
    if isinstance(first, nn.Embedding):
        draws.append(functools.partial(torch.randint, 1, first.num_embeddings, (2, 9)))
    for draw in draws:
        with contextlib.suppress(Exception):
            named = {name: draw(generator=random) for name in names}
            subject.run(Input("guess", named=named), torch.float32)
            return named
    return {}
