"""PyTorch, eager and compiled."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor

from recording import Tensors, modules, variants

from . import Arrays, Config, Engine, Refusal, Runner, first_line, sorting
from .functional import Functional, additive

# The fused path stores every score, twice.
_MOST_FUSED_SCORES = 1 << 29


class PyTorch(Engine):
    """torch.nn's modules on both of their paths. What torch.nn has no class for is written functionally."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        torch.set_num_threads(threads)
        warnings.simplefilter("ignore")

    def version(self) -> str:
        return f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"

    def paths(self, config: Config, weights: Arrays, inputs: Arrays) -> Iterator[tuple[str, Runner]]:
        state, given = _tensors(weights), _tensors(inputs)
        is_model = "input_ids" in given
        if is_model or variants.needed(config):
            yield "functional", _functional(config, state, given)
        if variants.needed(config) or "generate" in config:
            return
        module = modules.build(config, state)
        if not is_model:
            yield "plain", _module(module, config, given, fused=False)
        trains = config.get("gradients") or config["training"]
        if not trains and _scores(config, given) <= _MOST_FUSED_SCORES:
            yield "fused", _module(module, config, given, fused=True)

    def train_sorter(self, folder: str, settings: Config, betas: tuple[float, float]) -> dict[str, Any]:
        sorting.train(Path(folder), settings, betas, steps=2)  # the first steps load and set up kernels
        return sorting.train(Path(folder), settings, betas, settings["steps"])


class Compiled(PyTorch):
    """torch.compile of the functional form, at fixed shapes, with weights frozen and packed for inference."""

    def paths(self, config: Config, weights: Arrays, inputs: Arrays) -> Iterator[tuple[str, Runner]]:
        if "generate" in config or "num_experts" in config:
            raise Refusal("the shapes change from call to call, with the cache or the routing")
        torch.compiler.reset()
        settings: Any = importlib.import_module("torch._inductor.config")
        settings.freezing = not config.get("gradients")
        runner = _functional(config, _tensors(weights), _tensors(inputs), compiled=True)
        try:
            for dropout in {config["training"], False}:
                with runner.mode(dropout):
                    runner.call()
        except Exception as error:  # most often there is no C++ compiler
            raise Refusal(first_line(error)) from error
        yield "inductor", runner


def _tensors(arrays: Arrays) -> Tensors:
    """Copies into PyTorch's own memory, which is aligned as its kernels like."""
    return {name: torch.from_numpy(array).clone() for name, array in arrays.items()}


def _batch_and_length(config: Config, inputs: Tensors) -> tuple[int, int]:
    first, second = next(inputs[name] for name in ("input_ids", "tgt", "src") if name in inputs).shape[:2]
    return (first, second) if config["batch_first"] else (second, first)


def _scores(config: Config, inputs: Tensors) -> int:
    batch, length = _batch_and_length(config, inputs)
    return int(batch * config["nhead"] * length * length)


def _module(module: torch.nn.Module, config: Config, inputs: Tensors, fused: bool) -> Runner:
    arguments: dict[str, Any] = {name: value for name, value in inputs.items() if name != "grad_output"}
    if config["causal"] and "input_ids" not in inputs:
        mask, hint = {"encoder": ("src_mask", "is_causal"), "encoder_stack": ("mask", "is_causal")}.get(
            config["layer"], ("tgt_mask", "tgt_is_causal")
        )
        arguments.update({mask: modules.causal_mask(_batch_and_length(config, inputs)[1]), hint: True})
    if not fused:  # which float masks would switch off
        dtype = getattr(torch, config["dtype"])
        arguments.update({name: additive(m, dtype) for name, m in arguments.items() if name.endswith("mask")})

    def switch(dropout: bool) -> None:
        torch.backends.mha.set_fastpath_enabled(fused)
        module.train(dropout)

    return _runner(config, lambda: module(**arguments), dict(module.named_parameters()), inputs, switch)


def _functional(config: Config, state: Tensors, inputs: Tensors, compiled: bool = False) -> Runner:
    weights: Tensors = {name: torch.nn.Parameter(value) for name, value in state.items()}
    model = Functional(config, weights, inputs)
    run: Callable[[Tensors], Tensor] = model.generate if "generate" in config else model.forward
    if compiled:
        run = torch.compile(run, dynamic=False)

    def switch(dropout: bool) -> None:
        model.dropout = config["dropout"] if dropout else 0.0

    return _runner(config, lambda: run(inputs), weights, inputs, switch)


def _runner(
    config: Config,
    forward: Callable[[], Tensor],
    weights: Tensors,
    inputs: Tensors,
    switch: Callable[[bool], None],
) -> Runner:
    gradients = config.get("gradients", False)

    @contextlib.contextmanager
    def mode(dropout: bool) -> Iterator[None]:
        switch(dropout)
        with torch.inference_mode(not gradients):
            yield

    if not gradients:
        return Runner(forward, lambda output: {"output": output.numpy()}, mode)
    sources = {name: inputs[name].requires_grad_() for name in ("src", "tgt", "memory") if name in inputs}
    leaves = {**weights, **sources}
    targets = list(leaves.values())

    def forward_and_backward() -> tuple[Tensor | None, ...]:
        output = forward()
        return output, *torch.autograd.grad(output, targets, inputs["grad_output"], allow_unused=True)

    def named(results: tuple[Tensor | None, ...]) -> Arrays:
        output, *found = results
        assert output is not None
        answer = {"output": output}
        for (name, leaf), gradient in zip(leaves.items(), found):  # an expert may have had no token
            answer[f"grad.{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
        return {name: value.detach().numpy() for name, value in answer.items()}

    return Runner(forward_and_backward, named, mode)
