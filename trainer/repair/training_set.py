"""The images, targets and weights that a repair fits.

A network has memorised the few conflicting training images, so balancing those changes little.
Copies with another value of each shortcut are new to it.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.metrics.groups import interleave_groups
from trainer.repair.views import View, ViewSource
from trainer.shortcuts.linear import encode_one_hot
from trainer.shortcuts.weights import compute_balancing_weights

_MAX_ORIGINAL_COUNT = 4000
_COUNTERFACTUALS_PER_BIAS = 800
# A background swap costs one encoder pass per subject, so each subject gets several backgrounds.
_SWAPS_PER_SUBJECT = 3
# Each mixture costs one encoder pass too.
_MAX_MIXTURE_COUNT, _MIXTURES_PER_IMAGE = 500, 0.5
# The part of an image's target that is the teacher's probabilities. The rest is its label.
_TEACHER_FRACTION = 0.8


class Teacher(NamedTuple):
    """Evenhand's own debiased model. Its classes are in the data's order."""

    train_probabilities: np.ndarray
    predict_images: Callable[[Iterable[Image.Image], int], np.ndarray]
    """Takes images and their number, and returns their probabilities."""


class TrainingSet(NamedTuple):
    views: list[View]
    targets: np.ndarray
    """A row of probabilities per view, in the order of the model's outputs."""
    weights: np.ndarray
    """They sum to 1."""
    original_indices: np.ndarray
    """Per view: the index of the view that it is a counterfactual copy of, or else its own."""

    def exclude_rows(self, rows: set[int]) -> TrainingSet:
        """Return this set with no weight or pair for any view that shows one of `rows`."""
        is_excluded = np.array([view.row in rows or view.donor_row in rows for view in self.views])
        weights = self.weights * ~is_excluded
        indices = np.where(is_excluded, np.arange(len(weights)), self.original_indices)
        return self._replace(weights=weights / weights.sum(), original_indices=indices)


def build_training_set(source: ViewSource, teacher: Teacher) -> TrainingSet:
    """Return training images and their counterfactuals, balanced by class and by each bias.

    Half of the weight goes to mixtures of two images, which `teacher` labels. They also cover a
    bias that no transform reproduces.
    """
    dataset, confidence = source.search.dataset, source.search.findings.label_confidence
    rows = _select_rows(source)
    views = list(map(View, rows.tolist()))
    for index, bias in enumerate(source.biases):
        repeats = _SWAPS_PER_SUBJECT if bias.transform and bias.transform.segmenter else 1
        views += source.list_counterfactuals(
            index, rows, _COUNTERFACTUALS_PER_BIAS // repeats, repeats
        )
    view_rows = np.array([view.row for view in views])
    labels, class_count = dataset.labels[view_rows], len(dataset.target.values)
    weights = compute_balancing_weights(labels, source.get_values(views).T, confidence[view_rows])
    targets = (1 - _TEACHER_FRACTION) * encode_one_hot(labels, class_count)
    targets += _TEACHER_FRACTION * teacher.train_probabilities[view_rows]
    original_indices = rows.searchsorted(view_rows)

    mixtures = _list_mixtures(rows, dataset.labels)
    images = map(source.load_image, mixtures)
    targets = np.vstack([targets, teacher.predict_images(images, len(mixtures))])
    weights = np.append(weights, np.full(len(mixtures), weights.sum() / len(mixtures)))
    original_indices = np.append(original_indices, len(views) + np.arange(len(mixtures)))
    views += mixtures
    classes = source.predictor.get_classes(dataset.target)
    order = [dataset.target.values.index(value) for value in classes.values]
    return TrainingSet(views, targets[:, order], weights / weights.sum(), original_indices)


def _select_rows(source: ViewSource) -> np.ndarray:
    """Return sorted training rows: all of a small set, or else as many of each group."""
    dataset = source.search.dataset
    rows = np.flatnonzero(dataset.splits == "train")
    keys = np.column_stack([dataset.labels, *(bias.is_conflicting for bias in source.biases)])
    groups = np.unique(keys[rows], axis=0, return_inverse=True)[1]
    rows = np.sort(rows[interleave_groups(groups)[:_MAX_ORIGINAL_COUNT]])
    return rows[~source.predictor.find_unanswered(dataset.take(rows))]


def _list_mixtures(rows: np.ndarray, labels: np.ndarray) -> list[View]:
    """Return views of `rows`, each with a rectangle of an image of another class."""
    generator, views = np.random.default_rng(0), []
    for seed in range(min(round(_MIXTURES_PER_IMAGE * len(rows)), _MAX_MIXTURE_COUNT)):
        row = generator.choice(rows)
        donor = generator.choice(rows[labels[rows] != labels[row]])
        views.append(View(int(row), seed=seed, donor_row=int(donor)))
    return views
