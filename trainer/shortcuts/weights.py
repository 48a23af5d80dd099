"""Sample weights that remove the correlation between attributes and the class."""

from collections.abc import Iterable

import numpy as np
from scipy.special import log_softmax

from trainer.metrics.groups import find_conflicting_rows

_RAKING_PASSES = 3
# An image in a smaller group is weighted as if its group had this size.
_MIN_GROUP_SIZE = 10
_OVERBALANCING_FACTOR = 2
# Relative to a uniform distribution. Without any conflict, an infinite offset would stop training.
_MIN_LIKELIHOOD = 0.1
# Between these fractions of conflicting images, the cap on the residual weights falls to 1.
_CONFLICT_FRACTION_RANGE = (0.12, 0.22)


def compute_balancing_weights(
    labels: np.ndarray, attributes: Iterable[np.ndarray], confidence: np.ndarray | float = 1
) -> np.ndarray:
    """Return weights that give the values of each of `attributes` equal totals within each class.

    The weights start at `confidence` and are raked one attribute at a time, because a joint table
    would put huge weights on its smallest groups.
    """
    weights = confidence = np.ones(len(labels)) * confidence + 1e-9
    for values in list(attributes) * _RAKING_PASSES:
        groups = labels * (values.max() + 1) + values
        totals = np.minimum(np.bincount(groups, confidence) / _MIN_GROUP_SIZE, 1)
        weights = weights * totals[groups] / np.bincount(groups, weights)[groups]
    return _normalize_by_class(weights, labels)


def compute_overbalancing_weights(
    labels: np.ndarray,
    attributes: np.ndarray,
    first_weights: np.ndarray,
    residual_weights: np.ndarray,
    confidence: np.ndarray,
) -> np.ndarray:
    """Return weights that favour conflicting images beyond balance, to cover undetected shortcuts.

    `attributes` has a row of values per shortcut. `first_weights` are the first shortcut's inverse
    weights, and `residual_weights` those of a biased model with all shortcuts regressed out.
    """
    weights = compute_balancing_weights(labels, attributes, confidence)
    conflict_rate = max(float(np.average(first_weights > 1, weights=confidence)), 1 / len(labels))
    cap = max(_OVERBALANCING_FACTOR * (1 - conflict_rate) ** 2 / conflict_rate, 1)
    weights = np.maximum(weights / np.median(weights), confidence * np.minimum(first_weights, cap))
    for values in attributes[1:]:
        weights[find_conflicting_rows(labels, values, values.max() + 1)] *= _OVERBALANCING_FACTOR
    # Under a mild correlation, the residual model mostly learns the class itself.
    residual_cap = np.interp(conflict_rate, _CONFLICT_FRACTION_RANGE, (_OVERBALANCING_FACTOR, 1))
    return _normalize_by_class(weights * np.minimum(residual_weights, residual_cap), labels)


def compute_offsets(
    labels: np.ndarray, values: np.ndarray, weights: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the naive Bayes log-probabilities of the classes for each distinct row of `values`.

    `values` has a column per attribute, and the rows count by their `weights`. The second result is
    each row's index into the first.
    """
    combinations, domains = np.unique(values, axis=0, return_inverse=True)
    totals = np.bincount(labels, weights, class_count) + 1e-9
    logits = np.tile(np.log(totals), (len(combinations), 1))
    for column, distinct in zip(values.T, combinations.T, strict=True):
        table = np.zeros((column.max() + 1, class_count))
        np.add.at(table, (column, labels), weights)
        logits += np.log((table / totals).clip(min=_MIN_LIKELIHOOD / len(table)))[distinct]
    return log_softmax(logits, axis=1), domains


def _normalize_by_class(weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rescale `weights` to the same total in every class, and to a mean of 1."""
    fractions = weights / np.bincount(labels, weights)[labels]
    return fractions / fractions.mean()
