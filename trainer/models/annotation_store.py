"""Reading and changing the user's names and checks for the findings of a task's models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.models import annotations
from trainer.models.model import Model
from trainer.shortcuts.findings import Shortcut
from trainer.utils.errors import EvenhandError
from trainer.zero_shot.naming import Suggestion


class AnnotationStore:
    """Reads from `search_model`. Writes to all `models`, since each may be moved alone."""

    def __init__(self, search_model: Model | None, models: Iterable[Model]) -> None:
        self._search_model, self._models = search_model, list(models)

    def get(self, shortcut: Shortcut) -> annotations.ShortcutAnnotation:
        assert self._search_model is not None
        return self._search_model.annotations.get(shortcut)

    def get_attribute(self, shortcut: Shortcut) -> Attribute:
        """Return `shortcut` as a bias attribute, under the user's names."""
        assert self._search_model is not None
        return self._search_model.annotations.get_attribute(shortcut)

    def get_attribute_values(self, split: str, shortcut: Shortcut) -> np.ndarray | None:
        """Return each image's value in `split`. The user's checks override inferred val values."""
        assignments = self._search_model.get_assignments(split) if self._search_model else None
        if assignments is None:
            return None
        values = assignments.attribute_values[:, shortcut.number - 1].copy()
        if split == "val":
            for index, value in self.get(shortcut).checked.items():
                if value != UNKNOWN and index < len(values):
                    values[index] = value
        return values

    def rename(self, shortcut: Shortcut, name: str, value_names: Sequence[str]) -> None:
        """Set the `name` and `value_names` of `shortcut`. An empty string restores the default."""
        default = self.get(shortcut).get_suggested_attribute(shortcut)
        name = name.strip() or default.name
        pairs = zip(value_names, default.values, strict=True)
        value_names = [value_name.strip() or fallback for value_name, fallback in pairs]
        if len(set(value_names)) < len(value_names):
            raise EvenhandError("Each side needs a name of its own.")
        assert self._search_model and self._search_model.card.search
        others = [other for other in self._search_model.card.search.shortcuts if other != shortcut]
        if name in [self.get(other).resolve_names(other)[0] for other in others]:
            raise EvenhandError(f"Another shortcut is called {name!r} already.")
        # A default is stored as empty, so that a later zero-shot suggestion can replace it.
        self._update(
            shortcut,
            name="" if name == default.name else name,
            sides=[] if tuple(value_names) == default.values else value_names,
        )

    def save_suggestion(self, shortcut: Shortcut, suggestion: Suggestion) -> None:
        """Store a zero-shot `suggestion`. Names that the user has set take precedence."""
        self._update(shortcut, suggestion=suggestion)

    def record_checks(self, shortcut: Shortcut, values: Mapping[int, int]) -> None:
        """Store the attribute `values` that the user chose, by validation row index."""
        self._update(shortcut, checked={**self.get(shortcut).checked, **values})

    def clear_checks(self, shortcut: Shortcut) -> None:
        self._update(shortcut, checked={})

    def _update(self, shortcut: Shortcut, **changes: Any) -> None:
        updated = self.get(shortcut).model_copy(update=changes)
        user_default = updated
        if not updated.checked and "checked" not in changes:
            # A new name must not erase the checks that other models left in the user default.
            checked = annotations.load_user_default(shortcut).checked
            user_default = updated.model_copy(update={"checked": checked})
        annotations.save_user_default(shortcut, user_default)
        for model in self._models:
            if model.card.search and shortcut in model.card.search.shortcuts:
                stored = annotations.read_annotations(model.folder)
                stored.shortcuts[shortcut.key] = updated
                annotations.write_annotations(model.folder, stored)
