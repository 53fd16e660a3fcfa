"""Serves `torchparity review FILE.py:Class`: one JSON request on each line of input, and one reply to each.

The first request loads a class or a reference. Each later one names a method of what was loaded.
"""

import contextlib
import importlib
import json
import math
import os
import signal
import sys
import traceback
import warnings
from typing import Any, TextIO

# Compiled code would hide its operations, and compiling takes longer than the review.
os.environ.update(TORCHDYNAMO_DISABLE="1", TORCH_COMPILE_DISABLE="1", PYTORCH_JIT="0")
# Large pages make the long and the wide cases far quicker to allocate.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

try:
    import torch
except ModuleNotFoundError:
    sys.exit("This Python has no PyTorch: pass --python with one that has.")

from pyref.base import progress
from pyref.base.errors import Refusal
from pyref.lift.examining import examine


def serve(requests: TextIO, replies: TextIO) -> None:
    held: Any = None  # what answers the requests about the class or the reference that was loaded last
    progress.replies = replies
    for line in requests:
        request = json.loads(line)
        try:
            if request["do"] == "examine":
                reply, held = examine(request)
            elif request["do"] == "shrink":
                reply = _imported("shrinking").shrink(request)
            else:
                held = _imported("comparison").Comparison(request) if request["do"] == "open" else held
                reply = getattr(held, request["do"])(request)
        except Refusal as failure:
            if failure.__cause__ is not None:
                traceback.print_exc()  # for --verbose
            reply = {"error": str(failure)}
        print(json.dumps(finite(reply)), file=replies, flush=True)


def _imported(module: str) -> Any:
    """What works on a reference is imported on use, since it alone needs NumPy."""
    try:
        return importlib.import_module(f"pyref.against.{module}")
    except ModuleNotFoundError as error:
        raise Refusal(f"a reference needs {error.name}, which {sys.executable} does not have") from error


def finite(value: Any) -> Any:
    """JSON has no NaN, so the largest float stands for whatever is not finite."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return sys.float_info.max if isinstance(value, float) and not math.isfinite(value) else value


def main() -> None:
    # The user's code gets an empty input, and whatever it prints goes to the log.
    requests, replies = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    # Our folder must not answer the user's imports.
    del sys.path[0]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with contextlib.suppress(KeyboardInterrupt):  # which is how a session is ended
        serve(requests, replies)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stderr.flush()
    os._exit(0)  # unloading PyTorch takes a third of a second


if __name__ == "__main__":
    main()
