"""Measures how a class behaves in training: its dropout, its gradients, and how well it fits one batch."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyref.base import vocabulary
from pyref.base.errors import attempt, guess, one_line
from pyref.checks.train import Averaging, Unfamiliar, averaged, in_training
from pyref.lift.inferring import Inference
from pyref.lift.rebuilding import rebuild
from pyref.subject.trial import Trial

_MAX_STEPS = 300
_WARMUP = 10
# Fitting stops once the loss is this share of the first, which is well past what the review asks.
_ENOUGH = 0.05
_DROP_RATE = 0.25


def measure(found: Inference) -> dict[str, Any]:
    trial, instance = found.trial, found.trial.instance
    if not found.lengths[0]:
        trial = dataclasses.replace(trial, batch=2, length=4, memory_length=4)
    original = instance.flat()
    measured: dict[str, Any] = {"dropout": _dropout_rate(instance.module)}

    def train() -> None:
        measured["train_difference"] = _train_difference(trial)
        measured["without_gradient"] = _without_gradient(found, trial)
        measured["frozen"] = not all(p.requires_grad for p in instance.parameters.values())
        for rate in _rates(found):
            measured["losses"] = _fit(trial, _starting_weights(found), rate)
            if not measured["losses"][-1] > _ENOUGH * measured["losses"][0]:
                break

    if error := attempt(train):
        measured["error"] = one_line(error)
    instance.module.zero_grad()
    instance.load(original)
    instance.reset()
    return measured


def _dropout_rate(module: nn.Module) -> float:
    rates = [m.p for m in module.modules() if isinstance(m, nn.Dropout)]
    rates += [m.dropout for m in module.modules() if isinstance(m, nn.MultiheadAttention)]
    return float(max([0, *rates]))


def _train_difference(trial: Trial) -> float:
    first, second = (dataclasses.replace(trial, training_seed=seed).run().detach() for seed in (1, 2))
    return float((first - second).nan_to_num().abs().max())


def _without_gradient(found: Inference, trial: Trial) -> list[str]:
    """The parameters, or parts of a fused one, that a backward pass does not reach."""
    instance = trial.instance
    x, memory = trial.inputs()
    output = trial.run(None, (x.requires_grad_(x.is_floating_point()), memory))
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    (output * noise).sum().backward()  # type: ignore[no-untyped-call]
    fixed = found.weights.roles.get("embed_positions.weight")  # a table of sines is often a frozen parameter
    roles = found.weights.roles
    # So few tokens may not reach every expert. The cases compare their gradients.
    experts = {found.weights.owner(labels) for name, labels in roles.items() if "experts." in name}
    reached = any(instance.parameters[name].grad is not None for name in experts)
    names = [
        name
        for name, parameter in instance.parameters.items()
        if parameter.grad is None
        and name not in found.idle
        and not (reached and name in experts)
        and (parameter.requires_grad or fixed is None or name != found.weights.spell(fixed))
    ]
    gradient = instance.flat_gradient()
    for attention in found.anatomy.attentions:
        for role, linear in zip("qkv", (attention.q, attention.k, attention.v)):
            spelled = None if gradient[linear.weight].any() else found.weights.spell(linear.weight)
            if spelled and spelled not in names:
                names.append(f"{spelled} ({role})")
    return names + [f"{path} (a plain list, which optimisers do not see)" for path in instance.unregistered]


def _rates(found: Inference) -> list[float]:
    """A quick learning rate, and a careful one for deep post-norm stacks."""
    config = found.anatomy.config
    quick = min(0.02, 0.5 / config["d_model"]) / config.get("num_layers", 1)
    return [quick, quick / 5]


def _starting_weights(found: Inference) -> Tensor:
    """A usual initialisation. The class's own may be torch.empty, left for a parent module to fill."""
    generator = torch.Generator().manual_seed(4)
    weights = {}
    for name, labels in found.weights.roles.items():
        if labels.dim() == 1:
            weights[name] = torch.full(labels.shape, float(name.endswith("weight")))
        else:
            weights[name] = torch.randn(labels.shape, generator=generator) * 0.5 * labels.shape[1] ** -0.5
    return found.weights.flat(weights, torch.float32)


def _fit(trial: Trial, weights: Tensor, rate: float) -> list[float]:
    """Adam's losses on one small batch. It is written out because torch.optim imports the compiler."""
    x, memory = trial.inputs()
    generator = torch.Generator().manual_seed(3)
    shape = trial.run().shape
    if x.is_floating_point():
        target = F.layer_norm(torch.randn(shape, generator=generator), shape[-1:])
    else:
        x[:, 0] = torch.arange(len(x)) + 3  # no two sequences start alike, so every target can be told
        target = torch.randint(shape[-1], shape[:2], generator=generator)

    def loss_of(output: Tensor) -> Tensor:
        # A few positions of each sequence, so that a class with one long fixed length has no more to learn.
        output, wanted = output[:2, :4].flatten(0, 1), target[:2, :4].flatten(0, 1)
        return F.mse_loss(output, wanted) if x.is_floating_point() else F.cross_entropy(output, wanted)

    instance = trial.instance
    mean, square = torch.zeros_like(weights), torch.zeros_like(weights)
    losses: list[float] = []
    for step in range(1, _MAX_STEPS + 1):
        instance.load(weights)
        loss = loss_of(trial.run(None, (x, memory)))
        losses.append(loss.item())
        if not losses[-1] > _ENOUGH * losses[0]:
            break
        instance.module.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        gradient = instance.flat_gradient()
        mean.lerp_(gradient, 0.1)
        square.lerp_(gradient.square_(), 0.02)
        spread = torch.div(square, 1 - 0.98**step, out=gradient).sqrt_().add_(1e-8)
        weights.addcdiv_(mean, spread, value=-rate * min(1, step / _WARMUP) / (1 - 0.9**step))
    return losses


def measure_dropout(found: Inference, others: list[Inference]) -> dict[str, Any]:
    """Where the class drops, and at what rates. The checks report any error.

    `others` are builds with other options, which may drop elsewhere.
    """
    try:
        drops = [drop for build in (found, *others) for drop in guess(_drops, build) or []]
        return {"asked": list(_asked(found)), "drops": drops}
    except Unfamiliar:
        return {}


def _asked(found: Inference) -> Iterator[dict[str, Any]]:
    """The rates at which the class drops when each of its arguments alone asks for dropout."""
    made = [claim for claim in found.recipe.claims.get("dropout", []) if not claim.is_field]
    for claim in made:
        if vocabulary.is_plain(claim.name):
            is_given = claim.is_fixed or "dropout" in found.settings
            alone = functools.partial(rebuild, found, {"dropout": 0.0}, **{claim.name: _DROP_RATE})
            build = found if is_given else guess(alone)
            mode = Averaging()
            if build and guess(averaged, in_training(build), mode) is not None:
                rate = claim.value if is_given else _DROP_RATE
                yield {"argument": claim.name, "rate": rate, "seen": [drop.rate for drop in mode.drops]}


def _drops(found: Inference) -> list[dict[str, Any]]:
    """Where each dropout acts. With every branch silenced, only one on the skip still moves the output."""
    trial, mode = in_training(found), Averaging()
    averaged(trial, mode)
    config = found.anatomy.config
    widths = config["d_model"], config["dim_feedforward"], found.anatomy.attentions[0].head_dim
    scores = {(trial.length, keys) for keys in (trial.length, trial.memory_length) if keys not in widths}
    if trial.length in (*widths, trial.heads):
        scores.clear()  # they could not be told from features

    original = trial.instance.flat()
    silenced = original.clone()
    for name, labels in found.weights.roles.items():
        if "out_proj" in name or "linear2" in name or "post_norm" in name:
            silenced[labels] = 0
    has_all_outputs = all(attention.out for attention in found.anatomy.attentions)
    trial.instance.load(silenced)
    try:
        outputs = [
            averaged(trial, Averaging(lambda drop, off=off: drop.index != off)).nan_to_num()  # type: ignore[misc]
            for off in range(-1, len(mode.drops))
        ]
    finally:
        trial.instance.load(original)
    return [
        {
            "on_scores": drop.is_signed and tuple(drop.shape[-2:]) in scores,
            "on_skip": has_all_outputs and not torch.equal(output, outputs[0]),
            "is_first": drop.is_first,
            "is_last": drop is mode.drops[-1],
        }
        for drop, output in zip(mode.drops, outputs[1:])
    ]
