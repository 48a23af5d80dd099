"""Listing directories in sorted order, without hidden and system files."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainer.utils import limits

_SYSTEM_NAMES = {
    *("__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "$recycle.bin"),
    "system volume information",
}


def is_hidden(name: str) -> bool:
    # "~$" marks the lock file of a workbook that is open in Excel.
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def get_relative_name(root: Path, path: Path) -> str:
    """Return `path` relative to `root`, with forward slashes and non-UTF-8 bytes escaped."""
    relative = "/".join(path.parts[len(root.parts) :])
    return os.fsencode(relative).decode(errors="backslashreplace")


def list_children(directory: Path) -> list[Path]:
    return sorted(directory / name for name in os.listdir(directory) if not is_hidden(name))  # noqa: PTH208


def list_subdirectories(directory: Path) -> list[Path]:
    with os.scandir(directory) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not is_hidden(e.name))


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the non-hidden files under `directory`, following symlinks but not their cycles."""
    file_count = 0
    visited = set()
    for parent, subdirectories, names in os.walk(
        directory, onerror=_handle_error, followlinks=True
    ):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
        names = sorted(name for name in names if not is_hidden(name))
        file_count += len(names)
        limits.check_limit(file_count, limits.MAX_ROWS, f"files under {directory.name}")
        yield from (Path(parent, name) for name in names)


def _handle_error(error: OSError) -> None:
    # Skipping an unreadable directory would silently drop a class.
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error
