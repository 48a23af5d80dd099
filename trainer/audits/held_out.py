"""Selecting the images on which a model is measured. Every audit uses this one selection."""

from typing import NamedTuple

import numpy as np

from trainer.audits.predictor import Predictor
from trainer.data import loading
from trainer.data.dataset import DataOptions, Dataset
from trainer.data.duplicates import near_duplicates, split_groups
from trainer.data.duplicates.training_index import TrainingIndex
from trainer.data.source import Source
from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE, UNKNOWN, interleave_groups
from trainer.utils.data_issues import MAX_EXAMPLES, DataIssue, IssueKind
from trainer.utils.progress import Progress

# The layout of a table that has its own labels, and names no images.
PREDICTIONS_LAYOUT = "predictions"


class HeldOutMask(NamedTuple):
    mask: np.ndarray
    is_verified: bool
    """False if neither the model nor the data's splits identify the training images."""

    def get_status(self, selection: np.ndarray) -> bool | None:
        """Return whether all of `selection`, a mask or indices, is held out. None is unknown."""
        if not self.mask[selection].all():
            return False
        return True if self.is_verified else None

    def sample_indices(self, labels: np.ndarray, is_eligible: np.ndarray, count: int) -> np.ndarray:
        """Return up to `count` indices, alternating among `labels`.

        They are all held out if enough eligible images are. Otherwise those come first.
        """
        if np.count_nonzero(is_eligible & self.mask) >= min(count, MIN_RELIABLE_GROUP_SIZE):
            is_eligible = is_eligible & self.mask
        indices = np.flatnonzero(is_eligible)
        indices = indices[np.argsort(~self.mask[indices], kind="stable")]
        return indices[interleave_groups(labels[indices])[:count]]


class HeldOutSet(NamedTuple):
    dataset: Dataset
    """The held-out images for which the model has a prediction."""
    unanswered_count: int
    """The held-out images that cannot be read, or have no prediction."""
    is_verified: bool
    issues: list[DataIssue]
    """In addition to `dataset.issues`."""

    def get_mask(self, dataset: Dataset) -> HeldOutMask:
        """Return this selection for `dataset`, which must be from the same source."""
        return HeldOutMask(np.isin(dataset.rows, self.dataset.rows), self.is_verified)


def select_splits(
    available: set[str], has_training_index: bool = False, includes_val: bool = False
) -> set[str]:
    """Return the splits to measure on, among `available`. Unsplit data is all "train"."""
    if "test" in available:
        return available & {"val", "test"} if includes_val else {"test"}
    return {"val"} if "val" in available and not has_training_index else available


def select_held_out(
    predictor: Predictor,
    source: Source,
    options: DataOptions,
    progress: Progress,
    includes_val: bool = False,
) -> HeldOutSet:
    """Return the test split of `source`, or all rows if it has none, without training images.

    Those are the images in `predictor.training_index` or in the data's own training splits, and
    their near-duplicates. With `includes_val`, the val split is held out too.
    """
    labelled, index = loading.label_rows(source, options), predictor.training_index
    row_splits = np.where(labelled.labels == UNKNOWN, "", labelled.splits)
    available = predictor.get_covered_splits(row_splits) - {""}
    splits = select_splits(available, index is not None, includes_val)
    if predictor.reads_images or options.bias_text:
        dataset = loading.label_and_scan(source, options, progress, test_only=splits == {"test"})
    else:
        dataset = _list_rows(source, labelled)
    dataset = dataset.take(np.isin(dataset.splits, list(splits)))
    training_splits = {"train", "val"} & set(row_splits.tolist()) - splits

    issues = list(predictor.data_issues)
    if index is not None and len(index.signatures):
        is_leaked = index.contains(dataset)
    elif source.layout != PREDICTIONS_LAYOUT and (index is not None or training_splits):
        all_images = loading.label_and_scan(source, options, progress)
        is_leaked = np.isin(dataset.rows, _find_leaked_rows(all_images, splits, index, progress))
    else:
        is_leaked = np.zeros(len(dataset), bool)
    is_reported = is_leaked
    if index is not None and np.isin(index.pixel_hashes, dataset.pixel_hashes).all():
        # This is the training data itself, so its training images are no leak.
        is_reported = is_leaked & ~np.isin(dataset.pixel_hashes, index.pixel_hashes)
        training_count = np.sum(is_leaked & ~is_reported)
        progress.log_info(f"Left out the {training_count:,} train and val images.")
    if is_reported.any():
        message = "images are training images or their near-duplicates, and are in no metric."
        issues.append(_create_issue("leak", message, dataset, is_reported))
    if splits == {"train"} and {"val", "test"} & set(row_splits.tolist()):
        message = "predictions are for the train split, so the metrics are not held out."
        issues.append(_create_issue("leak", message, dataset, np.ones(len(dataset), bool)))

    dataset = dataset.take(~is_leaked)
    is_unanswered = predictor.find_unanswered(dataset)
    if predictor.crops_faces and is_unanswered.any():
        message = "images have no detectable face, so they have no prediction."
        issues.append(_create_issue("no_face", message, dataset, is_unanswered))
    unanswered_count = dataset.unreadable_count + int(is_unanswered.sum())
    is_verified = index is not None or "train" not in splits
    return HeldOutSet(dataset.take(~is_unanswered), unanswered_count, is_verified, issues)


def _find_leaked_rows(
    dataset: Dataset, splits: set[str], index: TrainingIndex | None, progress: Progress
) -> np.ndarray:
    """Return the source rows that are training images of `dataset`, or their near-duplicates.

    `splits` are those to measure on. `index` has exact hashes only.
    """
    hashes, is_training = dataset.pixel_hashes, ~np.isin(dataset.splits, list(splits))
    if index is not None:
        # Of an image that is in two splits, Evenhand trains only on a copy that `index` lists.
        is_training &= ~np.isin(hashes, hashes[~is_training])
        is_training |= np.isin(hashes, index.pixel_hashes)
    if is_training.any() and dataset.may_have_duplicates:
        pairs = near_duplicates.find_pairs(dataset, progress)
        components = split_groups.find_connected_components(len(dataset), pairs)
        is_training = np.isin(components, components[is_training])
    return dataset.rows[np.isin(hashes, hashes[is_training])]


def _create_issue(category: IssueKind, text: str, dataset: Dataset, mask: np.ndarray) -> DataIssue:
    """Return an issue about the images in `mask`, with their count prefixed to `text`."""
    count, examples = int(mask.sum()), tuple(dataset.origins[mask][:MAX_EXAMPLES])
    message = f"{count:,} of {len(dataset):,} {text}"
    return DataIssue(kind=category, message=message, count=count, examples=examples)


def _list_rows(source: Source, labelled: loading.LabelledRows) -> Dataset:
    """Return every row of `source` as a `Dataset`, without opening an image."""
    row_count = len(source.rows)
    unread = np.full(row_count, "", object)
    return Dataset(
        name=source.name,
        layout=source.layout,
        target=labelled.target,
        biases=labelled.biases,
        paths=unread,
        origins=np.array([row.origin for row in source.rows], object),
        rows=np.arange(row_count),
        digests=unread,
        pixel_hashes=np.zeros(row_count, np.uint64),
        labels=labelled.labels,
        bias_labels=labelled.bias_labels,
        splits=labelled.splits,
        ids=unread,
        options=labelled.options,
        source=source,
        issues=labelled.issues,
    ).take(labelled.labels != UNKNOWN)
