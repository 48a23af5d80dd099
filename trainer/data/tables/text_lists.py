"""Parsing a text file with a line per image and usually no header, such as `path label`.

`path label` lines with no header, in `.txt`, `.lst`, `.list`, `.csv` or `.tsv`, are read as a
table. Several label columns are named `column_2` and so on.
"""

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from trainer.data.imaging.image_io import EXTENSIONS, is_image_name
from trainer.data.sources.name_parsing import assign_splits, split_words
from trainer.data.tables.attributes import is_number
from trainer.data.tables.path_matching import PathMatch
from trainer.data.tables.records import LIST_SEPARATOR

type Line = tuple[int, str]
type PathMatcher = Callable[[str], PathMatch]

_DELIMITERS = "\t,;|"
_SAMPLE_SIZE = 200
_MAX_LEADING_FIELDS = 2
_BOX_COLUMNS = ["xmin", "ymin", "xmax", "ymax"]
_EXTENSION_PATTERN = "|".join(map(re.escape, EXTENSIONS))


class ListFormat(NamedTuple):
    split_line: Callable[[str], list[str]]
    path_column: int
    is_space_separated: bool
    has_header: bool = False


def iter_lines(text: str) -> Iterator[Line]:
    """Yield the numbered lines of `text`, without blank lines and `#` comments."""
    for number, match in enumerate(re.finditer(r"([^\r\n]*)(?:\r\n?|\n|$)", text), start=1):
        line = match[1].strip(" \0\x1a\ufeff")
        if line.strip(_DELIMITERS) and (not line.startswith("#") or is_image_name(line)):
            yield number, line


def split_fields(lines: list[str]) -> list[list[str]]:
    """Split `lines` at the first delimiter that all of them have, or else at whitespace."""
    for delimiter in _DELIMITERS:
        if all(delimiter in line for line in lines):
            return [_split_at(delimiter)(line) for line in lines]
    return [line.split() for line in lines]


def detect_format(text: str, match_path: PathMatcher) -> ListFormat | None:
    """Return how to split the lines of `text`, or None if most of the first name no image."""
    lines = [line for (_, line), _ in zip(iter_lines(text), range(_SAMPLE_SIZE), strict=False)]
    has_extensions = bool(re.search(rf"(?i)({_EXTENSION_PATTERN})\b", "\n".join(lines)))

    def get_paths(candidate: ListFormat) -> list[str]:
        rows, index = map(candidate.split_line, lines), candidate.path_column
        return [row[index] if index < len(row) else "" for row in rows]

    def is_image(cell: str) -> bool:
        return is_image_name(cell) if has_extensions else bool(cell and match_path(cell).indices)

    def score_format(candidate: ListFormat) -> tuple[int, int]:
        matches = map(match_path, set(filter(is_image, get_paths(candidate))))
        score = sum(
            bool(m.indices) + bool(m.indices and not m.unmatched_directory) for m in matches
        )
        return score, candidate.path_column * candidate.is_space_separated

    for formats in _iter_formats(lines, has_extensions):
        if candidates := [f for f in formats if 2 * sum(map(is_image, get_paths(f))) > len(lines)]:
            best = max(candidates, key=score_format) if len(candidates) > 1 else candidates[0]
            # The first line may name a missing image. Ids contain digits, and headers rarely do.
            first = get_paths(best)[0]
            is_id = not has_extensions and re.search(r"\d", first)
            return best._replace(has_header=not (is_image(first) or is_id))
    return None


def parse_list(
    text: str, name: str, list_format: ListFormat
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header and the numbered rows of `text`, the contents of the file `name`."""
    lines, index = list(iter_lines(text)), list_format.path_column
    header = split_fields([lines.pop(0)[1]])[0] if list_format.has_header else []
    rows = [list_format.split_line(line) or [""] * index + [line] for _, line in lines]
    widths = {len(row) for row in rows if len(row) > index + 1}
    if list_format.is_space_separated and (len(widths) > 1 or len(header) == index + 2):
        # The last field is a list of class indices, or a class name with spaces.
        is_numeric = all(map(is_number, {cell for row in rows for cell in row[index + 1 :]}))
        separator = LIST_SEPARATOR if is_numeric else " "
        rows = [[*row[: index + 1], separator.join(row[index + 1 :])] for row in rows]
    width = max(map(len, rows))
    rows = [row + [""] * (width - len(row)) for row in rows]
    if len(header) != width or not all(header):
        header = _name_columns([set(column) for column in zip(*rows, strict=True)], index, name)
    return header, [(number, row) for (number, _), row in zip(lines, rows, strict=True)]


def name_value_column(file_name: str, values: set[str], default: str) -> str:
    """Return a split column's name for `values`, the column of `file_name`, or else `default`."""
    words = set(split_words(file_name))
    if values <= {"0", "1"} and ({"train", "test"} <= words or {"is", "train"} <= words):
        return "is_train"
    has_split_names = len(assign_splits(values)) == len(values - {""}) > 1
    is_numbered = values <= {"0", "1", "2"} and words & {"split", "splits", "partition"}
    return "split" if has_split_names or (is_numbered and not assign_splits(words)) else default


def _name_columns(columns: list[set[str]], path_column: int, file_name: str) -> list[str]:
    """Name the `columns` of a list without a header, each given by its distinct values."""
    names = [f"column_{index}" for index in range(1, len(columns) + 1)]
    names[path_column] = "path"
    if path_column and len(columns[0]) >= len(columns[path_column]):
        names[0] = "id"
    is_numeric = [all(map(is_number, values - {""})) for values in columns]
    for start in (len(columns) - 4, path_column + 1):
        box = slice(start, start + 4)
        is_box = start > path_column and is_numeric[box] == [True] * 4
        if is_box and len(columns) <= path_column + 6 and set().union(*columns[box]) - {"0", "1"}:
            names[box] = _BOX_COLUMNS
            break
    for index, name in enumerate(names):
        if name.startswith("column_"):
            names[index] = name_value_column(file_name, columns[index], name)
    unnamed = [index for index, name in enumerate(names) if name.startswith("column_")]
    for candidates in (unnamed, [index for index in unnamed if not is_numeric[index]]):
        if len(candidates) == 1:
            names[candidates[0]] = "label"
    return names


def _iter_formats(lines: list[str], has_extensions: bool) -> Iterator[list[ListFormat]]:
    """Yield the formats that `lines` could have, grouped by delimiter."""
    for delimiter in _DELIMITERS:
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            split_line = _split_at(delimiter)
            yield [
                ListFormat(split_line, index, False) for index in range(len(split_line(lines[-1])))
            ]
    path = rf".*?(?:{_EXTENSION_PATTERN})" if has_extensions else r"\S+?"
    yield [
        ListFormat(_split_around(path, count), count, True)
        for count in range(_MAX_LEADING_FIELDS + 1)
    ]
    yield [ListFormat(lambda line: [line], 0, False)]


def _split_at(delimiter: str) -> Callable[[str], list[str]]:
    def split_line(line: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]

    return split_line


def _split_around(path_pattern: str, leading_count: int) -> Callable[[str], list[str]]:
    """Return a splitter at whitespace that keeps whole the path after `leading_count` fields."""
    leading = rf"(?:[^\s/\\]+\s+){{{leading_count}}}"
    pattern = re.compile(rf"""({leading})["']?({path_pattern})["']?(\s.*)?""", re.IGNORECASE)

    def split_line(line: str) -> list[str]:
        match = pattern.fullmatch(line)
        return [*match[1].split(), match[2], *(match[3] or "").split()] if match else []

    return split_line
