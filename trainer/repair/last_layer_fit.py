"""Refitting a last linear layer on fixed features."""

from itertools import batched

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from trainer.methods.optimisers import minimise
from trainer.repair.assessment import Outcomes
from trainer.repair.layers import LastLayer, LinearWeights
from trainer.repair.training_set import TrainingSet
from trainer.repair.views import View, ViewSource
from trainer.training.distributed import fork_rng
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

# For features whose mean variance is 1.
_WEIGHT_DECAY = 0.03
# Of half the mean squared difference between the logits of an image and of its counterfactual.
PAIR_WEIGHT = 0.5
_FOLD_COUNT = 5
_MAX_FEATURE_COUNT = 2048


def compute_features(
    layer: LastLayer, source: ViewSource, data: TrainingSet, progress: Progress
) -> np.ndarray:
    """Return the input of `layer` for each view of `data`."""
    progress.start_stage("Running the model on training images and copies", len(data.views))
    batches = []
    for inputs in batched(source.load_inputs(data.views), layer.predictor.batch_size):
        batches.append(layer.compute_features(inputs))
        progress.advance(len(inputs))
    features = np.concatenate(batches)
    if not np.isfinite(features).all():
        raise EvenhandError("The model's features are not finite. Check the normalisation.")
    return features


def fit_last_layer(features: np.ndarray, data: TrainingSet, old: LinearWeights) -> LinearWeights:
    """Return weights in the shape of `old` that fit `data`, and agree within each of its pairs."""
    mean = features.mean(axis=0) * (old.bias is not None)
    scale = np.sqrt(features.var(axis=0).mean()) + 1e-12
    inputs = torch.from_numpy((features - mean) / scale).float()
    basis = None
    if inputs.shape[1] > _MAX_FEATURE_COUNT:  # The matrices below grow with its square.
        with fork_rng(0):
            basis = torch.svd_lowrank(inputs, min(_MAX_FEATURE_COUNT, len(inputs)), niter=0)[2]
        inputs = inputs @ basis
    weights, targets = (torch.from_numpy(array).float() for array in (data.weights, data.targets))
    is_copy = data.original_indices != np.arange(len(inputs))
    shifts = inputs[is_copy] - inputs[data.original_indices[is_copy]]
    penalty = _WEIGHT_DECAY * torch.eye(inputs.shape[1])
    penalty += PAIR_WEIGHT * shifts.T @ shifts / max(len(shifts), 1)
    # Whitening by a bound on the Hessian lets L-BFGS converge in few iterations.
    hessian = (inputs.T * weights) @ inputs / 4 + penalty
    whitening = torch.linalg.cholesky(hessian.double()).inverse().T.float()
    inputs, penalty = inputs @ whitening, whitening.T @ penalty @ whitening
    matrix = torch.zeros(inputs.shape[1], old.matrix.shape[1], requires_grad=True)
    bias = torch.zeros(matrix.shape[1], requires_grad=True)

    def compute_loss() -> Tensor:
        logits = expand_binary_logits(inputs @ matrix + bias * (old.bias is not None))
        loss = weights @ cross_entropy(logits, targets, reduction="none")
        return loss + (matrix * (penalty @ matrix)).sum() / 2

    minimise([matrix, bias], compute_loss)
    solution = whitening @ matrix.detach()
    result = (solution if basis is None else basis @ solution).numpy() / scale
    return LinearWeights(
        result, None if old.bias is None else bias.detach().numpy() - mean @ result
    )


def cross_validate_conflicts(
    features: np.ndarray, data: TrainingSet, source: ViewSource, old: LinearWeights
) -> Outcomes:
    """Predict the conflicting training images with `old`, and with layers fitted without them."""
    is_conflicting = np.any([bias.is_conflicting for bias in source.biases], axis=0)
    indices = np.array(
        [
            i
            for i, view in enumerate(data.views)
            if view == View(view.row) and is_conflicting[view.row]
        ],
        int,
    )

    def predict(weights: LinearWeights, selected: np.ndarray) -> np.ndarray:
        logits = features[selected] @ weights.matrix + (0 if weights.bias is None else weights.bias)
        return expand_binary_logits(torch.from_numpy(logits)).argmax(dim=1).numpy()

    after = np.zeros(len(indices), int)
    for fold in range(min(_FOLD_COUNT, len(indices))):
        selected = indices[fold::_FOLD_COUNT]
        remaining = data.exclude_rows({data.views[index].row for index in selected})
        after[fold::_FOLD_COUNT] = predict(fit_last_layer(features, remaining, old), selected)
    views = [data.views[index] for index in indices]
    return Outcomes(views, np.ones(len(views), bool), predict(old, indices), after)


def expand_binary_logits(logits: Tensor) -> Tensor:
    """Return `logits` with a column per class. A single column is that of the second class."""
    return pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
