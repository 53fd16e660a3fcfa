"""Reads from a Graph which weights an attention or a feed-forward network uses, and in what order.

The order of features between two projections is the class's own affair: q, k and v may be fused in any
order or interleaved, as long as the projections agree. So the order follows the wiring where that is the
same at every position, and otherwise stays as stored, so that the review finds a scrambled reshape.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pyref.base.errors import Refusal
from pyref.base.lines import Origin, at
from pyref.flow.graph import Context, Gate, Graph, Node, Norm, Normed, Projection, Scores, Step


@dataclasses.dataclass
class Linear:
    """The labels of a linear layer's parameters, laid out as nn.Linear's. A bias that it lacks is 0."""

    weight: Tensor
    bias: Tensor
    origin: Origin | None


@dataclasses.dataclass
class Sublayer:
    entry: Node  # what its queries, or its hidden features, are projected from
    start: int
    last: Node

    @property
    def end(self) -> int:
        return self.last.start


@dataclasses.dataclass
class Attention(Sublayer):
    q: Linear
    k: Linear
    v: Linear
    out: Linear | None
    head_dim: int
    q_norm: Norm | None
    k_norm: Norm | None
    rope: str | None
    turned: Tensor  # the labels of the features of one head that RoPE turns, at the first two positions
    scores: Tensor  # the labels of one head's, by query and key
    scale: float
    reach: int | None  # how many keys the last query sees, if there is a softmax to tell from
    origins: dict[str, Origin | None]


@dataclasses.dataclass
class FeedForward(Sublayer):
    up: Linear
    gate: Linear | None
    down: Linear
    activation: str
    is_exact: bool  # the activation is that one, and not only nearest to it
    activated_at: Origin | None
    mixture: Mixture | None = None  # of which this is the first expert


@dataclasses.dataclass
class Mixture:
    router: Linear
    experts: list[FeedForward]
    per_token: int
    renormalises: bool


_COPIES = ("to_copy", "clone")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu_squared": lambda x: F.relu(x) ** 2,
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
        self._origins: dict[int, Origin | None] = {}
        for node in graph.of_kind(Projection):
            rows = node.right.mT.flatten(0, 1)
            biases = node.biases.view(node.shape).amax(1).flatten()
            for feature, row, bias in zip(rows[:, 0].tolist(), rows, biases.tolist()):
                self._weights.setdefault(feature, row)
                self._origins.setdefault(feature, node.origin)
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
        if len({len(self._weights[feature]) for feature in features}) > 1:
            where = at(self._origins[features[-1]])
            raise Refusal(f"its projection{where} goes through a latent of another width")
        weight = torch.stack([self._weights[feature] for feature in features])
        bias = torch.tensor([self._biases[feature] for feature in features])
        return Linear(weight, bias, self._origins[features[0]])

    def _stored(self, features: Iterable[int]) -> list[int]:
        return sorted(set(features) - {0}, key=self._rank.__getitem__)

    def consume(self, nodes: Sequence[Projection], part: slice = slice(None)) -> tuple[Tensor, Linear]:
        """What one token feeds into a linear layer that may be applied in pieces, and that layer."""
        inputs = torch.cat([node.left[part, 0].flatten() for node in nodes])
        rows = torch.cat([node.right[part].flatten(0, 1) for node in nodes])
        firsts: dict[int, int] = {}
        for place, label in enumerate(rows[:, 0].tolist()):
            firsts.setdefault(label, place)
        places = list(firsts.values())
        bias = torch.stack([node.biases.view(node.shape)[part].amax((0, 1)) for node in nodes]).amax(0)
        return inputs[places], Linear(rows[places].T, bias, nodes[0].origin)

    def attention(self, contexts: Sequence[Context], outs: Sequence[Projection]) -> Attention:
        sides = {node: self._sides(node, context) for context in contexts for node in self._scores(context)}
        queries, keys = ([pair[side] for pair in sides.values()] for side in (0, 1))
        values = [context.right for context in contexts]
        q, k, v = (self._stored(self._all(operands)) for operands in (queries, keys, values))
        if not (q and k and v):
            where = at(contexts[0])
            raise Refusal(f"its attention{where} does not project each of the queries, keys and values")
        if isinstance(normed := self.graph.latest(values[0]), Normed):
            raise Refusal(f"the norm of its values{at(normed)} is in no design that is known here")
        entry = self.graph.latest(self.graph.before(queries[0], [Normed]))
        assert isinstance(entry, Projection)
        head_dim, width = queries[0].shape[-1], entry.left.shape[-1]
        fused = self._stored([*q, *k, *v])
        if len(fused) == 3 * width < len(q) + len(k) + len(v):  # split only after a scrambling reshape
            q, k, v = fused[:width], fused[width:-width], fused[-width:]

        out = None
        rotated = queries[0] if self._rope(queries[0]) else keys[0]
        rope = self._rope(rotated)
        if outs:
            inputs, out = self.consume(outs)
            is_plain = len(q) == len(k) == len(v) and not rope
            if is_plain and all(map(self._is_steady, [*queries, *keys, *values])):
                wired = self._wired(inputs, sides)
                if wired and [sorted(order) for order in wired[:3]] == [sorted(q), sorted(k), sorted(v)]:
                    q, k, v, columns = wired
                    out.weight = out.weight[:, columns]
        turned = self.graph.before(rotated[0, :2], [Normed])[:, self.features(rotated[0, -1], True) > 0]
        scores = contexts[0].left[0]
        turned_at = next((s.origin for s in self.graph.steps_on(turned) if s.constant is not None), None)
        origins = {"": next(iter(sides)).origin, "in_proj": entry.origin, "rope": turned_at}
        weights = [step.result for step in self.graph.steps_on(scores[-1]) if "softmax" in step.name]
        q_norm, k_norm = (self.graph.latest(side[0]) for side in (queries, keys))
        last = max((*contexts, *outs), key=lambda node: node.start)
        return Attention(
            *(entry.source, entry.start, last, self.linear(q), self.linear(k), self.linear(v), out, head_dim),
            q_norm=q_norm.norm if isinstance(q_norm, Normed) else None,
            k_norm=k_norm.norm if isinstance(k_norm, Normed) else None,
            rope=rope,
            turned=turned,
            scores=scores,
            scale=math.prod(self._scale(labels[0, 0, :1]) for labels in (queries[0], keys[0], scores[None])),
            reach=int((weights[0] > 0).sum()) if weights else None,
            origins=origins,
        )

    def _scale(self, labels: Tensor) -> float:
        """The product of the numbers that an element was multiplied by."""
        steps = self.graph.steps_on(self.graph.before(labels, [Normed]))
        powers = {"mul": 1, "div": -1}
        return math.prod(abs(step.scalar) ** powers.get(step.name, 0) for step in steps if step.scalar)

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
        routers = [node for node in self.graph.routers if node.depth == downs[0].depth - 1]
        if not routers:
            return self._network(downs)
        router = routers[0]
        assert isinstance(router, Projection)
        experts = [self._network([node], slice(n, n + 1)) for node in downs for n in range(len(node.right))]
        experts = list({int(e.down.weight.min()): e for e in experts}.values())
        experts.sort(key=lambda expert: int(expert.down.weight.min()))
        if len(experts) != router.shape[-1]:
            raise Refusal(
                f"its router{at(router)} chooses among {router.shape[-1]} experts, and {len(experts)} "
                "feed-forward networks ran. Experts that every token uses are in no design that is known here"
            )
        for step in self.graph.steps_on(router.labels()):
            if step.name not in ("add", "softmax", *_COPIES):
                raise Refusal(f"its router applies {step.name}{at(step.origin)}, and not a softmax alone")
        firsts = torch.cat([node.labels()[..., 0].flatten() for node in downs])
        shares = [step.constant for step in self.graph.steps_on(firsts) if step.name == "mul"]
        mean = sum(float(s.nansum()) for s in shares if s is not None) / math.prod(router.shape[:-1])
        linear = self.linear(router.right[0, 0].tolist())
        mixture = Mixture(linear, experts, self.graph.routers[router], not 0 < mean < 0.999)
        return dataclasses.replace(experts[0], mixture=mixture, start=router.start, last=downs[-1])

    def _network(self, downs: Sequence[Projection], part: slice = slice(None)) -> FeedForward:
        hidden, down = self.consume(downs, part)
        node = downs[0].source
        activated, values, gate = downs[0].left, downs[0].consumed, None
        if isinstance(node, Gate):
            # The gate is the factor that is activated, or else the first.
            gated = int(not self._activating(node.factors[0]) and bool(self._activating(node.factors[1])))
            activated, values = node.factors[gated], node.values[gated]
            factors = [factor.flatten()[hidden - node.start] for factor in node.factors]
            gate, hidden = self._projected(factors[gated]), factors[1 - gated]
        up = self.graph.latest(hidden)
        assert isinstance(up, Projection)
        steps = self._activating(activated)
        origin = steps[0].origin if steps else up.origin
        activation = self._activation(activated, values)
        linears = self._projected(hidden), gate, down
        return FeedForward(up.source, up.start, downs[-1], *linears, *activation, origin)

    def _activating(self, labels: Tensor) -> list[Step]:
        """What was done to projected features, other than adding a bias, copying or scaling them."""
        steps = self.graph.steps_on(labels.flatten()[:1])
        return [s for s in steps if s.parameter is None and s.name not in (*_COPIES, "mul", "div", "add")]

    def _projected(self, labels: Tensor) -> Linear:
        features = self.features(labels).tolist()
        if 0 in features:
            network = f"its feed-forward network{at(self.graph.latest(labels))}"
            raise Refusal(f"{network} is not two linear layers with an activation between")
        return self.linear(features)

    def _activation(self, labels: Tensor, after: Tensor) -> tuple[str, bool]:
        """The nearest of the usual activations, and whether it is that one."""
        node = self.graph.latest(labels)
        if not isinstance(node, Projection):
            return "none", False
        held = node.holds(labels)
        before, after = node.values[labels[held] - node.start].nan_to_num(), after[held].nan_to_num()
        # A quantile, so that dropout left on in eval mode does not decide.
        gaps = {name: (f(before) - after).abs()[:4096] for name, f in _ACTIVATIONS.items()}
        sizes = {name: (float(gap.quantile(0.7)), float(gap.mean())) for name, gap in gaps.items()}
        nearest = min(sizes, key=sizes.__getitem__)
        return nearest, sizes[nearest][0] < 1e-6
