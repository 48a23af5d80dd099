"""A threshold is part of the model as saved."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from helpers import copy_models, load_test_dataset

import trainer
from trainer.cli import main
from trainer.models.assessments import assess_models
from trainer.models.collection import ModelCollection
from trainer.utils import files
from trainer.utils.paths import SHIPPED_MODELS


def test_every_prediction_and_metric_follows_a_saved_threshold(
    shape_models, shapes, tmp_path, capsys
):
    models = copy_models(shape_models, tmp_path)
    model = models["active-pd"]
    test = load_test_dataset(shapes, target="shape", biases=["background", "colour"]).split("test")
    positive = model.scores.probabilities[:, 1]
    threshold = round(float(np.sort(positive)[4:6].mean()), 4)
    expected = (positive > threshold).astype(int)
    changed_rows = np.flatnonzero(expected != (positive > 0.5))
    is_correct = (expected == test.labels).astype(float)
    groups = [
        is_correct[(test.labels == y) & (test.bias_labels == b).all(axis=1)].mean()
        for y, *b in np.ndindex(2, 2, 2)
    ]
    assert groups != [group.accuracy for group in model.card.metrics.groups]

    assert main(["threshold", str(model.folder), str(threshold)]) == 0
    moved = trainer.load_model(shutil.copytree(model.folder, tmp_path / "moved"))
    trainer.export(moved, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    exported = json.loads(session.get_modelmeta().custom_metadata_map["evenhand_card"])["metrics"]
    assert [group["accuracy"] for group in exported["groups"]] == groups
    for metrics in (
        model.card.metrics,
        trainer.evaluate(moved, shapes),
        assess_models(ModelCollection(models))["active-pd"].metrics,
        trainer.audit(tmp_path / "m.onnx", shapes, target="shape", biases=["background", "colour"]),
    ):
        assert [group.accuracy for group in metrics.groups] == groups
        assert metrics.threshold == threshold
    labels = [record["label"] for record in trainer.predict(moved, test.paths)]
    assert labels == [("disc", "square")[index] for index in expected]
    main(["predict", str(moved.folder), str(test.paths[changed_rows[0]])])
    assert "over the threshold of" in capsys.readouterr().out
    trainer.report({"active-pd": moved}, tmp_path / "r.html")
    row = (tmp_path / "r.html").read_text("utf-8").rpartition(f"threshold {threshold:g}<")[2]
    assert f">{is_correct.mean():.1%} (" in row.partition("</tr>")[0]

    trainer.set_threshold(model, None)
    assert model.card == shape_models["active-pd"].card


def test_a_shipped_model_s_threshold_is_stored_in_the_home_directory(home):
    before = files.compute_directory_size(SHIPPED_MODELS)
    recommended = trainer.recommend("smiling").method
    trainer.set_threshold(f"smiling/{recommended}", 0.99)
    assert trainer.load_model(f"smiling/{recommended}").card.metrics.worst_group_accuracy < 0.5
    assert trainer.recommend("smiling").method != recommended
    assert files.compute_directory_size(SHIPPED_MODELS) == before
    with pytest.raises(trainer.EvenhandError, match="between 0 and 1"):
        trainer.set_threshold("smiling/vanilla", 1)
