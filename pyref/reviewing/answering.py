"""Answers case folders with a class whose constructor, call and weights are known."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reviewing import CannotInfer, inferring, masks, one_line, probing, tensorfile
from reviewing.inferring import Inference
from reviewing.instance import Instance
from reviewing.masks import Mask, Unsupported

# Keys of config.json that ask for more than one call of the class in eval mode.
_BEYOND = {"chunks": "a cache", "generate": "decoding", "optimizer": "an optimiser"}


class Answerer:
    def __init__(self, found: Inference, causal: bool | None) -> None:
        """`causal` is what --set demands, which the class is then held to, whatever it can be told."""
        self._found = found
        self._demanded_causal = causal
        self._instances = {torch.float32: found.trial.instance}
        self._loaded: dict[torch.dtype, tuple[int, dict[str, torch.Size]]] = {}
        self._flag = self._causal_flag()
        self._stays_causal = {argument.name: self._is_causal_with(argument) for argument in found.masks}

    def restart(self) -> None:
        """Forgets earlier calls, as a program does between two runs."""
        self._loaded.clear()
        for instance in self._instances.values():
            instance.reset()

    def answer(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        inputs = {name: t.clone() for name, t in tensorfile.load(folder / "inputs.safetensors").items()}
        try:
            tensorfile.save(folder / "outputs.safetensors", self._run_or_skip(folder, config, inputs))
        except Unsupported as reason:
            (folder / "skip.txt").write_text(str(reason), encoding="utf-8")
        except CannotInfer:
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
        if config["dtype"] == "float32":
            return self._run(torch.float32, folder, config, inputs)
        try:
            return self._run(torch.float64, folder, config, inputs)
        except (RuntimeError, AssertionError, TypeError) as error:
            if not any(word in str(error).lower() for word in ("double", "dtype", "float")):
                raise
            self._run(torch.float32, folder, config, inputs)
            raise Unsupported("the class runs in float32 only") from error

    def _instance(self, dtype: torch.dtype) -> Instance:
        if dtype not in self._instances:
            instance = self._instances[dtype] = inferring.build(self._found.recipe, dtype)
            instance.make_parameters(dataclasses.replace(self._found.trial, instance=instance).attempt)
        return self._instances[dtype]

    def _load(self, instance: Instance, path: Path) -> dict[str, torch.Size]:
        """Copies a case's weights into the class, and returns their shapes."""
        identity = path.stat().st_ino  # cases that share their weights share one file
        if not identity or self._loaded.get(instance.dtype, (None,))[0] != identity:
            weights = tensorfile.load(path)
            instance.load(self._found.weights.flat(weights, instance.dtype))
            self._loaded[instance.dtype] = identity, {name: t.shape for name, t in weights.items()}
        return self._loaded[instance.dtype][1]

    def _run(
        self, dtype: torch.dtype, folder: Path, config: Mapping[str, Any], inputs: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        name = next(name for name in ("input_ids", "tgt", "src") if name in inputs)
        given = {
            key: inputs[key].to(dtype).requires_grad_() if inputs[key].is_floating_point() else inputs[key]
            for key in (name, "memory")
            if key in inputs
        }
        x, memory = given[name], given.get("memory")
        time = 1 if config["batch_first"] else 0
        sizes = (
            x.shape[1 - time],
            config["nhead"],
            x.shape[time],
            (x if memory is None else memory).shape[time],
        )
        self._check_taken(x, sizes[2])
        extra = self._masks(config, inputs, sizes, dtype)

        instance = self._instance(dtype)
        shapes = self._load(instance, folder / "weights.safetensors")
        turned = (
            name == "input_ids" and not self._found.trial.batch_first and self._found.anatomy.positions_first
        )
        with instance.precision():
            # Copies, since the class may write into its input.
            arguments = (x.T if turned else x).clone(), None if memory is None else memory.clone()
            output = self._found.trial.call(instance.module, *arguments, extra)
            results = {"output": output.transpose(0, 1) if turned else output}
            if config.get("loss"):
                results["loss"] = _cross_entropy(results["output"], inputs["targets"], config)
            if config.get("gradients"):
                instance.module.zero_grad()
                loss = (
                    results["loss"]
                    if "loss" in results
                    else (results["output"] * inputs["grad_output"]).sum()
                )
                loss.backward()  # type: ignore[no-untyped-call]
                results.update(self._found.weights.gradients(instance.flat_gradient(), shapes))
                for key, leaf in given.items():
                    if leaf.is_floating_point():
                        results[f"grad.{key}"] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        return results

    def _check_taken(self, x: Tensor, length: int) -> None:
        only, longest = self._found.lengths
        if only and length != only:
            raise Unsupported(f"the class takes sequences of length {only} only")
        if longest and length > longest:
            raise Unsupported(f"the class takes sequences up to length {longest}")
        if not x.is_floating_point() and self._found.special_ids & set(x.flatten().tolist()):
            raise Unsupported("the class treats one of the token ids as padding")

    def _masks(
        self,
        config: Mapping[str, Any],
        inputs: Mapping[str, Tensor],
        sizes: tuple[int, ...],
        dtype: torch.dtype,
    ) -> dict[str, Any]:
        def read(name: str) -> Mask | None:
            return Mask.from_pytorch(inputs[name], sizes[0], "padding" in name) if name in inputs else None

        own = "tgt" if "tgt" in inputs else "src"
        attention, padding = read(f"{own}_mask"), read(f"{own}_key_padding_mask")
        is_causal = config["causal"] or config["layer"] == "gpt"
        if is_causal and attention is None:
            attention = Mask(torch.full((1, 1, sizes[2], sizes[2]), -torch.inf).triu(1), "T")
        arguments = self._found.masks
        must_hide = config["layer"] == "gpt" or bool(self._demanded_causal) or self._found.is_causal
        routed, flags = self._route_self(attention, padding, is_causal, must_hide)
        try:
            crossing = [argument for argument in arguments if argument.is_cross]
            routed.update(masks.route(crossing, read("memory_mask"), read("memory_key_padding_mask")))
        except Unsupported as reason:
            raise Unsupported(f"{reason} for the memory") from None
        return {**masks.write(arguments, routed, sizes, dtype), **flags}

    def _route_self(
        self, attention: Mask | None, padding: Mask | None, is_causal: bool, must_hide: bool
    ) -> tuple[dict[str, Mask], dict[str, bool]]:
        """Leaves the causal mask to a class that makes its own: giving it too would cover a fault there."""
        arguments = [argument for argument in self._found.masks if not argument.is_cross]
        if self._found.is_causal and not is_causal and self._demanded_causal is None:
            raise Unsupported("the class always hides the future")
        if self._found.is_causal and is_causal:
            alone = masks.route(arguments, None, padding)
            if all(self._stays_causal[name] for name in alone):
                return alone, {}
        flag, flag_works = self._flag
        try:
            if flag is None or not is_causal or flag_works:
                return masks.route(arguments, attention, padding), {}
        except Unsupported:
            if not is_causal or not (flag or must_hide):
                raise
        return masks.route(arguments, None, padding), {flag: True} if flag else {}

    def _causal_flag(self) -> tuple[str | None, bool]:
        """An argument such as is_causal that acts by itself, and whether it then hides the future."""
        trial = self._found.trial
        for argument in trial.call.named("causal_flag"):
            plain, flagged = trial.attempt(), trial.attempt({argument.name: True})
            if plain is not None and flagged is not None and not torch.equal(plain, flagged):
                return argument.name, probing.hides_future(trial, {argument.name: True})
        return None, False

    def _is_causal_with(self, argument: masks.MaskArgument) -> bool:
        """Whether a mask adds to the class's own causal one, and does not replace it."""
        trial = self._found.trial
        sizes = trial.batch, trial.heads, trial.length, trial.memory_length
        values = masks.write(
            [argument], {argument.name: Mask(torch.zeros(1, 1, 1, 1), "B")}, sizes, torch.float32
        )
        return probing.hides_future(trial, values) or not probing.hides_future(trial)


def _cross_entropy(logits: Tensor, targets: Tensor, config: Mapping[str, Any]) -> Tensor:
    return F.cross_entropy(
        logits.flatten(0, 1),
        targets.flatten(),
        ignore_index=config.get("ignore_index", -100),
        label_smoothing=config.get("label_smoothing", 0.0),
    )
