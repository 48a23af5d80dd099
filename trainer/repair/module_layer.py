"""The last linear layer of a PyTorch module, which is found by running it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from trainer.audits.predictor import get_output_counts
from trainer.audits.torch_model import ModulePredictor
from trainer.repair.layers import LastLayer, LinearWeights
from trainer.utils.errors import EvenhandError


class ModuleLayer(LastLayer):
    predictor: ModulePredictor

    def __init__(self, predictor: ModulePredictor, sample: Tensor, class_count: int) -> None:
        """`sample` is one preprocessed image."""
        self.predictor = predictor
        layers = {
            name: layer
            for name, layer in predictor.module.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) and not is_parametrized(layer)
            if len(layer.weight) in get_output_counts(class_count)
        }
        with _record_inputs(layers) as inputs, torch.no_grad():
            predictor.run_module([sample])
        # A convolution is a linear layer only if its kernel covers its whole input.
        names = [name for name, x in inputs.items() if x.numel() == layers[name].weight[0].numel()]
        if not names:
            raise EvenhandError(
                f"The model does not end in an nn.Linear with {class_count} outputs, so it has no "
                "last layer to refit. A TorchScript or quantised model must be given in its "
                "original form."
            )
        self.name, self._layer = names[-1], layers[names[-1]]
        bias = None if self._layer.bias is None else _to_array(self._layer.bias)
        self.weights = LinearWeights(_to_array(self._layer.weight.flatten(1).T), bias)

    @torch.no_grad()
    def compute_features(self, inputs: Sequence[Tensor]) -> np.ndarray:
        with _record_inputs({self.name: self._layer}) as recorded:
            self.predictor.run_module(inputs)
        return _to_array(recorded[self.name].reshape(len(inputs), -1))

    @torch.no_grad()
    def replace_weights(self, weights: LinearWeights) -> ModulePredictor:
        predictor = copy(self.predictor)
        predictor.module = deepcopy(predictor.module)
        layer = predictor.module.get_submodule(self.name)
        layer.weight.copy_(torch.from_numpy(weights.matrix.T).reshape(layer.weight.shape))
        if weights.bias is not None:
            layer.bias.copy_(torch.from_numpy(weights.bias))
        return predictor


def restore_module(predictor: ModulePredictor) -> nn.Module:
    """Return the weights of `predictor` in a copy of its original, with the same mode and flags."""
    module = deepcopy(predictor.original)
    module.load_state_dict(predictor.module.state_dict())
    return module


@contextmanager
def _record_inputs(layers: dict[str, nn.Module]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that receives the input of each of `layers`, in the order of their calls."""
    inputs: dict[str, Tensor] = {}
    with ExitStack() as stack:
        for name, layer in layers.items():
            hook = layer.register_forward_pre_hook(
                lambda _, x, key=name: inputs.update({key: x[0]})
            )
            stack.enter_context(hook)
        yield inputs


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy().copy()
