"""The rules that evaluate and deduplicate candidates, on embeddings with known attributes.

Axis 0 of an embedding encodes the class, and each further axis one attribute. An "image" is its
own embedding, so a transform is a shift along an axis.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.shortcuts import deduplication, evaluation
from trainer.shortcuts.config import SearchConfig
from trainer.shortcuts.detectors import Candidate, Rejection, SearchData, make_binary_scores

ROW_COUNT, WIDTH, EFFECT = 600, 12, 6
ROWS = np.arange(ROW_COUNT)
LABELS = ROWS % 2
UNRELATED_AXIS = WIDTH - 1
BOXES = np.tile([0.0, 0.0, 0.2, 0.2], (ROW_COUNT, 1))


def make_attribute(conflict_fraction, seed=0):
    """Return a binary attribute whose correlation with the class is 1 - 2 * conflict_fraction."""
    ranks = np.random.default_rng(seed).permutation(ROW_COUNT // 2)
    return LABELS ^ np.repeat(ranks < round(conflict_fraction * ROW_COUNT / 2), 2)


def make_data(*attributes, class_effect=EFFECT):
    embeddings = np.random.default_rng(99).normal(size=(ROW_COUNT, WIDTH)).astype(np.float32)
    embeddings[:, 0] += class_effect * (LABELS - 0.5)
    for axis, attribute in enumerate(attributes, 1):
        embeddings[:, axis] += EFFECT * (attribute - 0.5)
    images = SimpleNamespace(embed=lambda crops: np.array(list(crops)))
    return SearchData(embeddings, LABELS, {"train": ROW_COUNT}, images)


def make_candidate(attribute, name=None, **fields):
    return Candidate(make_binary_scores(2.0 * attribute - 1), name, **fields)


def add_transforms(candidate, data, axis):
    """Return `candidate` with transforms that flip and erase the attribute on `axis`."""
    direction = np.eye(WIDTH)[axis]
    return replace(
        candidate,
        transform_kind="calibrated",
        make_counterfactual=lambda row: (
            data.embeddings[row] - EFFECT * np.sign(candidate.attribute_score[row]) * direction
        ),
        erase=lambda row: data.embeddings[row] * (1 - direction),
    )


def merge_candidates(data, *candidates):
    return [finding for finding in decide_statuses(data, *candidates) if finding.is_reported]


def decide_statuses(data, *candidates):
    screened = [evaluation.screen_candidate(data, "detector", item) for item in candidates]
    return deduplication.deduplicate_findings(evaluation.evaluate_findings(screened))


def get_ambiguity_reason(finding):
    assert finding.is_reported
    return finding.reason if finding.status == "ambiguous" else ""


def get_names(findings):
    return [finding.candidate.name for finding in findings]


@pytest.mark.parametrize(
    ("conflict_count", "class_effect", "expected_reason"),
    [
        (60, EFFECT, ""),
        (6, EFFECT, ""),
        (4, EFFECT, evaluation.NO_CONFLICTS),
        (60, 0, evaluation.CLASS_UNPREDICTABLE),
    ],
    ids=["shortcut", "just enough conflicts", "too few conflicts", "wrong labels"],
)
def test_without_a_transform_conflicting_rows_decide(conflict_count, class_effect, expected_reason):
    attribute = make_attribute(conflict_count / ROW_COUNT)
    data = make_data(attribute, class_effect=class_effect)
    (finding,) = decide_statuses(data, make_candidate(attribute))
    assert (get_ambiguity_reason(finding), finding.trial) == (expected_reason, None)


def test_borderline_rows_do_not_count_as_conflicting():
    attribute = make_attribute(0.1)
    scores = make_binary_scores((2.0 * attribute - 1) * np.where(attribute == LABELS, 1, 0.3))
    (finding,) = decide_statuses(make_data(attribute), Candidate(scores))
    assert get_ambiguity_reason(finding) == evaluation.NO_CONFLICTS


@pytest.mark.parametrize(
    ("class_effect", "expected"), [(1, "ambiguous"), (EFFECT, "not_relied_on")]
)
def test_an_ambiguous_candidate_is_reported_only_if_the_plain_probe_relies_on_it(
    class_effect, expected
):
    attribute = make_attribute(0.1)
    candidate = make_candidate(attribute, ambiguity_reason="It is a part of the subject.")
    (finding,) = decide_statuses(make_data(attribute, class_effect=class_effect), candidate)
    assert finding.status == expected
    assert (finding.reason == candidate.ambiguity_reason) == (expected == "ambiguous")


@pytest.mark.parametrize(
    ("class_effect", "expected"), [(1.5, "mitigated"), (EFFECT, "not_relied_on")]
)
def test_a_weakly_correlated_subpopulation_is_mitigated_only_if_relied_on(class_effect, expected):
    attribute = make_attribute(0.2)
    data = make_data(attribute, class_effect=class_effect)
    assert [item.status for item in decide_statuses(data, make_candidate(attribute))] == [expected]


def test_conflicts_that_a_probe_gets_right_are_no_evidence_on_a_noisy_attribute():
    """The embeddings have the true attribute, which never conflicts. Its estimate errs in 5%."""
    candidate = make_candidate(make_attribute(0.05), has_noisy_values=True)
    (finding,) = decide_statuses(make_data(LABELS, class_effect=0), candidate)
    assert (get_ambiguity_reason(finding), finding.has_conflicts) == (
        evaluation.NO_CONFLICTS,
        False,
    )


@pytest.mark.parametrize(
    ("is_fully_erasable", "axis", "class_effect", "expected_reason"),
    [
        (True, 1, 3, ""),
        (True, 1, 0, evaluation.CLASS_UNPREDICTABLE),
        (True, UNRELATED_AXIS, 3, evaluation.NOT_REPRODUCED),
        (False, 1, 3, evaluation.NO_CONFLICTS),
    ],
    ids=["artifact", "artifact is the class", "unrelated transform", "global statistic"],
)
def test_without_conflicting_rows_transforms_decide(
    is_fully_erasable, axis, class_effect, expected_reason
):
    data = make_data(LABELS, class_effect=class_effect)
    candidate = make_candidate(LABELS, is_fully_erasable=is_fully_erasable)
    (finding,) = decide_statuses(data, add_transforms(candidate, data, axis))
    assert (get_ambiguity_reason(finding), finding.is_reproduced) == (expected_reason, axis == 1)


def test_a_possible_part_of_the_subject_needs_a_transform_that_reproduces_it():
    data = make_data(LABELS, class_effect=3)
    candidate = make_candidate(LABELS, boxes=BOXES, may_be_subject=True, is_fully_erasable=True)
    statuses = [
        decide_statuses(data, add_transforms(candidate, data, axis))[0].status
        for axis in (1, UNRELATED_AXIS)
    ]
    assert statuses == ["mitigated", "class_content"]


@pytest.mark.parametrize(("fraction", "is_reproduced"), [(1, True), (0.15, False)])
def test_a_transform_must_have_a_part_of_the_effect_of_real_conflicts(fraction, is_reproduced):
    attribute = make_attribute(0.05)
    data = make_data(attribute, class_effect=1)
    candidate = add_transforms(make_candidate(attribute), data, 1)
    weak = replace(
        candidate,
        make_counterfactual=lambda row: (
            (1 - fraction) * data.embeddings[row] + fraction * candidate.make_counterfactual(row)
        ),
    )
    (finding,) = decide_statuses(data, weak)
    assert finding.trial.similarity > 0.9
    assert finding.is_reproduced == is_reproduced


def test_the_transform_that_best_reproduces_a_candidate_is_kept():
    attribute = make_attribute(0.1)
    data = make_data(attribute)
    unrelated, exact = (
        add_transforms(make_candidate(attribute, name), data, axis)
        for name, axis in (("unrelated", UNRELATED_AXIS), ("exact", 1))
    )
    assert get_names(merge_candidates(data, replace(unrelated, alternatives=[exact]))) == ["exact"]


@pytest.mark.parametrize(("second_axis", "expected"), [(2, ["first", "second"]), (1, ["first"])])
def test_transforms_tell_apart_two_attributes_that_never_conflict(second_axis, expected):
    data = make_data(LABELS, LABELS, class_effect=2)
    candidates = [
        add_transforms(make_candidate(LABELS, name, is_fully_erasable=True), data, axis)
        for name, axis in (("first", 1), ("second", second_axis))
    ]
    # Each transform removes only a part of the evidence, so it takes a larger step to flip.
    data = replace(data, config=SearchConfig(min_cosine_similarity=0.55))
    assert get_names(merge_candidates(data, *candidates)) == expected


@pytest.mark.parametrize(
    ("correlation", "is_continuous", "expected"),
    [
        (0.26, False, "uncorrelated"),
        (0.34, False, "reproduced"),
        (0.36, True, "not tried"),
        (0.44, True, "reproduced"),
    ],
)
def test_the_minimum_correlation_is_higher_for_a_continuous_attribute(
    correlation, is_continuous, expected
):
    attribute = make_attribute((1 - correlation) / 2)
    data = make_data(attribute, class_effect=2)
    candidate = make_candidate(attribute, is_continuous=is_continuous)
    (finding,) = decide_statuses(data, add_transforms(candidate, data, 1))
    outcome = "reproduced" if finding.is_reproduced else "not tried"
    assert (finding.status if finding.status == "uncorrelated" else outcome) == expected


@pytest.mark.parametrize(
    ("class_effect", "expected"), [(2, "mitigated"), (EFFECT, "not_relied_on")]
)
def test_a_continuous_attribute_is_mitigated_only_at_a_cost(class_effect, expected):
    attribute = make_attribute(0.15)
    data = make_data(attribute, class_effect=class_effect)
    candidate = add_transforms(make_candidate(attribute, is_continuous=True), data, 1)
    assert decide_statuses(data, candidate)[0].status == expected


def test_independent_shortcuts_are_ranked_by_correlation():
    weak, strong = make_attribute(0.1, seed=1), make_attribute(0.05, seed=2)
    candidates = make_candidate(weak, "weak"), make_candidate(strong, "strong")
    findings = merge_candidates(make_data(weak, strong, class_effect=1.5), *candidates)
    assert get_names(findings) == ["strong", "weak"]
    assert [finding.class_correlation for finding in findings] == pytest.approx(
        [0.9, 0.8], abs=0.005
    )


@pytest.mark.parametrize("noise_rate", [0, 0.15])
def test_a_copy_of_a_shortcut_becomes_its_symptom(noise_rate):
    cause = make_attribute(0.1)
    copy = (1 - cause) ^ (np.random.default_rng(1).random(ROW_COUNT) < noise_rate)
    candidates = make_candidate(cause, "cause"), make_candidate(copy, "copy")
    first, second = decide_statuses(make_data(cause, copy, class_effect=1.5), *candidates)
    assert (first.candidate.name, first.symptoms) == ("cause", ("copy",))
    assert (second.status, second.number) == ("duplicate", 1)


@pytest.mark.parametrize(
    ("axis", "expected_name"), [(1, "site (Sharpness)"), (UNRELATED_AXIS, "site")]
)
def test_a_column_takes_the_transform_that_reproduces_it(axis, expected_name):
    attribute = make_attribute(0.1)
    data = make_data(attribute)
    column = make_candidate(1 - attribute, "site", value_names=("north", "south"), is_exact=True)
    statistic = add_transforms(
        make_candidate(attribute, "Sharpness", value_names=("a", "b")), data, axis
    )
    (finding,) = merge_candidates(data, column, statistic)
    assert (finding.candidate.name, finding.is_reproduced) == (
        expected_name,
        axis == 1,
    )
    value_names = np.array(finding.candidate.value_names)[finding.candidate.attribute_values]
    assert np.array_equal(value_names, np.where(attribute, "north", "south"))


def test_every_ambiguous_finding_follows_the_clear_ones():
    attributes = [make_attribute(0.1 + 0.005 * seed, seed) for seed in (1, 2, 3, 4)]
    candidates = [
        make_candidate(attribute, name, ambiguity_reason="" if name == "clear" else "Ambiguous.")
        for attribute, name in zip(attributes, ["first", "second", "third", "clear"], strict=True)
    ]
    data = replace(make_data(*attributes, class_effect=1), config=SearchConfig(min_accuracy_drop=0))
    assert get_names(merge_candidates(data, *candidates)) == ["clear", "first", "second", "third"]


@settings(max_examples=10)
@given(st.permutations(range(6)))
def test_every_candidate_gets_a_status_that_is_independent_of_their_order(order):
    cause, weak = make_attribute(0.1), make_attribute(0.45, seed=1)
    candidates = [
        make_candidate(cause, "cause"),
        make_candidate(cause ^ (ROWS % 21 == 0), "copy"),
        make_candidate(weak, "weak"),
        make_candidate(ROWS < 3, "rare"),
        make_candidate(LABELS, "class", rejection=Rejection("class_content", "The class.")),
        make_candidate(make_attribute(0.3, seed=2), "invisible"),
    ]
    findings = decide_statuses(make_data(cause, class_effect=1.5), *(candidates[i] for i in order))
    assert {finding.candidate.name: finding.status for finding in findings} == {
        "cause": "mitigated",
        "copy": "duplicate",
        "weak": "uncorrelated",
        "rare": "too_rare",
        "class": "class_content",
        "invisible": "not_relied_on",
    }
    assert all(finding.reason for finding in findings)


def test_values_with_under_five_rows_are_removed():
    attribute = make_attribute(0.1)
    data, names = make_data(attribute), ("a", "b", "rare")
    with_rare_value = Candidate(np.eye(3)[np.where(ROWS < 4, 2, attribute)], value_names=names)
    (finding,) = merge_candidates(data, with_rare_value)
    assert finding.candidate.value_names == ("a", "b")
    assert merge_candidates(data, make_candidate(ROWS < 4)) == []


def test_findings_stop_before_their_values_exceed_400_combinations():
    attributes = [make_attribute(0.05 + 0.01 * seed, seed) for seed in (1, 2, 3)]
    rng = np.random.default_rng(0)
    candidates = [
        Candidate(
            np.eye(8)[
                np.where(rng.random(ROW_COUNT) < 0.1, rng.integers(2, 8, ROW_COUNT), attribute)
            ],
            name,
            is_exact=True,
        )
        for attribute, name in zip(attributes, ["first", "second", "third"], strict=True)
    ]
    findings = decide_statuses(make_data(*attributes), *candidates)
    assert [finding.status for finding in findings] == ["mitigated", "mitigated", "over_limit"]
    assert get_names(findings) == ["first", "second", "third"]


@pytest.mark.parametrize(("own_effect", "expected"), [(0.9, "duplicate"), (2.5, "ambiguous")])
def test_scores_fitted_to_the_labels_must_predict_them_without_the_other_findings(
    own_effect, expected
):
    attribute = make_attribute(0.15)
    noise = np.random.default_rng(1).normal(size=ROW_COUNT)
    scores = own_effect * (2 * LABELS - 1) + 0.6 * (2 * attribute - 1) + 1.4 * noise
    data, fitted = make_data(), Candidate(make_binary_scores(scores), is_supervised=True)
    cause = evaluation.Finding(data, "detector", make_candidate(attribute), "mitigated")
    finding = evaluation.Finding(data, "detector", fitted, "ambiguous")
    assert deduplication.deduplicate_findings([cause, finding])[1].status == expected


def test_a_transform_of_the_whole_image_outranks_a_mark_with_the_same_values():
    attribute = make_attribute(0.05)
    data = make_data(attribute)
    candidates = (
        make_candidate(attribute, "Mark", boxes=BOXES),
        make_candidate(attribute, "Corners"),
    )
    findings = merge_candidates(data, *(add_transforms(item, data, 1) for item in candidates))
    assert get_names(findings) == ["Corners"]
