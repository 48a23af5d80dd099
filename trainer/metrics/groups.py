"""A group is one class with one value of each bias. Group tables have one axis for each."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

UNKNOWN = -1
# Under this, a group's 95% interval can be wider than ±18 points.
MIN_RELIABLE_GROUP_SIZE = 30

# The values of a finding that an image has or lacks, and the end of an inferred attribute's name.
_PRESENCE_VALUES, _INFERRED_SUFFIX = ("without", "with"), " (inferred)"
_MIN_OVERALL_AGREEMENT, _MIN_CONFLICT_AGREEMENT = 0.7, 0.5


class Attribute(BaseModel, frozen=True):
    """The target or a bias. `values` are spelled as in the data, and `names` are for display."""

    name: str
    values: tuple[str, ...]
    names: tuple[str, ...]
    bins: tuple[float, ...] = ()


def compute_group_indices(
    labels: np.ndarray, bias_labels: np.ndarray, shape: Sequence[int]
) -> np.ndarray:
    """Return each row's flat index in a table of `shape`, or `UNKNOWN` if it lacks a bias label."""
    indices = np.ravel_multi_index((labels, *bias_labels.T), tuple(shape), mode="clip")
    return np.where((bias_labels == UNKNOWN).any(axis=1), UNKNOWN, indices)


def count_groups(labels: np.ndarray, bias_labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the group table of row counts. Rows that lack a bias label are omitted."""
    indices = compute_group_indices(labels, bias_labels, shape)
    return np.bincount(indices[indices != UNKNOWN], minlength=math.prod(shape)).reshape(shape)


def get_pair_counts(counts: np.ndarray, bias_index: int) -> np.ndarray:
    """Return the class-by-value table of one bias: `counts` summed over the other biases."""
    return counts.sum(axis=tuple(axis for axis in range(1, counts.ndim) if axis != 1 + bias_index))


def find_aligned_values(counts: np.ndarray, bias_index: int = 0) -> np.ndarray:
    """Return, per class, the value of one bias whose count most exceeds that under independence.

    `counts` is a group table. A ratio in place of the excess would favour values with one image.
    """
    counts = get_pair_counts(counts, bias_index)
    excess = counts * counts.sum() - np.outer(counts.sum(axis=1), counts.sum(axis=0))
    return np.where(excess == excess.max(axis=1, keepdims=True), counts, -1).argmax(axis=1)


def find_conflicting_rows(labels: np.ndarray, values: np.ndarray, value_count: int) -> np.ndarray:
    """Return a mask of the rows whose attribute `values` are not aligned with their `labels`."""
    counts = count_groups(labels, values[:, None], (labels.max() + 1, value_count))
    return values != find_aligned_values(counts)[labels]


def is_aligned(counts: np.ndarray) -> np.ndarray:
    """Return a mask of the groups in `counts` where every bias has its class's aligned value."""
    mask = np.zeros(counts.shape, dtype=bool)
    values = [find_aligned_values(counts, bias_index) for bias_index in range(counts.ndim - 1)]
    mask[(np.arange(len(counts)), *values)] = True
    return mask


def compute_aligned_fraction(counts: np.ndarray) -> float:
    """Return the fraction of the images in the group table `counts` that are in aligned groups."""
    return float(counts[is_aligned(counts)].sum() / counts.sum())


def match_attribute_values(counts: np.ndarray) -> np.ndarray | None:
    """Map each value of one attribute to a value of a second, or return None if the two differ.

    `counts` is class by first by second attribute. Any two shortcuts agree on most images because
    both correlate with the class, so they must also agree on the second's conflicting images.
    """
    mapping = counts.sum(axis=0).argmax(axis=1)
    agreeing = np.where(np.arange(counts.shape[2]) == mapping[:, None], counts, 0).sum(axis=1)
    totals = counts.sum(axis=1)
    is_conflicting = np.arange(counts.shape[2]) != find_aligned_values(totals)[:, None]
    is_match = (
        len(set(mapping)) > 1
        and agreeing.sum() >= _MIN_OVERALL_AGREEMENT * counts.sum()
        and agreeing[is_conflicting].sum() >= _MIN_CONFLICT_AGREEMENT * totals[is_conflicting].sum()
    )
    return mapping if is_match else None


def is_identical_to_target(counts: np.ndarray) -> bool:
    """Return whether the class-by-value table `counts` maps classes to values one to one."""
    is_present = counts > 0
    return bool(is_present.sum() > 1 and max(is_present.sum(axis).max() for axis in (0, 1)) == 1)


def compute_cramers_v(counts: np.ndarray) -> float | None:
    """Return Cramér's V of `counts`, or None if it is undefined. `scipy.stats` imports slowly."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    if min(counts.shape) < 2:
        return None
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    return math.sqrt(chi_squared / counts.sum() / (min(counts.shape) - 1))


def format_value_name(attribute: Attribute, value: int) -> str:
    """Return the display name of `value`, such as "Smiling", "scene: urban" or "with Border"."""
    name = attribute.names[value]
    if name != attribute.values[value]:
        return name
    if attribute.values == _PRESENCE_VALUES:
        return f"{name} {attribute.name}"
    if attribute.name.endswith(_INFERRED_SUFFIX):
        return f"{attribute.name.removesuffix(_INFERRED_SUFFIX)}: {name}{_INFERRED_SUFFIX}"
    return f"{attribute.name}: {name}"


def format_class_name(target: Attribute, label: int, biases: Sequence[Attribute]) -> str:
    """Return `format_value_name`, but "mole" for "label: mole" if any of `biases` is a finding."""
    has_finding = any(
        bias.values == _PRESENCE_VALUES or bias.name.endswith(_INFERRED_SUFFIX) for bias in biases
    )
    # A bare number would not read as a class.
    if has_finding and target.name == "label" and not target.names[label].isdigit():
        return target.names[label]
    return format_value_name(target, label)


def format_group_name(attributes: Sequence[Attribute], group: Sequence[int]) -> str:
    """Join the display names of `group`, which has a value index for each of `attributes`."""
    first, *others = attributes
    names = map(format_value_name, others, group[1:], strict=True)
    return " · ".join([format_class_name(first, group[0], others), *names])


def rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return each row's count of earlier rows in its group. Sorting by it interleaves `groups`."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), int)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks


def interleave_groups(groups: np.ndarray) -> np.ndarray:
    """Return the indices of `groups` in an order that alternates among them."""
    return np.argsort(rank_within_groups(groups), kind="stable")
