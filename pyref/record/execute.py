"""Runs a module on a case's inputs. Inputs are passed in the dtype that they come in."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from . import Config, Tensors, borrowed, stages, variants

# How the name of an input that is a keep-mask of dropout starts.
_KEEP = "keep."
_NOT_ARGUMENTS = (_KEEP, "grad_output", "targets")
DIFFERENTIABLE_INPUTS = ("src", "tgt", "memory")
_DROPPING = (nn.Dropout, nn.MultiheadAttention, variants.Attention)


def forward(module: nn.Module, config: Config, inputs: Tensors, **hints: Any) -> Tensor:
    """Calls the module with no hooks, replaying any keep-masks. hints go to its forward.

    This is PyTorch's plain path, unless the caller has switched gradients off.
    """
    arguments = {name: value for name, value in inputs.items() if not name.startswith(_NOT_ARGUMENTS)}
    if config["layer"] == "encoder_stack" and "src_mask" in arguments:
        arguments["mask"] = arguments.pop("src_mask")
    masks = {name: value for name, value in inputs.items() if name.startswith(_KEEP)}
    with contextlib.ExitStack() as modes:
        if variants.needed(config):
            modes.enter_context(borrowed.precision(next(module.parameters()).dtype))
        if masks:
            modes.enter_context(_keep_masks(module, config["nhead"], masks))
        output: Tensor = module(**arguments, **hints)
    return output


def observe(module: nn.Module, config: Config, inputs: Tensors, **hints: Any) -> Tensors:
    """Returns the plain path's stages, in the order computed, and then its output."""
    with torch.enable_grad(), stages.recorded(module) as seen:
        output = forward(module, config, inputs, **hints)
    return {**seen, "output": output.detach()}


def draw_keep_masks(module: nn.Module, config: Config, inputs: Tensors) -> Tensors:
    """Runs the module once in train mode, and returns the masks that its dropout drew."""
    masks: Tensors = {}
    with _keep_masks(module, config["nhead"], masks):
        forward(module, config, inputs)
    return masks


def answer(module: nn.Module, config: Config, inputs: Tensors, with_stages: bool = False) -> Tensors:
    """Returns all that the config asks for. A case with chunks is answered in one pass, with no cache."""
    if "generate" in config:
        return {"output": decode_greedily(module, config, inputs["input_ids"])[0]}
    if "optimizer" in config:
        return _train(copy.deepcopy(module), config, inputs)
    leaves = {}
    if config.get("gradients"):
        inputs = {name: value.clone() for name, value in inputs.items()}
        sources = {name: inputs[name].requires_grad_() for name in DIFFERENTIABLE_INPUTS if name in inputs}
        # From the output back, so that the first gradient to differ is near the fault.
        leaves = {**dict(reversed(_in_order_of_use(module, config))), **sources}

    with stages.recorded(module) if with_stages else contextlib.nullcontext(Tensors()) as seen:
        output = forward(module, config, inputs)
    results = {**seen, "output": output}
    if "loss" in config:
        results["loss"] = _loss(output, config, inputs)
    if leaves:
        gradients = torch.autograd.grad(_loss(output, config, inputs), list(leaves.values()))
        results.update((f"grad.{name}", gradient) for name, gradient in zip(leaves, gradients))
    return {name: value.detach() for name, value in results.items()}


def decode_greedily(module: nn.Module, config: Config, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the new tokens and their logits. Each step reruns the whole prefix, with no cache."""
    logits = []
    for _ in range(config["generate"]):
        logits.append(forward(module, config, {"input_ids": ids})[:, -1].detach())
        ids = torch.cat([ids, logits[-1].argmax(-1, keepdim=True)], 1)
    return ids[:, -config["generate"] :], torch.stack(logits, 1)


def _in_order_of_use(module: nn.Module, config: Config) -> list[tuple[str, nn.Parameter]]:
    """Sorts each layer's parameters as the forward pass meets them. Layers are already in order."""
    branches = [["self_attn"], ["multihead_attn"], ["router", "experts", "linear_gate", "linear1", "linear2"]]
    parameters = dict(module.named_parameters())
    layers = {path: layer for path, layer in module.named_modules() if hasattr(layer, "self_attn")}
    ranks: dict[str, tuple[int, int]] = {name: (index, 0) for index, name in enumerate(parameters)}
    for path, layer in layers.items():
        parts = ["relative_bias"]
        for site, branch in enumerate(branches if hasattr(layer, "multihead_attn") else branches[::2], 1):
            scaled = [*branch, f"post_norm{site}", f"scale{site}"]
            parts += [f"norm{site}", *scaled] if config["norm_first"] else [*scaled, f"norm{site}"]
        prefix = f"{path}." if path else ""
        own = [name for name in parameters if name.startswith(prefix)]
        start = ranks[own[0]][0]
        ranks.update((name, (start, parts.index(name[len(prefix) :].split(".")[0]))) for name in own)
    return sorted(parameters.items(), key=lambda item: ranks[item[0]])


def _loss(output: Tensor, config: Config, inputs: Tensors) -> Tensor:
    if "loss" not in config:
        return (output * inputs["grad_output"]).sum()
    return functional.cross_entropy(
        output.flatten(0, 1),
        inputs["targets"].flatten(),
        ignore_index=config.get("ignore_index", -100),
        label_smoothing=config.get("label_smoothing", 0.0),
    )


def _train(module: nn.Module, config: Config, inputs: Tensors) -> Tensors:
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[config["optimizer"]]
    betas = config.get("beta1", 0.9), config.get("beta2", 0.999)
    eps, decay = config.get("adam_eps", 1e-8), config.get("weight_decay", 0.0)
    optimizer = kind(module.parameters(), config.get("lr", 1e-3), betas, eps, decay)

    def rate(steps_done: int) -> float:
        progress: float = (steps_done + 1) / config.get("warmup", 1)
        return min(progress, 1 / math.sqrt(progress) if config.get("schedule") == "inverse_sqrt" else 1.0)

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    losses = []
    for _ in range(config["steps"]):
        optimizer.zero_grad()
        loss = _loss(forward(module, config, inputs), config, inputs)
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    trained = {f"trained.{name}": value for name, value in module.state_dict().items()}
    return {"output": torch.stack(losses), **trained}


class _Draws(TorchDispatchMode):
    """Sees each Bernoulli draw below autograd, where even attention's own dropout shows."""

    def __init__(self, masks: Tensors, heads: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.masks, self.heads, self.replay, self.site = masks, heads, bool(masks), ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = _KEEP + self.site
        if func.overloadpacket is torch.ops.aten.bernoulli_:
            if self.replay:
                return result.copy_(self.masks[name].reshape(result.shape))
            keep = result.bool().contiguous()
            if name.endswith("_attn"):  # PyTorch 1.13 folds the heads into the batch
                keep = keep.reshape(-1, self.heads, *keep.shape[-2:])
            self.masks[name] = keep
        elif func.overloadpacket is torch.ops.aten.native_dropout and self.replay:  # on a GPU
            x, p = args[:2]
            keep = self.masks[name].reshape(x.shape).to(x.device)
            return x * keep * (1 / (1 - p)), keep
        return result


@contextlib.contextmanager
def _keep_masks(root: nn.Module, heads: int, masks: Tensors) -> Iterator[None]:
    """Replays masks, named keep.<site>. If masks is empty, it is filled with the module's own draws."""
    draws = _Draws(masks, heads)
    with contextlib.ExitStack() as hooks:
        for path, module in root.named_modules():
            if isinstance(module, _DROPPING):
                hook = module.register_forward_pre_hook(lambda *_, path=path: setattr(draws, "site", path))
                hooks.callback(hook.remove)
        with draws:
            yield
