"""Changes that are particular to Transformers: in norms, activations, masks, scores and positions."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyref.against.edits import change
from pyref.against.edits.change import NAMED, PLAIN, ROUNDABOUT, Change, named
from pyref.against.trace.parts import TRIGONOMETRY, Parts, layer_of, origin
from pyref.against.trace.tape import Step, is_fill
from pyref.against.trace.watching import MODULE, Call, Make

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "GELU": F.gelu,
    "tanh GELU": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "ReLU": F.relu,
    "squared ReLU": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "softmax": lambda x: x.softmax(-1),
}
_GELUS = {"tanh GELU": "gelu-tanh", "sigmoid GELU": "gelu-sigmoid"}
# A fit cannot end where it starts, so this is no cap that a model has.
_CAP = 47.0
_FUSED_NORMS = ("layer_norm", "rms_norm")


def changes(step: Step, parts: Parts, onset: int) -> Iterator[Change]:
    """onset is the first position at which the candidate is wrong."""
    if step.name == "softmax" and step in parts.on_scores:
        yield from _before_softmax(step, onset)
    if step.is_data:
        yield from _masks(step)
    if step.name == "topk" and step.is_data:
        what = "the chosen shares were rescaled to sum to 1"
        yield Change(what, change.on_result(_rescaled), is_smooth=False)
    if step in parts.scores:
        what = "the attention scores were multiplied by {}"
        yield named("attention-scale", what, change.scaled, own=1.0)
        width = step.call.tensors()[0].shape[-1]
        for factor in (width**-0.5, width**0.5):  # too far for gradients to tell
            make = change.on_result(operator.mul, factor)
            yield named("attention-scale", what.format(f"{factor:.7g}"), make, is_smooth=False, is_joint=True)
    if len(step.values) == 1 and step.call.tensors():
        for rule in (_norms, _late_norms, _activations, _projections, _positions, _rotations):
            yield from rule(step, parts)


def _rescaled(top: Any) -> Any:
    return type(top)((top[0] / top[0].sum(-1, keepdim=True), top[1]))


def _is_close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and float((a - b).abs().max()) <= 2e-5 * float(b.abs().max())


@dataclasses.dataclass(frozen=True)
class _Norm:
    centres: bool
    offset: float
    correction: int = 0
    is_eps_outside: bool = False
    centres_variance: bool = False
    has_gain: bool = True
    has_shift: bool = True

    def __call__(self, call: Call, *_: Any) -> Tensor:
        x, gain, shift, eps = _norm_operands(call)
        x = x - x.mean(-1, keepdim=True) if self.centres else x
        spread = x - x.mean(-1, keepdim=True) if self.centres_variance else x
        variance = spread.square().sum(-1, keepdim=True) / (x.shape[-1] - self.correction)
        x = x / (variance.sqrt() + eps if self.is_eps_outside else (variance + eps).sqrt())
        x = x * (gain + self.offset) if gain is not None and self.has_gain else x
        return x + shift if shift is not None and self.has_shift else x


def _norm_operands(call: Call) -> tuple[Tensor, Any, Any, float]:
    x, *vectors = call.tensors()
    numbers = list(call.arguments().values())
    if call.site.name == MODULE and call.module:
        vectors, numbers = list(call.module.parameters()), list(vars(call.module).values())
    gain, shift, *_ = *vectors, None, None
    return x, gain, shift, next((n for n in numbers if type(n) is float and 0 < n < 1e-2), 1e-6)


def _norms(step: Step, parts: Parts) -> Iterator[Change]:
    """A norm is any submodule or call that computes one."""
    is_spelled = step.name == MODULE and origin(step).name not in _FUSED_NORMS
    if not step.is_data or not (step.name in _FUSED_NORMS or is_spelled):
        return
    x, gain, shift, _ = _norm_operands(step.call)
    widths = {vector.shape for vector in (gain, shift) if vector is not None}
    if x.shape != step.values[0].shape or widths - {x.shape[-1:]}:
        return
    forms = (_Norm(centres, offset) for centres in (True, False) for offset in (0.0, 1.0))
    own = next((form for form in forms if _is_close(form(step.call), step.values[0])), None)
    if own is None:
        return
    but = functools.partial(dataclasses.replace, own)
    unshifted = own if shift is None else but(has_shift=False)
    rms = own if shift is None else but(has_shift=False, centres=False)
    by_variance = own if own.centres else but(centres_variance=True)
    by_var = own if own.centres else but(centres_variance=True, correction=1)
    by_std = but(correction=1, is_eps_outside=True)
    other_gain = "w" if own.offset else "1 + w"
    for fault, what, other in (
        ("norm-mean-kept", "the norm kept the mean", but(centres=False)),
        ("norm-mean-kept", "the norm were RMSNorm, with no bias", rms),
        ("norm-mean-subtracted", "the norm took off the mean", but(centres=True)),
        ("", "the norm divided by the root of the variance, not of the mean square", by_variance),
        ("", "the norm divided by the root of x.var()", by_var),
        ("norm-unbiased-variance", "the variance were divided by n - 1", but(correction=1)),
        ("norm-eps-outside-sqrt", "eps were added after the square root", but(is_eps_outside=True)),
        ("norm-unbiased-variance", "the norm divided by x.std() + eps", by_std),
        ("norm-gain-offset", f"the norm multiplied by {other_gain}", but(offset=1 - own.offset)),
        ("norm-affine-dropped", "the norm had no weights", but(has_gain=False, has_shift=False)),
        ("bias-dropped", "the norm had no bias", unshifted),
    ):
        if other != own:
            yield named(fault, what, other)


def _late_norms(step: Step, parts: Parts) -> Iterator[Change]:
    """Moves the norms of queries and keys from before RoPE to where they are multiplied."""
    what = "the queries and keys were normed after RoPE"
    moved = functools.partial(named, "qk-norm", what, is_joint=True, is_smooth=False, is_wiring=True)
    for scores, norms in parts.head_norms.items():
        if step in norms:
            yield moved(lambda call, *_: call.args[0])
        if step is scores and step.name == "matmul" and len(norms) == 2:
            yield moved(change.from_call(_normed_product, [norm.site.module for norm in norms]))


def _normed_product(call: Call, paths: list[str]) -> Any:
    of_queries, of_keys = map(call.root.get_submodule, paths)
    return of_queries(call.args[0]) @ of_keys(call.args[1].mT).mT


def _activations(step: Step, parts: Parts) -> Iterator[Change]:
    x, module = step.call.tensors()[0], step.call.module
    is_simple = step.name in ("gelu", "relu", "silu", "sigmoid", "softmax") and step not in parts.on_scores
    is_weightless = step.name == MODULE and module is not None and not list(module.parameters())
    is_spelled = is_weightless and origin(step).name in ("mul", "square")
    if not step.is_data or not x.is_floating_point() or not (is_simple or is_spelled):
        return
    own = next((name for name, act in _ACTIVATIONS.items() if _is_close(act(x), step.values[0])), "")
    own = "tanh GELU" if own == "GELU" and step.call.kwargs.get("approximate") == "tanh" else own
    swapped = "" if own in ("sigmoid", "softmax") else "activation-swapped"
    for name, function in _ACTIVATIONS.items():
        if own and name != own:
            fault = _GELUS.get(name, swapped) if own in ("GELU", *_GELUS) else swapped
            yield named(fault, f"the activation were {name} and not {own}", change.instead(function))


def _projections(step: Step, parts: Parts) -> Iterator[Change]:
    if step.name == "cat" and step.used:  # as attention sinks are, beside the scores
        weight = step.used[0].rpartition(".")[2]
        hidden = change.on_argument(0, _but_first(torch.full_like), -math.inf)
        yield Change(f"`{weight}` were left out", hidden)
        yield Change(f"`{weight}` were multiplied by {{}}", change.fitting(0, _but_first(torch.mul)), own=1.0)
    if not step.is_weight_product() or step.name not in ("linear", "addmm", "conv1d", "conv2d"):
        return
    name = step.site.module.rpartition(".")[2] or step.name
    if step.values[0].shape == parts.tape.output.shape and not layer_of(step.site.module, parts.layers):
        what = "the logits were capped at {}"
        yield named("soft-cap", what, lambda _, x, factor: _capped(x, factor), own=_CAP, is_smooth=False)
    for key, operand in step.call.arguments().items():
        shape = operand.shape if isinstance(operand, Tensor) else ()
        if len(shape) == 1:
            make = change.on_argument(key, torch.zeros_like)
            yield named("bias-dropped", f"`{name}` had no bias", make)
            yield named("bias-dropped", "no projection had its bias", make, is_joint=True, rank=PLAIN)
        elif key == {"linear": 1, "addmm": 2}.get(step.name) and len(set(shape)) == 1:
            make = change.on_argument(key, torch.t)
            yield named("weight-transposed", f"the weight of `{name}` were transposed", make)


def _capped(values: Tensor, factor: float) -> Tensor:
    cap = _CAP * factor
    return torch.where(is_fill(values), values, cap * (values / cap).tanh())


def _but_first(alter: Callable[[Tensor, float], Tensor]) -> Callable[[Any, float], list[Tensor]]:
    return lambda parts, number: [parts[0], *(alter(part, number) for part in parts[1:])]


def _before_softmax(step: Step, onset: int) -> Iterator[Change]:
    def hiding(hidden: Callable[[Tensor], Tensor]) -> Make:
        return change.on_argument(0, lambda scores: scores.masked_fill(hidden(_distances(scores)), -math.inf))

    yield Change("the future were hidden", hiding(lambda back: back < 0), is_masking=True)
    capped = change.fitting(0, _capped)
    yield Change("the scores were capped at {}", capped, "soft-cap", _CAP, is_smooth=False)
    if onset > 1:
        what = f"each query saw only the last {onset} keys"
        yield Change(what, hiding(lambda back: back >= onset), "sliding-window", is_masking=True)


def _distances(scores: Tensor) -> Tensor:
    """How far each key lies behind each query."""
    queries, keys = (torch.arange(length, dtype=torch.int32) for length in scores.shape[-2:])
    return queries[:, None] - keys


def _masks(step: Step) -> Iterator[Change]:
    """Changes what a mask hides, where it meets the scores."""
    if step.name not in ("add", "masked_fill", "where"):
        return
    for key, mask in step.call.arguments().items():
        if not isinstance(mask, Tensor) or mask.dim() < 2 or mask.is_meta or mask.is_complex():
            continue
        is_mask = mask.dtype is torch.bool or (step.name == "add" and (is_fill(mask) | (mask == 0)).all())
        if not is_mask or (seen := _seen(step.name, mask)).all():
            continue
        for fault, what, alter in _other_masks(seen):
            make = change.on_argument(key, _remasked, step.name, alter)
            rank = PLAIN if fault == "mask-ignored" and _is_padding(seen) else NAMED
            yield Change(what, make, fault, rank=rank, is_masking=True, is_smooth=False)


def _other_masks(seen: Tensor) -> Iterator[tuple[str, str, Callable[[Tensor, Tensor], Tensor]]]:
    """Each makes the keys that are seen from those that were, and from how far back they lie."""
    yield "mask-ignored", "the mask were ignored", lambda s, b: s | True
    yield "padding-mask-ignored", "padded keys were seen", _unpadded
    if seen.shape[-2] == 1:
        return
    window = int(_furthest(seen, _distances(seen))) + 1
    wider, narrower = (f"the window held {window + more} keys" for more in (1, -1))
    yield "mask-ignored", "the future were seen", lambda s, b: s | (_keys(s) & (b < 0))
    yield "causal-off-by-one", "each query saw the next key too", lambda s, b: s | (_keys(s) & (b == -1))
    yield "causal-off-by-one", "a query did not see its own key", lambda s, b: s & (b != 0)
    yield "sliding-window", "there were no window", lambda s, b: s | (_keys(s) & (b > _furthest(s, b)))
    yield "sliding-window", wider, lambda s, b: s | (_keys(s) & (b == _furthest(s, b) + 1))
    yield "sliding-window", narrower, lambda s, b: s & (b < _furthest(s, b))


def _seen(name: str, mask: Tensor) -> Tensor:
    return ~is_fill(mask) if mask.dtype is not torch.bool else mask if name == "where" else ~mask


def _keys(seen: Tensor) -> Tensor:
    return seen.any(-2, keepdim=True)


def _is_padding(seen: Tensor) -> bool:
    """Whether every query sees the same keys."""
    return bool((seen == _keys(seen)).all())


def _unpadded(seen: Tensor, back: Tensor) -> Tensor:
    if _is_padding(seen):
        return seen | True
    return (back >= back.expand_as(seen)[seen].min()) & (back <= _furthest(seen, back))


def _furthest(seen: Tensor, back: Tensor) -> Tensor:
    return back.expand_as(seen)[seen].max()


def _remasked(mask: Tensor, name: str, alter: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    seen = alter(_seen(name, mask), _distances(mask)).expand_as(mask)
    if mask.dtype is not torch.bool:
        return torch.zeros_like(mask).masked_fill(~seen, torch.finfo(torch.float32).min)
    return seen if name == "where" else ~seen


def _positions(step: Step, parts: Parts) -> Iterator[Change]:
    name = step.site.module.rpartition(".")[2]
    fault = "position-offset" if "pos" in name or name == "wpe" else ""
    for shift in (1, -1, 2, -2) if step.name == "embedding" else ():
        yield named(fault, f"`{name}` were read at {shift:+}", change.from_call(_shifted, shift))


def _shifted(call: Call, shift: int) -> Any:
    return call.again({0: (call.args[0] + shift).clamp(0, len(call.args[1]) - 1)})


def _rotations(step: Step, parts: Parts) -> Iterator[Change]:
    if step in parts.rotated:
        # Queries and keys that are reordered alike give the same scores, so only the pairs change.
        for what, sizes in (("neighbours", (-1, 2)), ("the two halves", (2, -1))):
            yield named("rope-pairing", f"RoPE paired {what}", change.on_result(_dealt, sizes), is_joint=True)
    if step.name not in TRIGONOMETRY or step.is_data:
        return
    key = int(step.name == "polar")
    angles = step.call.args[key]
    rates = torch.unique(_ratios(angles).flatten(0, -2)[-1].double()).flip(0) if angles.dim() > 1 else []
    if len(rates) < 2 or not rates[-1] > 0:
        return
    base = float(rates[1] ** -len(rates))

    def with_base(angles: Tensor, factor: float) -> Tensor:
        return angles * _ratios(angles).clamp(min=1e-30) ** (math.log(factor) / math.log(base))

    turned = functools.partial(change.on_argument, key)
    for fault, what, make, own in (
        ("rope-direction", "the angles turned backwards", turned(torch.neg), None),
        ("rope-missing", "every angle were 0", turned(torch.zeros_like), None),
        ("rope-base", "every frequency were the highest", turned(_undivided), None),
        ("rope-scaling", "the frequencies had no scaling", turned(_unscaled), None),
        ("", "the tables repeated each frequency beside itself", turned(_dealt, (2, -1)), None),
        ("", "the tables repeated the frequencies as two halves", turned(_dealt, (-1, 2)), None),
        ("", "the frequencies were rounded to bfloat16", turned(_rounded, torch.bfloat16), None),
        ("", "the frequencies were rounded to float16", turned(_rounded, torch.float16), None),
        ("rope-base", "the base of the frequencies were {}", change.fitting(key, with_base), base),
        ("rope-scaling", "the positions were multiplied by {}", change.fitting(key, torch.mul), 1.0),
    ):
        yield named(fault if parts.rotated else "", what, make, own=own, is_joint=True, is_smooth=False)
    what = "the tables of cosines and sines were multiplied by {}"
    yield Change(what, change.scaled, own=1.0, rank=ROUNDABOUT, is_joint=True, is_smooth=False)


def _dealt(x: Tensor, sizes: tuple[int, int]) -> Tensor:
    """Turns two halves into neighbours, or neighbours into two halves."""
    return torch.unflatten(x, -1, sizes).mT.flatten(-2)


def _undivided(angles: Tensor) -> Tensor:
    """What is left when the exponents are divided as integers."""
    return angles.amax(-1, keepdim=True).expand_as(angles)


def _unscaled(angles: Tensor) -> Tensor:
    ratios = _ratios(angles).flatten(0, -2)[-1]
    ranks: Tensor = (ratios[:, None] < torch.unique(ratios)).sum(-1)
    return angles.amax(-1, keepdim=True) * ratios[ranks == 1][0] ** ranks


def _rounded(angles: Tensor, dtype: torch.dtype) -> Tensor:
    return angles.amax(-1, keepdim=True) * _ratios(angles).to(dtype).to(angles.dtype)


def _ratios(angles: Tensor) -> Tensor:
    """Each frequency over the highest."""
    return (angles / angles.amax(-1, keepdim=True)).nan_to_num(1.0)
