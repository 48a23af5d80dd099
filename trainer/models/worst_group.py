"""A model's worst group over every labelled bias and every finding, on all its held-out images.

These are the val and test images, and any cross-validated training images and counterfactuals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.metrics import groups
from trainer.metrics.counts import Accuracy, GroupCounts
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.metrics.intervals import TAIL_PROBABILITY, compute_clopper_pearson
from trainer.metrics.measures import PooledGroup, find_worst_pool
from trainer.metrics.pooling import MIN_POOL_SIZE
from trainer.metrics.scores import Scores
from trainer.models.assessments import list_cross_validated_splits
from trainer.models.collection import ModelCollection, cache_per_collection
from trainer.shortcuts.findings import COUNTERFACTUAL_SPLIT, Shortcut

_MIN_CONFLICTS_PER_VALUE = 5


class WorstGroupEstimate(NamedTuple):
    worst: PooledGroup | None
    """None if the images cannot tell, because a bias is untested or nothing was searched for."""
    untested: tuple[str, ...]
    """The biases and findings that no image and no counterfactual tests."""


class AttributeResults(NamedTuple):
    """A model's held-out results by class and by one bias or finding."""

    attribute: Attribute
    train_counts: np.ndarray
    real: GroupCounts
    counterfactual: GroupCounts
    has_leaky_counterfactuals: bool = False
    """True for swapped backgrounds. They keep a rim of the old one, which a model can read."""

    @property
    def is_conflicting(self) -> np.ndarray:
        return ~groups.is_aligned(self.train_counts)

    @property
    def aligned_accuracy(self) -> Accuracy:
        return self.real.get_accuracy(~self.is_conflicting)

    @property
    def conflicting_accuracy(self) -> Accuracy | None:
        """The lower of that on real images and on counterfactuals. None with too few of both."""
        sources = self.real, self.counterfactual
        accuracies = [counts.get_accuracy(self.is_conflicting) for counts in sources]
        measured = [item for item in accuracies if item.image_count >= MIN_POOL_SIZE]
        return min(measured, key=lambda item: item.rate, default=None)

    @property
    def has_real_test(self) -> bool:
        """Whether real conflicting images test it at each of its values."""
        is_conflicting = self.is_conflicting
        counts = (self.real.images * is_conflicting).sum(axis=0)
        is_needed = is_conflicting.any(axis=0) & ~is_conflicting.all(axis=0)
        has_every_value = (counts[is_needed] >= _MIN_CONFLICTS_PER_VALUE).all()
        return bool(has_every_value and counts.sum() >= MIN_POOL_SIZE)

    @property
    def is_tested(self) -> bool:
        has_counterfactuals = bool(self.counterfactual.images.sum() >= MIN_POOL_SIZE)
        return self.has_real_test or (has_counterfactuals and not self.has_leaky_counterfactuals)


@cache_per_collection
def estimate_worst_group(collection: ModelCollection, method: str) -> WorstGroupEstimate:
    """Return the least accurate group of the model `method`, with small groups pooled."""
    card, shortcuts = collection.card, collection.unrejected_shortcuts
    scores = get_held_out_scores(collection, method)
    results = [measure_finding(collection, method, shortcut) for shortcut in shortcuts]
    results += [_measure_bias(collection, method, index) for index in range(len(card.biases))]
    untested = tuple(result.attribute.name for result in results if not result.is_tested)
    if not (results or (collection.search and collection.search.was_possible)):
        return WorstGroupEstimate(None, ())

    by_labels = GroupCounts.from_scores(scores, scores.bias_labels, card.group_shape)
    pools = [_find_worst(card.target, card.biases, by_labels, card.train_counts)]
    for result in results:
        attribute, train_counts, real, counterfactual, _ = result
        pools.append(_find_worst(card.target, [attribute], real, train_counts))
        if pool := _find_worst(card.target, [attribute], counterfactual, train_counts):
            # A model does better on the edit that it was trained against than on real conflicts.
            accuracy = pool.accuracy if result.has_real_test else pool.interval[0]
            name = f"{pool.name}, in edited copies"
            pools.append(pool.model_copy(update={"name": name, "accuracy": accuracy}))
    if len(shortcuts) > 1 and collection.search:
        train_counts = collection.search.get_train_counts(shortcuts)
        splits = list_real_splits(collection)
        values = np.hstack([_get_sure_values(collection, item, splits) for item in shortcuts])
        attributes = [result.attribute for result in results[: len(shortcuts)]]
        counts = GroupCounts.from_scores(scores, values, train_counts.shape)
        pools.append(_find_worst(card.target, attributes, counts, train_counts))
    worst = min(filter(None, pools), key=lambda pool: pool.accuracy, default=None)
    # An untested group can be far below the tested ones, unless those are below chance already.
    if worst and untested and worst.accuracy >= 1 / len(card.target.values):
        worst = None
    return WorstGroupEstimate(worst, untested)


def _find_worst(
    target: Attribute, biases: Sequence[Attribute], counts: GroupCounts, train_counts: np.ndarray
) -> PooledGroup | None:
    """Return the least accurate pool of `counts`.

    A pool of several classes hides the worst of its groups, so it gets the lower bound of its
    accuracy, with a Bonferroni correction for their number.
    """
    pool = find_worst_pool(target, biases, *counts, train_counts)
    if pool is None or not np.ptp(np.unravel_index(pool.group_indices, train_counts.shape)[0]):
        return pool
    tail = TAIL_PROBABILITY / len(pool.group_indices)
    lower = float(compute_clopper_pearson(pool.accuracy * pool.count, pool.count, tail)[0])
    interval = min(lower, pool.interval[0]), pool.interval[1]
    return pool.model_copy(update={"accuracy": lower, "interval": interval})


@cache_per_collection
def measure_finding(
    collection: ModelCollection, method: str, shortcut: Shortcut
) -> AttributeResults:
    """Count the held-out results of the model `method` by class and by value of `shortcut`."""
    train_counts = np.array(shortcut.train_counts)
    values = _get_sure_values(collection, shortcut, list_real_splits(collection))
    real = GroupCounts.from_scores(
        get_held_out_scores(collection, method), values, train_counts.shape
    )
    counterfactual = GroupCounts(0 * train_counts, 0 * train_counts)
    if shortcut.edited_pictures and (scores := _get_counterfactual_scores(collection, method)):
        values = _get_sure_values(collection, shortcut, [COUNTERFACTUAL_SPLIT])
        counterfactual = _count_conflicts(scores, values, train_counts)
    attribute = collection.annotations.get_attribute(shortcut)
    is_leaky = shortcut.transform_kind == "background"
    return AttributeResults(attribute, train_counts, real, counterfactual, is_leaky)


def get_held_out_scores(collection: ModelCollection, method: str) -> Scores:
    """Return the scores of the model `method` on all real images that it was not fitted on."""
    model = collection.models[method]
    stored = filter(None, map(model.get_scores, list_real_splits(collection)))
    return Scores.concatenate(list(stored))


def _measure_bias(collection: ModelCollection, method: str, index: int) -> AttributeResults:
    train_counts = groups.get_pair_counts(collection.card.train_counts, index)
    scores = get_held_out_scores(collection, method)
    real = GroupCounts.from_scores(scores, scores.bias_labels[:, [index]], train_counts.shape)
    counterfactual = GroupCounts(0 * train_counts, 0 * train_counts)
    if copies := _get_counterfactual_scores(collection, method):
        counterfactual = _count_conflicts(copies, copies.bias_labels[:, [index]], train_counts)
    return AttributeResults(collection.card.biases[index], train_counts, real, counterfactual)


def _count_conflicts(scores: Scores, values: np.ndarray, train_counts: np.ndarray) -> GroupCounts:
    """Count only the conflicting counterfactuals: real images measure the aligned groups better."""
    tables = GroupCounts.from_scores(scores, values, train_counts.shape)
    return GroupCounts(*(table * ~groups.is_aligned(train_counts) for table in tables))


def _get_counterfactual_scores(collection: ModelCollection, method: str) -> Scores | None:
    if COUNTERFACTUAL_SPLIT not in list_cross_validated_splits(collection.models.values()):
        return None
    return collection.models[method].get_scores(COUNTERFACTUAL_SPLIT)


def list_real_splits(collection: ModelCollection) -> list[str]:
    """Return the splits of real images for which every model of `collection` stores scores."""
    models = collection.models.values()
    return [split for split in ("val", "test", "train") if all(m.get_scores(split) for m in models)]


def _get_sure_values(
    collection: ModelCollection, shortcut: Shortcut, splits: Sequence[str]
) -> np.ndarray:
    """Return a column of the values of `shortcut` in `splits`. An unsure conflict is UNKNOWN."""
    model, columns = collection.search_model, []
    assert model is not None
    aligned_values = groups.find_aligned_values(np.array(shortcut.train_counts))
    for split in splits:
        scores, assignments = model.get_scores(split), model.get_assignments(split)
        values = collection.annotations.get_attribute_values(split, shortcut)
        assert scores is not None
        if values is None or assignments is None:
            values = np.full(len(scores.labels), UNKNOWN)
        elif split != COUNTERFACTUAL_SPLIT:
            is_sure = assignments.score_margins[:, shortcut.number - 1] >= shortcut.min_score_margin
            is_sure &= not shortcut.has_false_conflicts
            is_sure |= values != assignments.attribute_values[:, shortcut.number - 1]  # Checked.
            values[~is_sure & (values != aligned_values[scores.labels])] = UNKNOWN
        columns.append(values)
    return np.concatenate(columns)[:, None]
