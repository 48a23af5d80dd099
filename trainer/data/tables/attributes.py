"""Encoding a column of text as a categorical attribute."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.utils import option_names
from trainer.utils.errors import EvenhandError

_TRUE_VALUES = {"1", "yes", "y", "true", "t"}
_FALSE_VALUES = {"0", "-1", "no", "n", "false", "f"}
_BOOLEAN_CODES = dict.fromkeys(_FALSE_VALUES, 0) | dict.fromkeys(_TRUE_VALUES, 1)
NOT_AVAILABLE = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
_INTEGER = re.compile(r"\+?(-?\d+)(?:[.,]0{1,2}|\.0*)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def read_attribute(
    name: str,
    cells: Sequence[str],
    origins: Sequence[str],
    *,
    is_target: bool,
    bins: Sequence[float] = (),
    value_names: dict[str, str] | None = None,
    case_sensitive: bool = False,
) -> tuple[Attribute, np.ndarray]:
    """Return the attribute `name`, and the value index of each of `cells` (`UNKNOWN` if missing).

    `origins` identify the rows in error messages, `bins` are the edges for a numeric column, and
    `value_names` maps values to display names.
    """
    if bins:
        return _bin_numbers(name, cells, origins, tuple(sorted(set(bins))))

    counts = Counter(cells)
    keys = {c: " ".join(c.split()) if case_sensitive else normalize_value(c) for c in counts}
    row_keys = [keys[cell] for cell in cells]
    categories = set(keys.values()) - {""}
    # "NA" or "None" means missing only in a boolean or numeric bias. Elsewhere it is a category.
    non_missing = categories - NOT_AVAILABLE
    if categories != non_missing and len(non_missing) > 1:
        if is_target and _is_boolean(non_missing):
            key = min(categories & NOT_AVAILABLE)
            raise EvenhandError(
                f"{origins[row_keys.index(key)]}: {key!r} in the yes/no column {name!r} could be "
                "a third class or a missing label. Empty the cell, or give the class another name."
            )
        if not is_target and (_is_boolean(non_missing) or all(map(_NUMBER.fullmatch, non_missing))):
            categories = non_missing

    spellings: dict[str, str] = {}  # The most frequent spelling of each key.
    for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
        key = keys[cell]
        spellings.setdefault(key, key if _NUMBER.fullmatch(key) else " ".join(cell.split()))

    if _is_boolean(categories):
        if {"0", "-1"} <= categories:
            origin = origins[row_keys.index(min(("-1", "0"), key=row_keys.count))]
            raise EvenhandError(
                f"{origin}: {name!r} holds -1, 0 and 1, which could be two values or three. Make "
                f"them consistent, or cut it into bands ({option_names.format_option('bins')}): "
                "at 1 for two, at 0 and 1 for three."
            )
        codes = {key: code for key, code in _BOOLEAN_CODES.items() if key in categories}
        values = tuple(spellings[key] for key in codes) if len(codes) == 2 else ("0", "1")
        title = name.replace("_", " ").lower()
        is_generic = title in ("label", "class", "target", "y")
        names = values if is_generic else (f"Not {title}", title.capitalize())
    else:
        codes = {key: code for code, key in enumerate(sorted(categories, key=_get_sort_key))}
        names = values = tuple(spellings[key] for key in codes)

    if value_names:
        names = tuple(value_names.get(value, value) for value in values)
    row_codes = np.array([codes.get(key, UNKNOWN) for key in row_keys], dtype=np.int64)
    return Attribute(name=name, values=values, names=names), row_codes


def normalize_value(cell: str) -> str:
    """Normalize the case, whitespace, Unicode form and integer format ("7.0" to "7") of `cell`."""
    key = " ".join(unicodedata.normalize("NFKC", cell).casefold().replace("−", "-").split())
    integer = _INTEGER.fullmatch(key)
    return integer[1] if integer else key


def is_case_sensitive(cells: Sequence[str]) -> bool:
    """Return whether `cells` are short labels in which `A` and `a` are different classes."""
    counts = Counter(cell for cell in cells if cell)
    keys = {normalize_value(cell) for cell in counts}
    if any(len(key) > 2 for key in keys) or keys <= {*_BOOLEAN_CODES, "m", "w", "ok", "ng"}:
        return False
    max_counts = {cell.casefold(): count for cell, count in reversed(counts.most_common())}
    # A spelling that is at most half as frequent as the main one is taken for a typo.
    frequent = [c.casefold() for c, count in counts.items() if 2 * count > max_counts[c.casefold()]]
    return len(frequent) > len(set(frequent))


def find_value_index(attribute: Attribute, value: str) -> int:
    """Return the index of `value`, in any spelling, in `attribute.values`, or `UNKNOWN`."""
    exact, normalized = _build_value_indices(attribute.values)
    return exact[value] if value in exact else normalized.get(normalize_value(value), UNKNOWN)


@lru_cache(maxsize=16)
def _build_value_indices(values: tuple[str, ...]) -> tuple[dict[str, int], dict[str, int]]:
    """Return the indices of `values` by exact spelling and by normalized spelling."""
    normalized = {normalize_value(value): index for index, value in enumerate(values)}
    if len(normalized) < len(values):
        normalized = {}  # The values differ only in case.
    elif len(values) == 2 and _is_boolean(set(normalized)):
        normalized = _BOOLEAN_CODES | normalized
    return {value: index for index, value in enumerate(values)}, normalized


def parse_boolean(cell: str) -> int | None:
    """Return 1 if `cell` spells true, 0 if it spells false, and None otherwise."""
    key = normalize_value(cell)
    return _BOOLEAN_CODES.get(f"{_parse_number(key):g}" if _NUMBER.fullmatch(key) else key)


def is_missing(key: str) -> bool:
    """Return whether the normalized value `key` is empty or a missing-value marker."""
    return not key or key in NOT_AVAILABLE or key == "unknown"


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(normalize_value(cell)))


def _parse_number(key: str) -> float:
    return float(key.replace(",", "."))


def _is_boolean(keys: set[str]) -> bool:
    """Return whether `keys` contains spellings of both true and false, and nothing else."""
    letters = keys & {"y", "n", "t", "f"}
    # "t" and "f" count only as a pair: next to "1" or "yes", "f" may mean female.
    is_paired = letters <= {"y", "n"} or letters == {"t", "f"}
    return is_paired and set(map(_BOOLEAN_CODES.get, keys)) == {0, 1}


def _get_sort_key(key: str) -> tuple[float, str]:
    """Sort numbers by value, before all text."""
    return _parse_number(key) if _NUMBER.fullmatch(key) else math.inf, key


def _bin_numbers(
    name: str, cells: Sequence[str], origins: Sequence[str], edges: tuple[float, ...]
) -> tuple[Attribute, np.ndarray]:
    """Encode numeric `cells` as the left-closed intervals between `edges`."""
    codes = []
    for cell, origin in zip(cells, origins, strict=True):
        key = normalize_value(cell)
        if not key or key in NOT_AVAILABLE:
            codes.append(UNKNOWN)
        elif _THOUSANDS_OR_DECIMAL.fullmatch(key):
            raise EvenhandError(
                f"{origin}: the comma in {cell!r} could mark thousands or decimals. Write "
                f"{name!r} with a decimal point and no separators."
            )
        elif _NUMBER.fullmatch(key):
            codes.append(bisect_right(edges, _parse_number(key)))
        else:
            raise EvenhandError(f"{origin}: {name!r} is binned, but {cell!r} is not a number.")
    inner_bins = (f"{low:g} to under {high:g}" for low, high in pairwise(edges))
    values = (f"under {edges[0]:g}", *inner_bins, f"{edges[-1]:g} and over")
    return Attribute(name=name, values=values, names=values, bins=edges), np.array(codes, np.int64)
