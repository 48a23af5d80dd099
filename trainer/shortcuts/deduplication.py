"""The deduplicate and rank steps of the search: one finding per cause, the clearest first."""

from dataclasses import replace

import numpy as np

from trainer.shortcuts import statistics
from trainer.shortcuts.evaluation import Finding, try_transforms
from trainer.shortcuts.linear import encode_one_hot
from trainer.shortcuts.weights import compute_balancing_weights
from trainer.utils import limits

# A candidate that correlates with a finding as it does with the class may be caused by either.
_MIN_CORRELATION_RATIO = 0.97
_OVER_LIMIT = "With the findings above it, it would make too many groups of images."


def deduplicate_findings(findings: list[Finding]) -> list[Finding]:
    """Return all evaluated `findings`: first the reported ones, numbered, and then the others.

    A finding that those ranked above it explain becomes a duplicate of one of them.
    """
    reported: list[Finding] = []
    others = [finding for finding in findings if not finding.is_reported]
    for finding in sorted((item for item in findings if item.is_reported), key=_get_rank):
        index = _find_cause(finding, reported)
        if index is not None:
            reported[index] = _merge_duplicate(reported[index], finding)
            reason = f"It has the same cause as finding {index + 1}."
            others.append(replace(finding, status="duplicate", reason=reason, number=index + 1))
        elif _is_within_limit([*reported, finding]):
            reported.append(replace(finding, number=len(reported) + 1))
        else:
            others.append(replace(finding, status="over_limit", reason=_OVER_LIMIT))
    return [*reported, *sorted(others, key=lambda finding: -finding.class_correlation)]


def select_distinct(findings: list[Finding], reported: list[Finding]) -> list[Finding]:
    """Return those of `findings` that neither `reported` nor a higher-ranked one explains."""
    selected = list(reported)
    for finding in sorted(findings, key=_get_rank):
        if _find_cause(finding, selected) is None and _is_within_limit([*selected, finding]):
            selected.append(finding)
    return selected[len(reported) :]


def _get_rank(finding: Finding) -> tuple[bool, int, float]:
    """Return a sort key: mitigated findings first, and then by how exact their values are."""
    candidate = finding.candidate
    is_discrete = not candidate.is_continuous
    is_measured = is_discrete and finding.is_reproduced and not candidate.is_supervised
    tiers = [
        candidate.is_exact,
        is_measured and candidate.boxes is None,  # A part of a vignette also looks like a mark.
        is_measured,
        candidate.is_latent or candidate.is_composite,
        finding.is_reproduced,
        is_discrete,
        True,
    ]
    # Latent attributes keep their order of detection.
    correlation = 1 if candidate.is_latent else round(finding.class_correlation, 2)
    return finding.status == "ambiguous", tiers.index(True), -correlation


def _find_cause(finding: Finding, reported: list[Finding]) -> int | None:
    """Return the index in `reported` of the finding that `finding` duplicates, if any."""
    causes = [other for other in reported if not _must_stay_apart(finding, other)]
    if not causes:
        return None
    scores, config = finding.attribute_scores, finding.data.config
    values = [other.candidate.attribute_values[finding.data.train] for other in causes]
    correlations = [statistics.compute_joint_correlation(scores, column) for column in values]
    minimum = _MIN_CORRELATION_RATIO * finding.class_correlation
    # Scores that were fitted to the labels follow the class more closely than their cause does.
    is_mediated = False
    if finding.candidate.is_supervised and finding.status == "ambiguous":
        minimum = min(minimum, config.min_evident_correlation)
        before, after = (_measure_aligned_fraction(finding, items) for items in ([], values))
        is_mediated = after < config.min_pairwise_accuracy <= before
    is_explained = is_mediated or max(correlations) >= minimum
    if is_explained or _measure_direct_effect(finding, causes) < config.max_direct_effect:
        return reported.index(causes[int(np.argmax(correlations))])
    return None


def _measure_aligned_fraction(finding: Finding, attributes: list[np.ndarray]) -> float:
    """Return how often `finding` goes with the class, once `attributes` are balanced."""
    weights = compute_balancing_weights(finding.data.train_labels, attributes)
    return float(np.average(~finding.is_conflicting, weights=weights))


def _must_stay_apart(finding: Finding, other: Finding) -> bool:
    """Return whether removing `other` would leave `finding`, though the images cannot show that.

    If no image conflicts with `other`, only counterfactuals test it. They then say nothing of a
    composite finding, or of one whose own transform has another effect.
    """
    if other.has_conflicts or not other.is_reproduced:
        return False
    if not finding.is_reproduced:
        return finding.candidate.is_composite
    directions = []
    for item in (finding, other):
        assert item.trial is not None
        rows, embeddings = item.trial.pairs.rows, item.trial.pairs.embeddings
        directions.append(np.linalg.svd(embeddings - item.data.embeddings[rows], False).Vh[0])
    return bool(abs(directions[0] @ directions[1]) < finding.data.config.min_cosine_similarity)


def _measure_direct_effect(finding: Finding, mediators: list[Finding]) -> float:
    """Return the fraction of the class's effect on `finding` that `mediators` leave unexplained."""
    labels = finding.data.train_labels

    def get_class_means(columns: np.ndarray) -> np.ndarray:
        return statistics.compute_class_means(columns, labels)[labels]

    scores = finding.attribute_scores - finding.attribute_scores.mean(axis=0)
    regressors = np.hstack([item.attribute_scores for item in mediators])
    regressors = regressors - regressors.mean(axis=0)
    within_class = regressors - get_class_means(regressors), scores - get_class_means(scores)
    unmediated = scores - regressors @ np.linalg.lstsq(*within_class, rcond=1e-4)[0]
    return float(get_class_means(unmediated).std() / get_class_means(scores).std())


def _merge_duplicate(finding: Finding, duplicate: Finding) -> Finding:
    """Return `finding` with the name, boxes or transform of `duplicate`, where it lacks its own."""
    target, source, data = finding.candidate, duplicate.candidate, finding.data
    if source.name and source.name not in (target.name, *finding.symptoms):
        finding = replace(finding, symptoms=(*finding.symptoms, source.name))
    # table[i, j] counts the images with the value i of `source` and the value j of `target`.
    table = encode_one_hot(source.attribute_values[data.train], source.value_count).T
    table = table @ encode_one_hot(target.attribute_values[data.train], target.value_count)
    mapping = table.argmax(axis=1)
    is_match = table.max(axis=1).sum() >= data.config.min_value_agreement * table.sum()
    if not is_match or sorted(mapping) != list(range(target.value_count)) or finding.is_reproduced:
        return finding
    value_names = tuple(name for _, name in sorted(zip(mapping, source.value_names, strict=False)))
    if source.is_composite and not target.name:
        return replace(
            finding, candidate=replace(target, name=source.name, value_names=value_names)
        )
    transform = source.make_counterfactual
    if not (transform and duplicate.trial) or target.is_composite or source.ambiguity_reason:
        return finding

    is_equal = mapping[source.attribute_values] == target.attribute_values
    calibrate = source.calibrate_transform
    merged = replace(
        source,
        scores=target.scores,
        name=f"{target.name} ({source.name})" if target.name else source.name,
        value_names=target.value_names or value_names,
        evidence=target.evidence,
        features=target.features,
        is_continuous=target.is_continuous,
        is_exact=target.is_exact,
        is_supervised=target.is_supervised,
        inverse_weights=target.inverse_weights,
        make_counterfactual=lambda row: transform(row) if is_equal[row] else None,
        target_values=mapping[source.counterfactual_values],
        calibrate_transform=calibrate and (lambda: calibrate().map_values(mapping)),
        alternatives=(),
    )
    result = try_transforms(replace(finding, detector=duplicate.detector, candidate=merged))
    if result.is_reproduced:
        return replace(result, symptoms=tuple(n for n in result.symptoms if n != source.name))
    if target.boxes is None and source.boxes is not None:
        return replace(finding, candidate=replace(target, boxes=source.boxes))
    return finding


def _is_within_limit(findings: list[Finding]) -> bool:
    data = findings[0].data
    combinations = np.prod([finding.candidate.value_count for finding in findings], dtype=float)
    group_count = combinations * (data.train_labels.max() + 1)
    return combinations <= data.config.max_value_combinations and group_count <= limits.MAX_GROUPS
