"""The results of a search: the summary that a card stores, and the per-image arrays."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, model_validator

from trainer.metrics.groups import Attribute
from trainer.metrics.intervals import Interval
from trainer.metrics.scores import ArrayRecord
from trainer.shortcuts import weights
from trainer.shortcuts.config import SearchConfig
from trainer.shortcuts.linear import encode_one_hot, fit_biased_model, regress_out
from trainer.shortcuts.transforms import CalibratedTransform
from trainer.utils.errors import EvenhandError

MIN_TRAIN_IMAGES = 60
# The name under which the counterfactual images are stored beside the real splits.
COUNTERFACTUAL_SPLIT = "edited"

_CACHED_ARRAYS = ("label_confidence", "inverse_weights", "originals", "counterfactuals")

# The first two are reported as findings. docs/shortcuts.md defines them all.
type CandidateStatus = Literal[
    "mitigated",
    "ambiguous",
    "duplicate",
    "not_relied_on",
    "class_content",
    "not_distinct",
    "uncorrelated",
    "too_rare",
    "over_limit",
]
# How a counterfactual is made: by a `CalibratedTransform`, or by pasting from another image.
type TransformKind = Literal["calibrated", "box", "strokes", "background"]
type SubjectFreeView = Literal["file_properties", "borders", "background"]


class CandidateRecord(BaseModel):
    """The outcome for one attribute that a detector proposed."""

    name: str
    detector: str
    status: CandidateStatus
    reason: str
    class_correlation: float
    finding_number: int | None = None
    """The finding that it is, or of which it is a duplicate."""


class SubjectFreeAccuracy(BaseModel):
    """How well a linear probe tells the class from a view that omits the subject."""

    view: SubjectFreeView
    accuracy: float
    """Out of fold, and averaged over the classes."""
    interval: Interval
    chance: float
    image_count: int


class FileProperty(BaseModel):
    """A property of the files, such as their format, that differs by class."""

    name: str
    values: list[str]
    """A description of its values per class."""


class Shortcut(BaseModel):
    """An attribute that correlates with the class in the training images."""

    number: int
    key: str
    """A digest of the labels and attribute values. The user's annotations are stored under it."""
    name: str
    side_names: tuple[str, ...] = ()
    """The names of the attribute's values."""
    train_counts: list[list[int]]
    """Class by attribute value."""
    finder: str = "echo_chambers"
    """The module name of its detector."""
    has_boxes: bool = False
    """Whether it is a local artifact, with a bounding box per image."""
    is_gradual: bool = False
    strength: float | None = None
    """Its correlation with the class, from 0 to 1. Format 2 lacks it."""
    strength_interval: Interval | None = None
    probe_accuracy: tuple[float, float | None] | None = None
    """The plain probe's held-out accuracy on aligned and on conflicting images."""
    edited_pictures: int = 0
    """The number of training images that have a counterfactual copy."""
    edit: CalibratedTransform | None = None
    """The transform that reproduces it, if any. A local artifact has boxes instead."""
    transform_kind: TransformKind | None = None
    """How its counterfactuals are made. Older cards have only `edit` and `has_boxes`."""
    symptoms: list[str] = []
    """The names of the other candidates that have the same cause."""
    has_false_conflicts: bool = False
    """Whether the images that seem to conflict with it are likely errors of its detector."""
    is_model_specific: bool = False
    """Whether only the audited model relies on it. `train` does not list it."""
    min_score_margin: float = 0
    """Below this margin, an image's attribute value is too uncertain to count as a conflict."""
    doubt: str = ""
    """Why it is ambiguous, and so is not mitigated unless the user accepts it."""
    evidence: dict[str, float]

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format_2(cls, fields: dict[str, Any]) -> dict[str, Any]:
        evidence = {name: fields[name] for name in ("separation", "association") if name in fields}
        return {"evidence": evidence, "name": f"Shortcut {fields.get('number')}"} | fields

    def __repr__(self) -> str:
        strength = None if self.strength is None else round(self.strength, 2)
        return (
            f"{type(self).__name__}(number={self.number}, name={self.name!r}, strength={strength}, "
            f"side_names={self.default_attribute.names}, countered={self.countered})"
        )

    @property
    def countered(self) -> bool:
        """Whether training mitigates it by default."""
        return not self.doubt

    @property
    def is_nameless(self) -> bool:
        """Whether its name does not say what it shows, as for a latent attribute or a scene."""
        return self.name == f"Shortcut {self.number}" or self.transform_kind == "background"

    @property
    def default_attribute(self) -> Attribute:
        """The attribute, with the names that apply until the user renames it."""
        count = len(self.train_counts[0])
        letters = (chr(ord("A") + i) if count <= 26 else str(i + 1) for i in range(count))
        names = self.side_names or tuple(letters)
        return Attribute(name=self.name, values=names, names=names)


class SearchSummary(BaseModel):
    was_possible: bool
    shortcuts: list[Shortcut]
    train_counts: list[int]
    """The flattened table of class by every shortcut's value."""
    doubtful_labels: int | None
    """The number of training labels that are likely wrong. None if they were not checked."""
    checked: list[str] = []
    """Descriptions of what the detectors checked. `unchecked` lists what they could not."""
    unchecked: list[str] = []
    candidates: list[CandidateRecord] = []
    """Every proposed attribute, reported or not. Older cards lack this and the next fields."""
    subject_free_accuracies: list[SubjectFreeAccuracy] = []
    file_properties: list[FileProperty] = []
    config: SearchConfig | None = None
    sampled_fraction: float = 1
    """The fraction of the training images that was searched, and that the counts describe."""

    def get_mitigated(self, rejected: Collection[int], accepted: Collection[int]) -> list[Shortcut]:
        """Return the shortcuts to mitigate, given the user's `rejected` and `accepted` numbers."""
        eligible = [shortcut for shortcut in self.shortcuts if shortcut.number not in rejected]
        return [s for s in eligible if s.countered or s.number in accepted]

    def get_checked_mitigated(
        self, rejected: Collection[int], accepted: Collection[int]
    ) -> list[Shortcut]:
        """Return `get_mitigated`, after checking that each number is that of a shortcut."""
        for verb, numbers in (("reject", rejected), ("accept", accepted)):
            for number in numbers:
                if not 0 < number <= len(self.shortcuts):
                    raise EvenhandError(f"There is no shortcut {number} to {verb}. {self.verdict}")
        return self.get_mitigated(rejected, accepted)

    def get_grouping(self, rejected: Collection[int], accepted: Collection[int]) -> list[Shortcut]:
        """Return the shortcuts that define a model's groups when the data has no bias labels."""
        if self.config is None:  # Older searches listed ambiguous findings that nothing relied on.
            return self.get_mitigated(rejected, accepted)
        return [shortcut for shortcut in self.shortcuts if shortcut.number not in rejected]

    def get_train_counts(self, shortcuts: Sequence[Shortcut]) -> np.ndarray:
        """Return the training counts by class and by the value of each of `shortcuts`."""
        value_counts = [len(shortcut.default_attribute.values) for shortcut in self.shortcuts]
        other_axes = tuple(s.number for s in self.shortcuts if s not in shortcuts)
        return np.reshape(self.train_counts, (-1, *value_counts)).sum(axis=other_axes)

    @property
    def verdict(self) -> str:
        if not (self.was_possible or self.shortcuts):
            return f"Nothing was searched: that takes {MIN_TRAIN_IMAGES} training images or more."
        count = sum(shortcut.countered for shortcut in self.shortcuts)
        ambiguous_count = len(self.shortcuts) - count
        noun = "shortcuts" if (count or ambiguous_count) > 1 else "shortcut"
        if ambiguous_count and not count:
            return f"Found {ambiguous_count} possible {noun} in the training images."
        suffix = f", and {ambiguous_count} that may be one" if ambiguous_count else ""
        return f"Found {count or 'no'} {noun} in the training images{suffix}."


@dataclass(frozen=True)
class AttributeAssignments(ArrayRecord):
    """The search's results for one split: a row per image, and a column per shortcut."""

    attribute_values: np.ndarray = field(metadata={"key": "sides"})
    score_margins: np.ndarray = field(metadata={"key": "clarity"})
    """The assigned value's score minus the second-highest score."""
    class_posteriors: np.ndarray = field(metadata={"key": "beliefs"})
    """Three columns: the likeliest true class, its probability, and the probability that the label
    is wrong. Format 2 has the first two, for the training split."""
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 0, 4)))
    """Each shortcut's bounding box, or NaN. Format 2 has none."""

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(array[rows] for array in vars(self).values()))

    def concatenate(self, *others: AttributeAssignments) -> Self:
        arrays = [vars(item).values() for item in (self, *others)]
        return type(self)(*map(np.concatenate, zip(*arrays, strict=True)))

    def get_scores(self, shortcut: Shortcut) -> np.ndarray:
        """Return the score margins of `shortcut`, negated for the first of exactly two values."""
        margins = self.score_margins[:, shortcut.number - 1]
        if len(shortcut.train_counts[0]) != 2:
            return margins
        return np.where(self.attribute_values[:, shortcut.number - 1], margins, -margins)


@dataclass(frozen=True)
class Findings:
    search: SearchSummary
    by_split: dict[str, AttributeAssignments]
    """For the dataset's splits and `COUNTERFACTUAL_SPLIT`."""
    label_confidence: np.ndarray
    """A weight per training label. All are 1 unless there is clear label noise."""
    inverse_weights: np.ndarray
    """A row per shortcut, as in `Candidate`. NaN unless a biased model detected the shortcut."""
    originals: np.ndarray
    """Per counterfactual: the training row of its original, and the index of its shortcut."""
    counterfactuals: np.ndarray
    """The counterfactuals' embeddings."""
    inputs: np.ndarray
    labels: np.ndarray
    classifiers_json: str = ""
    """The serialised `AttributeClassifiers`. Empty if the search had no images."""

    def compute_sample_weights(self, indices: list[int]) -> np.ndarray | None:
        """Return overbalancing weights that mitigate the shortcuts at `indices`.

        Return None if none of them is latent: only latent ones tend to hide further shortcuts.
        """
        latent = [index for index in indices if not np.isnan(self.inverse_weights[index]).any()]
        if not latent:
            return None
        values = self.by_split["train"].attribute_values.T
        one_hot_labels = encode_one_hot(self.labels)
        # One more biased model learns the next easiest feature. It sees no rejected shortcut.
        removed = [i for i, s in enumerate(self.search.shortcuts) if s.countered or i in indices]
        design_matrix = np.hstack([one_hot_labels, *map(encode_one_hot, values[removed])])
        residuals = regress_out(self.inputs, design_matrix, self.labels.max() + 1)
        return weights.compute_overbalancing_weights(
            self.labels,
            values[list(dict.fromkeys([*latent, *indices]))],
            self.inverse_weights[latent[0]],
            fit_biased_model(residuals, one_hot_labels).inverse_weights,
            self.label_confidence,
        )

    def to_bytes(self) -> bytes:
        """Serialise for the cache, omitting `inputs` and `labels`, which it already has."""
        arrays = {name: getattr(self, name) for name in _CACHED_ARRAYS}
        for split, assignments in self.by_split.items():
            arrays |= {f"{split}/{name}": array for name, array in vars(assignments).items()}
        buffer = io.BytesIO()
        arrays["classifiers"] = np.frombuffer(self.classifiers_json.encode(), np.uint8)
        np.savez(buffer, allow_pickle=False, search=self.search.model_dump_json(), **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, inputs: np.ndarray, labels: np.ndarray) -> Self:
        arrays = np.load(io.BytesIO(content))
        fields: dict[str, dict[str, np.ndarray]] = {}
        for split, name in (key.split("/") for key in arrays if "/" in key):
            fields.setdefault(split, {})[name] = arrays[f"{split}/{name}"]
        by_split = {split: AttributeAssignments(**fields[split]) for split in fields}
        summary = SearchSummary.model_validate_json(str(arrays["search"]))
        cached = {name: arrays[name] for name in _CACHED_ARRAYS}
        cached["classifiers_json"] = arrays["classifiers"].tobytes().decode()
        return cls(summary, by_split, **cached, inputs=inputs, labels=labels)
