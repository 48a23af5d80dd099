"""Looks up a `method` by name or by file path. A file that assigns ABOUT defines a method.

Importing a method imports torch, which is too slow for the dashboard. So index.json stores each
built-in file's ABOUT under its hash, and only a new or changed file is imported to read it.
`python -m trainer.methods.registry` rebuilds the index.
"""

import hashlib
import importlib
import os
import runpy
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from trainer.methods.about import About
from trainer.utils import files
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

if TYPE_CHECKING:
    from trainer.methods.base import Method

BASELINE = "vanilla"
DEFAULT_LABEL_FREE = "echo-pd"
DEFAULT_METHODS = (BASELINE, "echoes", "active-pd", DEFAULT_LABEL_FREE)
FILES_VARIABLE = "EVENHAND_METHODS"
INDEX = Path(__file__).with_name("index.json")

_INDEX_FORMAT = TypeAdapter(dict[str, About])


def list_methods() -> dict[str, About]:
    """Return the built-in methods and those that EVENHAND_METHODS names, default ones first."""
    return {name: get_about(name) for name in sort_names(_list_paths())}


def resolve_method(method: str) -> str:
    """Return `method` unchanged if it is a name, and as an absolute path if it is a .py file."""
    return str(Path(method).expanduser().resolve()) if method.endswith(".py") else method


def get_name(method: str) -> str:
    return files.make_slug(_get_path(method).stem)


def get_external_digest(method: str) -> str | None:
    """Hash the file of `method`, to detect stale models. Return None for a built-in method."""
    return None if method in _list_built_in_paths() else _hash_file(_get_path(method))


def get_about(method: str) -> About:
    path = _get_path(method)
    return _load_about(path, path.stat().st_mtime_ns)


def get_title(method: str) -> str:
    """Return the title of `method`, or `method` itself if this installation lacks it."""
    return get_about(method).title if method.endswith(".py") or method in _list_paths() else method


def sort_names(names: Iterable[str]) -> list[str]:
    """Sort `names`: the default methods in their order, then the others alphabetically."""
    ranks = {name: index for index, name in enumerate(DEFAULT_METHODS)}
    return sorted(names, key=lambda name: (ranks.get(name, len(ranks)), name))


def get_method_class(method: str) -> type[Method]:
    from trainer.methods.base import Method

    path = _get_path(method)
    namespace = _load_namespace(path, path.stat().st_mtime_ns)
    classes = [
        value
        for value in namespace.values()
        if isinstance(value, type) and issubclass(value, Method)
        if value.__module__ == namespace["__name__"]
    ]
    if len(classes) != 1:
        raise EvenhandError(f"{path} must define one subclass of Method, not {len(classes)}.")
    return classes[0]


def build_index() -> bytes:
    """Return the up-to-date content of index.json."""
    index = {
        _hash_file(path): _load_namespace(path, path.stat().st_mtime_ns)["ABOUT"]
        for path in sorted(_list_built_in_paths().values())
    }
    return _INDEX_FORMAT.dump_json(index, exclude_defaults=True, indent=1) + b"\n"


def _get_path(method: str) -> Path:
    if method.endswith(".py"):
        return Path(resolve_method(method))
    paths = _list_paths()
    if method not in paths:
        choices = format_names(sort_names(paths), 50)
        raise EvenhandError(f"There is no method {method!r}. Choose from {choices}.")
    return paths[method]


def _list_paths() -> dict[str, Path]:
    external = map(Path, filter(None, os.environ.get(FILES_VARIABLE, "").split(os.pathsep)))
    return _list_built_in_paths() | {files.make_slug(path.stem): path for path in external}


@cache
def _list_built_in_paths() -> dict[str, Path]:
    paths = [path for path in INDEX.parent.glob("*.py") if b"\nABOUT = " in path.read_bytes()]
    return {files.make_slug(path.stem): path for path in paths}


@cache
def _load_about(path: Path, mtime_ns: int) -> About:
    """Read ABOUT from the index, or else from the file at `path`. `mtime_ns` keys the cache."""
    if path.parent != INDEX.parent and files.make_slug(path.stem) in _list_built_in_paths():
        raise EvenhandError(f"There is a method {path.stem!r} already. Rename {path.name}.")
    about = _load_index().get(_hash_file(path)) or _load_namespace(path, mtime_ns).get("ABOUT")
    if not isinstance(about, About):
        raise EvenhandError(f"{path} is no method: it does not assign ABOUT.")
    return about


@cache
def _load_index() -> dict[str, About]:
    return _INDEX_FORMAT.validate_json(INDEX.read_bytes())


@cache
def _load_namespace(path: Path, mtime_ns: int) -> dict[str, Any]:
    """Execute the file at `path`, and return its globals. `mtime_ns` keys the cache."""
    if path.parent == INDEX.parent:
        return vars(importlib.import_module(f"{__package__}.{path.stem}"))
    try:
        return runpy.run_path(str(path))
    except Exception as error:  # The file is the user's, and may raise anything.
        raise EvenhandError(f"{path} cannot be read: {error!r}") from error


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


if __name__ == "__main__":
    INDEX.write_bytes(build_index())
