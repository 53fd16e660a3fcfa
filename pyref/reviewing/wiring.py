"""Reads from a Graph which weights an attention or a feed-forward network uses, and in what order.

The order of features between two projections is the class's own affair: q, k and v may be fused in any
order or interleaved, as long as the projections agree. So the order follows the wiring where that is the
same at every position, and otherwise stays as stored, so that the review finds a scrambled reshape.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from reviewing import CannotInfer
from reviewing.graph import Context, Gate, Graph, Node, Normed, Projection, Scores


@dataclasses.dataclass
class Linear:
    """The labels of a linear layer's parameters, laid out as nn.Linear's. A bias that it lacks is 0."""

    weight: Tensor
    bias: Tensor


@dataclasses.dataclass
class Attention:
    q: Linear
    k: Linear
    v: Linear
    out: Linear | None
    head_dim: int
    rope: str | None
    entry: Node  # what the queries are projected from
    start: int
    end: int


@dataclasses.dataclass
class FeedForward:
    up: Linear
    gate: Linear | None
    down: Linear
    activation: str
    entry: Node
    start: int
    end: int


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "leaky_relu": F.leaky_relu,
    "tanh": torch.tanh,
    "none": torch.clone,
}


class Wiring:
    """A feature, one output of a linear layer, is known by the label of its first weight."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._weights: dict[int, Tensor] = {}
        self._biases: dict[int, int] = {}
        for node in graph.of_kind(Projection):
            rows = node.right.mT.flatten(0, 1)
            biases = node.biases.view(node.shape).amax(1).flatten()
            for feature, row, bias in zip(rows[:, 0].tolist(), rows, biases.tolist()):
                self._weights.setdefault(feature, row)
                self._biases[feature] = bias or self._biases.get(feature, 0)
        self._rank = {feature: rank for rank, feature in enumerate(self._weights)}

    def features(self, labels: Tensor, rotated: bool = False) -> Tensor:
        """The feature that each element is a value of, or the one that it was rotated with; 0 for none."""
        labels = self.graph.before(labels, [Normed])
        found = torch.zeros_like(labels)
        for node in self.graph.owners(labels):
            if isinstance(node, Projection):
                held = node.holds(labels)
                if rotated:
                    found[held] = self.features(node.partners[labels[held] - node.start])
                else:
                    batch, _, column = node.locate(labels[held])
                    found[held] = node.right[batch, 0, column]
        return found

    def linear(self, features: Sequence[int]) -> Linear:
        weight = torch.stack([self._weights[feature] for feature in features])
        return Linear(weight, torch.tensor([self._biases[feature] for feature in features]))

    def _stored(self, features: Iterable[int]) -> list[int]:
        return sorted(set(features) - {0}, key=self._rank.__getitem__)

    def consume(self, nodes: Sequence[Projection]) -> tuple[Tensor, Linear]:
        """What one token feeds into a linear layer that may be applied in pieces, and that layer."""
        inputs = torch.cat([node.left[:, 0].flatten() for node in nodes])
        rows = torch.cat([node.right.flatten(0, 1) for node in nodes])
        firsts: dict[int, int] = {}
        for place, label in enumerate(rows[:, 0].tolist()):
            firsts.setdefault(label, place)
        places = list(firsts.values())
        bias = torch.stack([node.biases.view(node.shape).amax((0, 1)) for node in nodes]).amax(0)
        return inputs[places], Linear(rows[places].T, bias)

    def attention(self, contexts: Sequence[Context], outs: Sequence[Projection]) -> Attention:
        sides = {node: self._sides(node, context) for context in contexts for node in self._scores(context)}
        queries, keys = ([pair[side] for pair in sides.values()] for side in (0, 1))
        values = [context.right for context in contexts]
        q, k, v = (self._stored(self._all(operands)) for operands in (queries, keys, values))
        if not (q and k and v):
            raise CannotInfer("its attention does not project each of the queries, keys and values")
        entry = self.graph.latest(self.graph.before(queries[0], [Normed]))
        assert isinstance(entry, Projection)
        head_dim, width = queries[0].shape[-1], entry.left.shape[-1]
        fused = self._stored([*q, *k, *v])
        if len(fused) == 3 * width < len(q) + len(k) + len(v):  # split only after a scrambling reshape
            q, k, v = fused[:width], fused[width:-width], fused[-width:]

        out = None
        rope = self._rope(queries[0]) or self._rope(keys[0])
        if outs:
            inputs, out = self.consume(outs)
            is_plain = len(q) == len(k) == len(v) and not rope
            if is_plain and all(map(self._is_steady, [*queries, *keys, *values])):
                wired = self._wired(inputs, sides)
                if wired and [sorted(order) for order in wired[:3]] == [sorted(q), sorted(k), sorted(v)]:
                    q, k, v, columns = wired
                    out.weight = out.weight[:, columns]
        linears = self.linear(q), self.linear(k), self.linear(v)
        end = max(node.start for node in (*contexts, *outs))
        return Attention(*linears, out, head_dim, rope, entry.source, entry.start, end)

    def _scores(self, context: Context) -> list[Scores]:
        return [node for node in self.graph.owners(context.left) if isinstance(node, Scores)]

    def _sides(self, scores: Scores, context: Context) -> tuple[Tensor, Tensor]:
        """Queries and keys as (batch, position, feature).

        The keys are the side whose positions are summed over when the values are mixed.
        """
        row = context.left[0, -1]
        _, rows, _ = scores.locate(row[scores.holds(row)])
        if len(set(rows.tolist())) > 1:
            return scores.right.mT, scores.left
        return scores.left, scores.right.mT

    def _all(self, operands: Sequence[Tensor]) -> list[int]:
        found = [self.features(labels, rotated).flatten() for labels in operands for rotated in (False, True)]
        return torch.bincount(torch.cat(found)).nonzero().flatten().tolist()

    def _is_steady(self, labels: Tensor) -> bool:
        features = self.features(labels)
        return bool((features == features[:, :1]).all())

    def _rope(self, labels: Tensor) -> str | None:
        feature, partner = (int(self.features(labels[0, -1, :1], rotated)) for rotated in (False, True))
        if not feature or not partner:
            return None
        return "neighbours" if abs(self._rank[feature] - self._rank[partner]) == 1 else "halves"

    def _wired(self, inputs: Tensor, sides: dict[Scores, tuple[Tensor, Tensor]]) -> list[list[int]] | None:
        """Goes back from each input of the output projection to its value, queries and keys."""
        heads: dict[int, list[tuple[int, int]]] = {}
        for context in self.graph.owners(inputs):
            if not isinstance(context, Context):
                return None
            held = context.holds(inputs)
            batch, row, column = context.locate(inputs[held])
            values = self.features(context.right[batch, 0, column]).tolist()
            scores = context.left[batch, row].amax(-1).tolist()
            for score, value, place in zip(scores, values, held.nonzero().flatten().tolist()):
                heads.setdefault(score, []).append((value, place))

        order: list[list[int]] = [[], [], [], []]
        for score, members in sorted(heads.items(), key=lambda head: head[1][0][1]):
            node = self.graph.latest(torch.tensor(score))
            if not isinstance(node, Scores):
                return None
            queries, keys = sides[node]
            index, _, _ = node.locate(torch.tensor(score))
            pairs = zip(self.features(queries[index, 0]).tolist(), self.features(keys[index, 0]).tolist())
            columns = [*zip(*pairs), *zip(*members)]
            if len(members) != queries.shape[-1]:
                return None
            for found, more in zip(order, columns):
                found.extend(more)
        return order

    def feed_forward(self, downs: Sequence[Projection]) -> FeedForward:
        hidden, down = self.consume(downs)
        node = downs[0].source
        activated, values, gate = downs[0].left, downs[0].consumed, None
        if isinstance(node, Gate):
            first, second = (factor.flatten()[hidden - node.start] for factor in node.factors)
            activated, values = node.factors[0], node.first_values
            if self._activation(activated, values) == "none":
                first, second, activated, values = second, first, node.factors[1], node.second_values
            gate, hidden = self._projected(first), second
        up = self.graph.latest(hidden)
        assert isinstance(up, Projection)
        activation = self._activation(activated, values)
        return FeedForward(
            self._projected(hidden), gate, down, activation, up.source, up.start, downs[-1].start
        )

    def _projected(self, labels: Tensor) -> Linear:
        features = self.features(labels).tolist()
        if 0 in features:
            raise CannotInfer("its feed-forward network is not two linear layers with an activation between")
        return self.linear(features)

    def _activation(self, labels: Tensor, after: Tensor) -> str:
        """The nearest of the usual activations."""
        node = self.graph.latest(labels)
        if not isinstance(node, Projection):
            return "none"
        held = node.holds(labels)
        before, after = node.values[labels[held] - node.start].nan_to_num(), after[held].nan_to_num()
        # A quantile, so that dropout left on in eval mode does not decide.
        gaps = {name: (f(before) - after).abs()[:4096].quantile(0.7) for name, f in _ACTIVATIONS.items()}
        return min(gaps, key=lambda name: float(gaps[name]))
