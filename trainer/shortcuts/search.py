"""The shortcut search: detect, evaluate, deduplicate and rank, and then summarise the findings."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trainer.metrics.groups import count_groups, find_aligned_values, get_pair_counts
from trainer.shortcuts import label_noise, statistics
from trainer.shortcuts.attribute_classifier import fit_classifiers
from trainer.shortcuts.counterfactuals import Counterfactuals, make_counterfactuals
from trainer.shortcuts.deduplication import deduplicate_findings
from trainer.shortcuts.detectors import (
    Candidate,
    SearchData,
    get_coverage,
    list_detectors,
    run_detectors,
)
from trainer.shortcuts.evaluation import Finding, evaluate_findings, screen_candidate
from trainer.shortcuts.file_properties import compare_file_properties
from trainer.shortcuts.findings import (
    COUNTERFACTUAL_SPLIT,
    MIN_TRAIN_IMAGES,
    AttributeAssignments,
    CandidateRecord,
    Findings,
    SearchSummary,
    Shortcut,
)
from trainer.shortcuts.subject_free import measure_subject_free_accuracies
from trainer.utils.source_hash import hash_source

# Maps the candidates that are reported so far to further ones, which those may have hidden.
type FollowUpDetector = Callable[[SearchData, Sequence[Candidate]], list[Candidate]]

FOLLOW_UP_DETECTOR = "words"

_FAINT = "shortcuts that are faint"
_GRADUAL = "what changes the subject by degrees, such as age (the option `words` checks that)"
_VOCABULARY = "the topics of the image-text model's vocabulary"


def get_version() -> str:
    """Return an identifier of the code that determines the findings, for cache keys and cards."""
    return "+".join([hash_source("shortcuts/**/*.py", "metrics/groups.py"), *list_detectors()])


def search_shortcuts(data: SearchData, follow_up: FollowUpDetector | None = None) -> Findings:
    """Find the shortcuts in the training split of `data`, and assign their values in all splits."""
    labels = data.train_labels
    by_detector = run_detectors(data)
    outcomes = evaluate_candidates(data, by_detector, follow_up)
    findings = [finding for finding in outcomes if finding.is_reported]
    values, margins, boxes, inverse_weights = stack_candidates(data, findings)
    posteriors, confidence = label_noise.estimate_label_noise(data, values.T)
    by_split = {
        split: AttributeAssignments(values[rows], margins[rows], posteriors[rows], boxes[rows])
        for split, rows in data.split_slices.items()
    }

    pairs = _make_training_pairs(data, findings)
    batches = [Counterfactuals.make_empty(data), *pairs]
    pair_rows = np.concatenate([batch.rows for batch in batches])
    finding_indices = np.repeat(np.arange(len(findings)), [len(batch.rows) for batch in pairs])
    flipped_values = values[pair_rows]
    for index, (finding, batch) in enumerate(zip(findings, pairs, strict=True)):
        targets = finding.candidate.counterfactual_values[batch.rows]
        flipped_values[finding_indices == index, index] = targets
    by_split[COUNTERFACTUAL_SPLIT] = AttributeAssignments(
        flipped_values, margins[pair_rows], posteriors[pair_rows], boxes[:0]
    )

    shape = (labels.max() + 1, *(finding.candidate.value_count for finding in findings))
    counts = count_groups(labels, values[data.train], shape)
    names = _make_unique_names(findings)
    checked, unchecked = get_coverage(data, by_detector)
    mislabelled_count = int((posteriors[data.train, 0] != labels).sum())
    are_labels_checked = label_noise.can_check_labels(len(labels), labels.max() + 1)
    was_possible = len(labels) >= MIN_TRAIN_IMAGES
    has_images = was_possible and data.images is not None
    summary = SearchSummary(
        was_possible=was_possible,
        shortcuts=[
            summarize_finding(finding, i + 1, names[i], get_pair_counts(counts, i), pairs[i])
            for i, finding in enumerate(findings)
        ],
        train_counts=counts.ravel().tolist(),
        doubtful_labels=mislabelled_count if are_labels_checked else None,
        checked=[*checked, _VOCABULARY] if follow_up and was_possible else checked,
        unchecked=[*unchecked, _FAINT] if follow_up else [*unchecked, _GRADUAL, _FAINT],
        candidates=list(map(_make_record, outcomes)),
        subject_free_accuracies=measure_subject_free_accuracies(data) if has_images else [],
        file_properties=compare_file_properties(data) if has_images else [],
        config=data.config,
    )
    originals = np.column_stack([pair_rows, finding_indices])
    embeddings = np.concatenate([batch.embeddings for batch in batches])
    classifiers = findings and fit_classifiers(data, [finding.candidate for finding in findings])
    arrays = confidence, inverse_weights, originals, embeddings, data.train_embeddings, labels
    return Findings(
        summary, by_split, *arrays, classifiers.model_dump_json() if classifiers else ""
    )


def evaluate_candidates(
    data: SearchData,
    by_detector: Mapping[str, Sequence[Candidate]],
    follow_up: FollowUpDetector | None = None,
) -> list[Finding]:
    """Return every candidate in `by_detector`, and of `follow_up`, with its status and ranked."""
    if not by_detector:
        return []
    screened = [screen_candidate(data, name, c) for name in by_detector for c in by_detector[name]]
    evaluated = evaluate_findings(screened)
    outcomes = deduplicate_findings(evaluated)
    if follow_up:
        candidates = follow_up(data, [item.candidate for item in outcomes if item.is_reported])
        mitigated = [item.candidate for item in outcomes if item.status == "mitigated"]
        values = [candidate.attribute_values[data.train] for candidate in mitigated]
        update = {"min_accuracy_drop": data.config.min_follow_up_accuracy_drop}
        data = replace(
            data, balanced_attributes=values, config=data.config.model_copy(update=update)
        )
        screened = [screen_candidate(data, FOLLOW_UP_DETECTOR, item) for item in candidates]
        outcomes = deduplicate_findings([*evaluated, *evaluate_findings(screened)])
    return outcomes


def _make_record(finding: Finding) -> CandidateRecord:
    assert finding.status is not None
    return CandidateRecord(
        name=finding.candidate.name or "A split of the whole images",
        detector=finding.detector,
        status=finding.status,
        reason=finding.reason,
        class_correlation=round(finding.class_correlation, 3),
        finding_number=finding.number,
    )


def stack_candidates(data: SearchData, findings: list[Finding]) -> tuple[np.ndarray, ...]:
    """Return the attribute values, score margins, boxes and inverse weights of `findings`."""
    shape = (len(data.labels), len(findings))
    values, margins = np.zeros(shape, int), np.zeros(shape, np.float32)
    boxes = np.full((*shape, 4), np.nan, np.float16)
    inverse_weights = np.full((len(findings), data.sizes["train"]), np.nan, np.float32)
    for index, candidate in enumerate(finding.candidate for finding in findings):
        values[:, index], margins[:, index] = candidate.attribute_values, candidate.score_margin
        if candidate.boxes is not None:
            boxes[:, index] = candidate.boxes
        if candidate.inverse_weights is not None:
            inverse_weights[index] = candidate.inverse_weights
    return values, margins, boxes, inverse_weights


def _make_training_pairs(data: SearchData, findings: list[Finding]) -> list[Counterfactuals]:
    """Return counterfactuals for each of `findings`. The user may yet accept an ambiguous one."""
    reproduced_count = sum(finding.is_reproduced for finding in findings)
    max_count = data.config.max_total_pairs // max(reproduced_count, 1)
    max_count = min(max_count, data.config.max_pairs_per_finding)
    return [
        make_counterfactuals(data, finding.candidate, max_count)
        if finding.is_reproduced
        else Counterfactuals.make_empty(data)
        for finding in findings
    ]


def _make_unique_names(findings: list[Finding]) -> list[str]:
    """Return the names of `findings`, numbering those that are repeated or missing."""
    names = [finding.candidate.name or "Shortcut" for finding in findings]
    counts = Counter([*names, "Shortcut"])
    return [name if counts[name] == 1 else f"{name} {i}" for i, name in enumerate(names, 1)]


def summarize_finding(
    finding: Finding, number: int, name: str, counts: np.ndarray, pairs: Counterfactuals
) -> Shortcut:
    """Return the stored record of `finding`. `counts` is its class-by-value training table."""
    data, candidate = finding.data, finding.candidate
    # Annotations refer to validation rows, so another validation split needs another key.
    key_rows = slice(data.sizes["train"] + data.sizes.get("val", 0))
    content = data.labels[key_rows].tobytes() + candidate.attribute_values[key_rows].tobytes()
    metrics = {
        **candidate.evidence,
        "likeness to its edit": finding.trial and finding.trial.similarity,
    }
    interval = statistics.compute_correlation_interval(finding.attribute_scores, data.train_labels)
    calibrate = candidate.calibrate_transform
    return Shortcut(
        number=number,
        key=hashlib.sha256(content).hexdigest()[:16],
        name=name,
        side_names=candidate.value_names,
        train_counts=counts.tolist(),
        finder=finding.detector,
        has_boxes=candidate.boxes is not None,
        is_gradual=candidate.is_continuous,
        strength=finding.class_correlation,
        strength_interval=interval,
        probe_accuracy=_measure_probe_accuracy(finding, find_aligned_values(counts), pairs),
        edited_pictures=len(pairs.rows),
        edit=calibrate() if calibrate and finding.is_reproduced else None,
        transform_kind=candidate.transform_kind if finding.is_reproduced else None,
        symptoms=list(finding.symptoms),
        has_false_conflicts=candidate.has_noisy_values and not finding.has_conflicts,
        min_score_margin=data.config.min_score_margin,
        doubt=finding.reason if finding.status == "ambiguous" else "",
        evidence={key: round(float(value), 3) for key, value in metrics.items() if value},
    )


def _measure_probe_accuracy(
    finding: Finding, aligned_values: np.ndarray, pairs: Counterfactuals
) -> tuple[float, float | None]:
    """Return a probe's held-out accuracy on aligned and on conflicting images, `pairs` included."""
    data = finding.data
    labels, values = data.train_labels, finding.candidate.attribute_values[data.train]
    is_correct = data.probe_predictions == labels
    is_used = ~finding.is_conflicting | (finding.is_confident & finding.has_conflicts)
    rows = pairs.rows[: len(labels) // 3]
    if len(rows):
        predictions = data.fit_probe_without(rows)(pairs.embeddings[: len(rows)]).argmax(axis=1)
        is_correct = np.append(is_correct, predictions == labels[rows])
        labels, is_used = np.append(labels, labels[rows]), np.append(is_used, [True] * len(rows))
        values = np.append(values, finding.candidate.counterfactual_values[rows])
    is_aligned = values == aligned_values[labels]
    aligned_accuracy = float(is_correct[is_aligned].mean())
    if np.count_nonzero(is_used & ~is_aligned) < data.config.min_conflict_count:
        return aligned_accuracy, None
    return aligned_accuracy, float(is_correct[is_used & ~is_aligned].mean())
