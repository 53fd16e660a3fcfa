"""Turns the plan of a built-in case into random weights and inputs, and records PyTorch on them."""

import dataclasses
import math
import re

import torch
from torch import Tensor, nn

from pyref.base.errors import Refusal

from . import Config, Tensors, cast, execute
from .measure import Random, Record, measure
from .modules import build, causal_mask

# How near a ReLU's kink, a router's tie or a greedy choice may come. Rounding is a hundred times smaller,
# so a correct implementation takes the same branch as PyTorch.
CLEARANCE = 3e-4
MAX_DRAWS = 100
_EMPTYING = ("left-padding", "all-padding", "empty-row", "empty-row-float")


@dataclasses.dataclass(frozen=True)
class Plan:
    """A case before any number is drawn. No two default sizes are equal, so no axis passes for another."""

    group: str
    name: str
    config: Config
    masks: tuple[str, ...] = ()  # see draw_mask
    batch: int = 2
    length: int = 5
    memory: int = 7
    stages: bool = False
    storage: torch.dtype = torch.float32  # of the weights; float64 holds for the inputs too
    default_init: bool = False
    # Inputs, and weights whose name matches a pattern, become value * scale + shift.
    input_scale: float = 1.0
    input_shift: float = 0.0
    weight_changes: tuple[tuple[str, float, float], ...] = ()


class Planner:
    """Records plans. Cases that can share weights do, and self.weights collects one copy of each set."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.weights: Tensors = {}

    def record(self, plan: Plan) -> Record:
        config = plan.config
        narrow = build(config)
        prefix, weights = self._weights(plan, narrow)
        narrow.load_state_dict(weights)
        wide = build({**config, "dtype": "float64"}, weights)
        inputs = self._clear_inputs(plan, narrow)
        measurement = measure(narrow, wide, lambda m, x: execute.answer(m, config, x, plan.stages), inputs)
        self.weights.update((f"{prefix}.{name}", value) for name, value in weights.items())
        tags = ("fully-masked-rows",) if _empties_a_row(plan.masks) else ()
        return Record(plan.name, plan.group, config, prefix, inputs, measurement, tags)

    def _weights(self, plan: Plan, module: nn.Module) -> tuple[str, Tensors]:
        shapes = sorted((name, tuple(value.shape)) for name, value in module.state_dict().items())
        identity = repr((shapes, plan.storage, plan.default_init, plan.weight_changes))
        prefix = f"{plan.config['layer']}-{int(Random(0, identity).below(2**32)):08x}"
        if plan.default_init:
            return prefix, _default_weights(plan.config, Random(self.seed, prefix))
        weights = {}
        for name, shape in shapes:
            value = random_parameter(Random(self.seed, prefix + name), name, shape)
            for pattern, scale, shift in plan.weight_changes:
                value = value * scale + shift if re.search(pattern, name) else value
            weights[name] = value.to(plan.storage)
        return prefix, weights

    def _clear_inputs(self, plan: Plan, module: nn.Module) -> Tensors:
        """Draws inputs, and dropout masks, until rounding cannot change a discrete choice."""
        random = Random(self.seed, plan.name)
        for _ in range(MAX_DRAWS):
            inputs = cast(draw_inputs(plan, random), torch.promote_types(plan.storage, torch.float32))
            if plan.config["training"] and plan.config["dropout"] > 0:
                torch.manual_seed(int(random.below(2**31)))
                inputs.update(execute.draw_keep_masks(module, plan.config, cast(inputs, torch.float32)))
            if _clearance(module, plan.config, cast(inputs, torch.float32)) >= CLEARANCE:
                return inputs
        raise Refusal("every input drawn lies on a tie")


def _default_weights(config: Config, random: Random) -> Tensors:
    """Draws in float64 and rounds, because a float32 draw's last bit depends on the CPU."""
    torch.manual_seed(int(random.below(2**31)))
    torch.set_default_dtype(torch.float64)
    try:
        return dict(build({**config, "dtype": "float32"}).state_dict())
    finally:
        torch.set_default_dtype(torch.float32)


def random_parameter(random: Random, name: str, shape: tuple[int, ...]) -> Tensor:
    """Nothing is left at 0 or 1, and each stage keeps values of about unit size."""
    value = random.normal(*shape)
    if len(shape) > 1:
        return value * (0.5 if "embed" in name else 1 / math.sqrt(shape[-1]))
    if name.endswith("bias"):
        return 0.3 * value
    return 0.6 + 0.8 * random.uniform(*shape)


def draw_inputs(plan: Plan, random: Random) -> Tensors:
    """Returns forward's arguments, and whatever the loss needs, in float64."""
    config, kind = plan.config, plan.config["layer"]

    def sequence(length: int) -> Tensor:
        shape = (plan.batch, length) if config["batch_first"] else (length, plan.batch)
        return random.normal(*shape, config["d_model"]) * plan.input_scale + plan.input_shift

    lengths = {"src": plan.length}
    if kind in ("decoder", "decoder_stack"):
        lengths = {"tgt": plan.length, "memory": plan.memory}
    elif kind == "transformer":
        lengths = {"src": plan.memory, "tgt": plan.length}

    if kind in ("gpt", "bert"):
        inputs = {"input_ids": random.below(config["vocab_size"], plan.batch, plan.length)}
        if "type_vocab_size" in config:
            inputs["token_type_ids"] = random.below(config["type_vocab_size"], plan.batch, plan.length)
    else:
        inputs = {name: sequence(length) for name, length in lengths.items()}
    for mask in plan.masks:
        site = mask.split(":")[0]
        queries = lengths["tgt" if site == "memory" else site]
        keys = plan.memory if site == "memory" else queries
        inputs.update(draw_mask(mask, random, plan.batch, config["nhead"], queries, keys))

    if "loss" in config:
        inputs["targets"] = random.below(config["vocab_size"], plan.batch, plan.length)
        inputs["targets"][-1, -2:] = config.get("ignore_index", -100)
    elif config.get("gradients") and kind == "gpt":
        inputs["grad_output"] = random.normal(plan.batch, plan.length, config["vocab_size"])
    elif config.get("gradients"):
        inputs["grad_output"] = sequence(plan.length)
    return inputs


def lead(logits: Tensor, chosen: int = 1) -> Tensor:
    """How far the last of the chosen logits is ahead of the best one left out."""
    best = logits.topk(chosen + 1).values
    return best[..., -2] - best[..., -1]


def _clearance(module: nn.Module, config: Config, inputs: Tensors) -> float:
    """The distance from the nearest point at which a result jumps."""
    distances = [math.inf]
    if "generate" in config:
        tokens, logits = execute.decode_greedily(module, config, inputs["input_ids"])
        distances.append(float(lead(logits).min()))
        inputs = {"input_ids": torch.cat([inputs["input_ids"], tokens[:, :-1]], 1)}
    has_kinks = config.get("gradients") and config["activation"] in ("relu", "reglu")
    has_ties = config.get("experts_per_token", 0) < config.get("num_experts", 0)
    if has_kinks or has_ties:
        for name, value in execute.observe(module, config, inputs).items():
            if has_kinks and name.endswith("linear_gate" if config["activation"] == "reglu" else "linear1"):
                distances.append(float(value.abs().min()))
            elif has_ties and name.endswith("router"):
                distances.append(float(lead(value, config["experts_per_token"]).min()))
    return min(distances)


def _empties_a_row(masks: tuple[str, ...]) -> bool:
    """Whether some query is left with no key. Left padding is only ever used beside a causal mask."""
    return any(mask.split(":")[1] in _EMPTYING for mask in masks)


def draw_mask(mask: str, random: Random, batch: int, heads: int, queries: int, keys: int) -> Tensors:
    """Returns one argument of forward. mask is "site:kind", and the site is src, tgt or memory.

    A kind that ends in -float is added to the scores: -inf where it hides and, unless it is causal,
    random numbers elsewhere. "finite" hides nothing, as in ALiBi.
    """
    site, kind = mask.split(":")
    pattern = kind.removesuffix("-float")
    if pattern == "finite":
        return {f"{site}_mask": 2 * random.normal(queries, keys)}
    hidden = _hidden(pattern, random, batch, heads, queries, keys)
    name = f"{site}_key_padding_mask" if "padding" in pattern else f"{site}_mask"
    if pattern == kind:
        return {name: hidden}
    offsets = random.normal(*hidden.shape) if pattern != "causal" else torch.zeros(hidden.shape)
    return {name: offsets.masked_fill(hidden, -math.inf)}


def _hidden(pattern: str, random: Random, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    key = torch.arange(keys)
    example = torch.arange(batch)[:, None]
    if pattern == "causal":
        return causal_mask(queries)
    if pattern == "padding":  # each example has its own length
        return key >= (keys - 1 - example * max(keys // 4, 1)).clamp(min=1)
    if pattern == "left-padding":
        return key < 2 * example
    if pattern == "all-padding":
        return (key >= keys - 1) | (example == batch - 1)

    shape = {"random": (queries, keys), "empty-row": (queries, keys), "heads": (batch * heads, queries, keys)}
    hidden = random.uniform(*shape[pattern]) < 0.4
    # Every row keeps a key from the front, where padding never reaches, and one key is surely hidden.
    hidden &= key != random.below(min(keys, 2), *hidden.shape[:-1], 1)
    hidden[..., 0, -2] = True
    if pattern == "empty-row":
        hidden[1] = True
    return hidden
