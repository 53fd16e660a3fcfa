"""Answers case folders with a class whose constructor, call and weights are known."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyref.base import tensorfile
from pyref.base.errors import attempt, guess
from pyref.lift import inferring
from pyref.lift.claims import GIVEN, OPTIONS, SIZES, Claims
from pyref.lift.inferring import Inference
from pyref.lift.rebuilding import rebuild, widen
from pyref.subject.failing import InBackward, Question
from pyref.subject.instance import Instance
from pyref.subject.masking import Wanted
from pyref.subject.masks import Unsupported

# The names that a case may give its main input.
_MAIN = ("input_ids", "tgt", "src")
# Keys of config.json that ask for more than one call of the class in eval mode.
_BEYOND = {"chunks": "a cache", "generate": "decoding", "optimizer": "an optimiser"}

# Above this many attention scores, a case is put to the class in one way only.
_MANY_SCORES = 1 << 22
# Above this many, a build is kept only until the next is needed.
_MANY_PARAMETERS = 500_000

_equal = functools.partial(torch.allclose, rtol=0, atol=0, equal_nan=True)


@dataclasses.dataclass(frozen=True)
class Demanded:
    """The widths of a class that was examined at narrower ones."""

    settings: Mapping[str, int]  # as it is given them
    widths: Mapping[str, int]  # as it then has them


class _Build:
    """The class at one configuration and in one dtype."""

    def __init__(self, found: Inference, instance: Instance) -> None:
        self.found, self.instance = found, instance
        self.restart()

    def restart(self) -> None:
        self._loaded = 0
        self.instance.reset()

    def load(self, path: Path) -> None:
        """Copies a case's weights into the class."""
        identity = path.stat().st_ino  # cases that share their weights share one file
        if not identity or identity != self._loaded:
            self._loaded = 0
            self.found.weights.fill(self.instance, path)
            self._loaded = identity


class Answerer:
    def __init__(self, found: Inference, claims: Claims, demanded: Demanded | None = None) -> None:
        self._found, self._varies, self._demanded = found, claims.varies, demanded
        self._config = {**claims.config, **found.settings}
        # Causality changes what the masks do, so each of the two has its own account of them.
        other = claims.others.get("causal", found)
        self._bases = {build.is_causal: build for build in (other, found)}
        self._builds: dict[tuple[Any, ...], _Build] = {}

    def answer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        for build in self._builds.values() if request["first"] else ():
            build.restart()  # it forgets earlier calls, as a program does between two runs
        folder = Path(request["folder"])
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        inputs = {name: t.clone() for name, t in tensorfile.load(folder / "inputs.safetensors").items()}
        x = next(inputs[name] for name in _MAIN if name in inputs)
        batch, length = x.shape[:2] if config["batch_first"] else (x.shape[1], x.shape[0])

        def takes(batch: int, length: int) -> bool:
            build = guess(self._build, config, inputs, torch.float32)
            return bool(build and build.found.trial.takes(batch, self._found.lengths[0] or length))

        run = functools.partial(self._run, folder, config, inputs)
        has_masks = config["causal"] or any(name.endswith("_mask") for name in inputs)
        return Question(run, getattr(torch, config["dtype"]), batch, length, has_masks, takes).answer(folder)

    def _changes(self, config: Mapping[str, Any], length: int) -> dict[str, Any]:
        """The settings in which a case differs from the class as it was first built."""
        usual = {"rope_base": 10000.0, "tie_weights": False, "num_kv_heads": config["nhead"]}
        first, asked = {**usual, **self._config}, {**usual, **config}
        keys = [key for key in (*SIZES, *OPTIONS, *GIVEN, "context", "num_kv_heads") if key != "causal"]
        varying = [key for key in keys if key in self._varies and key in asked]
        changes = {key: asked[key] for key in varying if asked[key] != first.get(key)}
        if "d_model" in changes:  # for a class that derives it, this only says how large it will be
            changes["dim_feedforward"] = asked["dim_feedforward"]
        if self._demanded and self._demanded.widths.items() <= asked.items():
            changes = {key: changes[key] for key in changes.keys() - self._demanded.widths}
            changes.update(self._demanded.settings)
        if "dropout" in self._varies:
            changes["dropout"] = float(asked["dropout"])
        if "context" in self._varies and "context" not in asked and length > self._found.lengths[1]:
            changes["context"] = length
        return changes

    def _base(self, config: Mapping[str, Any]) -> Inference:
        is_causal = config["causal"] or config["layer"] == "gpt"
        return self._bases.get(is_causal) or self._bases[self._found.is_causal]

    def _build(self, config: Mapping[str, Any], inputs: Mapping[str, Tensor], dtype: torch.dtype) -> _Build:
        sequences = [inputs[name] for name in (*_MAIN, "memory") if name in inputs]
        length = max(sequence.shape[config["batch_first"]] for sequence in sequences)
        base, changes = self._base(config), self._changes(config, length)
        key = dtype, base.is_causal, *sorted(changes.items())
        if key not in self._builds:
            self._builds[key] = self._new_build(base, changes, key)
        build = self._builds[key]
        ends_in_norm = build.found.anatomy.config.get("final_norm")
        follows_order = "final_norm" in self._varies and "final_norm" not in base.recipe.claims
        if follows_order and config["final_norm"] != ends_in_norm:
            raise Unsupported("the class has a final norm with one norm order only")
        return build

    def _new_build(self, base: Inference, changes: dict[str, Any], key: tuple[Any, ...]) -> _Build:
        dtype = key[0]
        alike = (build.found for k, build in self._builds.items() if k[1:] == key[1:])
        sibling = next((found for found in alike if not found.weights.is_enlarged), None)
        self._builds = {k: b for k, b in self._builds.items() if not _is_large(b.found, dict(k[2:]))}
        if sibling is None and (wide := widen(base, changes, dtype)):
            return _Build(wide, wide.trial.instance)
        found = sibling or (rebuild(base, changes) if changes else base)
        instance = found.trial.instance if dtype is torch.float32 else inferring.in_dtype(found, dtype)
        return _Build(found, instance)

    def _run(
        self, folder: Path, config: Mapping[str, Any], inputs: dict[str, Tensor], dtype: torch.dtype
    ) -> dict[str, Tensor]:
        name = next(name for name in _MAIN if name in inputs)
        other = "src" if name == "tgt" and "src" in inputs else "memory"
        given = {key: inputs[key] for key in (name, other) if key in inputs}
        floats = [key for key in given if given[key].is_floating_point()]
        leaves = {key: given[key].detach().to(dtype).requires_grad_() for key in floats}
        given.update(leaves)
        x, memory = given[name], given.get(other)
        time = 1 if config["batch_first"] else 0
        batch, length, memory_length = x.shape[1 - time], x.shape[time], given.get(other, x).shape[time]
        self._check_taken(x, config)
        base, sizes = self._base(config), (batch, config["nhead"], length, memory_length)
        is_long = batch * config["nhead"] * length * length > _MANY_SCORES
        wanted = Wanted.of_case(config, inputs, batch)
        first, *others = base.masker.ways(wanted, sizes, dtype, 1 if is_long else None)

        build = self._build(config, inputs, dtype)
        instance, weights = build.instance, folder / "weights.safetensors"
        instance.take_threads()
        build.load(weights)
        turned = name == "input_ids" and not base.trial.batch_first and base.anatomy.positions_first
        beside = build.found.beside_masks(batch, range(length), inputs.get("token_type_ids"), dtype)

        def answer(masks: Mapping[str, Any]) -> dict[str, Tensor]:
            # Copies, since the class may write into its input.
            arguments = (x.T if turned else x).clone(), None if memory is None else memory.clone()
            output = base.trial.call(instance.module, *arguments, {**beside, **masks})
            results = {"output": output.transpose(0, 1) if turned else output}
            if config.get("loss"):
                results["loss"] = _cross_entropy(results["output"], inputs["targets"], config)
            return {**results, **backward(results)} if config.get("gradients") else results

        def backward(results: Mapping[str, Tensor]) -> dict[str, Tensor]:
            for tensor in (*instance.module.parameters(), *leaves.values()):
                tensor.grad = None
            has_loss = "loss" in results
            total = results["loss"] if has_loss else (results["output"] * inputs["grad_output"]).sum()
            if error := attempt(total.backward):
                raise InBackward from error
            shapes = {name: weight.shape for name, weight in tensorfile.load(weights).items()}
            found = {key: torch.zeros_like(t) if t.grad is None else t.grad for key, t in leaves.items()}
            of_inputs = {f"grad.{key}": gradient for key, gradient in found.items()}
            return {**build.found.weights.gradients(instance, shapes), **of_inputs}

        with instance.running(keeps_gradients=bool(config.get("gradients"))):
            results = answer(first)
            # The other ways to give the same masks are our guesses, which the class may refuse.
            for way, masks in enumerate(others):
                results.update({f"way{way}/{name}": t for name, t in (guess(answer, masks) or {}).items()})
        if not config.get("gradients") and not is_long and instance.size() <= _MANY_PARAMETERS:
            with instance.running(is_inference=True):
                usual, inferred = results["output"], answer(first)["output"]
            with instance.running():
                # A class whose state leaks gives another output on any further call.
                if not _equal(inferred, usual) and _equal(answer(first)["output"], usual):
                    results["way-inference/output"] = inferred
        return results

    def _check_taken(self, x: Tensor, config: Mapping[str, Any]) -> None:
        if config["training"] and config["dropout"]:
            raise Unsupported("a class is compared in eval mode")
        for key, what in _BEYOND.items():
            if config.get(key):
                raise Unsupported(f"a class is not reviewed with {what}")
        special = self._found.anatomy.graph.special_ids
        if config.get("skip_padding") and not config.get("gradients"):
            special = special - {config["position_offset"] - 1}  # the reference knows this one
        if not x.is_floating_point() and special & set(x.flatten().tolist()):
            raise Unsupported("the class treats one of the token ids as padding")


def _is_large(found: Inference, changes: Mapping[str, Any]) -> bool:
    """Whether a build holds too much memory to keep. One for long sequences may hold a square mask."""
    return "context" in changes or found.trial.instance.size() > _MANY_PARAMETERS


def _cross_entropy(logits: Tensor, targets: Tensor, config: Mapping[str, Any]) -> Tensor:
    return F.cross_entropy(
        logits.flatten(0, 1),
        targets.flatten(),
        ignore_index=config.get("ignore_index", -100),
        label_smoothing=config.get("label_smoothing", 0.0),
    )
