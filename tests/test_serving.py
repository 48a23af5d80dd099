import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import QUICK, draw_two_faces, load_portrait, read_csv, write_csv
from PIL import Image
from scipy.special import expit

import trainer
from trainer.encoders import runtime
from trainer.models import prediction
from trainer.models.head import compute_scores
from trainer.training import export
from trainer.utils.errors import EvenhandError


def make_linear_head():
    """The second class's logit is x + 4(p − 0.5), and the proxies are 0 and 1."""
    arrays = {
        "weight": [[0, 1]],
        "bias": [0, -2],
        "proxy_weight": [[0, 4]],
        "proxies.0": [[0], [1]],
    }
    return export.build_onnx_head({name: np.float32(array) for name, array in arrays.items()}, 2)


def test_counter_p_matches_the_analytic_value():
    embeddings = np.array([[0.0], [3.0], [1.0]])
    labels, bias_labels = np.array([0, 1, 1]), np.array([[0], [1], [-1]])
    scores = compute_scores(make_linear_head(), embeddings, labels, bias_labels)
    assert scores.probabilities[:, 1] == pytest.approx(expit(embeddings[:, 0]))
    assert scores.swap_shifts[:2, 0] == pytest.approx([expit(2) - expit(-2), expit(5) - expit(1)])
    assert scores.swap_flips[:2, 0].tolist() == [1, 0]
    assert np.isnan(scores.swap_shifts[2, 0])


def test_interpolation_runs_from_the_intervention_to_a_proxy():
    head = make_linear_head()
    probabilities = [
        head.predict_probabilities(np.zeros((1, 1)), head.interpolate_proxies([setting]))[0, 1]
        for setting in ((1, 0), (1, 0.5), (0, 1))
    ]
    assert probabilities == pytest.approx([0.5, expit(1), expit(-2)])


def test_swaps_need_no_backbone_pass(shape_models, shapes, monkeypatch):
    model = shape_models["active-pd"]
    pixels = trainer.prepare(shapes.parent / "images/1.png", framing="whole", size=56)
    (embeddings,) = model.encoder.encode(pixels[None])
    monkeypatch.delattr(runtime, "encode")
    swaps = prediction.compute_swaps(model, embeddings)
    assert len({tuple(swap.proxy.values()) for swap in swaps}) == 4
    disc = {tuple(swap.proxy.values()): swap.probabilities["disc"] for swap in swaps}
    assert disc["stripes", "orange"] > disc["dots", "blue"]


@pytest.mark.parametrize("hidden_units", [0, 8])
def test_export_is_self_contained_and_matches_predict(
    hidden_units, shapes, converted_backbone, tmp_path
):
    settings = QUICK["settings"] | {"hidden_units": hidden_units}
    options = {"target": "shape", "biases": ["colour"], "methods": ["active-pd"], "size": 56}
    model = trainer.train(shapes, **options, settings=settings, out=tmp_path / "out")["active-pd"]
    file = tmp_path / "exported" / "model.onnx"
    trainer.export(model, file)
    assert list(file.parent.iterdir()) == [file]

    onnx.checker.check_model(file, full_check=True)
    graph = onnx.load(file).graph
    (intervention,) = (tensor for tensor in graph.initializer if tensor.name == "intervention")
    assert (onnx.numpy_helper.to_array(intervention) == 0.5).all()
    assert any("intervention" in node.input for node in graph.node)
    assert [value.name for value in graph.input] == ["image"]
    assert sys.prefix.encode() not in file.read_bytes()

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape[1:] == [56, 56, 3]
    assert session.get_outputs()[0].name == "probabilities"
    paths = [shapes.parent / f"images/{index}.png" for index in (1, 60, 140)]
    pixels = np.stack([Image.open(path).resize((56, 56)) for path in paths])
    served = [list(record["probabilities"].values()) for record in trainer.predict(model, paths)]
    assert session.run(None, {"image": pixels})[0] == pytest.approx(np.array(served), abs=1e-4)
    with pytest.raises(EvenhandError, match="already exists"):
        trainer.export(model, file)


def test_export_that_differs_from_pytorch_is_not_published(
    shapes, converted_backbone, tmp_path, monkeypatch
):
    build_head = export.build_onnx_head

    def build_corrupt_head(checkpoint, class_count):
        reversed_weight = checkpoint["proxy_weight"][::-1].copy()
        return build_head(checkpoint | {"proxy_weight": reversed_weight}, class_count)

    monkeypatch.setattr(export, "build_onnx_head", build_corrupt_head)
    options = QUICK | {"target": "shape", "biases": ["colour"], "methods": ["active-pd"]}
    with pytest.raises(EvenhandError, match="differs from PyTorch"):
        trainer.train(shapes, **options, out=tmp_path / "out")
    assert not (tmp_path / "out" / "active-pd").exists()


def test_serving_and_the_dashboard_import_no_torch(shape_models, shapes, tmp_path):
    model = shape_models["active-pd"].folder
    app = Path(trainer.__file__).parents[1] / "streamlit_app/app.py"
    script = f"""
import sys, trainer
trainer.predict({str(model)!r}, {str(shapes.parent / "images/1.png")!r})
trainer.evaluate({str(model)!r}, {str(shapes)!r})
trainer.export({str(model)!r}, {str(tmp_path / "model.onnx")!r})
assert "streamlit" not in sys.modules
from streamlit.testing.v1 import AppTest
from streamlit import config
config.set_option("server.address", "127.0.0.1")
page = AppTest.from_file({str(app)!r}, default_timeout=120).run()
assert not page.exception and page.metric
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("has_driver", [True, False])
def test_cuda_is_requested_if_a_driver_exists(has_driver, monkeypatch):
    monkeypatch.setattr(runtime, "_has_cuda_driver", lambda: has_driver)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda model, options, providers: providers
    )
    assert ("CUDA" in str(runtime.open_session(b"", prefer_cuda=True)[0])) == has_driver


def dump_metrics(metrics):
    return metrics.model_dump(exclude={"data_issues"})


def test_evaluate_reproduces_the_card_metrics(shape_models, shapes):
    for model in shape_models.values():
        assert dump_metrics(trainer.evaluate(model, shapes)) == dump_metrics(model.card.metrics)


@pytest.mark.parametrize("split", ["", "train"])
def test_evaluate_excludes_training_images(split, shapes, converted_backbone, tmp_path):
    rows = [(shapes.parent / row[0], row[1], row[3], split) for row in read_csv(shapes)[1:]]
    table = write_csv(tmp_path / "unsplit.csv", [("path", "shape", "colour", "split"), *rows])
    options = {"target": "shape", "biases": ["colour"], "skew": 0.9, "methods": ["vanilla"]}
    model = trainer.train(table, **options, out=tmp_path / "out", **QUICK)["vanilla"]
    assert dump_metrics(trainer.evaluate(model, table)) == dump_metrics(model.card.metrics)


def test_evaluate_matches_values_by_name_and_allows_a_missing_bias(shape_models, shapes, tmp_path):
    model = shape_models["active-pd"]
    rows = [
        (shapes.parent / path, shape.upper(), colour)
        for path, shape, _, colour, split in read_csv(shapes)
        if (shape, split) == ("square", "test")
    ]
    table = write_csv(tmp_path / "squares.csv", [("file", "Shape", "Colour"), *rows])
    metrics = trainer.evaluate(model, table)
    assert [group.count for group in metrics.groups] == [0, 0, 8, 8]
    assert metrics.accuracy == np.mean([group.accuracy for group in model.card.metrics.groups[4:]])
    table = write_csv(tmp_path / "star.csv", [("file", "shape"), (rows[0][0], "star")])
    with pytest.raises(EvenhandError, match="'star', which the model does not know"):
        trainer.evaluate(model, table)


def test_newer_or_corrupt_card_is_rejected(shape_models, tmp_path):
    card = shutil.copytree(shape_models["vanilla"].folder, tmp_path / "model") / "card.json"
    fields = json.loads(card.read_text())
    for content, message in (
        (json.dumps({"format_version": 99}), "card.json has format version 99"),
        (json.dumps(fields | {"seed": "x"}), "card.json is damaged: seed"),
        ("{", "card.json is damaged"),
    ):
        card.write_text(content)
        with pytest.raises(EvenhandError, match=message):
            trainer.load_model(card.parent)


def test_face_model_uses_the_largest_face_and_requires_one(converted_backbone, tmp_path):
    images = [load_portrait(), draw_two_faces(), Image.new("RGB", (178, 218), "tan")]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    single, multiple, blank = trainer.predict("smiling/active-pd", tmp_path)
    assert (single["name"], single["faces"], multiple["faces"]) == ("Smiling", 1, 2)
    assert multiple["probabilities"] == pytest.approx(single["probabilities"], abs=0.1)
    assert blank == {"path": str(tmp_path / "2.png"), "error": "No face was found."}
