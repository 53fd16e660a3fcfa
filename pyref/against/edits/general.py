"""Changes that any code can have: a step left out, or another number, operand, comparison or layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pyref.against.edits.change import NAMED, PLAIN, ROUNDABOUT, Change, module_name, named, quoted
from pyref.against.trace.parts import Parts, is_move, is_norm, is_residual, origin
from pyref.against.trace.tape import MOVES, Step, reach
from pyref.against.trace.watching import MODULE, Call
from pyref.base import vocabulary
from pyref.subject.instance import PRODUCTS

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ARITHMETIC = (
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "rdiv",
    "rtruediv",
    "pow",
    "rpow",
    "clamp",
    "clip",
    "clamp_min",
    "clamp_max",
    "floordiv",
)
_COUNTING = (*_ARITHMETIC, *_COMPARISONS, "tril", "triu", "roll", "full_like")
_ALONG_AN_AXIS = ("softmax", "log_softmax", "mean", "var", "std", "sum", "cumsum", "normalize", "norm")
_INSTEAD = {
    "add": ("sub",),
    "sub": ("add",),
    "cos": ("sin",),
    "sin": ("cos",),
    "floor": ("ceil", "round"),
    "rsqrt": ("reciprocal",),
}
_INSTEAD.update(
    mean=("sum",),
    min=("max",),
    max=("min",),
    minimum=("maximum",),
    log=("log2",),
    tril=("triu",),
    triu=("tril",),
)
_INSTEAD.update(sum=("amax", "mean"), index_add=("index_copy",), scatter_add=("scatter",))
_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as")
# With another value these would change nothing, or no shape would fit.
_IDLE = (
    "dropout",
    "d_model",
    "nhead",
    "head_dim",
    "dim_feedforward",
    "num_kv_heads",
    "num_experts",
    "layer_index",
    "vocab_size",
    "layer_norm_eps",
)


def changes(step: Step, parts: Parts) -> Iterator[Change]:
    if len(step.values) > 1 and step.name in ("chunk", "split", "unbind"):
        yield Change(
            f"the parts of {quoted(step)} came in reverse", lambda _, result, __: tuple(reversed(result))
        )
    if len(step.values) == 1:
        for source in (_left_out, _numbers, _operators, _layouts):
            yield from source(step, parts)


def _with(key: Any, alter: Callable[[Any, float], Any]) -> Callable[[Call, Any, float], Any]:
    return lambda call, _, factor: call.again({key: alter(call.arguments()[key], factor)})


def _given(key: Any, value: Any) -> Callable[[Call, Any, float], Any]:
    return lambda call, *_: call.again({key: value})


def _filled(answer: bool) -> Callable[[Call, Any, float], Tensor]:
    return lambda _, result, __: torch.full_like(result, answer)


def _left_out(step: Step, parts: Parts) -> Iterator[Change]:
    value = step.values[0]
    if step.name in MOVES - {"flip", "roll"} or step.name in PRODUCTS or step.name == "dropout":
        return
    for place, operand in enumerate(step.call.tensors()):
        if operand.shape != value.shape or operand.dtype != value.dtype or torch.equal(operand, value):
            continue

        def make(call: Call, result: Tensor, _: float, place: int = place) -> Tensor:
            return call.tensors()[place].expand_as(result).clone()

        if step.name == MODULE:
            is_of_heads = any(step in norms for norms in parts.head_norms.values())
            fault = "qk-norm" if is_of_heads else "norm-missing" if is_norm(step) else ""
            if is_of_heads:
                yield named(
                    fault, "the queries and keys were not normed", make, is_joint=True, is_wiring=True
                )
            yield named(fault, f"`{module_name(step)}` were left out", make, is_wiring=True)
            return
        maker = step.maker(operand)
        kept = (
            f"only {quoted(maker)}"
            if maker and len(step.call.tensors()) > 1 and step.name in _ARITHMETIC
            else "its operand unchanged"
        )
        fault = _fault_of_omission(step, maker, parts)
        yield named(
            fault,
            f"{quoted(step)} gave {kept}",
            make,
            is_smooth=not step.name.startswith(("masked", "where")),
        )


def _fault_of_omission(step: Step, kept: Step | None, parts: Parts) -> str:
    others = [parent for parent in step.parents if parent is not kept]
    if step.name == "add" and len(step.data_parents()) == 2 and kept and is_residual(step, others[0]):
        return "residual-dropped"
    if (
        step.name == "add"
        and step.weights
        and not step.parents
        and 1 in [a for a in step.call.args if not isinstance(a, Tensor)]
    ):
        return "norm-gain-offset"
    if step.name == "div" and step in parts.angles and len(step.parents) == 1:
        is_exponent = any(
            "pow" in later.name or later.name == "exp"
            for later in reach([step], lambda s: [c for c in s.children if c in parts.angles])
        )
        return "" if is_exponent else "rope-scaling"
    if step.name == "tanh" and step in parts.on_scores:
        return "soft-cap"
    if step.name == "div" and kept and origin(kept).name == "topk" and others:
        return "moe-not-renormalised"
    if (
        step.name == "mul"
        and kept
        and origin(kept).name == "embedding"
        and not any(other.is_data for other in others)
        and not step.used
    ):
        return "embedding-scale"
    return ""


def _numbers(step: Step, parts: Parts) -> Iterator[Change]:
    is_float = step.values[0].is_floating_point()
    for key, number in step.call.arguments().items():
        if (
            isinstance(number, Tensor)
            and number.numel() == 1
            and is_float
            and not step.used
            and not step.maker(number)
        ):
            number = float(number)
        if type(number) not in (int, float) or key in ("dim", "p"):
            continue
        is_eps = 0 < number < 1e-2 and ("norm" in step.name or (step.name == "add" and _is_under_root(step)))
        attribute = _attribute(step.call.module, number)
        what = f"`{attribute}` were {{}}" if attribute else f"the {number:g} in {quoted(step)} were {{}}"
        if is_eps:
            yield named("norm-eps-value", "eps were {}", _with(key, operator.mul), own=number)
            for eps in (
                eps for eps in _USUAL_EPS if eps != number
            ):  # a fit cannot start from one that does nothing
                yield named("norm-eps-value", f"eps were {eps:g}", _given(key, eps))
        elif step.name in _ARITHMETIC and is_float and 0 < abs(number) < 1e9:
            is_scale = step.name in ("mul", "div") and any(
                origin(p) in parts.scores for p in step.data_parents()
            )
            is_cap = (
                any(s.name == "tanh" for s in (*step.children, *step.parents)) and step in parts.on_scores
            )
            fault = "attention-scale" if is_scale and not is_cap else ""
            if step in parts.angles and step.name in ("mul", "div", "rpow", "pow"):
                fault = "rope-base" if number > 99 else ""
            yield named(
                fault,
                what,
                _with(key, operator.mul),
                own=number,
                rank=NAMED - 1 if fault else PLAIN,
                is_smooth=step.is_data,
            )
        if (step.name in _COUNTING and type(number) is int and not step.is_data) or (
            step.name in _COUNTING and not is_float
        ):
            for shift in (1, -1):
                yield Change(
                    what.format(number + shift),
                    _given(key, number + shift),
                    is_smooth=False,
                )
    if step.name == "cumsum" and not is_float:
        what = f"{quoted(step)} counted every position, padded or not"
        yield Change(what, _with(0, lambda kept, _: torch.ones_like(kept)), is_smooth=False)
    if step.name == "arange" and not step.is_data:
        yield Change(f"{quoted(step)} counted from 1", lambda _, result, __: result + 1, is_smooth=False)
    if step.is_data and (step.is_weight_product() or step.name == "embedding"):
        what = f"the output of `{module_name(step) or step.name}` were multiplied by {{}}"
        yield Change(what, lambda _, result, factor: result * factor, own=1.0, rank=ROUNDABOUT)


def _is_under_root(step: Step) -> bool:
    near = [*step.children, *step.parents]
    return step.is_data and any(s.name in ("rsqrt", "sqrt", "pow", "std") for s in near)


def _attribute(module: Any, number: float) -> str:
    """The name under which a module keeps a number, if it has just one."""
    names = (
        [name for name, value in vars(module).items() if type(value) in (int, float) and value == number]
        if module
        else []
    )
    return names[0] if len(names) == 1 and number not in (0, 1, 2) else ""


def _operators(step: Step, parts: Parts) -> Iterator[Change]:
    def calling(name: str) -> Callable[[Call, Any, float], Any]:
        return lambda call, *_: getattr(Tensor, name)(*call.args, **call.kwargs)

    if step.name in _COMPARISONS:
        for name, sign in _COMPARISONS.items():
            if name != step.name:
                yield Change(f"{quoted(step)} compared with {sign}", calling(name), is_smooth=False)
        for answer in (False, True):
            what = f"{quoted(step)} were always {str(answer).lower()}"
            yield Change(what, _filled(answer), is_smooth=False)
    for name in _INSTEAD.get(step.name, ()):
        yield Change(
            f"{quoted(step)} took `{name}` in place of `{step.name}`",
            calling(name),
            rank=ROUNDABOUT,
            is_smooth=step.is_data,
        )
    if (
        step.name in ("to", "long", "int")
        and step.values[0].dtype in (torch.int64, torch.int32)
        and step.call.args[0].is_floating_point()
    ):
        for rounding in (torch.round, torch.ceil):
            yield Change(
                f"{quoted(step)} took `{rounding.__name__}` first", _rounding(rounding), is_smooth=False
            )
    if step.name.startswith(("clamp", "clip")) and step.is_data:
        yield from _clamps(step)
    if step.name == "sub":
        yield Change(
            f"{quoted(step)} had its operands exchanged",
            lambda _, result, __: -result,
            is_smooth=step.is_data,
        )
    if step.name in ("cat", "concat", "stack") and step.call.args and len(step.call.args[0]) > 1:
        yield Change(
            f"{quoted(step)} joined its parts in reverse",
            _with(0, lambda parts, _: parts[::-1]),
            is_smooth=step.is_data,
        )
    if step.name in _ALONG_AN_AXIS and step.is_data:
        key: Any = "dim" if "dim" in step.call.kwargs else 1
        axis, rank = step.call.arguments().get(key), step.call.tensors()[0].dim()
        for other in range(-rank, 0) if isinstance(axis, int) and step.name.endswith("softmax") else ():
            if other % rank != axis % rank:  # type: ignore[operator]
                fault = "softmax-axis" if step in parts.on_scores else ""
                yield named(fault, f"{quoted(step)} ran along axis {other}", _given(key, other))
    if step.name in ("var", "std"):
        for correction, divisor in enumerate(("n", "n - 1")):
            yield Change(
                f"{quoted(step)} divided by {divisor}",
                _corrected(correction),
                "norm-unbiased-variance" * correction,
            )


def _clamps(step: Step) -> Iterator[Change]:
    limit = max(abs(n) for n in step.call.arguments().values() if type(n) in (int, float))
    for low, high in ((-limit, limit), (-math.inf, limit), (-limit, math.inf)):
        yield Change(f"{quoted(step)} kept values from {low:g} to {high:g}", _clamping(low, high))


def _clamping(low: float, high: float) -> Callable[[Call, Any, float], Any]:
    return lambda call, *_: call.args[0].clamp(low, high)


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Call, Any, float], Any]:
    return _with(0, lambda value, _: function(value))


def _corrected(correction: int) -> Callable[[Call, Any, float], Tensor]:
    def make(call: Call, result: Tensor, _: float) -> Any:
        axis = call.arguments().get("dim", call.arguments().get(1))
        return getattr(torch, call.site.name)(call.args[0], axis, correction=correction).view_as(result)

    return make


def _layouts(step: Step, parts: Parts) -> Iterator[Change]:
    """Two axes are taken in the other order, where one is split into them or they are merged into one."""
    if not step.call.tensors() or not is_move(step) or step.weights:
        return
    before, after = tuple(step.call.tensors()[0].shape), tuple(step.values[0].shape)
    fields: dict[str, Any] = {"is_smooth": step.is_data}
    if step.name in ("transpose", "permute", "T", "mT", "t"):
        yield Change(
            f"{quoted(step)} were only a reshape",
            lambda call, result, _: call.args[0].reshape(result.shape),
            **fields,
        )
    if step.name == "repeat_interleave":
        axis = next((i for i, (a, b) in enumerate(zip(before, after)) if a != b), 0)
        fault = "gqa-head-order" if step.is_data else ""
        yield named(
            fault,
            "the key heads were tiled, and not each repeated" if fault else f"{quoted(step)} tiled",
            _tiled(axis),
            is_joint=True,
            **fields,
        )
    if step.name not in _RESHAPES or abs(len(before) - len(after)) != 1:
        return
    few, many = sorted((before, after), key=len)
    for axis in range(len(few)):
        if (*many[:axis], math.prod(many[axis : axis + 2]), *many[axis + 2 :]) != few or 1 in many[
            axis : axis + 2
        ]:
            continue
        is_merge, is_last = many is before, axis == len(few) - 1
        make = _exchanged(axis - len(many), is_merge)
        if is_merge and any(parent.name == "expand" for parent in step.parents) and step.is_data:
            yield named(
                "gqa-head-order", "the key heads were tiled, and not each repeated", make, is_joint=True
            )
        elif is_merge and is_last and origin(step) in parts.contexts:
            yield named("head-merge", "the heads were merged as (width, heads)", make)
            for groups in (n for n in range(2, many[axis]) if many[axis] % n == 0):
                what = f"the heads were merged in another order, one from each of {groups} groups in turn"
                yield named("head-merge", what, _regrouped(groups))
        elif not is_merge and is_last and len(many) == 4 and step.is_data:
            yield named("head-split", "the features were split as (width, heads)", make)
        else:
            yield Change(f"{quoted(step)} took its two axes in the other order", make, **fields)


def _regrouped(groups: int) -> Callable[[Call, Any, float], Any]:
    return lambda call, result, _: (
        call.args[0].unflatten(-2, (groups, -1)).transpose(-2, -3).reshape(result.shape)
    )


def _tiled(axis: int) -> Callable[[Call, Any, float], Tensor]:
    return lambda call, result, _: torch.cat(
        [call.args[0]] * (result.shape[axis] // call.args[0].shape[axis]), axis
    )


def _exchanged(axis: int, is_merge: bool) -> Callable[[Call, Any, float], Any]:
    def make(call: Call, result: Tensor, _: float) -> Any:
        if is_merge:
            return call.args[0].transpose(axis, axis + 1).reshape(result.shape)
        shape = list(result.shape)
        shape[axis], shape[axis + 1] = shape[axis + 1], shape[axis]
        return call.args[0].reshape(shape).transpose(axis, axis + 1).contiguous()

    return make


def attributes(parts: Parts) -> Iterator[tuple[str, str, Any]]:
    """The switches and numbers that the running code reads: a module's path, a dotted name and the value."""
    configs = set()
    for path, module in parts.tape.root.named_modules():
        found = list(vars(module).items()) if not type(module).__module__.startswith("torch.") else []
        config = vars(module).get("config")
        if id(config) not in configs:
            found += [(f"config.{name}", value) for name, value in getattr(config, "__dict__", {}).items()]
            configs.add(id(config))
        for dotted, value in found:
            name = dotted.removeprefix("config.")
            is_idle = vocabulary.meaning(name, ()) in _IDLE or name == "training" or name.startswith("_")
            if name in parts.tape.names and type(value) in (bool, int, float) and not is_idle:
                yield path, dotted, value
