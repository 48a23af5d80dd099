"""A second level of directories: a domain or a subject, above or below the class.

With `photo/cat` and `sketch/cat`, the upper level is the column `label` and the lower is
`subdirectory`, so pass `--target subdirectory --bias label`.

With `patient_7/benign`, the lower level is `label` and the numbered upper level is `directory`,
which is the id if there are six or more. With `benign/specimen_7`, `subdirectory` is the id if a
typical class has several numbered ones.
"""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from trainer.data.source import Source, SourceIssue
from trainer.data.sources.name_parsing import get_distinctive_words, split_words
from trainer.data.tables.derived_columns import add_columns
from trainer.utils.data_issues import DataIssue
from trainer.utils.option_names import format_option
from trainer.utils.text import format_names

UPPER_COLUMN, LOWER_COLUMN = "directory", "subdirectory"
_MIN_NESTED_FRACTION = 0.9
# With fewer directories, keeping each in one split would leave a split without the class. Names
# that recur in every class may be an attribute, such as four magnifications, so they need more.
_MIN_SUBJECTS_PER_CLASS, _MIN_SHARED_SUBJECTS = 4, 6
_CLASS_WORDS = {"class", "label", "category", "grade", "level", "stage", "digit", "type"}


def list_levels_below(directory_names: Sequence[str], label: str) -> tuple[str, ...]:
    """Return the `directory_names` after `label`, without splits and wrappers such as `images`."""
    start = directory_names.index(label) + 1 if label in directory_names else len(directory_names)
    return tuple(name for name in directory_names[start:] if get_distinctive_words(name))


def add_second_level(source: Source, levels: list[tuple[str, ...]]) -> Source:
    """Return the class directories `source` with a column for the `levels` below each row's class.

    If the upper level numbers subjects or sites, the lower one becomes `label`.
    """
    upper, lower = source.get_cells("label"), _get_level(levels, 0)
    names = set(lower) - {""}
    if lower.count("") > (1 - _MIN_NESTED_FRACTION) * len(lower):
        return source
    is_shared = len(names) > 1 and _is_shared(upper, lower)
    upper_names = set(upper)
    is_upper_larger = len(upper_names) > len(names) or not _are_ids(names)
    if is_shared and is_upper_larger and _are_ids(upper_names) and not _are_classes(upper_names):
        index = source.columns.index("label")
        rows = [
            row._replace(cells=(*row.cells[:index], name, *row.cells[index + 1 :]))
            for row, name in zip(source.rows, lower, strict=True)
        ]
        source = replace(source, rows=rows, notes=[], case_sensitive=False)
        if len(upper_names) >= _MIN_SHARED_SUBJECTS:
            source = _add_subject_column(source, UPPER_COLUMN, upper)
        else:
            source = add_columns(
                source, {UPPER_COLUMN: upper}, _describe_column(UPPER_COLUMN, upper)
            )
        return _add_level_warning(source, "lower", UPPER_COLUMN)
    if subjects := find_subjects(upper, levels):
        return _add_subject_column(source, LOWER_COLUMN, subjects)
    if len(names) < 2:
        return source
    source = add_columns(source, {LOWER_COLUMN: lower}, _describe_column(LOWER_COLUMN, lower))
    if not is_shared:  # Subclasses, which correlate perfectly with the class by definition.
        return replace(source, folded=(*source.folded, LOWER_COLUMN))
    return _add_level_warning(source, "upper", LOWER_COLUMN)


def add_subjects(table: Source, classes: list[str], levels: list[tuple[str, ...]]) -> Source:
    """Return `table` with an id column if the `levels` below each row's class name subjects."""
    subjects = None if table.find_column(LOWER_COLUMN) else find_subjects(classes, levels)
    return _add_subject_column(table, LOWER_COLUMN, subjects) if subjects else table


def find_subjects(classes: list[str], levels: list[tuple[str, ...]]) -> list[str] | None:
    """Return each row's directory at the first of `levels` that has many ids in each class."""
    for depth in range(max(map(len, levels))):
        names = _get_level(levels, depth)
        counts = Counter(label for label, name in set(zip(classes, names, strict=True)) if name)
        minimum = _MIN_SHARED_SUBJECTS if _is_shared(classes, names) else _MIN_SUBJECTS_PER_CLASS
        distinct = set(names) - {""}
        is_repeated = len(distinct) < len(names) - names.count("")
        if statistics.median(counts.values()) >= minimum and is_repeated and _are_ids(distinct):
            return names
    return None


def _get_level(levels: list[tuple[str, ...]], depth: int) -> list[str]:
    return [names[depth] if depth < len(names) else "" for names in levels]


def _is_shared(upper: list[str], lower: list[str]) -> bool:
    """Return whether most names of `lower` occur under several of `upper`."""
    counts = Counter(name.casefold() for _, name in set(zip(upper, lower, strict=True)) if name)
    return 2 * sum(count > 1 for count in counts.values()) > len(counts)


def _are_ids(names: Collection[str]) -> bool:
    """Return whether most of `names` have a number, or all start with the same word."""
    first_words = {split_words(name)[:1] for name in names}
    return 2 * sum(bool(re.search(r"\d", n)) for n in names) > len(names) or len(first_words) == 1


def _are_classes(names: set[str]) -> bool:
    """Return whether the numbered `names` are like `0` to `9`, `grade_2` or `001.Albatross`."""
    words = {word for name in names for word in re.findall(r"[^\W\d_]{4,}", name.casefold())}
    is_index = len(names) <= 10 and names == set(map(str, range(len(names))))
    return is_index or bool(words & _CLASS_WORDS) or 2 * len(words) > max(len(names), 2)


def _add_subject_column(source: Source, column: str, subjects: list[str]) -> Source:
    if split_column := source.find_column("split"):
        pairs = list(zip(source.get_cells(split_column), subjects, strict=True))
        split_counts = Counter(name for _, name in set(pairs))
        held_out = {name for split, name in pairs if split != "train"}
        if 2 * sum(split_counts[name] > 1 for name in held_out) > len(held_out):
            # The numbering restarts in each split.
            subjects = [name and f"{split}/{name}" for split, name in pairs]
    source = add_columns(source, {column: subjects}, _describe_column(column, subjects))
    return replace(source, subject_column=column, folded=(*source.folded, column))


def _describe_column(column: str, cells: list[str]) -> str:
    names = format_names(sorted(set(cells) - {""}), 5)
    return f"The column {column!r} has the other level of directories: {names}."


def _add_level_warning(source: Source, class_level: str, other_column: str) -> Source:
    message = (
        f"There are two levels of directories, and the {class_level} one is read as the classes. "
        f"If the other has them, choose {other_column!r} ({format_option('target')})."
    )
    issue = DataIssue(kind="guessed_column", message=message, count=len(source.rows))
    return replace(source, issues=[*source.issues, SourceIssue(issue, "label", other_column)])
