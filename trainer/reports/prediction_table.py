"""Several models' predictions for one image, as a table row for display and for download."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainer.metrics.groups import Attribute
from trainer.models.prediction import Prediction
from trainer.reports import labels


@dataclass(frozen=True)
class PredictionRow:
    file: str
    target: Attribute
    predictions: Mapping[str, Prediction] = field(default_factory=dict)
    """By method name."""
    face: tuple[int, int] | None = None
    """The predicted face's rank by size, starting at 1, and the number of faces."""
    problem: str = ""
    """The error message, if there are no predictions."""

    @property
    def note(self) -> str:
        """The row's error and warnings."""
        notes = [self.problem] if self.problem else []
        if has_disagreement(self.predictions):
            notes.append("Models disagree")
        if any(prediction.unfamiliar for prediction in self.predictions.values()):
            notes.append(labels.OOD_LABEL)
        if self.face and self.face[1] > 1:
            notes.append("Face {} of {}".format(*self.face))
        return "; ".join(notes)

    def format_cells(self, titles: Mapping[str, str]) -> dict[str, str]:
        """Return the row as text, with a column for each method in `titles`."""
        cells = {"File": self.file, "Note": self.note} | dict.fromkeys(titles.values(), "")
        for method, prediction in self.predictions.items():
            cells[titles[method]] = labels.format_prediction(self.target, prediction)
        return cells

    def to_record(self) -> dict[str, Any]:
        """Return the row with numeric cells, which are None for an out-of-distribution image."""
        record: dict[str, Any] = {"file": self.file, "note": self.note}
        if self.face:
            record["face"], record["faces"] = self.face
        for method, prediction in self.predictions.items():
            pairs = zip(self.target.names, prediction.probabilities.values(), strict=True)
            cells: dict[str, Any] = {method: prediction.name}
            cells |= {f"{method} P({name})": probability for name, probability in pairs}
            if prediction.threshold:
                cells[f"{method} threshold"] = prediction.threshold
            record |= dict.fromkeys(cells) if prediction.unfamiliar else cells
        return record


def has_disagreement(predictions: Mapping[str, Prediction]) -> bool:
    """Return whether the in-distribution `predictions` have different labels."""
    return len({result.label for result in predictions.values() if not result.unfamiliar}) > 1
