"""Atomic file operations: a kill or a full disk never leaves a partial write or deletion."""

import json
import os
import platform
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from trainer.utils.errors import EvenhandError, describe_error

# The prefix identifies the host: a directory may be shared, and a PID is valid on one host only.
_TEMPORARY_PREFIX = f".evenhand-{zlib.crc32(platform.node().encode()):08x}"
_TEMPORARY_NAME = re.compile(re.escape(_TEMPORARY_PREFIX) + r"-(\d+)-[0-9a-f]{8}")
_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 1, 2)


class DestinationExistsError(EvenhandError):
    """`create_directory` found its destination occupied."""


def resolve_path(path: str | os.PathLike) -> Path:
    """Return the user's `path` with `~` expanded. Raise `EvenhandError` for any other type."""
    if not isinstance(path, str | os.PathLike):
        raise EvenhandError(f"A path is needed here, and not a {type(path).__name__}.")
    return Path(path).expanduser()


def require_new_path(file: str | os.PathLike) -> Path:
    """Return `resolve_path(file)`. Raise `EvenhandError` if it exists."""
    path = resolve_path(file)
    if path.exists():
        raise EvenhandError(f"{path} already exists. Delete it, or choose another name.")
    return path


def _make_temporary_path(sibling: Path) -> Path:
    """Return a hidden, unused path in the directory of `sibling`, so that a rename is atomic."""
    return sibling.with_name(f"{_TEMPORARY_PREFIX}-{os.getpid()}-{secrets.token_hex(4)}")


@contextmanager
def create_file(destination: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `destination` if the block succeeds."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_files(destination.parent)
    temporary_path = _make_temporary_path(destination)
    try:
        yield temporary_path
        _sync_to_disk(temporary_path)
        _replace_with_retries(temporary_path, destination)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(destination: Path, content: bytes) -> None:
    with create_file(destination) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(destination: Path, text: str) -> None:
    write_bytes(destination, text.encode())


@contextmanager
def create_directory(destination: Path, *, flush: bool = True) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `destination` if the block succeeds.

    With `flush`, its files are synced to disk first. Existing files are never replaced.
    """
    with create_temporary_directory(destination) as directory:
        yield directory
        if flush:
            for path in directory.iterdir():
                _sync_to_disk(path)
        try:
            directory.rename(destination)
        except OSError as error:
            if not destination.exists():
                raise
            raise DestinationExistsError(f"{destination} already exists and was kept.") from error


@contextmanager
def create_temporary_directory(sibling: Path) -> Iterator[Path]:
    """Yield a hidden directory next to the path `sibling`, and delete it on exit."""
    sibling.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_files(sibling.parent)
    directory = _make_temporary_path(sibling)
    directory.mkdir()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link the immutable file `source` to `destination`, or copy it if linking fails."""
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)


def delete_directory(directory: Path) -> None:
    """Delete `directory`. It is hidden first, so an interrupted deletion is never visible."""
    if directory.exists():
        shutil.rmtree(directory.rename(_make_temporary_path(directory)))
        remove_stale_files(directory.parent)


def remove_stale_files(directory: Path) -> None:
    """Remove the temporary files that dead processes of this host left in `directory`."""
    for path in directory.glob(".evenhand-*"):
        match = _TEMPORARY_NAME.fullmatch(path.name)
        if match and not psutil.pid_exists(int(match[1])):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def list_visible_directories(parent: Path) -> list[Path]:
    return sorted(path for path in parent.glob("[!.]*") if path.is_dir())


def is_inside(path: Path, directory: Path) -> bool:
    """Return whether `path` is under `directory` after symlinks and `..` are resolved."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory))


def compute_directory_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def make_slug(text: str) -> str:
    """Convert `text` to a short directory name that is valid on every platform."""
    return re.sub(r"[\W_]+", "-", text.lower())[:40].strip("-") or "data"


def _replace_with_retries(source: Path, destination: Path) -> None:
    """Rename `source` over `destination`, which Windows refuses while a reader has it open."""
    for delay_seconds in _RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay_seconds)
    source.replace(destination)


def _sync_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def read_versioned[T: BaseModel](path: Path, record_type: type[T], max_version: int) -> T:
    """Parse the JSON file `path` as `record_type`, if its `format_version` <= `max_version`."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields["format_version"]
        if version > max_version:
            raise EvenhandError(
                f"{path} has format version {version}, and this Evenhand reads up to "
                f"{max_version}. Upgrade Evenhand to open it."
            )
        return record_type.model_validate(fields)
    except (ValidationError, OSError) as error:
        raise EvenhandError(f"{path} is damaged: {describe_error(error)}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise EvenhandError(f"{path} is damaged, or is not Evenhand's ({error!r}).") from error
