"""Changes in which value goes where: another operand, another submodule, or two steps in the other order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from pyref.against.edits.change import NAMED, ROUNDABOUT, Change, module_name, named, quoted
from pyref.against.trace.parts import NONLINEAR, Parts, is_norm, is_residual
from pyref.against.trace.tape import Step, reach
from pyref.against.trace.watching import MODULE, Call

# How many earlier values an operand may be mistaken for. A skip reaches back twice as far.
_MISTAKEN = 7
_ELEMENTWISE = NONLINEAR - {"topk"} | {"add", "sub", "mul", "div", "clamp", "masked_fill"}


def changes(step: Step, parts: Parts) -> Iterator[Change]:
    if len(step.values) == 1:
        for source in (_operands, _siblings, _neighbours):
            yield from source(step, parts)


def _is_simple(step: Step) -> bool:
    """Whether a step keeps its operand's shape, and is cheap to make again."""
    return (
        len(step.values) == 1 and (step.name in _ELEMENTWISE or is_norm(step)) and not step.call.is_in_place
    )


def _neighbours(step: Step, parts: Parts) -> Iterator[Change]:
    """A step changes places with the one before it, or takes what another step made of its operand."""
    for key, operand in step.call.arguments().items():
        maker = step.maker(operand)
        if not maker or not maker.is_data or not operand.is_floating_point():
            continue
        if _is_simple(step) and _is_simple(maker) and operand.shape == step.values[0].shape:
            for inner, value in maker.call.arguments().items():
                if isinstance(value, Tensor) and value.shape == operand.shape and maker.maker(value):
                    what = f"{quoted(maker)} came after {quoted(step)}, and not before"
                    fault = (
                        "norm-placement"
                        if is_norm(step) != is_norm(maker) and "add" in (step.name, maker.name)
                        else ""
                    )
                    yield named(
                        fault, what, _exchanging(key, maker, inner), looks_back=maker.site, rank=ROUNDABOUT
                    )
        for other in maker.children:
            if (
                other.index < step.index
                and _is_simple(other)
                and other.values[0].shape == operand.shape
                and other not in step.parents
            ):
                what = f"{quoted(step)} took {quoted(other)}"
                yield Change(
                    what, _borrowing(key, other), looks_back=other.site, rank=ROUNDABOUT, is_wiring=True
                )


def _exchanging(key: Any, before: Step, inner: Any) -> Callable[[Call, Any, float], Any]:
    def make(call: Call, *_: Any) -> Any:
        earlier = call.earlier.get(before.site, before.call)
        return earlier.again({inner: call.again({key: earlier.arguments()[inner]})})

    return make


def _borrowing(key: Any, other: Step) -> Callable[[Call, Any, float], Any]:
    return lambda call, *_: _first(call.again({key: call.earlier.get(other.site, other.call).again()}))


def _operands(step: Step, parts: Parts) -> Iterator[Change]:
    """An operand is mistaken for what went into a submodule, or came out of one."""
    is_leaf = (
        step.name == MODULE
        and step.call.module is not None
        and not any(True for _ in step.call.module.children())
    )
    is_small_module = is_leaf or (
        step.name == MODULE and parts.tape.seconds < 0.1 and step.site.module not in ("", *parts.layers)
    )
    if not step.is_data or not (is_small_module or len(step.data_parents()) > 1):
        return
    for key, operand in list(step.call.arguments().items())[: 1 if step.name == MODULE else 2]:
        maker = step.maker(operand)
        if not maker or not maker.is_data or not operand.is_floating_point():
            continue
        alike = {
            id(t): what
            for what, t in step.call.passed.items()
            if t.shape == operand.shape and t.dtype == operand.dtype
        }
        outputs = {id(t): what for what, t in step.call.passed.items() if id(t) in alike and "output" in what}
        for identity, source in list({**alike, **outputs}.items())[-_MISTAKEN * (1 + (step.name == "add")) :]:
            if identity != id(operand):
                is_skip = step.name == "add" and is_residual(step, maker)
                role = "skip" if is_skip else "second operand" if key else "first operand"
                taker = f"`{module_name(step)}`" if step.name == MODULE else f"the {role} of {quoted(step)}"
                fault = (
                    "residual-from-normed" if is_skip and _is_normed(step.call.passed[source], maker) else ""
                )
                what = f"{taker} {'took' if step.name == MODULE else 'were'} {source}"
                yield named(
                    fault, what, _taking(key, source), rank=NAMED if fault else ROUNDABOUT, is_wiring=True
                )


def _is_normed(value: Tensor, skip: Step) -> bool:
    """Whether a value is what a norm made of the skip."""
    norms = [
        s for s in reach([skip], lambda s: s.children if s.index < skip.index + 30 else []) if is_norm(s)
    ]
    return any(
        s.results[:1] and s.results[0] is value and s.maker(s.call.tensors()[0]) is skip for s in norms
    )


def _taking(key: Any, source: str) -> Callable[[Call, Any, float], Any]:
    return lambda call, *_: _first(call.again({key: call.passed[source].clone()}))


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) else result


def _siblings(step: Step, parts: Parts) -> Iterator[Change]:
    """A submodule is mistaken for another of the same shape, or the two are exchanged."""
    module, (parent, _, name) = step.call.module, step.site.module.rpartition(".")
    if step.name != MODULE or module is None or not name or any(True for _ in module.children()):
        return
    shapes = [parameter.shape for parameter in module.parameters()]
    for other, sibling in parts.tape.root.get_submodule(parent).named_children():
        if (
            other == name
            or not shapes
            or type(sibling) is not type(module)
            or shapes != [p.shape for p in sibling.parameters()]
        ):
            continue

        def make(call: Call, *_: Any, path: str = f"{parent}.{other}".lstrip(".")) -> Any:
            return call.root.get_submodule(path)(*call.args, **call.kwargs)

        pair = " and ".join(f"`{n}`" for n in sorted((name, other)))
        fault = "norms-swapped" if is_norm(step) else "swiglu-swapped" * ("gate" in pair and "up" in pair)
        yield named(fault, f"{pair} were exchanged", make, is_joint=True, is_wiring=True)
        yield Change(f"`{other}` were used in place of `{name}`", make, is_wiring=True)
