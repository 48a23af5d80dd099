"""The change in accuracy between two models on the same images, overall and by group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel

from trainer.audits.predictor import Predictor
from trainer.data.dataset import Dataset
from trainer.metrics.comparison import compute_paired_interval
from trainer.metrics.groups import UNKNOWN, Attribute, format_group_name
from trainer.metrics.intervals import Interval
from trainer.utils.data_issues import DataIssue
from trainer.utils.notebook import NotebookResult
from trainer.utils.progress import Progress
from trainer.utils.text import format_names

if TYPE_CHECKING:
    import pandas as pd

ALL_IMAGES = "All images"

# Some attributes, and a column of the images' values for each.
type AttributeColumns = tuple[Sequence[Attribute], np.ndarray]


class AccuracyChange(BaseModel):
    """The accuracy of two models on the same `image_count` images."""

    name: str
    image_count: int
    before: float
    after: float
    change: float
    interval: Interval
    """The paired 95% interval of `change`."""
    fixed_count: int
    broken_count: int

    @classmethod
    def measure(cls, name: str, before: np.ndarray, after: np.ndarray) -> AccuracyChange:
        """`before` and `after` say whether each model is correct, for at least one image."""
        counts = int((after & ~before).sum()), int((before & ~after).sum())
        return cls(
            name=name,
            image_count=len(before),
            before=before.mean(),
            after=after.mean(),
            change=(counts[0] - counts[1]) / len(before),
            interval=compute_paired_interval(*counts, len(before)),
            fixed_count=counts[0],
            broken_count=counts[1],
        )

    def describe(self) -> str:
        return f"from {self.before:.0%} to {self.after:.0%} of {self.image_count:,} images"


@dataclass(frozen=True, repr=False)
class ModelComparison(NotebookResult):
    """What `trainer.compare_models` returns. "Before" is the first model."""

    overall: AccuracyChange
    groups: list[AccuracyChange]
    """By ascending change."""
    grouping: str
    """A sentence that says what defines the groups."""
    untested: list[str]
    """A sentence per grouping that has one value in each class, and so no conflicting image."""
    data_issues: list[DataIssue]
    dataset: Dataset
    """The images that both models were measured on."""
    predictions: tuple[np.ndarray, np.ndarray]
    """Each model's class names for `dataset`."""

    @property
    def verdict(self) -> str:
        worse = [group for group in self.groups if group.interval[1] < 0]
        better = [group for group in self.groups if group.interval[0] > 0]
        text = (
            f"The second model is clearly worse in {len(worse)} and clearly better in "
            f"{len(better)} of {len(self.groups)} groups. Accuracy goes {self.overall.describe()}."
        )
        if (lowest := self.groups[0]).change < 0:
            text += f" The largest drop is in “{lowest.name}”, {lowest.describe()}."
        return " ".join([text, *self.untested])

    @property
    def table(self) -> pd.DataFrame:
        """A row for all images, and one per group."""
        return make_change_table([self.overall, *self.groups])

    @cached_property
    def changed_indices(self) -> np.ndarray:
        """The indices in `dataset` where the models disagree, the second model's errors first."""
        indices = np.flatnonzero(self.predictions[0] != self.predictions[1])
        is_correct = (self.predictions[1] == self._labels)[indices]
        return indices[np.argsort(is_correct, kind="stable")]

    @property
    def changed_images(self) -> pd.DataFrame:
        """A row per image on which the models disagree: its path, label and both predictions."""
        import pandas as pd

        columns = {"path": list(map(str, self.dataset.paths)), "label": self._labels}
        columns |= dict(zip(("before", "after"), self.predictions, strict=True))
        return pd.DataFrame(columns).take(self.changed_indices).reset_index(drop=True)

    def find_missed_limits(self, limit: float) -> list[str]:
        """Return a sentence per group whose accuracy drops by more than `limit`, and `untested`."""
        return self.untested + [
            f"“{group.name}” drops by {-group.change:.4g}, {group.describe()}. "
            f"The limit is {limit:g}."
            for group in (self.overall, *self.groups)
            if -group.change > limit
        ]

    def to_json(self) -> dict[str, Any]:
        """Return the object that `evenhand diff --json` prints."""
        return {
            "verdict": self.verdict,
            "untested": self.untested,
            "grouping": self.grouping,
            "overall": self.overall.model_dump(),
            "groups": [group.model_dump() for group in self.groups],
            "changed_images": self.changed_images.to_dict("records"),
            "data_issues": [issue.model_dump() for issue in self.data_issues],
        }

    def __repr__(self) -> str:
        return self.verdict

    @property
    def _labels(self) -> np.ndarray:
        return np.array(self.dataset.target.values, object)[self.dataset.labels]


def make_change_table(changes: Sequence[AccuracyChange]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(
        [row.model_dump() for row in changes], columns=[*AccuracyChange.model_fields]
    )


def compare_predictors(
    predictors: Sequence[Predictor],
    dataset: Dataset,
    groupings: Sequence[AttributeColumns],
    description: str,
    issues: list[DataIssue],
    progress: Progress,
) -> ModelComparison:
    """Compare two `predictors` on `dataset`, by class and by each of `groupings`.

    `description` names the groupings. It and `issues` are only stored in the result.
    """
    names, is_correct = [], []
    for predictor, ordinal in zip(predictors, ("first", "second"), strict=True):
        progress.start_stage(f"Predicting with the {ordinal} model", len(dataset))
        predictions = predictor.predict(dataset, np.arange(len(dataset)), progress)
        # The data's spelling of each class, which another model may spell differently.
        classes = np.array(predictor.get_classes(dataset.target).values, object)
        classes[predictions.labels] = np.array(dataset.target.values, object)[dataset.labels]
        names.append(classes[predictions.predicted])
        is_correct.append(predictions.is_correct)
    changes, untested = [], []
    for attributes, values in [((), np.empty((len(dataset), 0), int)), *groupings]:
        keys = np.column_stack([dataset.labels, values])
        groups, inverse, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
        members = np.split(inverse.argsort(kind="stable"), counts.cumsum()[:-1])
        known_labels = groups[(groups != UNKNOWN).all(axis=1), 0]
        if attributes and len(known_labels) == len(set(known_labels)):
            listed = format_names(attribute.name for attribute in attributes)
            untested.append(f"No image conflicts with {listed}, so a regression there cannot show.")
        for group, rows in zip(groups, members, strict=True):
            if UNKNOWN not in group:
                name = format_group_name([dataset.target, *attributes], group)
                changes.append(AccuracyChange.measure(name, *(mask[rows] for mask in is_correct)))
    changes.sort(key=lambda group: group.change)
    overall = AccuracyChange.measure(ALL_IMAGES, *is_correct)
    pair = names[0], names[1]
    return ModelComparison(overall, changes, description, untested, issues, dataset, pair)
