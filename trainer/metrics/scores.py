"""A model's predictions on labelled images: the input of all metrics and charts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self

import numpy as np

from trainer.utils.errors import EvenhandError


@dataclass(frozen=True)
class ArrayRecord:
    """Arrays that are stored in one file. A field's metadata may give its stored `key`."""

    def save(self, path: Path) -> None:
        keys = self._get_stored_keys()
        np.savez_compressed(path, **{key: getattr(self, name) for name, key in keys.items()})

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as arrays:
            keys = cls._get_stored_keys()
            return cls(**{name: arrays[key] for name, key in keys.items() if key in arrays})

    @classmethod
    def _get_stored_keys(cls) -> dict[str, str]:
        return {f.name: f.metadata.get("key", f.name) for f in fields(cls) if f.type is np.ndarray}


@dataclass(frozen=True)
class Scores(ArrayRecord):
    labels: np.ndarray
    bias_labels: np.ndarray
    probabilities: np.ndarray
    swap_shifts: np.ndarray
    """Per image and proxy: how far a swap moves its probabilities. NaN with no bias label."""
    swap_flips: np.ndarray
    """Per image and proxy: the fraction of swaps that change its predicted class."""
    threshold: float | None = None
    is_unanswered: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """True where `predict` gives an error, such as for a missing face. Empty means all False."""

    @property
    def is_answered(self) -> np.ndarray:
        """A mask with one entry per row, also if `is_unanswered` is empty."""
        return ~self.is_unanswered if self.is_unanswered.size else np.ones(len(self.labels), bool)

    def take(self, rows: np.ndarray) -> Self:
        """Return the scores of `rows`, which is a mask or an array of indices."""
        arrays = {name: getattr(self, name) for name in self._get_stored_keys()}
        return replace(self, **{name: array[rows] for name, array in arrays.items() if len(array)})

    def replace_bias_labels(self, bias_labels: np.ndarray) -> Self:
        """Return the same predictions, grouped by `bias_labels`. This drops the swaps."""
        empty = self.swap_shifts[:, :0]
        return replace(self, bias_labels=bias_labels, swap_shifts=empty, swap_flips=empty)

    @property
    def predictions(self) -> np.ndarray:
        return predict_classes(self.probabilities, self.threshold)

    @property
    def is_correct(self) -> np.ndarray:
        return self.predictions == self.labels

    def apply_threshold(self, threshold: float | None) -> Self:
        """Return the scores with the decision `threshold`. Changing it drops `swap_flips`."""
        if threshold is None or threshold == self.threshold:
            return self
        require_threshold(threshold, self.probabilities.shape[1])
        return replace(self, threshold=threshold, swap_flips=self.swap_flips[:, :0])

    @classmethod
    def concatenate(cls, batches: Sequence[Scores]) -> Scores:
        """Join one model's scores on several `batches` of images. Joining drops the swaps."""
        if len(batches) == 1:
            return batches[0]
        labels, biases, probabilities, is_answered = (
            np.concatenate([getattr(batch, name) for batch in batches])
            for name in ("labels", "bias_labels", "probabilities", "is_answered")
        )
        scores = cls.from_probabilities(labels, biases, probabilities, batches[0].threshold)
        return replace(scores, is_unanswered=~is_answered)

    def select_biases(self, columns: list[int]) -> Self:
        """Return the scores with only the biases whose indices are `columns`."""
        return replace(
            self,
            bias_labels=self.bias_labels[:, columns],
            swap_shifts=self.swap_shifts[:, columns if self.swap_shifts.size else []],
            swap_flips=self.swap_flips[:, columns if self.swap_flips.size else []],
        )

    @classmethod
    def from_probabilities(
        cls,
        labels: np.ndarray,
        bias_labels: np.ndarray,
        probabilities: np.ndarray,
        threshold: float | None = None,
    ) -> Self:
        no_swaps = np.zeros((len(labels), 0), np.float32)
        scores = cls(labels, bias_labels, probabilities, no_swaps, no_swaps)
        return scores.apply_threshold(threshold)


def predict_classes(probabilities: np.ndarray, threshold: float | None) -> np.ndarray:
    """Return the argmax of `probabilities`, or else whether that of class 1 exceeds `threshold`."""
    if threshold is None:
        return probabilities.argmax(axis=-1)
    return (probabilities[..., 1] > threshold).astype(int)


def require_threshold(threshold: float, class_count: int) -> None:
    """Raise an `EvenhandError` unless `class_count` is 2 and `threshold` is between 0 and 1."""
    if class_count != 2:
        raise EvenhandError(f"A threshold requires two classes, and this model has {class_count}.")
    if not isinstance(threshold, int | float | np.floating) or not 0 < threshold < 1:
        raise EvenhandError(f"The threshold is {threshold!r}. It must be a number between 0 and 1.")
