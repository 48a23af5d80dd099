"""Accuracy by group, bias gaps, equal odds and Counter@P."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import mean
from typing import Self

import numpy as np
from pydantic import BaseModel

from trainer.metrics import groups, pooling
from trainer.metrics.counts import GroupCounts
from trainer.metrics.groups import UNKNOWN, Attribute, compute_group_indices
from trainer.metrics.intervals import (
    Interval,
    compute_rate_interval,
    compute_rates,
    estimate_metric,
    estimate_minimum,
)
from trainer.metrics.scores import Scores
from trainer.metrics.worst_cases import compute_worst_cases
from trainer.utils.data_issues import DataIssue


class Group(BaseModel):
    name: str
    label: str
    bias: dict[str, str]
    count: int
    accuracy: float | None
    interval: Interval | None

    @property
    def correct_count(self) -> int:
        return round((self.accuracy or 0) * self.count)


class PooledGroup(BaseModel):
    """The least accurate of the groups and unions of groups that have enough images."""

    name: str
    group_indices: list[int]
    """Its members in `Metrics.groups`."""
    count: int
    accuracy: float
    interval: Interval
    """For the minimum over all those groups and unions."""
    is_partial: bool
    """Whether some images are in a class or a union that is still too small to be measured."""


class Metrics(BaseModel):
    """What `evaluate` and `audit` return. Rates are fractions of 1, or None if not measured."""

    count: int
    """The number of images that have a prediction."""
    ungrouped: int
    """Images that lack a bias label: they count in `accuracy` but in no group."""
    unanswered: int = 0
    """Images with no prediction, such as those with no face. They enter no metric."""
    untested: list[str] = []
    """The groups with no images. Every group metric omits them."""
    threshold: float | None = None
    accuracy: float
    """The mean over all images."""
    average_group_accuracy: float | None
    """The unweighted mean over groups."""
    worst_group_accuracy: float | None
    """The minimum over groups. None if there are no bias labels and no search ran."""
    worst_group: str | None
    """The name of the group with that minimum."""
    worst_pooled_group: PooledGroup | None = None
    """The headline of reports and pages: the lowest accuracy that 10 images or more support. For
    each bias, a smaller group is pooled by class and value, then by class and whether it conflicts,
    and then over all classes. None, shown as "too few images", if even the pools are too small."""
    worst_class_accuracy: float | None = None
    """The lowest accuracy of any class. Formats 1 to 3 lack it."""
    bias_gaps: dict[str, float | None]
    """Per bias, the absolute change in accuracy when it alone conflicts with the class (Equation 10
    of the Echoes paper). The classes are averaged first, so opposite gaps cancel."""
    average_bias_gap: float | None
    """The mean of `bias_gaps`."""
    equal_odds: dict[str, float | None]
    """Per bias, the mean over classes of the largest difference in accuracy between its values."""
    counter_p: dict[str, float | None]
    """Counter@P: per bias, the mean change in probability when an image's proxy is swapped."""
    flip_rate: dict[str, float | None]
    """Per bias, the fraction of those swaps that change the predicted class."""
    groups: list[Group]
    """Each group's `name`, `count`, `accuracy` and `interval`."""
    classes: list[Group] = []
    """One per class, ungrouped images included. Formats 1 to 3 lack it."""
    intervals: dict[str, Interval]
    """95% intervals by metric name, such as "worst_group_accuracy" or "equal_odds/Male"."""
    worst_cases: dict[str, float] = {}
    """The bounds that limits are checked against, under the same names."""
    data_issues: list[DataIssue] = []

    def __repr__(self) -> str:
        names = "accuracy", "average_group_accuracy", "worst_group_accuracy"
        rates = [f"{name}={rate:.3f}" for name, rate in self if name in names and rate is not None]
        return f"Metrics(count={self.count}, {', '.join(rates)}, worst_group={self.worst_group!r})"

    @property
    def has_biases(self) -> bool:
        return any(group.bias for group in self.groups)


def compute_metrics(
    scores: Scores,
    target: Attribute,
    biases: Sequence[Attribute],
    train_counts: np.ndarray,
    was_searched: bool = False,
) -> Metrics:
    """Compute the metrics of the answered rows of `scores`, by `target` and `biases`.

    With no `biases`, the classes count as the groups only if `was_searched` is true.
    """
    unanswered_count = int(scores.is_unanswered.sum())
    if unanswered_count:
        scores = scores.take(scores.is_answered)
    shape, is_correct = train_counts.shape, scores.is_correct
    correct, counts = GroupCounts.from_scores(scores, scores.bias_labels, shape)
    by_class = GroupCounts.from_scores(scores, scores.bias_labels[:, :0], shape[:1])
    table = _make_group_rows(target, biases, correct, counts)

    # Keyed like `Metrics.intervals`. An unknown value is NaN.
    estimates = {
        "average_group_accuracy": estimate_metric(_average_rates, correct, counts),
        "worst_class_accuracy": estimate_minimum(*by_class),
    }
    worst_name = None
    if (biases or was_searched) and counts.any():
        estimates["worst_group_accuracy"] = estimate_minimum(correct, counts)
        worst_name = table[int(np.nanargmin(compute_rates(correct, counts)))].name
    estimates |= _estimate_bias_metrics(scores, biases, correct, counts, train_counts)
    values = {key: value for key, (value, _) in estimates.items() if not math.isnan(value)}

    def get_by_bias(metric: str) -> dict[str, float | None]:
        keys = {bias.name: f"{metric}/{bias.name}" for bias in biases}
        return {name: values.get(key) for name, key in keys.items() if key in estimates}

    accuracy_interval = compute_rate_interval(is_correct.sum(), len(is_correct))
    return Metrics(
        count=len(is_correct),
        ungrouped=len(is_correct) - int(counts.sum()),
        unanswered=unanswered_count,
        untested=[group.name for group in table if not group.count],
        threshold=scores.threshold,
        accuracy=float(is_correct.sum() / max(len(is_correct), 1)),
        average_group_accuracy=values.get("average_group_accuracy"),
        worst_group_accuracy=values.get("worst_group_accuracy"),
        worst_group=worst_name,
        worst_pooled_group=find_worst_pool(target, biases, correct, counts, train_counts),
        worst_class_accuracy=values.get("worst_class_accuracy"),
        bias_gaps=get_by_bias("bias_gaps"),
        average_bias_gap=values.get("average_bias_gap"),
        equal_odds=get_by_bias("equal_odds"),
        counter_p=get_by_bias("counter_p"),
        flip_rate=get_by_bias("flip_rate"),
        groups=table,
        classes=_make_group_rows(target, (), *by_class),
        intervals={"accuracy": accuracy_interval} | {key: estimates[key][1] for key in values},
        worst_cases=compute_worst_cases((correct, counts), by_class, biases, train_counts),
    )


def _estimate_bias_metrics(
    scores: Scores,
    biases: Sequence[Attribute],
    correct: np.ndarray,
    counts: np.ndarray,
    train_counts: np.ndarray,
) -> dict[str, tuple[float, Interval]]:
    """Return the gaps, equal odds and swap effects of `biases`, keyed like `Metrics.intervals`."""
    # Without training counts the aligned groups are unknown, and so are the gaps.
    gap_counts = counts if train_counts.any() else np.zeros_like(counts)

    def estimate_gap(*bias_indices: int) -> tuple[float, Interval]:
        metric = partial(_compute_bias_gap, train_counts=train_counts, bias_indices=bias_indices)
        return estimate_metric(metric, correct, gap_counts)

    estimates = {}
    for index, bias in enumerate(biases):
        estimates[f"bias_gaps/{bias.name}"] = estimate_gap(index)
        shape = len(counts), counts.shape[1 + index]
        by_value = GroupCounts.from_scores(scores, scores.bias_labels[:, [index]], shape)
        estimates[f"equal_odds/{bias.name}"] = estimate_metric(_compute_equal_odds, *by_value)
        for name, swaps in (("counter_p", scores.swap_shifts), ("flip_rate", scores.swap_flips)):
            if swaps.shape[1]:
                effects = swaps[scores.bias_labels[:, index] != UNKNOWN, index]
                interval = compute_rate_interval(effects.sum(), len(effects))
                estimates[f"{name}/{bias.name}"] = float(_compute_nan_mean(effects)), interval
    if biases:
        estimates["average_bias_gap"] = estimate_gap(*range(len(biases)))
    return estimates


def find_worst_pool(
    target: Attribute,
    biases: Sequence[Attribute],
    correct: np.ndarray,
    counts: np.ndarray,
    train_counts: np.ndarray,
) -> PooledGroup | None:
    """Return the least accurate measurable pool of the group tables `correct` and `counts`."""
    pools = pooling.select_measurable_pools([correct], counts, train_counts)
    if not pools:
        return None
    class_counts = counts.reshape(len(counts), -1).sum(axis=1)
    pool_sizes = pooling.sum_by_pool(counts, pooling.pool_groups(counts, train_counts))
    correct, counts = pooling.sum_by_pool(correct, pools), pooling.sum_by_pool(counts, pools)
    index = int(np.argmin(correct / counts))
    accuracy, interval = estimate_minimum(correct, counts)
    return PooledGroup(
        name=pooling.get_pool_name(pools[index], target, biases),
        group_indices=pools[index].group_indices.tolist(),
        count=int(counts[index]),
        accuracy=accuracy,
        interval=interval,
        is_partial=bool(min(*pool_sizes, *class_counts) < pooling.MIN_POOL_SIZE),
    )


def average_ignoring_none(values: Iterable[float | None]) -> float | None:
    numbers = [value for value in values if value is not None]
    return mean(numbers) if numbers else None


def _make_group_rows(
    target: Attribute, biases: Sequence[Attribute], correct: np.ndarray, counts: np.ndarray
) -> list[Group]:
    return [
        Group(
            name=groups.format_group_name((target, *biases), group),
            label=target.values[group[0]],
            bias={bias.name: bias.values[i] for bias, i in zip(biases, group[1:], strict=True)},
            count=int(count),
            accuracy=float(correct[group] / count) if count else None,
            interval=compute_rate_interval(correct[group], count) if count else None,
        )
        for group, count in np.ndenumerate(counts)
    ]


def _average_rates(rates: np.ndarray) -> np.ndarray:
    """Return the mean of each table in the stack `rates`, in which empty groups are NaN."""
    return _compute_nan_mean(rates.reshape(len(rates), -1))


def _compute_equal_odds(rates: np.ndarray) -> np.ndarray:
    """Return, per class-by-value table in `rates`, the mean over classes of the rates' range."""
    ranges = np.fmax.reduce(rates, axis=2) - np.fmin.reduce(rates, axis=2)
    return _compute_nan_mean(np.where((~np.isnan(rates)).sum(axis=2) > 1, ranges, np.nan))


def _compute_bias_gap(
    rates: np.ndarray, train_counts: np.ndarray, bias_indices: Sequence[int]
) -> np.ndarray:
    """Return, per table in `rates`, the mean aligned-conflicting gap of the given biases."""
    # Reduce each bias axis to (aligned, conflicting).
    for index in range(train_counts.ndim - 1):
        rates = np.moveaxis(rates, (1, 2 + index), (-2, -1))
        aligned_values = groups.find_aligned_values(train_counts, index)
        mask = np.arange(rates.shape[-1]) == aligned_values[:, None]
        means = [_compute_nan_mean(np.where(subset, rates, np.nan)) for subset in (mask, ~mask)]
        rates = np.moveaxis(np.stack(means, axis=-1), (-2, -1), (1, 2 + index))
    differences = [rates.take(0, axis=2 + i) - rates.take(1, axis=2 + i) for i in bias_indices]
    gaps = [_average_rates(np.abs(_compute_nan_mean(table, axis=1))) for table in differences]
    return _compute_nan_mean(np.stack(gaps, axis=-1))


def _compute_nan_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return `np.nanmean(values, axis)`, without a warning for an empty slice."""
    return compute_rates(np.nansum(values, axis=axis), (~np.isnan(values)).sum(axis=axis))


@dataclass(frozen=True)
class Assessment:
    target: Attribute
    biases: tuple[Attribute, ...]
    train_counts: np.ndarray
    """All zeros when nothing is known of the training data."""
    scores: Scores
    unanswered: int = 0
    """Images that should have been measured, and have no prediction."""
    unlabelled_biases: tuple[str, ...] = ()
    """Biases that should have been measured, and for which no image has a label."""
    was_searched: bool = False
    """Whether a shortcut search ran on the training data. If it found nothing, `biases` is empty
    and the classes are the groups. With neither a search nor `biases`, the groups are unknown."""
    data_issues: tuple[DataIssue, ...] = ()

    @cached_property
    def metrics(self) -> Metrics:
        metrics = compute_metrics(
            self.scores, self.target, self.biases, self.train_counts, self.was_searched
        )
        metrics.unanswered += self.unanswered
        metrics.data_issues = list(self.data_issues)
        metrics.untested += [f"every group by {name}" for name in self.unlabelled_biases]
        return metrics

    def apply_threshold(self, threshold: float | None) -> Self:
        return replace(self, scores=self.scores.apply_threshold(threshold))

    def remove_threshold(self) -> Self:
        """Return the assessment in which each prediction is the likeliest class."""
        if self.scores.threshold is None:
            return self
        return replace(self, scores=replace(self.scores, threshold=None))

    def get_group_indices(self, group: int) -> np.ndarray:
        """Return the rows of the flat index `group`: errors first, the most confident first."""
        scores = self.scores
        indices = compute_group_indices(scores.labels, scores.bias_labels, self.train_counts.shape)
        rows = np.flatnonzero((indices == group) & scores.is_answered)
        label_probabilities = scores.probabilities[rows, scores.labels[rows]]
        return rows[np.lexsort((label_probabilities, scores.is_correct[rows]))]
