"""Predictions in memory: an array or a DataFrame whose rows are those of the data, in order.

An array has a row per row of the data or of its test split, and a column per class, in sorted order
unless `classes` is passed. A DataFrame that names no files is matched by its index, or else by
position.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.audits.external_model import convert_scores, convert_to_probabilities, has_logits
from trainer.audits.predictor import LookupPredictor
from trainer.data import loading
from trainer.data.dataset import DataOptions
from trainer.data.source import Source
from trainer.metrics.groups import UNKNOWN, Attribute, count_groups
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option
from trainer.utils.text import format_names

# Another order of the classes is suspected if it raises the accuracy by more.
_MAX_REORDERING_GAIN = 0.25


class ArrayPredictor(LookupPredictor):
    def __init__(
        self, scores: Any, source: Source, options: DataOptions, class_names: Sequence[str]
    ) -> None:
        """`scores` has a column per class, in the order of `class_names` or else sorted."""
        labelled, self.class_names = loading.label_rows(source, options), class_names
        classes = self.get_classes(labelled.target)
        rows = match_positions(len(scores), source, labelled.splits)
        scores = convert_scores(scores, len(rows), classes)
        is_used = (rows != UNKNOWN) & ~np.isnan(scores).all(axis=1)
        self._rows, scores = rows[is_used], scores[is_used]
        if not len(scores) or not np.isfinite(scores).all():
            raise EvenhandError("The predictions must be finite, but for whole rows of NaN.")
        self._outputs = convert_to_probabilities(scores, has_logits(scores))
        self._output_indices = np.full(len(source.rows), UNKNOWN)
        self._output_indices[self._rows] = np.arange(len(self._rows))
        if not class_names:
            _require_class_order(labelled.labels[self._rows], self._outputs, classes)


def match_positions(count: int, source: Source, splits: np.ndarray) -> np.ndarray:
    """Return the index in `source.rows` of each of `count` predictions, or UNKNOWN.

    They are for all of the data's rows, or else for those of the test split in `splits`.
    """
    order = source.get_row_order()
    rows = np.where(order < len(source.rows), order, UNKNOWN)
    test_rows = rows[(rows != UNKNOWN) & (splits[rows] == "test")]
    if count not in (len(rows), len(test_rows) or len(rows)):
        raise EvenhandError(
            f"There are {count:,} predictions for {len(rows):,} rows of data. Give one for each "
            "row, in order, or a table with a column of file names."
        )
    return rows if count == len(rows) else test_rows


def _require_class_order(labels: np.ndarray, probabilities: np.ndarray, classes: Attribute) -> None:
    """Raise if `probabilities` fit `labels` far better with their columns in another order."""
    from scipy.optimize import linear_sum_assignment

    is_labelled, shape = labels != UNKNOWN, (len(classes.values),) * 2
    predicted = probabilities[is_labelled].argmax(axis=1)
    confusion = count_groups(labels[is_labelled], predicted[:, None], shape)
    gain = confusion[linear_sum_assignment(confusion, maximize=True)].sum() - confusion.trace()
    if gain > _MAX_REORDERING_GAIN * confusion.sum():
        raise EvenhandError(
            f"The predictions' columns do not seem to be {format_names(classes.values, 20)} in "
            f"that order. List the classes in their order ({format_option('classes')})."
        )
