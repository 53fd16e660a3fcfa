"""The inputs of a comparison, said in a way that does not depend on either side's arguments."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pyref.flow.tracing import flatten

# The lengths of the cases that go past most windows and buckets, and past the longest of them.
MEDIUM, LONG = 300, 4133
_LADDER = (125, 253, 509, 1021, 2045)
# The longest case keeps within these multiplications, attention scores and output values.
MOST_PRODUCTS, MOST_SCORES, MOST_OUTPUTS = 6e10, 4e7, 3e7
# A program decodes this many tokens after its first piece.
DECODED = 5
ALONE, LARGE, OWN = "an example alone", "large activations", "your own inputs"


@dataclasses.dataclass(frozen=True, eq=False)
class Input:
    name: str
    x: Tensor | None = None  # vectors or token ids, batch first
    memory: Tensor | None = None
    named: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the reference's own arguments
    is_causal: bool = False
    # These three are true, or -inf, where a key is hidden.
    padding: Tensor | None = None
    memory_padding: Tensor | None = None
    mask: Tensor | None = None
    stride: int = 1  # the distance between the positions of neighbours
    way: int = 0  # which of a class's ways to take the masks
    weights: str = "usual"  # or "sharp", "faint" or "loaded"
    is_extreme: bool = False  # a correct block may be unable to take it
    is_by_mask: bool = False  # it is causal only through a mask, which a class need not take
    is_basic: bool = False  # it is one of the plainest, which are varied further
    is_inference: bool = False  # gradients are switched off
    has_gradients: bool = False
    chunks: tuple[int, ...] = ()  # the pieces in which a program is to feed it through its cache
    options: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)  # optional arguments, by name
    shown: str = "output"  # the result that an explanation looks at
    trait: str = ""  # what it tries, in a scope's words, if no other field says so
    # The name of an input whose output it must give again, and the calls that come first on one instance.
    repeats: str = ""
    after: tuple[Input, ...] = ()

    def traits(self) -> list[str]:
        is_left = self.padding is not None and bool(self.padding[:, 0].any())
        has = {
            "a causal mask" if self.is_causal else "attention that is not causal": self.x is not None,
            "padding on the left" if is_left else "padding": self.padding is not None,
            "padding of the memory": self.memory_padding is not None,
            "bool masks": self.mask is not None and self.mask.dtype is torch.bool,
            "float masks": self.mask is not None and self.mask.dtype is not torch.bool,
            "positions with gaps": self.stride > 1,
            "extreme scores": self.weights == "sharp",
            "the weights as loaded": self.weights == "loaded",
            "a second call": bool(self.after),
            "torch.no_grad()": self.is_inference,
            **{f"the argument {name}": True for name in self.options},
            self.trait: bool(self.trait),
        }
        return [trait for trait, is_had in has.items() if is_had]

    def has_masks(self) -> bool:
        masks = self.padding, self.memory_padding, self.mask
        return self.is_causal or bool(self.options) or any(mask is not None for mask in masks)

    def data(self) -> list[Tensor]:
        """The tensors that are neither masks nor positions."""
        named = [value for name, value in self.named.items() if "mask" not in name and "pos" not in name]
        return flatten([self.x, self.memory, *named])

    def sizes(self) -> tuple[int, int]:
        """The batch and the length. An image or a sound has no length."""
        sequences = [t for t in self.data() if t.dim() > 1 and (t is self.x or not t.is_floating_point())]
        batch = max((len(t) for t in self.data() if t.dim()), default=1)
        return batch, max((t.shape[1] for t in sequences), default=0)

    def example(self, index: int) -> Input:
        """The input with one example of its batch."""
        batch, _ = self.sizes()
        cut: dict[int, Tensor] = {}

        def one(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.dim() < 2 or len(value) != batch:
                return value
            return cut.setdefault(id(value), value[index : index + 1])

        parts = {name: one(getattr(self, name)) for name in ("x", "memory", "padding", "memory_padding")}
        return dataclasses.replace(self, named={k: one(v) for k, v in self.named.items()}, **parts)


def generator(seed: int, label: str) -> torch.Generator:
    return torch.Generator().manual_seed((seed * 1_000_003 + zlib.crc32(label.encode())) % 2**63)


def special_ids(size: int, named: Iterable[int], pad: int, but: Iterable[int] = ()) -> Tensor:
    """The first and the last rows of a vocabulary and the tokens that have names, and then its padding."""
    ids = {0, 1, 2, *named, *range(size - 24, size)} - {pad, *but}
    return torch.tensor([*sorted(n for n in ids if 0 <= n < size), min(pad, size - 1)])


def padded(batch: int, length: int, is_left: bool) -> Tensor:
    """Hides up to a quarter of each example, and none of the last."""
    counts = 1 + (length // 4 - 1 + torch.arange(batch) * 3) % max(length // 4, 1)
    counts[-1] *= batch == 1
    hidden = torch.arange(length) < counts[:, None]
    return hidden if is_left else hidden.flip(1)


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Makes inputs for a module that takes a sequence."""

    width: int  # 0 for token ids
    ids: Tensor  # the ordinary ones
    special: Tensor  # those that a converter may get wrong by themselves, with any padding token last
    memory_width: int  # 0 for no memory
    causalities: tuple[bool, ...]
    lengths: tuple[int, int]  # the only length that it takes, and the longest; 0 for no such limit
    pinned: Mapping[str, Any]  # batch and seq, if they are demanded
    seed: int

    def one(self, name: str, batch: int, length: int, scale: float = 1.0, **fields: Any) -> Input:
        only, longest = self.lengths
        batch = self.pinned.get("batch", batch)
        length = self.pinned.get("seq", only or min(length, longest or length))
        random = generator(self.seed, name)
        if self.width:
            x = torch.randn(batch, length, self.width, generator=random) * scale
        else:
            x = self.ids[torch.randint(len(self.ids), (batch, length), generator=random)]
        memory_length = self.pinned.get("seq", only or min(length + 3, longest or MEDIUM, MEDIUM))
        if self.memory_width:
            fields["memory"] = torch.randn(batch, memory_length, self.memory_width, generator=random) * scale
        if (side := fields.pop("side", None)) and length > 1:
            hidden = padded(batch, length, side == "left")
            fields["padding"] = hidden.roll(-DECODED, 1) if side == "prefill" else hidden
        if fields.pop("pads_memory", False):
            fields["memory_padding"] = padded(batch, memory_length, is_left=False)
        if kind := fields.pop("masking", None):
            noise = torch.randn(length, length, generator=random).fill_diagonal_(0)
            fields["mask"] = noise > 0.5 if kind is bool else noise
        is_by_mask = len(self.causalities) > 1
        return Input(name, x, **{"is_causal": self.causalities[0], "is_by_mask": is_by_mask, **fields})

    def each(self, name: str, *sizes: Any, **fields: Any) -> Iterator[Input]:
        """One input for each causality, so that a block which takes no mask is still sent one."""
        for is_causal in self.causalities:
            own = name if is_causal is self.causalities[-1] else f"plain-{name}"
            yield self.one(own, *sizes, is_causal=is_causal, **fields)

    def unpinned(self, batch: int, length: int, side: str) -> Input:
        free = dataclasses.replace(self, lengths=(self.lengths[0], 0), pinned={})
        return free.one("trial", batch, length, side=side)

    def longest(self, length: int, shortest_step: int = 1) -> Iterator[Input]:
        """The longest input, and one below each usual limit, so that a block is tried near its own."""
        length = min(length, self.lengths[1] or length)
        if self.lengths[0] or "seq" in self.pinned:
            return
        shorter = [n for n in _LADDER if n * shortest_step < length]
        yield from (self.one(f"length-{n}", 1, n, is_extreme=True) for n in shorter)
        yield from self.each("long", 1, length, is_extreme=True)

    def usual(self) -> Iterator[Input]:
        """The smallest come first, since a difference is traced on the first that shows it."""
        for is_causal in self.causalities:
            kind = "causal" if is_causal else "plain"
            basic = functools.partial(self.one, is_causal=is_causal, is_basic=True)
            yield from (basic(kind, 2, 9), basic(f"{kind}-longer", 1, 45))
            yield from (basic(f"{kind}-{side}-padding", 3, 13, side=side) for side in ("right", "left"))
        yield from self.tokens()
        yield from self.each("one-token", 2, 1)
        if self.memory_width:
            yield from self.each("memory-padding", 3, 9, pads_memory=True)
        if self.width:
            yield from self.each("small-values", 2, 9, 1e-3)
            yield from self.each("large-values", 2, 9, 100.0, trait=LARGE)
        yield from self.each("large-batch", 35, 5, is_extreme=True)

    def tokens(self) -> Iterator[Input]:
        """The padding token comes beside real padding, so that a class which masks it by itself declines."""
        special, pad = self.special[:-1], self.special[-1:]
        for name, ids, side in (("special-tokens", special, ""), ("padding-token", pad, "right")):
            input = self.one(name, 2, max(9, len(ids) // 2 + 2), side=side, trait="special tokens")
            if not self.width and input.x is not None and input.x.shape[1] > 1:
                room = input.x.view(-1)[1:]
                room[: len(ids)] = ids[: len(room)]
                yield input

    def with_other_weights(self) -> Iterator[Input]:
        yield from self.each("large-scores", 2, 9, weights="sharp")
        yield from self.each("small-weights", 2, 9, 1e-2, weights="faint")

    def with_masks(self) -> Iterator[Input]:
        yield self.one("bool-mask", 2, 9, masking=bool)
        yield self.one("float-mask", 2, 9, masking=float)
        yield self.one("both-masks", 3, 13, masking=bool, side="right")

    def medium(self, length: int) -> Iterator[Input]:
        if "seq" not in self.pinned:
            yield from self.each("medium", 1, length, is_extreme=True)
            yield from self.each("medium-left-padding", 2, length, side="left", is_extreme=True)
