"""PyTorch: eager, compiled, and exported for other engines."""

import contextlib
import importlib.util
import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyref.base.errors import Refusal, refusing
from pyref.record import Tensors, borrowed, modules, variants

from . import EXPORT, Arrays, Config, Engine, Runner, published, read_case, sorting

# The fused path and the ONNX export store every score, twice.
_MOST_STORED_SCORES = 1 << 29


class PyTorch(Engine):
    """What PyTorch's users run: torch.nn's modules on both of their paths, and transformers' models."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        torch.set_num_threads(threads)
        warnings.simplefilter("ignore")

    def version(self) -> str:
        return f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"

    def paths(self, case: Path) -> Iterator[tuple[str, Runner]]:
        config, weights, inputs = read_case(case)
        for name, module in _modules(case, config, weights):
            yield name, _runner(module, config, _tensors(inputs))
            trains = config.get("gradients") or config["training"]
            if name == "plain" and not trains and _scores(config, inputs) <= _MOST_STORED_SCORES:
                yield "fused", _runner(module, config, _tensors(inputs), fused=True)

    def export(self, folder: str) -> None:
        """Leaves the case's module beside it at fixed shapes, in ONNX's standard operators."""
        config, weights, inputs = read_case(case := Path(folder))
        if config.get("gradients") or (config["training"] and config["dropout"]) or "generate" in config:
            raise Refusal("the ONNX export has no gradients, dropout or cache")
        if _scores(config, inputs) > _MOST_STORED_SCORES:
            raise Refusal("the ONNX export's attention scores would take too much memory")
        module, given = next(_modules(case, config, weights))[1].eval(), _tensors(inputs)
        torch.backends.mha.set_fastpath_enabled(False)
        with refusing("the ONNX export failed"), _precision(module, config):
            torch.onnx.export(
                _Bound(module, _causal_arguments(config, inputs)).eval(),
                f=case / EXPORT,
                kwargs=given,
                input_names=list(given),
                output_names=["output"],
                opset_version=20,  # from 23, ONNX Runtime refuses the exported padding masks
            )

    def train_sorter(self, folder: str, settings: Config, betas: tuple[float, float]) -> dict[str, Any]:
        sorting.train(Path(folder), settings, betas, steps=2)  # the first steps load and set up kernels
        return sorting.train(Path(folder), settings, betas, settings["steps"])


class Compiled(PyTorch):
    """torch.compile of the same module, at fixed shapes, with weights frozen and packed for inference."""

    def paths(self, case: Path) -> Iterator[tuple[str, Runner]]:
        config, weights, inputs = read_case(case)
        if "generate" in config or "num_experts" in config:
            raise Refusal("the shapes change from call to call, with the cache or the routing")
        torch.compiler.reset()
        settings: Any = importlib.import_module("torch._inductor.config")
        settings.freezing = not config.get("gradients")
        module = next(_modules(case, config, weights))[1]
        module.compile(dynamic=False)
        runner = _runner(module, config, _tensors(inputs))
        with refusing("it does not compile"):  # most often there is no C++ compiler
            for dropout in {config["training"], False}:
                with runner.mode(dropout):
                    runner.call()
        yield "inductor", runner


def _tensors(arrays: Arrays) -> Tensors:
    """Copies into PyTorch's own memory, which is aligned as its kernels like."""
    return {name: torch.from_numpy(array).clone() for name, array in arrays.items()}


def _batch_and_length(config: Config, inputs: Arrays) -> tuple[int, int]:
    first, second = next(inputs[name] for name in ("input_ids", "tgt", "src") if name in inputs).shape[:2]
    return (first, second) if config["batch_first"] else (second, first)


def _scores(config: Config, inputs: Arrays) -> int:
    batch, length = _batch_and_length(config, inputs)
    return int(batch * config["nhead"] * length * length)


def _modules(case: Path, config: Config, weights: Arrays) -> Iterator[tuple[str, nn.Module]]:
    """Each module that computes the case, under its path's name. The one that users would pick is first."""
    state, recipe = _tensors(weights), case / "published.json"
    has_model = recipe.exists() and importlib.util.find_spec("transformers")
    if has_model:
        yield "transformers", published.Published(json.loads(recipe.read_text()), config, state)
    if "generate" not in config and not (has_model and variants.needed(config)):
        yield "recorder" if variants.needed(config) else "plain", modules.build(config, state)
    elif not has_model:
        raise Refusal("it decodes only what the transformers package, if installed, has a model for")


def _causal_arguments(config: Config, inputs: Arrays) -> dict[str, Any]:
    if not config["causal"] or "input_ids" in inputs:
        return {}
    encoders = {"encoder": ("src_mask", "is_causal"), "encoder_stack": ("mask", "is_causal")}
    mask, hint = encoders.get(config["layer"], ("tgt_mask", "tgt_is_causal"))
    return {mask: modules.causal_mask(_batch_and_length(config, inputs)[1]), hint: True}


class _Bound(nn.Module):
    """A module with some of its arguments fixed, which an export then holds as constants."""

    def __init__(self, module: nn.Module, fixed: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.fixed = module, fixed

    def forward(self, **inputs: Tensor) -> Any:
        return self.module(**inputs, **self.fixed)


def _precision(module: nn.Module, config: Config) -> contextlib.AbstractContextManager[Any]:
    """Only the transformers library's parts need holding to float64, and doing so leaves the fused path."""
    borrows = isinstance(module, published.Published) or variants.needed(config)
    return borrowed.precision(getattr(torch, config["dtype"])) if borrows else contextlib.nullcontext()


def _runner(module: nn.Module, config: Config, inputs: Tensors, fused: bool = False) -> Runner:
    arguments = {**inputs, **_causal_arguments(config, inputs)}
    grad_output = arguments.pop("grad_output", None)
    if not fused and "input_ids" not in inputs:  # PyTorch would otherwise make float masks on every call
        zero = torch.zeros((), dtype=getattr(torch, config["dtype"]))
        for name in [name for name in arguments if name.endswith("mask")]:
            arguments[name] = zero.masked_fill(arguments[name], -math.inf)

    @contextlib.contextmanager
    def mode(dropout: bool) -> Iterator[None]:
        torch.backends.mha.set_fastpath_enabled(fused)
        module.train(dropout)
        with torch.inference_mode(grad_output is None), _precision(module, config):
            yield

    if grad_output is None:
        return Runner(lambda: module(**arguments), lambda output: {"output": output.numpy()}, mode)
    sources = {name: inputs[name].requires_grad_() for name in ("src", "tgt", "memory") if name in inputs}
    leaves = {**dict(module.named_parameters()), **sources}
    targets = list(leaves.values())

    def forward_and_backward() -> tuple[Tensor, ...]:
        output = module(**arguments)
        return output, *torch.autograd.grad(output, targets, grad_output)

    def named(results: tuple[Tensor, ...]) -> Arrays:
        output, *found = results
        gradients = dict(zip(leaves, found))
        if isinstance(module, published.Published):
            gradients = module.under_our_names(gradients)
        return {"output": output.detach().numpy(), **{f"grad.{k}": g.numpy() for k, g in gradients.items()}}

    return Runner(forward_and_backward, named, mode)
