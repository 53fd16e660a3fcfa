"""Changes that any code can have: a step left out, or another number, operand, comparison or layout."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pyref.against.edits import change
from pyref.against.edits.change import NAMED, PLAIN, ROUNDABOUT, Change, module_name, named, of_step, quoted
from pyref.against.trace.parts import Parts, is_move, is_norm, is_residual, origin
from pyref.against.trace.tape import MOVES, REORDERINGS, RESHAPES, TRANSPOSES, Step, reach
from pyref.against.trace.watching import MODULE, Call, Make
from pyref.base import vocabulary
from pyref.subject.instance import PRODUCTS

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "rdiv", "rtruediv", "floordiv", "pow", "rpow", *_CLAMPS)
_COUNTING = (*_ARITHMETIC, *_COMPARISONS, "tril", "triu", "roll", "full_like")
# The calls that each may be mistaken for.
_INSTEAD = {
    "add": ("sub",),
    "sub": ("add",),
    "cos": ("sin",),
    "sin": ("cos",),
    "floor": ("ceil", "round"),
    "rsqrt": ("reciprocal",),
    "mean": ("sum",),
    "sum": ("amax", "mean"),
    "min": ("max",),
    "max": ("min",),
    "minimum": ("maximum",),
    "log": ("log2",),
    "tril": ("triu",),
    "triu": ("tril",),
    "index_add": ("index_copy",),
    "scatter_add": ("scatter",),
}
_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
# What may stand under a root in place of the squares and eps.
_OTHER_EPS = {
    "eps were added to the root, and not under it": lambda squares, eps: (squares.sqrt() + eps).square(),
    "the root were held to at least eps, with none under it": lambda squares, eps: squares.clamp(min=eps**2),
}
_TILED = "the key heads were tiled, and not each repeated"
# With another value no shape would fit.
_SIZES = ("d_model", "nhead", "head_dim", "dim_feedforward", "num_kv_heads", "num_experts", "vocab_size")
# Another value would change nothing, or is tried where the number is used.
_IDLE = ("dropout", "layer_index", "layer_norm_eps")


def changes(step: Step, parts: Parts) -> Iterator[Change]:
    if len(step.values) > 1 and step.name in ("chunk", "split", "unbind"):
        yield Change(f"the parts of {quoted(step)} came in reverse", change.on_result(_backwards))
    if len(step.values) == 1:
        for rule in (_left_out, _numbers, _buffers, _operators, _layouts):
            yield from rule(step, parts)


def _backwards(parts: Any) -> Any:
    return parts[::-1]


def _operand(place: int) -> Make:
    return lambda call, result, _: call.tensors()[place].expand_as(result).clone()


def _left_out(step: Step, parts: Parts) -> Iterator[Change]:
    value, operands = step.values[0], step.call.tensors()
    if step.name in MOVES - REORDERINGS or step.name in PRODUCTS or step.name == "dropout":
        return
    for place, operand in enumerate(operands):
        if operand.shape != value.shape or operand.dtype != value.dtype or torch.equal(operand, value):
            continue
        make, maker = _operand(place), step.maker(operand)
        if step.name == MODULE:
            fault = "norm-missing" if is_norm(step) else ""
            if any(step in norms for norms in parts.head_norms.values()):
                fault, what = "qk-norm", "the queries and keys were not normed"
                yield named(fault, what, make, is_joint=True, is_wiring=True)
            yield named(fault, f"`{module_name(step)}` were left out", make, is_wiring=True)
            return
        is_one_of_two = len(operands) > 1 and step.name in _ARITHMETIC
        words = f"gave only {quoted(maker)}" if maker and is_one_of_two else "gave its operand unchanged"
        is_smooth = not step.name.startswith(("masked", "where"))
        yield of_step(step, words, make, _fault_of_omission(step, maker, parts), is_smooth=is_smooth)


def _fault_of_omission(step: Step, kept: Step | None, parts: Parts) -> str:
    others = [parent for parent in step.parents if parent is not kept]
    kept_call = origin(kept).name if kept else ""
    if step.name == "add" and len(step.data_parents()) == 2 and kept and is_residual(step, others[0]):
        return "residual-dropped"
    if step.name == "add" and step.weights and not step.parents and 1 in step.call.numbers():
        return "norm-gain-offset"
    if step.name == "div" and step in parts.angles and len(step.parents) == 1:
        later = reach([step], lambda s: parts.angles.intersection(s.children))
        return "" if any("pow" in s.name or s.name == "exp" for s in later) else "rope-scaling"
    if step.name == "tanh" and step in parts.on_scores:
        return "soft-cap"
    if step.name == "div" and kept_call == "topk" and others:
        return "moe-not-renormalised"
    if step.name == "mul" and kept_call == "embedding" and not (step.used or any(s.is_data for s in others)):
        return "embedding-scale"
    return ""


def _numbers(step: Step, parts: Parts) -> Iterator[Change]:
    is_float = step.values[0].is_floating_point()
    is_under_root = step.is_data and _is_beside(step, "rsqrt", "sqrt", "pow", "std")
    for key, number in step.call.arguments().items():
        if isinstance(number, Tensor) and number.numel() == 1 and is_float:
            maker = step.maker(number)
            is_constant = not maker or (is_move(maker) and not maker.parents and not maker.is_data)
            number = float(number) if is_constant and not step.used else None
        if type(number) not in (int, float) or key in ("dim", "p"):
            continue
        subject = _attribute(step.call.module, number) or f"the {number:g} in {quoted(step)}"
        fit = change.fitting(key, operator.mul)
        if 0 < number < 1e-2 and ("norm" in step.name or (step.name == "add" and is_under_root)):
            yield named("norm-eps-value", "eps were {}", fit, own=number)
            for eps in _USUAL_EPS:  # a fit cannot start from one that does nothing
                if eps != number:
                    yield named("norm-eps-value", f"eps were {eps:g}", change.given(key, eps))
            for what, compute in _OTHER_EPS.items() if step.name == "add" else ():
                yield named("norm-eps-outside-sqrt", what, change.instead(compute, number), is_smooth=False)
        elif step.name in _ARITHMETIC and is_float and 0 < abs(number) < 1e9:
            fault = _fault_of_number(step, number, parts)
            rank = NAMED - 1 if fault else PLAIN
            yield Change(f"{subject} were {{}}", fit, fault, number, rank, is_smooth=step.is_data)
        if step.name in _COUNTING and (not is_float or (type(number) is int and not step.is_data)):
            for other in (number + 1, number - 1):
                yield Change(f"{subject} were {other}", change.given(key, other), is_smooth=False)
    if step.name == "cumsum" and not is_float:
        yield of_step(step, "counted every position, padded or not", change.on_argument(0, torch.ones_like))
    if step.name == "arange" and not step.is_data:
        yield of_step(step, "counted from 1", change.on_result(operator.add, 1))
    if step.is_data and (step.is_weight_product() or step.name == "embedding"):
        what = f"the output of `{module_name(step) or step.name}` were multiplied by {{}}"
        yield Change(what, change.scaled, own=1.0, rank=ROUNDABOUT)


def _buffers(step: Step, parts: Parts) -> Iterator[Change]:
    """A table that a module keeps is rounded, or is another of its tables, or is scaled as that one is."""
    held = dict(step.call.module.named_buffers(recurse=False)) if step.call.module else {}
    own = step.call.args[0] if step.call.args and step.name != MODULE else None
    name = next((name for name, buffer in held.items() if buffer is own), "")
    if not name or step.weights or not held[name].is_floating_point():
        return

    def with_table(fault: str, words: str, alter: Callable[..., Tensor], *more: Any) -> Change:
        # One line may read several tables in turn.
        def chosen(table: Tensor) -> Tensor:
            return alter(table, *more) if torch.allclose(table.float(), held[name]) else table

        make, is_rope = change.on_argument(0, chosen), step in parts.angles
        return named(fault * is_rope, f"`{name}` {words}", make, is_smooth=False, is_joint=True)

    for dtype in ("bfloat16", "float16"):
        yield with_table("", f"were rounded to {dtype}", _rounded, getattr(torch, dtype))
    for other_name, other in held.items():
        if other.shape == held[name].shape and other.is_floating_point() and not other.equal(held[name]):
            factor = float(other.max() / held[name].max())
            yield with_table("rope-base", f"were `{other_name}`", _replaced, other)
            yield with_table("rope-scaling", f"were scaled as `{other_name}` is", operator.mul, factor)


def _rounded(table: Tensor, dtype: torch.dtype) -> Tensor:
    return table.to(dtype).to(table.dtype)


def _replaced(table: Tensor, other: Tensor) -> Tensor:
    return other.to(table.dtype)


def _fault_of_number(step: Step, number: float, parts: Parts) -> str:
    if step in parts.angles and step.name in ("mul", "div", "rpow", "pow"):
        return "rope-base" if number > 99 else ""
    is_scale = step.name in ("mul", "div") and any(origin(p) in parts.scores for p in step.data_parents())
    is_cap = _is_beside(step, "tanh") and step in parts.on_scores
    return "attention-scale" if is_scale and not is_cap else ""


def _is_beside(step: Step, *names: str) -> bool:
    return any(other.name in names for other in (*step.children, *step.parents))


def _attribute(module: Any, number: float) -> str:
    """The quoted name under which a module keeps a number, if it has just one."""
    held = vars(module) if module else {}
    names = [name for name, value in held.items() if type(value) in (int, float) and value == number]
    return f"`{names[0]}`" if len(names) == 1 and number not in (0, 1, 2) else ""


def _operators(step: Step, parts: Parts) -> Iterator[Change]:
    name, args = step.name, step.call.args
    if name in _COMPARISONS:
        for other, sign in _COMPARISONS.items():
            if other != name:
                yield of_step(step, f"compared with {sign}", _calling(other))
        for word, answer in (("false", False), ("true", True)):
            yield of_step(step, f"were always {word}", change.on_result(torch.full_like, answer))
    for other in _INSTEAD.get(name, ()):
        yield of_step(step, f"took `{other}` in place of `{name}`", _calling(other), rank=ROUNDABOUT)
    is_integer = step.values[0].dtype in (torch.int64, torch.int32)
    if name in ("to", "long", "int") and is_integer and args[0].is_floating_point():
        for rounding in (torch.round, torch.ceil):
            yield of_step(step, f"took `{rounding.__name__}` first", change.on_argument(0, rounding))
    if name in _CLAMPS and step.is_data:
        limit = max(map(abs, step.call.numbers()))
        for low, high in ((-limit, limit), (-math.inf, limit), (-limit, math.inf)):
            words = f"kept values from {low:g} to {high:g}"
            yield of_step(step, words, change.instead(torch.clamp, low, high))
    if name == "sub":
        yield of_step(step, "had its operands exchanged", change.on_result(operator.neg))
    if name in ("cat", "concat", "stack") and args and len(args[0]) > 1:
        yield of_step(step, "joined its parts in reverse", change.on_argument(0, _backwards))
    key = "dim" if "dim" in step.call.kwargs else 1
    axis = step.call.arguments().get(key)
    if name in ("softmax", "log_softmax") and step.is_data and isinstance(axis, int):
        rank, fault = step.values[0].dim(), "softmax-axis" if step in parts.on_scores else ""
        for wrong in range(-rank, 0):
            if wrong % rank != axis % rank:
                yield of_step(step, f"ran along axis {wrong}", change.given(key, wrong), fault)
    if name == "mean" and axis == -1 and step.values[0].dim() > 3 and step.values[0].shape[-1] == 1:
        whole = change.on_result(lambda means: means.mean(-2, keepdim=True).expand_as(means))
        yield of_step(step, "ran over all heads or groups together", whole)
    if name in ("var", "std"):
        for correction, (divisor, fault) in enumerate((("n", ""), ("n - 1", "norm-unbiased-variance"))):
            spread = functools.partial(getattr(torch, name), correction=correction)
            yield of_step(step, f"divided by {divisor}", change.instead(spread, axis), fault, rank=PLAIN)


def _calling(name: str) -> Make:
    return lambda call, *_: getattr(Tensor, name)(*call.args, **call.kwargs)


def _layouts(step: Step, parts: Parts) -> Iterator[Change]:
    """Two axes are taken in the other order, where one is split into them or they are merged into one."""
    if not step.call.tensors() or not is_move(step) or step.weights:
        return
    before, after = tuple(step.call.tensors()[0].shape), tuple(step.values[0].shape)
    is_context = origin(step) in parts.contexts
    if step.name in TRANSPOSES:
        yield of_step(step, "were only a reshape", change.instead(lambda x: x), "head-merge" * is_context)
    if step.name == "repeat_interleave":
        axis = next((i for i, (a, b) in enumerate(zip(before, after)) if a != b), 0)
        make = _tiled(axis)
        if step.is_data:
            yield named("gqa-head-order", _TILED, make, is_joint=True)
        else:
            yield of_step(step, "tiled", make, is_joint=True)
    if step.name not in RESHAPES or abs(len(before) - len(after)) != 1:
        return
    few, many = sorted((before, after), key=len)
    for axis in range(len(few)):
        pair = many[axis : axis + 2]
        if (*many[:axis], math.prod(pair), *many[axis + 2 :]) != few or 1 in pair:
            continue
        is_merge, is_last = many is before, axis == len(few) - 1
        back = axis - len(many)
        make = change.instead(torch.transpose, back, back + 1) if is_merge else _split_across(back)
        if is_merge and any(parent.name == "expand" for parent in step.parents) and step.is_data:
            yield named("gqa-head-order", _TILED, make, is_joint=True)
        elif is_merge and is_last and is_context:
            yield named("head-merge", "the heads were merged as (width, heads)", make)
            for groups in (n for n in range(2, many[axis]) if many[axis] % n == 0):
                what = f"the heads were merged in another order, one from each of {groups} groups in turn"
                yield named("head-merge", what, change.instead(_regrouped, groups))
        elif not is_merge and is_last and len(many) == 4 and step.is_data:
            yield named("head-split", "the features were split as (width, heads)", make)
        else:
            yield of_step(step, "took its two axes in the other order", make)


def _tiled(axis: int) -> Make:
    return lambda call, result, _: torch.cat([call.args[0]] * (result.numel() // call.args[0].numel()), axis)


def _regrouped(heads: Any, groups: int) -> Any:
    return heads.unflatten(-2, (groups, -1)).transpose(-2, -3)


def _split_across(axis: int) -> Make:
    def make(call: Call, result: Tensor, _: float) -> Any:
        shape = result.transpose(axis, axis + 1).shape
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
            is_internal = name == "training" or name.startswith("_")
            is_idle = is_internal or vocabulary.meaning(name, ()) in _SIZES + _IDLE
            if name in parts.tape.names and type(value) in (bool, int, float) and not is_idle:
                yield path, dotted, value
