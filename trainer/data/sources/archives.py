"""Extracting zip and tar archives, with guards against path traversal and decompression bombs."""

import hashlib
import io
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from trainer.data.sources.listing import is_hidden
from trainer.utils import files, limits, paths
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_SUFFIX = re.compile(r"\.(zip|tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)


def is_archive(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def get_stem(name: str) -> str:
    """Return the file name `name` without its suffix. `.tar.gz` counts as one suffix."""
    return _SUFFIX.sub("", name) if is_archive(name) else Path(name).stem


def extract_cached(path: Path, extract: Callable[[IO[bytes], Path], None]) -> Path:
    """Return a cache directory keyed by the content of `path`. On a miss, `extract` fills it."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
        directory = paths.get_cache_directory() / "zips" / digest
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.exists():
                with files.create_directory(directory, flush=False) as temporary_directory:
                    extract(file, temporary_directory)
    return directory


def extract_archive(name: str, file: IO[bytes], directory: Path, progress: Progress) -> None:
    """Extract the non-hidden members of `file` into `directory`. `name` gives the format."""
    extract = _extract_zip if name.lower().endswith(".zip") else _extract_tar
    extract(file, directory, progress)


class SizeBudget:
    """Limits the bytes extracted into `directory` from a file of `compressed_size` bytes."""

    def __init__(self, compressed_size: int, directory: Path, description: str) -> None:
        ratio_limit = limits.MAX_COMPRESSION_RATIO * compressed_size
        limit = max(limits.MAX_RATIO_EXEMPT_BYTES, ratio_limit)
        self._limit = min(limit, limits.MAX_ARCHIVE_BYTES)
        self._free = shutil.disk_usage(directory).free
        self._description = description
        self._used = 0

    def consume(self, byte_count: int) -> None:
        """Add `byte_count` to the total. Raise if that exceeds the limit or the free disk space."""
        self._used += byte_count
        limits.check_limit(self._used, self._limit, f"bytes in the unpacked {self._description}")
        if self._used > self._free:
            raise EvenhandError(
                f"Unpacking needs {self._used:,} bytes or more, and only {self._free:,} are free."
            )


def _extract_zip(file: IO[bytes], directory: Path, progress: Progress) -> None:
    budget = SizeBudget(file.seek(0, io.SEEK_END), directory, "zip")
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            limits.check_limit(len(members), limits.MAX_ROWS, "files in the zip")
            # zipfile stops reading a member at its declared size, so this sum can be trusted.
            budget.consume(sum(member.file_size for member in members))
            destinations = [resolve_destination(directory, _decode_name(m)) for m in members]
            progress.start_stage("Unpacking", len(members))
            for member, destination in zip(members, destinations, strict=True):
                if destination and not member.is_dir():
                    _validate_zip_member(member)
                    with archive.open(member) as content:
                        write_file(content, destination)
                progress.advance()
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError) as error:
        raise EvenhandError(f"The zip is damaged or cut short: {error}.") from error


def _extract_tar(file: IO[bytes], directory: Path, progress: Progress) -> None:
    """Validate each member while streaming, since a tar has no index to check in advance."""
    compressed_size = file.seek(0, io.SEEK_END)
    budget = SizeBudget(compressed_size, directory, "archive")
    offset = file.seek(0)
    progress.start_stage("Unpacking", compressed_size)
    try:
        with tarfile.open(fileobj=file) as archive:
            for member_count, member in enumerate(archive, start=1):
                limits.check_limit(member_count, limits.MAX_ROWS, "files in the archive")
                budget.consume(member.size)
                destination = resolve_destination(directory, member.name)
                if destination and not member.isdir():
                    with _open_tar_member(member, archive, directory, budget) as content:
                        write_file(content, destination)
                progress.advance(file.tell() - offset)
                offset = file.tell()
            archive.fileobj.read(limits.MEGABYTE)  # The checksum is verified at end of stream.
    except Exception as error:  # The codecs' exceptions have no common base class.
        if isinstance(error, EvenhandError) or getattr(error, "errno", None):
            raise  # A validation error or a disk error.
        cause = str(error).partition("\n")[0].rstrip(":")
        raise EvenhandError(f"The archive is damaged or cut short: {cause}.") from error
    progress.advance(compressed_size - offset)


def _open_tar_member(
    member: tarfile.TarInfo, archive: tarfile.TarFile, directory: Path, budget: SizeBudget
) -> IO[bytes]:
    """Open a regular `member`, or the already extracted target of a hard link. Reject others."""
    if member.isfile() and (content := archive.extractfile(member)):
        return content
    link_target = resolve_destination(directory, member.linkname) if member.islnk() else None
    if link_target and link_target.is_file():
        budget.consume(link_target.stat().st_size)
        return link_target.open("rb")
    raise EvenhandError(f"The member {member.name!r} is a link or a device. Pack the file itself.")


def resolve_destination(directory: Path, name: str) -> Path | None:
    """Return `directory / name`, or None for a hidden file. Reject a `name` that escapes."""
    parts = [component for component in re.split(r"[/\\]", name) if component not in ("", ".")]
    if ".." in parts or re.match(r"[/\\]|[A-Za-z]:", name) or "\0" in name:
        raise EvenhandError(f"The name {name!r} points outside the upload.")
    if not parts or name.endswith("\\") or any(map(is_hidden, parts)):
        return None
    destination = directory.joinpath(*parts)
    if not destination.is_relative_to(directory):  # A drive letter in a later part, on Windows.
        raise EvenhandError(f"The name {name!r} points outside the upload.")
    return destination


def write_file(content: IO[bytes], destination: Path) -> None:
    """Copy `content` to `destination`, which must not exist, creating its parent directories."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("xb") as file:
            shutil.copyfileobj(content, file)
    except (FileExistsError, NotADirectoryError) as error:
        raise EvenhandError(f"The upload holds the name {destination.name!r} twice.") from error


def _decode_name(member: zipfile.ZipInfo) -> str:
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 names without setting the flag.
            return member.filename.encode("cp437").decode("utf-8")
    return member.filename


def _validate_zip_member(member: zipfile.ZipInfo) -> None:
    if stat.S_ISLNK(member.external_attr >> 16):
        raise EvenhandError(f"{member.filename!r} in the zip is a link. Zip the file itself.")
    if member.flag_bits & _ENCRYPTED_FLAG:
        raise EvenhandError("The zip has a password. Save it without one.")
    # zipfile decompresses other methods a whole block at once, with no bound on memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise EvenhandError("The zip uses an unsupported compression method. Use Deflate.")
