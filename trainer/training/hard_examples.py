"""Extending a training sample to stand for the whole split, without embedding all of it.

A low-resolution pass finds the hard images, which include those that conflict with a shortcut.
All are embedded. The easy images that are not embedded are replaced by repeats of those that are,
so every method sees the split's own skew and its own rate of wrong labels.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.duplicates import near_duplicates
from trainer.encoders.backbones import default
from trainer.encoders.base import Encoder
from trainer.encoders.extraction import extract_embeddings
from trainer.encoders.projection import fit_projection
from trainer.shortcuts.linear import encode_one_hot, fit_ridge, predict_out_of_fold
from trainer.shortcuts.weights import compute_balancing_weights
from trainer.training.features import Features
from trainer.utils.progress import Progress

# It finds as many conflicting images as 70 px does, in 40% of the time.
LOW_RESOLUTION = 42
_COMPONENT_COUNT = 384
# An image is hard if a probe's margin for its label is below this fraction of the median margin.
_HARD_MARGIN_RATIO = 0.6
# With more hard images, the probe is too weak for its margins to mark the conflicting ones.
_MAX_HARD_FRACTION = 0.5
# The learning curve is flat once half of the easy images cost less than this in squared error.
_MAX_ERROR_GAIN = 0.005


class TrainingExtension(NamedTuple):
    """The rows that a model trains on, beside those of the sample."""

    dataset: Dataset
    """Training images from outside the sample."""
    features: np.ndarray
    repeated_rows: np.ndarray
    """Indices into the sample's training rows, followed by those of `dataset`."""


def extend_sample(features: Features, progress: Progress) -> TrainingExtension:
    """Embed the hard training images outside the sample of `features`, and enough easy ones."""
    sample, encoder = features.embeddings.dataset, features.embeddings.training_encoder
    assert sample.unsampled is not None
    others = sample.unsampled.split("train")
    train, start = sample.split("train").concatenate(others), len(sample.split("train"))

    def embed_rows(rows: np.ndarray) -> np.ndarray:
        return extract_embeddings(train.paths[rows], train.digests[rows], encoder, progress)

    is_hard = _find_hard_images(train, start, encoder, progress)
    val = features.by_split["val"], sample.split("val").labels
    is_embedded = select_embedded_rows(
        train.labels, is_hard, start, lambda rows: features.projection(embed_rows(rows)), *val
    )
    rows = start + np.flatnonzero(is_embedded[start:])
    embeddings = embed_rows(rows)
    is_kept = ~_find_held_out_copies(train.take(rows), embeddings, features)
    is_embedded[rows[~is_kept]] = False
    progress.log_info(
        f"Training on the sample and {is_kept.sum():,} more images. Repeats of the easy ones "
        f"stand for the other {np.count_nonzero(~is_embedded):,}."
    )
    positions = np.cumsum(is_embedded) - 1
    repeated_rows = positions[select_repeated_rows(train.labels, is_hard, is_embedded)]
    inputs = features.projection(embeddings[is_kept])
    return TrainingExtension(train.take(rows[is_kept]), inputs, repeated_rows)


def _find_hard_images(
    train: Dataset, sample_size: int, encoder: Encoder, progress: Progress
) -> np.ndarray:
    """Return a mask of `train`. It is all True if too many of the first `sample_size` are hard."""
    preprocessing = encoder.preprocessing.model_copy(update={"size": LOW_RESOLUTION})
    coarse_encoder = default.DinoV2(encoder.card, preprocessing)
    sample = train.take(np.arange(sample_size))
    embeddings = extract_embeddings(sample.paths, sample.digests, coarse_encoder, progress)
    projection = fit_projection(embeddings, _COMPONENT_COUNT)
    is_hard = find_low_margins(projection(embeddings), sample.labels)
    if is_hard.mean() <= _MAX_HARD_FRACTION:
        embeddings = extract_embeddings(train.paths, train.digests, coarse_encoder, progress)
        is_hard = find_low_margins(projection(embeddings), train.labels)
    return is_hard if is_hard.mean() <= _MAX_HARD_FRACTION else np.ones(len(train), bool)


def find_low_margins(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose label an out-of-fold probe gets wrong, or barely right."""
    scores = predict_out_of_fold(inputs, labels, compute_balancing_weights(labels, ()))
    is_label = encode_one_hot(labels).astype(bool)
    margins = scores[is_label] - np.where(is_label, -np.inf, scores).max(axis=1)
    return margins <= max(_HARD_MARGIN_RATIO * np.median(margins), 0)


def select_embedded_rows(
    labels: np.ndarray,
    is_hard: np.ndarray,
    sample_size: int,
    compute_features: Callable[[np.ndarray], np.ndarray],
    val_features: np.ndarray,
    val_labels: np.ndarray,
) -> np.ndarray:
    """Return a mask of the hard rows and of a prefix of all, which is at least `sample_size` long.

    The prefix doubles until the learning curve of a probe on `compute_features(rows)` is flat.
    """
    indices = np.arange(len(labels))

    def measure_error(prefix_length: int) -> float:
        is_embedded = is_hard | (indices < prefix_length)
        rows = np.flatnonzero(is_embedded)
        repeats = np.bincount(select_repeated_rows(labels, is_hard, is_embedded), None, len(labels))
        weights = compute_balancing_weights(labels[rows], (), 1 + repeats[rows])
        scores = fit_ridge(compute_features(rows), labels[rows], weights)(val_features)
        errors = np.square(scores - encode_one_hot(val_labels, scores.shape[1])).sum(axis=1)
        return float(np.average(errors, weights=compute_balancing_weights(val_labels, ())))

    length = sample_size
    if len(val_labels):
        previous_error = measure_error(length // 2)
        while length < len(labels):
            error = measure_error(length)
            if previous_error - error < _MAX_ERROR_GAIN:
                break
            length, previous_error = 2 * length, error
    return is_hard | (indices < length)


def select_repeated_rows(
    labels: np.ndarray, is_hard: np.ndarray, is_embedded: np.ndarray
) -> np.ndarray:
    """Return an embedded easy row of the same class for each easy row that is not embedded."""
    repeats = []
    for label in np.unique(labels):
        is_easy = (labels == label) & ~is_hard
        rows = np.flatnonzero(is_easy & is_embedded)
        repeats.append(np.resize(rows, is_easy.sum() - len(rows)) if len(rows) else rows)
    return np.concatenate(repeats)


def _find_held_out_copies(added: Dataset, embeddings: np.ndarray, features: Features) -> np.ndarray:
    """Return a mask of the `added` images of which a val or test image is a cropped copy."""
    sample, encoder, by_split, _ = features.embeddings
    if not (len(added) and sample.may_have_duplicates):
        return np.zeros(len(added), bool)
    dataset = added.concatenate(sample.split("val")).concatenate(sample.split("test"))
    # With the splits exchanged, each added image is compared with its nearest held-out one.
    dataset = replace(dataset, splits=np.where(dataset.splits == "train", "test", "train"))
    arrays = embeddings, by_split["val"], by_split["test"]
    pooled = np.concatenate([encoder.layout.split(rows)[0][:, -1] for rows in arrays if len(rows)])
    return np.isin(np.arange(len(added)), near_duplicates.find_cropped_pairs(dataset, pooled))
