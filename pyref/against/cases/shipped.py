"""Makes a class the reference for a candidate with its own weights, so that none may be random."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyref.against.cases.inputs import Input
from pyref.against.cases.sides import Side
from pyref.against.cases.subject import Subject, Weights
from pyref.against.trace.tape import weights_of
from pyref.base import vocabulary
from pyref.base.errors import Refusal, guess
from pyref.subject import signatures
from pyref.subject.building import Recipe

_ADVICE = "--against-new takes an expression that builds the class and loads its checkpoint"


def recipe(side: Side, settings: Mapping[str, Any]) -> Recipe:
    """The class at its own sizes. One that had to be guessed could have other heads than the candidate."""
    own = next(found for found in side.recipes({}, settings) if found.own_sizes)
    parameters = signatures.parameters_of(side.namespace[side.name])
    for name, parameter in {} if side.new else parameters.items():
        if parameter.default is parameter.empty and vocabulary.meaning(name, parameters) not in settings:
            raise Refusal(
                f"{side.name} must be built as the candidate was, and its argument {name} has no default. "
                f"Give the call with --against-new, as in '{side.name}(...)'"
            )
    return own


class Filled:
    """The weights that the constructor loads or, if it draws any at random, those of the candidate's file."""

    def __init__(self, reference: Subject, stored: Weights, notes: list[str]) -> None:
        self._reference, self._notes = reference, notes
        modules = []
        for seed in (1, 2):
            torch.manual_seed(seed)
            modules.append(reference.build(torch.float32))
        self.weights, others = ({k: w.detach().float() for k, w in weights_of(m).items()} for m in modules)
        drawn = [name for name, weight in self.weights.items() if not weight.equal(others[name])]
        self._lacking: list[str] = []
        if drawn and not stored:
            raise Refusal(f"{reference.name} draws weights at random, such as {drawn[0]}. {_ADVICE}")
        if drawn:
            self._fill(stored)
        else:  # a checkpoint cannot be read while float32 is lifted to float64
            reference.build = lambda dtype: copy.deepcopy(modules[0]).to(dtype)

    def _fill(self, stored: Weights) -> None:
        found = [(own, _named(stored, name)) for name, own in self.weights.items()]
        by_address = {own.data_ptr(): value for own, value in found if value is not None}
        for name, own in self.weights.items():
            value = by_address.get(own.data_ptr())  # a tied weight is stored under one of its names
            if value is None:
                # Exporters drop a bias of zeros, and store equal weights once.
                alike = (other.float() for other in stored.values() if other.shape == own.shape)
                is_implied = not own.any() or any(map(own.equal, alike))
                self._lacking += [] if is_implied else [name]
            elif value.shape != own.shape:
                raise Refusal(
                    f"{name} has shape {list(own.shape)} in {self._reference.name}, and "
                    f"{list(value.shape)} in the file. Give the call that builds it with --against-new"
                )
            else:
                self.weights[name] = value.float()
        self._notes.append(
            f"{self._reference.name} loads no checkpoint, so it was given the file's weights by name. "
            "A wrong weight in the file cannot show."
        )

    def check(self, input: Input) -> None:
        """Raises if the output depends on a weight that the file lacks, as when an exporter has folded it."""
        poisoned = {name: self.weights[name] * torch.nan for name in self._lacking}
        self._reference.load({**self.weights, **poisoned})
        # Recording says why it does not run, if it does not.
        output = guess(self._reference.run, input, torch.float32) if self._lacking else None
        self._reference.load(self.weights)
        if output is not None and output.isnan().any():
            raise Refusal(
                f"the file has no tensor for {len(self._lacking)} of the weights of {self._reference.name}, "
                f"such as {self._lacking[0]}. {_ADVICE}"
            )


def _named(stored: Weights, name: str) -> Tensor | None:
    """The tensor of that name or, if a wrapper was exported, the only one that ends in it."""
    ending = [key for key in stored if key.endswith(f".{name}")]
    shortest = [key for key in ending if len(key) == min(map(len, ending))]
    return stored.get(name, stored[shortest[0]] if len(shortest) == 1 else None)
