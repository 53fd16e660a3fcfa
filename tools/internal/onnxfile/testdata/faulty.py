"""Writes copies of bert.onnx that a review must fail. Run it here, with onnx and onnxruntime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

NORM = "/bert/encoder/layer.0/output/LayerNorm/LayerNormalization"


def constant(graph, name, value):
    graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
    return name


def norm_as_nodes(graph, x, exponent, gain, offset):
    """The optimiser fuses these into a LayerNorm, and never looks at the exponent."""
    return [
        ("mean", "ReduceMean", x, "axes"),
        ("centred", "Sub", x, "mean"),
        ("power", "Pow", "centred", constant(graph, "exponent", exponent)),
        ("variance", "ReduceMean", "power", "axes"),
        ("padded", "Add", "variance", constant(graph, "eps", 1e-12)),
        ("deviation", "Sqrt", "padded"),
        ("normed", "Div", "centred", "deviation"),
        ("gain", "Mul", "normed", gain),
        ("offset", "Add", "gain", offset),
    ]


def replace(graph, node, parts):
    graph.initializer.append(numpy_helper.from_array(np.array([-1]), "axes"))
    made = [helper.make_node(operator, inputs, [name], name) for name, operator, *inputs in parts]
    made[-1].output[0] = node.output[0]
    place = list(graph.node).index(node)
    del graph.node[place]
    for new in reversed(made):
        graph.node.insert(place, new)


def scale(graph, nodes):
    nodes["/bert/encoder/layer.1/attention/self/Mul"].input[1] = constant(graph, "scale", 12**-0.5)


def hidden(graph, nodes):
    """Wrong, unless it is fused."""
    x, gain, offset = nodes[NORM].input
    replace(graph, nodes[NORM], norm_as_nodes(graph, x, 4, gain, offset))


def misfused(graph, nodes):
    """Takes the mean away and puts it back, which changes nothing unless it is fused."""
    ones, zeros = constant(graph, "ones", [1] * 12), constant(graph, "zeros", [0] * 12)
    back = [
        ("opposite", "Neg", "x"),
        ("its mean", "ReduceMean", "opposite", "axes"),
        ("same", "Sub", "offset", "its mean"),
    ]
    replace(
        graph,
        nodes[NORM],
        [("x", "LayerNormalization", *nodes[NORM].input), *norm_as_nodes(graph, "x", 0, ones, zeros), *back],
    )
    next(n for n in graph.node if n.name == "x").attribute.append(helper.make_attribute("epsilon", 1e-12))


for change in (scale, hidden, misfused):
    model = onnx.load("bert.onnx")
    change(model.graph, {node.name: node for node in model.graph.node})
    onnx.save(model, f"{change.__name__}.onnx")
quantize_dynamic("bert.onnx", "quantised.onnx", op_types_to_quantize=["MatMul"])
