"""PyTorch: eager, compiled, and exported for other engines."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from pyref.base.errors import Refusal, refusing
from pyref.record import Recipe, Tensors, borrowed, hub, modules, variants

from . import EXPORT, Arrays, Config, Engine, Runner, read_case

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
        _train_sorter(Path(folder), settings, betas, steps=2)  # the first steps load and set up kernels
        return _train_sorter(Path(folder), settings, betas, settings["steps"])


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
        yield "transformers", Published(json.loads(recipe.read_text()), config, state)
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
    borrows = isinstance(module, Published) or variants.needed(config)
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
        if isinstance(module, Published):
            gradients = module.under_our_names(gradients)
        return {"output": output.detach().numpy(), **{f"grad.{k}": g.numpy() for k, g in gradients.items()}}

    return Runner(forward_and_backward, named, mode)


class Published(nn.Module):
    """The transformers library's own model for a configuration, called as the recorder's TokenModel is."""

    def __init__(self, recipe: Recipe, config: Config, weights: Tensors) -> None:
        super().__init__()
        self.steps, dtype = config.get("generate", 0), getattr(torch, config["dtype"])
        self.weights = [w for w in recipe["weights"] if w["path"] in weights]  # a tied head is not
        settings = borrowed.library().AutoConfig.for_model(**recipe["settings"])
        with borrowed.precision(dtype):
            self.model = hub.auto_class(recipe).from_config(settings, dtype=dtype)
        self.model.pooler = None  # BERT's, which is no part of the case
        state = self._by_recipe({name: parameter.data for name, parameter in self.named_parameters()})
        for weight in self.weights:
            pieces = hub.pieces(state, weight["shape"], weight["places"])
            for piece, rows in zip(pieces, torch.split(weights[weight["path"]], [len(p) for p in pieces])):
                piece.copy_(rows)

    def _by_recipe(self, values: Tensors) -> Tensors:
        """Renames a value for each parameter as a recipe does: from the base model."""
        base = f"{self.model.base_model_prefix}."
        return {name.removeprefix("model.").removeprefix(base): value for name, value in values.items()}

    def under_our_names(self, gradients: Tensors) -> Tensors:
        return hub.under_our_names(self._by_recipe(gradients), self.weights)

    def forward(self, input_ids: Tensor, src_key_padding_mask: Tensor | None = None) -> Any:
        if self.steps:
            return self._generate(input_ids)
        mask = None if src_key_padding_mask is None else ~src_key_padding_mask
        return self.model(input_ids, attention_mask=mask, use_cache=False)[0]

    def _generate(self, ids: Tensor) -> Tensor:
        """Greedy decoding, without what the library's generate spends on each step."""
        cache, tokens = None, [ids]
        for _ in range(self.steps):
            step = self.model(tokens[-1], past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = step.past_key_values
            tokens.append(step.logits.argmax(-1))
        return torch.cat(tokens[1:], 1)


class Sorter(modules.TokenModel):
    """A pre-norm stack of torch.nn's layers, which learns to sort digits."""

    def __init__(self, settings: Config) -> None:
        fixed = {"norm_first": True, "final_norm": True, "batch_first": True, "bias": True, "dropout": 0.0}
        model = {"layer": "gpt", "layer_norm_eps": 1e-5, "context": settings["seq"]}
        super().__init__({**settings, **fixed, **model})
        self.head = nn.Linear(settings["d_model"], settings["vocab_size"])

    def logits(self, digits: Tensor) -> Tensor:
        """Unlike a GPT's, these see the whole input."""
        x = self.embed_tokens(digits) + self.embed_positions.weight
        for layer in self.layers:
            x = layer(x)
        assert self.norm is not None
        logits: Tensor = self.head(self.norm(x))
        return logits


def _train_sorter(folder: Path, settings: Config, betas: tuple[float, float], steps: int) -> dict[str, Any]:
    """PyTorch's side of one `lab prepost` run. It times only the steps. Fused Adam is PyTorch's fastest."""
    model = Sorter(settings).train()
    model.load_state_dict(load_file(folder / "weights.safetensors"), strict=True)
    optimizer = torch.optim.Adam(model.parameters(), settings["lr"], betas, fused=True)
    batches = load_file(folder / "inputs.safetensors")["digits"][:steps]
    losses = []
    start = time.perf_counter()
    for digits, targets in zip(batches, batches.sort().values):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model.logits(digits).flatten(0, 1), targets.flatten())
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "losses": [loss if math.isfinite(loss) else None for loss in losses]}
