"""Label tables in a directory: one for all images, or one per split or shard.

A directory with a table per split or shard, such as `train.csv`, `train/metadata.jsonl` or
`train-00000-of-00002.parquet`, is read as one table. If a table has no target column and its images
are in class directories, `--target folder` uses the directories as classes.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainer.data.layouts import class_directories, directory_levels, waterbirds
from trainer.data.source import Source, normalize_column_name
from trainer.data.sources.data_directory import DataDirectory
from trainer.data.sources.name_parsing import assign_splits, find_split_in_path
from trainer.data.tables import table_parsing
from trainer.data.tables.attributes import is_number
from trainer.data.tables.bounding_boxes import merge_box_rows
from trainer.data.tables.column_roles import (
    find_named_target,
    find_split_column,
    list_label_columns,
)
from trainer.data.tables.derived_columns import add_columns
from trainer.data.tables.id_joins import join_siblings
from trainer.data.tables.table_source import read_table
from trainer.utils import option_names
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

# Columns of file metadata or model outputs, which are never class labels.
_METADATA_HEADER = re.compile(
    r"(image|file|photo)?(licen[cs]e\w*|author|photographer|credits?|attribution|copyright|source"
    r"|\w*url|link|width|height|size\w*|bytes|format|md5|sha\d*|\w*hash|checksum|date\w*|notes?"
    r"|comments?|caption|title|[xy]?(min|max)?|[xy]\d|[wh]|pred\w*|prob\w*|score|confidence)"
)
_MAX_DEPTH = 3
_MAX_NESTED_TABLES = 100  # More than this are taken for per-image annotation files.
_MIN_ROWS = 10  # No model can be trained and tested on fewer.


def read_top_level_tables(directory: DataDirectory) -> Source | None:
    """Read the tables that are direct children of `directory`."""
    return _read_tables(directory, list(filter(_is_table, directory.children)))


def read_nested_tables(directory: DataDirectory) -> Source | None:
    """Read the tables in subdirectories, such as `train/metadata.csv` or `annotations/labels.csv`.

    If `directory` also has class directories, the tables must label over half as many images.
    """
    files = [file for file in directory.contents.others if file.directory_names]
    paths = [f.path for f in files if len(f.directory_names) <= _MAX_DEPTH and _is_table(f.path)]
    if len(paths) > _MAX_NESTED_TABLES:
        paths = [path for path in paths if path.suffix.lower() in table_parsing.PARQUET_SUFFIXES]
    class_source = _read_class_directories(directory) if paths else None
    if not class_source:
        return _read_tables(directory, paths)
    with suppress(EvenhandError):
        source = _read_tables(directory, paths)
        if source and 2 * len(source.rows) > len(class_source.rows):
            return source
    return None


def read_file(path: Path, directory: DataDirectory) -> Source:
    """Read the table `path`, plus the columns implied by its images' paths under `directory`."""
    table = waterbirds.apply_defaults(read_label_table(path, directory))
    table = add_directory_columns(table, directory)
    is_bare_list = "folder" in table.folded and not list_label_columns(table)
    return replace(table, target="folder") if is_bare_list else table


def read_label_table(path: Path, directory: DataDirectory) -> Source:
    """Read the table `path` with a row per image. If it has no labels, look for them by id."""
    table = merge_box_rows(read_table(path, directory))
    return table if find_named_target(table) else join_siblings(table, directory)


def drop_joined(tables: dict[str, Source]) -> dict[str, Source]:
    """Drop the `tables` that are joined to another, whose ids only resemble file names."""
    joined = {path for table in tables.values() for path in table.table_paths[1:]}
    return {name: t for name, t in tables.items() if t.table_paths[0] not in joined} or tables


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in table_parsing.TABLE_SUFFIXES and path.is_file()


def _read_tables(directory: DataDirectory, paths: list[Path]) -> Source | None:
    """Combine the tables at `paths`. Class directories take precedence if they label far more."""
    tables = _read_image_tables(directory, paths)
    if not tables:
        return None
    has_labels = any(map(list_class_columns, tables.values()))
    row_count = sum(len(table.rows) for table in tables.values())
    if not has_labels or row_count < _MIN_ROWS:
        class_source = _read_class_directories(directory)
        if class_source and (not has_labels or 2 * row_count < len(class_source.rows)):
            return _add_table_columns(class_source, tables)
    if not has_labels:
        tables = {name: t for name, t in tables.items() if _has_variation(t, list_label_columns(t))}
    if len(tables) > 1:
        tables = _drop_templates(directory, tables)
    if len(tables) > 1:
        return _concatenate_tables(tables)
    if not tables:
        return None
    return add_directory_columns(waterbirds.apply_defaults(*tables.values()), directory)


def _read_image_tables(directory: DataDirectory, paths: list[Path]) -> dict[str, Source]:
    """Return the tables that list images, by relative name, and record the others as ignored."""
    tables = {}
    ignored = directory.ignored_tables
    for path in paths:
        name = directory.get_file(path).origin
        try:
            table = read_label_table(path, directory)
        except table_parsing.NoImageColumnError as error:
            ignored[name] = str(error)
        except EvenhandError as error:
            if table_parsing.can_list_images(directory.check_path(path)):
                raise
            ignored[name] = str(error)
        else:
            if "submission" in name.lower():
                ignored[name] = f"{name} is a submission template."
            elif table.rows:
                tables[name] = table
            else:
                ignored[name] = ": ".join(next(iter(table.skipped), (name, "It is empty.")))
    for path in (path for table in tables.values() for path in table.table_paths[1:]):
        ignored.pop(directory.get_file(path).origin, None)
    return drop_joined(tables)


def list_class_columns(table: Source) -> list[str]:
    """Return the label columns of `table` that are neither free text nor file metadata."""

    def is_categorical(column: str) -> bool:
        cells = table.get_cells(column)
        is_free_text = len(set(cells)) == len(cells) > 2 and not is_number(cells[0])
        return not is_free_text and not _METADATA_HEADER.fullmatch(normalize_column_name(column))

    target = find_named_target(table)
    return [name for name in list_label_columns(table) if name == target or is_categorical(name)]


def _has_variation(table: Source, columns: list[str]) -> bool:
    """Return whether any of `columns` has more than one distinct value in `table`."""
    return any(len(set(table.get_cells(column))) > 1 for column in columns)


def _drop_templates(directory: DataDirectory, tables: dict[str, Source]) -> dict[str, Source]:
    """Drop the `tables` whose labels are constant, unless that leaves none."""
    # Shards are kept together, since one shard of a sorted table may contain a single class.
    labelled_keys = {
        _get_shard_key(name)
        for name, table in tables.items()
        if _has_variation(table, list_class_columns(table))
    }
    kept = {name: table for name, table in tables.items() if _get_shard_key(name) in labelled_keys}
    if kept:
        directory.ignored_tables |= {n: f"{n} has no labels." for n in tables if n not in kept}
    return kept or tables


def _get_shard_key(name: str) -> tuple[str | None, str]:
    """Return a key of the relative path `name` that is equal for all shards of one table."""
    *directory_names, file_name = name.split("/")
    return find_split_in_path(directory_names), re.sub(r"-[\da-f]{16}|\d+", "", file_name)


def _group_by_split(tables: dict[str, Source]) -> dict[str, list[str]]:
    """Return the table names of each split ("" for none). Reject tables that are alternatives."""
    splits = assign_splits({component for name in tables for component in name.split("/")})
    groups = defaultdict(list)
    for name in tables:
        groups[next(filter(None, map(splits.get, reversed(name.split("/")))), "")].append(name)
    for split, names in groups.items():
        paths = [path for name in names for path in {row.path for row in tables[name].rows}]
        are_shards = len(set(map(_get_shard_key, names))) == 1 and len(set(paths)) == len(paths)
        if not are_shards or (not split and len(groups) > 1):
            raise EvenhandError(
                f"Several tables list images: {format_names(tables)}. Choose one "
                f"({option_names.format_option('table')}), or name them train, val and test."
            )
    return groups


def _concatenate_tables(tables: dict[str, Source]) -> Source:
    """Concatenate per-split or sharded `tables`, train first, aligning their columns by name."""
    groups = _group_by_split(tables)
    splits = {name: split for split, names in groups.items() for name in names}
    ordered = sorted(tables, key=lambda name: splits[name] != "train")
    headers: dict[str, str] = {}
    for name in ordered:
        for column in tables[name].columns:
            headers.setdefault(normalize_column_name(column), column)
    split_header = () if "" in groups else ("split",)
    if split_header:
        headers.pop("split", None)
    source = Source("tables", (*headers.values(), *split_header))
    offset = 0
    test_keys: set[str] = set()
    for name in ordered:
        table = tables[name]
        indices = {normalize_column_name(column): i for i, column in enumerate(table.columns)}
        if name in groups.get("test", ordered):
            test_keys.update(indices)
        split_cell = (splits[name],) if split_header else ()
        for rows, output_rows in ((table.rows, source.rows), (table.absent, source.absent)):
            for row in rows:
                cells = (row.cells[indices[key]] if key in indices else "" for key in headers)
                number = offset + row.number
                output_rows.append(row._replace(cells=(*cells, *split_cell), number=number))
        offset += max(row.number for row in (*table.rows, *table.absent))
        source.skipped += table.skipped
        source.table_paths += table.table_paths
    for split, names in groups.items():
        source.notes.append(f"{split.capitalize() or 'All'} is in {format_names(names, 3)}.")
    source.notes += tables[ordered[0]].notes
    # The only label column that the test table lacks is the target.
    withheld = [c for c in list_label_columns(source) if normalize_column_name(c) not in test_keys]
    if len(withheld) == 1 and not find_named_target(source):
        source.target = withheld[0]
    return source


def _read_class_directories(directory: DataDirectory) -> Source | None:
    """Read `directory` as class directories. Return None unless it has at least two classes."""
    with suppress(EvenhandError):
        source = class_directories.read_directory(directory)
        if source and len(set(source.get_cells("label"))) > 1:
            return source
    return None


def get_new_columns(source: Source, table: Source) -> dict[str, list[str]]:
    """Return the columns of `table` that `source` lacks, with a cell for each row of `source`."""
    cells = {row.path: row.cells for row in table.rows}
    return {
        column: [cells[row.path][index] if row.path in cells else "" for row in source.rows]
        for index, column in enumerate(table.columns)
        if not source.find_column(column)
    }


def _add_table_columns(source: Source, tables: dict[str, Source]) -> Source:
    """Left-join the new columns of `tables` to `source` on the image path."""
    for name, table in tables.items():
        if columns := get_new_columns(source, table):
            note = f"{name} adds the columns {format_names(columns)}."
            source = add_columns(source, columns, f"The classes are the directories' names. {note}")
    return source


def add_directory_columns(table: Source, directory: DataDirectory) -> Source:
    """Add `split` and `folder` columns from the image paths if `table` lacks splits or a target."""
    row_parents = [Path(str(row.path)).parent for row in table.rows]
    relative_paths = {
        path: path.relative_to(directory.path).parts if path.is_relative_to(directory.path) else ()
        for path in set(row_parents)
    }
    splits = {path: find_split_in_path(parts[:2]) or "" for path, parts in relative_paths.items()}
    split_names = set(splits.values())
    has_splits = "" not in split_names and split_names > {"train"}
    if has_splits and not table.find_column("split") and not find_split_column(table):
        note = "The splits are those of the images' directories."
        table = add_columns(table, {"split": [splits[path] for path in row_parents]}, note)
    classes = {}
    with suppress(EvenhandError):
        pairs = class_directories.label_directories(set(relative_paths.values()))
        classes = {parts: pair.label for parts, pair in pairs.items()}
    if not 1 < len(set(classes.values())) <= len(table.rows) / 2:
        return table
    labels = [classes.get(relative_paths[path], "") for path in row_parents]
    levels = {
        path: directory_levels.list_levels_below(parts, classes.get(parts, ""))
        for path, parts in relative_paths.items()
    }
    table = directory_levels.add_subjects(table, labels, [levels[path] for path in row_parents])
    if find_named_target(table):
        return table
    # A column that maps one-to-one to the directories makes the new one redundant.
    if table.find_column("folder") or any(
        len(set(zip(cells, labels, strict=True))) == len(set(cells)) == len(set(labels))
        for cells in map(table.get_cells, table.columns)
    ):
        return table
    note = "Each image's directory is offered as the column 'folder'."
    return replace(add_columns(table, {"folder": labels}, note), folded=(*table.folded, "folder"))
