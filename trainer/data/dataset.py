"""The options for loading a data source, and the resulting `Dataset`."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, InstanceOf, field_serializer, field_validator

from trainer.data import bias_descriptions
from trainer.data.duplicates.training_index import TrainingIndex
from trainer.data.imaging.bit_depth import ValueRange
from trainer.data.source import Framing, SkippedFile, Source
from trainer.metrics.groups import Attribute
from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import EvenhandError
from trainer.utils.options import define_option

# Replaces the data path if there is none (in-memory data) or it is withheld (a model card).
DATA_PLACEHOLDER = "DATA"
SPLITS = ("train", "val", "test")
# The fields of `DataOptions` that evaluating a model needs.
LABEL_OPTIONS = ("target", "biases", "bias_text", "bins")
_PER_IMAGE_FIELDS = (
    *("paths", "origins", "rows", "digests", "pixel_hashes"),
    *("labels", "bias_labels", "splits", "ids"),
)


class DataOptions(BaseModel):
    """How to read a source. Omitted options default to those of the source's layout."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    target: str | None = define_option(None, "the column to predict", metavar="COL")
    biases: tuple[str, ...] | None = define_option(
        None, "a bias column", flag="--bias", metavar="COL", off="--no-bias"
    )
    bias_text: tuple[str, ...] = define_option(
        (), f'a bias that a model guesses from words: "{bias_descriptions.EXAMPLE}"', metavar="TEXT"
    )
    bins: dict[str, tuple[float, ...]] = define_option(
        {}, "cut a numeric column into bands, as in age=35,55", flag="--bin", metavar="COL=EDGES"
    )
    id_column: str | None = define_option(
        None, "rows that share it stay in one split; '' uses none", flag="--id", metavar="COL"
    )
    skew: float | None = define_option(
        None, "resample train to this skew, such as 0.95", metavar="SHARE", gt=0, lt=1
    )
    equal_classes: bool = define_option(False, "keep as many training images of each class")
    fraction: float = define_option(
        1, "train on this fraction of each group", metavar="SHARE", gt=0, le=1
    )
    split_seed: int = define_option(
        0, "the seed for splitting and resampling", metavar="N", ge=0, lt=2**32
    )

    @property
    def label_columns(self) -> tuple[str | None, ...]:
        return (self.target, *(self.biases or ()))

    @field_validator("bias_text", mode="before")
    @classmethod
    def _wrap_single_text(cls, texts: object) -> object:
        return (texts,) if isinstance(texts, str) else texts

    @field_validator("bias_text")
    @classmethod
    def _validate_descriptions(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        if len({bias_descriptions.parse_description(text).name for text in texts}) < len(texts):
            raise EvenhandError("Two descriptions in bias_text have the same name.")
        return texts


class DataConfig(DataOptions):
    """A source, and how to read it."""

    data: str | InstanceOf[Source]
    """A path, `demo`, or data in memory."""
    confine_to: Path | None = None
    """When set, no file outside this directory is read."""

    @field_serializer("data", when_used="json")
    def _serialize_data(self, data: str | Source) -> str:
        return data if isinstance(data, str) else DATA_PLACEHOLDER

    def get_options(self) -> DataOptions:
        return DataOptions(**{name: getattr(self, name) for name in DataOptions.model_fields})

    def get_data_config(self) -> DataConfig:
        """Return a plain `DataConfig`, without the fields that a subclass adds."""
        return DataConfig(**{name: getattr(self, name) for name in DataConfig.model_fields})


@dataclass(frozen=True)
class Dataset:
    """Labelled images. Every array has one entry per usable image."""

    name: str
    layout: str
    target: Attribute
    biases: tuple[Attribute, ...]
    paths: np.ndarray
    origins: np.ndarray
    rows: np.ndarray
    """Indices into `source.rows`."""
    digests: np.ndarray
    """Digests of the file contents, which are the cache keys."""
    pixel_hashes: np.ndarray
    """uint64 hashes of the decoded pixels: equal for copies, whatever their metadata."""
    labels: np.ndarray
    bias_labels: np.ndarray
    """One column per bias; UNKNOWN where a row has no label."""
    splits: np.ndarray
    ids: np.ndarray
    options: DataOptions
    source: Source
    framing: Framing = "whole"
    size: int | None = None
    value_range: ValueRange | None = None
    """Black and white for any images that have over 8 bits and state no window."""
    terms: str | None = None
    skipped: list[SkippedFile] = field(default_factory=list)
    repeats: list[SkippedFile] = field(default_factory=list)
    """Images removed from a split because a later split has the same pixels or id."""
    near_duplicates: list[SkippedFile] = field(default_factory=list)
    """Val and test images that seem to share a photo or a subject with an earlier split."""
    notes: list[str] = field(default_factory=list)
    issues: list[DataIssue] = field(default_factory=list)
    unreadable_count: int = 0
    """The number of requested, labelled rows whose image is missing or damaged."""
    zero_shot_bias_count: int = 0
    """The number of trailing `biases` whose labels are predicted from `options.bias_text`."""
    training_index: TrainingIndex = field(default_factory=TrainingIndex)
    unsampled: Dataset | None = None
    """If this is a sample that stands for a larger data set: the other rows."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Self:
        """Return the subset that `rows`, an index array or a boolean mask, selects."""
        return replace(self, **{name: getattr(self, name)[rows] for name in _PER_IMAGE_FIELDS})

    def concatenate(self, other: Dataset) -> Self:
        """Return a copy with the rows of `other`, from the same source, after its own."""
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _PER_IMAGE_FIELDS}
        return replace(self, **{name: np.concatenate(pair) for name, pair in pairs.items()})

    def read_columns(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Return the cells of the source's columns `names`, with one per image."""
        return {
            name: np.array(self.source.get_cells(name), object)[self.rows].tolist()
            for name in names
        }

    def with_issues(self, *issues: DataIssue) -> Self:
        return replace(self, issues=[*self.issues, *issues])

    def split(self, name: str) -> Self:
        return self.take(self.splits == name)

    def sort_by_split(self) -> Self:
        return self.take(np.concatenate([np.flatnonzero(self.splits == name) for name in SPLITS]))

    @property
    def group_shape(self) -> tuple[int, ...]:
        return tuple(len(attribute.values) for attribute in (self.target, *self.biases))

    @property
    def source_bias_labels(self) -> np.ndarray:
        """The columns of `bias_labels` that the source gives, without the zero-shot ones."""
        return self.bias_labels[:, : len(self.biases) - self.zero_shot_bias_count]

    @property
    def may_have_duplicates(self) -> bool:
        """False for the demo, whose drawings are distinct by construction."""
        return self.layout != "generated"

    def compute_strata(self) -> np.ndarray:
        """Number the distinct combinations of class and bias labels, and return each row's."""
        labels = np.column_stack([self.labels, self.bias_labels])
        return np.unique(labels, axis=0, return_inverse=True)[1]

    def compute_fingerprint(self) -> str:
        """Hash the images, labels and splits. A zero-shot bias is hashed by its text alone."""
        digest = hashlib.sha256("".join([*self.splits, *self.options.bias_text]).encode())
        for array in (self.pixel_hashes, self.labels, self.source_bias_labels):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]
