"""Reads from a Graph how an attention tells positions apart: by RoPE, ALiBi or a relative bias.

What is read here becomes the reference, which the class is then compared with. So a misreading cannot pass a
class, and where nothing known fits, the usual value stands and the review names the difference.
"""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyref.flow.graph import Graph, Parameter
from pyref.lift.wiring import Attention

_CLOSE = 1e-4
_CONTEXTS = [2**power for power in range(4, 21)]


def rotary(graph: Graph, attention: Attention) -> dict[str, Any]:
    """RoPE's settings, under the keys of config.json."""
    if not attention.rope:
        return {}
    config: dict[str, Any] = {"rope": attention.rope}
    width = attention.turned.shape[1]
    if width < attention.head_dim:
        config["rope_fraction"] = width / attention.head_dim
    factors = [step.constant for step in graph.steps_on(attention.turned) if step.name == "mul"]
    tables = [factor.double() for factor in factors if factor is not None]
    if not tables or width < 4:
        return config
    # At position 0 the sine is 0, which tells it from the cosine. At position 1 the angle is the frequency.
    at_zero, at_one = torch.stack(tables).nan_to_num().unbind(1)
    cos, sin = (at_one.where(at_zero != 0, 0).sum(0), at_one.where(at_zero == 0, 0).abs().sum(0))
    rates = torch.atan2(sin, cos).sort(descending=True).values[::2]
    if not rates.min() > 0:
        return config
    # A base is written in the code or its config. One that is not comes from a slip in the exponent.
    estimate = float(rates[0] / rates[1]) ** len(rates)
    files = {node.origin[0] for node in graph.nodes if node.origin}
    written = [*graph.numbers, *(number for file in files for number in _numbers(file))]
    if base := next((n for n in written if n > 1 and math.isclose(n, estimate, rel_tol=_CLOSE)), 0):
        return {**config, "rope_base": base, **_scaling(rates, base, graph.numbers)}
    # A scaling may have slowed the second pair too, and so spoilt the estimate.
    for base in dict.fromkeys(n for n in graph.numbers if n >= 50 and len(rates) > 3):
        if (scaling := _scaling(rates, base, graph.numbers)) and scaling["rope_factor"] in graph.numbers:
            return {**config, "rope_base": base, **scaling}
    return config


@functools.cache
def _numbers(file: str) -> list[float]:
    nodes = ast.walk(ast.parse(Path(file).read_bytes())) if Path(file).is_file() else iter(())
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [float(value) for value in values if isinstance(value, (int, float)) and abs(value) < 1e30]


def _scaling(rates: Tensor, base: float, held: Sequence[float]) -> dict[str, Any]:
    """The scaling that turns the plain frequencies into these, with the usual bounds of its blend."""
    pairs = torch.arange(len(rates), dtype=torch.float64)
    plain = base ** -(pairs / len(rates))
    lost = 1 - float(rates[-1] / plain[-1])
    if lost < _CLOSE:
        return {}

    def slowed(kind: str, context: int) -> Tensor:
        """The share of each frequency that is divided by the factor."""
        if kind == "linear":
            return torch.ones_like(plain)
        if kind == "llama3":
            return ((4 - context * plain / math.tau) / 3).clamp(0, 1)
        low, high = (len(rates) * math.log(context / turns / math.tau, base) for turns in (32, 1))
        low, high = max(math.floor(low), 0), min(math.ceil(high), 2 * len(rates) - 1)
        return ((pairs - low) / max(high - low, 1e-3)).clamp(0, 1)

    contexts = [*dict.fromkeys(int(n) for n in held if n >= 16 and n == int(n)), *_CONTEXTS]
    for kind, context in [("linear", 0), *itertools.product(("llama3", "yarn"), contexts)]:
        shares = slowed(kind, context)
        if shares[-1] <= lost:
            continue
        factor = float(f"{1 / (1 - lost / float(shares[-1])):.4g}")
        if torch.allclose(rates, plain.lerp(plain / factor, shares), rtol=_CLOSE, atol=0):
            scaling = {"rope_scaling": kind, "rope_factor": factor}
            return {**scaling, "rope_context": context} if context else scaling
    return {}


def score_bias(graph: Graph, attention: Attention) -> tuple[dict[str, Any], Parameter | None]:
    """The settings of what is added to the scores by distance, and the table of a relative bias."""
    for step in graph.steps_on(attention.scores):
        if step.name not in ("add", "sub"):
            continue
        if step.parameter is not None and isinstance(table := graph.latest(step.parameter), Parameter):
            buckets = (step.parameter - table.start) // table.shape[-1]
            # T5 counts the nearest keys one by one: the past in its first half, the future in its second.
            if len(table.shape) == 2 and buckets[-1, -3:].tolist() == [2, 1, 0]:
                kinds = {0: "relative_causal", table.shape[0] // 2 + 1: "relative"}
                if kind := kinds.get(int(buckets[0, 1])):
                    return {"score_bias": kind, "relative_buckets": table.shape[0]}, table
        elif step.constant is not None:
            slopes = step.constant[-1, -3:].double().diff()
            if 0 < abs(slopes[0]) < 1e3 and math.isclose(slopes[0], slopes[1], rel_tol=_CLOSE):
                return {"score_bias": "alibi"}, None
    return {}, None
