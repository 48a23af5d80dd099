"""Small ONNX encoders, for tests in which the backbone does not matter."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_encoder(
    path, output="map", batch="batch", size=48, dtype=TensorProto.FLOAT, opset=17, subgraph=False
):
    """Write an 8×8 average pooling of N×3×H×W images. `output` is "map", "tokens" or "flat"."""
    window = [8, 8]
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("AveragePool", ["floats"], ["map"], kernel_shape=window, strides=window),
        helper.make_node("Flatten", ["map"], ["flat"]),
        helper.make_node("Reshape", ["map", "shape"], ["columns"]),
        helper.make_node("Transpose", ["columns"], ["tokens"], perm=[0, 2, 1]),
    ]
    if subgraph:  # Exporters write subgraphs that use an initializer of the outer graph.
        inner = helper.make_tensor_value_info("inner", TensorProto.INT64, [3])
        identity = helper.make_node("Identity", ["shape"], ["inner"])
        body = helper.make_graph([identity], "body", [], [inner])
        condition = numpy_helper.from_array(np.array(True))
        nodes[3].input[1] = "selected"
        nodes[:0] = [
            helper.make_node("Constant", [], ["condition"], value=condition),
            helper.make_node("If", ["condition"], ["selected"], then_branch=body, else_branch=body),
        ]
    rank = {"map": 4, "tokens": 3, "flat": 2}[output]
    graph = helper.make_graph(
        nodes,
        "encoder",
        [helper.make_tensor_value_info("pixels", dtype, [batch, 3, size, size])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, [None] * rank)],
        [numpy_helper.from_array(np.array([0, 3, -1], np.int64), "shape")],
    )
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model_gen_version(graph, opset_imports=opsets), path)
    return path


def write_texture_encoder(path, size=84):
    """Write random 3×3 filters and a ReLU, averaged over each cell of a 6×6 grid.

    The search finds colours, textures and stamps in its features, but they do not encode shapes.
    """
    filters = np.random.default_rng(0).normal(0, 0.2, (24, 3, 3, 3)).astype(np.float32)
    window = [size // 6] * 2
    nodes = [
        helper.make_node("Conv", ["pixels", "filters"], ["responses"], pads=[1] * 4),
        helper.make_node("Relu", ["responses"], ["active"]),
        helper.make_node("AveragePool", ["active"], ["map"], kernel_shape=window, strides=window),
    ]
    graph = helper.make_graph(
        nodes,
        "encoder",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 3, size, size])],
        [helper.make_tensor_value_info("map", TensorProto.FLOAT, [None] * 4)],
        [numpy_helper.from_array(filters, "filters")],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model_gen_version(graph, opset_imports=opsets), path)
    return path
