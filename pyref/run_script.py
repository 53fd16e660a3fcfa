"""Runs a user's script under this PyTorch, and leaves what it saved, or its error, in a folder."""

import argparse
import contextlib
import functools
import json
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyref.base.errors import one_line
from pyref.replaying.environment import write_description

# The operations whose rounding depends on the order of a sum or on a library's approximation. The others
# are exact or correctly rounded, and code may rely on that.
INEXACT = re.compile(
    r"(add|badd)?b?mm|(add)?mv|dot|matmul|linear|einsum|.*convolution|.*(softmax|attention|norm|loss).*"
    r"|_transformer_encoder_layer_fwd|mkldnn_rnn_layer|_cudnn_rnn|_?linalg_.*|_fft_.*|(cum)?sum|mean|var|std"
    r"|logsumexp|(gelu|silu|tanh|sigmoid|softplus)(_backward)?|erf|exp|log|sin|cos|pow|rsqrt"
)


class Jitter(TorchDispatchMode):
    """Shows how far rounding can move the results of code that we know nothing about.

    It moves the results of inexact operations up or down by one ulp, without touching PyTorch's seed.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if INEXACT.fullmatch(name) and not name.endswith("_"):
            first = result[0] if isinstance(result, tuple) else result
            if isinstance(first, torch.Tensor) and first.is_floating_point() and not first.is_nested:
                self.move(first)
        return result

    def move(self, tensor: torch.Tensor) -> None:
        signs = torch.randint(0, 2, tensor.shape, generator=self.generator).to(tensor) * 2 - 1
        moved = tensor + tensor * signs * torch.finfo(tensor.dtype).eps
        # Whole numbers are counts and masks, which come out exact in any order.
        tensor.copy_(torch.where(tensor == tensor.round(), tensor, moved))


def dotted_names(saved: Any, prefix: str = "") -> Iterator[str]:
    """Yields the path of each leaf of nested dicts and lists, in the order that they were filled."""
    if not isinstance(saved, (Mapping, list, tuple)):
        yield prefix[:-1]
        return
    for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
        yield from dotted_names(value, f"{prefix}{key}.")


def note_order(module: Any, name: str, file: Path) -> None:
    """Makes a save function also write down the order of its tensors, which not every format keeps."""
    save = getattr(module, name)

    @functools.wraps(save)
    def noting(*args: Any, **kwargs: Any) -> Any:
        saved = kwargs if module is numpy else next(iter(args), None)
        file.write_text(json.dumps(list(dotted_names(saved))), encoding="utf-8")
        return save(*args, **kwargs)

    setattr(module, name, noting)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--describe", type=Path, required=True, help="where to describe the environment")
    parser.add_argument("--jitter", action="store_true", help="move each rounded result by an ulp")
    parser.add_argument("--variable", help="save this global, for a script that saves nothing itself")
    parser.add_argument("--argument", action="append", default=[], help="passed on to the script")
    options = parser.parse_args()
    write_description(options.describe)

    saved = options.folder / "saved" / "tensors"
    saved.parent.mkdir()
    for module, name in [(torch, "save"), (safetensors.torch, "save_file"), (numpy, "savez")]:
        note_order(module, name, options.folder / "order.json")

    # From here on, all is as if the script had been run directly: its own modules must not meet ours.
    script = str(options.script)
    sys.path[0] = str(options.script.resolve().parent)
    sys.argv = [script, str(saved), *options.argument]
    try:
        with Jitter() if options.jitter else contextlib.nullcontext():
            variables = runpy.run_path(script, run_name="__main__")
        if options.variable:
            safetensors.torch.save_file({options.variable: variables[options.variable].contiguous()}, saved)
    except Exception as error:  # what a script raises under one version is that version's result
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script]
        place = f"line {frames[-1].lineno}" if frames else "script"
        (options.folder / "error.txt").write_text(f"{one_line(error)}\nat {place}", encoding="utf-8")


if __name__ == "__main__":
    main()
