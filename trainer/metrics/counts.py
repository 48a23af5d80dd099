"""Counts of a model's correct predictions and of its images, overall and by group."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.metrics.groups import count_groups
from trainer.metrics.intervals import Interval, compute_rate_interval
from trainer.metrics.scores import Scores


class Accuracy(NamedTuple):
    correct_count: int
    image_count: int

    @property
    def rate(self) -> float:
        return self.correct_count / self.image_count

    @property
    def interval(self) -> Interval:
        return compute_rate_interval(self.correct_count, self.image_count)


class GroupCounts(NamedTuple):
    """A model's correct predictions and images, as group tables of the class and some biases."""

    correct: np.ndarray
    images: np.ndarray

    @classmethod
    def from_scores(cls, scores: Scores, values: np.ndarray, shape: Sequence[int]) -> GroupCounts:
        """Count the answered rows of `scores` by class and by each column of `values`."""
        masks = scores.is_answered & scores.is_correct, scores.is_answered
        return cls(*(count_groups(scores.labels[m], values[m], shape) for m in masks))

    def get_accuracy(self, mask: np.ndarray) -> Accuracy:
        """Return the accuracy over the groups that `mask` selects."""
        return Accuracy(int(self.correct[mask].sum()), int(self.images[mask].sum()))
