"""Lists the ways in which one case's masks can be put to a class. All must give the same output."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyref.subject import masks, probing
from pyref.subject.masks import Mask, Unsupported

if TYPE_CHECKING:
    from pyref.subject.runnable import Runnable

Sizes = tuple[int, int, int, int]  # batch, heads, length and the memory's length


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The masks of a case."""

    is_causal: bool
    attention: Mask | None = None
    padding: Mask | None = None
    memory: Mask | None = None
    memory_padding: Mask | None = None
    has_window: bool = False

    @staticmethod
    def of_case(config: Mapping[str, Any], inputs: Mapping[str, Tensor], batch: int) -> Wanted:
        own = "tgt" if "tgt" in inputs else "src"
        names = [f"{side}_{kind}" for side in (own, "memory") for kind in ("mask", "key_padding_mask")]
        given = [Mask.from_pytorch(inputs[n], batch, "padding" in n) if n in inputs else None for n in names]
        attention, padding, memory, memory_padding = given
        is_causal = config["causal"] or config["layer"] == "gpt"
        return Wanted(is_causal, attention, padding, memory, memory_padding, "window" in config)


def causal_mask(length: int) -> Mask:
    return Mask(torch.full((1, 1, length, length), -torch.inf).triu_(1), "T")


class Masker:
    def __init__(self, found: Runnable) -> None:
        self._found = found
        self._own = [argument for argument in found.masks if not argument.is_cross]
        self._stays_causal = {argument.name: self._is_causal_with(argument) for argument in self._own}
        self.flag = next((argument.name for argument in found.trial.call.named("causal_flag")), None)
        self.flag_acts_alone = self.flag is not None and not self._is_hint(self.flag)

    def ways(
        self, wanted: Wanted, sizes: Sizes, dtype: torch.dtype, most: int | None = None
    ) -> list[dict[str, Any]]:
        """Arguments for forward. The class must take the first; it may refuse the others."""
        arguments = self._found.masks
        of_memory = [argument for argument in arguments if argument.is_cross]
        own = self._route_self(wanted, sizes[2])
        try:
            crossing = masks.routes(of_memory, wanted.memory, wanted.memory_padding)
        except Unsupported as reason:
            raise Unsupported(f"{reason} for the memory") from None
        pairs = [(way, crossing[0]) for way in own] + [(own[0], other) for other in crossing[1:]]
        return [
            {**masks.write(arguments, {**routed, **cross}, sizes, dtype), **flags}
            for (routed, flags), cross in pairs[:most]
        ]

    def _route_self(self, wanted: Wanted, length: int) -> list[tuple[dict[str, Mask], dict[str, bool]]]:
        found = self._found
        if not wanted.is_causal:
            if found.is_causal and "causal" not in found.settings:
                raise Unsupported("the class always hides the future")
            return [(routed, {}) for routed in masks.routes(self._own, wanted.attention, wanted.padding)]

        unmasked, masked = masks.routes(self._own, None, wanted.padding), []
        refusal = Unsupported("the class does not take an attention mask")
        try:
            masked = masks.routes(self._own, wanted.attention or causal_mask(length), wanted.padding)
        except Unsupported as reason:
            refusal = reason
        ways: list[tuple[dict[str, Mask], dict[str, bool]]] = []
        # A class that makes its own causal mask is first left to: giving it one would cover a fault there.
        if found.is_causal:
            ways += [(routed, {}) for routed in unmasked if all(map(self._stays_causal.get, routed))]
        if ways and wanted.has_window and found.config.get("layer") == "gpt":
            return ways  # a whole model takes a mask over the queries in place of all its own, windows too
        ways += [(routed, {}) for routed in masked]
        if self.flag:
            ways += [(routed, {self.flag: True}) for routed in masked[:1]]
            if self.flag_acts_alone:
                ways += [(routed, {self.flag: True}) for routed in unmasked]
        must_hide = found.config.get("layer") == "gpt" or found.settings.get("causal") or found.is_causal
        if not ways and not must_hide:
            raise refusal
        return ways or [(unmasked[0], {})]

    def _is_hint(self, flag: str) -> bool:
        """Under PyTorch's names, is_causal only says what the mask is, unless it is seen to do more."""
        trial = self._found.trial
        plain, flagged = trial.attempt(), trial.attempt({flag: True})
        is_pytorchs = any(probing.PYTORCH_MASK.fullmatch(argument.name) for argument in self._own)
        return flagged is None or (is_pytorchs and plain is not None and torch.equal(plain, flagged))

    def _is_causal_with(self, argument: masks.MaskArgument) -> bool:
        """Whether a mask adds to the class's own causal one, and does not replace it."""
        trial = self._found.trial
        blank = {argument.name: Mask(torch.zeros(1, 1, 1, 1), "B")}
        values = masks.write([argument], blank, trial.sizes(is_cross=True), torch.float32)
        return probing.hides_future(trial, values) or not probing.hides_future(trial)
