"""The predictor that looks up a table of a model's predictions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from trainer.audits import ground_truth, held_out
from trainer.audits.prediction_arrays import match_positions
from trainer.audits.prediction_columns import (
    HEADERS,
    PredictionColumns,
    find_blank_cells,
    find_incomplete_rows,
    parse_classes,
)
from trainer.audits.predictor import LookupPredictor
from trainer.data import loading
from trainer.data.dataset import DataOptions
from trainer.data.imaging.image_io import is_image_name
from trainer.data.source import Row, Source, normalize_column_name
from trainer.data.tables.attributes import normalize_value
from trainer.data.tables.column_roles import list_label_columns
from trainer.data.tables.path_matching import PathIndex
from trainer.data.tables.sentinels import blank_sentinels
from trainer.data.tables.table_parsing import PATH_HEADERS, parse_table
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.utils.data_issues import MAX_EXAMPLES, DataIssue
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option
from trainer.utils.progress import Progress
from trainer.utils.text import format_names

_LABEL_HEADERS = ("ytrue", "truelabel", "truth", "groundtruth", "actual")
_KEY_HEADER_PATTERN = re.compile(r"im(age|g)|file|photo|pic|path|name|id$|^id|code|key")
_KEY_SAMPLE_SIZE = 200
# Numeric cells are read as indices, rather than as class names, if accuracy rises by more.
_MIN_ACCURACY_GAIN = 0.1


def read_predictions(name: str, content: bytes, column: str | None = None) -> Source:
    """Parse the table file `content`. `column`, or else one of `HEADERS`, marks its header."""
    table = parse_table(name, content, (normalize_column_name(column),) if column else HEADERS)
    return _make_source(name, table.header, table.rows)


def convert_frame(frame: Any) -> Source:
    """Convert a DataFrame of predictions. An index of strings, such as file names, is a column."""
    if frame.index.inferred_type == "string":
        frame = frame.reset_index(names=frame.index.name or "file")
    cells = frame.astype(object).where(frame.notna(), "").map(str).to_numpy()
    return _make_source("predictions", list(map(str, frame.columns)), enumerate(cells))


def _make_source(name: str, header: Sequence[str], rows: Iterable[tuple[int, Any]]) -> Source:
    source = Source(held_out.PREDICTIONS_LAYOUT, tuple(header), name=Path(name).stem)
    no_path = Path()
    source.rows = [Row(no_path, f"{name} row {line}", tuple(cells)) for line, cells in rows]
    source.target = source.find_column(*_LABEL_HEADERS)
    return blank_sentinels(source)


class TablePredictor(LookupPredictor):
    def __init__(
        self,
        table: Source,
        source: Source,
        options: DataOptions,
        column: str | None,
        class_names: Sequence[str],
        progress: Progress,
        *,
        needs_probabilities: bool = False,
        reads_all_splits: bool = False,
        may_match_by_position: bool = False,
    ) -> None:
        """Match the rows of `table` to those of `source`, which has the labels.

        `source` is `table` itself if that has them. Without `column`, the column of predictions is
        detected. Without `reads_all_splits`, only the split to measure on must have valid cells.
        With `may_match_by_position`, a `table` that names no images is in the order of `source`.
        """
        if options.bias_text and source is table:
            raise EvenhandError("A bias from a description needs the images too. Pass the data.")
        labelled = loading.label_rows(source, options)
        column = column and table.get_column(column)
        if source is table and column == labelled.options.target:
            raise EvenhandError(f"{column!r} is both the true class and the prediction.")
        key, rows = None, np.arange(len(table.rows))
        if source is not table:
            path_index = PathIndex([str(row.path).replace("\\", "/") for row in source.rows])
            key = _find_key_column(table, path_index, column)
            if key is not None:
                rows = _match_rows(table, key, path_index, labelled.splits == "test")
                progress.log_info(f"The rows are matched to the images by {key!r}.")
            elif may_match_by_position:
                rows = match_positions(len(table.rows), source, labelled.splits)
            else:
                raise EvenhandError(
                    "The predictions name no images, so they cannot be matched to data."
                )
        is_used = (rows != UNKNOWN) & (labelled.labels[rows] != UNKNOWN)
        if not is_used.any():
            raise EvenhandError("No row has both a true class and a prediction.")
        self.data_issues: list[DataIssue] = []
        if count := int((~is_used).sum()):
            message = f"{count:,} predictions are for rows without a label, and are in no metric."
            self.data_issues.append(DataIssue(kind="missing_values", message=message, count=count))
        if not reads_all_splits:
            splits = held_out.select_splits(set(labelled.splits[rows[is_used]].tolist()))
            is_used &= np.isin(labelled.splits[rows], list(splits))
        table = replace(table, rows=list(compress(table.rows, is_used)))
        self.class_names, self._rows = class_names, rows[is_used]
        self._output_indices = np.full(len(source.rows), UNKNOWN)
        names = [column] if column else _list_candidate_columns(table, labelled.options, key)
        is_answered = self._read_outputs(
            table, names, column, labelled, needs_probabilities, progress
        )
        self._output_indices[self._rows[is_answered]] = np.arange(is_answered.sum())
        if origins := [row.origin for row in compress(table.rows, ~is_answered)]:
            issue = DataIssue(
                kind="missing_values",
                message=f"{len(origins):,} rows have a blank prediction, and are in no metric.",
                count=len(origins),
                examples=tuple(origins[:MAX_EXAMPLES]),
            )
            self.data_issues.append(issue)

    def _read_outputs(
        self,
        table: Source,
        names: list[str],
        column: str | None,
        labelled: loading.LabelledRows,
        needs_probabilities: bool,
        progress: Progress,
    ) -> np.ndarray:
        """Set `_outputs` from `column`, or else from the columns detected among `names`.

        Return which rows of `table` have a prediction. `_outputs` has only those.
        """
        classes, labels = self.get_classes(labelled.target), labelled.labels[self._rows]
        is_ordered = bool(self.class_names) or ground_truth.has_evident_order(classes)
        all_cells = {name: table.get_cells(name) for name in names}

        def parse_rows(mask: np.ndarray) -> tuple[dict[str, list[str]], PredictionColumns]:
            if not mask.any():
                raise EvenhandError("No row has both a true class and a prediction.")
            cells = {name: list(compress(all_cells[name], mask)) for name in names}
            for name in names if self.class_names else ():
                cells[name] = _decode_indices(cells[name], classes, labelled.target, labels[mask])
            origins = [row.origin for row in compress(table.rows, mask)]
            return cells, PredictionColumns(cells, origins, classes, is_ordered)

        is_answered = ~find_incomplete_rows(all_cells, len(labels), classes, is_ordered)
        cells, columns = parse_rows(is_answered)
        if not column and (class_scores := columns.find_class_scores(needs_probabilities)):
            score_names, self._outputs = class_scores
            progress.log_info(f"The predictions are read from {format_names(score_names)}.")
            return is_answered
        is_guessed = False
        if not column:
            column = columns.find_column()
            is_guessed = normalize_column_name(column) not in HEADERS
        # A threshold may need a second column. Otherwise the blanks in other columns do not matter.
        has_cell = ~find_blank_cells(all_cells[column], classes)
        expected = is_answered & has_cell if needs_probabilities else has_cell
        if (expected != is_answered).any():
            is_answered = expected
            cells, columns = parse_rows(is_answered)
        message = f"The predictions are read from {column!r}."
        if cells[column] != list(compress(all_cells[column], is_answered)):
            message += " Its numbers are read as positions in the list of classes, from 0."
            is_guessed = True
        if is_guessed:
            issue = DataIssue(kind="guessed_column", message=message, count=len(table.rows))
            self.data_issues.append(issue)
        else:
            progress.log_info(message)
        self._outputs = columns.read_outputs(column, needs_probabilities)
        if not is_ordered:
            _require_numeric_order(cells[column], classes, labels[is_answered])
        return is_answered


def _list_candidate_columns(table: Source, options: DataOptions, key: str | None) -> list[str]:
    """Return the columns of `table` other than the labels in `options`, the paths and `key`."""
    reserved = ("", key, table.target, options.target, *(options.biases or ()), *PATH_HEADERS)
    excluded = {normalize_column_name(name or "") for name in reserved}
    names = list_label_columns(table)
    return [name for name in names if normalize_column_name(name) not in excluded]


def _decode_indices(
    cells: list[str], classes: Attribute, target: Attribute, labels: np.ndarray
) -> list[str]:
    """Return `cells` as class names if they are indices into `classes`, and otherwise unchanged.

    If they can be either, accuracy decides: `labels` are the true indices into `target`.
    """
    names = {str(index): value for index, value in enumerate(classes.values)}
    name_by_cell = {cell: names.get(normalize_value(cell), "") for cell in set(cells)}
    # With two classes, 0 and 1 are equivalent to probabilities of the second.
    if len(names) <= 2 or not all(name_by_cell.values()):
        return cells
    decoded = [name_by_cell[cell] for cell in cells]
    if UNKNOWN in parse_classes(cells, classes):
        return decoded
    before, after = (np.mean(parse_classes(row, target) == labels) for row in (cells, decoded))
    return decoded if after - before > _MIN_ACCURACY_GAIN else cells


def _require_numeric_order(cells: list[str], target: Attribute, labels: np.ndarray) -> None:
    """Raise if `cells` fit `labels` better as indices into numeric classes sorted as text."""
    names = tuple(sorted(target.values))
    classes = Attribute(name=target.name, values=names, names=names)
    if all(map(str.isdigit, names)) and _decode_indices(cells, classes, target, labels) != cells:
        raise EvenhandError(
            "The predictions fit far better as positions among the classes sorted as text "
            f"({format_names(names, 5)}), as ImageFolder numbers them. List the classes in the "
            f"model's order ({format_option('classes')})."
        )


def _match_rows(table: Source, key: str, path_index: PathIndex, is_test: np.ndarray) -> np.ndarray:
    """Return the index in `path_index` of the image that each cell of the column `key` names."""
    origins: dict[int, str] = {}
    for row, cell in zip(table.rows, table.get_cells(key), strict=True):
        matches = path_index.match(cell).indices
        if len(matches) > 1:  # Splits can reuse file names.
            matches = [index for index in matches if is_test[index]] or matches
        if len(matches) != 1:
            count = len(matches) or "no"
            raise EvenhandError(f"{row.origin}: {cell!r} matches {count} images of the data.")
        if matches[0] in origins:
            raise EvenhandError(f"{row.origin} is for the same image as {origins[matches[0]]}.")
        origins[matches[0]] = row.origin
    return np.array(list(origins), dtype=int)


def _find_key_column(
    table: Source, path_index: PathIndex, prediction_column: str | None
) -> str | None:
    """Return the column of `table` whose cells best match the images in `path_index`."""
    ranks = {}
    for index, name in enumerate(table.columns):
        header = normalize_column_name(name)
        cells = {row.cells[index] for row in table.rows[:_KEY_SAMPLE_SIZE]}
        matched = [cell for cell in cells if path_index.match(cell).indices]
        has_paths = header in PATH_HEADERS or any(map(is_image_name, cells))
        # If file names are numbers, a column of row numbers or classes also matches some.
        is_key = _KEY_HEADER_PATTERN.search(header) or not all(map(str.isdigit, matched))
        if name != prediction_column and (has_paths or (matched and is_key)):
            ranks[name] = (bool(matched), has_paths, len(matched), header != "id")
    return max(ranks, key=ranks.__getitem__, default=None)
