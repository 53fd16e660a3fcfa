"""Runs a user's script under this PyTorch, and leaves what it saved, or its error, in a folder."""

import argparse
import contextlib
import functools
import json
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch

from pyref.base.errors import one_line
from pyref.replaying.environment import write_description
from pyref.replaying.jitter import Jitter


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
