"""This PyTorch as a candidate: answers each case in a folder, as the candidate protocol asks."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from pyref.base.errors import Refusal, one_line
from pyref.replaying.case import Case, Request
from pyref.replaying.environment import write_description
from pyref.replaying.errors import raising_submodule


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fused", action="store_true", help="run with gradients off")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--stages", choices=["hooks", "isolated"], help="also answer stages, found this way")
    parser.add_argument("--measure", action="store_true", help="also answer what thresholds are derived from")
    parser.add_argument("--describe", type=Path, help="where to describe the environment")
    parser.add_argument("--against", type=json.loads, help="the module to run, in place of torch.nn's layers")
    return parser.parse_args()


def answer(folder: Path, request: Request) -> None:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    case = Case(
        config, load_file(folder / "weights.safetensors"), load_file(folder / "inputs.safetensors"), request
    )
    place = "constructor"
    try:
        module = case.build()
        place = ""
        tensors = case.answer(module)
    except Refusal as reason:
        (folder / "skip.txt").write_text(str(reason), encoding="utf-8")
    except Exception as error:
        place = place or raising_submodule(error, module)
        (folder / "error.txt").write_text(f"{one_line(error)}\nat {place}", encoding="utf-8")
    else:
        copies = {
            name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()
        }
        save_file(copies, folder / "outputs.safetensors")


def answer_with_module(folders: list[Path], against: dict[str, Any], request: Request) -> None:
    from pyref.against.replaying import Replay  # which needs PyTorch 2
    from pyref.base import tensorfile

    replay = None
    for folder in folders:
        try:
            replay = replay or Replay(against)
            tensors = replay.answer(folder, request.fused, request.stages is not None, request.measure)
            tensorfile.save(folder / "outputs.safetensors", tensors)
        except Exception as error:
            place = raising_submodule(error, replay.module) if replay else "constructor"
            (folder / "error.txt").write_text(f"{one_line(error)}\nat {place}", encoding="utf-8")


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
    folders = [config.parent for config in sorted(options.folder.glob("*/config.json"))]
    if options.against:
        answer_with_module(folders, options.against, request)
    for folder in [] if options.against else folders:
        answer(folder, request)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
