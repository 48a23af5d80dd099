"""Out-of-distribution (OOD) detection from a model's own embeddings.

An image is OOD if either of two scores exceeds its limit:

- The residual is the part of its embedding outside the training images' principal components. It
  detects content that the training images lack.
- The subject distance is the cosine distance from its nearest grid cell to the centroid of the
  training images' center cells. It detects the absence of content that they all have. An empty
  background has a low residual, because the principal components include the backgrounds.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from trainer.encoders.base import GRID, EmbeddingLayout
from trainer.metrics.scores import ArrayRecord

MAX_IMAGES = 2000

_MAX_COMPONENTS = 64
_HOLDOUT_STRIDE = 5
_INLIER_QUANTILE = 0.99
_MIN_LIMIT_RATIO = 1.25
# Each limit's position between the inlier quantile (0) and the score of blank images (1).
_RESIDUAL_MARGIN, _SUBJECT_MARGIN = 1 / 2, 1 / 3
_CENTER_CELL = GRID**2 // 2


@dataclass(frozen=True)
class OodDetector(ArrayRecord):
    columns: np.ndarray
    """The residual's embedding columns. `starts` splits them into separately normalized parts."""
    starts: np.ndarray
    mean: np.ndarray
    components: np.ndarray
    limit: np.ndarray
    cell_columns: np.ndarray = field(default_factory=lambda: np.empty((0, 0), int))
    """The embedding columns of each grid cell. Empty in format 3, and without patch features."""
    subject_centroid: np.ndarray = field(default_factory=lambda: np.empty(0))
    subject_limit: np.ndarray = field(default_factory=lambda: np.array(np.inf))

    def compute_residuals(self, embeddings: np.ndarray) -> np.ndarray:
        centered = _select_features(embeddings, self.columns, self.starts) - self.mean
        projected = centered @ self.components.astype(np.float32)
        return np.square(centered).sum(axis=1) - np.square(projected).sum(axis=1)

    def compute_subject_distances(self, embeddings: np.ndarray) -> np.ndarray:
        similarities = _normalize(embeddings[:, self.cell_columns]) @ self.subject_centroid
        return 1 - similarities.max(axis=1, initial=-1)

    def is_ood(self, embeddings: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the rows of `embeddings` that are OOD."""
        residuals = _map_batches(self.compute_residuals, embeddings)
        distances = _map_batches(self.compute_subject_distances, embeddings)
        return (residuals > self.limit) | (distances > self.subject_limit)


def fit_detector(
    embeddings: np.ndarray,
    blank_embeddings: np.ndarray,
    layout: EmbeddingLayout,
    labels: np.ndarray | None = None,
) -> OodDetector:
    """Fit a detector on the last block's features.

    Args:
        embeddings: of the training images, in random order.
        blank_embeddings: of `make_blank_images`.
        layout: the columns of both.
        labels: the class of each row of `embeddings`. The subject limit covers every class,
            however rare, so the subject distance is unused without `labels`.
    """
    pooled, cells = (array[0, -1] for array in layout.split(np.arange(layout.width)[None]))
    columns = np.concatenate([pooled, cells[_CENTER_CELL]])
    starts = np.array([layout.pooled] if layout.patch else [], int)
    sample = embeddings[:MAX_IMAGES]
    is_held_out = np.arange(len(sample)) % _HOLDOUT_STRIDE == 0
    features = _select_features(sample[~is_held_out], columns, starts)
    mean = features.mean(axis=0)
    component_count = min(_MAX_COMPONENTS, min(features.shape) // 4 + 1)
    components = np.linalg.eigh((features - mean).T @ (features - mean))[1][:, -component_count:]
    detector = OodDetector(columns, starts, mean, components.astype(np.float16), np.array(0))
    inlier_score = np.quantile(detector.compute_residuals(sample[is_held_out]), _INLIER_QUANTILE)
    blank_scores = detector.compute_residuals(blank_embeddings)
    detector = replace(detector, limit=_compute_limit(inlier_score, blank_scores, _RESIDUAL_MARGIN))
    if labels is None or not layout.patch:
        return detector

    centroid = _normalize(_normalize(sample[:, cells[_CENTER_CELL]]).mean(axis=0))
    detector = replace(detector, cell_columns=cells, subject_centroid=centroid)
    distances = _map_batches(detector.compute_subject_distances, embeddings)
    inlier_score = max(
        np.quantile(distances[labels == label], _INLIER_QUANTILE) for label in np.unique(labels)
    )
    blank_scores = detector.compute_subject_distances(blank_embeddings)
    return replace(
        detector, subject_limit=_compute_limit(inlier_score, blank_scores, _SUBJECT_MARGIN)
    )


def make_blank_images(size: int) -> np.ndarray:
    """Return a white, a gray, a black and a noise image of `size` by `size` pixels."""
    plain = [np.full((size, size, 3), level, np.uint8) for level in (255, 128, 0)]
    return np.stack([*plain, np.random.default_rng(0).integers(0, 256, plain[0].shape, np.uint8)])


def _compute_limit(inlier_score: float, blank_scores: np.ndarray, margin: float) -> np.ndarray:
    """Interpolate from `inlier_score` to the median of `blank_scores` by the fraction `margin`.

    A limit at `inlier_score` itself would flag another camera's images, and rare groups first.
    """
    limit = inlier_score + margin * (np.median(blank_scores) - inlier_score)
    return np.array(max(limit, _MIN_LIMIT_RATIO * inlier_score))


def _map_batches(score: Callable[[np.ndarray], np.ndarray], embeddings: np.ndarray) -> np.ndarray:
    batches = np.split(embeddings, range(MAX_IMAGES, len(embeddings), MAX_IMAGES))
    return np.concatenate([score(batch) for batch in batches])


def _normalize(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)


def _select_features(embeddings: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> np.ndarray:
    blocks = np.split(embeddings[:, columns], starts, axis=1)
    return np.hstack([_normalize(block) for block in blocks]) / len(blocks) ** 0.5
