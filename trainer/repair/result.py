"""The result of a repair."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.audits.model_comparison import AccuracyChange, make_change_table
from trainer.repair.assessment import RepairAssessment
from trainer.repair.views import ViewSource
from trainer.utils.data_issues import DataIssue
from trainer.utils.notebook import NotebookResult

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class RepairResult(NotebookResult):
    """What `trainer.repair_model` returns."""

    model: Any
    """A module, or the path of an ONNX file. It has the original weights unless `is_improved`."""
    path: Path | None
    """Where the repaired model was written, if it was."""
    shortcut_names: list[str]
    """The findings and labelled biases that the repair was fitted against."""
    rejection_reason: str
    """Why the model was left as it is, or ""."""
    assessment: RepairAssessment | None
    """None if there was nothing to repair."""
    cautions: list[str]
    data_issues: list[DataIssue]
    source: ViewSource | None = None

    @property
    def is_improved(self) -> bool:
        return not self.rejection_reason

    @property
    def verdict(self) -> str:
        if not self.is_improved or self.assessment is None:
            return f"No gain was shown, so the model is unchanged. {self.rejection_reason}"
        item = self.assessment
        cost = f"Plain accuracy went {item.overall.describe()}."
        if item.has_training_images:
            return (
                "Repaired: it does better on images that conflict with the shortcut, but too few "
                f"of those are held out to say how well. {cost}"
            )
        if item.rests_on_copies:
            return (
                "Repaired, as far as edited copies show. Too few real held-out images conflict "
                "with the shortcut, so it may be no better on those: collect some and test it. "
                f"{cost}"
            )
        change = "from {:.0%} to {:.0%}".format(*item.worst_group)
        return f"Repaired: the worst group's accuracy went {change}. {cost}"

    @property
    def changes(self) -> list[AccuracyChange]:
        if (item := self.assessment) is None:
            return []
        groups = [] if item.has_training_images or item.rests_on_copies else item.groups
        rows = item.overall, item.real_conflicting, item.edited_conflicting, *groups
        return list(filter(None, rows))

    @property
    def table(self) -> pd.DataFrame:
        """The held-out accuracy before and after: overall, on conflicting images and by group."""
        return make_change_table(self.changes)

    def to_json(self) -> dict[str, Any]:
        """Return the object that `evenhand repair --json` prints."""
        item = self.assessment
        before, after = None, None
        if item and not (item.has_training_images or item.rests_on_copies):
            before, after = item.worst_group
        return {
            "verdict": self.verdict,
            "is_improved": self.is_improved,
            "path": self.path and str(self.path),
            "shortcuts": self.shortcut_names,
            "worst_group": {"before": before, "after": after},
            "changes": [change.model_dump() for change in self.changes],
            "cautions": self.cautions,
            "data_issues": [issue.model_dump() for issue in self.data_issues],
        }

    def __repr__(self) -> str:
        return " ".join([self.verdict, *self.cautions])
