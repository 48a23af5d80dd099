"""Detecting, evaluating and mitigating shortcuts that are planted on drawn shapes."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import reduce_search, run_cli
from stamps import COUNT, add_blur, add_stamp, draw_shape, write_stamp_classes, write_table

import trainer
from trainer.cli import formatting
from trainer.data.sources import demo
from trainer.methods.samples import CounterfactualPairs
from trainer.models.assessments import list_vanilla_duplicates
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery, make_data_config
from trainer.training import cross_validation, inputs
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import SILENT

OPTIONS = {"target": "label", "size": demo.SIZE, "settings": {"epochs": 2}}


def measure_conflicting_accuracy(model):
    """Return the accuracy of `model` on stamped discs and unstamped squares."""
    images = [draw_shape(i) if i % 2 else add_stamp(draw_shape(i)) for i in range(1000, 1060)]
    predictions = [record["label"] for record in trainer.predict(model, images)]
    return np.mean(np.array(predictions) == ["disc", "square"] * 30)


@pytest.fixture(scope="module")
def stamped_table(tmp_path_factory, converted_backbone):
    """Every square is stamped, and no disc."""
    is_square = np.arange(COUNT) % 2
    return write_table(tmp_path_factory.mktemp("stamped"), add_stamp, is_square, stamp=is_square)


@pytest.fixture(scope="module")
def models(stamped_table):
    out = stamped_table.with_name("out")
    with reduce_search():
        return trainer.train(stamped_table, biases=["stamp"], **OPTIONS, out=out)


def test_an_artifact_with_no_conflicting_image_is_detected_and_localised(stamped_table, models):
    collection = ModelCollection(models)
    artifact, search_model = collection.shortcuts[0], collection.search_model
    assert (artifact.name, artifact.countered) == ("Mark at the top right", True)
    assert artifact.train_counts == [[110, 0], [0, 110]]
    assert artifact.probe_accuracy[0] - artifact.probe_accuracy[1] > 0.3
    assignments = search_model.get_assignments("test")
    row = assignments.attribute_values[:, 0].argmax()
    left, top, right, bottom = assignments.boxes[row, 0] * demo.SIZE
    assert 42 <= left <= 66 and top <= 4 and right >= 79 and 17 <= bottom <= 42
    gallery = Gallery(search_model, make_data_config(collection.card, str(stamped_table)))
    (crop,) = gallery.load_outlined_crops(search_model, artifact, "test", np.array([row]))
    assert (crop == (255, 255, 0)).all(axis=2).sum() > 40


def test_counterfactuals_mitigate_an_artifact_and_decide_the_recommendation(models):
    accuracy = {name: measure_conflicting_accuracy(model) for name, model in models.items()}
    assert min(accuracy["echo-pd"], accuracy["active-pd"]) > max(accuracy["vanilla"] + 0.25, 0.75)
    assert accuracy["echoes"] >= accuracy["vanilla"]
    recommendation = trainer.recommend(models)
    assert recommendation.method in ("active-pd", "echo-pd")
    assert "edited images" in recommendation.reason
    # No test image conflicts with the stamp, so vanilla's score is not a worst-group accuracy.
    assert "Worst measured group" in formatting.format_models(models).splitlines()[1]


@pytest.mark.parametrize(
    ("min_group_size", "settings", "keeps_pairs"),
    [(20, {}, False), (41, {}, True), (20, {"edit_weight": 1}, True)],
)
def test_active_pd_drops_harmful_counterfactuals_if_validation_groups_are_large_enough(
    min_group_size, settings, keeps_pairs, demo_models, tmp_path, monkeypatch
):
    """The demo has 40 validation images of each class with each bias value."""

    def add_class_changing_pairs(train, findings, indices):
        rows = (train.labels == 0).nonzero()[:100, 0]
        copies = train.inputs[train.labels == 1][:100]
        return replace(train, pairs=CounterfactualPairs(rows, copies, torch.ones(100)))

    monkeypatch.setattr(inputs, "add_counterfactuals", add_class_changing_pairs)
    monkeypatch.setattr(cross_validation, "_MIN_GROUP_SIZE", min_group_size)
    options = {
        "methods": ["active-pd"],
        "settings": {"epochs": 2, "steps_per_epoch": 30} | settings,
    }
    card = trainer.train("demo", **options, out=tmp_path / "out")["active-pd"].card
    assert ("edited copies" in card.model_dump_json()) == keeps_pairs
    assert (card.metrics.worst_group_accuracy > 0.7) != keeps_pairs


@pytest.mark.usefixtures("reduced_search")
def test_a_bias_identical_to_the_target_is_an_error_if_no_transform_reproduces_it(tmp_path, home):
    table = write_table(tmp_path, None, [False] * 100, site=np.arange(100) % 2)
    with pytest.raises(EvenhandError, match="identical to the target"):
        trainer.train(table, target="label", biases=["site"], size=42, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_artifact_that_is_the_class_is_mitigated_only_if_accepted(texture_encoder, tmp_path):
    table = write_stamp_classes(tmp_path)
    options = {"backbone": texture_encoder, "settings": {"epochs": 1, "steps_per_epoch": 10}}
    models = trainer.train(table, **options, out=tmp_path / "out")
    collection = ModelCollection(models)
    assert not any(shortcut.countered for shortcut in collection.shortcuts)
    assert list_vanilla_duplicates(collection) == ["echoes", "echo-pd"]
    output = formatting.format_models(models)
    assert "Do not rely on any model yet" in output
    assert "--accept 1" in output
    options |= {"methods": ["echo-pd"], "accepted": [1]}
    model = trainer.train(table, **options, out=tmp_path / "accepted")["echo-pd"]
    assert [bias.values for bias in model.proxy_attributes] == [("without", "with")]


@pytest.mark.usefixtures("reduced_search")
def test_find_detects_blur_and_writes_its_scores_in_input_order(tmp_path, converted_backbone):
    rows = np.arange(12 * 13)
    is_blurred = (rows % 2) ^ (rows % 13 == 0)
    table, output_path = write_table(tmp_path, add_blur, is_blurred), tmp_path / "scores.csv"
    result = run_cli("find", table, "--size", demo.SIZE, "--json", "--out", output_path)
    (shortcut,) = [s for s in json.loads(result.stdout)["shortcuts"] if s["countered"]]
    assert shortcut["finder"] == "pixel_traits"
    assert shortcut["strength_interval"][0] < 11 / 13 < shortcut["strength_interval"][1]
    scores = pd.read_csv(output_path)
    assert scores.path.tolist() == pd.read_csv(table).path.tolist()
    assert abs(np.corrcoef(scores.shortcut_1_score > 0, is_blurred)[0, 1]) > 0.97


@pytest.mark.usefixtures("reduced_search")
def test_an_unused_column_names_a_shortcut_and_a_bias_column_is_not_read(demo_models):
    source = demo.read_source(SILENT)
    frame = pd.DataFrame([row.cells for row in source.rows], columns=source.columns)
    frame = frame.assign(path=[row.path for row in source.rows], batch=frame.index % 5)[::3]
    options = {"target": "shape", "biases": ["colour"], "size": demo.SIZE}
    result = trainer.find_shortcuts(frame.rename(columns={"background": "site"}), **options)
    by_name = {shortcut.name: shortcut for shortcut in result.shortcuts}
    site = by_name["site (Background)"]
    assert (site.countered, site.side_names) == (True, ("dots", "stripes"))
    assert not {"colour", "batch"} & set(by_name)
    assert result.table[f"shortcut_{site.number}"].equals(frame.background)
