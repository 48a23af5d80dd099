"""The columns of a table of predictions that a form offers as its target and biases."""

from typing import NamedTuple

from trainer.audits.prediction_columns import has_prediction_header
from trainer.data.source import Source
from trainer.data.summary import list_numeric_columns
from trainer.data.tables import column_roles
from trainer.data.tables.attributes import is_missing, normalize_value


class TablePreview(NamedTuple):
    columns: list[str]
    target: str | None
    """None if no column is evidently the true class."""
    numeric_columns: list[str]


def preview_table(table: Source, prediction_column: str | None) -> TablePreview:
    """Return the columns of `table` other than `prediction_column`, with their default roles."""
    columns = [name for name in table.columns if name and name != prediction_column]
    target = table.target or column_roles.find_named_target(table)
    if target not in columns:
        target = _find_target_by_values(table, prediction_column)
    return TablePreview(columns, target, list_numeric_columns(table, columns))


def _find_target_by_values(table: Source, prediction_column: str | None) -> str | None:
    """Return the only label column that has all of the predicted classes, if there is one."""

    def get_values(name: str) -> set[str]:
        values = set(map(normalize_value, set(table.get_cells(name))))
        return {value for value in values if not is_missing(value)}

    columns = column_roles.list_label_columns(table)
    outputs = (
        [prediction_column] if prediction_column else [*filter(has_prediction_header, columns)]
    )
    predicted = [values for values in map(get_values, outputs) if values]
    candidates = [name for name in columns if name not in outputs]
    if len(candidates) > 1:
        candidates = [
            name
            for name in candidates
            # Numbers such as 0 and 1 also occur in a column of ages or counts.
            if not list_numeric_columns(table, [name])
            if any(values <= get_values(name) for values in predicted)
        ]
    return candidates[0] if len(candidates) == 1 else None
