"""Subsampling the training split to a skew, to equal class sizes or to a fraction."""

from dataclasses import replace

import numpy as np

from trainer.data.dataset import DataOptions, Dataset
from trainer.metrics.groups import compute_group_indices, count_groups, get_pair_counts
from trainer.utils.errors import EvenhandError


def resample_train(dataset: Dataset, options: DataOptions) -> Dataset:
    """Apply `options.skew`, `options.equal_classes` and `options.fraction` to the train split."""
    seed = options.split_seed
    if options.skew is not None:
        train = dataset.split("train")
        sizes = _compute_skewed_sizes(train, options.skew, options.equal_classes)
        groups = compute_group_indices(dataset.labels, dataset.bias_labels, dataset.group_shape)
        counts = f"{sizes.sum():,} of {len(train):,} images"
        note = f"Resampled train to a skew of {options.skew:g}: {counts}."
        dataset = _subsample(dataset, groups, sizes.ravel(), seed, note)
    elif options.equal_classes:
        class_counts = np.bincount(dataset.split("train").labels)
        sizes = np.full_like(class_counts, class_counts.min())
        note = f"Resampled train to {class_counts.min():,} images of each class."
        dataset = _subsample(dataset, dataset.labels, sizes, seed, note)
    if options.fraction < 1:
        groups = dataset.compute_strata()
        sizes = np.ceil(np.bincount(groups[dataset.splits == "train"]) * options.fraction)
        note = f"Kept {options.fraction:.0%} of each training group."
        dataset = _subsample(dataset, groups, sizes.astype(int), seed, note)
    return dataset


def _compute_skewed_sizes(train: Dataset, skew: float, equal_classes: bool) -> np.ndarray:
    """Return the largest group sizes with a fraction `skew` of each class aligned on each bias."""
    if not train.biases:
        raise EvenhandError("Resampling to a skew needs a bias column.")
    counts = count_groups(train.labels, train.bias_labels, train.group_shape)
    pair_counts = [get_pair_counts(counts, bias) for bias in range(len(train.biases))]
    aligned_values = np.column_stack([_assign_aligned_values(table) for table in pair_counts])
    class_fractions, totals = [], []
    for name, available, aligned in zip(train.target.values, counts, aligned_values, strict=True):
        fractions = np.ones(())
        for value, value_count in zip(aligned, available.shape, strict=True):
            marginal = np.full(value_count, (1 - skew) / (value_count - 1))
            marginal[value] = skew
            fractions = np.multiply.outer(fractions, marginal)
        if not available[*aligned] or (available > 0).sum() < 2:
            raise EvenhandError(f"The class {name!r} lacks the bias values that this skew needs.")
        class_fractions.append(fractions)
        totals.append((available / fractions)[available > 0].min())
    if equal_classes:
        totals = [min(totals)] * len(totals)
    sizes = [total * fractions for total, fractions in zip(totals, class_fractions, strict=True)]
    return np.minimum(counts, np.round(sizes).astype(int))


def _assign_aligned_values(counts: np.ndarray) -> np.ndarray:
    """Return the round-robin assignment of bias values to classes that covers most of `counts`."""
    classes, value_count = np.arange(len(counts)), counts.shape[1]
    assignments = [
        (step * classes + start) % value_count for step in (1, -1) for start in range(value_count)
    ]
    return max(assignments, key=lambda values: counts[classes, values].sum())


def _subsample(
    dataset: Dataset, groups: np.ndarray, sizes: np.ndarray, seed: int, note: str
) -> Dataset:
    """Keep `sizes[group]` random training rows of each of the rows' `groups`, and add `note`."""
    is_kept = dataset.splits != "train"
    shuffled = np.random.default_rng(seed).permutation(np.flatnonzero(~is_kept))
    shuffled_groups = groups[shuffled]
    for group in np.flatnonzero(sizes):
        is_kept[shuffled[shuffled_groups == group][: sizes[group]]] = True
    return replace(dataset.take(is_kept), notes=[*dataset.notes, note])
