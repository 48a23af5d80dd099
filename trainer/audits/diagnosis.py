"""The shortcuts that a model relies on, and the groups that it fails on, without bias labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.audits.failure_groups import (
    CLUSTER_NAME,
    FailureGroup,
    find_failure_groups,
    list_partitions,
)
from trainer.audits.held_out import HeldOutMask, HeldOutSet
from trainer.audits.predictor import Predictions, Predictor
from trainer.audits.reliance import (
    MeasuredAccuracy,
    Reliance,
    add_model_specific_findings,
    measure_reliance,
)
from trainer.data.bias_descriptions import MODEL_LABELLED
from trainer.metrics.groups import Attribute
from trainer.models.search_result import SearchResult, to_records
from trainer.shortcuts.findings import Shortcut
from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress
from trainer.zero_shot import naming

_EXAMPLE_COUNT = 8
_MEMORIZATION_ACCURACY = 0.98
# As a fraction of the range from chance to perfect accuracy.
_MIN_GAIN_OVER_CHANCE = 0.1


class MeasuredShortcut(Shortcut):
    reliance: Reliance | None
    """None if it cannot be measured."""


@dataclass(frozen=True, repr=False)
class Diagnosis(SearchResult):
    """What `trainer.find_shortcuts` returns for a model."""

    classes: Attribute
    predictions: Predictions
    held_out: HeldOutMask
    held_out_issues: Sequence[DataIssue]
    reliances: dict[int, Reliance | None]
    """By shortcut number."""
    failure_groups: list[FailureGroup]

    @property
    def shortcuts(self) -> list[MeasuredShortcut]:
        """The shortcuts that the model relies on, by descending reliance."""
        return [item for item in self._ranked if item.reliance and item.reliance.is_shown]

    @property
    def other_shortcuts(self) -> list[MeasuredShortcut]:
        """The shortcuts in the data on which no significant reliance was measured."""
        return [item for item in self._ranked if not (item.reliance and item.reliance.is_shown)]

    @property
    def accuracy(self) -> MeasuredAccuracy:
        """The accuracy on the held-out images, or on all images if none is held out."""
        mask, is_correct = self._is_measured, self.predictions.is_correct
        return MeasuredAccuracy.measure(is_correct[mask], self.held_out.get_status(mask))

    @property
    def data_issues(self) -> Sequence[DataIssue]:
        return [*self.dataset.issues, *self.held_out_issues]

    @property
    def verdict(self) -> str:
        search, count = self.findings.search, len(self.shortcuts)
        if count:
            text = f"The model leans on {count} {'shortcuts' if count > 1 else 'shortcut'}."
        elif not search.shortcuts:
            text = f"{search.verdict} So there was none to test the model on."
        elif not all(reliance and reliance.is_conclusive for reliance in self.reliances.values()):
            text = "It cannot be told whether the model leans on all that the data offers."
        else:
            text = "The model shows no reliance on what the data offers."
        if count := len(self.failure_groups):
            text += f" It fails on {count} {'groups' if count > 1 else 'group'} of images."
        return " ".join([*self.cautions, text])

    @property
    def cautions(self) -> list[str]:
        """Warnings that the model is near chance, or may have memorized the images."""
        predictions, cautions = self.predictions.take(self._is_measured), []
        labels, is_correct = predictions.labels, predictions.is_correct
        recalls = [is_correct[labels == label].mean() for label in np.unique(labels)]
        average, chance = np.mean(recalls), 1 / max(len(recalls), 2)
        if average < chance + _MIN_GAIN_OVER_CHANCE * (1 - chance):
            cautions.append(
                f"The model averages only {average:.0%} over the classes, where guessing gets "
                f"{chance:.0%}. Check the order of its classes and how its images are prepared."
            )
        has_counterfactuals = all(item and item.edited_pictures for item in self.reliances.values())
        is_reliable = self.accuracy.is_held_out or has_counterfactuals or self.shortcuts
        if self.accuracy.share >= _MEMORIZATION_ACCURACY and not is_reliable:
            cautions.append(
                "The model gets next to every image right. If it was trained on these, that "
                "hides what it leans on: give it images that it has not seen."
            )
        return cautions

    def find_missed_limits(self, limit: float) -> list[str]:
        """Return a sentence per reliance over `limit`, and per reason why one is not known."""
        missed = self.cautions
        if not self.findings.search.was_possible:
            missed.append(self.findings.search.verdict)
        for item in self._ranked:
            if item.reliance and item.reliance.drop > limit:
                drop = item.reliance.drop
                missed.append(
                    f"The reliance on “{item.name}” is {drop:.4g}; the limit is {limit:g}."
                )
            elif not (item.reliance and item.reliance.is_conclusive):
                missed.append(f"Too few held-out images conflict with “{item.name}” to measure it.")
        return missed

    def sort_by_error(self, mask: np.ndarray) -> np.ndarray:
        """Return the predicted rows in `mask`, by ascending probability of their label."""
        rows = np.flatnonzero(mask & self.predictions.is_answered)
        return rows[np.argsort(self.predictions.label_probabilities[rows], kind="stable")]

    def suggest_names(self, phrases: Sequence[str], progress: Progress) -> None:
        """Name the shortcuts, and also the failure groups that are embedding clusters."""
        super().suggest_names(phrases, progress)
        framing, margins = self.preprocessing.framing, np.zeros(len(self.dataset))
        for group in self.failure_groups:
            if group.name == CLUSTER_NAME:
                suggestion = naming.suggest_name(
                    self.dataset, group.members.astype(int), margins, 2, framing, phrases, progress
                )
                phrase = suggestion.topic and suggestion.sides[1]
                name = f"{phrase} {MODEL_LABELLED}" if phrase else naming.NO_CLEAR_NAME
                group.name = f"{CLUSTER_NAME}: {name}"

    def to_json(self) -> dict[str, Any]:
        groups = []
        for group in self.failure_groups:
            paths = self.dataset.paths[self.sort_by_error(group.members)[:_EXAMPLE_COUNT]]
            groups.append(group.model_dump() | {"examples": list(map(str, paths))})
        return super().to_json() | {
            "other_shortcuts": to_records(self.other_shortcuts),
            "accuracy": self.accuracy.model_dump(),
            "cautions": self.cautions,
            "failure_groups": groups,
        }

    def __repr__(self) -> str:
        lines = [f"{self.verdict} Its accuracy is {self.accuracy.share:.1%}."]
        for item in self._ranked:
            drop = f"{item.reliance.drop:.1%}" if item.reliance else "not measured"
            lines.append(f"Shortcut {item.number}. {item.name}: reliance {drop}")
        for group in self.failure_groups:
            lines.append(f"Group {group.number}. {group.name}: accuracy {group.accuracy.share:.1%}")
        return "\n".join(lines)

    @property
    def _is_measured(self) -> np.ndarray:
        is_measured = self.predictions.is_answered & self.held_out.mask
        return is_measured if is_measured.any() else self.predictions.is_answered

    @property
    def _ranked(self) -> list[MeasuredShortcut]:
        """All shortcuts by descending reliance, with the unmeasured ones last."""
        named = super().shortcuts
        measured = [MeasuredShortcut(**dict(s), reliance=self.reliances[s.number]) for s in named]
        return sorted(measured, key=lambda item: -item.reliance.drop if item.reliance else 1)

    def _make_columns(self, shortcuts: Sequence[Shortcut] | None = None) -> dict[str, Any]:
        predicted = np.array([*self.classes.values, None], object)[self.predictions.predicted]
        groups = {f"failure_group_{group.number}": group.members for group in self.failure_groups}
        return {"prediction": predicted} | super()._make_columns(self._ranked) | groups


def diagnose_model(
    search: SearchResult, predictor: Predictor, held_out: HeldOutSet, progress: Progress
) -> Diagnosis:
    """Measure the reliance of `predictor` on each finding of `search`, and find failure groups."""
    dataset, mask = search.dataset, held_out.get_mask(search.dataset)
    progress.start_stage("Predicting", len(dataset))
    predictions = predictor.predict(dataset, np.arange(len(dataset)), progress)
    if not predictions.is_answered.any():
        raise EvenhandError("None of the predictions is for an image that can be used.")
    extended, added = add_model_specific_findings(
        search, predictor, lambda: predictions, mask, progress
    )
    reliances = {
        shortcut.number: measure_reliance(search, shortcut, predictor, predictions, mask, progress)
        for shortcut in search.findings.search.shortcuts
    } | added
    classes = predictor.get_classes(dataset.target)
    groups = find_failure_groups(list_partitions(extended), predictions, mask, classes)
    inherited = dataset, extended.findings, search.data, search.preprocessing
    return Diagnosis(*inherited, classes, predictions, mask, held_out.issues, reliances, groups)
