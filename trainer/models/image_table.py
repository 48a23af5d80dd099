"""The per-image results of a task's models, as one table in the row order of the user's data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.data import loading
from trainer.data.dataset import SPLITS, Dataset
from trainer.data.duplicates import near_duplicates, split_groups
from trainer.data.source import ImageFile
from trainer.encoders.extraction import extract_embeddings
from trainer.encoders.projection import fit_with_settings
from trainer.metrics.groups import find_aligned_values
from trainer.metrics.scores import predict_classes
from trainer.models.collection import ModelCollection
from trainer.models.model import Model
from trainer.shortcuts.findings import AttributeAssignments, Shortcut
from trainer.shortcuts.label_noise import compute_label_confidence
from trainer.shortcuts.unsampled import SampleSearch
from trainer.shortcuts.weights import compute_balancing_weights
from trainer.utils.progress import SILENT, Progress
from trainer.utils.text import to_csv

if TYPE_CHECKING:
    import pandas as pd


def build_image_table(
    collection: ModelCollection, dataset: Dataset, progress: Progress
) -> pd.DataFrame:
    """Return each model's predictions and the search's findings for `dataset`."""
    model, annotations = collection.search_model, collection.annotations
    shortcuts = collection.shortcuts
    by_split = {split: model.get_assignments(split) for split in SPLITS if model}
    if shortcuts and (validation := by_split.get("val")):  # Apply the user's checks.
        values = [annotations.get_attribute_values("val", shortcut) for shortcut in shortcuts]
        by_split["val"] = replace(validation, attribute_values=np.array(values).T)
    if dataset.unsampled:
        dataset, by_split = _merge_unsampled(model, dataset, by_split, progress)
    named = [(shortcut, annotations.get_attribute(shortcut).values) for shortcut in shortcuts]
    columns = _make_prediction_columns(collection, dataset, progress)
    columns |= make_finding_columns(named, by_split, dataset)
    if model:
        findings = collection.unrejected_shortcuts, collection.mitigated_shortcuts
        columns |= make_manifest_columns(*findings, by_split, dataset)
    return build_source_table(dataset, columns)


def _merge_unsampled(
    model: Model | None, sample: Dataset, by_split: dict[str, Any], progress: Progress
) -> tuple[Dataset, dict[str, Any]]:
    """Extend `sample`, and the assignments of the search of `model`, to the unsampled rows."""
    assert sample.unsampled is not None
    if model is None:
        return sample.concatenate(sample.unsampled), {}
    train, encoder, settings = sample.split("train"), model.encoder, model.card.settings
    embeddings = extract_embeddings(train.paths, train.digests, encoder, progress)
    projection = fit_with_settings(embeddings, encoder.layout, settings, model.card.seed)
    fitted = model.attribute_classifiers, encoder, projection
    return SampleSearch(sample, by_split, *fitted, progress).merge_unsampled()


def build_source_table(dataset: Dataset, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return `columns` with a row per row of `dataset.source`.

    A row that `dataset` does not use has only its path, its duplicate group and, in the column
    "note", the reason.
    """
    import pandas as pd

    source = dataset.source
    rows = [*source.rows, *source.absent]
    labels = np.array(dataset.target.values)[dataset.labels]
    table = pd.DataFrame({"label": labels, "split": dataset.splits, **columns}, index=dataset.rows)
    table = table.reindex(range(len(rows)))
    table.insert(0, "path", [row.written or _format_path(row.path) for row in rows])
    table["duplicate_group"] = _find_duplicate_groups(dataset).reindex(table.index)
    reasons = dict([*dataset.skipped, *dataset.repeats, *dataset.near_duplicates])
    notes = [reasons.get(row.origin, "Left out by resampling.") for row in rows]
    table["note"] = pd.Series(notes).where(table["label"].isna())
    table = table.take(source.get_row_order())
    return table.set_axis(range(len(table)) if source.index is None else source.index)


def encode_csv(table: pd.DataFrame) -> bytes:
    return to_csv(table.astype(object).where(table.notna(), None).to_dict("records"))


def _find_duplicate_groups(dataset: Dataset) -> pd.Series:
    """Return, by source row, a number that an image shares with its copies and near-duplicates."""
    import pandas as pd

    images = loading.label_and_scan(dataset.source, dataset.options, SILENT)
    pairs = [split_groups.find_pairs_by_key(images.pixel_hashes.tolist())]
    if images.may_have_duplicates:
        pairs.append(near_duplicates.find_pairs(images, SILENT))
    components = split_groups.find_connected_components(len(images), np.vstack(pairs))
    by_row = pd.Series(components, images.rows).sort_index()
    return pd.Series(pd.factorize(by_row)[0], by_row.index, "Int64")


def _format_path(image: ImageFile) -> str | None:
    return str(image) if isinstance(image, Path) and image.name else None


def _make_prediction_columns(
    collection: ModelCollection, dataset: Dataset, progress: Progress
) -> dict[str, Any]:
    columns = {}
    encoder_key = None
    for name, model in collection.models.items():
        if model.encoder.key != encoder_key:
            encoder_key = model.encoder.key
            embeddings = extract_embeddings(dataset.paths, dataset.digests, model.encoder, progress)
        probabilities = model.head.predict_probabilities(embeddings)
        classes = predict_classes(probabilities, model.threshold)
        columns[name] = np.array(dataset.target.values)[classes]
        columns[f"{name}_probability"] = probabilities[np.arange(len(classes)), classes]
        columns[f"{name}_unfamiliar"] = model.is_ood(embeddings)
    return columns


def make_finding_columns(
    shortcuts: Collection[tuple[Shortcut, Sequence[str]]],
    by_split: Mapping[str, AttributeAssignments | None],
    dataset: Dataset,
) -> dict[str, Any]:
    """Return the columns for `shortcuts`, which are paired with their value names.

    The cells are NaN in a split that has no assignments in `by_split`.
    """
    columns: dict[str, np.ndarray] = {}

    def fill_column(name: str, split: str, values: np.ndarray) -> None:
        empty = np.full(len(dataset), np.nan, float if values.dtype.kind == "f" else object)
        columns.setdefault(name, empty)[dataset.splits == split] = values

    for split in SPLITS:
        assignments = by_split.get(split)
        if assignments is None:
            continue
        for shortcut, value_names in shortcuts:
            values = assignments.attribute_values[:, shortcut.number - 1]
            name = f"shortcut_{shortcut.number}"
            fill_column(name, split, np.array(value_names)[values])
            fill_column(f"{name}_score", split, assignments.get_scores(shortcut))
        posteriors = assignments.class_posteriors
        if len(posteriors) and posteriors.shape[1] > 2:  # Format 2 has only two columns.
            classes = posteriors[:, 0].astype(int)
            fill_column("label_doubt", split, posteriors[:, 2])
            fill_column("likely_label", split, np.array(dataset.target.values)[classes])
    return columns


def make_manifest_columns(
    shortcuts: Collection[Shortcut],
    mitigated: Collection[Shortcut],
    by_split: Mapping[str, AttributeAssignments | None],
    dataset: Dataset,
) -> dict[str, Any]:
    """Return whether each image conflicts with any of `shortcuts`, and a weight for training.

    The weights have a mean of 1 in the training split, and are NaN elsewhere. They balance the
    classes and, within each class, the `mitigated` shortcuts. Likely wrong labels get less.
    """
    is_conflicting, weights = np.full(len(dataset), np.nan, object), np.full(len(dataset), np.nan)
    for split in SPLITS:
        assignments, mask = by_split.get(split), dataset.splits == split
        if assignments is None:
            continue
        labels, values = dataset.labels[mask], assignments.attribute_values.T
        conflicts = np.zeros(len(labels), bool)
        for shortcut in (item for item in shortcuts if not item.has_false_conflicts):
            aligned_values = find_aligned_values(np.array(shortcut.train_counts))
            conflicts |= values[shortcut.number - 1] != aligned_values[labels]
        is_conflicting[mask] = conflicts
        if split == "train":
            errors = assignments.class_posteriors[:, 2:].sum(axis=1)  # Format 2 lacks the column.
            attributes = [values[shortcut.number - 1] for shortcut in mitigated]
            confidence = compute_label_confidence(errors)
            weights[mask] = compute_balancing_weights(labels, attributes, confidence)
    return {"is_conflicting": is_conflicting, "sample_weight": weights}
