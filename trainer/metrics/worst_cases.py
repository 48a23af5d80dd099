"""Bounds on the group metrics that hold wherever the ungrouped images belong."""

from collections.abc import Sequence

import numpy as np

from trainer.metrics import groups
from trainer.metrics.groups import Attribute
from trainer.metrics.intervals import compute_rates


def compute_worst_cases(
    by_group: tuple[np.ndarray, np.ndarray],
    by_class: tuple[np.ndarray, np.ndarray],
    biases: Sequence[Attribute],
    train_counts: np.ndarray,
) -> dict[str, float]:
    """Return a pessimistic bound on each metric, keyed like `Metrics.intervals`.

    A group's accuracy is lowest if it gets all the misclassified ungrouped images of its class, and
    highest if it gets all the correct ones. The bound on a bias gap averages absolute differences,
    so that opposite gaps do not cancel. The result is empty if a group has no images.

    Args:
        by_group: the group tables of correct predictions and of images.
        by_class: the same per class, ungrouped images included.
        biases: one per axis of the group tables, after the first.
        train_counts: the group table of training images.
    """
    correct, counts = by_group
    if not (biases and counts.all()):
        return {}
    bias_axes = tuple(range(1, counts.ndim))
    ungrouped_correct = by_class[0] - correct.sum(axis=bias_axes)
    ungrouped_errors = by_class[1] - counts.sum(axis=bias_axes) - ungrouped_correct

    def compute_bounds(correct: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Transposing puts the class axis last, where it broadcasts.
        lower = compute_rates(correct.T, counts.T + ungrouped_errors)
        return lower.T, compute_rates(correct.T + ungrouped_correct, counts.T + ungrouped_correct).T

    lower, upper = compute_bounds(correct, counts)
    worst_cases = {"worst_group_accuracy": lower.min(), "average_group_accuracy": lower.mean()}
    for index, bias in enumerate(biases):
        if len(bias.values) < 2:
            continue
        low, high = compute_bounds(*(groups.get_pair_counts(table, index) for table in by_group))
        spreads = high[:, :, None] - low[:, None, :]
        is_distinct = ~np.eye(len(bias.values), dtype=bool)
        worst_cases[f"equal_odds/{bias.name}"] = spreads[:, is_distinct].max(axis=1).mean()

        aligned_values = groups.find_aligned_values(train_counts, index)
        is_aligned = np.arange(len(bias.values)) == aligned_values[:, None]
        low, high = (np.moveaxis(bound, 1 + index, 1) for bound in (lower, upper))
        gaps = np.maximum(high[is_aligned][:, None] - low, high - low[is_aligned][:, None])
        if train_counts.any():
            worst_cases[f"bias_gaps/{bias.name}"] = gaps[~is_aligned].mean()
    return {name: float(value) for name, value in worst_cases.items()}
