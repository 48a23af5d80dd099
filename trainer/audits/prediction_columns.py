"""Detection and parsing of the column of a table that holds a model's predictions.

A table needs no images if each row has its labels. With `DATA` too, each row needs a path or a
file's stem. A blank prediction counts as unanswered.

A column called `prediction`, `pred`, `y_pred`, `score`, `probability` or the like holds classes, or
the probability of the second of two. Unless those are 0 and 1 or no and yes, `--classes` must give
their order, which also lets integers be indices.

Columns such as `prob_benign`, `benign_score` or `p0` hold each class's probability, percentage or
logit.
"""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.special import softmax

from trainer.audits.class_scores import group_score_columns
from trainer.data.source import normalize_column_name
from trainer.data.tables.attributes import (
    find_value_index,
    is_missing,
    is_number,
    normalize_value,
)
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option
from trainer.utils.text import format_names

_CLASS_HEADERS = ("prediction", "predicted", "pred", "ypred", "predictedlabel", "predictedclass")
HEADERS = (*_CLASS_HEADERS, "score", "probability", "prob", "confidence", "output", "modeloutput")

_HEADER_PATTERN = re.compile(r"pred|score|prob|conf|output|model|answer|guess|argmax|top1|yhat")
# With fewer rows, all probabilities of the second class can exceed 0.5 by chance.
_MIN_CONFIDENCE_ROWS = 10


class PredictionColumns:
    """The candidate columns, each parsed both as class indices and as probabilities."""

    def __init__(
        self,
        cells: Mapping[str, Sequence[str]],
        origins: Sequence[str],
        classes: Attribute,
        is_ordered: bool,
    ) -> None:
        """`cells` is by column name. `origins` identifies each row in error messages.

        `is_ordered` says whether `classes` are in the model's order.
        """
        self._cells, self._origins, self._classes = cells, origins, classes
        self._is_ordered = is_ordered
        self._score_groups = group_score_columns(cells, classes, is_ordered)
        self._indices = {name: parse_classes(cells[name], classes) for name in cells}
        self._probabilities = {name: _map_cells(cells[name], _parse_probability) for name in cells}
        self._class_columns = [name for name in cells if UNKNOWN not in self._indices[name]]
        self._probability_columns = [
            name
            for name in cells
            if name not in self._class_columns and not np.isnan(self._probabilities[name]).any()
        ]
        self._named_columns = list(filter(has_prediction_header, cells))

    def find_class_scores(self, needs_probabilities: bool) -> tuple[list[str], np.ndarray] | None:
        """Return the column of each class and their probabilities, if the table has one per class.

        A column of predicted classes takes precedence, unless `needs_probabilities`.
        """
        groups = [g for g in self._score_groups if len(g) == len(self._classes.values)]
        score_names = {name for group in groups for name in group.values()}
        has_classes = (set(self._class_columns) & set(self._named_columns)) - score_names
        if has_classes and not needs_probabilities:
            return None
        results: dict[frozenset[str], tuple[list[str], np.ndarray]] = {}
        for group in groups:
            names = [group[index] for index in range(len(group))]
            scores = np.column_stack([_map_cells(self._cells[n], _parse_number) for n in names])
            is_named = all(name in self._named_columns for name in names)
            # Bare class names over 0 and 1 are one-hot labels, and may be the true ones.
            if np.isnan(scores).all() or (np.isin(scores, (0, 1)).all() and not is_named):
                continue
            results.setdefault(frozenset(names), (names, self._normalize_scores(names, scores)))
        if len({scores.argmax(axis=1).tobytes() for _, scores in results.values()}) > 1:
            first_names = format_names(names[0] for names, _ in results.values())
            raise EvenhandError(
                f"Several sets of columns score the classes differently: {first_names} and so on. "
                "Keep one set."
            )
        return next(iter(results.values()), None)

    def _normalize_scores(self, names: list[str], scores: np.ndarray) -> np.ndarray:
        """Return the `scores` of the columns `names` as probabilities."""
        if len(invalid := np.argwhere(np.isnan(scores))):
            row, name = invalid[0, 0], names[invalid[0, 1]]
            raise EvenhandError(
                f"{self._origins[row]}: the score {self._cells[name][row]!r} in {name!r} is not a "
                "number."
            )
        totals = scores.sum(axis=1, keepdims=True)
        is_percent = scores.min() >= 0 and np.allclose(totals, 100, atol=2)
        if not is_percent and (scores.min() < 0 or scores.max() > 1):
            return softmax(scores, axis=1)
        others = [name for name in self._probability_columns if name not in names]
        if others and not np.allclose(totals, 1, atol=0.02):
            residuals = 1 - totals[:, 0]
            others = [
                name for name in others if (self._probabilities[name] <= residuals + 0.02).all()
            ]
            if others and np.allclose(
                sum(self._probabilities[name] for name in others), residuals, atol=0.02
            ):
                raise EvenhandError(
                    f"The model also scores {format_names(others)}, which the data lacks. List all "
                    f"of its classes ({format_option('classes')})."
                )
        return scores / np.maximum(totals, 1e-12)

    def find_column(self) -> str:
        """Return the only column that can hold the predictions. Raise if that is ambiguous."""
        named, numeric = self._named_columns, self._probability_columns
        # If the classes are 0 and 1, an unnamed column of those is usually a binary attribute.
        has_zero_class = find_value_index(self._classes, "0") != UNKNOWN
        candidates = [name for name in self._class_columns if name in named or not has_zero_class]
        candidates += [
            name
            for name in named
            if normalize_column_name(name) in _CLASS_HEADERS and name not in numeric
        ]
        if not candidates and len(numeric) == 1 and self._is_confidence(numeric[0]):
            candidates = self._class_columns
            if not candidates:
                raise EvenhandError(
                    f"{numeric[0]!r} looks like the confidence in each predicted class, and no "
                    "column holds those classes. Add one. If it is the probability of the second "
                    f"class after all, name it ({format_option('prediction')})."
                )
        # Columns with equal predictions count once.
        candidates = list({self._indices[name].tobytes(): name for name in candidates}.values())
        if len(candidates) == 1:
            consistent = self._list_consistent_columns(candidates[0])
            candidates += [name for name in numeric if name in named and name not in consistent]
        standard = [name for name in named if normalize_column_name(name) in HEADERS]
        candidates = candidates or numeric or standard
        if len(candidates) == 1:
            return candidates[0]
        raise EvenhandError(
            f"Name the column of predictions ({format_option('prediction')}). "
            f"{'It could be' if candidates else 'There are'} "
            f"{format_names(candidates or self._cells, 50)}."
        )

    def read_outputs(self, column: str, needs_probabilities: bool) -> np.ndarray:
        """Return a class index per row of `column`, or the probabilities of both of two classes.

        Probabilities are accepted only if `column` is named after their class, or the class order
        is known.
        """
        if column not in self._class_columns:
            self._validate_cells(column)
            positive = self._probabilities[column]
            for index, name in (pair for group in self._score_groups for pair in group.items()):
                if name == column:
                    return np.column_stack([1 - positive, positive][:: 1 if index else -1])
        elif needs_probabilities:
            positive = self._find_probabilities(column)
        else:
            return self._indices[column]
        if not self._is_ordered:
            raise EvenhandError(
                f"These probabilities could be for either of {format_names(self._classes.values)}. "
                f"List the classes ({format_option('classes')}), with theirs last."
            )
        return np.column_stack([1 - positive, positive])

    def _validate_cells(self, column: str) -> None:
        """Raise for the first cell of `column` that is neither a class nor a probability."""
        is_invalid = self._indices[column] == UNKNOWN
        is_probability = ~np.isnan(self._probabilities[column])
        if len(self._classes.values) == 2 and (is_invalid & is_probability).any():
            is_invalid = ~is_probability
        if is_invalid.any():
            index = int(is_invalid.argmax())
            raise EvenhandError(
                f"{self._origins[index]}: the prediction {self._cells[column][index]!r} is neither "
                f"a class ({format_names(self._classes.values)}) nor, for two classes, a "
                f"probability from 0 to 1. The true classes are read from {self._classes.name!r}. "
                f"If they are elsewhere, name their column ({format_option('target')})."
            )

    def _find_probabilities(self, class_column: str) -> np.ndarray:
        """Return the second class's probabilities, from the column that matches `class_column`."""
        names = self._list_consistent_columns(class_column)
        if len(self._classes.values) != 2 or len(names) != 1:
            raise EvenhandError(
                f"A threshold needs two classes and their probabilities, and {class_column!r} "
                "holds classes. Name a column of the second class's probabilities "
                f"({format_option('prediction')})."
            )
        values, is_positive = self._probabilities[names[0]], self._indices[class_column] == 1
        if _is_separable(is_positive, values):
            return values
        # They are confidences in the predicted class, or else the first class's probabilities.
        return np.where(is_positive, values, 1 - values) if values.min() >= 0.5 else 1 - values

    def _is_confidence(self, column: str) -> bool:
        """Whether `column` appears to hold the probability of each row's predicted class."""
        values, class_count = self._probabilities[column], len(self._classes.values)
        return class_count > 2 or (len(values) >= _MIN_CONFIDENCE_ROWS and values.min() >= 0.5)

    def _list_consistent_columns(self, class_column: str) -> list[str]:
        """Return the named probability columns from which `class_column` could be derived."""
        is_positive = self._indices[class_column] == 1
        return [
            name
            for name in self._probability_columns
            if name in self._named_columns
            if len(self._classes.values) > 2
            or self._probabilities[name].min() >= 0.5
            or _is_separable(is_positive, self._probabilities[name])
            or _is_separable(~is_positive, self._probabilities[name])
        ]


def has_prediction_header(name: str) -> bool:
    return bool(_HEADER_PATTERN.search(normalize_column_name(name)))


def find_blank_cells(cells: Sequence[str], classes: Attribute) -> np.ndarray:
    """Return which of `cells` are empty, or are a marker such as "NA" that names no class."""
    is_marker = _map_cells(cells, lambda cell: is_missing(normalize_value(cell)))
    return is_marker & (parse_classes(cells, classes) == UNKNOWN)


def find_incomplete_rows(
    cells: Mapping[str, Sequence[str]], row_count: int, classes: Attribute, is_ordered: bool
) -> np.ndarray:
    """Return which rows are blank in any column of `cells` that is likely to hold predictions.

    A column that is mostly blank is ignored, so that it cannot exclude most of the rows.
    """
    groups = group_score_columns(cells, classes, is_ordered)
    names = {name for group in groups for name in group.values()}
    names.update(filter(has_prediction_header, cells))
    is_incomplete = np.zeros(row_count, bool)
    for name in names or cells:
        is_blank = find_blank_cells(cells[name], classes)
        is_output = parse_classes(cells[name], classes) != UNKNOWN
        is_output |= ~np.isnan(_map_cells(cells[name], _parse_number))
        if is_blank.mean() < 0.5 and (is_output | is_blank).all():
            is_incomplete |= is_blank
    return is_incomplete


def parse_classes(cells: Sequence[str], classes: Attribute) -> np.ndarray:
    """Return the index in `classes` of each of `cells`, or UNKNOWN."""
    return _map_cells(cells, lambda cell: find_value_index(classes, cell))


def _is_separable(mask: np.ndarray, probabilities: np.ndarray) -> bool:
    """Whether all of `probabilities` in `mask` are at least as high as all the others."""
    return bool(probabilities[mask].min(initial=1) >= probabilities[~mask].max(initial=0))


def _map_cells(cells: Sequence[str], parse: Callable[[str], float]) -> np.ndarray:
    values = {cell: parse(cell) for cell in set(cells)}
    return np.array([values[cell] for cell in cells])


def _parse_number(cell: str) -> float:
    return float(normalize_value(cell).replace(",", ".")) if is_number(cell) else np.nan


def _parse_probability(cell: str) -> float:
    number = _parse_number(cell)
    return number if 0 <= number <= 1 else np.nan
