"""Merging a table with a row per bounding box into one with a row per image.

A table with a row per bounding box is read as a row per image.
"""

import re
from collections import defaultdict
from dataclasses import replace

from trainer.data.source import Row, Source, normalize_column_name
from trainer.data.tables.attributes import is_number, normalize_value
from trainer.data.tables.column_roles import find_named_target, find_split_column
from trainer.data.tables.records import LIST_SEPARATOR

_GEOMETRY_HEADER = re.compile(
    r"b?box\w*|boundingbox\w*|[xy](min|max|cent(er|re)|[0-4c])?|(min|max|c|cent(er|re))[xy]"
    r"|left|top|right|bottom|polygon|points|encodedpixels|rle|regionshapeattributes"
)


def merge_box_rows(table: Source) -> Source:
    """Return `table` with a row per image, if its repeated rows differ in their coordinates.

    The coordinates are dropped. An image with boxes of several classes gets a list of labels.
    """
    if len({row.path for row in table.rows}) == len(table.rows):
        return table
    split_column = find_split_column(table)
    splits = table.get_cells(split_column) if split_column else [""] * len(table.rows)
    groups: dict[object, list[Row]] = defaultdict(list)
    for row, split in zip(table.rows, splits, strict=True):
        groups[row.path, split].append(row)
    target = find_named_target(table)
    geometry = {c for c in table.columns if _GEOMETRY_HEADER.fullmatch(normalize_column_name(c))}
    geometry.discard(target or "")
    # Coordinates under any other name are numbers that differ among the rows of an image.
    varying_numbers = {
        column
        for index, column in enumerate(table.columns)
        if column != target
        and any(len({row.cells[index] for row in rows}) > 1 for rows in groups.values())
        and all(map(is_number, set(table.get_cells(column)) - {""}))
    }
    if not geometry and len(varying_numbers) < 4:
        note = f"{len(table.rows) - len(groups):,} rows repeat an image of their split."
        return (
            replace(table, notes=[*table.notes, note]) if len(groups) < len(table.rows) else table
        )
    dropped = geometry | {
        column
        for column in varying_numbers
        if not re.search("class|label|categor", normalize_column_name(column))
    }
    kept = [index for index, column in enumerate(table.columns) if column not in dropped]

    def merge_rows(rows: list[Row]) -> Row:
        return rows[0]._replace(cells=tuple(_join_cells({r.cells[i] for r in rows}) for i in kept))

    note = f"{len(table.rows):,} rows of bounding boxes are merged into {len(groups):,} images."
    return replace(
        table,
        columns=tuple(table.columns[index] for index in kept),
        rows=list(map(merge_rows, groups.values())),
        absent=[merge_rows([row]) for row in {row.written: row for row in table.absent}.values()],
        notes=[*table.notes, note],
    )


def _join_cells(cells: set[str]) -> str:
    """Return `cells` as one list, with a single spelling of each value."""
    if len(cells) > 1:
        cells = set({normalize_value(cell): cell for cell in sorted(cells) if cell}.values())
    return LIST_SEPARATOR.join(sorted(cells))
