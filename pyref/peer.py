"""Runs PyTorch, ONNX Runtime or OpenVINO for whoever times goblock beside it: peer.py ENGINE THREADS.

Each line of standard input calls one method of the engine, and gets one line of JSON in reply.
"""

import json
import os
import pkgutil
import sys
import time

from pyref.base.errors import Refusal

# Only the engine that is asked for is imported, since each has an environment of its own.
_ENGINES = {
    "pytorch": "pyref.timing.torch_engine:PyTorch",
    "torch.compile": "pyref.timing.torch_engine:Compiled",
    "onnxruntime": "pyref.timing.onnx_engine:OnnxRuntime",
    "openvino": "pyref.timing.openvino_engine:OpenVino",
}


def settle() -> None:
    """Waits for the worker threads to stop spinning, so that they take nothing from the next engine."""
    pause, deadline = 0.01, time.monotonic() + 2
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 20:
            return


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints is only a log
    engine = pkgutil.resolve_name(_ENGINES[sys.argv[1]])(int(sys.argv[2]))
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = {"result": getattr(engine, request["method"])(**request["arguments"])}
        except Refusal as refusal:
            reply = {"refusal": str(refusal)}
        settle()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
