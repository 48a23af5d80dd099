"""A cache of computed values, keyed by content digest. SQLite makes each write atomic."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from trainer.utils import files, paths
from trainer.utils.errors import EvenhandError


@dataclass(frozen=True)
class Namespace:
    """The cache entries under `name`, which encodes every parameter that the values depend on."""

    connection: sqlite3.Connection
    name: str

    def get(self, digest: str) -> bytes | None:
        query = "SELECT value FROM entries WHERE recipe = ? AND digest = ?"
        row = self.connection.execute(query, (self.name, digest)).fetchone()
        return None if row is None else row[0]

    def has(self, digest: str) -> bool:
        query = "SELECT 1 FROM entries WHERE recipe = ? AND digest = ?"
        return bool(self.connection.execute(query, (self.name, digest)).fetchone())

    def put(self, entries: Iterable[tuple[str, bytes]]) -> None:
        """Insert the (digest, value) `entries` in one transaction. Existing values are kept."""
        rows = [(self.name, digest, value) for digest, value in entries]
        with self.connection:
            self.connection.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?)", rows)


@contextmanager
def open_namespace(name: str) -> Iterator[Namespace]:
    """Yield the cache namespace `name`, and convert SQLite errors to `EvenhandError`."""
    path = paths.get_cache_directory() / "pictures.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=120)) as connection:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS entries"
                " (recipe TEXT, digest TEXT, value BLOB, PRIMARY KEY (recipe, digest))"
            )
            yield Namespace(connection, name)
    except sqlite3.Error as error:
        raise EvenhandError(
            f"The cache {path} cannot be used: {error}. Free some disk space, or delete the "
            "cache: on the Runs page, or by `evenhand delete cache`."
        ) from error


def get_or_compute(name: str, key: str, compute: Callable[[], bytes]) -> bytes:
    """Return the value of `key` in the namespace `name`. On a miss, store `compute()` first."""
    with open_namespace(name) as namespace:
        value = namespace.get(key)
        if value is None:
            value = compute()
            namespace.put([(key, value)])
    return value


def get_size() -> int:
    """Return the size of the cache in bytes."""
    return files.compute_directory_size(paths.get_cache_directory())


def clear() -> None:
    files.delete_directory(paths.get_cache_directory())
