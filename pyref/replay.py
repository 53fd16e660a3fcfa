"""This PyTorch as a candidate: answers each case in a folder, as the candidate protocol asks."""

from __future__ import annotations

import argparse
import functools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file

from pyref.base.errors import Refusal, one_line
from pyref.replaying.case import Case, Request
from pyref.replaying.environment import write_description

if TYPE_CHECKING:
    from pyref.against.replaying import Replay


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fused", action="store_true", help="run with gradients off")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--stages", choices=["hooks", "isolated"], help="also answer stages, found this way")
    parser.add_argument("--measure", action="store_true", help="also answer what thresholds are derived from")
    parser.add_argument("--describe", type=Path, help="where to describe the environment")
    parser.add_argument("--against", help="the module to run, in place of torch.nn's layers")
    return parser.parse_args()


def answer(folder: Path, request: Request, against: str | None) -> None:
    module = None
    try:
        if against:
            replay = _replay(against)
            module = replay.module
            tensors = replay.answer(folder, request.fused, request.stages is not None, request.measure)
        else:
            case = Case(folder, request)
            module = case.build()
            tensors = case.answer(module)
    except Exception as error:  # what a version raises is that version's result
        if isinstance(error, Refusal) and not against:
            (folder / "skip.txt").write_text(str(error), encoding="utf-8")
        else:
            place = "constructor" if module is None else _raising_submodule(error, module)
            (folder / "error.txt").write_text(f"{one_line(error)}\nat {place}", encoding="utf-8")
    else:
        copies = {
            name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
        }
        save_file(copies, folder / "outputs.safetensors")


@functools.cache
def _replay(against: str) -> Replay:
    from pyref.against.replaying import Replay  # which needs PyTorch 2

    return Replay(json.loads(against))


def _raising_submodule(error: BaseException, model: torch.nn.Module) -> str:
    """Returns the dotted path of the innermost submodule that was running, or "forward" for the model."""
    names = {id(module): name for name, module in model.named_modules()}
    running = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next(filter(None, map(names.get, reversed(running))), "forward")


def main() -> None:
    options = parse_arguments()
    if options.device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(f"--device cuda: PyTorch {torch.__version__} finds no CUDA device")
        torch.ones(1, device="cuda").sum().item()  # fails here if this build has no kernels for this GPU
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # the same sums on any number of cores
    if options.describe:
        write_description(options.describe)
    request = Request(options.fused, options.device, options.stages, options.measure)
    for config in sorted(options.folder.glob("*/config.json")):
        answer(config.parent, request, options.against)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
