"""The user's changes to a trained model: its threshold, and its shortcuts' names and checks.

They are stored in the model's directory. The latest annotation of each shortcut is also stored in
the home directory, as the "user default" that newly trained models start with.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from trainer.data.bias_descriptions import MODEL_LABELLED
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.metrics.intervals import Interval, compute_rate_interval
from trainer.shortcuts.findings import Shortcut
from trainer.utils import files, paths
from trainer.zero_shot.naming import NO_CLEAR_NAME, Suggestion

FILE = "notes.json"
FORMAT_VERSION = 1
MAX_NAME_LENGTH = 40
_MAX_ROWS_TO_CHECK = 120


class ShortcutAnnotation(BaseModel):
    format_version: int = FORMAT_VERSION
    name: str = ""
    sides: list[str] = []
    """The user's name for each attribute value."""
    checked: dict[int, int] = {}
    """The attribute value that the user chose, or UNKNOWN, by validation row index."""
    suggestion: Suggestion | None = None
    """The result of zero-shot naming, if that was run."""

    def get_suggested_attribute(self, shortcut: Shortcut) -> Attribute:
        """Return `shortcut` under the suggested names, or else under its default names."""
        default = shortcut.default_attribute
        if not (self.suggestion and self.suggestion.topic):
            return default
        pairs = zip(self.suggestion.sides, default.values, strict=True)
        values = tuple(phrase or fallback for phrase, fallback in pairs)
        return Attribute(name=self.suggestion.topic, values=values, names=values)

    def resolve_names(self, shortcut: Shortcut) -> tuple[str, tuple[str, ...], bool]:
        """Return the name and value names of `shortcut`, and whether any is a suggestion."""
        default, suggested = shortcut.default_attribute, self.get_suggested_attribute(shortcut)
        name, value_names = self.name or suggested.name, tuple(self.sides) or suggested.values
        suggested_names = {suggested.name, *suggested.values} - {default.name, *default.values}
        return name, value_names, bool(suggested_names & {name, *value_names})

    def rename(self, shortcut: Shortcut) -> Shortcut:
        """Return a copy of `shortcut` under the resolved names, with any suggestion marked."""
        name, value_names, is_suggested = self.resolve_names(shortcut)
        if is_suggested:
            name = f"{name}: {' / '.join(value_names)} {MODEL_LABELLED}"
        elif self.suggestion and not self.name:
            name = f"{name}: {NO_CLEAR_NAME}"
        return shortcut.model_copy(update={"name": name, "side_names": value_names})


class ModelAnnotations(BaseModel):
    format_version: int = FORMAT_VERSION
    threshold: float | None = Field(default=None, gt=0, lt=1)
    shortcuts: dict[str, ShortcutAnnotation] = {}
    """By `Shortcut.key`."""

    def get(self, shortcut: Shortcut) -> ShortcutAnnotation:
        """Return the annotation of `shortcut`, or else the names in its user default.

        The user default's checks are omitted, because checks affect the recommendation, which must
        not depend on the machine.
        """
        if shortcut.key in self.shortcuts:
            return self.shortcuts[shortcut.key]
        return load_user_default(shortcut).model_copy(update={"checked": {}})

    def get_attribute(self, shortcut: Shortcut) -> Attribute:
        """Return `shortcut` as a bias attribute whose name marks it as inferred or suggested."""
        name, value_names, is_suggested = self.get(shortcut).resolve_names(shortcut)
        origin = MODEL_LABELLED if is_suggested else "(inferred)"
        return Attribute(name=f"{name} {origin}", values=value_names, names=value_names)


def read_annotations(model_directory: Path) -> ModelAnnotations:
    """Return the annotations stored for `model_directory`, which are empty by default."""
    for path in (_get_writable_path(model_directory), model_directory / FILE):
        if path.exists():
            return files.read_versioned(path, ModelAnnotations, FORMAT_VERSION)
    return ModelAnnotations()


def write_annotations(model_directory: Path, annotations: ModelAnnotations) -> None:
    files.write_text(_get_writable_path(model_directory), annotations.model_dump_json(indent=1))


def save_user_default(shortcut: Shortcut, annotation: ShortcutAnnotation) -> None:
    files.write_text(_get_user_default_path(shortcut), annotation.model_dump_json())


def load_user_default(shortcut: Shortcut) -> ShortcutAnnotation:
    """Return the user default of `shortcut`, or an empty annotation if it has none."""
    return load_user_defaults([shortcut]).shortcuts.get(shortcut.key, ShortcutAnnotation())


def load_user_defaults(shortcuts: list[Shortcut]) -> ModelAnnotations:
    """Return the initial annotations of a new model with these `shortcuts`."""
    annotations = ModelAnnotations()
    for shortcut in shortcuts:
        path = _get_user_default_path(shortcut)
        if path.exists():
            default = files.read_versioned(path, ShortcutAnnotation, FORMAT_VERSION)
            annotations.shortcuts[shortcut.key] = default
    return annotations


def _get_user_default_path(shortcut: Shortcut) -> Path:
    return paths.get_notes_directory() / f"{files.make_slug(shortcut.key)}.json"


def _get_writable_path(directory: Path) -> Path:
    """Return the annotation file for `directory`: in the home if that is shipped or read-only."""
    if os.access(directory, os.W_OK) and not files.is_inside(directory, paths.SHIPPED_MODELS):
        return directory / FILE
    digest = hashlib.sha256(bytes(directory.resolve())).hexdigest()[:16]
    return paths.get_notes_directory() / f"model-{digest}.json"


def select_rows_to_check(labels: np.ndarray, values: np.ndarray) -> list[int]:
    """Sample row indices round-robin from the groups of `labels` and attribute `values`.

    This favors the small groups, which decide a recommendation. The result is shuffled, so that
    its order does not reveal the inferred values.
    """
    random = np.random.default_rng(0)
    groups = labels * (values.max() + 1) + values
    ranks = np.zeros(len(labels), int)
    for group in np.unique(groups):
        ranks[groups == group] = random.permutation(np.count_nonzero(groups == group))
    return random.permutation(np.argsort(ranks, kind="stable")[:_MAX_ROWS_TO_CHECK]).tolist()


def compute_agreement(
    inferred: np.ndarray, checked: Mapping[int, int]
) -> tuple[float, Interval] | None:
    """Return the fraction of `checked` values that equal `inferred`, and its 95% interval."""
    rows = [row for row, value in checked.items() if value != UNKNOWN and row < len(inferred)]
    if not rows:
        return None
    match_count = sum(inferred[row] == checked[row] for row in rows)
    return match_count / len(rows), compute_rate_interval(match_count, len(rows))
