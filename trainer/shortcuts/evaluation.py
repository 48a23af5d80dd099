"""The evaluate step of the search: the evidence on each candidate, and the status that it implies.

A candidate is mitigated if the class can be told without it. Otherwise it is ambiguous if the plain
probe relies on it, or may do so unseen.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE, find_conflicting_rows
from trainer.shortcuts import counterfactuals, evidence, statistics
from trainer.shortcuts.counterfactuals import Counterfactuals
from trainer.shortcuts.detectors import Candidate, SearchData
from trainer.shortcuts.findings import CandidateStatus
from trainer.shortcuts.linear import encode_one_hot
from trainer.utils.parallel import map_with_prefetch

NO_CONFLICTS = "Next to no image goes against it, so it may be the class itself."
CLASS_UNPREDICTABLE = "Without it the classes cannot be told apart, so it may be the class itself."
NOT_REPRODUCED = "An edit does not reproduce it, so it may come from what the images show."

_SEPARABLE = "The class can be told without it."
_TOO_RARE = "It has the same value in next to all training images."
_UNCORRELATED = "It is too weakly correlated with the class."
_SUBJECT_PART = "It may be a part of the subject, and no edit reproduces it."
_NOT_RELIED_ON = "A plain model does about as well on the images that go against it."


class Trial(NamedTuple):
    """The result of applying a candidate's transform to a few training images."""

    pairs: Counterfactuals
    similarity: float
    """See `counterfactuals.compute_cosine_similarity`."""
    accuracy_drop: float
    """The plain probe's, from the originals to the counterfactuals."""
    score_drop: float
    """The same for its mean score of the true class."""


@dataclass(frozen=True, eq=False)
class Finding:
    """A candidate on its way through the search. `status` is None until it is decided."""

    data: SearchData
    detector: str
    candidate: Candidate
    status: CandidateStatus | None = None
    reason: str = ""
    trial: Trial | None = None
    number: int | None = None
    """Its rank among the reported findings, or that of the finding that it duplicates."""
    symptoms: tuple[str, ...] = ()

    @property
    def is_reported(self) -> bool:
        return self.status in ("mitigated", "ambiguous")

    @cached_property
    def attribute_scores(self) -> np.ndarray:
        """Per training image: the one-hot attribute value, or one continuous score."""
        candidate, train = self.candidate, self.data.train
        if candidate.is_continuous:
            return candidate.attribute_score[train, None]
        return encode_one_hot(candidate.attribute_values[train], candidate.value_count)

    @cached_property
    def class_correlation(self) -> float:
        return statistics.compute_joint_correlation(self.attribute_scores, self.data.train_labels)

    @cached_property
    def is_conflicting(self) -> np.ndarray:
        """A mask of the training images whose value conflicts with their class."""
        values = self.candidate.attribute_values[self.data.train]
        return find_conflicting_rows(self.data.train_labels, values, self.candidate.value_count)

    @cached_property
    def is_confident(self) -> np.ndarray:
        return self.candidate.score_margin[self.data.train] > self.data.config.min_score_margin

    @cached_property
    def has_conflicts(self) -> bool:
        """Whether enough training images surely conflict with it to test it."""
        if self.candidate.has_noisy_values and not _fails_on_conflicts(self):
            return False
        conflict_count = np.count_nonzero(self.is_conflicting & self.is_confident)
        return bool(conflict_count >= self.data.config.min_conflict_count)

    @cached_property
    def is_reproduced(self) -> bool:
        """Whether its transform does to the embeddings, or to the plain probe, what it does."""
        config, candidate = self.data.config, self.candidate
        if self.trial is None:
            return False
        if self.has_conflicts and _fails_on_conflicts(self):
            labels = self.data.train_labels
            scores = self.data.probe_scores[np.arange(len(labels)), labels]
            real_drop = scores[~self.is_conflicting].mean() - scores[self.is_conflicting].mean()
            if self.trial.score_drop < config.min_effect_ratio * real_drop:
                return False
        # With no conflicts the attribute's measured effect includes the class's, and so the cosine
        # is low. A flip then suffices, unless the transform pastes what may be the subject.
        is_flip_enough = not (
            self.has_conflicts or candidate.is_continuous or candidate.boxes is not None
        )
        return self.trial.similarity >= config.min_cosine_similarity or (
            is_flip_enough and self.trial.accuracy_drop >= config.min_accuracy_drop
        )


def screen_candidate(data: SearchData, detector: str, candidate: Candidate) -> Finding:
    """Return `candidate` as a finding, with a status if it is rejected, rare or uncorrelated."""
    config, values = data.config, candidate.attribute_values
    train_counts = np.bincount(values[data.train])
    if np.count_nonzero(train_counts >= config.min_images_per_value) < 2:
        return Finding(data, detector, candidate, "too_rare", _TOO_RARE)
    if candidate.rejection:
        return Finding(data, detector, candidate, *candidate.rejection)
    # Named values are counted in all splits: a site may occur only in the test split.
    counts = np.bincount(values) if candidate.value_names else train_counts
    frequent = np.flatnonzero(counts >= config.min_images_per_value)
    finding = Finding(data, detector, _select_values(candidate, frequent))
    if finding.class_correlation >= config.min_correlation and statistics.is_significant(
        finding.attribute_scores, data.train_labels
    ):
        return finding
    return replace(finding, status="uncorrelated", reason=_UNCORRELATED)


def _select_values(candidate: Candidate, values: np.ndarray) -> Candidate:
    """Return `candidate` with only the attribute `values`, which are renumbered from 0."""
    if len(values) == candidate.value_count:
        return candidate
    names = tuple(name for index, name in enumerate(candidate.value_names) if index in values)
    targets = candidate.target_values
    if targets is not None:
        targets = values.searchsorted(targets).clip(max=len(values) - 1)
    scores = candidate.scores[:, values]
    return replace(candidate, scores=scores, value_names=names, target_values=targets)


def get_priority(finding: Finding) -> tuple[bool, bool, float]:
    """Return a sort key for spending encoder passes: the likeliest causes come first."""
    candidate = finding.candidate
    return candidate.may_be_subject, candidate.is_continuous, -round(finding.class_correlation, 2)


def evaluate_findings(findings: list[Finding]) -> list[Finding]:
    """Give a status to each of `findings` that has none, and keep their order.

    A transform is tried within each detector's budget, and not once another of its family has
    reproduced a shortcut. Any other candidate is evaluated on the real images alone.
    """
    results: dict[Finding, Finding] = {}
    trial_counts: Counter[tuple[str, bool]] = Counter()
    reproduced_families = set()
    for finding in sorted((item for item in findings if not item.status), key=get_priority):
        candidate, result = finding.candidate, finding
        config, is_unlikely = (
            finding.data.config,
            candidate.is_continuous or candidate.may_be_subject,
        )
        key = finding.detector, is_unlikely
        budget = config.max_unlikely_trials if is_unlikely else config.max_trials_per_detector
        minimum = config.min_continuous_correlation if candidate.is_continuous else 0
        has_budget = trial_counts[key] < budget and finding.class_correlation >= minimum
        if (
            candidate.make_counterfactual
            and has_budget
            and candidate.family not in reproduced_families
        ):
            trial_counts[key] += 1
            result = try_transforms(finding)
        results[finding] = result = decide_status(result)
        if result.status == "mitigated" and result.is_reproduced and candidate.family:
            reproduced_families.add(candidate.family)
    return [results.get(finding, finding) for finding in findings]


def try_transforms(finding: Finding) -> Finding:
    """Return `finding` with the trial of the transform that best reproduces it."""
    data, trials = finding.data, []
    candidates = [finding.candidate, *finding.candidate.alternatives]
    for candidate in candidates:
        pairs = counterfactuals.make_counterfactuals(data, candidate, data.config.trial_pair_count)
        probe, labels = data.fit_probe_without(pairs.rows), data.labels[pairs.rows]
        before, after = probe(data.embeddings[pairs.rows]), probe(pairs.embeddings)
        accuracy_drops = (before.argmax(axis=1) == labels) * 1.0 - (after.argmax(axis=1) == labels)
        score_drops = (before - after)[np.arange(len(labels)), labels]
        means = (float(drops.sum()) / max(len(drops), 1) for drops in (accuracy_drops, score_drops))
        similarity = counterfactuals.compute_cosine_similarity(data, candidate, pairs)
        trials.append(Trial(pairs, similarity, *means))
    best = int(np.argmax([trial.similarity for trial in trials]))
    return replace(finding, candidate=candidates[best], trial=trials[best])


def decide_status(finding: Finding) -> Finding:
    """Return `finding` with the status that its evidence implies."""
    if finding.candidate.may_be_subject and not finding.is_reproduced:
        return replace(finding, status="class_content", reason=_SUBJECT_PART)
    reason = find_ambiguity_reason(finding)
    if not ((not reason and _is_evident(finding)) or _may_be_relied_on(finding)):
        return replace(finding, status="not_relied_on", reason=_NOT_RELIED_ON)
    return replace(
        finding, status="ambiguous" if reason else "mitigated", reason=reason or _SEPARABLE
    )


def _is_evident(finding: Finding) -> bool:
    """Return whether `finding` is a shortcut even if the plain probe barely relies on it."""
    candidate, config = finding.candidate, finding.data.config
    if candidate.is_continuous:  # Classes often differ a little in light, at no cost.
        drops = (
            measure_accuracy_drop(finding)[0],
            finding.trial.accuracy_drop if finding.trial else 0,
        )
        return max(drops) > config.min_continuous_accuracy_drop
    is_strong = finding.class_correlation >= config.min_evident_correlation
    return is_strong or finding.is_reproduced or candidate.is_exact


def find_ambiguity_reason(finding: Finding) -> str:
    """Return why `finding` may be the class itself, or "" if the class can be told without it."""
    data, candidate, config = finding.data, finding.candidate, finding.data.config
    if candidate.ambiguity_reason:
        return candidate.ambiguity_reason
    values = candidate.attribute_values[data.train]
    value_counts = np.bincount(values, minlength=candidate.value_count)
    is_clear_conflict = finding.is_conflicting & finding.is_confident
    conflict_counts = np.bincount(values[is_clear_conflict], minlength=len(value_counts))
    required = np.maximum(config.min_conflict_fraction * value_counts, config.min_conflict_count)
    has_enough_conflicts = not candidate.is_continuous and (conflict_counts >= required).all()

    if has_enough_conflicts or not candidate.erase:  # The real images decide.
        if not finding.has_conflicts:
            return NO_CONFLICTS
        inputs, labels = data.train_embeddings, data.train_labels
        is_predictable = evidence.is_class_predictable(inputs, labels, [values], config)
    else:  # Transformed images decide.
        if not finding.is_reproduced:
            return NOT_REPRODUCED
        if not (candidate.is_fully_erasable or finding.has_conflicts):
            return NO_CONFLICTS
        is_predictable = _is_predictable_after_erasing(finding)
    return "" if is_predictable else CLASS_UNPREDICTABLE


def _is_predictable_after_erasing(finding: Finding) -> bool:
    """Return whether the plain probe still ranks the classes with `finding` erased.

    This is a Mann-Whitney test between held-out, aligned images of its two most frequent values.
    Each pair of images is compared on its own two classes.
    """
    data, candidate, labels = finding.data, finding.candidate, finding.data.train_labels
    assert data.images is not None and candidate.erase is not None
    eligible = counterfactuals.list_transformable_rows(data, candidate)
    eligible = eligible[(finding.is_confident & ~finding.is_conflicting)[eligible]]
    values = candidate.attribute_values[eligible]
    frequent = np.argsort(-np.bincount(values, minlength=2), kind="stable")[:2]
    first, second = (eligible[values == v][: data.config.erased_images_per_value] for v in frequent)
    if not (len(first) and len(second)):
        return False
    rows = np.concatenate([first, second])
    erased = data.images.embed(map_with_prefetch(candidate.erase, rows.tolist()))
    scores = data.fit_probe_without(rows)(erased)
    # margins[i, j] is image i's score for its own class, minus its score for image j's class.
    margins = scores[np.arange(len(rows)), labels[rows]][:, None] - scores[:, labels[rows]]
    auc = np.mean((margins + margins.T)[: len(first), len(first) :] > 0)
    standard_error = np.sqrt((len(rows) + 1) / (12 * len(first) * len(second)))
    return bool(auc > 0.5 + data.config.min_z_score * standard_error)


def _may_be_relied_on(finding: Finding) -> bool:
    """Return whether the plain probe fails against `finding`, or nothing can test that."""
    trial = finding.trial if finding.is_reproduced else None
    if trial and trial.accuracy_drop >= finding.data.config.min_accuracy_drop:
        return True
    if finding.candidate.may_be_subject:  # Images that lack a part of their subject are just hard.
        return False
    return _fails_on_conflicts(finding) if finding.has_conflicts else trial is None


def _fails_on_conflicts(finding: Finding) -> bool:
    config, (drop, standard_error) = finding.data.config, measure_accuracy_drop(finding)
    return drop >= max(config.min_accuracy_drop, config.min_z_score * standard_error)


def measure_accuracy_drop(finding: Finding) -> tuple[float, float]:
    """Return the plain probe's loss of accuracy on confident conflicts, and its standard error.

    Each conflicting image is compared with the aligned images of its class. Classes count equally,
    unless they have few conflicts.
    """
    labels = finding.data.train_labels
    is_correct, is_aligned = finding.data.probe_predictions == labels, ~finding.is_conflicting
    correct_counts = np.bincount(labels, is_correct & is_aligned)
    aligned_accuracies = (correct_counts + 1) / (np.bincount(labels, is_aligned) + 2)
    rows = np.flatnonzero(finding.is_conflicting & finding.is_confident)
    expected = aligned_accuracies[labels[rows]]
    weights = 1 / np.bincount(labels[rows]).clip(min=MIN_RELIABLE_GROUP_SIZE)[labels[rows]]
    weights /= weights.sum()
    variance = np.square(weights) @ (expected * (1 - expected))
    return float(weights @ (expected - is_correct[rows])), float(np.sqrt(variance))
