"""Linear ONNX classifiers whose predictions can be computed by hand."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trainer.data.sources import demo

RED_BLUE_WEIGHTS = ((1, 0), (0, 0), (0, 1))
INPUT_OPTIONS = {"resize": "stretch", "normalise": "0..1"}
COLOUR_OPTIONS = INPUT_OPTIONS | {"classes": ["red", "blue"]}
SHAPE_OPTIONS = INPUT_OPTIONS | {"classes": ["disc", "square"]}


def write_colour_classifier(path, shape=("n", 3, 8, 8), weights=RED_BLUE_WEIGHTS):
    """Write a model whose scores are the channel means times `weights`."""
    nodes = [
        helper.make_node("ReduceMean", ["x", "axes"], ["means"], keepdims=0),
        helper.make_node("MatMul", ["means", "weights"], ["scores"]),
    ]
    axes = np.array([2, 3] if shape[1] == 3 else [1, 2])
    return _write_model(path, nodes, shape, axes=axes, weights=np.float32(weights))


def write_stamp_classifier(path, gain=20):
    """Write a model that predicts "square" if the stamp's region is dark, or if `gain` is 0."""
    weights = np.zeros((3, demo.SIZE, demo.SIZE, 2), np.float32)
    weights[0, 3:5, 66:80, 0] = gain / 28
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Gemm", ["flat", "weights", "bias"], ["scores"]),
    ]
    shape = ["n", 3, demo.SIZE, demo.SIZE]
    return _write_model(path, nodes, shape, weights=weights.reshape(-1, 2), bias=np.float32([0, 3]))


def _write_model(path, nodes, input_shape, **constants):
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 20)]
    onnx.save(helper.make_model_gen_version(graph, opset_imports=opsets), path)
    return path
