"""The output of every reader: a table of images with unparsed text columns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

Framing = Literal["whole", "face"]


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    """An image without a file. `read_bytes` encodes it on demand."""

    name: str
    read_bytes: Callable[[], bytes]

    def __str__(self) -> str:
        return self.name


ImageFile = Path | InMemoryImage


class SkippedFile(NamedTuple):
    origin: str
    reason: str


class SourceIssue(NamedTuple):
    """A problem that a reader found, which may matter for only some choices of columns."""

    issue: DataIssue
    column: str | None = None
    """If set, it is reported only when this column is in use."""
    alternative: str | None = None
    """If set, it is not reported when this column is the target or a bias."""


class Row(NamedTuple):
    path: ImageFile
    origin: str
    """The location to show in messages, such as "labels.csv row 7"."""
    cells: tuple[str, ...]
    written: str = ""
    """The path as a table spells it."""
    number: int = 0
    """The row number in its table, which orders `Source.absent` among `Source.rows`."""


@dataclass(eq=False, repr=False)
class Source:
    """The rows that a reader found, before any label is parsed or image is opened."""

    layout: str
    columns: tuple[str, ...]
    rows: list[Row] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    absent: list[Row] = field(default_factory=list)
    """The skipped rows of a table, whose image path is empty or does not exist."""
    notes: list[str] = field(default_factory=list)
    issues: list[SourceIssue] = field(default_factory=list)
    table_paths: tuple[Path, ...] = ()
    """The files that the labels were read from."""
    name: str = ""
    index: Any = None
    """The index of a DataFrame source."""
    folded: tuple[str, ...] = ()
    """Columns that are redundant with others. They are used only if requested by name."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Alternative column names, normalized, and the columns that they refer to."""
    case_sensitive: bool = False
    """Whether the classes of the layout's default target are case-sensitive."""
    # The defaults of a recognized layout.
    target: str | None = None
    biases: tuple[str, ...] = ()
    subject_column: str | None = None
    bins: dict[str, tuple[float, ...]] = field(default_factory=dict)
    value_names: dict[str, dict[str, str]] = field(default_factory=dict)
    framing: Framing = "whole"
    size: int | None = None
    terms: str | None = None

    def find_column(self, *names: str) -> str | None:
        """Return the column for the first of `names` that matches once normalized, or None."""
        keys = [normalize_column_name(name) for name in names]
        for name, key in zip(names, keys, strict=True):
            matches = [column for column in self.columns if normalize_column_name(column) == key]
            if len(matches) > 1:
                raise EvenhandError(
                    f"Several columns are called {name!r}: {format_names(matches)}. "
                    "Rename all but one."
                )
            if matches:
                return matches[0]
        return next(filter(None, map(self.aliases.get, keys)), None)

    def get_column(self, name: str) -> str:
        """Return `find_column(name)`, or raise `EvenhandError` if there is no such column."""
        column = self.find_column(name)
        if column is None:
            raise EvenhandError(
                f"There is no column {name!r}. The columns are {format_names(self.columns, 50)}."
            )
        return column

    def get_row_order(self) -> np.ndarray:
        """Return the indices into `rows` followed by `absent` that give the user's order."""
        return np.argsort([row.number for row in (*self.rows, *self.absent)], kind="stable")

    def get_cells(self, column: str) -> list[str]:
        index = self.columns.index(column)
        return [row.cells[index] for row in self.rows]


def normalize_column_name(name: str) -> str:
    """Case-fold `name`, and remove its whitespace, underscores and hyphens."""
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())
