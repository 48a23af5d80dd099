"""Counterfactual pairs: training images, and copies transformed to the other attribute value."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.metrics.groups import interleave_groups
from trainer.shortcuts.detectors import Candidate, SearchData
from trainer.shortcuts.linear import encode_one_hot
from trainer.utils.parallel import map_with_prefetch


@dataclass(frozen=True)
class Counterfactuals:
    rows: np.ndarray
    """The originals' rows in the training split."""
    embeddings: np.ndarray
    """The transformed copies' embeddings."""

    @classmethod
    def make_empty(cls, data: SearchData) -> Self:
        return cls(np.empty(0, int), np.empty((0, data.embeddings.shape[1]), np.float32))


def list_transformable_rows(data: SearchData, candidate: Candidate) -> np.ndarray:
    """Return the training rows that `candidate` can transform, alternating among the classes."""
    if candidate.transformable_rows is not None:
        return candidate.transformable_rows
    return interleave_groups(data.train_labels)


def make_counterfactuals(data: SearchData, candidate: Candidate, max_count: int) -> Counterfactuals:
    """Transform and embed the first `max_count` training images that `candidate` can transform."""
    transform, rows = (
        candidate.make_counterfactual,
        list_transformable_rows(data, candidate).tolist(),
    )
    assert data.images is not None and transform is not None
    transform(rows[0])  # Initialise its cached properties before the threads share them.
    crops: dict[int, np.ndarray] = {}
    for row, crop in zip(rows, map_with_prefetch(transform, rows), strict=True):
        if crop is not None:
            crops[row] = crop
        if len(crops) == max_count:
            break
    if not crops:
        return Counterfactuals.make_empty(data)
    return Counterfactuals(np.array(list(crops)), data.images.embed(crops.values()))


def compute_cosine_similarity(
    data: SearchData, candidate: Candidate, pairs: Counterfactuals
) -> float:
    """Return the whitened cosine between the embedding shift in `pairs` and `candidate`'s effect.

    It is low if the attribute comes with other content, as green comes with a forest. The norms
    are inner products of estimates from two halves of the data, so sampling errors cancel.
    """
    if len(pairs.rows) < 4:
        return 0
    # A binary attribute is one regressor from -1 to 1, and any other has an indicator per value.
    coding = np.array([[-1], [1]]) if candidate.value_count == 2 else np.eye(candidate.value_count)
    regressors = coding[candidate.attribute_values]
    changes = (coding[candidate.counterfactual_values] - regressors)[pairs.rows]
    if candidate.is_continuous:
        regressors = candidate.attribute_score[:, None]
    inputs, classes = data.train_embeddings, encode_one_hot(data.train_labels)
    design_matrix = np.hstack([classes, regressors[data.train]])
    # With few conflicting images, this penalty assigns the class difference to the attribute.
    class_penalty = 1 if candidate.is_continuous else 10
    penalty = np.diag([class_penalty] * classes.shape[1] + [1e-6] * coding.shape[1])

    def fit_effects(rows: slice) -> np.ndarray:
        subset = design_matrix[rows]
        return np.linalg.solve(subset.T @ subset + penalty, subset.T @ inputs[rows])

    residuals = inputs - design_matrix @ fit_effects(slice(None))
    covariance = residuals.T @ residuals / len(residuals)
    precision = np.linalg.inv(covariance + 0.3 * np.eye(len(covariance)))
    shifts = pairs.embeddings - inputs[pairs.rows]
    # The rows of `pairs` alternate among the classes, so their halves are contiguous.
    halves = np.array_split(np.arange(len(shifts)), 2)
    transform_effects = np.array([changes[half].T @ shifts[half] / len(half) for half in halves])
    scatter = changes.T @ changes / len(changes)
    attribute_effects = np.array(
        [scatter @ fit_effects(slice(start, None, 2))[classes.shape[1] :] for start in (0, 1)]
    )

    def compute_inner_product(first: np.ndarray, second: np.ndarray) -> float:
        return float((first @ precision * second).sum())

    squared_norms = [
        compute_inner_product(*pair) for pair in (transform_effects, attribute_effects)
    ]
    if min(squared_norms) <= 0:
        return 0
    inner_product = compute_inner_product(transform_effects.mean(0), attribute_effects.mean(0))
    return float(min(inner_product / np.prod(squared_norms) ** 0.5, 1))
