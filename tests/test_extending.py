"""A method in an external file, and the accurate preset."""

import os
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from dinov2_reference import compute_reference_features
from helpers import QUICK

import trainer
from trainer.encoders import dinov2, runtime
from trainer.methods import registry
from trainer.utils.errors import EvenhandError

MANUAL = (Path(__file__).parents[1] / "docs" / "training.md").read_text(encoding="utf-8")
(EXAMPLE,) = re.findall(r"```python\n(from torch.*?)```", MANUAL, re.DOTALL)


@pytest.fixture(autouse=True)
def clear_external_methods(monkeypatch):
    monkeypatch.setenv(registry.FILES_VARIABLE, "")


def test_the_documented_method_is_compared_and_retrained_after_an_edit(shapes, home, tmp_path):
    file = tmp_path / "Small_Logits.py"
    options = {"target": "shape", "methods": ["vanilla", str(file)], "seeds": 2, "tune": False}
    graphs = set()
    for source in (EXAMPLE, EXAMPLE.replace("+ penalty", "+ 9 * penalty")):
        file.write_text(source)
        table = trainer.compare(shapes, **options, **QUICK).table
        assert {row["Method"] for row in table} == {"Vanilla", "Spectral decoupling"}
        graphs |= {p.read_bytes() for p in home.glob("results/*/models/*/small-logits/head.onnx")}
    assert len(graphs) == 4


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("vanilla.py", EXAMPLE, "already"),
        ("a.py", "x = 1", "does not assign ABOUT"),
        ("b.py", "ABOUT = About(title=NAME)", "cannot be read: NameError"),
        ("c.py", "def (", "cannot be read"),
        ("d.py", EXAMPLE.split("class ")[0], "one subclass of Method"),
    ],
    ids=range(5),
)
def test_an_invalid_method_file_raises(name, source, cause, shapes, shape_models, tmp_path):
    (tmp_path / name).write_text(source)
    with pytest.raises(EvenhandError, match=cause):
        trainer.train(shapes, target="shape", methods=[str(tmp_path / name)], **QUICK, out=tmp_path)


@pytest.mark.parametrize(
    ("features", "shape"),
    [(dinov2.RICH, (2, 70)), *((dinov2.STANDARD, shape) for shape in ((3, 42), (1, 98), (1, 224)))],
)
def test_the_graph_matches_timm(features, shape, converted_backbone):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, shape[1], 3), np.uint8)
    expected = compute_reference_features(pixels, dinov2.BLOCKS[features])
    session = runtime.get_session(dinov2.prepare_graph(features=features))
    for actual, reference in zip(runtime.run_session(session, pixels, 2), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=2e-3)


def test_an_accurate_model_serves_evaluates_and_exports(shapes, converted_backbone, tmp_path):
    options = {"target": "shape", "methods": ["vanilla"], "preset": "accurate"}
    model = trainer.train(shapes, **options, **QUICK, out=tmp_path / "out")["vanilla"]
    assert model.card.backbone.features == dinov2.RICH
    assert trainer.evaluate(model, shapes) == model.card.metrics
    trainer.export(model, tmp_path / "m.onnx")
    image = shapes.parent / "images/1.png"
    pixels = trainer.prepare(image, framing="whole", size=56)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    probabilities, *_ = session.run(None, {"image": pixels[None]})
    served = trainer.predict(model, image)[0]["probabilities"]
    assert probabilities[0] == pytest.approx([*served.values()], abs=1e-4)


def test_a_method_file_is_registered_only_for_its_call(shapes, shape_models, tmp_path):
    (tmp_path / "custom.py").write_text(EXAMPLE)
    before = dict(os.environ)
    options = {"target": "shape", "methods": [str(tmp_path / "custom.py")], **QUICK}
    models = trainer.train(shapes, **options, out=tmp_path / "out")
    assert os.environ.get(registry.FILES_VARIABLE) == before[registry.FILES_VARIABLE]
    assert "custom" not in registry.list_methods()
    assert str(tmp_path) not in (tmp_path / "out/custom/card.json").read_text(encoding="utf-8")
    (tmp_path / "custom.py").unlink()
    trainer.report(models, tmp_path / "r.html")
    assert "Use Spectral decoupling" in (tmp_path / "r.html").read_text(encoding="utf-8")
