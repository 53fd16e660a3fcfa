"""ONNX Runtime, with every graph optimisation on.

The graph is written directly, at fixed shapes, and so lacks the reshaping that an export from PyTorch leaves.
Attention comes in standard operators, as an export has it, and as the runtime's own fused operator, which its
transformer optimiser puts in where it knows the model.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import Arrays, Config, Engine, Refusal, Runner, first_line
from .wiring import Keys, Wiring

onnx: Any = importlib.import_module("onnx")
onnxruntime: Any = importlib.import_module("onnxruntime")

_NOT_WRITTEN = ("generate", "rope", "num_kv_heads")
# The standard operators store every score, twice.
_MOST_STORED_SCORES = 1 << 29


class OnnxRuntime(Engine):
    def version(self) -> str:
        return str(onnxruntime.__version__)

    def paths(self, config: Config, weights: Arrays, inputs: Arrays) -> Iterator[tuple[str, Runner]]:
        if config.get("gradients") or (config["training"] and config["dropout"]):
            raise Refusal("it does not train")
        if keys := [key for key in _NOT_WRITTEN if key in config]:
            raise Refusal(f"this benchmark has no ONNX graph with {' or '.join(keys)}")
        problems = []
        for name in ("standard", "fused"):
            try:
                runner = self._runner(Graph(config, weights, inputs, fused=name == "fused"), inputs)
            except Exception as error:  # such as an operator that has no float64 kernel
                problems.append(first_line(error))
            else:
                yield name, runner
        if not self.runners:
            raise Refusal(problems[0])

    def _runner(self, graph: Graph, inputs: Arrays) -> Runner:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = self.threads
        session = onnxruntime.InferenceSession(graph.model(), options, providers=["CPUExecutionProvider"])
        # Bound once, so that a call converts and allocates nothing in Python.
        output = session.run(None, inputs)[0]
        binding = session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_ortvalue_output("output", onnxruntime.OrtValue.ortvalue_from_numpy(output))
        output.fill(math.nan)
        return Runner(lambda: session.run_with_iobinding(binding), lambda _: {"output": output})


class Graph(Wiring):
    """Values are the names of nodes' outputs."""

    def __init__(self, config: Config, weights: Arrays, inputs: Arrays, fused: bool) -> None:
        super().__init__(config, weights)
        self.inputs, self.fused = inputs, fused
        self.dtype = np.dtype(config["dtype"])
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.masks: dict[tuple[str, bool], str | None] = {}
        shape = next(inputs[name] for name in ("input_ids", "tgt", "src") if name in inputs).shape
        self.batch, self.length = shape[:2] if config["batch_first"] else shape[1::-1]

    def model(self) -> Any:
        helper = onnx.helper
        self.head(self.body({name: name for name in self.inputs}))
        self.nodes[-1].output[0] = "output"
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.inputs.items()
        ]
        output = helper.make_tensor_value_info("output", helper.np_dtype_to_tensor_dtype(self.dtype), None)
        graph = helper.make_graph(self.nodes, "bench", inputs, [output], self.constants)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds an operator. An input that is no name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = f"node{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(onnx.numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def linear(self, x: str, prefix: str, rows: slice = slice(None), biased: bool = True) -> str:
        y = self.node("MatMul", x, self.weights[prefix + "weight"][rows].T)
        bias = self.weights.get(prefix + "bias") if biased else None
        return y if bias is None else self.node("Add", y, bias[rows])

    def norm(self, x: str, prefix: str) -> str:
        kind = "SimplifiedLayerNormalization" if self.config.get("norm") == "rms" else "LayerNormalization"
        affine = [self.weights[name] for name in (prefix + "weight", prefix + "bias") if name in self.weights]
        return self.node(kind, x, *affine, epsilon=float(self.config["layer_norm_eps"]))

    def hidden(self, x: str, prefix: str) -> str:
        y, activation = self.linear(x, prefix + "linear1."), self.config["activation"]
        if activation == "swiglu":
            gate = self.linear(x, prefix + "linear_gate.")
            return self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), y)
        if activation == "relu":
            return self.node("Relu", y)
        return self.node("Gelu", y, approximate="tanh" if activation == "gelu_tanh" else "none")

    def context(self, x: str, prefix: str, keys: Keys) -> str:
        width = self.projection_widths()[0]
        sources = (x, keys.memory or x, keys.memory or x)
        q, k, v = (
            self.linear(source, prefix + "in_proj_", slice(part * width, (part + 1) * width), not self.fused)
            for part, source in enumerate(sources)
        )
        if self.fused:
            real = ""
            if keys.padding in self.inputs:
                real = self.node("Cast", self.node("Not", keys.padding), to=onnx.TensorProto.INT32)
            bias = self.weights.get(prefix + "in_proj_bias", "")
            options = {"num_heads": self.heads, "unidirectional": int(keys.causal), "domain": "com.microsoft"}
            return self.node("MultiHeadAttention", q, k, v, bias, real, **options)

        if self.batch * self.heads * self.length**2 > _MOST_STORED_SCORES:
            raise Refusal("the scores would take too much memory")
        scores = self.node("MatMul", self.split(q, 0, 2, 1, 3), self.split(k, 0, 2, 3, 1))
        scores = self.node("Mul", scores, 1 / math.sqrt(self.head_width))
        if mask := self.mask(keys):
            scores = self.node("Add", scores, mask)
        y = self.node("MatMul", self.node("Softmax", scores), self.split(v, 0, 2, 1, 3))
        return self.node("Reshape", self.node("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, width])

    def split(self, x: str, *order: int) -> str:
        heads = self.node("Reshape", x, [0, 0, self.heads, self.head_width])
        return self.node("Transpose", heads, perm=order)

    def mask(self, keys: Keys) -> str | None:
        """What is added to the scores, made once for all layers."""
        if keys[:2] not in self.masks:
            mask = self.constant(np.triu(np.full((self.length,) * 2, -math.inf), 1)) if keys.causal else None
            if keys.padding in self.inputs:
                hide = self.node("Unsqueeze", keys.padding, [1, 2])
                mask = self.node("Where", hide, -math.inf, mask or 0.0)
            self.masks[keys[:2]] = mask
        return self.masks[keys[:2]]

    def mixture(self, x: str, prefix: str) -> str:
        raise Refusal("this benchmark has no ONNX graph with num_experts")

    def join(self, x: str, branch: str, scale: str) -> str:
        scaled = self.node("Mul", branch, self.weights[scale]) if scale in self.weights else branch
        return self.node("Add", scaled, x)

    def embed(self, ids: str) -> str:
        width = self.config["d_model"]
        x = self.node("Gather", self.weights["embed_tokens.weight"], ids)
        if self.config.get("scale_embeddings"):
            x = self.node("Mul", x, math.sqrt(width))
        if "embed_types.weight" in self.weights:
            x = self.node("Add", x, self.weights["embed_types.weight"][0])
        if self.config.get("positions") == "sinusoidal":
            feature = np.arange(width)
            angle = np.arange(self.length)[:, None] / 10000 ** ((feature - feature % 2) / width)
            return self.node("Add", x, np.where(feature % 2 == 0, np.sin(angle), np.cos(angle)))
        table = self.weights.get("embed_positions.weight")
        return x if table is None else self.node("Add", x, table[: self.length])

    def swap_batch_and_length(self, x: str) -> str:
        return self.node("Transpose", x, perm=[1, 0, 2])
