"""Pooling of groups that have too few images for a reliable accuracy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.metrics import groups, intervals
from trainer.metrics.groups import Attribute

MIN_POOL_SIZE = 10


class Pool(NamedTuple):
    """One group, or a union of groups. Pools of different biases overlap."""

    group_indices: np.ndarray
    """Indices into the flattened group table."""
    is_conflicting: bool
    """Whether each of its images has a bias value that is not aligned with its class."""
    bias_index: int | None = None
    """The bias that defines a union. None for one group, or for a union of small classes."""


def pool_groups(
    counts: np.ndarray, train_counts: np.ndarray, min_size: int = MIN_POOL_SIZE
) -> list[Pool]:
    """Return pools that cover every non-empty group of the table `counts`.

    A group of `min_size` images or more is a pool by itself. For each bias, a smaller group is
    represented by the first of these unions that reaches `min_size`: its class and bias value; its
    class and alignment; its alignment. `train_counts` defines the alignment. Aligned and
    conflicting values are never merged, so the last union can still be under `min_size`.
    """
    sizes = counts.ravel()
    has_alignment = bool(train_counts.any())
    is_conflicting = ~groups.is_aligned(train_counts).ravel() & has_alignment
    pools = [Pool(i, bool(is_conflicting[i[0]])) for i in np.argwhere(sizes >= min_size)]
    is_small = (sizes > 0) & (sizes < min_size)
    labels, *bias_values = np.indices(counts.shape).reshape(counts.ndim, -1)
    if not bias_values and is_small.any():
        pools.append(Pool(np.flatnonzero(is_small), False))
    for bias_index, values in enumerate(bias_values):
        aligned_values = groups.find_aligned_values(train_counts, bias_index)
        conflicts = (values != aligned_values[labels]) & has_alignment
        levels = [labels * counts.size + values]
        levels += [labels * 2 + conflicts, conflicts] if has_alignment else [values]
        is_pending = is_small.copy()
        for keys in levels:
            for key in np.unique(keys[is_pending]):
                indices = np.flatnonzero(keys == key)
                if sizes[indices].sum() >= min_size or keys is levels[-1]:
                    pools.append(Pool(indices, bool(conflicts[indices[0]]), bias_index))
                    is_pending[indices] = False
    return pools


def sum_by_pool(table: np.ndarray, pools: Sequence[Pool]) -> np.ndarray:
    """Return the sum of the group table `table` over each of `pools`."""
    return np.array([table.ravel()[pool.group_indices].sum() for pool in pools], int)


def select_measurable_pools(
    correct_tables: Sequence[np.ndarray], counts: np.ndarray, train_counts: np.ndarray
) -> list[Pool]:
    """Return the pools on which the lowest accuracy of one or more models may be reported.

    These are the pools of `MIN_POOL_SIZE` images or more, and any smaller group or pool on which a
    model is significantly less accurate than on those, since pooling would hide that failure.
    Otherwise, the result is empty if the conflicting images, or those outside the largest class,
    are too few: the remaining pools would overstate the model.

    Args:
        correct_tables: per model, the group table of correct predictions.
        counts: the group table of images, which the models share.
        train_counts: the group table of training images.
    """
    pools = pool_groups(counts, train_counts)
    sizes = sum_by_pool(counts, pools)
    selected = [pool for pool, size in zip(pools, sizes, strict=True) if size >= MIN_POOL_SIZE]
    if not selected:
        return []
    candidates = [pool for pool in pools if len(pool.group_indices) > 1]
    candidates += pool_groups(counts, train_counts, min_size=1)
    sizes = sum_by_pool(counts, candidates)
    is_failing = np.zeros(len(candidates), bool)
    for correct in correct_tables:
        lowest_bound, _ = intervals.compute_minimum_bounds(
            sum_by_pool(correct, selected), sum_by_pool(counts, selected)
        )
        _, upper_bounds = intervals.compute_minimum_bounds(sum_by_pool(correct, candidates), sizes)
        is_failing |= upper_bounds < lowest_bound
    is_failing &= (sizes > 1) & (sizes < MIN_POOL_SIZE)
    selected += [candidates[index] for index in np.flatnonzero(is_failing)]
    class_counts = counts.reshape(len(counts), -1).sum(axis=1)
    lacks_minority = 0 < class_counts.sum() - class_counts.max() < MIN_POOL_SIZE
    lacks_conflicts = any(pool.is_conflicting for pool in pools) and not any(
        pool.is_conflicting for pool in selected
    )
    return [] if (lacks_minority or lacks_conflicts) and not is_failing.any() else selected


def get_pool_name(pool: Pool, target: Attribute, biases: Sequence[Attribute]) -> str:
    """Return a name such as "cat · scene: indoor", or "Any class · against scene"."""
    attributes = (target, *biases)
    shape = [len(attribute.values) for attribute in attributes]
    coordinates = np.array(np.unravel_index(pool.group_indices, shape))
    if len(pool.group_indices) == 1:
        return groups.format_group_name(attributes, coordinates[:, 0].tolist())
    if pool.bias_index is None:
        return f"The {len(pool.group_indices)} smallest classes"
    bias = biases[pool.bias_index]
    labels, values = np.unique(coordinates[0]), np.unique(coordinates[1 + pool.bias_index])
    class_name = "Any class"
    if len(labels) == 1:
        class_name = groups.format_class_name(target, labels[0], biases)
    if len(values) == 1:
        return f"{class_name} · {groups.format_value_name(bias, values[0])}"
    return f"{class_name} · {'against' if pool.is_conflicting else 'in line with'} {bias.name}"
