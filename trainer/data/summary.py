"""Summaries of a data set and of a source, for review before training."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.dataset import SPLITS, Dataset
from trainer.data.source import Framing, SkippedFile, Source
from trainer.data.sources import demo
from trainer.data.sources.discovery import read_source
from trainer.data.tables import column_roles
from trainer.data.tables.attributes import is_number
from trainer.metrics import groups
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

_MIN_VALUES_TO_BIN = 3


@dataclass(frozen=True)
class GroupCount:
    name: str
    train: int
    val: int
    test: int

    @property
    def verdict(self) -> str:
        """A warning if the group has too few test images for a reliable accuracy."""
        if not self.test:
            return "unknown: no test images"
        return "too small to judge" if self.test < groups.MIN_RELIABLE_GROUP_SIZE else ""


@dataclass(frozen=True)
class Correlation:
    bias: str
    cramers_v: float | None
    """0 if the bias is independent of the class, 1 if it determines the class."""
    aligned_share: float | None
    unlabelled: int

    def as_text(self) -> str:
        description = "unknown"
        if self.cramers_v is not None:
            description = (
                f"{self.aligned_share:.0%} of training images have their class's usual value "
                f"(Cramér's V {self.cramers_v:.2f})"
            )
        missing = f"; {self.unlabelled:,} have no label" if self.unlabelled else ""
        return f"{self.bias}: {description}{missing}"


@dataclass(frozen=True)
class DatasetSummary:
    """The result of `inspect`. The field names are the keys of its JSON output."""

    name: str
    layout: str
    target: Attribute
    pictures: dict[str, int]
    """The image count of each split."""
    groups: list[GroupCount]
    correlations: list[Correlation]
    skipped: list[SkippedFile]
    repeats: list[SkippedFile]
    near_copies: list[SkippedFile]
    notes: list[str]
    """Ends with the messages of `data_issues`."""
    data_issues: list[dict[str, Any]]
    """The `kind`, `message` and `count` of each `DataIssue`."""

    @property
    def plain_notes(self) -> list[str]:
        """The notes that are not issues, which each interface reports as warnings."""
        return self.notes[: len(self.notes) - len(self.data_issues)]

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self, max_lines: int | None = 20) -> str:
        """Format the summary, with each section truncated to `max_lines` lines."""

        def format_section(title: str, entries: Iterable[str]) -> list[str]:
            lines = [f"  {entry}" for entry in entries]
            if max_lines is not None and len(lines) > max_lines:
                omitted_count = len(lines) - max_lines
                lines[max_lines:] = [f"  and {omitted_count:,} more; `evenhand inspect` lists all"]
            return [title, *lines] if lines else []

        counts = [
            f"{group.train:7,} {group.val:6,} {group.test:6,}  {group.name}"
            + (f"  ({group.verdict})" if group.verdict else "")
            for group in self.groups
        ]
        correlations = map(Correlation.as_text, self.correlations)
        sizes = ", ".join(f"{count:,} {split}" for split, count in self.pictures.items())
        classes = format_names(self.target.values, max_lines or 1000)
        lines = [
            f"{self.name} ({self.layout}): {sizes}",
            f"Classes of {self.target.name}: {classes}",
            *format_section("    train    val   test  group", counts),
            *format_section("Correlation with the class", correlations),
            *format_section(f"Skipped: {len(self.skipped):,}", map(": ".join, self.skipped)),
            *format_section("Repeated across splits", map(": ".join, self.repeats)),
            *format_section("Near copies across splits", map(": ".join, self.near_copies)),
        ]
        return "\n".join([*lines, *self.plain_notes])


def summarise_dataset(dataset: Dataset) -> DatasetSummary:
    subsets = {name: dataset.split(name) for name in SPLITS}
    train, val, test = (
        groups.count_groups(subset.labels, subset.bias_labels, dataset.group_shape)
        for subset in subsets.values()
    )
    messages = [issue.message for issue in dataset.issues]
    return DatasetSummary(
        name=dataset.name,
        layout=dataset.layout,
        target=dataset.target,
        pictures={name: len(subset) for name, subset in subsets.items()},
        groups=[
            GroupCount(
                groups.format_group_name((dataset.target, *dataset.biases), group),
                *(int(counts[group]) for counts in (train, val, test)),
            )
            for group in np.ndindex(dataset.group_shape)
        ],
        correlations=list(_compute_correlations(subsets["train"])),
        skipped=dataset.skipped,
        repeats=dataset.repeats,
        near_copies=dataset.near_duplicates,
        notes=[*dataset.notes, *_describe_label_conflicts(dataset), *messages],
        data_issues=[issue.model_dump() for issue in dataset.issues],
    )


def _compute_correlations(train: Dataset) -> Iterator[Correlation]:
    for bias, column in zip(train.biases, train.bias_labels.T, strict=True):
        shape = (len(train.target.values), len(bias.values))
        counts = groups.count_groups(train.labels, column[:, None], shape)
        yield Correlation(
            bias=bias.name,
            cramers_v=groups.compute_cramers_v(counts),
            aligned_share=groups.compute_aligned_fraction(counts) if counts.any() else None,
            unlabelled=int((column == UNKNOWN).sum()),
        )


def _describe_label_conflicts(dataset: Dataset) -> list[str]:
    labelled = set(zip(dataset.pixel_hashes.tolist(), dataset.labels.tolist(), strict=True))
    count = len(labelled) - len(set(dataset.pixel_hashes.tolist()))
    return [f"Identical images carry different classes {count:,} times."] if count else []


@dataclass(frozen=True)
class SourcePreview:
    layout: str
    image_count: int
    columns: list[str]
    label_columns: list[str]
    numeric_columns: list[str]
    target: str | None
    biases: tuple[str, ...]
    id_column: str | None
    bins: dict[str, tuple[float, ...]]
    framing: Framing
    notes: list[str]
    is_multi_label: bool


def list_numeric_columns(source: Source, columns: list[str]) -> list[str]:
    """Return those of `columns` that have enough distinct numbers to cut into bins."""
    counts = {column: sum(map(is_number, set(source.get_cells(column)))) for column in columns}
    return [column for column, count in counts.items() if count >= _MIN_VALUES_TO_BIN]


def preview_source(name: str, confine_to: Path | None) -> SourcePreview:
    """Return the columns and defaults of the source `name` for a form, without opening images."""
    source = demo.describe_source() if name == demo.NAME else read_source(name, confine_to)
    labels = [*column_roles.list_label_columns(source), *source.folded]
    target = column_roles.find_default_target(source)
    if not labels:
        raise EvenhandError("The table has no column of labels.")
    return SourcePreview(
        layout=source.layout,
        image_count=len(source.rows),
        columns=list(source.columns),
        label_columns=labels,
        numeric_columns=list_numeric_columns(source, labels),
        target=target,
        biases=source.biases,
        id_column=next(iter(column_roles.list_id_columns(source, [target])), None),
        bins=source.bins,
        framing=source.framing,
        notes=source.notes,
        is_multi_label=target is None and len(column_roles.list_boolean_columns(source)) > 1,
    )
