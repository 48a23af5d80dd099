"""The model card: a model's configuration, selection and metrics, stored as JSON."""

from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, model_validator

from trainer.data.dataset import DataOptions
from trainer.encoders.base import BackboneCard
from trainer.encoders.preprocessing import Preprocessing
from trainer.methods.about import BiasLabels, Number
from trainer.metrics.groups import Attribute
from trainer.metrics.measures import Metrics, compute_metrics
from trainer.metrics.scores import Scores
from trainer.metrics.selection import CandidateResult
from trainer.models.config import Mode, Preset, TrainConfig
from trainer.models.inferred_groups import GroupAssignments
from trainer.shortcuts.findings import SearchSummary, Shortcut
from trainer.utils.data_issues import DataIssue

FORMAT_VERSION = 4
UNSTATED_TERMS = "The terms of the training data were not stated. They apply to this model too."
# The metadata keys of an exported ONNX file.
CARD_PROPERTY, THRESHOLD_PROPERTY = "evenhand_card", "evenhand_threshold"


class DataCard(BaseModel):
    layout: str
    fingerprint: str
    options: DataOptions
    pictures: dict[str, int]
    """The number of images per split."""
    train_counts: list[int]
    """Per group of the class and the labelled biases, flattened."""


class ResolvedConfig(BaseModel):
    """A `TrainConfig` resolved for one method and data set. It determines the trained model."""

    target: Attribute
    biases: tuple[Attribute, ...]
    preprocessing: Preprocessing
    mode: Mode
    preset: Preset
    backbone: BackboneCard
    method: str
    method_source: str | None = None
    """The hash of the method's file, if that is not one of Evenhand's own."""
    settings: dict[str, Number]
    variants: list[dict[str, Number]]
    seed: int
    data: DataCard
    may_sample: bool = False
    """Whether the data is large enough that a sample and the hard images may stand for it."""
    rejected: tuple[int, ...] = ()
    """The numbers of the findings that the user excluded from mitigation."""
    accepted: tuple[int, ...] = ()
    """The numbers of the ambiguous findings that the user chose to mitigate."""
    config: TrainConfig | None = None
    """The request that reproduces this model. Formats 1 and 2 lack it."""
    versions: dict[str, str] = {}
    """Digests of the source code for preprocessing, training and any search."""

    @property
    def group_shape(self) -> tuple[int, ...]:
        return tuple(len(attribute.values) for attribute in (self.target, *self.biases))

    @property
    def train_counts(self) -> np.ndarray:
        return np.reshape(self.data.train_counts, self.group_shape)

    @model_validator(mode="after")
    def _validate_train_counts(self) -> Self:
        _ = self.train_counts  # It raises ValueError unless the counts fit `group_shape`.
        return self


class InferredGroupsCard(BaseModel):
    """The findings that group a model's metrics when its data has no bias labels."""

    attributes: tuple[Attribute, ...]
    train_counts: list[int]
    """Per group of the class and `attributes`, flattened."""
    finding_numbers: tuple[int, ...] = ()
    """One per attribute. Older cards lack them."""

    def get_train_counts(self, target: Attribute) -> np.ndarray:
        shape = [len(attribute.values) for attribute in (target, *self.attributes)]
        return np.reshape(self.train_counts, shape)


# The selections of one training run: among variants, against vanilla, and after fine-tuning.
type SelectionStage = Literal["variant", "fallback", "fine_tuning"]


class Card(ResolvedConfig):
    """The contents of `card.json`. Read one with `migrations.read_card`."""

    format_version: int = FORMAT_VERSION
    task: str
    method_title: str | None = None
    bias_labels: BiasLabels | None = None
    """The stage in which the method uses bias labels. Stored, since its file may be missing."""
    has_proxies: bool
    is_fine_tuned: bool = False
    """Whether the best preset changed the backbone's weights, which are then in its directory."""
    search: SearchSummary | None = None
    """The result of the shortcut search, if the method runs one."""
    selection: str
    """A sentence on what was selected on the validation split, and by which metric."""
    candidates: dict[SelectionStage, list[CandidateResult]] = {}
    """The table of each selection that was made. Formats 1 to 3 lack it."""
    trained_as: str = ""
    """The method that was really trained: `method`, or vanilla after a fallback."""
    chosen: dict[str, Number]
    """The selected variant. It overrides `settings`."""
    terms: str
    data_issues: list[DataIssue] = []
    inferred_groups: InferredGroupsCard | None = None
    validation: Metrics | None
    metrics: Metrics

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        """Limit `repr` to a summary. `model_dump` returns every field."""
        yield from {"task": self.task, "method": self.method}.items()
        if self.trained_as != self.method:
            yield "trained_as", self.trained_as
        for name in ("accuracy", "worst_group_accuracy"):
            value = getattr(self.metrics, name)
            yield name, value and round(float(value), 3)

    @property
    def mitigated_shortcuts(self) -> list[Shortcut]:
        return self.search.get_mitigated(self.rejected, self.accepted) if self.search else []

    @property
    def has_inferred_proxies(self) -> bool:
        return self.has_proxies and self.search is not None

    def matches_config(self, resolved: ResolvedConfig) -> bool:
        """Return whether training with `resolved` would produce this model.

        Of `config`, only `name` and `terms` are compared: other fields hold its resolved options.
        """
        if any(getattr(self, name) != value for name, value in resolved if name != "config"):
            return False
        configs = filter(None, (self.config, resolved.config))
        return len({(config.name, config.terms) for config in configs}) == 1


def measure_by_groups(
    config: ResolvedConfig,
    scores: Scores,
    inferred: InferredGroupsCard | None,
    assignments: GroupAssignments | None,
) -> Metrics:
    """Compute a card's metrics: by the `inferred` groups if there are any, else by bias labels."""
    target = config.target
    if inferred and assignments:
        scores = scores.replace_bias_labels(assignments.attribute_values)
        counts = inferred.get_train_counts(target)
        return compute_metrics(scores, target, inferred.attributes, counts, was_searched=True)
    return compute_metrics(scores, target, config.biases, config.train_counts)
