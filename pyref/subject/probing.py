"""Finds out what a class's mask arguments take, and whether it hides the future by itself.

A form works if a hidden key then has no influence. Where a fault keeps every form from working, the
likeliest is chosen all the same, so that the review sees the fault and does not skip it.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyref.base import vocabulary
from pyref.base.errors import Refusal, attempt
from pyref.base.lines import with_line
from pyref.flow.graph import Graph
from pyref.subject import masks
from pyref.subject.calling import Argument
from pyref.subject.masks import ADDED, ONE_HIDES, ONE_KEEPS, TRUE_HIDES, TRUE_KEEPS, Form, MaskArgument
from pyref.subject.trial import Trial, is_of_memory, nudge

PYTORCH_MASK = re.compile(r"(src|tgt|memory)_(key_padding_)?mask")
_MEMORY = re.compile(r"mem|cross|enc|context")
_SOUNDS_LIKE_A_MASK = re.compile(r"keep|valid|visible|allow|ignore|attend|real")
_SELF = re.compile(r"tgt|trg|target|self|dec|causal|look|future|subsequent", re.IGNORECASE)


def same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and torch.equal(a.nan_to_num(), b.nan_to_num())


class _Probe:
    """Experiments with one argument, taken as a mask of self-attention or of the memory."""

    def __init__(self, trial: Trial, queries: Sequence[Tensor], name: str, is_cross: bool) -> None:
        self.trial, self.name, self.is_cross = trial, name, is_cross
        self.queries = queries[is_cross] if queries else None
        self.unmasked = trial.attempt({name: None})
        self._outputs: dict[tuple[str, str, float], Tensor | None] = {}

    def _mask(self, shape: str, encoding: str, fill: float) -> Tensor:
        """Hides an early key, which a causal class still sees: a different one in the first example."""
        sizes = self.trial.sizes(self.is_cross)
        by_example = "B" in shape or "*" in shape
        bias = torch.zeros(sizes[0] if by_example else 1, 1, 1, sizes[3])
        bias[1:, ..., 2], bias[0, ..., 1] = fill, fill
        if encoding == masks.LENGTHS:
            bias[..., 2:] = fill
        return masks.encode(bias, shape, encoding, sizes, torch.float32)

    def output(self, shape: str, encoding: str, fill: float = -torch.inf) -> Tensor | None:
        key = shape, encoding, fill
        if key not in self._outputs:
            self._outputs[key] = self.trial.attempt({self.name: self._mask(shape, encoding, fill)})
        return self._outputs[key]

    def _influence(self, shape: str, encoding: str, key: int) -> float:
        """How far a key of the first example moves the outputs that follow it."""
        x, memory = self.trial.inputs()
        inputs = (
            (x, nudge(memory, 0, key)) if self.is_cross and memory is not None else (nudge(x, 0, key), memory)
        )
        before = self.output(shape, encoding)
        after = self.trial.attempt({self.name: self._mask(shape, encoding, -torch.inf)}, inputs)
        return torch.nan if before is None or after is None else float((after - before)[0, 2:].abs().max())

    def hides(self, shape: str, encoding: str) -> bool:
        output = self.output(shape, encoding)
        if output is None or same(output, self.unmasked):
            return False
        return self._influence(shape, encoding, 1) < 1e-6 and self._influence(shape, encoding, 0) > 1e-5

    def acts(self, shape: str, encoding: str) -> bool:
        output = self.output(shape, encoding)
        return output is not None and not same(output, self.output(shape, encoding, fill=0))

    def _attends(self, shape: str, encoding: str) -> bool:
        """Whether the queries matter under a mask that should hide nothing. They do not if it hides all."""
        instance, before = self.trial.instance, self.output(shape, encoding, fill=0)
        if self.queries is None:
            return before is not None and bool(before.isfinite().all())
        original = instance.flat()
        flipped = original.clone()
        flipped[self.queries] *= -1
        instance.load(flipped)
        after = self.trial.attempt({self.name: self._mask(shape, encoding, 0)})
        instance.load(original)
        return before is not None and after is not None and bool((after - before).abs().max() > 1e-5)

    def _likeliest(self, shape: str, encodings: list[str]) -> str:
        """The encoding in which a mask that hides nothing changes nothing."""
        neutral = [e for e in encodings if same(self.output(shape, e, fill=0), self.unmasked)]
        return (neutral or [e for e in encodings if self._attends(shape, e)] or encodings)[0]

    def _adds(self, shape: str) -> bool:
        """Whether the size of a float matters, as it does not to code that only compares it with 0 or 1."""
        some, more = (self.output(shape, ADDED, fill) for fill in (-0.5, -1.5))
        return some is not None and more is not None and not same(some, more)

    def form(self, shape: str) -> tuple[Form, bool] | None:
        """The form that the class takes in this shape, if any, and whether it works."""
        running = [encoding for encoding in masks.ENCODINGS if self.output(shape, encoding) is not None]
        working = [encoding for encoding in running if self.hides(shape, encoding)]
        if not running or (shape in masks.RARE_SHAPES and not working):
            return None
        bools = [encoding for encoding in running if encoding in (TRUE_HIDES, TRUE_KEEPS)]
        # Code that treats a bool and the same mask as floats differently was written for both.
        as_bools, as_floats = self.output(shape, TRUE_HIDES), self.output(shape, ONE_HIDES)
        branches = ONE_HIDES in running and not same(as_bools, as_floats)
        takes_bools = bool(bools) and branches and self.acts(shape, bools[0])
        binary = [encoding for encoding in working if encoding != ADDED]
        takes_floats = not {ONE_KEEPS, ONE_HIDES} & set(working) and self._adds(shape)
        if takes_bools and not set(bools) & set(working):
            return Form(shape, self._likeliest(shape, bools), takes_floats), False
        if working:
            return Form(shape, (binary or working)[0], takes_floats), not takes_floats or ADDED in working
        encoding = self._likeliest(shape, running)
        takes_floats &= encoding in (TRUE_HIDES, ONE_HIDES, ADDED)
        return Form(shape, ADDED if takes_floats else encoding, takes_floats), False

    def _runs_at_other_sizes(self, form: Form) -> bool:
        """Rules out a shape that fits by luck, as any does in mask[:length, :length] if length is large."""
        memory_length = 3 if self.trial.memory_length == self.trial.length else 4
        trial = dataclasses.replace(self.trial, batch=5, length=3, memory_length=memory_length)
        mask = form.write(masks.Mask(torch.zeros(1, 1, 1, 1), ""), trial.sizes(self.is_cross), torch.float32)
        return trial.attempt({self.name: mask}) is not None

    def _is_read_as_padding(self, form: Form) -> bool:
        """Rules out a mask over queries that the class flattens, and cuts to the length of a padding mask."""
        mask = self._mask(form.shape, form.encoding, -torch.inf)
        batch, _, _, keys = self.trial.sizes(self.is_cross)
        if "T" not in form.shape or mask.numel() % batch:
            return False
        flat = self._mask(form.shape, form.encoding, 0).reshape(batch, -1).clone()
        flat[:, :keys] = mask.reshape(batch, -1)[:, :keys]
        outputs = (self.trial.attempt({self.name: given}) for given in (flat, flat.view(mask.shape)))
        return all(same(self.output(form.shape, form.encoding), output) for output in outputs)

    def _scrambles(self, form: Form, usual: Form) -> bool:
        """Rules out a rare shape that adds an axis to the scores, and so changes what it does not hide."""
        own, expected = (self.output(f.shape, f.encoding, fill=0) for f in (form, usual))
        is_same = own is not None and expected is not None and torch.allclose(own, expected, atol=1e-4)
        return form.shape in masks.RARE_SHAPES and not is_same

    def forms(self) -> tuple[list[Form], str]:
        """Every form taken, and the argument's state: "works", "faulty" or "ignored"."""
        if self.name in (argument.name for argument in self.trial.call.named("lengths")):
            return self._lengths()
        shapes = (*masks.PADDING_SHAPES, *masks.ATTENTION_SHAPES, *masks.RARE_SHAPES)
        found = [result for shape in shapes if (result := self.form(shape))]
        found = [result for result in found if self._runs_at_other_sizes(result[0])] or found
        usual = [form for form, works in found if works and form.shape not in masks.RARE_SHAPES]
        found = [result for result in found if not usual or not self._scrambles(result[0], usual[0])]
        if any(form.shape == "BS" and works for form, works in found):
            found = [result for result in found if not self._is_read_as_padding(result[0])]
        working = [form for form, works in found if works]
        if {"BS", "TS"} <= {form.shape for form in working}:  # told apart by size, which may fail
            working.sort(key=lambda form: len(form.shape) == 2)
        # A form that runs and acts but does not hide comes first: passing over it would pass a fault.
        faulty = [form for form, works in found if not works and self.acts(form.shape, form.encoding)]
        if not working and not faulty:
            return [form for form, _ in found], "ignored"
        return faulty + working, "works" if working else "faulty"

    def commonest_error(self) -> str:
        forms = itertools.product((*masks.PADDING_SHAPES, *masks.ATTENTION_SHAPES), masks.ENCODINGS)
        results = [attempt(self.trial.run, {self.name: self._mask(*form, -torch.inf)}) for form in forms]
        errors = [with_line(result) for result in results if isinstance(result, Exception)]
        return f"most raise {statistics.mode(errors)}" if errors else "its output then has another shape"

    def _lengths(self) -> tuple[list[Form], str]:
        if self.output("BS", masks.LENGTHS, fill=0) is None:
            return [], "ignored"
        state = "works" if self.acts("BS", masks.LENGTHS) else "ignored"
        return [Form("BS", masks.LENGTHS, takes_floats=False)], state

    def promised(self, form: Form, with_floats: bool) -> Form:
        """The form with PyTorch's meaning: true hides, and floats are added unless the class refuses them."""
        flipped = {TRUE_KEEPS: TRUE_HIDES, ONE_KEEPS: ONE_HIDES}.get(form.encoding, form.encoding)
        encoding = flipped if self.output(form.shape, TRUE_HIDES) is None else TRUE_HIDES
        runs_floats = with_floats and self.output(form.shape, ADDED, -0.5) is not None
        return Form(form.shape, encoding, form.takes_floats or runs_floats)

    def replaces(self, form: Form, other: MaskArgument) -> bool:
        """Whether another argument stops acting once this one is given, as a mask does beside T5's bias."""
        mine = {self.name: self._mask(form.shape, form.encoding, 0)}
        theirs = {other.name: self._mask(other.forms[0].shape, other.forms[0].encoding, -torch.inf)}
        return same(self.trial.attempt(mine), self.trial.attempt({**mine, **theirs}))


def mask_arguments(
    trial: Trial, queries: Sequence[Tensor] = (), owed: Collection[str] | None = None
) -> tuple[list[MaskArgument], Trial]:
    """Also returns the trial with stand-ins that really hide nothing.

    `queries` says where each attention has those weights, if that is known. `owed` is set for a port, and has
    the names of its reference's masks. A mask that a port names gets every case, even if it has no effect.
    """
    found: list[MaskArgument] = []
    is_causal = hides_future(trial)
    candidates = [*trial.call.named("mask"), *trial.call.named("maybe_mask", "lengths")]
    names = [argument.name for argument in candidates]
    # A signature copied from PyTorch's layers, or spelled in --call, promises PyTorch's meaning.
    is_copied = any("padding" in name and PYTORCH_MASK.fullmatch(name) for name in names)
    is_pytorchs = is_copied or trial.call.expression is not None
    for argument in candidates:
        probe, forms, state = _examine(trial, queries, argument, found)
        is_named = argument.name in (owed or ()) or _SOUNDS_LIKE_A_MASK.search(argument.name)
        if argument.role == "maybe_mask" and state == "ignored" and forms and owed is not None and is_named:
            argument = dataclasses.replace(argument, role="mask")
        if argument.role == "maybe_mask" and (state != "works" or forms[0].shape in masks.RARE_SHAPES):
            if argument.name in trial.stand_ins:
                raise Refusal(f"cannot tell what forward's argument {argument.name} should be")
            continue
        if argument.role == "lengths" and (not forms or (state == "ignored" and argument.name[-1] != "s")):
            continue  # it may well be one number, and no mask
        others = [other for other in found if other.is_cross == probe.is_cross and other.state == "works"]
        if argument.role == "maybe_mask" and any(probe.replaces(forms[0], other) for other in others):
            continue
        is_promised = is_pytorchs and bool(PYTORCH_MASK.fullmatch(argument.name))
        if not forms and is_promised and trial.call.expression is None:  # the cases will show the error
            forms = [Form("BS" if "padding" in argument.name else "TS", TRUE_HIDES, takes_floats=False)]
        if not forms and not argument.required and found and argument.name not in (owed or ()):
            continue  # the scope lists it
        if not forms:
            cause = probe.commonest_error()
            raise Refusal(f"no form of mask runs as forward's argument {argument.name}: {cause}")
        if state == "ignored" and not probe.is_cross and _MEMORY.match(argument.name) and len(names) > 1:
            continue  # for a memory that this build of the class does not attend to
        if state == "ignored" and not is_causal and hides_future(trial, {argument.name: True}):
            # As in is_causal=mask is not None: it is a switch, and was not written to take other masks.
            flag = dataclasses.replace(argument, role="causal_flag")
            arguments = tuple(flag if other is argument else other for other in trial.call.arguments)
            trial = dataclasses.replace(trial, call=dataclasses.replace(trial.call, arguments=arguments))
            continue
        may_pad = argument.role == "lengths" or "pad" in argument.name.lower()
        is_padding = may_pad and any(form.shape in masks.PADDING_SHAPES for form in forms)
        if state == "ignored" and owed is None:
            # Its kind can only be told from its name. These are padding masks by custom.
            is_customary = probe.is_cross or (is_causal and argument.name == "attention_mask")
            is_padding |= is_customary and not any("pad" in name.lower() for name in names)
            forms = [form for form in forms if form.shape == ("BS" if is_padding else "TS")] or forms
        neutral = forms[0]
        if is_promised:
            forms = [probe.promised(form, with_floats=trial.call.expression is None) for form in forms]
        required = argument.required and probe.unmasked is None
        found.append(MaskArgument(argument.name, probe.is_cross, forms, is_padding, required, state))
        stand_ins = {name: value for name, value in trial.stand_ins.items() if name != argument.name}
        if required:
            stand_ins[argument.name] = neutral.shape, neutral.encoding, probe.is_cross
        trial = dataclasses.replace(trial, stand_ins=stand_ins)
    return found, trial


def _examine(
    trial: Trial, queries: Sequence[Tensor], argument: Argument, earlier: list[MaskArgument]
) -> tuple[_Probe, list[Form], str]:
    """Probes an argument on each side that its name allows, and returns the side on which it does best."""
    sides = [False]
    if trial.call.named("memory"):
        if is_of_memory(trial.call, argument.name):
            sides = [True]
        elif not _SELF.search(argument.name):
            sides = [True, False] if any(not other.is_cross for other in earlier) else [False, True]
    results = []
    # A mask that reaches the wrong attention runs only where the two lengths are equal.
    for memory_length in dict.fromkeys([trial.memory_length, trial.length]):
        sized = dataclasses.replace(trial, memory_length=memory_length)
        for is_cross in sides:
            probe = _Probe(sized, queries, argument.name, is_cross)
            results.append((probe, *probe.forms()))
        if any(forms for _, forms, _ in results):
            break
    return min(results, key=lambda result: (not result[1], ("works", "faulty", "ignored").index(result[2])))


def hides_future(trial: Trial, extra: Mapping[str, Any] | None = None) -> bool:
    moved = trial.dependence(extra)
    middle = trial.length // 2
    return moved is not None and not moved[1, :middle].any() and bool(moved[1, middle + 1 :].any())


def means_to_hide_future(trial: Trial, graph: Graph) -> bool:
    """Whether the class is causal or, with a triangular mask that does not work, was meant to be."""
    if hides_future(trial) or any(_is_triangular(t) and t.shape[-1] == trial.length for t in graph.constants):
        return True
    # A triangular mask that is made and never used, unless a switch in the class may have turned it off.
    can_switch = bool(trial.call.named("causal_flag", "mask")) or _has_switch(trial.instance.module)
    return not can_switch and any(map(_is_triangular, [*graph.triangles, *trial.instance.held_tensors()]))


def _has_switch(root: nn.Module) -> bool:
    """Whether the class, or a config that it keeps, has something turned off that may be causality."""
    records = [vars(module) for module in root.modules() if not type(module).__module__.startswith("torch.")]
    kept = [value for record in records for key, value in record.items() if not key.startswith("_")]
    records += [value if isinstance(value, dict) else getattr(value, "__dict__", {}) for value in kept]
    return any(
        value is False and key != "training" and vocabulary.meaning(str(key), ()) in (None, "causal")
        for record in records
        for key, value in record.items()
    )


def _is_triangular(tensor: Tensor) -> bool:
    is_square = tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] >= 3
    if not is_square or tensor.is_complex():
        return False
    square = tensor.reshape(-1, *tensor.shape[-2:])[0]
    below, above = square[-1, 0], square[0, -1]
    ones = torch.ones(square.shape, dtype=torch.bool)
    triangles = (torch.where(ones.tril(diagonal), below, above) for diagonal in (-1, 0, 1))
    return bool(below != above) and any(map(square.equal, triangles))
