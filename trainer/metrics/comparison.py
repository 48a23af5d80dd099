"""Comparing two models on the same images."""

from dataclasses import dataclass

import numpy as np

from trainer.metrics import intervals, pooling
from trainer.metrics.groups import count_groups
from trainer.metrics.intervals import Interval
from trainer.metrics.measures import Assessment


@dataclass(frozen=True)
class Gain:
    worst_group: float
    """The difference between two models' lowest accuracies, with small groups pooled."""
    interval: Interval
    excludes_thresholds: bool = False
    """Whether either model has a threshold, which the comparison did not apply."""

    @property
    def is_clear(self) -> bool:
        return self.interval[0] > 0

    @property
    def is_loss(self) -> bool:
        return self.interval[1] < 0

    @property
    def verdict(self) -> str:
        if self.is_clear or self.is_loss:
            verdict = "better than vanilla" if self.is_clear else "worse than vanilla"
        elif self.worst_group < 0:
            verdict = "below vanilla, within the noise"
        else:
            verdict = "not clearly better than vanilla"
        return f"{verdict} (both without thresholds)" if self.excludes_thresholds else verdict


def compute_gain(baseline: Assessment, candidate: Assessment) -> Gain | None:
    """Return the lowest group accuracy of `candidate` minus that of `baseline`, with its interval.

    Both must have the same rows and groups. Returns None if too few images are in groups.
    """
    scores, train_counts = baseline.scores, baseline.train_counts
    if not np.array_equal(scores.labels, candidate.scores.labels):
        return None
    is_answered = scores.is_answered & candidate.scores.is_answered

    def count_by_group(mask: np.ndarray) -> np.ndarray:
        mask = mask & is_answered
        return count_groups(scores.labels[mask], scores.bias_labels[mask], train_counts.shape)

    masks = scores.is_correct, candidate.scores.is_correct
    tables = [count_by_group(mask) for mask in (*masks, np.logical_and(*masks), is_answered)]
    pools = pooling.select_measurable_pools(tables[:2], tables[-1], train_counts)
    if not pools:
        return None
    first, second, both, counts = (pooling.sum_by_pool(table, pools) for table in tables)
    lower = _compute_lower_bound(first, second, both, counts)
    upper = -_compute_lower_bound(second, first, both, counts)
    return Gain(float((second / counts).min() - (first / counts).min()), (lower, upper))


def compute_paired_interval(gained_count: int, lost_count: int, count: int) -> Interval:
    """Return the 95% interval of `(gained_count - lost_count) / count`, for paired outcomes."""
    gained, lost, both, counts = (np.array([n]) for n in (gained_count, lost_count, 0, count))
    lower = _compute_lower_bound(lost, gained, both, counts)
    return lower, -_compute_lower_bound(gained, lost, both, counts)


def _compute_lower_bound(
    first: np.ndarray, second: np.ndarray, both: np.ndarray, counts: np.ndarray
) -> float:
    """Return a 97.5% lower bound on `min(second / counts) - min(first / counts)`.

    `first`, `second` and `both` count the correct predictions per group. The difference equals the
    minimum over i of the maximum over j of (second rate i - first rate j), so only j needs a
    Bonferroni correction. Each term's bound joins two Clopper-Pearson bounds (MOVER).
    """

    def compute_bounds(gained: np.ndarray, lost: np.ndarray, is_paired: bool) -> np.ndarray:
        gain_rate, loss_rate = gained / counts, lost / counts
        tail = intervals.TAIL_PROBABILITY / len(counts)
        gain_margin = gain_rate - intervals.compute_clopper_pearson(gained, counts, tail)[0]
        loss_margin = intervals.compute_clopper_pearson(lost, counts, tail)[1] - loss_rate
        if not is_paired:
            return gain_rate[:, None] - loss_rate - np.hypot(gain_margin[:, None], loss_margin)
        # Two cells of one multinomial distribution are negatively correlated.
        odds = gained * lost / np.maximum((counts - gained) * (counts - lost), 1)
        covariance = np.sqrt(odds) * gain_margin * loss_margin
        return gain_rate - loss_rate - np.sqrt(gain_margin**2 + loss_margin**2 + 2 * covariance)

    bounds = compute_bounds(second, first, is_paired=False)
    # Within one group, only the images on which the models disagree carry information.
    np.fill_diagonal(bounds, compute_bounds(second - both, first - both, is_paired=True))
    return float(bounds.max(axis=1).min())
