"""Selecting one of several models by their accuracy per group on held-out images.

`select_model` is the one rule for choosing a method's variant, falling back on vanilla, keeping a
fine-tuned backbone and recommending a model. Callers differ only in their `SelectionPolicy`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from trainer.metrics import groups, pooling

_DRAW_COUNT = 4000
# The posterior probability from which a gain over the baseline counts as shown.
_GAIN_CONFIDENCE_LEVEL = 0.8


class GroupResults(NamedTuple):
    """Held-out results under one grouping. Each table has one axis per attribute, class first."""

    correct_counts: Mapping[str, np.ndarray]
    """By candidate name."""
    image_counts: np.ndarray
    train_counts: np.ndarray
    """They determine which groups conflict with a bias."""

    @classmethod
    def from_predictions(
        cls,
        predictions: Mapping[str, np.ndarray],
        labels: np.ndarray,
        bias_labels: np.ndarray,
        train_counts: np.ndarray,
    ) -> Self:
        """Count each candidate's correct `predictions`, which are class indices, per group."""

        def count_rows(mask: np.ndarray | slice) -> np.ndarray:
            return groups.count_groups(labels[mask], bias_labels[mask], train_counts.shape)

        correct = {name: count_rows(classes == labels) for name, classes in predictions.items()}
        return cls(correct, count_rows(slice(None)), train_counts)

    def select_conflicts(self) -> Self:
        """Empty the aligned groups. Among counterfactuals they are a few flipped conflicts."""
        mask = ~groups.is_aligned(self.train_counts)
        correct = {name: counts * mask for name, counts in self.correct_counts.items()}
        return self._replace(correct_counts=correct, image_counts=self.image_counts * mask)


@dataclass(frozen=True)
class SelectionPolicy:
    default_candidates: Collection[str] = ()
    """The best of these is selected unless another candidate beats it. Empty selects by score."""
    confidence_level: float = 0.9
    """The posterior probability from which a score difference counts as a win."""
    has_all_groups: bool = True
    """If False, only a win on the conflicting groups overrides a default candidate."""
    baseline: str | None = None
    """If it is a candidate, it is selected unless the other choice shows a gain over it."""


class CandidateResult(BaseModel):
    """One row of a selection's table. The metrics are None if there was no held-out image."""

    name: str
    worst_group_accuracy: float | None = None
    average_group_accuracy: float | None = None
    selection_score: float | None = None
    is_selected: bool
    is_beaten: bool = False
    """Whether the selected candidate beats this one at the policy's `confidence_level`."""


def select_model(
    groupings: Sequence[GroupResults], policy: SelectionPolicy
) -> list[CandidateResult]:
    """Select the candidate with the highest mean of worst-group and average-group accuracy.

    Args:
        groupings: results of the same candidates. The groups of all of them count together, and
            small groups are pooled.
        policy: which candidates win when the difference could be chance.

    Returns:
        A row per candidate, in the given order. The first candidate wins a tie.
    """
    names = list(groupings[0].correct_counts)
    pooled = np.hstack([_pool_results(results, names) for results in groupings])
    is_conflicting, image_counts, *correct_counts = pooled
    defaults = [name for name in names if name in policy.default_candidates] or names
    if not image_counts.size:
        return [CandidateResult(name=name, is_selected=name == defaults[0]) for name in names]

    correct = dict(zip(names, correct_counts, strict=True))
    # Laplace smoothing keeps a group of two images from deciding alone.
    scores = {
        name: float(_score_groups((correct[name] + 1) / (image_counts + 2))) for name in names
    }
    rng = np.random.default_rng(0)
    shape = (_DRAW_COUNT, len(image_counts))
    # Independent posteriors err towards calling a difference chance, and so towards the default.
    draws = {n: rng.beta(c + 1, image_counts - c + 1, shape) for n, c in correct.items()}

    def is_better(
        first: str,
        second: str,
        mask: np.ndarray | slice = slice(None),
        confidence_level: float = policy.confidence_level,
    ) -> bool:
        difference = _score_groups(draws[first][:, mask]) - _score_groups(draws[second][:, mask])
        return bool(np.quantile(difference, 1 - confidence_level) > 0)

    leader, selected = (max(subset, key=scores.__getitem__) for subset in (names, defaults))
    # Without images that conflict with a bias, the model that relies on it would always lead.
    if is_conflicting.any() and (
        is_better(leader, selected, is_conflicting > 0)
        or (policy.has_all_groups and is_better(leader, selected))
    ):
        selected = leader
    if policy.baseline in names:
        level, baseline = _GAIN_CONFIDENCE_LEVEL, policy.baseline
        # With many classes, a hard class can be the worst group of both and hide the gain.
        gains_on_conflicts = is_conflicting.any() and is_better(
            selected, baseline, is_conflicting > 0
        )
        has_gain = is_better(selected, baseline, confidence_level=level) or (
            gains_on_conflicts and not is_better(baseline, selected, confidence_level=level)
        )
        selected = selected if has_gain else baseline
    return [
        CandidateResult(
            name=name,
            worst_group_accuracy=(correct[name] / image_counts).min(),
            average_group_accuracy=(correct[name] / image_counts).mean(),
            selection_score=scores[name],
            is_selected=name == selected,
            is_beaten=is_better(selected, name),
        )
        for name in names
    ]


def get_selected(candidates: Sequence[CandidateResult]) -> CandidateResult:
    """Return the selected row of a table from `select_model`."""
    return next(candidate for candidate in candidates if candidate.is_selected)


def _score_groups(accuracies: np.ndarray) -> np.ndarray:
    """Average the worst and the mean of the last axis. The worst alone is too noisy."""
    return (accuracies.min(axis=-1) + accuracies.mean(axis=-1)) / 2


def _pool_results(results: GroupResults, names: Sequence[str]) -> np.ndarray:
    """Return a column per pool: is_conflicting, its image count, and a correct count per name."""
    pools = pooling.pool_groups(results.image_counts, results.train_counts)
    tables = [results.image_counts, *(results.correct_counts[name] for name in names)]
    sums = [pooling.sum_by_pool(table, pools) for table in tables]
    return np.array([[pool.is_conflicting for pool in pools], *sums], int)
