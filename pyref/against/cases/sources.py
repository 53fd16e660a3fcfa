"""Makes the inputs that a reference takes: sequences, the arguments of a model, or any other tensors."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pyref.against.cases import inputs, models, sides
from pyref.against.cases.inputs import LARGE, LONG, MEDIUM, Input, Sequences, generator, special_ids
from pyref.against.cases.subject import Subject
from pyref.base.errors import Refusal, guess
from pyref.subject import tables
from pyref.subject.tables import Tables

_SAMPLES = 4000  # of a sound
_NO_MASK = "--set causal cannot be met: {} takes no mask that decides whether it hides the future"


class Inputs(Protocol):
    def usual(self) -> Iterator[Input]: ...

    def each(self, name: str, batch: int, length: int, **fields: Any) -> list[Input]:
        """One input of each causality, the plainest first. A size that is pinned stays as it is."""

    def sized(self, batch: int, length: int, side: str = "") -> Input:
        """The plainest input at those sizes, whatever is pinned, with any padding on that side."""

    def longest(self) -> Iterable[Input]: ...

    def for_matching(self) -> Input:
        """One with enough tokens to reach every expert."""


def of(
    reference: Subject, settings: Mapping[str, Any], given: Mapping[str, Any], seed: int, is_for_class: bool
) -> Inputs:
    found: Inputs | None = None
    if reference.runnable:
        return _OfSequences(reference, settings, seed, is_for_class)
    if models.is_model(reference.module):
        make = functools.partial(models.Inputs, reference, settings, seed)
        found = guess(make) if given else make()
    found = found or _OfTensors(example(reference, seed) or given, seed)
    if "causal" in settings and settings["causal"] != found.sized(1, 2).is_causal:
        raise Refusal(_NO_MASK.format(reference.name))
    return found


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
        self, reference: Subject, settings: Mapping[str, Any], seed: int, is_for_class: bool
    ) -> None:
        assert reference.runnable
        self._reference, self._found = reference, reference.runnable
        trial = self._found.trial
        self._takes_positions = is_for_class and (trial.tables.packing or trial.call.named("positions"))
        embeddings = [m for m in reference.module.modules() if isinstance(m, nn.Embedding)]
        rows = embeddings[0].num_embeddings if embeddings else 6
        vocabulary = sides.stated(reference).get("vocab_size") or rows
        ids = torch.tensor([n for n in range(vocabulary) if all(n != m.padding_idx for m in embeddings)])
        memory = trial.width if trial.call.named("memory") else 0
        special = special_ids(vocabulary, (), (embeddings[0].padding_idx or 0) if embeddings else 0)
        causalities, lengths = self._causalities(settings), self._found.lengths
        self._make = Sequences(trial.width, ids, special, memory, causalities, lengths, settings, seed)

    def _causalities(self, settings: Mapping[str, Any]) -> tuple[bool, ...]:
        """A reference that takes a mask is given a causal one always only where its own model would."""
        is_layer = bool(self._found.trial.width)
        if self._found.is_causal or not self._reference.leaves_future_to_mask(is_layer):
            if settings.get("causal", self._found.is_causal) != self._found.is_causal:
                raise Refusal(_NO_MASK.format(self._reference.name))
            return (self._found.is_causal,)
        if "causal" in settings:
            return (settings["causal"],)
        return (True,) if models.is_decoder(self._reference.module) else (False, True)

    def usual(self) -> Iterator[Input]:
        make = self._make
        yield from make.usual()
        if not self._reference.is_checkpoint:
            yield from make.with_other_weights()
        yield from make.with_masks()
        if self._takes_positions:
            yield make.one("spaced-positions", 2, 9, stride=3)
        yield from make.medium(MEDIUM)

    def each(self, name: str, batch: int, length: int, **fields: Any) -> list[Input]:
        return list(self._make.each(name, batch, length, **fields))

    def sized(self, batch: int, length: int, side: str = "") -> Input:
        return self._make.unpinned(batch, length, side)

    def longest(self) -> Iterable[Input]:
        size = sum(parameter.numel() for parameter in self._reference.module.parameters())
        by_scores = math.sqrt(inputs.MOST_SCORES / self._found.trial.heads)
        by_products = inputs.MOST_PRODUCTS / max(size, 1)
        length = int(min(LONG, by_scores, by_products, self._reference.affordable_length(self.sized)))
        return self._make.longest(length) if length > MEDIUM else ()

    def for_matching(self) -> Input:
        return self._make.one("matching", 4, 16)


@dataclasses.dataclass
class _OfTensors:
    """For a module that takes no sequence: random values in the shapes of some arguments that it runs on."""

    example: Mapping[str, Any]
    seed: int

    def _drawn(self, name: str, scale: float = 1.0, **fields: Any) -> Input:
        random = generator(self.seed, name)
        data = {id(tensor) for tensor in Input("", named=self.example).data() if tensor.is_floating_point()}
        named = {
            k: torch.randn(v.shape, generator=random) * scale if id(v) in data else v
            for k, v in self.example.items()
        }
        return Input(name, named=named, **fields)

    def usual(self) -> Iterator[Input]:
        yield self._drawn("plain", is_basic=True)
        yield self._drawn("small-values", 1e-3)
        yield self._drawn("large-values", 100.0, trait=LARGE)
        yield self._drawn("large-scores", weights="sharp")

    def each(self, name: str, batch: int, length: int, **fields: Any) -> list[Input]:
        fields.pop("side", None)
        return [self._drawn(name, **fields)]

    def sized(self, batch: int, length: int, side: str = "") -> Input:
        return self._drawn("trial")

    def longest(self) -> Iterable[Input]:
        return ()

    def for_matching(self) -> Input:
        return self._drawn("matching")


def example(subject: Subject, seed: int) -> dict[str, Tensor]:
    """Arguments on which a module runs, from the sizes of its first layer. It is empty if none is found."""
    parameters = inspect.signature(subject.module.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty]
    names = [p.name for p in required if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    parts = list(subject.module.modules())
    first = next((m for m in parts if isinstance(m, (nn.Conv1d, nn.Conv2d, nn.Linear, nn.Embedding))), None)
    held = [value for m in parts for name, value in vars(m).items() if name in ("img_size", "image_size")]
    sides = [*(size if isinstance(size, int) else size[0] for size in held), 32, 64, 224, 28]
    shapes: list[tuple[int, ...]] = []
    if isinstance(first, (nn.Conv1d, nn.Conv2d)):
        shapes = [(2, first.in_channels, *[side] * len(first.kernel_size)) for side in sides]
        shapes += [(2, 1, _SAMPLES), (2, _SAMPLES)] if first.in_channels == 1 else []
        shapes.sort(key=lambda shape: shape[-1] != _SAMPLES)
    elif isinstance(first, nn.Linear):
        shapes = [(2, 9, first.in_features), (5, first.in_features), (2, 8, 8, first.in_features)]
        shapes += [(2, channels, side, side) for side in sides for channels in (3, 1)]
    random = generator(seed, "guess")
    draws = [functools.partial(torch.randn, shape) for shape in shapes]
    if isinstance(first, nn.Embedding):
        draws.append(functools.partial(torch.randint, 1, first.num_embeddings, (2, 9)))
    for draw in draws:
        named = {name: draw(generator=random) for name in names}
        if guess(subject.run, Input("guess", named=named), torch.float32) is not None:
            return named
    return {}
