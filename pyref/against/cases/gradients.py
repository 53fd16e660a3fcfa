"""Takes the gradients of a module's output, for its inputs and its weights."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pyref.against.cases.inputs import Input
from pyref.base.errors import attempt
from pyref.subject.calling import Call
from pyref.subject.failing import InBackward


def with_leaves(input: Input, call: Call, dtype: torch.dtype) -> tuple[Input, dict[str, Tensor]]:
    """The input with data that asks for gradients, and that data by the reference's names."""
    data = {id(t): t.to(dtype).detach().requires_grad_() for t in input.data() if t.is_floating_point()}
    named = {name: data.get(id(value), value) for name, value in input.named.items()}
    x, memory = (data.get(id(given), given) for given in (input.x, input.memory))
    by_role = {"input": x, "memory": memory}
    given = {argument.name: value for role, value in by_role.items() for argument in call.named(role)[:1]}
    leaves = {name: t for name, t in {**given, **named}.items() if isinstance(t, Tensor) and t.requires_grad}
    return dataclasses.replace(input, x=x, memory=memory, named=named), leaves


@contextlib.contextmanager
def wanted(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Asks for the gradients of weights that a class holds as buffers too, but for running statistics."""
    buffers = [w for name, w in weights.items() if not w.requires_grad and "running" not in name]
    try:
        for buffer in buffers:
            buffer.requires_grad_()
        yield
    finally:
        for buffer in buffers:
            buffer.requires_grad_(False)


def of(output: Tensor, incoming: Tensor, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A source that the output does not depend on gets zeros."""
    sources = {name: source for name, source in sources.items() if source.requires_grad}
    # It is a copy in the same layout, since a backward pass may write over it.
    tensors = list(sources.values())
    found = attempt(lambda: torch.autograd.grad(output, tensors, incoming.clone(), allow_unused=True))
    if isinstance(found, Exception):
        raise InBackward from found
    return {
        f"grad.{name}": torch.zeros_like(source) if gradient is None else gradient
        for (name, source), gradient in zip(sources.items(), found)
    }
