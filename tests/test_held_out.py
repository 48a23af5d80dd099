"""`evaluate`, `audit`, `find` and `stress` measure the same held-out images, by the same groups."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, run_cli
from onnx_classifiers import COLOUR_OPTIONS, SHAPE_OPTIONS, write_colour_classifier
from pages import train_on_stamps
from PIL import Image

import trainer
from trainer.encoders.preprocessing import DEFAULT_SIZES
from trainer.models.model import CLASSIFIERS_FILE

COPY_COUNT, ORIGINAL_COUNT = 6, 10


def write_texture(path, seed, is_red):
    """Write a smooth random texture, which resembles that of no other `seed`."""
    pixels = np.random.default_rng(seed).integers(0, 160, (12, 12, 3), np.uint8)
    pixels[..., 0 if is_red else 2] += 90
    Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC).save(path)
    return str(path)


@pytest.fixture(scope="module")
def leaky_table(tmp_path_factory):
    """Its test split has JPEG copies of training images, and originals with the wrong label."""
    directory, rows = tmp_path_factory.mktemp("leaky"), []
    for index, split in enumerate(["train"] * 30 + ["val"] * 10 + ["test"] * ORIGINAL_COUNT):
        is_red = index % 2 == 0
        path = write_texture(directory / f"{index}.png", index, is_red ^ (split == "test"))
        rows.append((path, "red" if is_red else "blue", split))
    for index, (path, label, _) in enumerate(rows[:COPY_COUNT]):
        Image.open(path).save(copy_path := directory / f"photo{100 + index}.jpg", quality=85)
        rows.append((str(copy_path), label, "test"))
    frame = pd.DataFrame(rows, columns=["path", "label", "split"])
    frame.to_csv(directory / "data.csv", index=False)
    return directory / "data.csv"


@pytest.fixture(scope="module")
def texture_model(leaky_table, converted_backbone):
    """It is trained on data that does not have the copies."""
    frame = pd.read_csv(leaky_table)[:-COPY_COUNT]
    out = leaky_table.with_name("models")
    return trainer.train(frame, target="label", methods=["vanilla"], out=out, **QUICK)["vanilla"]


@pytest.fixture(scope="module")
def texture_export(texture_model, leaky_table):
    trainer.export(texture_model, path := leaky_table.with_name("export.onnx"))
    return path


def count_leaks(result):
    return sum(issue.count for issue in result.data_issues if issue.kind == "leak")


@pytest.mark.parametrize("model_type", ["onnx", "table"])
def test_audit_excludes_copies_of_the_train_split(model_type, leaky_table, tmp_path):
    model, options = write_colour_classifier(tmp_path / "m.onnx"), COLOUR_OPTIONS
    if model_type == "table":
        frame = pd.read_csv(leaky_table)
        means = np.array([np.mean(Image.open(path), axis=(0, 1)) for path in frame["path"]])
        frame["prediction"] = np.where(means[:, 0] > means[:, 2], "red", "blue")
        frame[["path", "prediction"]].to_csv(model := tmp_path / "p.csv", index=False)
        options = {}
    with pytest.warns(UserWarning, match="6 of 16 images are training images"):
        metrics = trainer.audit(model, leaky_table, **options)
    assert (metrics.count, metrics.accuracy) == (ORIGINAL_COUNT, 0)
    assert count_leaks(metrics) == COPY_COUNT


def test_evaluate_excludes_copies_without_the_training_data(texture_model, leaky_table):
    frame = pd.read_csv(leaky_table).query("split == 'test'").drop(columns="split")
    metrics = trainer.evaluate(texture_model, frame)
    assert (metrics.count, count_leaks(metrics)) == (ORIGINAL_COUNT, COPY_COUNT)
    with pytest.raises(trainer.EvenhandError, match="6 of 6 images are training images"):
        trainer.evaluate(texture_model, frame[-COPY_COUNT:])


def test_audit_excludes_the_training_images_of_an_export(
    texture_model, texture_export, leaky_table, tmp_path
):
    pd.read_csv(leaky_table).drop(columns="split").to_csv(table := tmp_path / "d.csv", index=False)
    metrics = trainer.audit(texture_export, table)
    assert (metrics.count, count_leaks(metrics)) == (ORIGINAL_COUNT, COPY_COUNT)
    assert metrics.accuracy == texture_model.card.metrics.accuracy


def test_find_reports_held_out_accuracy(texture_model, leaky_table):
    accuracy = trainer.find_shortcuts(leaky_table, model=texture_model).accuracy
    assert accuracy.pictures == ORIGINAL_COUNT
    assert accuracy.share == texture_model.card.metrics.accuracy < 0.5


def test_predictions_for_the_train_split_alone_are_reported(leaky_table, tmp_path):
    frame = pd.read_csv(leaky_table).query("split == 'train'")
    frame.assign(pred=frame["label"])[["path", "pred"]].to_csv(tmp_path / "p.csv", index=False)
    with pytest.warns(UserWarning, match="30 of 30 predictions are for the train split"):
        trainer.audit(tmp_path / "p.csv", leaky_table)


def test_stress_samples_only_held_out_images(shapes, converted_backbone, tmp_path, monkeypatch):
    monkeypatch.setitem(DEFAULT_SIZES, "whole", QUICK["size"])  # The size of the search.
    model = write_colour_classifier(tmp_path / "m.onnx")
    result = trainer.stress(model, shapes, **SHAPE_OPTIONS, target="shape", screen=False)
    assert {item.pictures for item in result.edits if not item.shortcut} == {32}


@pytest.fixture(scope="module")
def stamped_task(shared, converted_backbone):
    return train_on_stamps(shared)


def test_evaluate_groups_by_the_findings_as_train_does(stamped_task):
    table, models = stamped_task
    frame = pd.read_csv(table)[:20]
    frame["is_stamped"] = (frame.index % 2 == 1) ^ (frame.index % 13 == 0)
    for model in models.values():
        predicted = [record["label"] for record in trainer.predict(model, list(frame["path"]))]
        is_correct = frame["label"] == predicted
        expected = is_correct.groupby([frame["label"], frame["is_stamped"]]).mean().min()
        metrics = trainer.evaluate(model, table)
        assert sorted(group.count for group in metrics.groups) == [1, 1, 9, 9]
        assert metrics.worst_group_accuracy == model.card.metrics.worst_group_accuracy == expected


def test_evaluate_titles_inferred_groups_as_inferred(stamped_task, tmp_path):
    table, models = stamped_task
    command = ["evaluate", models["echo-pd"].folder]
    assert run_cli(*command, table).stdout.startswith("inferred group ")
    frame = pd.read_csv(table)
    frame.assign(site=frame.index % 3).to_csv(tmp_path / "sites.csv", index=False)
    assert run_cli(*command, tmp_path / "sites.csv", "--bias=site").stdout.startswith("group ")


def test_images_that_cannot_be_grouped_miss_the_limit(stamped_task, shapes, tmp_path):
    table, models = stamped_task
    trainer.export(models["echo-pd"], export := tmp_path / "m.onnx")
    directory = shutil.copytree(models["echo-pd"].folder, tmp_path / "model")
    (directory / CLASSIFIERS_FILE).unlink()
    commands = [
        ["evaluate", directory, shapes, "--target=shape"],
        ["audit", export, table],
    ]
    for command in commands:
        result = run_cli(*command, "--min-worst-group=0.01")
        assert result.returncode == 3 and "cannot be sorted into the groups" in result.stderr
        assert result.stdout.startswith("class ")


def test_classes_are_the_groups_if_the_search_found_nothing(tiny_encoder, tmp_path):
    rows = [(write_texture(tmp_path / f"{i}.png", i, False), i % 2) for i in range(120)]
    pd.DataFrame(rows, columns=["path", "label"]).to_csv(table := tmp_path / "d.csv", index=False)
    options = {"methods": ["echo-pd"], "backbone": tiny_encoder, "settings": QUICK["settings"]}
    model = trainer.train(table, **options, out=tmp_path / "out")["echo-pd"]
    assert model.card.search.was_possible and not model.card.mitigated_shortcuts
    trainer.export(model, export := tmp_path / "m.onnx")
    for metrics in (trainer.evaluate(model, table), trainer.audit(export, table)):
        assert metrics.worst_group_accuracy == min(group.accuracy for group in metrics.groups)
