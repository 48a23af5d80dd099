"""The linear models of the search.

scikit-learn's `Ridge` is slower: `predict_out_of_fold` shares the Gram matrices between folds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ProbeFunction = Callable[[np.ndarray], np.ndarray]

_REWEIGHTING_ROUNDS = 8
_FOLD_COUNT = 5
_RIDGE_PENALTY = 0.5


class BiasedModelFit(NamedTuple):
    predictions: np.ndarray
    inverse_weights: np.ndarray
    """Per image, the inverse of its final weight: doubled in each round that misclassified it."""


def fit_biased_model(inputs: np.ndarray, one_hot_labels: np.ndarray) -> BiasedModelFit:
    """Fit a nearest-centroid classifier to `inputs`, halving each error's weight in every round.

    The classifier converges on the easiest feature. This is the Echoes paper's "echo chamber".
    """
    labels = one_hot_labels.argmax(axis=1)
    inverse_weights = np.ones(len(labels), np.float32)
    for _ in range(_REWEIGHTING_ROUNDS):
        sample_weights = one_hot_labels / inverse_weights[:, None]
        means = (sample_weights / sample_weights.sum(axis=0)).T @ inputs
        predictions = (inputs @ means.T - np.square(means).sum(axis=1) / 2).argmax(axis=1)
        inverse_weights[predictions != labels] *= 2
    return BiasedModelFit(predictions, inverse_weights)


def encode_one_hot(values: np.ndarray, value_count: int | None = None) -> np.ndarray:
    """Return `value_count` indicator columns for `values`. The default is `values.max() + 1`."""
    return np.eye(values.max() + 1 if value_count is None else value_count, dtype="float32")[values]


def standardize_columns(features: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
    """Scale each column of `features` to a mean of 0 and a variance of 1 in `rows`."""
    mean, std = features[rows].mean(axis=0), features[rows].std(axis=0)
    return ((features - mean) / np.where(std > 1e-6, std, np.inf)).astype(np.float32)


def compute_group_means(rows: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return the mean of `rows` per index in `groups`, with zeros for an empty group."""
    from scipy.sparse import csr_array

    entries = np.ones(len(groups), rows.dtype), (groups, np.arange(len(groups)))
    sums = csr_array(entries, (group_count, len(groups))) @ rows
    return sums / np.maximum(np.bincount(groups, minlength=group_count), 1)[:, None]


def predict_out_of_fold(inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return class scores for each row of `inputs`, from `fit_ridge` on the other folds."""
    weights, targets = weights / weights.sum(), encode_one_hot(labels)
    folds = [slice(start, None, _FOLD_COUNT) for start in range(_FOLD_COUNT)]
    equations = [_build_normal_equations(inputs[f], targets[f], weights[f]) for f in folds]
    total_gram, total_sums = (sum(terms) for terms in zip(*equations, strict=True))
    scores = np.empty_like(targets)
    for fold, (gram, sums) in zip(folds, equations, strict=True):
        scores[fold] = _solve_ridge(total_gram - gram, total_sums - sums)(inputs[fold])
    return scores


def fit_ridge(inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> ProbeFunction:
    """Fit a ridge classifier with sample `weights`. Return a function from inputs to scores."""
    targets = encode_one_hot(labels)
    return _solve_ridge(*_build_normal_equations(inputs, targets, weights / weights.sum()))


def _build_normal_equations(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return XᵀWX and XᵀWY, where X is `inputs` with an intercept column, and Y is `targets`."""
    design_matrix = np.hstack([inputs, np.ones((len(inputs), 1), np.float32)])
    weighted = design_matrix.T * weights.astype(np.float32)
    return (weighted @ design_matrix).astype(np.float64), (weighted @ targets).astype(np.float64)


def _solve_ridge(gram: np.ndarray, sums: np.ndarray) -> ProbeFunction:
    penalty = np.diag([*[_RIDGE_PENALTY] * (len(gram) - 1), 1e-6])
    coefficients = np.linalg.solve(gram + penalty, sums)
    return lambda inputs: inputs @ coefficients[:-1] + coefficients[-1]


def regress_out(inputs: np.ndarray, design_matrix: np.ndarray, class_count: int) -> np.ndarray:
    """Subtract from `inputs` the linear effects of the attribute columns of `design_matrix`.

    Its first `class_count` columns are class indicators, whose effects are fitted but retained.
    """
    gram = design_matrix.T.astype(np.float64) @ design_matrix
    design_matrix = design_matrix.astype(inputs.dtype)
    effects = np.linalg.solve(gram + 0.1 * np.eye(len(gram)), design_matrix.T @ inputs)
    return inputs - design_matrix[:, class_count:] @ effects[class_count:].astype(inputs.dtype)


def compute_margins(scores: np.ndarray) -> np.ndarray:
    """Return the highest minus the second-highest value in each row of `scores`."""
    return np.ptp(np.sort(scores)[:, -2:], axis=1)
