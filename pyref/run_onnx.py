"""Answers a folder of cases with ONNX Runtime: run_onnx.py REQUEST FOLDER.

REQUEST is a JSON file with these keys:

    model, external   the file, and the path of each of its data files by location
    optimise          whether the runtime may rewrite the graph
    outputs           the values to answer with, of which the first is also "output"
    exposed           values that become outputs, which keeps the optimiser from fusing them away
    shown             values to answer with too, under their own names, if they are floats
    decoding          for a case with chunks: the "past" outputs by input, and the "roles" of the other inputs
"""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from pyref.base.errors import attempt

onnxruntime: Any = importlib.import_module("onnxruntime")

_DTYPES = {"float": "float32", "double": "float64"}
_FLOATS = ("tensor(float)", "tensor(float16)", "tensor(double)")


def _field(number: int, data: bytes) -> bytes:
    """One field of a protocol buffer."""
    head, length = bytearray([number << 3 | 2]), len(data)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + data


class Runner:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # an error is raised too
        level = "ORT_ENABLE_ALL" if request["optimise"] else "ORT_DISABLE_ALL"
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        model = request["model"]
        if request["exposed"]:
            # A message appended to a protocol buffer is merged into it: here, a graph with more outputs.
            outputs = b"".join(_field(12, _field(1, name.encode())) for name in request["exposed"])
            model = Path(model).read_bytes() + _field(7, outputs)
            self._data = [np.memmap(path, mode="r") for path in request["external"].values()]
            if self._data:
                files, sizes = list(request["external"]), [len(data) for data in self._data]
                options.add_external_initializers_from_files_in_memory(files, self._data, sizes)
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def _decode(self, feed: dict[str, Any], chunks: list[int]) -> Any:
        past, roles = (self._request["decoding"][key] for key in ("past", "roles"))
        now, outputs, start = dict(feed), [], 0
        for size in chunks:
            for name, role in roles.items():
                if role == "switch":
                    now[name] = np.full_like(feed[name], start > 0)
                else:
                    places = slice(start * (role == "piece"), start + size)
                    now[name] = np.array(feed[name][:, places] if feed[name].ndim > 1 else feed[name][places])
            output, *presents = self._session.run([self._request["outputs"][0], *past.values()], now)
            now.update(zip(past, presents))
            outputs.append(output)
            start += size
        return np.concatenate(outputs, 1)

    def answer(self, given: dict[str, Any], chunks: list[int] | None) -> dict[str, Any]:
        feed = {}
        for wanted in self._session.get_inputs():
            kind = wanted.type.removeprefix("tensor(").removesuffix(")")
            feed[wanted.name] = given[wanted.name].astype(_DTYPES.get(kind, kind))
        if chunks:
            return {"output": self._decode(feed, chunks)}
        outputs = self._request["outputs"]
        floats = {value.name for value in self._session.get_outputs() if value.type in _FLOATS}
        shown = [name for name in self._request["shown"] or () if name in floats]
        names = list(dict.fromkeys([*outputs, *shown]))
        values = dict(zip(names, self._session.run(names, feed)))
        answer = {"output": values[outputs[0]], **{f"output.{name}": values[name] for name in outputs[1:]}}
        answer.update({name: values[name] for name in shown if name != "output"})
        return {name: np.array(value, order="C") for name, value in answer.items()}


def main() -> None:
    np.seterr(all="ignore")
    runner = attempt(Runner, json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
    if isinstance(runner, Exception):
        sys.exit(f"ONNX Runtime {onnxruntime.__version__} cannot load the file: {runner}")
    for case in sorted(Path(sys.argv[2]).iterdir()):
        chunks = json.loads((case / "config.json").read_bytes()).get("chunks")
        answer = attempt(runner.answer, load_file(case / "inputs.safetensors"), chunks)
        if isinstance(answer, Exception):
            (case / "error.txt").write_text(str(answer), encoding="utf-8")
        else:
            save_file(answer, case / "outputs.safetensors")


if __name__ == "__main__":
    main()
