"""Selecting and loading example images. A model stores no file names, so its data is read again."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trainer.data.dataset import SPLITS, DataConfig, Dataset
from trainer.data.source import Source
from trainer.encoders.extraction import load_training_crops
from trainer.encoders.preprocessing import Preprocessing
from trainer.metrics.groups import find_aligned_values
from trainer.models.card import Card
from trainer.models.model import Model
from trainer.models.stored_splits import recover_dataset
from trainer.shortcuts import transforms
from trainer.shortcuts.findings import AttributeAssignments, Shortcut
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import SILENT, Progress

_MAX_CACHED_CROPS = 300


class Gallery:
    """A task's images, verified to be those that `model` was trained and measured on."""

    def __init__(self, model: Model, data: DataConfig, progress: Progress = SILENT) -> None:
        self.card = model.card
        self.dataset = recover_dataset(model, data, progress)
        self.splits = {name: self.dataset.split(name) for name in SPLITS}
        self._crops: dict[tuple[str, int], np.ndarray] = {}

    @property
    def is_readable(self) -> bool:
        """False if the files were deleted. Clearing the cache deletes the demo's and a zip's."""
        first = self.dataset.paths[0]
        return not isinstance(first, Path) or first.exists()

    def load_crops(self, split: str, rows: ArrayLike) -> list[np.ndarray]:
        """Return the model inputs for `rows` of `split`. They are cached across page reruns."""
        keys = [(split, row) for row in np.asarray(rows, int).tolist()]
        if len(self._crops) > _MAX_CACHED_CROPS:
            self._crops.clear()
        if missing := [key for key in keys if key not in self._crops]:
            missing_rows = np.array([row for _, row in missing])
            crops = load_row_crops(self.splits[split], missing_rows, self.card.preprocessing)
            self._crops.update(zip(missing, crops, strict=True))
        return [self._crops[key] for key in keys]

    def load_outlined_crops(
        self, search_model: Model, shortcut: Shortcut, split: str, rows: np.ndarray
    ) -> list[np.ndarray]:
        """Return `load_crops`, with any bounding boxes of `shortcut` drawn."""
        crops, assignments = self.load_crops(split, rows), search_model.get_assignments(split)
        return draw_boxes(crops, assignments, shortcut, rows) if assignments else crops

    def get_scored_dataset(self, model: Model) -> Dataset:
        """Return the test split with the bias labels of `model`, zero-shot ones included."""
        return replace(
            self.splits["test"],
            biases=self.card.biases,
            bias_labels=model.scores.bias_labels,
            zero_shot_bias_count=len(self.card.data.options.bias_text),
        )

    def get_record(self, split: str, row: int) -> dict[str, Any]:
        dataset = self.splits[split]
        label = dataset.target.values[dataset.labels[row]]
        return {"path": str(dataset.paths[row]), "split": split, "label": label}

    def get_example_split(self, search_model: Model) -> str:
        """Return the split to draw examples from: "train", or "test" for a shipped model."""
        return "train" if search_model.get_assignments("train") else "test"

    def load_examples(
        self, search_model: Model, shortcut: Shortcut, value: int, count: int
    ) -> list[np.ndarray]:
        """Return outlined crops of the rows of `select_examples`, from every class."""
        split, rows = self.select_examples(search_model, shortcut, value, count)
        return self.load_outlined_crops(search_model, shortcut, split, rows)

    def select_examples(
        self,
        search_model: Model,
        shortcut: Shortcut,
        value: int,
        count: int,
        label: int | None = None,
    ) -> tuple[str, np.ndarray]:
        """Return the example split, and its `count` top-ranked rows with the attribute `value`.

        They are of the class `label`. If that is None, the classes are interleaved, so that the
        attribute is not mistaken for the class.
        """
        split, assignments, labels = self._get_example_data(search_model)
        has_value = assignments.attribute_values[:, shortcut.number - 1] == value
        by_class = [
            rank_rows(assignments, shortcut, has_value & (labels == index))[:count]
            for index in (np.unique(labels) if label is None else [label])
        ]
        ranks = np.concatenate([np.arange(len(rows)) for rows in by_class])
        return split, np.concatenate(by_class)[np.argsort(ranks, kind="stable")[:count]]

    def find_conflicts(
        self, search_model: Model, shortcut: Shortcut
    ) -> tuple[str, list[np.ndarray]]:
        """Return the example split and, per class, its ranked rows in conflict with `shortcut`."""
        split, assignments, labels = self._get_example_data(search_model)
        values = assignments.attribute_values[:, shortcut.number - 1]
        return split, [
            rank_rows(assignments, shortcut, (labels == label) & (values != aligned))
            for label, aligned in enumerate(find_aligned_values(np.array(shortcut.train_counts)))
        ]

    def list_conflict_records(
        self, search_model: Model, shortcut: Shortcut
    ) -> list[dict[str, Any]]:
        """Return a record, with the attribute value, for each row of `find_conflicts`."""
        split, assignments, _ = self._get_example_data(search_model)
        values = assignments.attribute_values[:, shortcut.number - 1]
        attribute = search_model.annotations.get_attribute(shortcut)
        return [
            self.get_record(split, row) | {attribute.name: attribute.values[values[row]]}
            for row in np.concatenate(self.find_conflicts(search_model, shortcut)[1])
        ]

    def find_label_errors(self, search_model: Model) -> tuple[np.ndarray, list[dict[str, Any]]]:
        """Return the likely mislabelled training rows, most confident first, and their records."""
        assignments = search_model.get_assignments("train")
        if assignments is None:
            return np.empty(0, int), []
        classes = assignments.class_posteriors[:, 0].astype(int)
        confidences = assignments.class_posteriors[:, 1]
        rows = np.flatnonzero(classes != self.splits["train"].labels)
        rows = rows[np.argsort(-confidences[rows], kind="stable")]
        names = self.card.target.values
        return rows, [
            self.get_record("train", row)
            | {"likely": names[classes[row]], "probability": round(confidences[row], 3)}
            for row in rows.tolist()
        ]

    def _get_example_data(self, model: Model) -> tuple[str, AttributeAssignments, np.ndarray]:
        """Return the name, the assignments and the class labels of the example split."""
        split = self.get_example_split(model)
        assignments = model.get_assignments(split)
        if assignments is None:
            raise EvenhandError(f"{model.folder} is not a whole model: it has no sides-*.npz.")
        return split, assignments, self.splits[split].labels


def rank_rows(
    assignments: AttributeAssignments, shortcut: Shortcut, mask: np.ndarray
) -> np.ndarray:
    """Return the row indices in `mask`, by descending score margin for `shortcut`."""
    rows = np.flatnonzero(mask)
    return rows[np.argsort(-assignments.score_margins[rows, shortcut.number - 1], kind="stable")]


def load_row_crops(
    dataset: Dataset, rows: np.ndarray, preprocessing: Preprocessing
) -> list[np.ndarray]:
    subset = dataset.take(rows)
    return list(load_training_crops(subset.paths, subset.digests, preprocessing))


def get_file_names(dataset: Dataset, rows: np.ndarray) -> list[str]:
    """Return the name of each of `rows`, without a directory, which a report must not reveal."""
    return [path.name for path in dataset.paths[rows]]


def draw_boxes(
    crops: list[np.ndarray], assignments: AttributeAssignments, shortcut: Shortcut, rows: np.ndarray
) -> list[np.ndarray]:
    """Return the `crops` of `rows`, with any bounding boxes of `shortcut` drawn."""
    if not len(assignments.boxes):
        return crops
    boxes = assignments.boxes[rows, shortcut.number - 1]
    return list(map(transforms.draw_box, crops, boxes, strict=True))


def make_data_config(card: Card, data: str | Source) -> DataConfig:
    """Return a config that reads `data` with the options stored in `card`."""
    options = card.data.options
    overrides = {"data": data, "id_column": options.id_column or ""}
    return DataConfig.model_validate(dict(options) | overrides)
