"""The shortcut search, on synthetic features with known attributes, and on the demo."""

import numpy as np
import pytest
import torch
from helpers import QUICK, copy_models, write_csv
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import make_method, make_samples

import trainer
from trainer.cli import formatting
from trainer.data.sources import demo
from trainer.models import annotations
from trainer.models.bias_matching import describe_bias_match
from trainer.models.collection import ModelCollection
from trainer.models.worst_group import measure_finding
from trainer.shortcuts import detectors, evidence, linear, weights
from trainer.shortcuts.detectors import SearchData
from trainer.shortcuts.findings import Findings
from trainer.shortcuts.search import search_shortcuts
from trainer.utils.errors import EvenhandError

SEEDS = st.integers(0, 10_000)
TRAIN_COUNT, HELD_OUT_COUNT = 1500, 300
ODD_ROW_DETECTOR = """
import numpy as np
from trainer.shortcuts.detectors import Candidate

CHECKS = "odd rows"

def find(data):
    return [Candidate(np.eye(2)[np.arange(len(data.labels)) % 2], "Row", ("even", "odd"))]
"""


def run_search(inputs, labels, held_out_count=0):
    sizes = {"train": len(labels) - 2 * held_out_count}
    sizes |= {"val": held_out_count, "test": held_out_count}
    return search_shortcuts(SearchData(inputs.astype(np.float32), labels, sizes))


def search_synthetic_data(
    seed,
    effects,
    aligned_rate=0.93,
    noise_rate=0.0,
    class_effect=4,
    class_count=2,
    train_count=TRAIN_COUNT,
):
    """Search heavy-tailed, heteroscedastic, rotated features, which violate the mixture's model.

    Each of `effects` is the size of one attribute. Only the training split is correlated.
    Return the findings and, for all images, the attributes and the true classes.
    """
    rng = np.random.default_rng(seed)
    row_count, width = train_count + 2 * HELD_OUT_COUNT, class_count + 38
    classes = rng.integers(0, class_count, row_count)
    inputs = rng.standard_t(8, (row_count, width)) / np.sqrt(8 / 6)
    inputs *= rng.uniform(0.8, 1.2, (row_count, 1))
    inputs[np.arange(row_count), classes] += class_effect / np.sqrt(2)
    aligned_rates = np.where(np.arange(row_count) < train_count, aligned_rate, 0.5)
    attributes = [(classes % 2) ^ (rng.random(row_count) > aligned_rates) for _ in effects]
    for axis, (values, effect) in enumerate(zip(attributes, effects, strict=True), class_count):
        inputs[:, axis] += effect * values * rng.uniform(0.95, 1.05, row_count)
    labels = np.where(rng.random(row_count) < noise_rate, (classes + 1) % class_count, classes)
    inputs = (inputs - inputs.mean(axis=0)) @ np.linalg.qr(rng.normal(size=(width, width))).Q
    components = inputs @ np.linalg.svd(inputs[:train_count], full_matrices=False).Vh.T
    return run_search(components, labels, HELD_OUT_COUNT), attributes, classes


def compute_purity(findings, attribute, split, column=0):
    """Return the cluster purity of the values assigned in `split`, against `attribute`."""
    values = findings.by_split[split].attribute_values[:, column]
    expected = attribute[-HELD_OUT_COUNT:] if split == "test" else attribute[: len(values)]
    return sum(np.bincount(expected[values == value]).max() for value in set(values)) / len(values)


@settings(max_examples=4)
@given(SEEDS)
def test_exactly_two_shortcuts_are_detected_in_order_of_separation(seed):
    findings, attributes, _ = search_synthetic_data(seed, [14, 8])
    separations = [shortcut.evidence["separation"] for shortcut in findings.search.shortcuts]
    assert separations == pytest.approx([14, 8], rel=0.15)
    for column, attribute in enumerate(attributes):
        assert compute_purity(findings, attribute, "train", column) > 0.99
        assert compute_purity(findings, attribute, "test", column) > 0.98


@settings(max_examples=8)
@given(SEEDS, st.sampled_from([1.5, 4, 9]), st.sampled_from([0, 0.1]), st.sampled_from([(), (10,)]))
def test_the_class_label_noise_and_an_uncorrelated_attribute_are_not_shortcuts(
    seed, class_effect, noise_rate, effects
):
    findings, _, _ = search_synthetic_data(seed, effects, 0.5, noise_rate, class_effect)
    assert findings.search.verdict == "Found no shortcut in the training images."


@pytest.mark.parametrize("class_count", [3, 30])
def test_many_classes_may_have_two_attribute_values(class_count):
    findings, (attribute,), _ = search_synthetic_data(
        0, [12], class_count=class_count, train_count=2400
    )
    assert findings.search.shortcuts[0].countered
    assert compute_purity(findings, attribute, "test") > 0.98


@settings(max_examples=4)
@given(SEEDS)
def test_label_errors_are_distinguished_from_conflicting_images(seed):
    findings, (attribute,), classes = search_synthetic_data(
        seed, [12], noise_rate=0.05, class_effect=5
    )
    is_mislabelled = findings.labels != classes[:TRAIN_COUNT]
    is_conflicting = (attribute[:TRAIN_COUNT] != findings.labels) & ~is_mislabelled
    is_flagged = findings.by_split["train"].class_posteriors[:, 0] != findings.labels
    assert is_flagged[is_mislabelled].mean() > 0.7
    assert is_flagged[is_conflicting].mean() < 0.15
    sample_weights = findings.compute_sample_weights([0])
    assert sample_weights[is_conflicting].mean() > 5 * sample_weights[is_mislabelled].mean()


@pytest.mark.parametrize("seed", range(3))
def test_conflicting_images_of_a_hard_class_are_not_taken_for_label_errors(seed):
    findings, (attribute,), _ = search_synthetic_data(seed, [12], 0.96, class_effect=1.5)
    is_conflicting = attribute[:TRAIN_COUNT] != findings.labels
    assert findings.label_confidence[is_conflicting].mean() > 0.9


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[90, 5, 5], [5, 90, 5], [5, 5, 90]], 6 / (6 * (1 - 0.5**10))),
        ([[90, 10, 0], [10, 90, 0], [0, 0, 100]], 2 / (4 * (1 - 0.5**10))),
        ([[99, 1, 0], [0, 100, 0], [0, 0, 100]], 1),
    ],
    ids=["every class shares", "two similar classes share", "one conflict"],
)
def test_spread_compares_the_occupied_conflicting_groups_with_chance(counts, expected):
    assert evidence._measure_spread(np.array(counts)) == pytest.approx(expected)


def test_clean_labels_have_full_confidence_and_findings_round_trip():
    findings, _, _ = search_synthetic_data(0, [12])
    assert (findings.label_confidence == 1).all()
    restored = Findings.from_bytes(findings.to_bytes(), findings.inputs, findings.labels)
    assert restored.search == findings.search
    assert list(restored.by_split) == list(findings.by_split)
    assert (restored.compute_sample_weights([0]) == findings.compute_sample_weights([0])).all()


def test_too_few_images_are_reported_as_not_searched():
    summary = search_synthetic_data(0, [12], train_count=59)[0].search
    assert (summary.was_possible, summary.shortcuts, summary.checked) == (False, [], [])
    assert summary.verdict.startswith("Nothing was searched")


def test_embeddings_alone_are_not_checked_for_artifacts():
    summary = search_synthetic_data(0, [])[0].search
    assert len(summary.checked) == 1
    assert "recurring marks and objects" in summary.unchecked


def test_a_new_detector_module_is_discovered(tmp_path, monkeypatch):
    (tmp_path / "odd_rows.py").write_text(ODD_ROW_DETECTOR)
    monkeypatch.setattr(detectors, "__path__", [*detectors.__path__, str(tmp_path)])
    rng = np.random.default_rng(0)
    labels = (np.arange(600) % 2) ^ (rng.random(600) < 0.1)
    summary = run_search(rng.normal(size=(600, 8)) + labels[:, None], labels).search
    (shortcut,) = summary.shortcuts
    assert (shortcut.finder, "odd rows" in summary.checked) == ("odd_rows", True)
    assert shortcut.strength == pytest.approx(0.8, abs=0.06)
    assert repr(shortcut) == (
        f"Shortcut(number=1, name='Row', strength={shortcut.strength:.2g}, "
        "side_names=('even', 'odd'), countered=True)"
    )


def test_detectors_keep_their_stored_names_and_order():
    expected = ["backgrounds", "columns", "echo_chambers", "marks", "pixel_traits", "sources"]
    assert list(detectors.list_detectors()) == expected


def test_identical_images_have_no_shortcut():
    assert run_search(np.zeros((100, 8)), np.arange(100) % 2).search.shortcuts == []


def test_the_biased_model_doubles_the_inverse_weight_of_an_error_in_each_round():
    # The class means start at 2 and 10, so the 8 is misclassified in all 8 rounds.
    inputs = np.array([[0.0], [0], [0], [8], [10], [10]])
    fit = linear.fit_biased_model(inputs, linear.encode_one_hot(np.array([0, 0, 0, 0, 1, 1])))
    assert fit.predictions.tolist() == [0, 0, 0, 1, 1, 1]
    assert fit.inverse_weights.tolist() == [1, 1, 1, 256, 1, 1]


def test_balancing_weights_give_each_group_the_same_total():
    groups = np.repeat(range(4), [90, 10, 20, 80])
    sample_weights = weights.compute_balancing_weights(groups // 2, [groups % 2])
    assert np.bincount(groups, sample_weights) == pytest.approx(50)


def test_echo_pd_proxies_learn_the_correlation_despite_sample_weights():
    bias_labels = [[0]] * 9 + [[1]] + [[0]] + [[1]] * 9
    data = make_samples([0] * 10 + [1] * 10, bias_labels)
    vars(data)["weights"] = data.group_weights
    method, batch = make_method("echo-pd", data), data.get_batch(torch.arange(20))
    for _ in range(300):
        method.update(batch)
    probabilities = method.compute_proxy_effect(data.inputs, batch).softmax(dim=1)
    assert probabilities[[0, -1], 1].tolist() == pytest.approx([0.1, 0.9], abs=0.01)


def test_the_rows_to_check_oversample_small_groups():
    groups = np.repeat(range(4), [500, 5, 8, 500])
    labels, values = divmod(groups, 2)
    rows = annotations.select_rows_to_check(labels, values)
    assert sorted(np.bincount(groups[rows])) == [5, 8, 53, 54]
    assert annotations.compute_agreement(values, {0: 0, 1: 1, 500: 1, 501: 1, 2: -1})[0] == 0.75


def test_both_demo_shortcuts_are_detected_and_their_names_label_the_swaps(
    demo_models, shapes, home, tmp_path
):
    models = copy_models(demo_models, tmp_path)
    collection = ModelCollection(models)
    first, second = collection.shortcuts
    assert "background on 100%" in describe_bias_match(collection, first)
    assert "colour on 100%" in describe_bias_match(collection, second)
    plain, debiased = (measure_finding(collection, name, first) for name in ("vanilla", "echo-pd"))
    assert plain.conflicting_accuracy.rate + 0.1 < debiased.conflicting_accuracy.rate

    background = {"Background (inferred)": "typical of disc"}

    def get_swapped_proxy():
        (prediction,) = trainer.predict(models["echo-pd"], shapes.parent / "images/1.png")
        return prediction["swaps"][1]["proxy"]

    assert get_swapped_proxy() == background | {"Shortcut 2 (inferred)": "B"}
    collection.annotations.rename(second, "paint", ["warm", "cold"])
    assert get_swapped_proxy() == background | {"paint (inferred)": "cold"}
    for name, value_names in (("paint", ["a", "b"]), ("wall", ["same", "same"])):
        with pytest.raises(EvenhandError):
            collection.annotations.rename(first, name, value_names)


def test_a_rejected_shortcut_gets_no_proxy(demo_models, tmp_path):
    options = {"methods": ["echo-pd"], "biases": [], "settings": QUICK["settings"]}
    model = trainer.train("demo", rejected=[1], out=tmp_path / "first", **options)["echo-pd"]
    assert [bias.name for bias in model.proxy_attributes] == ["Shortcut 2 (inferred)"]
    assert len(model.head.proxies) == 1
    model = trainer.train("demo", rejected=[1, 2], out=tmp_path / "both", **options)["echo-pd"]
    assert not model.card.has_proxies
    assert "rejected" in model.card.selection


@pytest.mark.usefixtures("reduced_search")
def test_label_free_methods_fall_back_to_vanilla_without_a_shortcut(demo_models, tmp_path):
    # The demo's val and test images are balanced, so they form a dataset with no shortcut.
    rows = [(r.path, r.cells[0]) for r in demo.describe_source().rows if r.cells[-1] != "train"]
    table = write_csv(tmp_path / "balanced.csv", [("path", "shape"), *rows[::2]])
    models = trainer.train(table, size=demo.SIZE, settings=QUICK["settings"], out=tmp_path / "out")
    for name in ("echoes", "echo-pd"):
        assert models[name].head.graph == models["vanilla"].head.graph
        assert models[name].card.selection.startswith("Found no shortcut")
    assert trainer.recommend(models).method == "vanilla"
    output = formatting.format_models(models)
    assert "Lowest class" in output.splitlines()[1]
    assert output.count("the same model") == 2
    assert "Checked: " in output
    assert "Not checked: " in output
