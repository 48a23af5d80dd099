"""The metrics by group of any predictor, for both `evaluate` and `audit`."""

from typing import NamedTuple

import numpy as np

from trainer.audits.ground_truth import map_codes
from trainer.audits.held_out import select_held_out
from trainer.audits.predictor import Predictor
from trainer.data import loading
from trainer.data.dataset import DataOptions, Dataset
from trainer.data.source import Source, normalize_column_name
from trainer.encoders import dinov2
from trainer.encoders.backbones import EncoderRequest
from trainer.metrics.groups import UNKNOWN, Attribute, count_groups
from trainer.metrics.measures import Assessment
from trainer.metrics.scores import require_threshold
from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress
from trainer.utils.text import format_names
from trainer.zero_shot.attribute_labels import add_zero_shot_biases


class ImageGroups(NamedTuple):
    biases: tuple[Attribute, ...]
    bias_labels: np.ndarray
    train_counts: np.ndarray
    unlabelled_biases: tuple[str, ...]
    issue: DataIssue | None = None
    was_searched: bool = False


def assess(
    predictor: Predictor,
    source: Source,
    requested: DataOptions,
    progress: Progress,
    threshold: float | None = None,
) -> Assessment:
    """Measure `predictor` on the held-out images of `source`, and report any data issue.

    The groups are by the biases in `requested`, or else by the model's labelled biases, or else by
    its inferred groups. `threshold` replaces the model's own.
    """
    options = predictor.resolve_options(source, requested)
    labelled = loading.label_rows(source, options)
    classes = predictor.get_classes(labelled.target)
    if threshold is not None:
        require_threshold(threshold, len(classes.values))
        predictor.threshold = threshold
    held_out = select_held_out(predictor, source, options, progress)
    issues = [*held_out.dataset.issues, *held_out.issues]
    if not len(held_out.dataset):
        causes = " ".join(issue.message for issue in issues) or "It was trained on all of them."
        raise EvenhandError(f"The model cannot be measured on these images. {causes}")

    request = None
    if predictor.has_default_backbone and (preprocessing := predictor.preprocessing):
        request = EncoderRequest(dinov2.NAME, preprocessing.framing, preprocessing.size)
    dataset = add_zero_shot_biases(held_out.dataset, progress, request)
    grouping = group_images(predictor, dataset, labelled, requested, progress)
    if grouping.issue:
        issues.append(grouping.issue)
    for issue in issues:
        progress.report_issue(issue)
    return Assessment(
        classes,
        grouping.biases,
        grouping.train_counts,
        predictor.compute_scores(dataset, grouping.biases, grouping.bias_labels, progress),
        held_out.unanswered_count,
        grouping.unlabelled_biases,
        grouping.was_searched,
        tuple(issues),
    )


def group_images(
    predictor: Predictor,
    dataset: Dataset,
    labelled: loading.LabelledRows,
    requested: DataOptions,
    progress: Progress,
) -> ImageGroups:
    """Group `dataset` by its labelled biases, or else by the inferred groups of `predictor`."""
    grouping = _group_by_labels(predictor, dataset, labelled, requested.biases is None)
    if predictor.inferred_groups and not (grouping.biases or grouping.unlabelled_biases):
        return _group_by_findings(predictor, dataset, grouping, progress)
    return grouping


def _group_by_labels(
    predictor: Predictor,
    dataset: Dataset,
    labelled: loading.LabelledRows,
    requires_model_biases: bool,
) -> ImageGroups:
    """Group `dataset` by those of its biases that have labels, in the model's value order."""
    model_biases = {normalize_column_name(bias.name): bias for bias in predictor.biases}
    biases, columns = [], []
    for bias, column in zip(dataset.biases, dataset.bias_labels.T, strict=True):
        if (column != UNKNOWN).any():
            model_bias = model_biases.get(normalize_column_name(bias.name), bias)
            biases.append(model_bias if model_bias.bins == bias.bins else bias)
            columns.append(map_codes(column, bias, biases[-1]))
    bias_labels = np.array(columns, int).reshape(len(biases), len(dataset)).T

    names = [bias.name for bias in predictor.biases] if requires_model_biases else []
    names += labelled.options.biases or ()
    expected = {normalize_column_name(name): name for name in names}
    measured = {normalize_column_name(bias.name) for bias in biases}
    missing = tuple(name for key, name in expected.items() if key not in measured)
    issue = None
    if missing:
        message = f"The data has no labels for {format_names(missing)}, so no group is by that."
        issue = DataIssue(kind="missing_values", message=message, count=len(dataset))
    train_counts = _count_training_images(predictor, tuple(biases), labelled)
    return ImageGroups(tuple(biases), bias_labels, train_counts, missing, issue)


def _group_by_findings(
    predictor: Predictor, dataset: Dataset, by_class: ImageGroups, progress: Progress
) -> ImageGroups:
    """Group `dataset` as `train` did. Images that its search did not see are classified now."""
    groups = predictor.inferred_groups
    assert groups is not None
    values = groups.get_attribute_values(dataset.pixel_hashes)
    is_new = (values == UNKNOWN).any(axis=1)
    if is_new.any():
        assigned = predictor.assign_inferred_values(dataset.take(is_new), progress)
        values[is_new] = UNKNOWN if assigned is None else assigned
    count = int((values == UNKNOWN).any(axis=1).sum())
    if not count:
        return ImageGroups(groups.attributes, values, groups.train_counts, (), was_searched=True)
    message = (
        f"{count:,} of {len(dataset):,} images cannot be sorted into the groups that the search "
        "found, so the worst group is not measured. Name a bias column, or describe the bias."
    )
    return by_class._replace(
        unlabelled_biases=tuple(attribute.name for attribute in groups.attributes),
        issue=DataIssue(kind="missing_values", message=message, count=count),
    )


def _count_training_images(
    predictor: Predictor, biases: tuple[Attribute, ...], labelled: loading.LabelledRows
) -> np.ndarray:
    """Return the training images per group, or zeros if neither the model nor the data has them."""
    if predictor.train_counts is not None and set(biases) <= set(predictor.biases):
        axes = [0, *(1 + predictor.biases.index(bias) for bias in biases)]
        return np.einsum(predictor.train_counts, range(predictor.train_counts.ndim), axes)
    classes = predictor.get_classes(labelled.target)
    is_training = (labelled.splits == "train") & (labelled.labels != UNKNOWN)
    is_training &= "test" in labelled.splits
    # A zero-shot bias has no column, so it leaves every training image ungrouped.
    bias_labels = np.full((is_training.sum(), len(biases)), UNKNOWN)
    keys = [normalize_column_name(bias.name) for bias in biases]
    for bias, column in zip(labelled.biases, labelled.bias_labels[is_training].T, strict=True):
        if (key := normalize_column_name(bias.name)) in keys:
            bias_labels[:, keys.index(key)] = map_codes(column, bias, biases[keys.index(key)])
    labels = map_codes(labelled.labels[is_training], labelled.target, classes)
    return count_groups(labels, bias_labels, [len(item.values) for item in (classes, *biases)])
