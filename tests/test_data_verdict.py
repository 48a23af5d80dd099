"""The verdict on a data set: generated tasks with a known cue, searched with no bias labels."""

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK
from PIL import Image
from user_models import IS_STAMPED, LABELS, write_stamped_colours

import trainer
from benchmarks.generated_tasks import TASKS, write_images
from trainer.api.arguments import open_gallery
from trainer.cli import formatting
from trainer.data.sources import demo
from trainer.metrics.counts import GroupCounts
from trainer.metrics.groups import Attribute
from trainer.metrics.selection import GroupResults, SelectionPolicy, get_selected, select_model
from trainer.models.collection import ModelCollection
from trainer.models.collection_plan import plan_collection
from trainer.models.image_transforms import list_interventions
from trainer.models.worst_group import AttributeResults
from trainer.reports import document
from trainer.shortcuts.findings import Shortcut
from trainer.utils.progress import SILENT
from trainer.zero_shot.topic_scan import rank_topics
from trainer.zero_shot.vocabulary import Vocabulary

IMAGE_COUNT = 200


def train_task(name, directory, **options):
    images = write_images(TASKS[name], directory / "images", IMAGE_COUNT, seed=0)
    data = images[["path", "label"]]
    options |= {"methods": ["vanilla", "echo-pd"], "settings": QUICK["settings"]}
    return data, trainer.train(data, **options, out=directory / "models")


def write_balanced_images(name, directory):
    return write_images(TASKS[name]._replace(skew=0.5), directory / "new", 60, seed=1)


@pytest.fixture(scope="module")
def source_task(tmp_path_factory, texture_encoder):
    return train_task("source-always", tmp_path_factory.mktemp("source"), backbone=texture_encoder)


@pytest.fixture(scope="module")
def background_task(tmp_path_factory, converted_backbone):
    return train_task("background-always", tmp_path_factory.mktemp("background"), size=112)


def test_classes_from_two_sources_get_no_estimate_and_a_plan(source_task, texture_encoder):
    data, models = source_task
    recommendation = trainer.recommend(models)
    assert "Different sources (inferred)" in recommendation.worst_group.untested
    assert (recommendation.worst_group_estimate or 0) < 0.5
    result = trainer.find_shortcuts(data, backbone=texture_encoder)
    (source,) = [item for item in result.shortcuts if item.name == "Different sources"]
    assert not source.countered
    plan = result.collection_plan.query("attribute == 'Different sources'")
    assert plan[["class", "value", "image_count", "required_count"]].to_numpy().tolist() == [
        ["five", "typical of four", 0, 50],
        ["four", "typical of five", 0, 50],
    ]
    report = document.render_models_report(ModelCollection(models))
    for text in (formatting.format_models(models), report):
        assert "training cannot fix that" in text
        assert "140×140 (100%)" in text


def test_file_properties_tell_the_class_only_where_they_differ(source_task, background_task):
    by_task = [
        {item.view: item for item in models["echo-pd"].card.search.subject_free_accuracies}
        for _, models in (source_task, background_task)
    ]
    assert by_task[0]["file_properties"].accuracy > 0.95
    assert (by_task[1]["file_properties"].accuracy, by_task[1]["file_properties"].chance) == (
        0.5,
        0.5,
    )
    assert all(by_task[1][view].interval[0] > 0.5 for view in ("background", "borders"))


@pytest.mark.parametrize(
    ("name", "finding_name"), [("source", "Different sources"), ("background", "Background")]
)
def test_a_stored_finding_groups_new_images(name, finding_name, request, tmp_path):
    _, models = request.getfixturevalue(f"{name}_task")
    images = write_balanced_images(f"{name}-always", tmp_path)
    metrics = trainer.evaluate(models["vanilla"], images[["path", "label"]])
    # The cue is 1 in the training images of "five", the first class.
    expected = pd.crosstab(images.label, 1 - images.cue).to_numpy()
    index = [item.name for item in models["echo-pd"].card.search.shortcuts].index(finding_name)
    counts = np.reshape([group.count for group in metrics.groups], (2, 2**index, 2, -1))
    counts = counts.sum(axis=(1, 3))
    assert np.abs(counts - expected).sum() <= 6
    assert metrics.worst_group_accuracy < 0.4


def test_a_background_with_no_conflicting_image_is_found_and_swapped(background_task):
    _, models = background_task
    search = models["echo-pd"].card.search
    background = search.shortcuts[0]
    assert (background.name, background.transform_kind) == ("Background", "background")
    assert background.probe_accuracy[1] < 0.3
    # Swaps keep a rim of the old background, so passing them is no reassurance.
    assert (trainer.recommend(models).worst_group_estimate or 0) < 0.5
    assert "counters it" not in formatting.format_models(models)
    assert {record.status for record in search.candidates} >= {"uncorrelated", "too_rare"}


def test_stress_and_try_swap_the_background(background_task, monkeypatch):
    data, models = background_task
    monkeypatch.setattr("trainer.audits.stress.TRANSFORMS", {})
    (result,) = trainer.stress(models["vanilla"], data, pictures=12).edits
    assert (result.name, result.share > 0.7) == ("background-1", True)
    collection = ModelCollection(models)
    gallery = open_gallery(collection, data, SILENT)
    image = Image.open(data.path[0])
    swapped = list_interventions(collection, gallery)["background-1"].apply(image, 0)
    is_changed = np.abs(np.asarray(swapped, int) - np.asarray(image)).max(axis=2) > 0
    assert is_changed[:10].mean() > 0.9 and not is_changed[66:74, 66:74].any()


@pytest.mark.usefixtures("reduced_search")
def test_the_table_is_a_manifest(shared, converted_backbone):
    frame = pd.read_csv(write_stamped_colours(shared))
    is_conflicting = np.append(IS_STAMPED != LABELS, IS_STAMPED[40] != LABELS[40])
    frame = pd.concat([frame, frame[40:41]], ignore_index=True)
    table = trainer.find_shortcuts(frame, size=demo.SIZE).table
    assert table.duplicate_group[40] == table.duplicate_group.iloc[-1] != table.duplicate_group[1]
    assert (table.is_conflicting == is_conflicting)[table.split.notna()].mean() > 0.97
    train = table[table.split == "train"]
    assert train.sample_weight.groupby(train.label).sum().tolist() == pytest.approx(
        [len(train) / 2] * 2
    )
    assert table.sample_weight[table.split == "test"].isna().all()


def make_results(real_counts, counterfactual_count=0):
    """Return results on the class-by-value `real_counts`, in which every prediction is correct."""
    real, copies = np.array(real_counts), np.array([[0, counterfactual_count], [0, 0]])
    attribute = Attribute(name="site", values=("a", "b"), names=("a", "b"))
    train_counts = np.array([[95, 5], [5, 95]])
    return AttributeResults(
        attribute, train_counts, GroupCounts(real, real), GroupCounts(0 * copies, copies)
    )


@pytest.mark.parametrize(
    ("real_counts", "counterfactual_count", "is_tested", "expected_rate"),
    [
        ([[90, 5], [5, 90]], 0, True, 1),
        ([[90, 40], [0, 90]], 0, False, 1),
        ([[90, 4], [4, 90]], 0, False, None),
        ([[90, 0], [0, 90]], 10, True, 0),
        ([[90, 20], [20, 90]], 10, True, 0),
    ],
)
def test_a_finding_is_tested_by_conflicts_at_each_value_or_by_counterfactuals(
    real_counts, counterfactual_count, is_tested, expected_rate
):
    results = make_results(real_counts, counterfactual_count)
    accuracy = results.conflicting_accuracy
    assert (results.is_tested, accuracy and accuracy.rate) == (is_tested, expected_rate)


def test_the_plan_asks_for_50_images_or_a_fifth_of_the_aligned_group():
    target = Attribute(name="y", values=("a", "b", "c"), names=("a", "b", "c"))
    counts = [[1000, 30], [49, 100], [80, 60]]
    shortcut = Shortcut(number=1, key="", name="site", train_counts=counts, evidence={})
    plan = plan_collection(target, [(shortcut, shortcut.default_attribute)])
    assert plan == [("a", "site", "B", 30, 200), ("b", "site", "A", 49, 50)]


@pytest.mark.parametrize(("correct_count", "expected"), [(21, "vanilla"), (32, "debiased")])
def test_a_debiased_default_needs_a_shown_gain_over_the_baseline(correct_count, expected):
    images = np.array([[200, 40], [40, 200]])
    correct = {
        name: np.array([[190, count], [count, 190]])
        for name, count in (("vanilla", 20), ("debiased", correct_count))
    }
    policy = SelectionPolicy(["debiased"], baseline="vanilla")
    assert (
        get_selected(select_model([GroupResults(correct, images, images)], policy)).name == expected
    )


def test_the_topic_scan_ranks_a_hidden_attribute_above_a_balanced_and_an_irrelevant_one():
    rng = np.random.default_rng(0)
    labels, strata, is_held_out = (np.arange(240) >> bit & 1 for bit in range(3))
    age = labels ^ (rng.random(240) < 0.1)
    topics = ["age"] * 3 + ["gender"] * 2 + ["absurd"] * 2 + ["unrelated"] * 2
    similarities = rng.normal([1, 1, 1, 1, 1, -2, -2, -1, -1], 0.1, (240, 9))
    similarities[:, [0, 2, 3, 5]] += np.column_stack([age, 1 - age, strata, labels])
    vocabulary = Vocabulary(topics, topics, np.empty(0))
    first, second = rank_topics(similarities, labels, strata, is_held_out == 1, vocabulary)
    assert (first.topic, second.topic) == ("age", "gender")
    assert first.class_correlation == pytest.approx(0.8, abs=0.12)
    assert second.class_correlation < 0.3
