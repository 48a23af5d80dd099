from dataclasses import replace

import numpy as np
import pytest
from fairlearn.metrics import MetricFrame, equalized_odds_difference
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from scipy.stats.contingency import association
from sklearn.metrics import accuracy_score

from trainer.metrics import groups, pooling
from trainer.metrics.comparison import compute_gain
from trainer.metrics.groups import Attribute
from trainer.metrics.measures import Assessment
from trainer.metrics.scores import Scores


def make_scores(labels, bias_labels, predictions, class_count=2):
    probabilities = np.eye(class_count)[predictions]
    return Scores.from_probabilities(np.array(labels), np.array(bias_labels), probabilities)


def make_group_scores(correct, counts):
    """Return scores with `correct` correct predictions out of `counts` in each group."""
    correct, counts = np.broadcast_arrays(correct, counts)
    indices = np.repeat(np.arange(counts.size), counts.ravel())
    is_correct = groups.rank_within_groups(indices) < correct.ravel()[indices]
    labels, *bias_labels = np.unravel_index(indices, counts.shape)
    predictions = np.where(is_correct, labels, (labels + 1) % len(counts))
    return make_scores(labels, np.column_stack(bias_labels), predictions, len(counts))


def get_metrics(scores, shape, train_counts=None):
    return make_assessment(scores, shape, train_counts).metrics


def make_assessment(scores, shape, train_counts=None):
    if train_counts is None:  # Class c is aligned with value c of every bias.
        train_counts = np.ones(shape, int)
        for label in range(shape[0]):
            train_counts[(label, *(label % count for count in shape[1:]))] = 100
    target, *biases = (
        Attribute(name=name, values=tuple("abcd"[:count]), names=tuple("abcd"[:count]))
        for name, count in zip("ypq", shape, strict=False)
    )
    return Assessment(target, tuple(biases), train_counts, scores)


def test_the_repr_shows_the_main_metrics():
    assert repr(get_metrics(make_group_scores([[10, 4], [8, 10]], 10), (2, 2))) == (
        "Metrics(count=40, accuracy=0.800, average_group_accuracy=0.800, "
        "worst_group_accuracy=0.400, worst_group='y: a · p: b')"
    )


def test_two_bias_metrics_match_a_worked_example():
    # Cells, as the mean of both classes: AA 95, AC 75, CA 50, CC 20.
    correct = [[[10, 8], [6, 3]], [[1, 4], [7, 9]]]
    metrics = get_metrics(make_group_scores(correct, 10), (2, 2, 2))
    assert metrics.average_group_accuracy == pytest.approx(0.6)
    assert (metrics.worst_group_accuracy, metrics.worst_group) == (0.1, "y: b · p: a · q: a")
    assert metrics.bias_gaps == pytest.approx({"p": (0.45 + 0.55) / 2, "q": (0.2 + 0.3) / 2})
    assert metrics.average_bias_gap == pytest.approx(0.375)
    assert metrics.equal_odds == pytest.approx({"p": 0.5, "q": 0.25})


def test_opposite_gaps_cancel_but_equal_odds_shows_them():
    metrics = get_metrics(make_group_scores([[9, 5], [9, 5]], 10), (2, 2))
    assert metrics.bias_gaps["p"] == pytest.approx(0)
    assert metrics.equal_odds["p"] == pytest.approx(0.4)


def test_the_aligned_value_comes_from_the_training_split():
    # Both classes have value a most often, but b is overrepresented in class b.
    assert groups.find_aligned_values(np.array([[90, 10], [60, 40]])).tolist() == [0, 1]
    scores = make_group_scores([[10, 4, 2], [6, 8, 6], [0, 0, 9]], 10)
    assert get_metrics(scores, (3, 3)).bias_gaps["p"] == pytest.approx((0.7 + 0.2 + 0.9) / 3)
    shifted = np.array([[1, 9, 1], [1, 1, 9], [9, 1, 1]])
    assert get_metrics(scores, (3, 3), shifted).bias_gaps["p"] == pytest.approx(
        (0.2 + 0.1 + 0.45) / 3
    )


@pytest.mark.parametrize(("seed", "value_count"), [(0, 2), (1, 2), (2, 3), (3, 4)])
def test_metrics_agree_with_fairlearn(seed, value_count):
    rng = np.random.default_rng(seed)
    labels, bias = rng.integers(0, 2, 300), rng.integers(0, value_count, 300)
    predictions = np.where(rng.random(300) < 0.2 + 0.15 * bias, 1 - labels, labels)
    metrics = get_metrics(make_scores(labels, bias[:, None], predictions), (2, value_count))
    frame = MetricFrame(
        metrics=accuracy_score,
        y_true=labels,
        y_pred=predictions,
        sensitive_features={"label": labels, "bias": bias},
    )
    assert [group.accuracy for group in metrics.groups] == pytest.approx(frame.by_group.tolist())
    assert metrics.worst_group_accuracy == pytest.approx(frame.group_min())
    assert metrics.average_group_accuracy == pytest.approx(frame.by_group.mean())
    assert metrics.accuracy == pytest.approx(frame.overall)
    odds = equalized_odds_difference(labels, predictions, sensitive_features=bias, agg="mean")
    assert metrics.equal_odds["p"] == pytest.approx(odds)


def test_each_group_has_an_exact_interval_and_the_minimum_a_wider_one():
    metrics = get_metrics(make_group_scores([[40, 125], [62, 100]], 125), (2, 2))
    for group in metrics.groups:
        expected = binomtest(round(group.accuracy * 125), 125).proportion_ci()
        assert group.interval == pytest.approx(tuple(expected))
    low, high = binomtest(40, 125).proportion_ci()[0], binomtest(40, 125).proportion_ci(0.9875)[1]
    assert metrics.intervals["worst_group_accuracy"] == pytest.approx((low, high))


@pytest.mark.parametrize(("size", "other_size"), [(1, 100), (3, 3), (10, 100), (100, 100)])
@pytest.mark.parametrize("rates", [[[0.5, 0.5]] * 2, [[0.95, 0.2], [0.6, 0.9]], [[0.9, 0.9]] * 2])
def test_every_interval_covers_the_true_value_at_every_group_size(rates, other_size, size):
    rng, rates = np.random.default_rng(0), np.array(rates)
    counts = np.array([[other_size, size], [other_size, other_size]])

    def simulate_intervals():
        scores = make_group_scores(rng.binomial(counts, rates), counts)
        shifts, flips = rng.beta(0.1, 0.4, (counts.sum(), 1)), rng.random((counts.sum(), 1)) < 0.2
        metrics = get_metrics(replace(scores, swap_shifts=shifts, swap_flips=flips), (2, 2))
        return metrics.intervals | {"group": metrics.groups[1].interval}

    trials = [simulate_intervals() for _ in range(150)]
    true_values = {
        "accuracy": (rates * counts).sum() / counts.sum(),
        "average_group_accuracy": rates.mean(),
        "worst_group_accuracy": rates.min(),
        "bias_gaps/p": abs(rates.trace() - rates[::-1].trace()) / 2,
        "equal_odds/p": np.abs(rates[:, 0] - rates[:, 1]).mean(),
        "counter_p/p": 0.2,
        "flip_rate/p": 0.2,
        "group": rates[0, 1],
    }
    for name, value in true_values.items():
        lower, upper = np.array([intervals[name] for intervals in trials]).T
        # With a true coverage of 95%, 150 trials fall below this with probability 0.01.
        assert ((lower <= value) & (value <= upper)).mean() >= 0.905, name
        assert size < 100 or (upper - lower).mean() < 0.26, name


def test_a_value_with_a_single_image_is_not_aligned():
    scores = make_group_scores([[100, 20, 2], [20, 100, 2]], [[100, 100, 10], [100, 100, 10]])
    for rare in (0, 1):
        train_counts = np.array([[950, 50, rare], [50, 950, 0]])
        assert get_metrics(scores, (2, 3), train_counts).bias_gaps["p"] == pytest.approx(0.8)


@given(st.integers(0, 10_000), st.integers(2, 6))
def test_rare_values_do_not_change_the_aligned_values(seed, class_count):
    rng = np.random.default_rng(seed)
    expected = rng.permutation(class_count)
    counts = rng.integers(0, 20, (class_count, class_count + 3))
    counts[:, class_count:] = rng.random((class_count, 3)) < 0.3
    counts[np.arange(class_count), expected] += rng.integers(200, 2000, class_count)
    assert groups.find_aligned_values(counts).tolist() == expected.tolist()


def test_an_empty_group_is_unknown_and_enters_no_metric():
    metrics = get_metrics(make_group_scores([[8, 0], [5, 10]], [[10, 0], [10, 10]]), (2, 2))
    empty = metrics.groups[1]
    assert (empty.count, empty.accuracy, empty.interval) == (0, None, None)
    assert metrics.worst_group_accuracy == 0.5
    assert metrics.average_group_accuracy == pytest.approx(2.3 / 3)
    assert metrics.equal_odds["p"] == pytest.approx(0.5)
    assert get_metrics(
        make_group_scores([[8, 0], [0, 9]], [[10, 0], [0, 10]]), (2, 2)
    ).equal_odds == {"p": None}


def test_rows_without_a_bias_label_count_only_overall():
    metrics = get_metrics(make_scores([0, 0, 1, 1], [[0], [-1], [1], [-1]], [0, 1, 1, 0]), (2, 2))
    assert (metrics.accuracy, metrics.worst_group_accuracy, metrics.ungrouped) == (0.5, 1, 2)


def test_cramers_v_agrees_with_scipy():
    table = np.array([[30, 5], [12, 20], [3, 40]])
    assert groups.compute_cramers_v(table) == pytest.approx(association(table))


@pytest.mark.parametrize(
    ("worst", "verdict"),
    [
        (80, "better than vanilla"),
        (54, "not clearly better than vanilla"),
        (50, "below vanilla, within the noise"),
        (24, "worse than vanilla"),
    ],
)
def test_a_gain_or_a_loss_is_reported_only_if_significant(worst, verdict):
    count = 100
    baseline = make_group_scores([[count, 53], [count, count]], count)
    candidate = make_group_scores([[count, worst], [count, count]], count)
    gain = compute_gain(make_assessment(baseline, (2, 2)), make_assessment(candidate, (2, 2)))
    assert (gain.worst_group, gain.verdict) == (pytest.approx((worst - 53) / 100), verdict)


def test_a_single_conflicting_image_gives_no_gain():
    counts = [[100, 1], [1, 100]]
    pair = [make_assessment(make_group_scores([[90, n], [n, 90]], counts), (2, 2)) for n in (0, 1)]
    assert compute_gain(*pair) is None


def test_a_gain_is_significant_if_paired_where_an_unpaired_gain_is_not():
    baseline, candidate = (make_group_scores([[200, n], [200, 200]], 200) for n in (100, 120))
    probabilities = candidate.probabilities.copy()
    probabilities[200:400] = probabilities[200:400][::-1]
    verdicts = [
        compute_gain(make_assessment(baseline, (2, 2)), make_assessment(scores, (2, 2))).is_clear
        for scores in (candidate, replace(candidate, probabilities=probabilities))
    ]
    assert verdicts == [True, False]


@pytest.mark.parametrize("size", [10, 100])
@pytest.mark.parametrize("agreement", [0, 0.9])
@pytest.mark.parametrize(
    "rates",
    [
        ([0.7, 0.7, 0.7, 0.7], [0.7, 0.7, 0.7, 0.7]),
        ([0.98, 0.4, 0.9, 0.98], [0.98, 0.4, 0.9, 0.98]),
        ([0.98, 0.3, 0.35, 0.98], [0.85, 0.85, 0.85, 0.85]),
        ([0.9, 0.5, 0.9, 0.9], [0.9, 0.9, 0.6, 0.9]),
    ],
)
def test_the_interval_of_a_gain_covers_the_true_gain(rates, agreement, size):
    """`agreement` is the probability that an image is equally difficult for both models."""
    rng = np.random.default_rng(0)
    labels, bias = np.repeat(list(np.ndindex(2, 2)), size, axis=0).T
    true_gain, covered = min(rates[1]) - min(rates[0]), []
    for _ in range(100):
        difficulty = rng.random((2, len(labels)))
        difficulty[1] = np.where(rng.random(len(labels)) < agreement, *difficulty)
        predictions = np.where(difficulty < np.repeat(rates, size, axis=1), labels, 1 - labels)
        pair = [make_assessment(make_scores(labels, bias[:, None], p), (2, 2)) for p in predictions]
        lower, upper = compute_gain(*pair).interval
        covered.append(lower <= true_gain <= upper)
    assert np.mean(covered) >= 0.95


@given(st.integers(0, 10_000))
def test_pools_cover_every_image_and_keep_conflicting_images_apart(seed):
    rng = np.random.default_rng(seed)
    counts, train_counts = rng.integers(0, 14, (3, 3, 2)), rng.integers(1, 99, (3, 3, 2))
    pools = pooling.pool_groups(counts, train_counts)
    covered = np.concatenate([pool.group_indices for pool in pools])
    assert set(covered) >= set(np.flatnonzero(counts))
    is_aligned = groups.is_aligned(train_counts).ravel()
    assert not any(is_aligned[pool.group_indices].any() for pool in pools if pool.is_conflicting)


@pytest.mark.parametrize(
    ("correct", "counts", "expected"),
    [
        ([[95, 0], [15, 95]], [[100, 1], [19, 100]], ("Any class · against p", 20, 0.75)),
        ([[95, 0], [95, 95]], [[100, 8], [100, 100]], ("y: a · p: b", 8, 0)),
        ([[95, 0], [1, 95]], [[100, 1], [1, 100]], None),
        ([[95, 95], [1, 1]], [[100, 100], [1, 1]], None),
    ],
    ids=["pooled", "a significant failure is kept", "too few conflicts", "too few of a class"],
)
def test_the_worst_pooled_group_has_enough_images(correct, counts, expected):
    worst = get_metrics(make_group_scores(correct, counts), (2, 2)).worst_pooled_group
    assert (worst and (worst.name, worst.count, worst.accuracy)) == expected


def test_classes_are_groups_only_after_a_search():
    scores = make_scores([0] * 4 + [1] * 4, np.empty((8, 0), int), [0, 0, 0, 1, 1, 1, 1, 1])
    assessment = make_assessment(scores, (2,))
    metrics = assessment.metrics
    assert (metrics.worst_group_accuracy, metrics.worst_group) == (None, None)
    assert metrics.worst_class_accuracy == 0.75
    assert replace(assessment, was_searched=True).metrics.worst_group_accuracy == 0.75


def test_unanswered_rows_enter_no_metric():
    scores = make_group_scores([[8, 10], [10, 10]], 10)
    assessment = make_assessment(replace(scores, is_unanswered=~scores.is_correct), (2, 2))
    metrics = assessment.metrics
    assert (metrics.count, metrics.unanswered, metrics.worst_group_accuracy) == (38, 2, 1)
    assert len(assessment.get_group_indices(0)) == 8


@pytest.mark.parametrize(
    ("label", "name", "values", "expected"),
    [
        ("mole", "Mark (inferred)", ("without", "with"), "mole · without Mark (inferred)"),
        ("mole", "Blur (inferred)", ("sharp", "soft"), "mole · Blur: sharp (inferred)"),
        ("0", "Mark", ("without", "with"), "label: 0 · without Mark"),
        ("mole", "site", ("north", "south"), "label: mole · site: north"),
    ],
)
def test_only_a_group_of_a_finding_has_a_shortened_name(label, name, values, expected):
    target = Attribute(name="label", values=(label,), names=(label,))
    bias = Attribute(name=name, values=values, names=values)
    assert groups.format_group_name((target, bias), (0, 0)) == expected
