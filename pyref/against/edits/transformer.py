"""Changes that are particular to Transformers: in norms, activations, masks, scores and positions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyref.against.edits.change import PLAIN, ROUNDABOUT, Change, named
from pyref.against.trace.parts import TRIGONOMETRY, Parts, origin
from pyref.against.trace.tape import Step, is_fill
from pyref.against.trace.watching import MODULE, Call

Make = Callable[[Call, Any, float], Any]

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


def changes(step: Step, parts: Parts, onset: int) -> Iterator[Change]:
    """onset is the first position at which the candidate is wrong."""
    if step.name == "softmax" and step in parts.on_scores:
        yield from _before_softmax(step, onset)
    if step.is_data:
        yield from _masks(step)
    if step in parts.scores:
        yield named(
            "attention-scale",
            "the attention scores were multiplied by {}",
            lambda _, s, factor: s * factor,
            own=1.0,
        )
        width = step.call.tensors()[0].shape[-1]
        for factor in (width**-0.5, width**0.5):  # too far for gradients to tell
            what = f"the attention scores were multiplied by {factor:.7g}"
            yield named("attention-scale", what, _scaling(factor), is_smooth=False, is_joint=True)
    if len(step.values) == 1 and step.call.tensors():
        for source in (_norms, _late_norms, _activations, _projections, _positions, _rotations):
            yield from source(step, parts)


def _scaling(factor: float) -> Make:
    return lambda _, result, __: result * factor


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
    is_own_module = step.name == MODULE and origin(step).name not in ("layer_norm", "rms_norm")
    if not step.is_data or not (step.name in ("layer_norm", "rms_norm") or is_own_module):
        return
    x, gain, shift, _ = _norm_operands(step.call)
    if x.shape != step.values[0].shape or any(
        v is not None and v.shape != x.shape[-1:] for v in (gain, shift)
    ):
        return
    forms = (_Norm(centres, offset) for centres in (True, False) for offset in (0.0, 1.0))
    own = next((form for form in forms if _is_close(form(step.call), step.values[0])), None)
    if own is None:
        return
    for fault, what, fields in (
        ("norm-mean-kept", "the norm kept the mean", {"centres": False}),
        ("norm-mean-kept", "the norm were RMSNorm, with no bias", {"centres": False, "has_shift": False}),
        ("norm-mean-subtracted", "the norm took off the mean", {"centres": True}),
        (
            "",
            "the norm divided by the root of the variance, not of the mean square",
            {"centres_variance": not own.centres},
        ),
        (
            "",
            "the norm divided by the root of x.var()",
            {"centres_variance": not own.centres, "correction": int(not own.centres)},
        ),
        ("norm-unbiased-variance", "the variance were divided by n - 1", {"correction": 1}),
        ("norm-eps-outside-sqrt", "eps were added after the square root", {"is_eps_outside": True}),
        (
            "norm-unbiased-variance",
            "the norm divided by x.std() + eps",
            {"correction": 1, "is_eps_outside": True},
        ),
        (
            "norm-gain-offset",
            f"the norm multiplied by {'w' if own.offset else '1 + w'}",
            {"offset": 1 - own.offset},
        ),
        ("norm-affine-dropped", "the norm had no weights", {"has_gain": False, "has_shift": False}),
        ("bias-dropped", "the norm had no bias", {"has_shift": False}),
    ):
        other = dataclasses.replace(own, **fields)
        if other != own and (shift is not None or "has_shift" not in fields or "has_gain" in fields):
            yield named(fault, what, other)


def _late_norms(step: Step, parts: Parts) -> Iterator[Change]:
    """Moves the norms of queries and keys from before RoPE to where they are multiplied."""
    what, fields = (
        "the queries and keys were normed after RoPE",
        {"is_joint": True, "is_smooth": False, "is_wiring": True},
    )
    for scores, norms in parts.head_norms.items():
        if step in norms:
            yield named("qk-norm", what, lambda call, *_: call.args[0], **fields)
        if step is scores and step.name == "matmul" and len(norms) == 2:

            def make(call: Call, *_: Any, paths: list[str] = [norm.site.module for norm in norms]) -> Any:  # noqa: B006
                of_queries, of_keys = map(call.root.get_submodule, paths)
                return of_queries(call.args[0]) @ of_keys(call.args[1].mT).mT

            yield named("qk-norm", what, make, **fields)


def _activations(step: Step, parts: Parts) -> Iterator[Change]:
    x = step.call.tensors()[0]
    is_simple = step.name in ("gelu", "relu", "silu", "sigmoid", "softmax") and step not in parts.on_scores
    is_spelled = (
        step.name == MODULE and step.call.module is not None and not list(step.call.module.parameters())
    )
    if (
        not step.is_data
        or not x.is_floating_point()
        or not (is_simple or (is_spelled and origin(step).name in ("mul", "square")))
    ):
        return
    own = next(
        (name for name, function in _ACTIVATIONS.items() if _is_close(function(x), step.values[0])), None
    )
    own = "tanh GELU" if own == "GELU" and step.call.kwargs.get("approximate") == "tanh" else own
    for name, function in _ACTIVATIONS.items() if own else ():
        fault = (
            {"tanh GELU": "gelu-tanh", "sigmoid GELU": "gelu-sigmoid"}.get(name, "")
            if "GELU" in str(own)
            else ""
        )
        fault = fault or ("activation-swapped" if own not in ("sigmoid", "softmax") else "")
        if name != own:
            yield named(
                fault,
                f"the activation were {name} and not {own}",
                lambda call, *_, f=function: f(call.tensors()[0]),
            )


def _projections(step: Step, parts: Parts) -> Iterator[Change]:
    if step.name == "cat" and step.used:  # as attention sinks are, beside the scores

        def without_weights(call: Call, *_: Any) -> Any:
            first, *rest = call.args[0]
            return call.again({0: [first, *(torch.full_like(part, -math.inf) for part in rest)]})

        def scaled(call: Call, _: Any, factor: float) -> Any:
            first, *rest = call.args[0]
            return call.again({0: [first, *(part * factor for part in rest)]})

        weight = step.used[0].rpartition(".")[2]
        yield Change(f"`{weight}` were left out", without_weights)
        yield Change(f"`{weight}` were multiplied by {{}}", scaled, own=1.0)
    if not step.is_weight_product() or step.name not in ("linear", "addmm", "conv1d", "conv2d"):
        return
    name = step.site.module.rpartition(".")[2] or step.name
    for key, operand in step.call.arguments().items():
        if isinstance(operand, Tensor) and operand.dim() == 1:
            make: Make = lambda call, *_, key=key: call.again({key: 0 * call.arguments()[key]})  # noqa: E731
            yield named("bias-dropped", f"`{name}` had no bias", make)
            yield named("bias-dropped", "no projection had its bias", make, is_joint=True, rank=PLAIN)
        elif (
            isinstance(operand, Tensor)
            and key == {"linear": 1, "addmm": 2}.get(step.name)
            and len(set(operand.shape)) == 1
        ):
            make = lambda call, *_, key=key: call.again({key: call.args[key].T})  # noqa: E731
            yield named("weight-transposed", f"the weight of `{name}` were transposed", make)


def _before_softmax(step: Step, onset: int) -> Iterator[Change]:
    def hiding(hidden: Callable[[Tensor], Tensor]) -> Make:
        return lambda call, *_: call.again(
            {0: call.args[0].masked_fill(hidden(_distances(call.args[0])), -math.inf)}
        )

    def capped(call: Call, _: Any, factor: float) -> Any:
        scores, cap = call.args[0], 50 * factor
        return call.again({0: torch.where(is_fill(scores), scores, cap * (scores / cap).tanh())})

    yield Change("the future were hidden", hiding(lambda back: back < 0), is_masking=True)
    yield named("soft-cap", "the scores were capped at {}", capped, own=50.0, rank=PLAIN, is_smooth=False)
    if onset > 1:
        yield named(
            "sliding-window",
            f"each query saw only the last {onset} keys",
            hiding(lambda back: back >= onset),
            is_masking=True,
            rank=PLAIN,
        )


def _distances(scores: Tensor) -> Tensor:
    """How far each key lies behind each query."""
    return torch.arange(scores.shape[-2], dtype=torch.int32)[:, None] - torch.arange(
        scores.shape[-1], dtype=torch.int32
    )


def _masks(step: Step) -> Iterator[Change]:
    """Changes what a mask hides, where it meets the scores."""
    if step.name not in ("add", "masked_fill", "where"):
        return
    for key, mask in step.call.arguments().items():
        if not isinstance(mask, Tensor) or mask.dim() < 2 or mask.is_meta or mask.is_complex():
            continue
        if mask.dtype is not torch.bool and not (
            step.name == "add" and bool((is_fill(mask) | (mask == 0)).all())
        ):
            continue
        seen = _seen(step.name, mask)
        if seen.all():
            continue
        yield named(
            "mask-ignored",
            "the mask were ignored",
            _remasking(key, lambda seen, _: seen | True),
            is_masking=True,
            is_smooth=False,
        )
        if seen.shape[-2] == 1:
            continue
        back = _distances(seen)[seen.reshape(-1, *seen.shape[-2:]).any(0)]
        window = int(back.max()) + 1
        for fault, what, alter in (
            (
                "padding-mask-ignored",
                "padded keys were seen",
                lambda s, b: (b >= _nearest(s, b)) & (b <= _furthest(s, b)),
            ),
            ("mask-ignored", "the future were seen", lambda s, b: s | (_keys(s) & (b < 0))),
            ("causal-off-by-one", "each query saw the next key too", lambda s, b: s | (_keys(s) & (b == -1))),
            ("causal-off-by-one", "a query did not see its own key", lambda s, b: s & (b != 0)),
            ("sliding-window", "there were no window", lambda s, b: s | (_keys(s) & (b > _furthest(s, b)))),
            (
                "sliding-window",
                f"the window held {window + 1} keys",
                lambda s, b: s | (_keys(s) & (b == _furthest(s, b) + 1)),
            ),
            ("sliding-window", f"the window held {window - 1} keys", lambda s, b: s & (b < _furthest(s, b))),
        ):
            yield named(fault, what, _remasking(key, alter), is_masking=True, is_smooth=False)


def _seen(name: str, mask: Tensor) -> Tensor:
    return ~is_fill(mask) if mask.dtype is not torch.bool else mask if name == "where" else ~mask


def _keys(seen: Tensor) -> Tensor:
    return seen.any(-2, keepdim=True)


def _nearest(seen: Tensor, back: Tensor) -> Tensor:
    return back.expand_as(seen)[seen].min()


def _furthest(seen: Tensor, back: Tensor) -> Tensor:
    return back.expand_as(seen)[seen].max()


def _remasking(key: Any, alter: Callable[[Tensor, Tensor], Tensor]) -> Make:
    def make(call: Call, *_: Any) -> Any:
        mask = call.arguments()[key]
        seen = _seen(call.site.name, mask)
        seen = alter(seen, _distances(seen)).expand_as(seen)
        if mask.dtype is not torch.bool:
            return call.again(
                {key: torch.zeros_like(mask).masked_fill(~seen, torch.finfo(torch.float32).min)}
            )
        return call.again({key: seen if call.site.name == "where" else ~seen})

    return make


def _positions(step: Step, parts: Parts) -> Iterator[Change]:
    if step.name != "embedding":
        return
    name = step.site.module.rpartition(".")[2]
    for shift in (1, -1, 2, -2):

        def make(call: Call, *_: Any, shift: int = shift) -> Any:
            return call.again({0: (call.args[0] + shift).clamp(0, len(call.args[1]) - 1)})

        yield named(
            "position-offset" * ("pos" in name or name == "wpe"), f"`{name}` were read at {shift:+}", make
        )


def _rotations(step: Step, parts: Parts) -> Iterator[Change]:
    if step in parts.rotated:
        # Queries and keys that are reordered alike give the same scores, so only the pairs change.
        for what, sizes in (("neighbours", (-1, 2)), ("the two halves", (2, -1))):
            make: Make = lambda _, x, __, sizes=sizes: x.unflatten(-1, sizes).transpose(-1, -2).flatten(-2)  # type: ignore[misc]  # noqa: E731
            yield named("rope-pairing", f"RoPE paired {what}", make, is_joint=True)
    if step.name not in TRIGONOMETRY or step.is_data:
        return
    key = int(step.name == "polar")
    angles = step.call.args[key]
    rates = (
        torch.unique(_ratios(angles).flatten(0, -2)[-1].double()).flip(0) if angles.dim() > 1 else angles[:0]
    )
    if len(rates) < 2 or not rates[-1] > 0:
        return
    base = float(rates[1] ** -len(rates))

    def turning(alter: Callable[[Tensor, float], Tensor]) -> Make:
        return lambda call, _, factor: call.again({key: alter(call.args[key], factor)})

    def with_base(angles: Tensor, factor: float) -> Tensor:
        return angles * _ratios(angles).clamp(min=1e-30) ** (math.log(factor) / math.log(base))

    def unscaled(angles: Tensor, _: float) -> Tensor:
        ratios = _ratios(angles).flatten(0, -2)[-1]
        ranks: Tensor = (ratios[:, None] < torch.unique(ratios)).sum(-1)
        return angles.amax(-1, keepdim=True) * ratios[ranks == 1][0] ** ranks

    def rounded(dtype: torch.dtype) -> Callable[[Tensor, float], Tensor]:
        def alter(angles: Tensor, _: float) -> Tensor:
            positions = angles.amax(-1, keepdim=True)
            return positions * _ratios(angles).to(dtype).to(angles.dtype)

        return alter

    def laid_out(sizes: tuple[int, int]) -> Callable[[Tensor, float], Tensor]:
        return lambda angles, _: torch.unflatten(angles, -1, sizes).transpose(-1, -2).flatten(-2)

    is_rope = bool(parts.rotated)
    fields: dict[str, Any] = {"is_joint": True, "is_smooth": False}
    for fault, what, alter, own in (
        ("rope-direction", "the angles turned backwards", lambda a, _: -a, None),
        ("rope-missing", "every angle were 0", lambda a, _: 0 * a, None),
        ("rope-scaling", "the frequencies had no scaling", unscaled, None),
        ("", "the tables repeated each frequency beside itself", laid_out((2, -1)), None),
        ("", "the tables repeated the frequencies as two halves", laid_out((-1, 2)), None),
        ("", "the frequencies were rounded to bfloat16", rounded(torch.bfloat16), None),
        ("", "the frequencies were rounded to float16", rounded(torch.float16), None),
        ("rope-base", "the base of the frequencies were {}", with_base, base),
        ("rope-scaling", "the positions were multiplied by {}", lambda a, factor: a * factor, 1.0),
    ):
        yield named(fault * is_rope, what, turning(alter), own=own, **fields)
    what = "the tables of cosines and sines were multiplied by {}"
    yield Change(what, lambda _, table, factor: table * factor, own=1.0, rank=ROUNDABOUT, **fields)


def _ratios(angles: Tensor) -> Tensor:
    """Each frequency over the highest."""
    return (angles / angles.amax(-1, keepdim=True)).nan_to_num(1.0)
