"""95% intervals for rates, and for metrics of the rates of independent groups."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

Interval = tuple[float, float]

TAIL_PROBABILITY = 0.025
_DRAW_COUNT = 2000


def compute_clopper_pearson(
    successes: ArrayLike, counts: ArrayLike, tail: float = TAIL_PROBABILITY
) -> tuple[np.ndarray, np.ndarray]:
    """Return exact lower and upper bounds on `successes / counts`. A count of 0 gives 0 and 1."""
    successes = np.asarray(successes, float)
    failures = np.asarray(counts, float) - successes
    lower = np.where(successes > 0, betaincinv(successes, failures + 1, tail), 0)
    return lower, np.where(failures > 0, betaincinv(successes + 1, failures, 1 - tail), 1)


def compute_rate_interval(successes: ArrayLike, count: ArrayLike) -> Interval:
    """Return the interval of `successes / count`. `successes` may be a sum of values in [0, 1]."""
    lower, upper = compute_clopper_pearson(successes, count)
    return float(lower), float(upper)


def compute_rates(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `totals / counts`, with NaN where a count is 0."""
    return np.where(counts > 0, totals / np.maximum(counts, 1), np.nan)


def compute_minimum_bounds(correct: np.ndarray, counts: np.ndarray) -> tuple[float, np.ndarray]:
    """Return a lower bound on the minimum of `correct / counts`, and each rate's upper bound.

    Any group may be the worst by chance, so the upper bounds are Bonferroni-corrected.
    """
    lower = compute_clopper_pearson(correct, counts)[0]
    upper = compute_clopper_pearson(correct, counts, TAIL_PROBABILITY / np.count_nonzero(counts))[1]
    return float(lower[counts > 0].min()), upper


def estimate_minimum(correct: np.ndarray, counts: np.ndarray) -> tuple[float, Interval]:
    """Return the lowest of the rates `correct / counts` and its interval. NaN with no counts."""
    if not counts.any():
        return np.nan, (0, 1)
    lower, upper = compute_minimum_bounds(correct, counts)
    return float(np.nanmin(compute_rates(correct, counts))), (lower, float(upper.min()))


def estimate_metric(
    metric: Callable[[np.ndarray], np.ndarray], correct: np.ndarray, counts: np.ndarray
) -> tuple[float, Interval]:
    """Return `metric` of the rates `correct / counts`, and its interval.

    `metric` maps a stack of rate tables to a mean or a gap each. Its error is at most the metric of
    the rates' errors, so the interval can cover a true gap of 0, which a bootstrap's never does.
    """
    estimate = float(metric(compute_rates(correct, counts)[None])[0])
    # Laplace smoothing keeps the variance of a perfect group above 0.
    smoothed = (correct + 1) / (counts + 2)
    # The continuity correction is half an image at two standard deviations.
    correction = compute_rates(np.array(0.25), counts)
    standard_errors = np.sqrt(compute_rates(smoothed * (1 - smoothed), counts)) + correction
    draws = np.random.default_rng(0).standard_normal((_DRAW_COUNT, *counts.shape))
    errors = np.asfortranarray(draws * standard_errors)  # NumPy is slow along a short last axis.
    half_width = float(np.quantile(np.abs(metric(errors)), 0.95))
    return estimate, (max(estimate - half_width, 0), min(estimate + half_width, 1))
