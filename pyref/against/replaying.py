"""Runs a reference module on stored cases under this PyTorch, with its submodules as the stages."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyref.against import comparison
from pyref.against.cases import builds, recorder
from pyref.against.cases.inputs import Input
from pyref.base import tensorfile
from pyref.base.errors import guess
from pyref.subject.calling import tensors_in

# A larger result is no stage.
_MOST_VALUES = 1 << 21


class Replay:
    """Its answers hold what replaying.case describes."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self._build = builds.Build(comparison.request_of(request), "usual", builds.USUAL).settle()
        self._reference = self._build.reference
        example = self._reference.arguments(self._build.inputs.each("example", 2, 9)[-1], torch.float32)
        self._complex = {k for k, v in example.items() if isinstance(v, Tensor) and v.is_complex()}

    @property
    def module(self) -> nn.Module:
        return self._reference.module

    def answer(self, folder: Path, is_fused: bool, has_stages: bool, measures: bool) -> dict[str, Tensor]:
        if (folder / "weights.safetensors").exists():
            self._reference.load(tensorfile.load(folder / "weights.safetensors"))
        named = recorder.read_inputs(folder / "inputs.safetensors")
        named = {k: torch.view_as_complex(v) if k in self._complex else v for k, v in named.items()}
        input = Input(folder.name, named=named)
        with torch.set_grad_enabled(not is_fused):
            # Hooks switch the fused path off, so the output comes from a run without them.
            output = self._reference.run(input, torch.float32).detach()
            results = {**(self._stages(input, torch.float32) if has_stages else {}), "output": output}
        answer = {**results, **{f"order/{name}": torch.tensor(place) for place, name in enumerate(results)}}
        # These merely explain the result, which stands without them.
        yardsticks = guess(self._yardsticks, input, results, has_stages) if measures else None
        return {**answer, **(yardsticks or {})}

    def _yardsticks(self, input: Input, results: Mapping[str, Tensor], has_stages: bool) -> dict[str, Tensor]:
        wide = self._stages(input, torch.float64) if has_stages else {}
        wide["output"] = self._reference.run(input, torch.float64).detach()
        gaps = {name: (wide[name] - value).nan_to_num(0, 0, 0).abs().max() for name, value in results.items()}
        return {"wide/output": wide["output"], **{f"gaps/{name}": gap[None] for name, gap in gaps.items()}}

    def _stages(self, input: Input, dtype: torch.dtype) -> dict[str, Tensor]:
        stages: dict[str, Tensor] = {}

        def keep(path: str, _: nn.Module, __: Any, result: Any) -> None:
            first = next((t for t in tensors_in(result) if t.is_floating_point()), None)
            if first is not None and 0 < first.numel() <= _MOST_VALUES:
                stages.setdefault(path, first.detach().clone())

        with contextlib.ExitStack() as hooks:
            for path, module in self._reference.instance(dtype).module.named_modules():
                if path not in ("", "output"):
                    hooks.enter_context(module.register_forward_hook(functools.partial(keep, path)))
            self._reference.run(input, dtype)
        return stages
