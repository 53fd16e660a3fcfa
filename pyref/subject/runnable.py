"""A class that is known to run on a sequence, and the arguments that it takes a case in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyref.subject.building import Recipe
from pyref.subject.masking import Masker
from pyref.subject.masks import MaskArgument, Unsupported
from pyref.subject.trial import Trial


@dataclasses.dataclass
class Runnable:
    recipe: Recipe
    trial: Trial
    settings: Mapping[str, Any]  # what --set demands
    masks: list[MaskArgument]
    is_causal: bool  # it hides the future with no mask given
    lengths: tuple[int, int]  # the only length that it takes, and the longest; 0 for no such limit

    @property
    def config(self) -> Mapping[str, Any]:
        """What is known of its design."""
        is_stack = "num_layers" in self.recipe.claims or (self.recipe.is_lent and not self.trial.width)
        return {"num_layers": self.recipe.offered["num_layers"]} if is_stack else {}

    @functools.cached_property
    def masker(self) -> Masker:
        """Making this runs the class, so it must first be asked for while nothing watches."""
        return Masker(self)

    def beside_masks(
        self, batch: int, places: range, types: Tensor | None, dtype: torch.dtype
    ) -> dict[str, Any]:
        """The arguments that give the tokens their positions and types."""
        call, only = self.trial.call, self.lengths[0]
        if only and len(places) != only:
            raise Unsupported(f"the class takes sequences of length {only} only")
        if places.step > 1 and not self.trial.tables.packing and not call.named("positions"):
            raise Unsupported("the class takes no positions")
        if types is not None and types.any() and not call.named("types"):
            raise Unsupported("the class takes no token types")
        positions = torch.tensor(places).expand(batch, -1)
        return {
            **self.trial.supplied(places, batch, dtype),
            **{argument.name: positions for argument in call.named("positions") if places.step > 1},
            **{argument.name: types for argument in call.named("types") if types is not None},
        }
