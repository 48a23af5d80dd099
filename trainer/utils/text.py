"""Escaping user text for Markdown and CSV, and formatting values for messages."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
# Renderers detect bare URLs, email addresses, emoji and icon codes after they remove escapes.
_AUTOLINK_TRIGGER = re.compile(r":(?=\S)|www(?=\.)|@", re.IGNORECASE)
_WORD_JOINER = "\u2060"
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def escape_markdown(text: object) -> str:
    """Return Markdown that renders `text` literally, on one line."""
    line = _AUTOLINK_TRIGGER.sub(rf"\g<0>{_WORD_JOINER}", " ".join(str(text).split()))
    return _PUNCTUATION.sub(r"\\\g<0>", line)


def to_csv(rows: Sequence[Mapping[str, object]]) -> bytes:
    """Encode `rows` as a CSV file in which a spreadsheet evaluates no cell as a formula."""
    columns = list({name: None for row in rows for name in row})
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(name)) for name in columns] for row in rows)
    return buffer.getvalue().encode("utf-8-sig", errors="replace")


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Quote and join the first `max_count` of `names`, and state how many are omitted."""
    names = list(names)
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(map(repr, names[:max_count])) + suffix


def format_duration(seconds: float) -> str:
    """Round `seconds` to whole seconds, minutes or hours, as in "5 min"."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
