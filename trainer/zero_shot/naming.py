"""Zero-shot naming: suggesting a phrase for each attribute value of a finding.

Phrases are selected on half of a sample, and validated on the held-out half. Images are compared
only within a class, so that a phrase for the class is not selected.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from trainer.data.dataset import Dataset
from trainer.data.source import Framing
from trainer.utils.progress import Progress
from trainer.utils.text import format_names
from trainer.zero_shot import image_text
from trainer.zero_shot.vocabulary import Vocabulary, load_vocabulary

NO_CLEAR_NAME = "no clear name"

_SAMPLE_SIZE = 96
_MAX_CLASSES = 8
# A phrase is valid if its held-out, within-class AUC reaches both of these.
_MIN_AUC, _MIN_Z_SCORE = 0.8, 2.5
# Only this fraction of the phrases, those most similar to a value's images, may name it.
_CANDIDATE_FRACTION = 0.2
_OFF_TOPIC_WEIGHT = 0.5
_MAX_OTHER_PHRASES = 3


class Suggestion(BaseModel):
    """A model-labelled name, as it is stored. `topic` is empty if no phrase was valid."""

    topic: str = ""
    sides: list[str] = []
    """The phrase for each attribute value. It is empty if it failed validation."""
    held: float | None = None
    """The held-out AUC of the best phrase."""
    other_phrases: list[str] = []
    """The next best valid phrases."""

    def as_text(self) -> str:
        if not self.topic:
            return f"There is {NO_CLEAR_NAME}: the best phrase did not hold on other images."
        others = f" {format_names(self.other_phrases)} held too." if self.other_phrases else ""
        return (
            f"An image-text model suggested {format_names(filter(None, self.sides))}. Its best "
            f"phrase told the sides apart in {self.held:.0%} of pairs of other images.{others}"
        )


def suggest_name(
    dataset: Dataset,
    values: np.ndarray,
    score_margins: np.ndarray,
    value_count: int,
    framing: Framing,
    user_phrases: Sequence[str],
    progress: Progress,
) -> Suggestion:
    """Name the attribute that has `values` on `dataset`. This may download the image-text model."""
    rows, is_held_out = sample_rows(dataset.labels, values, score_margins)
    if not len(rows):
        return Suggestion()
    vocabulary = load_vocabulary(user_phrases, progress)
    sample = dataset.take(rows)
    similarities = image_text.embed_images(sample, framing, progress) @ vocabulary.embeddings.T
    return select_phrases(
        similarities, sample.labels, values[rows], is_held_out, value_count, vocabulary
    )


def sample_rows(
    labels: np.ndarray, values: np.ndarray, score_margins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sample rows, stratified by `labels` and `values`. Return them and a mask of the held-out."""
    counts = np.zeros((labels.max() + 1, values.max() + 2), int)
    np.add.at(counts, (labels, values), 1)
    conflicting_counts = counts.sum(axis=1) - counts.max(axis=1)
    top_classes = np.argsort(-conflicting_counts, kind="stable")[:_MAX_CLASSES]
    ranks = np.full(len(labels), np.inf)
    for label in top_classes[conflicting_counts[top_classes] > 0]:
        for value in np.flatnonzero(counts[label]):
            group = np.flatnonzero((labels == label) & (values == value))
            # Keep the confident half. A low margin may be a wrong value; the top few lack variety.
            count = max(len(group) // 2, min(len(group), _SAMPLE_SIZE // 4))
            group = np.sort(group[np.argsort(-score_margins[group], kind="stable")[:count]])
            ranks[group] = np.arange(len(group))
    rows = np.argsort(ranks, kind="stable")[: min(_SAMPLE_SIZE, np.isfinite(ranks).sum())]
    return rows, ranks[rows] % 2 == 1


def select_phrases(
    similarities: np.ndarray,
    labels: np.ndarray,
    values: np.ndarray,
    is_held_out: np.ndarray,
    value_count: int,
    vocabulary: Vocabulary,
) -> Suggestion:
    """Select a phrase of `vocabulary` per attribute value from images×phrases `similarities`."""

    def compute_differences(mask: np.ndarray, value: int) -> np.ndarray:
        """Return a row per same-class pair in `mask`: an image with `value` minus one without."""
        is_pair = np.outer(mask & (values == value), mask & (values != value))
        first, second = np.nonzero(is_pair & (labels[:, None] == labels))
        return similarities[first] - similarities[second]

    def validate_phrase(value: int, phrase_index: int) -> float:
        """Return the held-out AUC of `phrase_index` for `value`, or 0 if it is too low."""
        differences = compute_differences(is_held_out, value)[:, phrase_index]
        if not len(differences):
            return 0
        auc = float(np.mean(differences > 0))
        error = _compute_auc_standard_error(labels[is_held_out], values[is_held_out] == value)
        return auc if auc >= max(_MIN_AUC, 0.5 + _MIN_Z_SCORE * error) else 0

    pairs_by_value = (compute_differences(~is_held_out, value) for value in range(value_count))
    scores = np.array([pairs.sum(axis=0) / max(len(pairs), 1) for pairs in pairs_by_value])
    for value in np.unique(values[~is_held_out]):
        means = similarities[~is_held_out & (values == value)].mean(axis=0)
        scores[value, means < np.quantile(means, 1 - _CANDIDATE_FRACTION)] = 0
    topics, phrases = np.array(vocabulary.topics), vocabulary.phrases
    topic = max(
        dict.fromkeys(vocabulary.topics), key=lambda t: scores[:, topics == t].max(axis=1).sum()
    )
    # Phrases from one topic are easier to read together.
    best = (scores * np.where(topics == topic, 1, _OFF_TOPIC_WEIGHT)).argmax(axis=1).tolist()
    aucs = [0 if i in best[:value] else validate_phrase(value, i) for value, i in enumerate(best)]
    valid = [index for index, auc in zip(best, aucs, strict=True) if auc]
    if not valid:
        return Suggestion()
    scores[:, best] = 0
    next_best = np.argsort(-scores, axis=None)[:_MAX_OTHER_PHRASES]
    others = [divmod(int(flat_index), len(phrases)) for flat_index in next_best]
    return Suggestion(
        topic=topic if topic in topics[valid] else vocabulary.topics[valid[0]],
        sides=[phrases[index] if auc else "" for index, auc in zip(best, aucs, strict=True)],
        held=round(max(aucs), 3),
        other_phrases=[phrases[index] for value, index in others if validate_phrase(value, index)],
    )


def _compute_auc_standard_error(labels: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the standard error under the null of the AUC for `is_positive` within `labels`."""
    positives, negatives = np.bincount(labels, is_positive), np.bincount(labels, ~is_positive)
    pair_counts = positives * negatives
    variance = (pair_counts * (positives + negatives + 1)).sum() / 12  # Of Mann-Whitney's U.
    return float(np.sqrt(variance) / pair_counts.sum())
