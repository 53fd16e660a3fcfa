"""Computes some steps of a tape again, from other values, with edits, or with rounding."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pyref.against.cases.stored import Stored, as_stored
from pyref.against.edits.edits import Edit
from pyref.against.trace.parts import TRIGONOMETRY, is_move
from pyref.against.trace.tape import Step, reach
from pyref.against.trace.watching import MODULE
from pyref.flow.tracing import address, flatten
from pyref.subject.instance import PRODUCTS, lifted

Values = dict[Step, list[Tensor]]
# The precisions that a step may have, the finest first. The last two are those of weights.
PRECISIONS = ("float32", "float16", "bfloat16", "8 bits", "4 bits")
_BLOCK = 32


def segment(step: Step, pinned: Collection[Step]) -> list[Step]:
    """The steps that lead to one from those that are pinned, in order."""
    found = reach([step], lambda s: [parent for parent in s.parents if parent not in pinned])
    return sorted(found, key=lambda s: s.index)


def computed(
    step: Step,
    known: Mapping[Step, list[Tensor]],
    alter: Callable[[Tensor], Tensor] | None = None,
    made: Iterable[Edit] = (),
) -> list[Tensor]:
    """A step's values. An operand is the one that is known, or else the tape's, and then altered."""

    def operand(tensor: Tensor) -> Tensor:
        if maker := step.maker(tensor):
            place = next((i for i, result in enumerate(maker.results) if result is tensor), 0)
            tensor = _written(tensor, known.get(maker, maker.values)[place], step, known)
        return alter(tensor.detach()) if alter and tensor.is_floating_point() else tensor.detach()

    makers = [(change.make, edit.factor) for edit in made for at, change in edit.steps if at is step]
    makers[:0] = step.edits
    if step.name == MODULE:
        # A step that wrote into the result earlier is a parent too.
        newest = max(step.parents, key=lambda parent: parent.index, default=step)
        is_made = all(parent is newest or parent.call.is_in_place for parent in step.parents)
        last = known.get(newest, newest.values) if is_made and newest in step.parents[:1] else []
        # It gives what its last step did, unless that gave several.
        result = last[0] if len(last) == 1 else step.values[0]
        if not makers:
            return [result]
    args, kwargs = tree_map_only(Tensor, operand, (step.call.args, step.call.kwargs))
    call = dataclasses.replace(step.call, args=args, kwargs=kwargs)
    whole: Any = result if step.name == MODULE else call.again()
    for make, factor in makers:
        whole = make(call, whole, factor)
    return flatten(whole)


def _written(original: Tensor, value: Tensor, reader: Step, known: Mapping[Step, list[Tensor]]) -> Tensor:
    """An operand's value with what later steps wrote into it through views, as in `x[..., :n].copy_(y)`."""
    maker = reader.maker(original)

    def writers(step: Step) -> list[Step]:
        later = (p for p in step.parents if p.call.is_in_place and maker and p.index > maker.index)
        return [p for p in later if p.results and address(p.results[0]) == address(original)]

    if not writers(reader):
        return value
    whole = value.new_zeros(original.untyped_storage().nbytes() // original.element_size())

    def part(view: Tensor) -> Tensor:
        return whole.as_strided(view.shape, view.stride(), view.storage_offset())

    part(original).copy_(value)
    for writer in sorted(reach(writers(reader), writers), key=lambda step: step.index):
        part(writer.results[0]).copy_(known.get(writer, writer.values)[0])
    return part(original)


def edited(steps: list[Step], base: Values, made: Collection[Edit]) -> Values:
    """The values that follow from some edits, in order."""
    changed, known = {step for edit in made for step, _ in edit.steps}, dict(base)
    for step in steps:
        if step in changed or changed.intersection(step.parents):
            known[step] = computed(step, known, made=made)
            changed.add(step)
    return {step: known[step] for step in steps if step in changed}


def rounded(steps: list[Step], pins: Values, precision: str) -> Values:
    """The values in float64, or where a port of a coarser precision would round."""
    known = dict(pins)
    with lifted() if precision == "float64" else contextlib.nullcontext():
        for step in steps:
            known[step] = _rounded(step, known, precision)
    return known


def _rounded(step: Step, known: Values, precision: str) -> list[Tensor]:
    is_product = step.name in PRODUCTS
    # The tape has only the experts that were chosen, so no rounding may choose others.
    if step.is_data and not any(value.is_floating_point() for value in step.values):
        return step.values
    if step.is_data and step.name == "topk":
        votes, chosen = known.get(step.parents[0], step.parents[0].values)[0], step.values[1]
        if votes.shape[:-1] == chosen.shape[:-1]:
            return [votes.gather(-1, chosen), chosen]
    if precision == "float32" or (is_move(step) and step.weights):
        return computed(step, known)
    if step.name == "embedding":  # a table is large, and only the rows that are read count
        (rows,) = computed(step, known)
        table = step.call.tensors()[1]
        return [rows.double() if precision == "float64" else _rounding(table, precision)(rows)]
    if precision == "float64":
        return computed(step, known, Tensor.double)
    if step.is_weight_product():
        inputs = {tensor.data_ptr() for p in step.data_parents() for tensor in known.get(p, p.values)}

        def alter(tensor: Tensor) -> Tensor:
            if tensor.data_ptr() in inputs or tensor.dim() < 2:
                return _activation(tensor, precision)
            rounding = _rounding(tensor, precision)
            if isinstance(tensor, Stored):
                return Stored(tensor.stored, tensor.dtype, rounding)
            return rounding(tensor)

        values = computed(step, known, alter)
    elif is_product and step.is_data:
        values = computed(step, known, lambda tensor: _activation(tensor, precision))
    elif step.is_data and not is_move(step):
        values = computed(step, known, lambda tensor: _half(tensor, precision))
    else:
        values = computed(step, known)
    is_stored = step.is_data or step.name in TRIGONOMETRY
    return [_half(value, precision) if is_stored and value.is_floating_point() else value for value in values]


def _half(tensor: Tensor, precision: str) -> Tensor:
    """A port with integer weights keeps the rest in float16 at best. Nothing overflows here."""
    if precision == "bfloat16":
        return tensor.bfloat16().float()
    short = tensor.half().float()
    return short if short.sum().isfinite() else torch.where(short.isinf(), tensor, short)


def _integers(tensor: Tensor, largest: Tensor, levels: int) -> Tensor:
    unit = (largest / levels).clamp(min=1e-30)
    return (tensor / unit).round_().mul_(unit)


def _activation(tensor: Tensor, precision: str) -> Tensor:
    if precision not in PRECISIONS[3:] or tensor.dim() < 2:
        return _half(tensor, precision)
    return _integers(tensor, tensor.abs().amax(-1, keepdim=True), 127)


def _rounding(matrix: Tensor, precision: str) -> Callable[[Tensor], Tensor]:
    """With 8 bits a whole matrix has one scale, and with 4 each block has its own."""
    if precision == "8 bits":
        largest = torch.stack(as_stored(matrix).detach().aminmax()).abs().max().float()
        return lambda rows: _integers(rows, largest, 127)
    return _four_bits if precision == "4 bits" else lambda rows: _half(rows, precision)


def _four_bits(rows: Tensor) -> Tensor:
    blocks = rows.reshape(-1, _BLOCK if rows.numel() % _BLOCK == 0 else rows.shape[-1])
    return _integers(blocks, blocks.abs().amax(-1, keepdim=True), 7).view(rows.shape)
