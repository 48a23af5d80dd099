"""Deleted runs, audits, results and uploads, which can be restored for `RETENTION_DAYS`."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.utils import files, paths
from trainer.utils.errors import EvenhandError

RETENTION_DAYS = 7
SOURCE_DIRECTORIES = {
    "run": paths.get_runs_directory,
    "audit": paths.get_audits_directory,
    "result": paths.get_results_directory,
    "upload": paths.get_uploads_directory,
}


@dataclass(frozen=True)
class TrashItem:
    """A deleted item, whose `directory` is trash/CATEGORY/NANOSECONDS-NAME."""

    directory: Path

    @property
    def kind(self) -> str:
        return self.directory.parent.name

    @property
    def name(self) -> str:
        return self.directory.name.partition("-")[2]

    @property
    def days_left(self) -> float:
        deletion_time = int(self.directory.name.partition("-")[0]) / 1e9
        return RETENTION_DAYS - (time.time() - deletion_time) / 86_400

    def restore(self) -> None:
        """Move the item back atomically. Raise `EvenhandError` if its name has been reused."""
        destination = SOURCE_DIRECTORIES[self.kind]() / self.name
        if destination.exists():
            raise EvenhandError(f"There is a {self.kind} {self.name!r} again. Delete that first.")
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.directory.rename(destination)


def move_to_trash(category: str, name: str) -> None:
    """Move the item `name` to the trash atomically. `category` is a key of `SOURCE_DIRECTORIES`."""
    erase_expired_items()
    destination = paths.get_trash_directory() / category / f"{time.time_ns()}-{name}"
    destination.parent.mkdir(parents=True, exist_ok=True)
    (SOURCE_DIRECTORIES[category]() / name).rename(destination)


def list_items() -> list[TrashItem]:
    """Erase the expired items, and return the others, most recently deleted first."""
    erase_expired_items()
    return sorted(_scan_items(), key=lambda item: -item.days_left)


def erase_expired_items() -> None:
    erase_items(item for item in _scan_items() if item.days_left <= 0)


def find_item(category: str, name: str) -> TrashItem:
    """Return the most recently deleted item with this `category` and `name`."""
    for item in list_items():
        if (item.kind, item.name) == (category, name):
            return item
    raise EvenhandError(f"No {category} {name!r} was deleted in the last {RETENTION_DAYS} days.")


def erase_items(items: Iterable[TrashItem]) -> None:
    """Permanently erase `items`, except any that were restored or erased concurrently."""
    for item in items:
        with suppress(FileNotFoundError):
            files.delete_directory(item.directory)


def erase_all() -> None:
    files.delete_directory(paths.get_trash_directory())


def _scan_items() -> list[TrashItem]:
    return [
        TrashItem(directory)
        for category in SOURCE_DIRECTORIES
        for directory in paths.get_trash_directory().glob(f"{category}/[0-9]*-*")
    ]
