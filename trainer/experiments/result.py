"""The result of a comparison or a study, and the directory that stores it."""

import hashlib
import html
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainer.utils import files, paths, trash
from trainer.utils.errors import EvenhandError

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
_MARKER_FILE = "kind.txt"

ResultRow = dict[str, str | int | float | None]


class Point(BaseModel):
    series: str
    x: float | str
    y: float
    low: float | None = None
    high: float | None = None


class Figure(BaseModel):
    title: str
    kind: Literal["lines", "categories", "markers", "cloud"]
    x_title: str
    y_title: str
    points: list[Point]


class ExperimentResult(BaseModel):
    format_version: int = FORMAT_VERSION
    title: str
    method: str
    """A description of how the metrics were measured."""
    table: list[ResultRow]
    """Rounded and formatted for display."""
    records: list[ResultRow]
    """The same rows as plain numbers, with rates as fractions of 1."""
    figures: list[Figure]

    def __repr__(self) -> str:
        import pandas as pd

        return f"{self.title}\n{pd.DataFrame(self.table).to_string(index=False)}\n{self.method}"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        import pandas as pd

        table = pd.DataFrame(self.table).to_html(index=False)
        return f"<h4>{html.escape(self.title)}</h4>{table}<p>{html.escape(self.method)}</p>"


def get_default_directory(experiment_name: str, data_name: str, identity: str, scope: str) -> Path:
    """Return a directory whose name ends in hashes of `identity` and `scope`.

    `scope` is the methods and seeds. Results with the same `identity` can share their models.
    """
    hashes = [hashlib.sha256(text.encode()).hexdigest() for text in (identity, scope)]
    name = f"{experiment_name}-{files.make_slug(data_name)}-{hashes[0][:6]}-{hashes[1][:4]}"
    return paths.get_results_directory() / name


def list_related_directories(directory: Path) -> list[Path]:
    """Return the default directories that differ from `directory` at most in their scope."""
    if directory.parent != paths.get_results_directory():
        return []
    prefix = directory.name.rpartition("-")[0]
    return [other for other in _list_directories() if other.name.rpartition("-")[0] == prefix]


def archive_previous(directory: Path, new_result: ExperimentResult) -> None:
    """Copy the result files in `directory` to `earlier-N` if they differ from `new_result`."""
    if (directory / RESULT_FILE).exists() and load_result(directory) != new_result:
        archive = directory / f"earlier-{len(_list_archives(directory)) + 1}"
        with files.create_directory(archive) as temporary_directory:
            for pattern in (RESULT_FILE, "table.*", "figure-*.svg"):
                for path in directory.glob(pattern):
                    shutil.copy2(path, temporary_directory)


def reserve_directory(directory: Path, experiment_name: str) -> None:
    """Mark `directory` for `experiment_name`, or raise if its content could be overwritten."""
    marker = directory / _MARKER_FILE
    if marker.exists() and marker.read_text(encoding="utf-8") == experiment_name:
        return
    if any(directory.glob("[!.]*")):
        raise EvenhandError(f"{directory} holds other things, and was kept. Choose an empty --out.")
    files.write_text(marker, experiment_name)


def load_result(directory: Path) -> ExperimentResult:
    return files.read_versioned(directory / RESULT_FILE, ExperimentResult, FORMAT_VERSION)


def list_finished(extra_directories: Sequence[Path] = ()) -> dict[str, Path]:
    """Return the directories of finished and archived results by name, the newest first."""
    directories = {str(path): path for path in extra_directories}
    directories |= {path.name: path for path in _list_directories()}
    for name, path in list(directories.items()):
        directories |= {f"{name}/{archive.name}": archive for archive in _list_archives(path)}
    finished = [item for item in directories.items() if (item[1] / RESULT_FILE).is_file()]
    return dict(sorted(finished, key=lambda item: -(item[1] / RESULT_FILE).stat().st_mtime))


def list_names() -> list[str]:
    return [directory.name for directory in _list_directories()]


def delete_result(name: str) -> None:
    if name not in list_names():
        raise EvenhandError(f"There is no result {name!r}. `evenhand list` shows them.")
    trash.move_to_trash("result", name)


def _list_directories() -> list[Path]:
    return files.list_visible_directories(paths.get_results_directory())


def _list_archives(directory: Path) -> list[Path]:
    return sorted(directory.glob("earlier-*"))
