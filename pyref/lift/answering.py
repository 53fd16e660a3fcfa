"""Answers case folders with a class whose constructor, call and weights are known."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyref.base import tensorfile
from pyref.base.errors import Refusal, one_line
from pyref.lift import inferring
from pyref.lift.claims import GIVEN, OPTIONS, SIZES, Claims
from pyref.lift.inferring import Inference
from pyref.lift.rebuilding import rebuild, widen
from pyref.subject.instance import Instance
from pyref.subject.masking import Masker, Wanted
from pyref.subject.masks import Unsupported

# Keys of config.json that ask for more than one call of the class in eval mode.
_BEYOND = {"chunks": "a cache", "generate": "decoding", "optimizer": "an optimiser"}

# Above this many attention scores, a case is put to the class in one way only.
_MANY_SCORES = 1 << 22
# Above this many, a build is kept only until the next is needed.
_MANY_PARAMETERS = 500_000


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
        self._bases = {build.is_causal: (build, Masker(build)) for build in (other, found)}
        self._builds: dict[tuple[Any, ...], _Build] = {}

    def restart(self) -> None:
        """Forgets earlier calls, as a program does between two runs."""
        for build in self._builds.values():
            build.restart()

    def answer(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        inputs = {name: t.clone() for name, t in tensorfile.load(folder / "inputs.safetensors").items()}
        try:
            tensorfile.save(folder / "outputs.safetensors", self._run_or_skip(folder, config, inputs))
        except Unsupported as reason:
            (folder / "skip.txt").write_text(str(reason), encoding="utf-8")
        except Refusal:
            raise
        except Exception as error:
            (folder / "error.txt").write_text(one_line(error), encoding="utf-8", errors="replace")

    def _run_or_skip(
        self, folder: Path, config: Mapping[str, Any], inputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        if config["training"] and config["dropout"]:
            raise Unsupported("a class is compared in eval mode")
        for key, what in _BEYOND.items():
            if config.get(key):
                raise Unsupported(f"a class is not reviewed with {what}")
        if config["dtype"] != "float64":
            return self._run(getattr(torch, config["dtype"]), folder, config, inputs)
        try:
            return self._run(torch.float64, folder, config, inputs)
        except (RuntimeError, AssertionError, TypeError) as error:
            if not any(word in str(error).lower() for word in ("double", "dtype", "float")):
                raise
            self._run(torch.float32, folder, config, inputs)
            raise Unsupported("the class runs in float32 only") from error

    def _changes(self, config: Mapping[str, Any], length: int) -> dict[str, Any]:
        """The settings in which a case differs from the class as it was first built."""
        first = {"rope_base": 10000.0, "tie_weights": False, **self._config}
        asked = {"rope_base": 10000.0, "tie_weights": False, "num_kv_heads": config["nhead"], **config}
        keys = [
            key for key in (*SIZES, *OPTIONS, *GIVEN, "context") if key in self._varies and key != "causal"
        ]
        changes = {key: asked[key] for key in keys if key in asked and asked[key] != first.get(key)}
        if "num_kv_heads" in self._varies and asked["num_kv_heads"] != first.get(
            "num_kv_heads", asked["nhead"]
        ):
            changes["num_kv_heads"] = asked["num_kv_heads"]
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

    def _build(
        self, base: Inference, config: Mapping[str, Any], changes: dict[str, Any], dtype: torch.dtype
    ) -> _Build:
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
        twin = next((found for found in alike if not found.weights.is_enlarged), None)
        self._builds = {k: b for k, b in self._builds.items() if not _is_large(b.found, dict(k[2:]))}
        if twin is None and (wide := widen(base, changes, dtype)):
            return _Build(wide, wide.trial.instance)
        found = twin or (rebuild(base, changes) if changes else base)
        return _Build(
            found, found.trial.instance if dtype is torch.float32 else inferring.in_dtype(found, dtype)
        )

    def _run(
        self, dtype: torch.dtype, folder: Path, config: Mapping[str, Any], inputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        name = next(name for name in ("input_ids", "tgt", "src") if name in inputs)
        other = "src" if name == "tgt" and "src" in inputs else "memory"
        given = {
            key: inputs[key].to(dtype).requires_grad_() if inputs[key].is_floating_point() else inputs[key]
            for key in (name, other)
            if key in inputs
        }
        x, memory = given[name], given.get(other)
        time = 1 if config["batch_first"] else 0
        batch, length, memory_length = x.shape[1 - time], x.shape[time], given.get(other, x).shape[time]
        self._check_taken(x, length, config)
        wanted = Wanted.of_case(config, inputs, batch)
        base, masker = self._bases.get(wanted.is_causal) or self._bases[self._found.is_causal]
        is_long = batch * config["nhead"] * length * length > _MANY_SCORES
        ways = masker.ways(
            wanted, (batch, config["nhead"], length, memory_length), dtype, 1 if is_long else None
        )

        build = self._build(base, config, self._changes(config, max(length, memory_length)), dtype)
        instance, weights = build.instance, folder / "weights.safetensors"
        instance.take_threads()
        build.load(weights)
        turned = name == "input_ids" and not base.trial.batch_first and base.anatomy.positions_first
        supplied = build.found.trial.supplied(range(length), batch, dtype)
        if "token_type_ids" in inputs:
            if not base.trial.call.named("types") and inputs["token_type_ids"].any():
                raise Unsupported("the class takes no token types")
            supplied.update({a.name: inputs["token_type_ids"] for a in base.trial.call.named("types")})

        def call(x: Tensor, extra: Mapping[str, Any]) -> Tensor:
            # Copies, since the class may write into its input.
            arguments = (x.T if turned else x).clone(), None if memory is None else memory.clone()
            output = base.trial.call(instance.module, *arguments, {**supplied, **extra})
            return output.transpose(0, 1) if turned else output

        # Switching gradients off would select PyTorch's fused path, so only what they need is thrown away.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: x)
        with instance.precision(), contextlib.nullcontext() if config.get("gradients") else forgetting:
            results = {"output": _least_right(call, x, ways, _hidden(wanted, batch, length, time))}
            if config.get("loss"):
                results["loss"] = _cross_entropy(results["output"], inputs["targets"], config)
            if config.get("gradients"):
                instance.module.zero_grad()
                self._backward(results.get("loss"), results["output"], inputs)
                shapes = {name: weight.shape for name, weight in tensorfile.load(weights).items()}
                results.update(build.found.weights.gradients(instance, shapes))
                for key, leaf in given.items():
                    if leaf.is_floating_point():
                        results[f"grad.{key}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        return results

    def _backward(self, loss: Tensor | None, output: Tensor, inputs: Mapping[str, Tensor]) -> None:
        total = (output * inputs["grad_output"]).sum() if loss is None else loss
        try:
            total.backward()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            if self._found.settings.get("gradients"):
                raise
            raise Unsupported(f"the backward pass raises {one_line(error)}") from error

    def _check_taken(self, x: Tensor, length: int, config: Mapping[str, Any]) -> None:
        only, longest = self._found.lengths
        if only and length != only:
            raise Unsupported(f"the class takes sequences of length {only} only")
        if longest and length > longest and "context" not in self._varies:
            raise Unsupported(f"the class takes sequences up to length {longest}")
        special = self._found.special_ids
        if config.get("skip_padding") and not config.get("gradients"):
            special = special - {config["position_offset"] - 1}  # the reference knows this one
        if not x.is_floating_point() and special & set(x.flatten().tolist()):
            raise Unsupported("the class treats one of the token ids as padding")


def _is_large(found: Inference, changes: Mapping[str, Any]) -> bool:
    """Whether a build holds too much memory to keep. One for long sequences may hold a square mask."""
    return "context" in changes or found.trial.instance.size() > _MANY_PARAMETERS


def _hidden(wanted: Wanted, batch: int, length: int, time: int) -> Tensor:
    """The tokens that no other may see, laid out as the input is."""
    hidden = torch.zeros(batch, length, dtype=torch.bool)
    hidden[:, -1] = wanted.is_causal
    if wanted.padding:
        hidden |= wanted.padding.bias[:, 0, 0].isneginf()
    return hidden if time else hidden.T


def _least_right(
    call: Callable[[Tensor, Mapping[str, Any]], Tensor], x: Tensor, ways: list[dict[str, Any]], hidden: Tensor
) -> Tensor:
    """Calls the class in each way. If the outputs differ, one is wrong, and a case has only one answer.

    That is the output which hidden tokens reach, or else the one that is furthest from the first.
    """
    outputs = [(call(x, ways[0]), ways[0])]
    for extra in ways[1:]:
        with contextlib.suppress(Exception):
            outputs.append((call(x, extra), extra))
    first = outputs[0][0]
    noise = min(64 * torch.finfo(first.dtype).eps, 2**-6) * float(
        first.detach().nan_to_num(0, 0, 0).abs().max()
    )

    def gap(a: Tensor, b: Tensor) -> float:
        return float((a - b).detach()[b.isfinite()].nan_to_num(torch.inf).abs().sum().nan_to_num())

    def apart(a: Tensor, b: Tensor) -> bool:
        return a.shape != b.shape or not torch.allclose(a, b, rtol=0, atol=noise, equal_nan=True)

    if not any(apart(output, first) for output, _ in outputs[1:]):
        return first
    other = x.detach().clone()
    other[hidden] = (
        other[hidden].flip(-1) * 1.5 + 0.3 if x.is_floating_point() else (other[hidden] == 0).long()
    )

    def suspicion(way: tuple[Tensor, dict[str, Any]]) -> tuple[bool, float]:
        output, extra = way
        if output.shape != first.shape or output.shape[:2] != hidden.shape:
            return True, torch.inf
        return apart(call(other, extra)[~hidden], output[~hidden]), gap(output, first)

    return max(outputs, key=suspicion)[0]


def _cross_entropy(logits: Tensor, targets: Tensor, config: Mapping[str, Any]) -> Tensor:
    return F.cross_entropy(
        logits.flatten(0, 1),
        targets.flatten(),
        ignore_index=config.get("ignore_index", -100),
        label_smoothing=config.get("label_smoothing", 0.0),
    )
