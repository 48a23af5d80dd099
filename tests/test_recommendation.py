import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import copy_models, write_demo_table

import trainer
from trainer.data.sources import demo
from trainer.metrics.groups import Attribute
from trainer.metrics.measures import Assessment
from trainer.metrics.scores import Scores
from trainer.metrics.selection import GroupResults, SelectionPolicy, get_selected, select_model
from trainer.models.annotations import load_user_default
from trainer.models.assessments import assess_models
from trainer.models.collection import ModelCollection
from trainer.models.recommendation import Grouping, recommend, recommend_model

YES_NO = Attribute(name="y", values=("0", "1"), names=("no", "yes"))


def make_assessment(labels, positive_probabilities):
    positive = np.array(positive_probabilities, float)
    probabilities = np.column_stack([1 - positive, positive])
    bias_labels = np.empty((len(labels), 0), int)
    scores = Scores.from_probabilities(np.array(labels), bias_labels, probabilities)
    return Assessment(YES_NO, (), np.ones(2, int), scores)


def make_class_metrics(first, second, size=100):
    """Return metrics with `first` and `second` correct predictions in two classes of `size`."""
    predictions = np.repeat([0, 1, 1, 0], [first, size - first, second, size - second])
    return make_assessment(np.repeat([0, 1], size), predictions).metrics


def make_group_metrics(groups, is_correct, train_counts):
    """Return metrics for `groups`, which has a row per image: its class and its bias labels."""
    labels, bias_labels = groups[:, 0], groups[:, 1:]
    biases = tuple(YES_NO.model_copy(update={"name": name}) for name in "ab"[: len(bias_labels.T)])
    probabilities = np.eye(2)[np.where(is_correct, labels, 1 - labels)]
    scores = Scores.from_probabilities(labels, bias_labels, probabilities)
    return Assessment(YES_NO, biases, train_counts, scores).metrics


def recommend_among(metrics, train_counts=(1, 1), default_methods=()):
    grouping = Grouping("", np.array(train_counts), metrics)
    return recommend([grouping], {name: name.upper() for name in metrics}, default_methods)


def test_a_default_method_loses_only_to_a_significant_gain_on_conflicting_images():
    def make_metrics(aligned, conflicting):
        """The second class has no conflicting image."""
        groups = np.repeat([[0, 0], [0, 1], [1, 1]], 100, axis=0)
        is_correct = np.arange(300) % 100 < np.repeat([aligned, conflicting, aligned], 100)
        return make_group_metrics(groups, is_correct, np.eye(2))

    for conflicting, expected in ((85, "fair"), (40, "biased")):
        metrics = {"biased": make_metrics(100, 90), "fair": make_metrics(70, conflicting)}
        result = recommend_among(metrics, np.eye(2), ["fair"])
        assert (result.method, result.untested) == (expected, ("yes · no",))


def test_the_recommendation_weighs_the_worst_group_and_names_what_is_noise():
    # The means of worst and average are 55, 81 and 79.5.
    models = {
        "a": make_class_metrics(100, 40),
        "b": make_class_metrics(84, 80),
        "c": make_class_metrics(78, 84),
    }
    result = recommend_among(models)
    assert (result.method, result.within_noise) == ("b", ("c",))
    assert "80% and 82%, against 40% and 70% for A" in result.reason
    small_groups = {"a": make_class_metrics(5, 2, size=5), "b": make_class_metrics(4, 4, size=5)}
    assert recommend_among(small_groups).within_noise == ("a",)


def test_one_image_in_conflict_with_two_biases_does_not_decide():
    groups = [(y, a, b) for y in (0, 1) for a in (0, 1) for b in (0, 1)]
    sizes = [(1, 12, 200)[(a == y) + (b == y)] for y, a, b in groups]
    table = np.repeat(groups, sizes, axis=0)
    is_aligned, train_counts = table[:, 1:] == table[:, :1], np.reshape(sizes, (2, 2, 2))
    # Both fail on the single-image groups. The first also fails on all conflicts with bias "b".
    metrics = {
        "biased": make_group_metrics(table, is_aligned[:, 1], np.ones_like(train_counts)),
        "fair": make_group_metrics(table, is_aligned.any(axis=1), np.ones_like(train_counts)),
    }
    result = recommend_among(metrics, train_counts)
    assert (result.method, result.within_noise) == ("fair", ())
    # Six groups are all correct, and four unions with a single-image group have 12 of 13.
    assert "score 92% and 97%, against 0%" in result.reason


def test_many_small_classes_are_pooled_so_that_single_images_do_not_decide():
    # Forty classes, each with 20 images that are aligned and one that is conflicting.
    counts = np.tile([[20, 1], [1, 20]], (20, 1))
    biased, fair = np.where(counts == 20, 20, 0), np.where(counts == 20, 18, 1)
    biased[:8], fair[0] = counts[:8], (18, 0)
    results = GroupResults({"biased": biased, "fair": fair}, counts, counts)
    assert get_selected(select_model([results], SelectionPolicy(["biased"]))).name == "fair"


def test_a_threshold_changes_predictions_and_a_group_lists_its_errors_first():
    assessment = make_assessment([1, 1, 1, 1, 0], [0.9, 0.4, 0.25, 0.6, 0.3])
    assert assessment.get_group_indices(1).tolist() == [2, 1, 3, 0]
    for threshold, expected in ((None, [1, 0.5]), (0.25, [0, 0.75]), (0.7, [1, 0.25])):
        groups = assessment.apply_threshold(threshold).metrics.groups
        assert [group.accuracy for group in groups] == expected


@pytest.fixture(scope="module")
def unlabelled(demo_models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlabelled")
    options = {"biases": [], "methods": ["vanilla", "echo-pd"], "settings": {"epochs": 3}}
    return trainer.train("demo", **options, out=directory)


@pytest.fixture(scope="module")
def labelled_metrics(unlabelled):
    """The metrics of `unlabelled`'s vanilla model, grouped by the true bias labels."""
    return trainer.evaluate(unlabelled["vanilla"], "demo", biases=["background", "colour"])


def test_without_bias_labels_inferred_groups_decide_and_are_marked(
    unlabelled, labelled_metrics, home
):
    collection = ModelCollection(unlabelled)
    result = recommend_model(collection)
    assert (result.method, result.within_noise) == ("echo-pd", ())
    inferred = assess_models(collection)["vanilla"].metrics
    assert all(group.name.count("(inferred)") == 2 for group in inferred.groups)
    expected = labelled_metrics.worst_group_accuracy
    assert inferred.worst_group_accuracy == pytest.approx(expected, abs=0.03)


def test_vanilla_is_recommended_if_debiasing_shows_no_gain(unlabelled, home, tmp_path):
    models = copy_models(unlabelled, tmp_path)
    scores = models["echo-pd"].get_scores("val")
    scores.probabilities[np.flatnonzero(scores.is_correct)[:2]] *= -1  # Two more are wrong.
    scores.save(models["vanilla"].folder / "scores-val.npz")
    result = trainer.recommend(models["vanilla"].folder.parent)
    assert (result.method, "Echo PD scores higher here" in result.reason) == ("vanilla", True)


def test_the_user_s_checks_replace_the_inferred_values(unlabelled, home, tmp_path):
    unlabelled = copy_models(unlabelled, tmp_path)
    collection = ModelCollection(unlabelled)
    shortcut = collection.shortcuts[0]
    before = collection.annotations.get_attribute_values("val", shortcut)
    collection.annotations.record_checks(shortcut, {0: 1 - int(before[0]), 1: -1})
    after = collection.annotations.get_attribute_values("val", shortcut)
    assert np.flatnonzero(after != before).tolist() == [0]
    groups = assess_models(ModelCollection(unlabelled), "val")["vanilla"].metrics.groups
    assert sorted(group.count for group in groups) == [19, *[20] * 6, 21]


def test_the_test_split_does_not_affect_a_recommendation(unlabelled, tmp_path):
    directory = shutil.copytree(unlabelled["vanilla"].folder.parent, tmp_path / "models")
    for path in [*directory.glob("*/scores.npz"), *directory.glob("*/values-test.npz")]:
        path.unlink()
    assert trainer.recommend(directory).candidates == trainer.recommend(unlabelled).candidates


def test_test_bias_labels_do_not_change_a_recommendation(demo_models, home, tmp_path):
    models = copy_models(demo_models, tmp_path)
    expected = trainer.recommend(models)
    for model in models.values():
        scores = model.scores
        np.random.default_rng(0).shuffle(scores.bias_labels)
        scores.save(model.folder / "scores.npz")
    assert trainer.recommend(models["vanilla"].folder.parent).candidates == expected.candidates


def test_a_card_without_bias_labels_is_measured_by_the_findings(
    unlabelled, labelled_metrics, tmp_path
):
    expected = labelled_metrics.worst_group_accuracy
    vanilla = copy_models(unlabelled, tmp_path)["vanilla"]
    assert vanilla.card.metrics.worst_group_accuracy == pytest.approx(expected, abs=0.03)
    assert vanilla.card.metrics.worst_class_accuracy > expected + 0.2
    trainer.set_threshold(vanilla, 0.500001)
    assert vanilla.card.metrics.worst_group_accuracy == pytest.approx(expected, abs=0.03)


def test_a_card_stores_each_selection(unlabelled):
    vanilla, echo_pd = unlabelled["vanilla"].card, unlabelled["echo-pd"].card
    variants = vanilla.candidates["variant"]
    assert len(variants) == len(vanilla.variants)
    assert get_selected(variants).name == f"weight_decay {vanilla.chosen['weight_decay']:g}"
    baseline, debiased = echo_pd.candidates["fallback"]
    assert (baseline.is_beaten, debiased.is_selected, echo_pd.trained_as) == (True, True, "echo-pd")


@pytest.mark.usefixtures("reduced_search")
def test_groups_with_no_validation_image_are_tested_by_cross_fitting(demo_models, tmp_path):
    def drop_conflicting_labels(shape, background, colour, split):
        """Keep only the aligned images' bias labels in the validation split."""
        is_aligned = (shape, background, colour) in zip(*demo.VALUES.values(), strict=True)
        if split == "val" and not is_aligned:
            return shape, "", "", split
        return shape, background, colour, split

    table = write_demo_table(tmp_path, drop_conflicting_labels)
    options = {"target": "shape", "biases": ["background", "colour"], "size": demo.SIZE}
    options["settings"] = {"epochs": 1, "steps_per_epoch": 60}
    for methods in (["vanilla", "active-pd"], ["vanilla", "echo-pd"]):
        models = trainer.train(table, methods=methods, **options, out=tmp_path / "out")
        result = trainer.recommend(models)
        assert (result.method, result.untested) == (methods[1], ())
        assert "cross-fitted" in result.reason


def test_checks_count_beside_bias_labels(demo_models, home, tmp_path):
    models = copy_models(demo_models, tmp_path)
    collection = ModelCollection(models)
    assert "inferred" not in recommend_model(collection).reason
    # Checks that isolate 12 of vanilla's mistakes form a group on which it scores nothing.
    scores = models["vanilla"].get_scores("val")
    values = scores.labels.copy()
    values[np.flatnonzero(~scores.is_correct)[:12]] ^= 1
    collection.annotations.record_checks(collection.shortcuts[0], dict(enumerate(values.tolist())))
    after = trainer.recommend(models)
    assert after.candidates[0].worst_group_accuracy == 0
    assert "background, colour and by the inferred shortcuts" in after.reason


def test_names_and_checks_are_stored_in_each_model_directory(
    demo_models, session_home, home, tmp_path, monkeypatch
):
    (home / "cache").symlink_to(session_home / "cache")
    collection = ModelCollection(copy_models(demo_models, tmp_path))
    shortcut = collection.shortcuts[1]
    collection.annotations.rename(shortcut, "paint", ["warm", "cold"])
    collection.annotations.record_checks(shortcut, {3: 1})
    options = {"methods": ["echo-pd"], "settings": {"epochs": 1}}
    later = trainer.train("demo", **options, out=tmp_path / "later")["echo-pd"]
    monkeypatch.setenv("EVENHAND_HOME", str(tmp_path / "another"))
    models = [collection.models["echoes"], collection.models["echo-pd"], later]
    for index, model in enumerate(models):
        moved = ModelCollection(copy_models({"model": model}, tmp_path / str(index)))
        assert moved.annotations.get_attribute(shortcut).values == ("warm", "cold")
        assert moved.annotations.get(shortcut).checked == {3: 1}


def test_checks_in_the_home_directory_do_not_affect_another_model(demo_models, home, tmp_path):
    expected = trainer.recommend(demo_models)
    annotated = ModelCollection(copy_models(demo_models, tmp_path / "annotated"))
    shortcut = annotated.shortcuts[0]
    annotated.annotations.rename(shortcut, "pattern", ["", ""])
    annotated.annotations.record_checks(shortcut, {3: 1})
    assert trainer.recommend(annotated.models) != expected

    other = ModelCollection(copy_models(demo_models, tmp_path / "other"))
    assert trainer.recommend(other.models) == expected
    annotation = other.annotations.get(shortcut)
    assert (annotation.name, annotation.checked) == ("pattern", {})
    other.annotations.rename(shortcut, "texture", ["", ""])
    assert other.annotations.get(shortcut).checked == {}
    assert load_user_default(shortcut).checked == {3: 1}


def test_a_format_2_model_uses_the_checks_in_the_home_directory(home):
    shutil.copytree(Path(__file__).with_name("stored") / "2", home, dirs_exist_ok=True)
    (directory,) = home.glob("runs/*/models/echo-pd")
    collection = ModelCollection({"echo-pd": trainer.load_model(directory)})
    checks = [collection.annotations.get(shortcut).checked for shortcut in collection.shortcuts]
    assert {0: 1, 1: -1} in checks


def test_easy_counterfactuals_do_not_hide_failures_on_real_conflicts():
    train_counts, cells = np.array([[99, 1], [1, 99]]), [[0, 0], [0, 1], [1, 0], [1, 1]]

    def make_metrics(correct_counts, image_counts):
        is_correct = [np.arange(n) < c for c, n in zip(correct_counts, image_counts, strict=True)]
        groups = np.repeat(cells, image_counts, axis=0)
        return make_group_metrics(groups, np.concatenate(is_correct), train_counts)

    real = {"vanilla": [815, 10, 6, 843], "echo-pd": [744, 12, 13, 797]}
    copies = {"vanilla": [0, 0, 158, 0], "echo-pd": [0, 0, 152, 0]}
    real = {name: make_metrics(counts, [834, 12, 14, 849]) for name, counts in real.items()}
    copies = {name: make_metrics(counts, [0, 0, 160, 0]) for name, counts in copies.items()}
    grouping = Grouping("", train_counts, real, Grouping("", train_counts, copies))
    result = recommend([grouping], {name: name for name in real}, ["echo-pd"])
    assert (result.method, result.untested) == ("echo-pd", ())
    assert "On 1,869 " in result.reason
