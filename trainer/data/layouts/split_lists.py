"""Splits that are given as lists of images, such as `train.txt` and `test.txt`.

Lists such as `train.txt`, `val.txt` or `test_list.txt`, with or without labels, define the splits.
If there is a train list, an image in no list is excluded.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from trainer.data.dataset import SPLITS
from trainer.data.source import ImageFile, SkippedFile, Source
from trainer.data.sources.name_parsing import assign_splits, find_split_in_path, find_split_variants
from trainer.data.splits import parse_split
from trainer.data.tables.column_roles import find_split_column, get_split_cells
from trainer.data.tables.derived_columns import add_columns
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names


class ListedSplits(NamedTuple):
    by_image: dict[ImageFile, str]
    """Each listed image's cell for a split column."""
    list_names: list[str]
    note: str


def find_list_split(name: str) -> str | None:
    """Return the split in the relative path `name` of a list, such as "meta/testlist01.txt"."""
    return find_split_in_path([*name.split("/")[:-1], _get_stem(name)])


def collect_splits(lists: Mapping[str, Source]) -> ListedSplits:
    """Return the splits that the names or the split columns of `lists` give their images.

    Of numbered alternatives, such as `train1.txt` and `train2.txt`, the first is used.
    """
    stems = {name: _get_stem(name) for name in lists}
    stem_splits, variants = assign_splits(stems.values()), find_split_variants(stems.values())
    entries: dict[str, list[tuple[ImageFile, str]]] = {}
    for name, table in lists.items():
        paths = [row.path for row in table.rows]
        if column := find_split_column(table):
            entries[name] = list(zip(paths, get_split_cells(table, column), strict=True))
        elif split := stem_splits.get(stems[name]) or find_list_split(name):
            cell = stems[name] if stems[name] in variants else split
            entries[name] = [(path, cell) for path in paths]
    all_names = list(entries)
    if _has_conflicts(entries):
        numbers = {name: list(map(int, re.findall(r"\d+", name))) for name in entries}
        entries = {
            name: entries[name] for name in entries if numbers[name] == min(numbers.values())
        }
    if _has_conflicts(entries):
        raise EvenhandError(
            f"{format_names(entries)} put the same images in both train and test. Keep the lists "
            "of one split scheme, and move the others out of the data."
        )
    # An image in several lists belongs to the latest split: `trainval` includes `val`.
    pairs = [pair for rows in entries.values() for pair in rows]
    ranks = {cell: SPLITS.index(parse_split(cell) or "train") for cell in {c for _, c in pairs}}
    pairs.sort(key=lambda pair: ranks[pair[1]])
    return ListedSplits(dict(pairs), all_names, f"The splits are those of {format_names(entries)}.")


def apply_splits(source: Source, splits: ListedSplits) -> Source:
    """Return `source` with `splits`, unless its own table has a split column.

    If the lists give the train split, an image that is in none of them is skipped.
    """
    column = find_split_column(source)
    listed = [splits.by_image.get(row.path, "") for row in source.rows]
    held_out = {cell for cell in set(listed) if parse_split(cell) != "train"} - {""}
    if not held_out or (column and source.table_paths and source.layout != "lists"):
        return source
    notes = [*source.notes, splits.note]
    if column:  # The splits of the directories, which the lists refine.
        index = source.columns.index(column)
        rows = [
            row._replace(cells=(*row.cells[:index], cell, *row.cells[index + 1 :]))
            if cell and (cell in held_out or not row.cells[index])
            else row
            for row, cell in zip(source.rows, listed, strict=True)
        ]
        return replace(source, rows=rows, notes=notes)
    has_train_list = bool(set(listed) - held_out - {""})
    is_complete = has_train_list and 2 * listed.count("") < len(listed)
    source = add_columns(source, {"split": [cell or "train" for cell in listed]}, splits.note)
    if not is_complete:
        return source
    pairs = list(zip(source.rows, listed, strict=True))
    unlisted = [SkippedFile(row.origin, "It is in no split's list.") for row, c in pairs if not c]
    if unlisted:
        notes.append(f"{len(unlisted):,} images are in none of those lists, and are left out.")
    rows = [row for row, cell in pairs if cell]
    return replace(source, rows=rows, skipped=source.skipped + unlisted, notes=notes)


def _get_stem(name: str) -> str:
    """Return the file name in `name` without its extension and the word "list"."""
    return re.sub(r"(?i)lists?", "", name.rpartition("/")[2].rpartition(".")[0])


def _has_conflicts(entries: Mapping[str, list[tuple[ImageFile, str]]]) -> bool:
    """Return whether most test images of `entries` are listed as training images too."""
    cells = {cell: parse_split(cell) for cell in {c for rows in entries.values() for _, c in rows}}
    train, test = (
        {path for rows in entries.values() for path, cell in rows if cells[cell] == split}
        for split in ("train", "test")
    )
    return 2 * len(train & test) > len(test)
