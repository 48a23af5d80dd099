"""Parsing JSON, JSON Lines and Parquet files into rows of text, with the header first.

Images inside Parquet are unpacked into the cache, and Hugging Face's class names are used.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from trainer.data.sources import archives
from trainer.data.tables import annotation_json
from trainer.utils import limits
from trainer.utils.errors import EvenhandError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

LIST_SEPARATOR = "|"
_BATCH_SIZE = 256
_JSON_VALUE_START = re.compile(r"[^\s\x00\x1a\ufeff]")


def parse_json(name: str, text: str) -> list[list[str]]:
    """Parse `text`, one JSON document or concatenated records, from the file `name`."""
    decoder = json.JSONDecoder()
    values = []
    offset = 0
    try:
        while match := _JSON_VALUE_START.search(text, offset):
            value, offset = decoder.raw_decode(text, match.start())
            values.append(value)
            limits.check_limit(len(values), limits.MAX_ROWS, f"rows in {name}")
        if len(values) != 1:
            values = [[item for v in values for item in (v if isinstance(v, list) else [v])]]
        nested_records = annotation_json.convert_document(values[0])
        limits.check_limit(len(nested_records), limits.MAX_ROWS, f"rows in {name}")
        records = [dict(_flatten_record(record)) for record in nested_records]
    except (ValueError, RecursionError) as error:
        raise EvenhandError(f"{name} is not valid JSON: {error}.") from error
    header = list(dict.fromkeys(key for record in records for key in record))
    limits.check_limit(len(header) * len(records), limits.MAX_TABLE_BYTES, f"cells in {name}")
    return [header, *([record.get(key, "") for key in header] for record in records)]


def parse_parquet(name: str, file: Path | IO[bytes]) -> tuple[list[list[str]], list[str]]:
    """Return the rows of `file` and its embedded-image columns, whose cells are the image names."""
    with _open_parquet(name, file) as table:
        limits.check_limit(table.metadata.num_rows, limits.MAX_ROWS, f"rows in {name}")
        image_columns, text_columns = [], []
        for leaf in table.schema:
            column, _, subfield = leaf.path.partition(".")
            is_bytes = leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
            if is_bytes and subfield in ("", "bytes"):
                image_columns.append(column)
            elif not is_bytes and not (leaf.max_repetition_level and "FLOAT" in leaf.physical_type):
                text_columns.append(leaf.path)  # Excludes float lists: embeddings and boxes.
        classes = _read_class_names(table)
        records = []
        byte_count = 0
        for batch in table.iter_batches(_BATCH_SIZE, columns=text_columns):
            byte_count += batch.nbytes
            limits.check_limit(byte_count, limits.MAX_TABLE_BYTES, f"bytes in {name} once unpacked")
            records += [dict(_flatten_record(record)) for record in batch.to_pylist()]
    for record in records:
        record.update({column: record.pop(f"{column}.path", "") for column in image_columns})
        record.update({c: classes[c].get(record[c], "") for c in classes if c in record})
    keys = dict.fromkeys(key for record in records for key in record)
    header = [key for key in keys if "__index_level" not in key]
    return [header, *([record.get(key, "") for key in header] for record in records)], image_columns


def extract_images(path: Path, column: str) -> Path:
    """Return a cache directory with the images in a Parquet `column`, named by 1-based row."""

    def write_images(file: IO[bytes], directory: Path) -> None:
        budget = archives.SizeBudget(path.stat().st_size, directory, path.name)
        with _open_parquet(path.name, file) as table:
            batches = table.iter_batches(16, columns=[column])
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            for row_number, cell in enumerate(cells, start=1):
                if content := cell.get("bytes") if isinstance(cell, dict) else cell:
                    budget.consume(len(content))
                    (directory / str(row_number)).write_bytes(content)

    return archives.extract_cached(path, write_images)


@contextmanager
def _open_parquet(name: str, file: Path | IO[bytes]) -> Iterator[ParquetFile]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file) as table:
            yield table
    except (pyarrow.ArrowException, ValueError, OSError) as error:
        raise EvenhandError(f"{name} cannot be read as Parquet: {error}") from error


def _read_class_names(table: ParquetFile) -> dict[str, dict[str, str]]:
    """Return each column's mapping of class index to name, from Hugging Face's file metadata."""
    metadata = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return {
        column: {str(index): str(name) for index, name in enumerate(feature["names"])}
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("names")
    }


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield (dotted key, text) for each field. Lists are joined, or dropped if nested or float."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            yield prefix + key, _format_value(value)
        elif not any(isinstance(item, dict | list | float) for item in value):
            yield prefix + key, LIST_SEPARATOR.join(map(_format_value, value))


def _format_value(value: object) -> str:
    if value is None or value != value:  # NaN.
        return ""
    # pandas stores an integer column as floats if any value is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
