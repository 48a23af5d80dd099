"""Slice discovery: coherent groups of images with a higher error rate than their classes.

Groups are selected on one subset of the images, and tested on another, held out if possible.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from scipy.special import bdtrc

from trainer.audits.held_out import HeldOutMask
from trainer.audits.predictor import Predictions
from trainer.audits.reliance import MeasuredAccuracy
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.models.search_result import SearchResult
from trainer.shortcuts.detectors import Candidate
from trainer.shortcuts.statistics import compute_class_means

CLUSTER_NAME = "Images that look alike"

_MAX_GROUPS = 5
_SIGNIFICANCE_LEVEL = 0.01
_MIN_GROUP_SIZE = 5
_MIN_ERROR_GAP = 0.1
# With fewer held-out images, a group of a tenth of them could not reach `_MIN_GROUP_SIZE`.
_MIN_HELD_OUT = 100
_MIN_ERROR_RATIO = 0.25
_TAIL_FRACTION = 0.15
_CLUSTER_COUNTS = (6, 20)
_COMPONENT_COUNT = 32
_MAX_CLUSTERED_ROWS = 5000
# Weights of the log p-values. Among overlapping groups, they favour the more interpretable.
_SHORTCUT_WEIGHT, _CANDIDATE_WEIGHT, _CLUSTER_WEIGHT = 1, 0.7, 0.5


class Partition(NamedTuple):
    values: np.ndarray
    """An attribute value or cluster index per image, or UNKNOWN."""
    names: tuple[str, ...] = ()
    weight: float = _CLUSTER_WEIGHT


class FailureGroup(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    number: int
    name: str
    label: str | None
    """Its class, or None if it spans all classes."""
    size: int
    accuracy: MeasuredAccuracy
    """On images that were not used to select it."""
    usual_accuracy: float
    """The accuracy expected from its mix of classes."""
    members: np.ndarray = Field(exclude=True, repr=False)


def list_partitions(search: SearchResult) -> list[Partition]:
    """Partition the images by each shortcut, each detector's candidates, and k-means clusters."""
    from sklearn.cluster import KMeans

    data, partitions = search.data, []
    for shortcut in search.shortcuts:
        names = tuple(f"{shortcut.name}: {value}" for value in shortcut.default_attribute.values)
        values = search.assignments.attribute_values[:, shortcut.number - 1]
        partitions.append(Partition(values, names, _SHORTCUT_WEIGHT))
    for candidates in data.candidates.values():
        partitions += [_convert_to_partition(item) for item in candidates if not item.rejection]
    components = data.embeddings[:, :_COMPONENT_COUNT]
    residuals = components - compute_class_means(components, data.labels)[data.labels]
    for count in _CLUSTER_COUNTS:
        if len(residuals) >= 4 * _MIN_GROUP_SIZE * count:
            kmeans = KMeans(count, n_init=3, random_state=0).fit(residuals[:_MAX_CLUSTERED_ROWS])
            partitions.append(Partition(kmeans.predict(residuals)))
    return partitions


def find_failure_groups(
    partitions: list[Partition], predictions: Predictions, held_out: HeldOutMask, classes: Attribute
) -> list[FailureGroup]:
    """Return the slices of `partitions` that are confirmed as failures, by ascending accuracy."""
    is_test = predictions.is_answered
    if np.count_nonzero(is_test & held_out.mask) >= _MIN_HELD_OUT:
        is_test &= held_out.mask
    is_wrong, labels = ~predictions.is_correct, predictions.labels
    other_error_count = np.count_nonzero(is_wrong & predictions.is_answered & ~is_test)
    # A model that has memorized the other images makes too few errors there to select groups by.
    if other_error_count < _MIN_ERROR_RATIO * np.count_nonzero(is_wrong & is_test):
        is_test &= np.cumsum(is_test) % 2 == 1
    is_selection = predictions.is_answered & ~is_test

    selected: list[tuple[np.ndarray, str, int | None]] = []
    is_covered = np.zeros(len(labels), bool)
    slices = _iter_slices(partitions, predictions, is_selection)
    for _, partition, value, label in sorted(slices, key=lambda item: item[0]):
        members = predictions.is_answered & (partition.values == value)
        if label is not None:
            members &= labels == label
        if is_covered[members & is_selection & is_wrong].mean() < 0.5:
            selected.append((members, partition.names[value] if partition.names else "", label))
            is_covered |= members
        if len(selected) == _MAX_GROUPS:
            break

    rates, groups = _compute_class_error_rates(predictions, is_test), []
    for members, name, label in selected:
        is_tested = members & is_test
        errors = is_wrong[is_tested]
        if len(errors) < _MIN_GROUP_SIZE:
            continue
        rate = float(rates[labels[is_tested]].mean())
        p_value = bdtrc(errors.sum() - 1, len(errors), rate)  # The binomial's upper tail.
        if p_value < _SIGNIFICANCE_LEVEL / len(selected) and errors.mean() >= rate + _MIN_ERROR_GAP:
            group = FailureGroup(
                number=0,
                name=name or CLUSTER_NAME,
                label=None if label is None else classes.names[label],
                size=int(members.sum()),
                accuracy=MeasuredAccuracy.measure(~errors, held_out.get_status(is_tested)),
                usual_accuracy=1 - rate,
                members=members,
            )
            groups.append(group)
    groups.sort(key=lambda group: group.accuracy.share)
    return [group.model_copy(update={"number": number}) for number, group in enumerate(groups, 1)]


def _convert_to_partition(candidate: Candidate) -> Partition:
    """Return the values of `candidate`, or the two tails of its scores if it is continuous."""
    values = candidate.attribute_values
    if candidate.is_continuous:
        scores = np.diff(candidate.scores)[:, 0]
        low, high = np.quantile(scores, (_TAIL_FRACTION, 1 - _TAIL_FRACTION))
        values = np.select([scores < low, scores > high], [0, 1], UNKNOWN)
    names = tuple(f"{candidate.name}: {name}" for name in candidate.value_names)
    return Partition(values, names, _CANDIDATE_WEIGHT)


def _iter_slices(
    partitions: list[Partition], predictions: Predictions, mask: np.ndarray
) -> Iterator[tuple[float, Partition, int, int | None]]:
    """Yield (weighted log p-value, partition, value, class or None) for each significant slice.

    The test is a one-sided binomial test of the errors in `mask`, against the class error rates.
    """
    rates = _compute_class_error_rates(predictions, mask)
    for partition in partitions:
        rows = mask & (partition.values != UNKNOWN)
        shape = (partition.values.max() + 1, len(rates))
        cells = partition.values[rows] * len(rates) + predictions.labels[rows]
        counts = np.bincount(cells, None, np.prod(shape)).reshape(shape)
        errors = np.bincount(cells, ~predictions.is_correct[rows], counts.size).reshape(shape)
        # Append a column for all classes together.
        tables = counts, errors, counts * rates
        counts, errors, expected = (np.c_[table, table.sum(axis=1)] for table in tables)
        p_values = bdtrc(errors - 1, counts, expected / np.maximum(counts, 1))
        is_significant = (p_values < _SIGNIFICANCE_LEVEL) & (counts >= _MIN_GROUP_SIZE)
        for value, label in np.argwhere(is_significant).tolist():
            score = np.log(p_values[value, label] + 1e-300) * partition.weight
            yield score, partition, value, label if label < len(rates) else None


def _compute_class_error_rates(predictions: Predictions, mask: np.ndarray) -> np.ndarray:
    class_count, labels = predictions.labels.max() + 1, predictions.labels[mask]
    errors = np.bincount(labels, ~predictions.is_correct[mask], class_count)
    return errors / np.maximum(np.bincount(labels, minlength=class_count), 1)
