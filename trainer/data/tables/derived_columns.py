"""Deriving columns from one-hot columns, multi-label cells and DICOM headers.

One 0/1 column per class is read as one column, named `class` or after the common prefix: `tree_oak`
and `tree_elm` become `tree`. If an image has several labels, as 0/1 columns, lists or `a|b`, one of
them must be chosen as the target.

DICOM headers add the columns `Manufacturer`, `ManufacturerModelName`, `StationName`,
`InstitutionName`, `Modality`, `ViewPosition`, `PatientSex` and `PatientAge` (cut at 40 and 60
years). `maker`, `station`, `sex` and `age` are aliases for them. `PatientID` and `StudyInstanceUID`
are ids.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from trainer.data.imaging import dicom
from trainer.data.imaging.image_io import EXTENSIONS
from trainer.data.source import Source, normalize_column_name
from trainer.data.tables import column_roles
from trainer.data.tables.attributes import is_missing, normalize_value, parse_boolean
from trainer.data.tables.records import LIST_SEPARATOR
from trainer.data.tables.sentinels import blank_sentinels
from trainer.utils.text import format_names

_MAX_TAGS = 100
_MAX_UNLABELLED_FRACTION = 0.05  # Of the rows of a one-hot block.
_DICOM_ALIASES = {
    **{"maker": "Manufacturer", "station": "StationName"},
    **{"sex": "PatientSex", "age": "PatientAge"},
}
_AGE_EDGES = (40.0, 60.0)
_NON_DICOM_EXTENSIONS = EXTENSIONS - set(dicom.EXTENSIONS)


def add_derived_columns(source: Source) -> Source:
    """Return `source` with its DICOM fields and, if it has no target, its tag and class columns."""
    source = blank_sentinels(source)
    if source.target is None:
        source = _decode_one_hot_columns(_expand_tag_columns(source))
    return _add_dicom_columns(source)


def add_columns(source: Source, columns: Mapping[str, Sequence[str]], note: str) -> Source:
    """Return a copy of `source` with `columns` and `note` appended. Absent rows get empty cells."""
    pairs = zip(source.rows, zip(*columns.values(), strict=True), strict=True)
    empty_cells = ("",) * len(columns)
    return replace(
        source,
        columns=(*source.columns, *columns),
        rows=[row._replace(cells=row.cells + new_cells) for row, new_cells in pairs],
        absent=[row._replace(cells=row.cells + empty_cells) for row in source.absent],
        notes=[*source.notes, note],
    )


def _decode_one_hot_columns(source: Source) -> Source:
    """Add a categorical column for each block of adjacent one-hot columns in `source`."""
    if column_roles.find_named_target(source):
        return source
    labels = column_roles.list_label_columns(source)
    parsed = {name: _parse_flags(source.get_cells(name)) for name in labels}
    flags = {name: values for name, values in parsed.items() if values is not None}
    runs = [list(run) for is_boolean, run in groupby(labels, flags.__contains__) if is_boolean]
    blocks = [block for run in runs for block in _find_one_hot_blocks(run, flags)]
    for block in blocks:
        prefixes = {re.sub(r"[^_ :=.]*$", "", column) for column in block}
        prefix = prefixes.pop() if len(prefixes) == 1 else ""
        resembles_target = len(block) == len(labels) or (len(block) > 2 and not prefix)
        is_target = len(blocks) == 1 and resembles_target
        name = prefix[:-1] or ("class" if is_target else " or ".join(block))
        if source.find_column(name):
            continue
        matrix = np.column_stack([flags[column] for column in block])
        classes = [*(column.removeprefix(prefix) for column in block), ""]
        indices = np.where(matrix.any(axis=1), matrix.argmax(axis=1), -1)
        note = f"{format_names(block)} are read as one, {name!r}: each row has one of them."
        source = add_columns(source, {name: [classes[i] for i in indices]}, f"The columns {note}")
        source = replace(
            source, folded=(*source.folded, *block), target=name if is_target else None
        )
    return source


def _parse_flags(cells: list[str]) -> np.ndarray | None:
    """Return `cells` as 1, 0 or -1 (missing), or None if any cell is not boolean."""
    flags = {}
    for cell in set(cells):
        flags[cell] = -1 if is_missing(normalize_value(cell)) else parse_boolean(cell)
        if flags[cell] is None:
            return None
    return np.array([flags[cell] for cell in cells], np.int8)


def _find_one_hot_blocks(columns: list[str], flags: Mapping[str, np.ndarray]) -> list[list[str]]:
    """Return the runs of mutually exclusive `columns` whose `flags` cover nearly every row."""
    matrix = np.column_stack([flags[name] for name in columns])
    matrix = matrix[(matrix >= 0).any(axis=1)] == 1
    blocks = []
    start = 0
    while start < len(columns) and len(matrix):
        is_labelled = np.zeros(len(matrix), bool)
        stop = start
        while stop < len(columns) and not (is_labelled & matrix[:, stop]).any():
            is_labelled |= matrix[:, stop]
            stop += 1
        is_complete = (~is_labelled).sum() <= math.ceil(_MAX_UNLABELLED_FRACTION * len(matrix))
        if is_complete and matrix[:, start:stop].any(axis=0).sum() > 1:
            blocks.append(columns[start:stop])
            start = stop
        else:
            start += 1
    return blocks


def _expand_tag_columns(source: Source) -> Source:
    """Add a boolean column for each tag of a multi-label column with cells such as `old|ill`."""
    for column in column_roles.list_label_columns(source):
        cells = source.get_cells(column)
        if not any(LIST_SEPARATOR in cell for cell in cells):
            continue
        cell_tags = {c: {tag.strip() for tag in c.split(LIST_SEPARATOR)} - {""} for c in set(cells)}
        tags = {normalize_column_name(tag): tag for tag in sorted(set().union(*cell_tags.values()))}
        has_repeated_tags = sum(map(len, cell_tags.values())) > len(tags)
        if has_repeated_tags and len(tags) <= _MAX_TAGS and not source.find_column(*tags):
            keys = {cell: set(map(normalize_column_name, cell_tags[cell])) for cell in cell_tags}
            columns = {tag: [str(int(key in keys[c])) for c in cells] for key, tag in tags.items()}
            note = f"{column!r} lists several labels for an image. Each is now a yes/no column."
            source = replace(add_columns(source, columns, note), folded=(*source.folded, column))
    return source


def _add_dicom_columns(source: Source) -> Source:
    headers = [
        dicom.read_header(row.path)
        if isinstance(row.path, Path) and row.path.suffix.lower() not in _NON_DICOM_EXTENSIONS
        else {}
        for row in source.rows
    ]
    fields = {
        name: [header.get(name, "") for header in headers]
        for name in dicom.FIELDS
        if any(header.get(name) for header in headers) and not source.find_column(name)
    }
    if not fields:
        return source
    return replace(
        add_columns(source, fields, f"DICOM headers give the columns {format_names(fields, 20)}."),
        target=column_roles.find_default_target(source),
        bins=source.bins | ({"PatientAge": _AGE_EDGES} if "PatientAge" in fields else {}),
        aliases={alias: name for alias, name in _DICOM_ALIASES.items() if name in fields},
    )
