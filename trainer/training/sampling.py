"""The sample stage: a large data set is searched and scored on a uniform sample of each split.

`hard_examples` then adds the other training images that a model has most to learn from.
"""

from dataclasses import replace

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.loading import label_rows
from trainer.encoders.backbones import default
from trainer.encoders.base import Encoder
from trainer.metrics.groups import is_aligned, rank_within_groups
from trainer.models.config import TrainConfig
from trainer.shortcuts.findings import SearchSummary
from trainer.utils import parallel
from trainer.utils.data_issues import DataIssue

SAMPLE_SIZES = {"train": 2000, "val": 1000, "test": 1500}
# Of each class in the train sample, and of each labelled group in the val and test samples.
MIN_GROUP_SIZE = 100
# With fewer conflicting images of a finding, the verdict needs those outside the sample.
MIN_CONFLICT_COUNT = 50
# Below these, embedding every image is quick enough not to risk the accuracy that sampling costs.
MIN_IMAGE_SIZE, _MIN_TRAIN_TO_SAMPLE_RATIO = 182, 3


def may_sample(config: TrainConfig, dataset: Dataset, encoder: Encoder | None) -> bool:
    """Return whether `config` and `encoder` allow sampling, and `dataset` is large enough."""
    if config.embed_all or config.preset != "stable" or parallel.get_process_count() > 1:
        return False
    if not isinstance(encoder, default.DinoV2) or encoder.preprocessing.size < MIN_IMAGE_SIZE:
        return False
    labels = dataset.labels[dataset.splits == "train"]
    return len(labels) >= _MIN_TRAIN_TO_SAMPLE_RATIO * _get_sample_size(labels, "train")


def select_sample(dataset: Dataset) -> Dataset:
    """Return a sample of `dataset`, with the other rows in `unsampled`.

    A val or test split that the user gave is kept whole.
    """
    given_splits = label_rows(dataset.source, dataset.options).splits[dataset.rows]
    strata, is_sampled = dataset.compute_strata(), np.ones(len(dataset), bool)
    for split in SAMPLE_SIZES:
        # The rows are ordered by a content hash, so any prefix is a uniform sample.
        rows = np.flatnonzero((dataset.splits == split) & (given_splits == "train"))
        groups = dataset.labels if split == "train" else strata
        is_sampled[rows[_get_sample_size(groups[rows], split) :]] = False
    sample = replace(dataset.take(is_sampled), unsampled=dataset.take(~is_sampled))
    return replace(sample, training_index=dataset.training_index.with_rows(sample))


def is_conclusive(search: SearchSummary) -> bool:
    """Return whether the sample of `search` has enough conflicting images for every finding."""
    tables = [np.array(shortcut.train_counts) for shortcut in search.shortcuts]
    return all(table[~is_aligned(table)].sum() >= MIN_CONFLICT_COUNT for table in tables)


def describe_sample(sample: Dataset) -> DataIssue:
    assert sample.unsampled is not None
    parts = []
    for split in SAMPLE_SIZES:
        count, other_count = (len(data.split(split)) for data in (sample, sample.unsampled))
        if other_count:
            parts.append(f"{count:,} of {count + other_count:,} {split}")
    message = (
        f"To save time, the search and the metrics use a random sample of the images: "
        f"{', '.join(parts)}. The option `embed_all` uses them all, and can find rarer shortcuts."
    )
    return DataIssue(kind="sampled", message=message, count=len(sample.unsampled))


def _get_sample_size(groups: np.ndarray, split: str) -> int:
    """Return the length of the shortest prefix of `groups` that is large enough for `split`."""
    required_rows = np.flatnonzero(rank_within_groups(groups) < MIN_GROUP_SIZE)
    return max(SAMPLE_SIZES[split], required_rows.max(initial=0) + 1)
