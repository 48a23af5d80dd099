"""Joining a table that maps ids to images with the files beside it that map those ids to labels.

`images.txt` with `id path` lines is joined by the id with files beside it that have `id label` or
`id is_train` lines.
"""

import csv
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainer.data.imaging.image_io import is_image_name
from trainer.data.source import Source, normalize_column_name
from trainer.data.sources import listing
from trainer.data.sources.data_directory import DataDirectory
from trainer.data.sources.name_parsing import find_split_in_name, split_words
from trainer.data.tables import table_parsing, text_lists
from trainer.data.tables.attributes import is_number, normalize_value
from trainer.data.tables.derived_columns import add_columns
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

_MAX_SIBLINGS = 50  # More than this are per-image annotation files.
_LABEL_WORDS = {"label", "labels", "class", "classes", "target", "targets"}


def join_siblings(table: Source, directory: DataDirectory) -> Source:
    """Return `table` with the columns of the text files beside it that share its id column."""
    (table_path,) = table.table_paths
    key = next((c for c in table.columns if normalize_column_name(c).endswith("id")), None)
    ids = list(map(normalize_value, table.get_cells(key))) if key else []
    if not key or len(set(ids)) < len(ids):
        return table
    has_other_columns = len(table.columns) > 1
    split = find_split_in_name(table_path.stem)
    siblings = [
        path
        for path in listing.list_children(table_path.parent)
        if path.suffix.lower() in table_parsing.TEXT_SUFFIXES and path != table_path
        if find_split_in_name(path.stem) in (None, split) and "submission" not in path.name.lower()
        # A table with columns of its own takes only labels and splits, and no model's outputs.
        if not has_other_columns or (_LABEL_WORDS | {"split"}).intersection(split_words(path.stem))
        if path.is_file() and directory.can_read(path)
    ]
    for path in siblings if len(siblings) <= _MAX_SIBLINGS else ():
        with suppress(EvenhandError, csv.Error):  # An unreadable sibling may be unrelated.
            columns = {
                name: [values.get(row_id, "") for row_id in ids]
                for name, values in _read_columns(path, key).items()
                if 2 * len(values.keys() & ids) > len(ids) and not table.find_column(name)
            }
            if columns:
                note = f"{path.name} gives {format_names(columns)}, joined by {key!r}."
                table = add_columns(table, columns, note)
                table = replace(table, table_paths=(*table.table_paths, path))
    return table


def _read_columns(path: Path, key: str) -> dict[str, dict[str, str]]:
    """Return each column of `path` by id. The ids are in the column `key`, or else the first."""
    lines = [line for _, line in text_lists.iter_lines(table_parsing.read_text(path))]
    rows = text_lists.split_fields(lines)
    if len(rows) < 2 or any(map(is_image_name, rows[-1])):
        return {}
    keys = list(map(normalize_column_name, rows[0]))
    if normalize_column_name(key) in keys:
        key_index, header = keys.index(normalize_column_name(key)), rows.pop(0)
    elif all(len(row) <= 2 or not all(map(is_number, row)) for row in rows):
        rows = [[row[0], " ".join(row[1:])] for row in rows]
        default = "label" if _LABEL_WORDS.intersection(split_words(path.stem)) else path.stem
        name = text_lists.name_value_column(path.stem, {row[1] for row in rows}, default)
        key_index, header = 0, [key, name]
    else:
        return {}
    rows_by_id = {normalize_value(row[key_index]): row for row in rows if len(row) == len(header)}
    if len(rows_by_id) < len(rows):
        return {}
    return {
        name: {row_id: row[index] for row_id, row in rows_by_id.items()}
        for index, name in enumerate(header)
        if name and index != key_index
    }
