"""Finds values for the optional arguments of a reference, by trying likely ones until one has an effect."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyref.against.cases.inputs import Input, generator
from pyref.against.cases.subject import Subject
from pyref.base.errors import guess
from pyref.subject.calling import role_of

_HOLDS_INTEGERS = re.compile(r"(idx|ids|index|indices|label|class|step|time)s?$")


def optional(reference: Subject, example: Input) -> list[str]:
    """The arguments that are None unless they are given, and that no other case is about."""
    filled = reference.arguments(example, torch.float32).keys()
    masks = {mask.name for mask in reference.runnable.masks} if reference.runnable else set()
    unset = [name for name, p in reference.parameters().items() if p.default is None]
    free = [name for name in unset if name not in {*filled, *masks} and not name.endswith("embeds")]
    roles = [None, "boundaries", "targets", *([] if reference.runnable else ["positions"])]
    return [name for name in free if role_of(name) in roles]


def exercised(reference: Subject, basics: Sequence[Input]) -> Iterator[Input]:
    """For each kind of value that an argument responds to, one of the basic inputs with such a value."""
    for name in optional(reference, basics[0]):
        for number, kind in enumerate(_kinds(name, basics)):
            if input := next((input for input in kind if _responds(reference, input)), None):
                label = re.sub(r"[^A-Za-z0-9_]", "-", f"with-{name}-{number + 1}")
                repeated = dataclasses.replace(input, name=label, repeats=input.name)
                yield dataclasses.replace(repeated, is_basic=False, is_extreme=True)


def _responds(reference: Subject, input: Input) -> bool:
    given = guess(reference.answer, input, torch.float32)
    plain = given and reference.answer(dataclasses.replace(input, options={}), torch.float32)
    if not given or not plain or given["output"].shape != plain["output"].shape:
        return False
    has_more = given.keys() > plain.keys()
    return has_more or not torch.allclose(given["output"], plain["output"], atol=1e-4, equal_nan=True)


def _kinds(name: str, basics: Sequence[Input]) -> Iterator[Iterator[Input]]:
    """Each kind is a series of guesses, of which the first that has an effect is kept."""
    first, role, random = basics[0], role_of(name), generator(0, name)
    data = first.data()[0]
    (batch, length), width = first.sizes(), data.shape[-1]
    single = next((input for input in basics if input.sizes()[0] == 1), None)
    # A model of transformers takes a gap in the positions for a new document, unless it is given a mask.
    padded = next((input for input in basics if input.padding is not None), None)

    def given(input: Input | None, *values: Tensor) -> Iterator[Input]:
        return (dataclasses.replace(input, options={name: value}) for value in values) if input else iter(())

    if role == "boundaries" or name.endswith("seq_idx"):
        end = single.sizes()[1] if single else 0
        starts = torch.tensor(sorted({0, end // 4, end // 4 + 1, end}), dtype=torch.int32)
        documents = torch.bucketize(torch.arange(end), starts[1:], right=True).int()[None]
        yield given(single, starts if role else documents)
    elif role == "positions":
        rows, columns = padded.sizes() if padded else (0, 0)
        yield given(padded, torch.arange(columns) * 3 + torch.arange(rows)[:, None])
        yield given(first, torch.randint(30, (3, batch, length), generator=random))  # time, row and column
    elif role == "targets":
        labels = torch.randint(2, 6, (batch, length), generator=random)
        labels[0, length // 2 :] = -100  # so that the rows have unequal numbers of targets
        yield given(first, labels, torch.arange(batch) % 2)
    else:
        shapes = [data.shape, (batch, width), (batch, 1, width), (width,), (batch,)]
        floats = [torch.randn(shape, generator=random).bfloat16().float() for shape in shapes]
        integers = [torch.randint(2, (batch, length), generator=random), torch.arange(batch)]
        yield given(first, *(integers + floats if _HOLDS_INTEGERS.search(name) else floats + integers))
