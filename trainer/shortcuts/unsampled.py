"""Applying a search's findings to the images outside the sample that it searched."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from trainer.data.dataset import SPLITS, Dataset
from trainer.data.tables.column_roles import list_label_columns
from trainer.encoders.base import Encoder
from trainer.encoders.extraction import extract_embeddings
from trainer.encoders.projection import Projection
from trainer.shortcuts import label_noise
from trainer.shortcuts.attribute_classifier import AttributeClassifiers
from trainer.shortcuts.detectors import SearchData
from trainer.shortcuts.findings import AttributeAssignments, Findings
from trainer.shortcuts.linear import compute_group_means, compute_margins
from trainer.shortcuts.search_images import SearchImages
from trainer.utils.progress import Progress


@dataclass(frozen=True)
class SampleSearch:
    """What the search of `sample` fitted, and its results for the splits of `sample`."""

    sample: Dataset
    by_split: Mapping[str, AttributeAssignments]
    classifiers: AttributeClassifiers | None
    """None if there is no finding."""
    encoder: Encoder
    projection: Projection
    progress: Progress

    def compute_features(self, dataset: Dataset) -> np.ndarray:
        files = dataset.paths, dataset.digests
        return self.projection(extract_embeddings(*files, self.encoder, self.progress))

    def assign_images(self, others: Dataset) -> AttributeAssignments:
        """Return the assignments of `others`, which are not in the sample. They get no boxes."""
        train, train_values = self.sample.split("train"), self.by_split["train"].attribute_values
        shape = len(others), train_values.shape[1]
        values, margins = np.zeros(shape, int), np.zeros(shape, np.float32)
        columns = others.read_columns(list_label_columns(others.source))
        images = SearchImages(
            others.paths, others.digests, columns, self.encoder, None, self.progress
        )
        classifiers = self.classifiers.classifiers if self.classifiers and len(others) else ()
        for index, classifier in enumerate(classifiers):
            scores = classifier.compute_scores(images, others.labels)
            values[:, index] = scores.argmax(axis=1)
            margins[:, index] = compute_margins(scores)
        both = train.concatenate(others)
        sizes = {"train": len(train), "unsampled": len(others)}
        data = SearchData(self.compute_features(both), both.labels, sizes)
        posteriors, _ = label_noise.estimate_label_noise(data, np.vstack([train_values, values]).T)
        boxes = np.full((*shape, 4), np.nan, np.float16)
        return AttributeAssignments(values, margins, posteriors[len(train) :], boxes)

    def merge_unsampled(self) -> tuple[Dataset, dict[str, AttributeAssignments]]:
        """Return the sample followed by its unsampled rows, and their assignments by split."""
        others = self.sample.unsampled
        assert others is not None
        assignments = self.assign_images(others)
        by_split = {
            split: self.by_split[split].concatenate(assignments.take(others.splits == split))
            for split in SPLITS
        }
        return replace(self.sample.concatenate(others), unsampled=None), by_split


def extend_findings(
    findings: Findings, assignments: AttributeAssignments, inputs: np.ndarray, labels: np.ndarray
) -> Findings:
    """Return `findings` for a larger train split, which has `assignments`, `inputs` and `labels`.

    Its first rows are those of `findings`. A new row gets the typical inverse weight of its group.
    """
    old_count, inverse_weights = len(findings.labels), []
    for weights, values in zip(
        findings.inverse_weights, assignments.attribute_values.T, strict=True
    ):
        groups = labels * (values.max() + 1) + values
        exponents = np.log2(weights)[:, None]
        means = compute_group_means(exponents, groups[:old_count], groups.max() + 1)[:, 0]
        inverse_weights.append(np.append(weights, 2 ** means.round()[groups[old_count:]]))
    return replace(
        findings,
        by_split=findings.by_split | {"train": assignments},
        label_confidence=label_noise.compute_label_confidence(assignments.class_posteriors[:, 2]),
        inverse_weights=np.reshape(inverse_weights, (-1, len(labels))).astype(np.float32),
        inputs=inputs,
        labels=labels,
    )
