"""Matching a path from a table to image files by their longest common suffix.

An id with no extension, or a path from another machine or a bucket, is matched to the file with the
longest common path suffix. Nothing is downloaded.
"""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from urllib.parse import unquote

from trainer.data.imaging.image_io import EXTENSIONS

_URL_PREFIX = re.compile(r"[A-Za-z][A-Za-z\d+]+://|/data/local-files/\?d=")
# Label Studio prepends this to the name of each uploaded file.
_UPLOAD_PREFIX = re.compile(r"[\da-f]{8}(-[\da-f]{4}){0,3}(-[\da-f]{12})?-(?=.)")


class PathMatch(NamedTuple):
    indices: list[int]
    """The indexed paths that have the longest common suffix with the query."""
    complete_indices: list[int]
    """The subset of `indices` whose entire path is a suffix of the query."""
    unmatched_directory: str | None
    """The query's directory just before the common suffix, or None if the whole query matches."""
    is_renamed: bool = False
    """The file name matches only with another extension, or without an upload prefix."""


class PathIndex:
    """A suffix index of `paths`, with amortized lookup time independent of their number."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._parts = [_split_casefolded(path) for path in paths]
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for index, parts in enumerate(self._parts):
            self._by_name[parts[-1]].append(index)
        self._group_cache: dict[tuple, dict[str | None, list[int]]] = {}

    @cached_property
    def directory_names(self) -> set[str]:
        """The case-folded names of all directories in the indexed paths."""
        return {name for parts in self._parts for name in parts[:-1]}

    def match(self, query: str) -> PathMatch:
        """Look up `query`, whose case, separators, leading directories and extension may differ."""
        *parents, name = _split_casefolded(normalize_path(query))
        if match := self._match_name(name, parents):
            return match
        if prefix := _UPLOAD_PREFIX.match(name):
            name = name[prefix.end() :]
            parents = []
        match = self._match_name(name, parents) or self._match_name(_get_stem(name), parents)
        return match._replace(is_renamed=True) if match else PathMatch([], [], None)

    def _match_name(self, name: str, parents: list[str]) -> PathMatch | None:
        """Find the files called `name`, and narrow them down by `parents`, innermost first."""
        indices = self._by_name.get(name) or self._by_stem.get(name) or self._by_number.get(name)
        if not indices:
            return None
        suffix: tuple = (name,)
        for parent in reversed(parents):
            groups = self._group_by_parent(suffix, indices)
            if parent not in groups:
                return PathMatch(indices, groups.get(None, []), parent)
            indices = groups[parent]
            suffix += (parent,)
        return PathMatch(indices, self._group_by_parent(suffix, indices).get(None, []), None)

    def _group_by_parent(self, suffix: tuple, indices: list[int]) -> dict[str | None, list[int]]:
        """Group the paths `indices` by the directory before their common `suffix`, or None."""
        if groups := self._group_cache.get(suffix):
            return groups
        groups = {}
        for index in indices:
            prefix = self._parts[index][: -len(suffix)]
            groups.setdefault(prefix[-1] if prefix else None, []).append(index)
        if len(indices) > 1:
            self._group_cache[suffix] = groups
        return groups

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        by_stem: dict[str, list[int]] = defaultdict(list)
        for name, indices in self._by_name.items():
            by_stem[_get_stem(name)] += indices
        return by_stem

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        """Numeric stems without their leading zeros, which spreadsheets drop."""
        by_number: dict[str, list[int]] = defaultdict(list)
        for stem, indices in self._by_stem.items():
            if stem.isdigit():
                by_number[stem.lstrip("0") or "0"] += indices
        return by_number


def normalize_path(cell: str) -> str:
    """Return `cell` as a POSIX path. A URL loses its scheme and query string."""
    if url := _URL_PREFIX.match(cell):
        cell = "/" + unquote(cell[url.end() :].partition("?")[0]).lstrip("/")
    return posixpath.normpath(cell.replace("\\", "/"))


def _split_casefolded(path: str) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFC", path).casefold().split("/"))


def _get_stem(name: str) -> str:
    """Remove the extension of `name` only if it is an image extension."""
    stem, dot, extension = name.rpartition(".")
    return stem if dot + extension in EXTENSIONS else name
