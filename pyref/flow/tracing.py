"""Builds a Graph by watching the operations of one call, below autograd, where every style looks alike."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pyref.base.lines import here, traced
from pyref.flow.elementwise import Elementwise, Operand
from pyref.flow.graph import (
    Context,
    Embedding,
    Gate,
    Graph,
    Input,
    Node,
    Norm,
    Normed,
    Parameter,
    Projection,
    Scores,
    Statistic,
    Step,
    Sum,
)

# Operations that only move elements about. Views need no entry: they share their labels with their base.
_MOVES = {
    *("cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "copy", "slice_scatter", "select_scatter"),
    *("embedding", "index", "index_select", "gather", "index_put", "index_copy"),
}
_REDUCTIONS = re.compile(r"mean|sum|a?max|(var|std)(_mean)?|(linalg_vector_)?norm")
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}


def trace(
    parameters: Mapping[str, Tensor], x: Tensor, memory: Tensor | None, call: Callable[[], Tensor]
) -> Graph:
    """Traces call, which passes x and memory, or copies of them, to the module."""
    tracer = _Tracer()
    graph = tracer.graph
    for name, parameter in parameters.items():
        node = graph.add(Parameter(tuple(parameter.shape), 0, name, parameter.detach()))
        tracer.labels(parameter).copy_(node.labels())
    for given in (x, memory):
        if given is not None:
            tracer.labels(given).copy_(graph.add(Input(tuple(given.shape), 0, given is memory)).labels())
    with tracer:
        output = traced(call)
    graph.output = graph.latest(tracer.labels(output))
    return graph


def flatten(values: Any) -> list[Tensor]:
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in flatten(value)]
    return [values] if isinstance(values, Tensor) else []


def address(tensor: Tensor) -> int:
    """A sparse tensor has no storage, nor has one inside vmap, nor one that wraps another."""
    has_storage = torch._C._has_storage(tensor) and tensor.data_ptr()
    return tensor.untyped_storage().data_ptr() if has_storage else id(tensor)


class Watcher(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees each basic operation, by its name without underscores."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Saves importing the compiler, which takes longer than the whole review."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # where autograd is off, operations such as matmul arrive whole
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        return self.watch(func, func.overloadpacket.__name__.strip("_"), args, kwargs)

    def watch(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class _Tracer(Watcher):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self._elementwise = Elementwise(self.graph)
        # Labels by storage, so that views and in-place writes need no rules. Holding the tensor keeps its
        # address from being reused.
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}

    def labels(self, tensor: Tensor) -> Tensor:
        """A writable view of the tensor's labels. A complex number has two."""
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if not tensor.numel():
            return torch.zeros(tensor.shape, dtype=torch.int64)
        if address(tensor) not in self._shadows:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._shadows[address(tensor)] = tensor, torch.zeros(size, dtype=torch.int64)
        _, shadow = self._shadows[address(tensor)]
        return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _operand(self, tensor: Tensor) -> Operand:
        labels = self.labels(tensor).clone()
        node = self.graph.latest(labels)
        if isinstance(node, Parameter):
            self.graph.used = {**dict.fromkeys(self.graph.owners(labels), here()), **self.graph.used}
        if node in self.graph.routers:  # an expert's share is a number to multiply by, like any other
            labels, node = torch.zeros_like(labels), None
        return Operand(tensor.detach().clone(), labels, node)

    def watch(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if func.is_view or name == "unsafe_view" or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        named = {**dict(zip((argument.name for argument in func._schema.arguments), args)), **kwargs}
        operands = [self._operand(tensor) for tensor in flatten(list(named.values()))]
        result = func(*args, **kwargs)
        outputs = flatten(result)
        if name in ("tril", "triu"):
            self.graph.triangles.append(result.detach().clone())
        if not outputs or not any(operand.node for operand in operands):
            return result
        if "scaled_dot_product" in name:
            self._attend(named, outputs[0])
        elif name == "topk" and isinstance(operands[0].node, Projection):
            self._route(operands[0], *outputs)
        elif name in _MOVES:
            self._move(func, named, operands, outputs[0])
        elif name in PRODUCTS:
            self._multiply(operands, outputs[0])
            if named.get("alpha", 1) != 1:
                labels = self.labels(outputs[0]).clone()
                self.graph.steps.append(Step("mul", here(), labels, outputs[0].detach(), named["alpha"]))
        elif name == "convolution" and named["groups"] == 1 and set(named["weight"].shape[2:]) == {1}:
            self._convolve(operands, outputs[0])
        elif "norm" in name and "eps" in named:
            self._normalise(name, named, outputs[0])
        elif _REDUCTIONS.fullmatch(name):
            self._reduce(name, named, operands[0], outputs)
        elif func._schema.is_mutable or address(outputs[0]) not in map(address, flatten(args)):
            self._write(outputs[0], self._elementwise.apply(name, named, operands, outputs[0]))
        return result

    def _write(self, tensor: Tensor, labels: Tensor) -> None:
        self.labels(tensor).copy_(labels)

    def _attend(self, named: dict[str, Any], output: Tensor) -> None:
        """Spells a fused attention out, for its labels alone."""
        q, k, v = named["query"], named["key"], named["value"]
        if named.get("is_causal"):
            self.graph.constants.append(torch.ones(q.shape[-2], k.shape[-2]).tril())
        with self:
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
            scores = q @ k.mT * (named.get("scale") or q.shape[-1] ** -0.5)
            scores = scores if named.get("attn_mask") is None else scores + named["attn_mask"]
            context = scores.softmax(-1) @ v
        self._write(output, self.labels(context))

    def _route(self, ranked: Operand, shares: Tensor, chosen: Tensor) -> None:
        """Sends the tokens to the experts in turn, so that every expert is seen."""
        assert ranked.node
        self.graph.routers[ranked.node] = chosen.shape[-1]
        chosen.copy_(torch.arange(chosen.numel()).view(chosen.shape) % ranked.values.shape[-1])
        shares.copy_(ranked.values.gather(-1, chosen))

    def _move(self, func: Any, named: dict[str, Any], operands: list[Operand], output: Tensor) -> None:
        source, index = operands[0], operands[-1]
        if isinstance(source.node, Parameter) and isinstance(index.node, Input):
            if named.get("padding_idx", -1) >= 0:
                self.graph.special_ids.add(named["padding_idx"])
            self._write(output, self.graph.add(Embedding(tuple(output.shape), 0, source.labels)).labels())
            return

        def as_labels(key: str, value: Any) -> Any:
            if key in ("index", "indices") or not flatten(value):
                return 0 if key == "value" else value
            return self.labels(value) if isinstance(value, Tensor) else [self.labels(t) for t in value]

        moved = func(*(as_labels(key, value) for key, value in named.items()))
        if not func._schema.is_mutable:
            self._write(output, moved)

    def _multiply(self, operands: list[Operand], output: Tensor) -> None:
        *added, left, right = operands
        if output.dim() == 2:
            left, right = (side.changed(lambda t: t[None]) for side in (left, right))
        values = output.detach().reshape(-1, *output.shape[-2:])
        labels = self._product(left, right, values).reshape(output.shape)
        self._add_bias(added, labels, output)

    def _convolve(self, operands: list[Operand], output: Tensor) -> None:
        features, weights, *added = operands
        left = weights.changed(lambda t: t.flatten(1).expand(len(output), -1, -1))
        labels = self._product(left, features.changed(lambda t: t.flatten(2)), output.detach().flatten(2))
        added = [bias.changed(lambda t: t.view(-1, *[1] * (output.dim() - 2))) for bias in added]
        self._add_bias(added, labels.reshape(output.shape), output)

    def _add_bias(self, added: list[Operand], labels: Tensor, output: Tensor) -> None:
        if added:
            product = Operand(output.detach(), labels, self.graph.latest(labels))
            labels = self._elementwise.apply("add", {}, [product, *added], output)
        self._write(output, labels)

    def _product(self, left: Operand, right: Operand, values: Tensor) -> Tensor:
        """Labels a batched product, turned so that weights are on the right and attention on the left."""
        a, b = left.node, right.node
        shape = tuple(values.shape)
        depth = max(node.depth for node in (a, b) if node)
        if a is None or b is None or (isinstance(a, Parameter) and isinstance(b, Parameter)):
            return self.graph.add(Node(shape, depth)).labels()
        if isinstance(a, Parameter) or (isinstance(b, Scores) and not isinstance(a, Scores)):
            turned = [side.changed(lambda t: t.mT) for side in (right, left)]
            return self._product(turned[0], turned[1], values.mT).mT
        node: Node
        sides = left.labels, right.labels
        if isinstance(b, Parameter):
            depth += isinstance(a, (Projection, Gate))
            none = torch.zeros(values.numel(), dtype=torch.int64)
            flat = values.flatten().clone()
            node = Projection(shape, depth, *sides, a, left.values, flat, none, none.clone())
        elif isinstance(a, Scores):
            node = Context(shape, depth + 1, *sides)
        else:
            node = Scores(shape, depth, *sides)
        return self.graph.add(node).labels()

    def _normalise(self, name: str, named: dict[str, Any], output: Tensor) -> None:
        source = self._operand(named["input"])
        if source.node is None:
            return
        eps = torch.finfo(torch.float32).eps if named["eps"] is None else named["eps"]
        norm = Norm(source.node, eps, centres="rms" not in name, has_scaled=True)
        norm.width = math.prod(named.get("normalized_shape", output.shape[-1:]))
        if named.get("weight") is not None:
            self._elementwise.give_gain(norm, self._operand(named["weight"]))
        if named.get("bias") is not None and (bias := self._operand(named["bias"])).node:
            norm.shift = bias.labels.flatten()
        norm.output = self.graph.add(Normed(tuple(output.shape), source.node.depth, norm, source.labels))
        self._write(output, norm.output.labels())

    def _reduce(self, name: str, named: dict[str, Any], source: Operand, outputs: list[Tensor]) -> None:
        node = source.node
        if node is None or isinstance(node, (Scores, Parameter)):
            return  # a softmax's maximum and total leave the scores what they are
        dim = named.get("dim")
        axes = [axis % source.values.dim() for axis in ([dim] if isinstance(dim, int) else dim or [])]
        if name == "sum" and isinstance(node, Projection) and axes and source.values.dim() - 1 not in axes:
            latest = source.labels.amax(axes).view(outputs[0].shape)  # the heads' shares of a projection
            self._write(outputs[0], self.graph.add(Sum(tuple(latest.shape), node.depth, latest)).labels())
            return
        norm = self._elementwise.open_norm(node)
        norm.width = norm.width or source.values.numel() // outputs[0].numel()
        for output in outputs:
            self._write(output, self.graph.add(Statistic(tuple(output.shape), node.depth, norm)).labels())
