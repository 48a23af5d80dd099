"""The bimodality of a score and its correlation with the class.

The k-means, bootstrap and permutation test are faster than scikit-learn's and `scipy.stats`'.
"""

from typing import NamedTuple

import numpy as np

from trainer.metrics.intervals import Interval
from trainer.shortcuts.linear import compute_group_means

_RESAMPLE_COUNT = 200
# Rows are sorted by their pixel hashes, so the first rows are a random sample.
_MAX_RESAMPLED_ROWS = 20_000
_KMEANS_STEPS = 12


class BimodalFit(NamedTuple):
    """The centers of two clusters of a 1-D score."""

    low: float
    high: float
    valley_ratio: float = 1
    """The number of values in the middle third between the centers, over the smaller cluster's."""

    def rescale(self, values: np.ndarray) -> np.ndarray:
        """Map `values` linearly, so that the centers are at -1 and 1."""
        return (2 * values - self.low - self.high) / max(self.high - self.low, 1e-9)


def fit_two_means(values: np.ndarray) -> BimodalFit:
    """Cluster the 1-D array `values` with k-means (k=2).

    The centers start at the means of the 10 lowest and 10 highest values, to keep a rare cluster.
    """
    values = np.sort(values)
    fit = BimodalFit(values[:10].mean(), values[-10:].mean())
    if np.isclose(fit.low, fit.high):
        return fit
    for _ in range(_KMEANS_STEPS):
        low, high = np.split(values, [np.searchsorted(values, (fit.low + fit.high) / 2)])
        fit = BimodalFit(float(low.mean()), float(high.mean()))
    valley_count = np.count_nonzero(np.abs(fit.rescale(values)) < 1 / 3)
    return fit._replace(valley_ratio=(valley_count + 1) / min(len(low), len(high)))


def compute_joint_correlation(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Return the root of the variance-weighted mean of `compute_adjusted_r2`, from 0 to 1."""
    r2 = compute_adjusted_r2(scores, labels, weights)
    return float(np.sqrt(np.average(r2, weights=scores.var(axis=0) + 1e-12)))


def compute_correlation_interval(scores: np.ndarray, labels: np.ndarray) -> Interval:
    """Return a 95% Bayesian bootstrap interval for `compute_joint_correlation(scores, labels)`."""
    scores, labels = _select_resampled_rows(scores, labels)
    rng = np.random.default_rng(0)
    resamples = [
        compute_joint_correlation(scores, labels, rng.exponential(size=len(labels)))
        for _ in range(_RESAMPLE_COUNT)
    ]
    offsets = np.quantile(resamples, (0.025, 0.975)) - np.median(resamples)
    low, high = compute_joint_correlation(scores, labels) + offsets
    return max(float(low), 0), min(float(high), 1)


def is_significant(scores: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether `scores` correlate more with `labels` than with each of 200 permutations."""
    scores, labels = _select_resampled_rows(scores, labels)
    rng = np.random.default_rng(0)
    observed = compute_joint_correlation(scores, labels)
    permutations = (rng.permutation(labels) for _ in range(_RESAMPLE_COUNT))
    return all(compute_joint_correlation(scores, permuted) < observed for permuted in permutations)


def _select_resampled_rows(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first rows, with `scores` in column-major order, in which sums are much faster."""
    return np.asfortranarray(scores[:_MAX_RESAMPLED_ROWS]), labels[:_MAX_RESAMPLED_ROWS]


def compute_class_means(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the float64 mean of the rows of `scores` for each class in `labels`."""
    return compute_group_means(scores.astype(np.float64), labels, labels.max() + 1)


def compute_adjusted_r2(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the adjusted R² of each column of `scores` on `labels`, with sample `weights`."""
    weights = np.ones(len(labels)) if weights is None else weights
    centered = scores - np.average(scores, axis=0, weights=weights)
    totals = np.bincount(labels, weights) + 1e-12
    explained = [(np.bincount(labels, weights * c) ** 2 / totals).sum() for c in centered.T]
    unexplained = 1 - np.array(explained) / (weights @ np.square(centered) + 1e-6)
    return (1 - unexplained * (len(labels) - 1) / max(len(labels) - len(totals), 1)).clip(0, 1)
