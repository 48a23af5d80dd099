"""The blocks that every interface lays out: tables and lists of plain text."""

from collections.abc import Sequence
from typing import NamedTuple

_MAX_ROW_COUNT = 12


class Table(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    """The first row is the header."""
    note: str = ""

    @property
    def is_empty(self) -> bool:
        return len(self.rows) < 2

    def truncate(self) -> Table:
        """Return the first `_MAX_ROW_COUNT` rows, with a note that counts the others."""
        omitted_count = len(self.rows) - 1 - _MAX_ROW_COUNT
        if omitted_count <= 0:
            return self
        note = f"{self.note} {omitted_count:,} more rows are left out; `find --json` has them all."
        return Table(self.title, self.rows[: 1 + _MAX_ROW_COUNT], note.strip())


class BulletList(NamedTuple):
    title: str
    lines: Sequence[str]

    @property
    def is_empty(self) -> bool:
        return not self.lines


type Block = Table | BulletList


def drop_empty[Item: Block](*blocks: Item) -> list[Item]:
    return [block for block in blocks if not block.is_empty]
