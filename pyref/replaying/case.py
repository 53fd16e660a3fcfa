"""Runs one stored case. Each input is passed in the dtype that it was stored in.

Beside "output", an answer may hold:
    order/NAME   the place of a tensor in the order computed
    gaps/NAME    how far float32 is from float64 there, at the case and at nearby points
    wide/NAME    the plain path's result with every tensor in float64
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from pyref.base.errors import Refusal, guess
from pyref.record import Config, Tensors, cast, execute
from pyref.record.measure import measure
from pyref.record.modules import build

# Two ways of calling PyTorch that no config.json describes. Each is asked for by an input of that name.
IS_CAUSAL = "is_causal"
ACTIVATION_MODULE = "activation_module"

# The last weights of each branch of a layer. Zeros there take the branch out.
BRANCH_ENDS = ("self_attn.out_proj", "multihead_attn.out_proj", "linear2")


@dataclasses.dataclass(frozen=True)
class Request:
    fused: bool = False
    device: str = "cpu"
    stages: str | None = None  # "hooks" or "isolated"
    measure: bool = False


class Case:
    def __init__(self, folder: Path, request: Request) -> None:
        self.request = request
        self.config: Config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        self.weights = load_file(folder / "weights.safetensors")
        # Cloned so that they are aligned as any tensor is, since MKL's sums depend on alignment.
        self.inputs = {name: t.clone() for name, t in load_file(folder / "inputs.safetensors").items()}
        self.hints = {IS_CAUSAL: bool(self.inputs.pop(IS_CAUSAL))} if IS_CAUSAL in self.inputs else {}
        self.activation_is_module = self.inputs.pop(ACTIVATION_MODULE, None) is not None

    def build(self) -> nn.Module:
        config = dict(self.config)
        if self.request.fused and (config.get("gradients") or "optimizer" in config):
            raise Refusal("the fused path has no gradients")
        if self.activation_is_module:
            config["activation"] = nn.GELU("tanh" if config["activation"] == "gelu_tanh" else "none")
        return build(config, self.weights).to(self.request.device)

    def answer(self, module: nn.Module) -> Tensors:
        inputs = {name: t.to(self.request.device) for name, t in self.inputs.items()}
        with torch.set_grad_enabled(not self.request.fused), self.replayable_attention():
            results = self.results(module, inputs)
            # Only the call above can fail the case. What follows merely explains its result.
            results = {**(guess(self.stages, module, inputs) or {}), **results}
        answer = {**results, **{f"order/{name}": torch.tensor(place) for place, name in enumerate(results)}}
        return {**answer, **(guess(self.yardsticks) or {})} if self.request.measure else answer

    def replayable_attention(self) -> contextlib.AbstractContextManager[object]:
        """A GPU's attention kernels draw their dropout inside, where no mask can be put in its place."""
        drops_out = self.config["training"] and self.config["dropout"] > 0
        if drops_out and self.request.device == "cuda" and hasattr(torch.backends.cuda, "sdp_kernel"):
            cudnn = {"enable_cudnn": False} if hasattr(torch.backends.cuda, "enable_cudnn_sdp") else {}
            return torch.backends.cuda.sdp_kernel(enable_flash=False, enable_mem_efficient=False, **cudnn)
        return contextlib.nullcontext()

    def results(self, module: nn.Module, inputs: Tensors) -> Tensors:
        if self.hints:
            return {"output": execute.forward(module, self.config, inputs, **self.hints).detach()}
        return execute.answer(module, self.config, inputs)

    def stages(self, module: nn.Module, inputs: Tensors) -> Tensors:
        if self.request.stages == "isolated":
            return self.isolated_stages(module, inputs)
        if self.request.stages is None:
            return {}
        seen = execute.observe(module, self.config, inputs, **self.hints)
        # The attention weights are recomputed by the observer, and so say nothing about this version.
        return {name: t for name, t in seen.items() if name != "output" and not name.endswith(".weights")}

    def isolated_stages(self, module: nn.Module, inputs: Tensors) -> Tensors:
        """The fused kernel lets no hook in. So it is run with no branch, and then with each one alone."""
        state = {name: t.clone() for name, t in module.state_dict().items()}
        ends = {end: {n for n in state if n.rpartition(".")[0].endswith(end)} for end in BRANCH_ENDS}
        branches = {end.partition(".")[0]: names for end, names in ends.items() if names}
        stages = {}
        for stage, kept in {"norm1": set(), **branches}.items():
            removed = set().union(*ends.values()) - kept
            module.load_state_dict({n: torch.zeros_like(t) if n in removed else t for n, t in state.items()})
            # Zeros do not take out the NaN of an emptied row, so without attention there are no masks.
            given = {n: t for n, t in inputs.items() if stage.endswith("_attn") or not n.endswith("_mask")}
            hints = self.hints if stage.endswith("_attn") else {}
            stages[stage] = execute.forward(module, self.config, given, **hints).detach()
        module.load_state_dict(state)
        return stages

    def yardsticks(self) -> Tensors:
        """Runs the plain path on the CPU in both dtypes, with every tensor cast."""
        weights = cast(self.weights, getattr(torch, self.config["dtype"]))
        narrow, wide = (build({**self.config, "dtype": dtype}, weights) for dtype in ("float32", "float64"))
        results = self.results(wide, cast(self.inputs, torch.float64))
        lost: Tensors = {}

        def finite_part(module: nn.Module, inputs: Tensors) -> Tensors:
            values = {**self.stages(module, inputs), **self.results(module, inputs)}
            for name, value in values.items():
                lost[name] = ~value.isfinite() | lost.get(name, False)
            return {name: value.masked_fill(lost[name], 0) for name, value in values.items()}

        measured = measure(narrow, wide, finite_part, self.inputs)
        gaps = {f"gaps/{name}": row for name, row in zip(measured.float64, measured.gaps)}
        return {**gaps, **{f"wide/{name}": value for name, value in results.items()}}
