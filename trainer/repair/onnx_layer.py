"""The last linear layer of an ONNX graph: a Gemm, a MatMul with any Add, or a 1×1 Conv."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trainer.audits.onnx_model import OnnxPredictor
from trainer.audits.predictor import get_output_counts
from trainer.repair.layers import LastLayer, LinearWeights
from trainer.utils.errors import EvenhandError

_FEATURES_OUTPUT = "evenhand_features"
_LINEAR_OPERATORS = ("Gemm", "MatMul", "Conv")


class OnnxLayer(LastLayer):
    predictor: OnnxPredictor

    def __init__(self, predictor: OnnxPredictor, class_count: int) -> None:
        self.predictor, source = predictor, predictor.model
        self._model = (
            onnx.load(source) if isinstance(source, Path) else onnx.load_from_string(source)
        )
        graph, tensors = self._model.graph, _list_constants(self._model.graph)
        for node in reversed(graph.node):
            if node.op_type in _LINEAR_OPERATORS and node.input[1] in tensors:
                attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
                self._is_transposed = node.op_type == "Conv" or bool(attributes.get("transB"))
                matrix = numpy_helper.to_array(tensors[node.input[1]])
                matrix = matrix.reshape(len(matrix), -1).T if self._is_transposed else matrix
                if matrix.ndim == 2 and matrix.shape[1] in get_output_counts(class_count):
                    break
        else:
            raise EvenhandError(
                f"The graph has no Gemm, MatMul or Conv with {class_count} outputs and float "
                "weights, so it has no last layer to refit. Repair it before it is quantised."
            )
        additions = (
            n.input for n in graph.node if n.op_type == "Add" and node.output[0] in n.input
        )
        biases = [*node.input[2:], *(name for inputs in additions for name in inputs)]
        biases = [n for n in biases if n in tensors and np.prod(tensors[n].dims) == matrix.shape[1]]
        self._names = [node.input[1], *biases[:1]]
        use_counts = Counter(name for other in graph.node for name in other.input)
        is_scaled = any(attributes.get(name, 1) != 1 for name in ("alpha", "beta", "group"))
        if is_scaled or attributes.get("transA") or any(use_counts[n] > 1 for n in self._names):
            raise EvenhandError(
                f"The last layer, {node.name or node.op_type}, is scaled or shares its weights, so "
                "it cannot be refitted. Repair the PyTorch module instead."
            )
        bias = numpy_helper.to_array(tensors[biases[0]]).ravel() if biases else None
        self.weights = LinearWeights(matrix.astype(np.float32), bias)

        exposed = deepcopy(self._model)
        exposed.graph.node.append(helper.make_node("Identity", node.input[:1], [_FEATURES_OUTPUT]))
        exposed.graph.output.append(onnx.ValueInfoProto(name=_FEATURES_OUTPUT))
        self._exposed = predictor.open_variant(exposed.SerializeToString())

    def compute_features(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        features = self._exposed.run_batch(inputs)[_FEATURES_OUTPUT][: len(inputs)]
        if features[0].size != len(self.weights.matrix):
            raise EvenhandError(
                f"The last layer takes a map of shape {features.shape[1:]}, and not one vector per "
                "image, so it cannot be refitted."
            )
        return features.reshape(len(inputs), -1).astype(np.float32)

    def replace_weights(self, weights: LinearWeights) -> OnnxPredictor:
        model = deepcopy(self._model)
        tensors = _list_constants(model.graph)
        arrays = weights.matrix.T if self._is_transposed else weights.matrix, weights.bias
        for name, array in zip(self._names, arrays, strict=False):
            assert array is not None
            old = numpy_helper.to_array(tensors[name])
            new = array.reshape(old.shape).astype(old.dtype)
            tensors[name].CopyFrom(numpy_helper.from_array(new, tensors[name].name))
        return self.predictor.open_variant(model.SerializeToString())


def _list_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initialisers and the values of the Constant nodes of `graph`, by name."""
    nodes = (node for node in graph.node if node.op_type == "Constant")
    constants = {node.output[0]: node.attribute[0].t for node in nodes}
    return constants | {tensor.name: tensor for tensor in graph.initializer}
