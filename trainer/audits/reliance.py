"""How much a model's predictions depend on a shortcut, among images of the same class."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from trainer.audits.held_out import HeldOutMask
from trainer.audits.predictor import Predictions, Predictor
from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE, find_aligned_values
from trainer.metrics.intervals import Interval, compute_rate_interval
from trainer.models.search_result import SearchResult
from trainer.shortcuts import model_specific
from trainer.shortcuts.findings import Shortcut
from trainer.utils.progress import Progress

_COUNTERFACTUAL_COUNT = 64
_MIN_CONFLICTING = 5
# A smaller drop can arise just because the images of one attribute value are slightly harder.
_MIN_DROP = 0.02
_Z_SCORE = 1.96


class MeasuredAccuracy(BaseModel):
    """An accuracy, `share`, on `pictures` images."""

    pictures: int
    share: float
    interval: Interval
    is_held_out: bool | None
    """Whether all of the images are held out. None if the training images are unknown."""

    @classmethod
    def measure(cls, is_correct: np.ndarray, is_held_out: bool | None) -> MeasuredAccuracy:
        correct_count, count = int(is_correct.sum()), len(is_correct)
        interval = compute_rate_interval(correct_count, count)
        return cls(
            pictures=count, share=correct_count / count, interval=interval, is_held_out=is_held_out
        )


class Reliance(BaseModel):
    """The `reliance` of a model on a shortcut. It is None if it cannot be measured."""

    drop: float
    """The mean probability of the label on aligned images, minus that on conflicting images."""
    interval: Interval
    with_it: MeasuredAccuracy
    """The accuracy on aligned images."""
    against_it: MeasuredAccuracy
    """The accuracy on conflicting images."""
    edited_pictures: int
    """The number of counterfactuals among the aligned (`with_it`) and conflicting images."""
    used_training_split: bool
    """Whether it includes images that are not held out, because too few are."""

    @property
    def is_shown(self) -> bool:
        """Whether `drop` is significantly above `_MIN_DROP`."""
        return self.interval[0] > _MIN_DROP

    @property
    def is_conclusive(self) -> bool:
        """False for a null result on training images, which the model may have memorized."""
        return self.is_shown or not self.used_training_split


def measure_reliance(
    search: SearchResult,
    shortcut: Shortcut,
    predictor: Predictor,
    predictions: Predictions,
    held_out: HeldOutMask,
    progress: Progress,
) -> Reliance | None:
    """Measure the reliance on `shortcut`. Return None if too few images conflict with it."""
    dataset, values = search.dataset, search.assignments.attribute_values[:, shortcut.number - 1]
    aligned = find_aligned_values(np.array(shortcut.train_counts))[dataset.labels]
    # The index of each prediction's image. Counterfactuals follow the originals.
    indices, originals = np.arange(len(dataset)), np.empty(0, int)
    transform = predictor.reads_images and search.get_intervention(shortcut, predictor.crops_faces)
    if transform and transform.applies_to is not None:
        is_eligible = transform.applies_to & predictions.is_answered
        originals = held_out.sample_indices(dataset.labels, is_eligible, _COUNTERFACTUAL_COUNT)
        progress.start_stage(transform.title, len(originals))
        counterfactuals = predictor.predict(dataset, originals, progress, transform.apply)
        predictions = Predictions.concatenate([predictions, counterfactuals])
        indices = np.append(indices, originals)
        values = np.append(values, np.full(len(originals), transform.target_value))
    is_conflicting, is_held_out = values != aligned[indices], held_out.mask[indices]
    # A model does better on its training images, so those have strata of their own, as do pairs.
    strata = 4 * predictions.labels + 2 * np.isin(indices, originals) + is_held_out
    is_used = predictions.is_answered
    mixed = np.intersect1d(strata[is_used & is_conflicting], strata[is_used & ~is_conflicting])
    is_used &= np.isin(strata, mixed)
    if np.count_nonzero(is_used & is_held_out & is_conflicting) >= MIN_RELIABLE_GROUP_SIZE:
        is_used &= is_held_out
    if np.count_nonzero(is_used & is_conflicting) < _MIN_CONFLICTING:
        return None
    drop, interval = compute_stratified_drop(
        predictions.label_probabilities[is_used], is_conflicting[is_used], strata[is_used]
    )
    status, is_correct = held_out.get_status(indices[is_used]), predictions.is_correct
    return Reliance(
        drop=drop,
        interval=interval,
        with_it=MeasuredAccuracy.measure(is_correct[is_used & ~is_conflicting], status),
        against_it=MeasuredAccuracy.measure(is_correct[is_used & is_conflicting], status),
        edited_pictures=int(is_used[len(dataset) :].sum()),
        used_training_split=status is False,
    )


def add_model_specific_findings(
    search: SearchResult,
    predictor: Predictor,
    get_predictions: Callable[[], Predictions],
    held_out: HeldOutMask,
    progress: Progress,
) -> tuple[SearchResult, dict[int, Reliance]]:
    """Add to `search` the shortcuts that `predictor` relies on and the plain probe does not.

    The model must lose as much accuracy as the search requires of the probe. Return the extended
    search, and the reliance on each added shortcut by its number.
    """
    data, reliances = search.data, {}
    for candidate in model_specific.list_model_specific_candidates(data, search.findings):
        findings = model_specific.append_finding(data, search.findings, candidate)
        extended, shortcut = replace(search, findings=findings), findings.search.shortcuts[-1]
        predictions = get_predictions()
        reliance = measure_reliance(extended, shortcut, predictor, predictions, held_out, progress)
        if not (reliance and reliance.is_shown):
            continue
        if reliance.with_it.share - reliance.against_it.share >= data.config.min_accuracy_drop:
            search, reliances[shortcut.number] = extended, reliance
    return search, reliances


def compute_stratified_drop(
    values: np.ndarray, is_conflicting: np.ndarray, strata: np.ndarray
) -> tuple[float, Interval]:
    """Return the Mantel-Haenszel mean difference, aligned minus conflicting, and its 95% interval.

    `values` are from 0 to 1. Each of `strata` must have both aligned and conflicting rows.
    """
    cells = 2 * np.unique(strata, return_inverse=True)[1] + is_conflicting
    counts, sums, squares = (
        np.bincount(cells, values**power).reshape(-1, 2) for power in (0, 1, 2)
    )
    means = sums / counts
    # The prior term of 0.25 keeps the variance positive in a small cell of equal values.
    variances = (squares - sums * means + 0.25) / counts**2
    weights = counts.prod(axis=1) / counts.sum(axis=1)
    weights /= weights.sum()
    drop = float(weights @ (means[:, 0] - means[:, 1]))
    margin = _Z_SCORE * float(np.sqrt(weights**2 @ variances.sum(axis=1)))
    return drop, (max(drop - margin, -1), min(drop + margin, 1))
