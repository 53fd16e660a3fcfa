"""ONNX Runtime on PyTorch's export of the case, with every graph optimisation on."""

import importlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyref.base.errors import refusing

from . import EXPORT, Arrays, Engine, Runner, read_case

onnxruntime: Any = importlib.import_module("onnxruntime")


class OnnxRuntime(Engine):
    def version(self) -> str:
        return str(onnxruntime.__version__)

    def paths(self, case: Path) -> Iterator[tuple[str, Runner]]:
        # The runtime's separate transformer optimiser is left out: it finds no attention in these exports,
        # makes them no faster, and changes the answers of a tanh GELU.
        with refusing("it does not load the export"):  # as when an operator has no float64 kernel
            yield "exported", self._runner(str(case / EXPORT), read_case(case)[2])

    def _runner(self, model: str, inputs: Arrays) -> Runner:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = self.threads
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        # Bound once, so that a call converts and allocates nothing in Python.
        output = session.run(None, inputs)[0]
        binding = session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_ortvalue_output("output", onnxruntime.OrtValue.ortvalue_from_numpy(output))
        output.fill(math.nan)
        return Runner(lambda: session.run_with_iobinding(binding), lambda _: {"output": output})
