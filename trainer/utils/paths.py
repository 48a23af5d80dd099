"""The directories that Evenhand writes to. If EVENHAND_HOME is set, all are under it."""

import os
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

SHIPPED_MODELS = Path(__file__).resolve().parents[2] / "exported_models"


def _get_root(get_platform_default: Callable[..., Path]) -> Path:
    if home := os.environ.get("EVENHAND_HOME"):
        return Path(home).expanduser().resolve()
    return get_platform_default("evenhand", appauthor=False)


def get_runs_directory() -> Path:
    return _get_root(user_data_path) / "runs"


def get_audits_directory() -> Path:
    return _get_root(user_data_path) / "audits"


def get_uploads_directory() -> Path:
    return _get_root(user_data_path) / "uploads"


def get_results_directory() -> Path:
    return _get_root(user_data_path) / "results"


def get_repaired_directory() -> Path:
    return _get_root(user_data_path) / "repaired"


def get_notes_directory() -> Path:
    return _get_root(user_data_path) / "notes"


def get_trash_directory() -> Path:
    return _get_root(user_data_path) / "trash"


def get_backbones_directory() -> Path:
    return _get_root(user_cache_path) / "backbones"


def get_cache_directory() -> Path:
    """Return the directory of the data that can be recomputed offline."""
    return _get_root(user_cache_path) / "cache"
