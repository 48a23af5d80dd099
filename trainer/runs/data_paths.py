"""The paths that users entered for the training data of models that have no run."""

from pathlib import Path

from trainer.utils import files, paths


def read_data_path(fingerprint: str) -> str:
    """Return the saved path of the data set with `fingerprint`, or ""."""
    try:
        return _get_file(fingerprint).read_text("utf-8", "replace")
    except FileNotFoundError:
        return ""


def save_data_path(fingerprint: str, text: str) -> None:
    """Save the path in `text`, which may be quoted or relative. An empty `text` removes it."""
    if path := text.strip("\"' "):
        files.write_text(_get_file(fingerprint), str(Path(path).expanduser().absolute()))
    else:
        _get_file(fingerprint).unlink(missing_ok=True)


def _get_file(fingerprint: str) -> Path:
    return paths.get_notes_directory() / "data-paths" / f"{files.make_slug(fingerprint)}.txt"
