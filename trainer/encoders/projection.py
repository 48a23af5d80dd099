"""Reducing embeddings to their principal components."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trainer.encoders.base import GRID, EmbeddingLayout

# Features are scaled to this total variance, so that one weight decay suits every task.
TOTAL_VARIANCE = 384
_MAX_ROW_COUNT, _CHUNK_SIZE = 10_000, 4096
_EARLIER_BLOCK_WEIGHT = 0.7


@dataclass(frozen=True)
class Projection:
    """An affine map from embeddings to features, which the export folds into the first layer."""

    mean: np.ndarray
    matrix: np.ndarray

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        chunks = np.split(embeddings, range(_CHUNK_SIZE, len(embeddings), _CHUNK_SIZE))
        return np.concatenate([(c.astype(np.float32) - self.mean) @ self.matrix for c in chunks])


def fit_with_settings(
    embeddings: np.ndarray, layout: EmbeddingLayout, settings: Mapping[str, float], seed: int
) -> Projection:
    """Fit the projection that the `settings` "components" and "edge_weight" describe."""
    weights = _compute_column_weights(layout, settings["edge_weight"])
    return fit_projection(embeddings, int(settings["components"]), seed, weights)


def _compute_column_weights(layout: EmbeddingLayout, edge_weight: float) -> np.ndarray:
    """Return a weight per column of `layout`, which is `edge_weight` for the outer grid cells."""
    weights = np.ones((1, layout.width), np.float32)
    pooled, patches = layout.split(weights)
    # Subjects are mostly in the centre cell, and shortcuts in the cells around it.
    patches[:, :, np.arange(GRID**2) != GRID**2 // 2] = edge_weight
    pooled[:, :-1] *= _EARLIER_BLOCK_WEIGHT
    patches[:, :-1] *= _EARLIER_BLOCK_WEIGHT
    return weights[0]


def fit_projection(
    embeddings: np.ndarray, count: int, seed: int = 0, column_weights: np.ndarray | float = 1
) -> Projection:
    """Fit a randomised PCA with up to `count` components to the standardised `embeddings`.

    The standardised columns are multiplied by `column_weights` first.
    """
    from sklearn.utils.extmath import randomized_svd

    rows = np.random.default_rng(seed).permutation(len(embeddings))[:_MAX_ROW_COUNT]
    sample = embeddings[rows].astype(np.float32)
    mean, scale = sample.mean(axis=0), column_weights / sample.std(axis=0).clip(min=1e-3)
    sample -= mean
    sample *= scale
    _, singular_values, directions = randomized_svd(
        sample,
        count,
        n_oversamples=16,
        n_iter=2,
        power_iteration_normalizer="LU",
        random_state=seed,
    )
    variance = max(np.square(singular_values).sum() / len(sample), 1e-6)
    matrix = scale[:, None] * directions.T * np.sqrt(TOTAL_VARIANCE / variance)
    return Projection(mean, np.ascontiguousarray(matrix, np.float32))
