"""Converting a trained network to an ONNX head, which must agree with PyTorch."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from onnx import helper
from torch import Tensor, nn

from trainer.encoders import runtime
from trainer.encoders.onnx_graph import GraphBuilder
from trainer.encoders.projection import Projection
from trainer.methods.about import INTERVENTION_VALUE
from trainer.methods.classifier import Classifier
from trainer.models.head import INTERVENTION, OnnxHead
from trainer.models.ood_detection import OodDetector
from trainer.utils.errors import EvenhandError

type Weights = dict[str, np.ndarray]

_TOLERANCE = 1e-3


class ExportedModel(NamedTuple):
    head: OnnxHead
    weights: Weights
    embeddings: Mapping[str, np.ndarray]
    """The served encoder's output for the val and test splits."""
    ood_detector: OodDetector
    encoder_path: Path | None
    """The ONNX encoder to store with the model. None for the default backbone."""
    out_of_fold_val: np.ndarray | None = None
    """Class probabilities, for a head that was refitted on the val split."""
    is_fine_tuned: bool = False


@torch.no_grad()
def export_head(
    network: Classifier,
    inputs: Tensor,
    embeddings: np.ndarray,
    projection: Projection | None = None,
    layer: nn.Module | None = None,
) -> tuple[OnnxHead, Weights]:
    """Convert any `projection`, any `layer` after it, and the head of `network` to one graph.

    Raises unless the graph's output for `embeddings` equals the network's for `inputs`.
    """
    weights = _collect_weights(network, projection, layer)
    head = build_onnx_head(weights, network.head.classes)
    outputs = [(head.predict_probabilities(embeddings), network(inputs))]
    if network.proxies:
        values = np.column_stack([np.arange(len(inputs)) % len(table) for table in head.proxies])
        logits = network(inputs, network.proxies(torch.from_numpy(values)))
        outputs.append((head.predict_probabilities(embeddings, head.get_proxies(values)), logits))
    for probabilities, logits in outputs:
        difference = np.abs(probabilities - logits.softmax(dim=1).numpy()).max()
        if not difference <= _TOLERANCE:
            raise EvenhandError(
                f"The ONNX export differs from PyTorch by {difference:.2g} and was not published."
            )
    return head, weights


def _collect_weights(
    network: Classifier, projection: Projection | None, layer: nn.Module | None
) -> Weights:
    """Return the weights after the backbone, with `projection` folded into the first layer."""
    head = network.head
    bias = torch.cat([head.intercept, head.hidden_bias])
    bias = bias - INTERVENTION_VALUE * head.proxy_weight.sum(dim=0)
    tensors = {"weight": head.weight, "bias": bias}
    if projection:
        weight_key, bias_key = "weight", "bias"
        if isinstance(layer, nn.Sequential):
            weight_key, bias_key, state = "layer_weight", "layer_bias", layer.state_dict()
            tensors |= {weight_key: state["0.weight"].T, bias_key: state["0.bias"]}
        mean, matrix = (torch.from_numpy(array).double() for array in vars(projection).values())
        tensors[weight_key] = matrix @ tensors[weight_key].double()
        tensors[bias_key] = tensors[bias_key] - mean @ tensors[weight_key]
    if len(head.hidden_bias):
        tensors["hidden_output"] = head.hidden_output
    if network.proxies:
        tensors["proxy_weight"] = head.proxy_weight
        tensors |= {f"proxies.{i}": table for i, table in enumerate(network.proxies.get_tables())}
    return {name: tensor.detach().float().contiguous().numpy() for name, tensor in tensors.items()}


def build_onnx_head(weights: Weights, class_count: int) -> OnnxHead:
    """Build the graph of `weights` by hand: torch's exporter is slow, and folds the proxies."""
    builder = GraphBuilder(helper.make_graph([], "head", [], []), "head/")
    add_node = builder.add_node
    for name, array in weights.items():
        if not name.startswith("proxies"):
            builder.add_constant(name, array)
    input_width = len(weights.get("layer_weight", weights["weight"]))
    builder.declare_input("features", ["batch", input_width])

    hidden = "features"
    if "layer_weight" in weights:
        hidden = add_node("Relu", add_node("Gemm", "features", "layer_weight", "layer_bias"))
    logits = add_node("Gemm", hidden, "weight", "bias")
    if "proxy_weight" in weights:
        width = len(weights["proxy_weight"])
        # An initialiser that is also an input is a default, which a proxy swap overrides.
        builder.add_constant(INTERVENTION, np.full((1, width), INTERVENTION_VALUE, np.float32))
        builder.declare_input(INTERVENTION, ["proxies", width])
        logits = add_node("Add", logits, add_node("MatMul", INTERVENTION, "proxy_weight"))
    if "hidden_output" in weights:
        counts = np.array([class_count, len(weights["hidden_output"])], np.int64)
        operands = [logits, builder.add_constant("column_counts", counts)]
        builder.insert_node(helper.make_node("Split", operands, ["direct", "hidden"], axis=1))
        hidden_logits = add_node("MatMul", add_node("Relu", "hidden"), "hidden_output")
        logits = add_node("Add", "direct", hidden_logits)
    add_node("Softmax", logits, output="probabilities", axis=1)
    builder.declare_output("probabilities", ["batch", class_count])

    opsets = [helper.make_opsetid("", runtime.OPSET)]
    model = helper.make_model_gen_version(
        builder.graph, opset_imports=opsets, producer_name="evenhand"
    )
    proxies = [array for name, array in weights.items() if name.startswith("proxies")]
    return OnnxHead(model.SerializeToString(), proxies)
