"""Writes the ONNX files of the tests. Run it here, with torch, transformers, onnx and onnxscript."""

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file


class Encoder(torch.nn.Module):
    """The fixtures' tiny BERT, under other names for its arguments."""

    def __init__(self):
        super().__init__()
        folder = "../../../../fixtures/checkpoints/bert"
        self.bert = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")

    def forward(self, ids, mask, types):
        return self.bert(input_ids=ids.long(), attention_mask=mask.long(), token_type_ids=types.long())[0]


def export():
    ids = torch.randint(1, 10, (2, 6))
    example = (ids, torch.tensor([[1] * 6, [1] * 4 + [0] * 2]), ids % 2)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    free = {name: {0: "batch", 1: "length"} for name in names}
    model = Encoder().eval()
    torch.onnx.export(model, example, "bert.onnx", dynamo=False, input_names=names, dynamic_axes=free)

    program = torch.onnx.export(model, tuple(t.int() for t in example), opset_version=20).model_proto
    for part in (program.graph, *program.graph.node, *program.graph.value_info):
        kept = [p for p in part.metadata_props if p.key == "pkg.torch.onnx.name_scopes"]
        del part.metadata_props[:]  # the others hold this machine's paths
        part.metadata_props.extend(kept)
    onnx.save(
        program, "fixed.onnx", save_as_external_data=True, location="fixed.onnx.data", size_threshold=200
    )


def everywhere():
    """A file with tensors in every place and form, and the same values as onnx reads them."""
    values = np.array([[0, 1, 2], [-3, 5, 7]])
    kinds = "FLOAT DOUBLE FLOAT16 BFLOAT16 INT8 INT16 INT32 INT64"
    kinds += " UINT8 UINT16 UINT32 UINT64 BOOL FLOAT8E4M3FN INT4 UINT4"
    tensors = []
    for kind in kinds.split():
        code = getattr(TensorProto, kind)
        array = (abs(values) if kind.startswith("U") else values).astype(
            helper.tensor_dtype_to_np_dtype(code)
        )
        tensors.append(numpy_helper.from_array(array, f"raw.{kind}"))
        tensors.append(helper.make_tensor(f"list.{kind}", code, array.shape, array.flatten()))

    def small(name, *numbers):
        return numpy_helper.from_array(np.array(numbers, np.float32), name)

    def branch(number):
        out = helper.make_tensor_value_info("inner", TensorProto.FLOAT, [2])
        return helper.make_graph(
            [helper.make_node("Add", ["x", "bias"], ["inner"])],
            "branch",
            [],
            [out],
            [small("bias", number, 0)],
        )

    nodes = [
        helper.make_node("Constant", [], ["constant"], value=small("", 4, 5)),
        helper.make_node("Constant", [], ["floats"], value_floats=[1.5, 2.5]),
        helper.make_node("Constant", [], ["int"], value_int=-7),
        helper.make_node("ConstantOfShape", ["shape"], ["filled"], name="fill", value=small("", 9)),
        helper.make_node("If", ["flag"], ["y"], else_branch=branch(1), then_branch=branch(2)),
    ]
    places = numpy_helper.from_array(np.array([1, 3]))
    graph = helper.make_graph(
        nodes,
        "everywhere",
        [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, [2]),
            helper.make_tensor_value_info("raw.FLOAT", TensorProto.FLOAT, [2, 3]),
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None])],
        [*tensors, helper.make_tensor("words", TensorProto.STRING, [1], [b"a"])],
        sparse_initializer=[helper.make_sparse_tensor(small("sparse", 6, 8), places, [4])],
    )
    function = helper.make_function(
        "own", "F", [], ["local"], [helper.make_node("Constant", [], ["local"], value=small("", 3, 3))], []
    )
    onnx.save(helper.make_model(graph, functions=[function]), "everywhere.onnx")

    expected = {t.name: numpy_helper.to_array(t) for t in tensors}
    expected |= {
        "constant": [4, 5],
        "floats": [1.5, 2.5],
        "int": -7,
        "fill.value": [9],
        "bias": [1, 0],
        "bias#2": [2, 0],
    }
    expected |= {"sparse.values": [6, 8], "sparse.indices": [1, 3], "local": [3, 3]}
    save_file(
        {name: np.array(value, np.float64) for name, value in expected.items()}, "everywhere.safetensors"
    )


torch.manual_seed(0)
export()
everywhere()
