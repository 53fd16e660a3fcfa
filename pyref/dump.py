"""Records fixtures from real PyTorch: the built-in cases, your own checkpoint, or a Hugging Face model.

Needs torch (1.13 or later), numpy and safetensors. Variant cases and --hf also need transformers.
"""

from __future__ import annotations

import argparse
import json
import signal
import sys
import warnings
from pathlib import Path


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the folder to write")
    parser.add_argument("--seed", type=int, default=0, help="seeds every weight, input and dropout mask")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--case", default="*", metavar="GLOB", help="record only these built-in cases")
    source.add_argument("--checkpoint", type=Path, metavar="FILE", help="torch.nn layers, as safetensors")
    source.add_argument("--hf", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--print-config", action="store_true", help="only print the config.json of --hf")
    parser.add_argument("--given", type=Path, metavar="FILE", help="the values of --set, and models' recipes")
    arguments = parser.parse_args(argv)
    if arguments.hf and not (arguments.given or arguments.print_config):
        parser.error("--hf needs the model's recipe: run `torchparity dump --hf`")
    return arguments


def print_config(name: str) -> int:
    """Imports neither torch nor transformers, so that a model which cannot be recorded is refused at once."""
    try:
        from huggingface_hub import hf_hub_download

        path = Path(name, "config.json") if Path(name).is_dir() else hf_hub_download(name, "config.json")
        sys.stdout.buffer.write(Path(path).read_bytes())
    except Exception as error:  # the hub's client has many of its own, and each ends the command
        print(f"dump: error: cannot load {name}: {error}", file=sys.stderr)
        return 2
    return 0


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if arguments.print_config:
        return print_config(arguments.hf)
    given = json.loads(arguments.given.read_bytes()) if arguments.given else {"settings": {}, "recipes": []}
    try:
        # Late, so that --help is quick and a missing package gets a plain message.
        from safetensors import SafetensorError

        from pyref.base.errors import Refusal
        from pyref.record import builtin, checkpoint, folder, hub, store
    except ImportError as error:
        print(f"dump: error: {sys.executable} needs torch, numpy and safetensors: {error}", file=sys.stderr)
        return 2

    try:
        folder.files_owned(arguments.out)  # refuse before the work, not after it
        if arguments.checkpoint is not None:
            dump = checkpoint.record(arguments.checkpoint, arguments.seed, given["settings"])
        elif arguments.hf is not None:
            dump = hub.record(arguments.hf, arguments.seed, given["settings"], *given["recipes"])
        else:
            dump = builtin.record(arguments.seed, arguments.case, given["recipes"])
        if not dump.records:
            reasons = "".join(f"\n{reason}" for reason in dict.fromkeys(dump.skipped.values()))
            raise Refusal(f"no case that can be recorded matches {arguments.case!r}{reasons}")
        folder.write(arguments.out, lambda staging: store.write(dump, staging), arguments.seed)
    except (Refusal, OSError, SafetensorError) as error:
        print(f"dump: error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # PyTorch's advice on nested tensors and mask dtypes is not for the user
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(2)
