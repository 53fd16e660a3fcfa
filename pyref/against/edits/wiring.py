"""Changes in which value goes where: another operand, another submodule, or two steps in the other order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from pyref.against.edits.change import NAMED, ROUNDABOUT, Change, from_call, module_name, named, quoted
from pyref.against.trace.parts import NONLINEAR, Parts, is_leaf, is_norm, is_residual
from pyref.against.trace.tape import Step, reach
from pyref.against.trace.watching import MODULE, Boundary, Call

# How many earlier values an operand may be mistaken for. A skip reaches back twice as far.
_MISTAKEN = 7
_ELEMENTWISE = NONLINEAR - {"topk"} | {"add", "sub", "mul", "div", "clamp", "masked_fill"}


def changes(step: Step, parts: Parts) -> Iterator[Change]:
    if len(step.values) == 1:
        for rule in (_operands, _siblings, _neighbours):
            yield from rule(step, parts)


def _is_simple(step: Step, like: Tensor) -> bool:
    """Whether a step keeps a value's shape, and is cheap to make again."""
    is_cheap = (step.name in _ELEMENTWISE or is_norm(step)) and not step.call.is_in_place
    return is_cheap and [value.shape for value in step.values] == [like.shape]


def _data_operands(step: Step, most: int | None = None) -> Iterator[tuple[Any, Tensor, Step]]:
    """Of the first arguments, those that are computed from the input, each with its key and its maker."""
    for key, operand in list(step.call.arguments().items())[:most]:
        if (maker := step.maker(operand)) and maker.is_data and operand.is_floating_point():
            yield key, operand, maker


def _neighbours(step: Step, parts: Parts) -> Iterator[Change]:
    """A step changes places with the one before it, or takes what another step made of its operand."""
    for key, operand, maker in _data_operands(step):
        if _is_simple(step, operand) and _is_simple(maker, operand):
            what = f"{quoted(maker)} came after {quoted(step)}, and not before"
            is_placement = is_norm(step) != is_norm(maker) and "add" in (step.name, maker.name)
            fault = "norm-placement" if is_placement else ""
            for inner, value in maker.call.arguments().items():
                if maker.maker(value) and value.shape == operand.shape:
                    make = from_call(_exchanged, key, maker, inner)
                    yield Change(what, make, fault, looks_back=maker.site, rank=ROUNDABOUT, is_wiring=True)
        for other in maker.children:
            if other.index < step.index and _is_simple(other, operand) and other not in step.parents:
                what, make = f"{quoted(step)} took {quoted(other)}", from_call(_borrowed, key, other)
                yield Change(what, make, looks_back=other.site, rank=ROUNDABOUT, is_wiring=True)


def _exchanged(call: Call, key: Any, before: Step, inner: Any) -> Any:
    earlier = call.earlier.get(before.site, before.call)
    return earlier.again({inner: call.again({key: earlier.arguments()[inner]})})


def _borrowed(call: Call, key: Any, other: Step) -> Any:
    return _first(call.again({key: call.earlier.get(other.site, other.call).again()}))


def _operands(step: Step, parts: Parts) -> Iterator[Change]:
    """An operand is mistaken for what went into a submodule, or came out of one."""
    is_module, passed = step.name == MODULE, step.call.passed
    is_cheap = parts.tape.seconds < 0.1 and step.site.module not in ("", *parts.layers)
    is_small_module = is_module and (is_leaf(step.call.module) or is_cheap)
    if not step.is_data or not (is_small_module or len(step.data_parents()) > 1):
        return
    for key, operand, maker in _data_operands(step, 1 if is_module else 2):
        alike = [at for at, t in passed.items() if t.shape == operand.shape and t.dtype == operand.dtype]
        # A value that crosses several boundaries is called an output, if it is one.
        sources = {id(passed[at]): at for at in (*alike, *(at for at in alike if at.is_output))}
        is_skip = step.name == "add" and is_residual(step, maker)
        role = "skip" if is_skip else "second operand" if key else "first operand"
        taker = f"`{module_name(step)}` took" if is_module else f"the {role} of {quoted(step)} were"
        for source in list(sources.values())[-_MISTAKEN * (1 + (step.name == "add")) :]:
            if passed[source] is not operand:
                fault = "residual-from-normed" if is_skip and _is_normed(passed[source], maker) else ""
                what, make = f"{taker} {source.words()}", from_call(_taken, key, source)
                yield Change(what, make, fault, rank=NAMED if fault else ROUNDABOUT, is_wiring=True)


def _is_normed(value: Tensor, skip: Step) -> bool:
    """Whether a value is what a norm made of the skip."""
    norms = filter(is_norm, reach([skip], lambda s: s.children if s.index < skip.index + 30 else []))
    return any(s.results and s.results[0] is value and s.maker(s.call.tensors()[0]) is skip for s in norms)


def _taken(call: Call, key: Any, source: Boundary) -> Any:
    return _first(call.again({key: call.passed[source].clone()}))


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) else result


def _siblings(step: Step, parts: Parts) -> Iterator[Change]:
    """A submodule is mistaken for another of the same shape, or the two are exchanged."""
    module, (parent, _, name) = step.call.module, step.site.module.rpartition(".")
    if step.name != MODULE or module is None or not name or not is_leaf(module):
        return
    shapes = [parameter.shape for parameter in module.parameters()]
    for other, sibling in parts.tape.root.get_submodule(parent).named_children():
        is_alike = type(sibling) is type(module) and shapes == [p.shape for p in sibling.parameters()]
        if other != name and shapes and is_alike:
            make = from_call(_through, f"{parent}.{other}".lstrip("."))
            first, second = sorted((name, other))
            is_gated = all(word in first or word in second for word in ("gate", "up"))
            fault = "norms-swapped" if is_norm(step) else "swiglu-swapped" if is_gated else ""
            what = f"`{first}` and `{second}` were exchanged"
            yield named(fault, what, make, is_joint=True, is_wiring=True)
            yield Change(f"`{other}` were used in place of `{name}`", make, is_wiring=True)


def _through(call: Call, path: str) -> Any:
    return call.root.get_submodule(path)(*call.args, **call.kwargs)
