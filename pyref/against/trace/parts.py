"""Recognises the parts of a Transformer on a tape, by how values flow and never by names."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

from torch import nn

from pyref.against.trace.tape import MOVES, Step, Tape, reach
from pyref.against.trace.watching import MODULE
from pyref.subject.instance import PRODUCTS

_RECTIFIERS = {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish", "softplus"}
NONLINEAR = _RECTIFIERS | {"sigmoid", "tanh", "erf", "softmax", "topk"}
# Calls that turn scores into attention weights.
_WEIGHING = ("softmax", "exp", "sigmoid", "relu")
TRIGONOMETRY = ("cos", "sin", "polar")


def back_to_products(start: Iterable[Step]) -> list[Step]:
    """The steps that some came from, as far as the nearest matrix products."""
    return list(reach(start, lambda step: [] if step.name in PRODUCTS else step.data_parents()))


def is_move(step: Step) -> bool:
    return step.name in MOVES or step.name in (MODULE, "dropout")


def is_norm(step: Step) -> bool:
    return step.name == MODULE and is_in_norm(step)


def is_in_norm(step: Step) -> bool:
    return "norm" in type(step.call.module).__name__.lower()


def is_leaf(module: nn.Module | None) -> bool:
    return module is not None and not list(module.children())


def origin(step: Step) -> Step:
    """The step that computed these values."""
    while is_move(step) and step.parents:
        step = (step.data_parents() or step.parents)[0]
    return step


def is_residual(step: Step, skip: Step) -> bool:
    """Whether the other operand of a sum was computed from this one, through a projection."""
    branch = [parent for parent in step.data_parents() if parent is not skip]
    between = list(reach(branch, lambda s: [p for p in s.data_parents() if p.index >= skip.index]))
    is_bias = step.values[0].dim() > 3  # as one that layers share, on their scores
    return skip in between and not is_bias and any(s.is_weight_product() for s in between if s is not skip)


def layers_of(root: nn.Module) -> list[str]:
    """The paths of the layers of a stack or a model."""
    layers: list[str] = []
    for path, module in root.named_modules():
        is_inner = any(path.startswith(f"{layer}.") for layer in layers) or re.search("expert|head", path)
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and not is_inner and len(module):
            # A hybrid has layers of several classes.
            kinds = {re.sub(".*(Layer|Block)$", "Layer", type(child).__name__) for child in module}
            is_alike = len(kinds) == 1 and not is_leaf(module[0])
            layers += [f"{path}.{index}".lstrip(".") for index in range(len(module))] if is_alike else []
    return layers


def layer_of(path: str, layers: Iterable[str]) -> str:
    """The layer that a module is in, or an empty string."""
    return next((layer for layer in layers if f"{path}.".startswith(f"{layer}.")), "")


class Parts:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.layers = layers_of(tape.root)
        products = [step for step in tape.steps if step.is_data_product()]
        before = {step: back_to_products(step.data_parents()) for step in products}
        earlier = {step: {s for s in before[step] if s.is_data_product()} for step in products}
        # The products of attention weights and values, and those of queries and keys.
        self.contexts = {p for p in products if earlier[p] and any(s.name in _WEIGHING for s in before[p])}
        self.scores = {step for context in self.contexts for step in earlier[context]} - self.contexts

    @functools.cached_property
    def on_scores(self) -> set[Step]:
        """The steps between the scores and the next product, as far as a softmax."""

        def onward(step: Step) -> list[Step]:
            return [] if step.name == "softmax" else [c for c in step.children if c.name not in PRODUCTS]

        return set(reach(self.scores, onward)) - self.scores

    @functools.cached_property
    def head_norms(self) -> dict[Step, list[Step]]:
        """For each product of queries and keys, the norms that those went through."""
        return {
            scores: [s for parent in scores.data_parents() for s in back_to_products([parent]) if is_norm(s)]
            for scores in self.scores
        }

    @functools.cached_property
    def angles(self) -> set[Step]:
        """The steps that RoPE's angles come from."""
        trigonometry = [step for step in self.tape.steps if step.name in TRIGONOMETRY and self.rotated]
        return set(reach([parent for step in trigonometry for parent in step.parents], lambda s: s.parents))

    @functools.cached_property
    def rotated(self) -> set[Step]:
        """The queries and keys as they go into RoPE."""
        trigonometry = [step for step in self.tape.steps if step.name in TRIGONOMETRY and not step.is_data]
        tables = set(reach(trigonometry, lambda step: [c for c in step.children if not c.is_data]))
        chains = {
            step: list(reach(step.data_parents(), _moved_from))
            for step in self.tape.steps
            if step.name == "mul" and step.is_data and step.values and tables.intersection(step.parents)
        }
        # Without a negated copy, each product takes only one member of each pair.
        members = 1 if any(s.name == "neg" for chain in chains.values() for s in chain) else 2
        entries = set()
        for step, chain in chains.items():
            shared = {s for other in chains if other is not step for s in chains[other]}
            width = members * step.values[0].shape[-1]
            whole = [s for s in chain if len(s.values) == 1 and s.values[0].shape[-1] == width]
            entries.update([s for s in whole if s in shared or step.values[0].is_complex()][:1])
        return entries


def _moved_from(step: Step) -> list[Step]:
    return step.data_parents()[:1] if is_move(step) or step.name == "neg" else []
