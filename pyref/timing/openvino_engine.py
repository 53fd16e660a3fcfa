"""OpenVINO on PyTorch's export of the case, in float32 and tuned for latency."""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyref.base.errors import Refusal, refusing

from . import EXPORT, Arrays, Engine, Runner, read_case

# Importing the model converter sends telemetry. OpenVINO does without it if it cannot be imported.
_modules: dict[str, Any] = sys.modules
_modules["openvino.tools.ovc"] = None
openvino: Any = importlib.import_module("openvino")


class OpenVino(Engine):
    def version(self) -> str:
        return str(openvino.__version__).partition("-")[0]

    def paths(self, case: Path) -> Iterator[tuple[str, Runner]]:
        config, _, inputs = read_case(case)
        if config["dtype"] != "float32":
            raise Refusal("it computes float64 in float32")
        with refusing("it does not load the export"):  # as when it lacks an operator
            yield "exported", self._runner(case / EXPORT, inputs)

    def _runner(self, model: Path, inputs: Arrays) -> Runner:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # its default is 16 bits where the processor has them
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_HYPER_THREADING": True,  # or it stops at one thread for each physical core
        }
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        # This leaves the inputs in the request, so that a call converts and copies nothing in Python.
        request.infer(inputs)
        return Runner(lambda: request.infer(share_outputs=True), lambda results: {"output": results[0]})
