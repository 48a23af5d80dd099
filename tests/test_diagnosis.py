"""A model's reliance on shortcuts, its failure groups, and the stress test."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import load_test_dataset, run_cli
from hypothesis import given
from hypothesis import strategies as st
from onnx_classifiers import INPUT_OPTIONS, SHAPE_OPTIONS, write_stamp_classifier
from pages import train_on_stamps
from PIL import Image
from stamps import COUNT

import trainer
from trainer.audits.failure_groups import Partition, find_failure_groups
from trainer.audits.held_out import HeldOutMask
from trainer.audits.onnx_model import InputFormat, OnnxPredictor
from trainer.audits.predictor import Predictions
from trainer.audits.reliance import compute_stratified_drop
from trainer.data.sources import demo
from trainer.encoders.preprocessing import DEFAULT_SIZES, Preprocessing
from trainer.metrics.groups import Attribute, rank_within_groups
from trainer.models import search_result
from trainer.shortcuts import interventions, model_specific, search
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import SILENT

ROWS = np.arange(COUNT)
LABELS = np.where(ROWS % 2, "square", "disc")
IS_STAMPED = (ROWS % 2 == 1) ^ (ROWS % 13 == 0)
IS_NOISY = np.random.default_rng(0).random(COUNT) < 0.15
NOISY_LABELS = np.where((ROWS % 2 == 1) ^ IS_NOISY, "square", "disc")
INPUT_FLAGS = ["--resize=stretch", "--normalise=0..1", "--classes", "disc", "square"]
STAMP_NAME = "Mark at the top right"


@pytest.fixture(scope="module")
def stamped_task(shared, converted_backbone):
    return train_on_stamps(shared)


@pytest.fixture(scope="module")
def data(stamped_task):
    return stamped_task[0]


@pytest.fixture
def stamp_model(tmp_path, monkeypatch):
    # With an ONNX model, `size` is the model's, and the search would upscale these small images.
    monkeypatch.setitem(DEFAULT_SIZES, "whole", demo.SIZE)
    return write_stamp_classifier(tmp_path / "m.onnx")


def diagnose_predictions(data, predicted, directory):
    """Run `find_shortcuts` on a table of `predicted`, which omits the rows that are None."""
    table = pd.read_csv(data)[["path"]].assign(prediction=predicted)
    table.dropna().to_csv(directory / "predictions.csv", index=False)
    return trainer.find_shortcuts(
        data, search_size=demo.SIZE, predictions=directory / "predictions.csv"
    )


def test_find_detects_an_onnx_model_that_relies_on_the_stamp(data, stamp_model, tmp_path):
    report, table = tmp_path / "r.html", tmp_path / "t.csv"
    flags = [f"--model={stamp_model}", f"--report={report}", f"--out={table}", "--json"]
    process = run_cli("find", data, *flags, *INPUT_FLAGS, "--max-reliance=1")
    assert process.returncode == 0
    result = json.loads(process.stdout)
    (stamp,) = result["shortcuts"]
    reliance = stamp["reliance"]
    assert (stamp["name"], reliance["edited_pictures"]) == (STAMP_NAME, 64)
    assert reliance["with_it"]["share"] > 0.95 and reliance["against_it"]["share"] < 0.1
    assert result["accuracy"]["share"] == 18 / 20, "Test rows 0 and 13 conflict with the stamp."
    assert result["accuracy"]["is_held_out"] and not reliance["with_it"]["is_held_out"]
    assert list(pd.read_csv(table)["prediction"] == "square") == list(IS_STAMPED)
    html = report.read_text(encoding="utf-8")
    assert "the model leans on it" in html and "Wrong: square" in html
    assert "on 20 held-out images" in html and "training images included" in html


@pytest.mark.usefixtures("reduced_search")
def test_random_errors_show_no_reliance_on_unsplit_data(data, tmp_path):
    pd.read_csv(data).drop(columns="split").to_csv(tmp_path / "unsplit.csv", index=False)
    result = diagnose_predictions(tmp_path / "unsplit.csv", NOISY_LABELS, tmp_path)
    assert (result.shortcuts, result.failure_groups, len(result.other_shortcuts)) == ([], [], 1)
    assert result.verdict == "The model shows no reliance on what the data offers."
    assert result.accuracy.is_held_out is None, "Nothing identifies the training images."


def test_predictions_that_follow_the_stamp_show_reliance(data, quick_diagnosis, tmp_path):
    result = diagnose_predictions(data, np.where(IS_STAMPED, "square", "disc"), tmp_path)
    (stamp,) = result.shortcuts
    assert (stamp.name, stamp.reliance.drop) == (STAMP_NAME, pytest.approx(1))
    assert f"{STAMP_NAME}: reliance 100.0%" in repr(result)


@pytest.mark.parametrize(
    ("predicted", "expected"),
    [
        # The test split has two conflicting images, so this null result is on training images.
        (NOISY_LABELS, "It cannot be told"),
        (np.where((ROWS % 13 == 0) | IS_NOISY, None, LABELS), "It cannot be told"),
        (LABELS[::-1], "Check the order of its classes"),
    ],
    ids=["few held out", "no conflicting image", "swapped classes"],
)
def test_verdict_reports_weak_evidence(predicted, expected, data, quick_diagnosis, tmp_path):
    result = diagnose_predictions(data, predicted, tmp_path)
    assert result.verdict.startswith(expected) or expected in " ".join(result.cautions)
    assert list(result.table["prediction"].isna()) == list(pd.isna(predicted))


@pytest.mark.usefixtures("reduced_search")
def test_perfect_accuracy_on_unsplit_data_has_a_caution(data, quick_diagnosis, tmp_path):
    pd.read_csv(data).drop(columns="split").to_csv(tmp_path / "unsplit.csv", index=False)
    result = diagnose_predictions(tmp_path / "unsplit.csv", LABELS, tmp_path)
    assert "images that it has not seen" in result.verdict


def test_a_model_specific_finding_follows_the_others(data, tmp_path, monkeypatch):
    def list_stamp_twice(data, findings):
        return search.evaluate_candidates(data, data.candidates)[:1] * 2

    monkeypatch.setattr(model_specific, "list_model_specific_candidates", list_stamp_twice)
    result = diagnose_predictions(data, np.where(IS_STAMPED, "square", "disc"), tmp_path)
    summaries = [(item.number, item.is_model_specific) for item in result.shortcuts]
    assert summaries == [(1, False), (2, True), (3, True)]
    assert result.reliances[1] == result.reliances[2] == result.reliances[3]


def test_failure_group_is_found_without_skew(data, tmp_path):
    is_wrong = (ROWS % 2 == 0) & (ROWS >> 1 & 1 == 1)  # Discs on dots, which is half of the discs.
    result = diagnose_predictions(data, np.where(is_wrong, "square", LABELS), tmp_path)
    group, members = result.failure_groups[0], result.table["failure_group_1"]
    assert group.label == "disc" and group.accuracy.share < 0.1
    assert is_wrong[members].mean() > 0.9 and members.sum() == group.size > 20


def test_random_errors_give_no_failure_group_even_in_a_harder_class():
    rng, false_positive_count = np.random.default_rng(0), 0
    classes = Attribute(name="label", values=("a", "b"), names=("a", "b"))
    held_out = HeldOutMask(np.ones(600, bool), True)
    for _ in range(60):
        labels = rng.integers(0, 2, 600)
        is_wrong = rng.random(600) < np.array([0.05, 0.4])[labels]
        partitions = [Partition(rng.integers(0, 12, 600)) for _ in range(30)] + [Partition(labels)]
        outputs = Predictions.from_outputs(labels, labels ^ is_wrong)
        false_positive_count += bool(find_failure_groups(partitions, outputs, held_out, classes))
    assert false_positive_count <= 1


def test_drop_is_computed_within_strata():
    # Pooled, the conflicting rows have a lower mean. Within each stratum, the means are equal.
    values = np.repeat([1.0, 0.0], 10)
    is_conflicting = np.repeat([False, True, False, True], [9, 1, 1, 9])
    assert compute_stratified_drop(values, is_conflicting, np.repeat([0, 1], 10))[0] == 0


def test_drop_interval_covers_the_true_value():
    rng, covered_count = np.random.default_rng(0), 0
    is_conflicting, strata = np.tile(np.arange(200) < 15, 2), np.repeat([0, 1], 200)
    for _ in range(200):
        values = rng.random(400) < np.array([0.9, 0.7])[strata] - 0.3 * is_conflicting
        low, high = compute_stratified_drop(values.astype(float), is_conflicting, strata)[1]
        covered_count += low <= 0.3 <= high
    assert covered_count >= 180


@given(st.lists(st.integers(0, 4), min_size=1))
def test_rank_counts_the_earlier_rows_of_a_group(groups):
    expected = [groups[:index].count(group) for index, group in enumerate(groups)]
    assert rank_within_groups(np.array(groups)).tolist() == expected


def test_box_in_the_padded_square_maps_to_image_coordinates():
    preprocessing, image = Preprocessing(framing="whole", size=100), Image.new("RGB", (400, 200))
    box = preprocessing.map_box_to_image(image, np.array([0.5, 0.2, 0.75, 0.5]))
    assert box == pytest.approx([0.5, 0, 0.75, 0.5])


def test_stress_pastes_the_stamp(data, stamp_model, tmp_path):
    result = trainer.stress(stamp_model, data, **SHAPE_OPTIONS, report=tmp_path / "r.html")
    worst, by_name = result.edits[0], {item.name: item for item in result.edits}
    assert worst.sentence == f"Adding “{STAMP_NAME}” turns 100% of “disc” into “square” (96 of 96)."
    assert (len(by_name), by_name["warm"].flipped, by_name["warm"].pictures) == (22, 0, 24)
    assert by_name["warm"].sentence.endswith("changes none of 24 answers.")
    example = result.get_examples(worst)[0]
    changed = np.argwhere((np.asarray(example.before) != np.asarray(example.after)).any(axis=2))
    assert example.predictions == ("disc", "square")
    assert changed[:, 0].max() < 42 <= changed[:, 1].min(), "Only the top right corner changes."
    assert (tmp_path / "r.html").read_text(encoding="utf-8").count("<img") >= 8


@pytest.mark.parametrize(
    ("gain", "limit", "message"),
    [
        (20, 1, None),
        (20, 0.5, f"Missed: Adding “{STAMP_NAME}” flips 1 of the answers"),
        (0, 0.1, "Missed: The model predicts “square” for 30 of 30"),
    ],
    ids=["met", "exceeded", "constant model"],
)
def test_stress_enforces_the_flip_limit(gain, limit, message, data, stamp_model):
    write_stamp_classifier(stamp_model, gain)
    flags = ["--pictures=30", f"--max-flips={limit}", "--json", *INPUT_FLAGS]
    result = run_cli("stress", stamp_model, data, *flags)
    assert {item["pictures"] for item in json.loads(result.stdout)["edits"]} == {30}
    assert result.returncode == (3 if message else 0)
    assert message in result.stderr if message else "Missed" not in result.stderr


def test_artifact_that_applies_to_no_image_misses_the_flip_limit(data, stamp_model, monkeypatch):
    make_intervention = interventions.make_finding_intervention

    def make_inapplicable(*arguments):
        return make_intervention(*arguments)._replace(applies_to=np.zeros(COUNT, bool))

    monkeypatch.setattr(search_result, "make_finding_intervention", make_inapplicable)
    result = trainer.stress(stamp_model, data, **SHAPE_OPTIONS, pictures=30)
    assert result.find_missed_limits(1) == [f"Adding “{STAMP_NAME}” applies to only 0 images."]


def test_stress_separates_vanilla_from_the_debiased_model(stamped_task, monkeypatch):
    data, models = stamped_task
    monkeypatch.setattr("trainer.audits.stress.TRANSFORMS", {})  # Only the stamp is compared.
    flip_counts = {
        name: trainer.stress(model, data, pictures=12).edits[0].flipped
        for name, model in models.items()
    }
    # Nearly half of the sample is squares, which the stamp cannot flip.
    assert flip_counts["vanilla"] >= 4 and flip_counts["echo-pd"] <= flip_counts["vanilla"] / 3


def test_stress_accepts_a_few_unlabelled_images(data, stamp_model, tmp_path):
    (tmp_path / "unlabelled").mkdir()
    for index in (2, 4, 6):
        shutil.copy(data.with_name(f"{index}.png"), tmp_path / "unlabelled")
    result = trainer.stress(stamp_model, tmp_path / "unlabelled", **SHAPE_OPTIONS)
    assert result.verdict.startswith("A black frame turns 100% of “disc” into “square” (3 of 3).")
    assert result.find_missed_limits(1) == ["3 images are too few: a flip rate needs 30."]
    assert "No mark was looked for" in result.not_tested


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (INPUT_OPTIONS, "List the classes"),
        (SHAPE_OPTIONS | {"classes": ["disc", "oval"]}, "the list lacks"),
        (SHAPE_OPTIONS | {"predictions": "p.csv"}, "not both"),
        (SHAPE_OPTIONS | {"resize": None}, "how images are resized"),
    ],
)
def test_incompatible_model_is_rejected(options, cause, data, stamp_model):
    with pytest.raises(EvenhandError, match=cause):
        trainer.find_shortcuts(data, model=stamp_model, **options)


@pytest.mark.usefixtures("reduced_search")
def test_column_that_matches_the_stamp_keeps_its_counterfactuals(data):
    frame = pd.read_csv(data).assign(site=np.where(IS_STAMPED, "north", "south"))
    result = trainer.find_shortcuts(frame, target="label", size=demo.SIZE)
    site = result.shortcuts[0]
    assert (site.name, site.side_names) == (f"site ({STAMP_NAME})", ("north", "south"))
    assert site.edited_pictures and list(result.table["shortcut_1"]) == list(frame["site"])


def test_logit_between_0_and_1_is_not_read_as_a_probability(shapes, stamp_model, monkeypatch):
    logits = iter([-3.0, 0.2])
    monkeypatch.setattr(OnnxPredictor, "run_batch", lambda *_: {"y": np.array([[next(logits)]])})
    predictor = OnnxPredictor(stamp_model, InputFormat(**INPUT_OPTIONS), ["disc", "square"])
    dataset = load_test_dataset(shapes, target="shape")
    predicted = [predictor.predict(dataset, np.arange(1), SILENT).predicted for _ in range(2)]
    assert np.concatenate(predicted).tolist() == [0, 1]


def test_find_measures_the_same_images_as_evaluate(demo_models):
    diagnosis = trainer.find_shortcuts("demo", model=demo_models["vanilla"])
    metrics, reliance = demo_models["vanilla"].card.metrics, diagnosis.reliances[1]
    assert diagnosis.accuracy.share == pytest.approx(metrics.accuracy)
    # The demo's 8 groups have 50 test images each.
    image_count = reliance.with_it.pictures + reliance.against_it.pictures
    assert diagnosis.accuracy.pictures == image_count - reliance.edited_pictures == 400
    assert diagnosis.failure_groups
    assert all(group.accuracy.is_held_out for group in diagnosis.failure_groups)
