"""The inputs of a comparison, said in a way that does not depend on either side's arguments."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pyref.flow.tracing import flatten

# The lengths of the cases that go past most windows and buckets, and past the longest of them.
MEDIUM, LONG = 300, 4133
# The longest case keeps within these multiplications, attention scores and output values.
MOST_PRODUCTS, MOST_SCORES, MOST_OUTPUTS = 6e10, 4e7, 3e7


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
    weights: str = "usual"  # or "sharp" or "faint"
    is_extreme: bool = False  # a correct block may be unable to take it

    def data(self) -> list[Tensor]:
        """The tensors that are neither masks nor positions."""
        named = [
            value for name, value in self.named.items() if not any(word in name for word in ("mask", "pos"))
        ]
        return flatten([self.x, self.memory, *named])

    def sizes(self) -> tuple[int, int]:
        """The batch and the length. An image or a sound has no length."""
        sequences = [t for t in self.data() if t.dim() > 1 and (t is self.x or not t.is_floating_point())]
        return max((len(t) for t in self.data() if t.dim()), default=1), max(
            (t.shape[1] for t in sequences), default=0
        )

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
            fields["padding"] = padded(batch, length, side == "left")
        if fields.pop("pads_memory", False):
            fields["memory_padding"] = padded(batch, memory_length, is_left=False)
        if kind := fields.pop("masking", None):
            noise = torch.randn(length, length, generator=random).fill_diagonal_(0)
            fields["mask"] = noise > 0.5 if kind is bool else noise
        return Input(name, x, **{"is_causal": self.causalities[-1], **fields})

    def usual(self) -> Iterator[Input]:
        """The smallest come first, since a difference is traced on the first that shows it."""
        for is_causal in self.causalities:
            kind = "causal" if is_causal else "plain"
            yield self.one(kind, 2, 9, is_causal=is_causal)
            yield self.one(f"{kind}-longer", 1, 45, is_causal=is_causal)
            for side in ("right", "left"):
                yield self.one(f"{kind}-{side}-padding", 3, 13, is_causal=is_causal, side=side)
        yield self.one("one-token", 2, 1)
        if self.memory_width:
            yield self.one("memory-padding", 3, 9, pads_memory=True)
        if self.width:
            yield self.one("small-values", 2, 9, 1e-3)
            yield self.one("large-values", 2, 9, 100.0)
        yield self.one("large-batch", 35, 5, is_extreme=True)

    def with_other_weights(self) -> Iterator[Input]:
        yield self.one("large-scores", 2, 9, weights="sharp")
        yield self.one("small-weights", 2, 9, 1e-2, weights="faint")

    def with_masks(self) -> Iterator[Input]:
        is_causal = self.causalities[0]
        yield self.one("bool-mask", 2, 9, masking=bool, is_causal=is_causal)
        yield self.one("float-mask", 2, 9, masking=float, is_causal=is_causal)
        yield self.one("both-masks", 3, 13, masking=bool, side="right", is_causal=is_causal)

    def medium(self, length: int) -> Iterator[Input]:
        if "seq" not in self.pinned:
            yield self.one("medium", 1, length, is_extreme=True)
            yield self.one("medium-left-padding", 1, length, side="left", is_extreme=True)
