"""The report, heat maps, and the export script on shipped models."""

import html
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from helpers import QUICK, draw_two_faces, load_portrait, read_csv, write_csv
from PIL import Image
from tiny_encoder import write_encoder

import trainer
from trainer.cli import main
from trainer.models import heat_maps
from trainer.models.script import render_script
from trainer.utils.errors import EvenhandError


def write_photos(directory):
    """Write a large rotated image, a transparent one and one with two faces."""
    exif = Image.Exif()
    exif[0x0112] = 6
    large = load_portrait().resize((2400, 2000)).rotate(90, expand=True)
    large.save(directory / "large.jpg", exif=exif)
    transparent = load_portrait().convert("RGBA")
    transparent.paste((0, 0, 0, 0), (0, 300, 512, 512))
    transparent.save(directory / "transparent.png")
    draw_two_faces().save(directory / "two.jpg")
    return [directory / name for name in ("large.jpg", "transparent.png", "two.jpg")]


@pytest.mark.parametrize(
    ("name", "threshold"), [("cars/echo-pd", None), ("smiling/echoes", 0.9999)]
)
def test_the_script_matches_predict(name, threshold, converted_backbone, tmp_path):
    model, paths = trainer.load_model(name), write_photos(tmp_path)
    trainer.export(model, tmp_path / "it's.onnx", threshold=threshold)
    (tmp_path / "classify.py").write_text(render_script("it's.onnx"))
    (tmp_path / "broken.jpg").write_text("words")
    Image.new("RGB", (200, 200), "grey").save(tmp_path / "wall.png")
    is_face_model = model.card.preprocessing.framing == "face"
    unusable = ["broken.jpg", "wall.png"] if is_face_model else ["broken.jpg"]
    process = subprocess.run(
        [sys.executable, "classify.py", *unusable, *(path.name for path in paths)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (process.returncode, re.findall(r"^(\w+\.\w+): ", process.stderr, re.M)) == (1, unusable)
    for line, record in zip(
        process.stdout.splitlines(), trainer.predict(model, paths), strict=True
    ):
        _, label, probabilities = line.split("\t")
        expected = dict(zip(model.card.target.names, record["probabilities"].values(), strict=True))
        assert json.loads(probabilities) == pytest.approx(expected, abs=1e-3)
        assert record.get("unfamiliar", False) == (threshold is None)
        assert label == ("Not smiling" if threshold else "Unlike its training images")
        assert record["label"] == "1" or not threshold
    source = (tmp_path / "classify.py").read_text()
    assert source.index('["ORT_DISABLE_TELEMETRY"] = "1"') < source.index("import onnxruntime")


def test_the_report_is_self_contained_and_embeds_images_only_on_request(
    demo_models, shapes, tmp_path
):
    trainer.report(demo_models, tmp_path / "plain.html")
    trainer.report(demo_models["echo-pd"].folder, tmp_path / "pictures.html", pictures=True)
    plain, full = ((tmp_path / f"{n}.html").read_text("utf-8") for n in ("plain", "pictures"))
    assert set(re.findall(r'(?:src|href)="([^;"]*)', plain)) == {"data:image/svg+xml"}
    assert full.count("data:image/jpeg") == 2 * 4 * 8
    worst = demo_models["vanilla"].card.metrics.worst_group_accuracy
    for text in (f"{worst:.1%}", ": better than vanilla", "Shortcut 2 (inferred)", "Limits"):
        assert text in plain
        assert text in full
    headings = ["Findings", "Models", "What to do next", "What is still unknown"]
    assert [h for h in re.findall("<h2>(.*)</h2>", plain) if h in headings] == headings
    opening = full.partition("<h2>")[0]
    assert "Not safe for ordinary training" in opening
    assert len(re.findall(r"<figcaption>[^</]+\.png</figcaption>", opening)) == 4 * 8
    assert ".png" not in plain
    for text in ("made without images", "learned from 1,204 images", "Not checked: "):
        assert text in plain
    assert str(demo_models["vanilla"].folder.parent) not in plain
    with pytest.raises(EvenhandError, match="does not hold the images"):
        trainer.report(demo_models, tmp_path / "other.html", pictures=shapes)


def test_the_report_escapes_text_and_its_command_makes_the_same_model(
    shapes, converted_backbone, tmp_path
):
    markup = "<script>$(x)'"
    header, *rows = read_csv(shapes)
    rows = [(shapes.parent / r[0], r[1].replace("disc", markup), *r[2:]) for r in rows]
    table = write_csv(tmp_path / "t.csv", [("path", markup, *header[2:]), *rows])
    options = {"target": markup, "biases": ["colour"], "methods": ["active-pd"], "seed": 3}
    options |= {"size": QUICK["size"], "settings": QUICK["settings"] | {"edit_weight": 0}}
    models = trainer.train(table, **options, fraction=0.9, out=tmp_path / "first")
    trainer.report(models, tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<script" not in page
    (command,) = re.findall("<pre>(.*)</pre>", page)
    arguments = shlex.split(html.unescape(command))[1:]
    arguments[arguments.index("DATA")] = str(table)
    assert main([*arguments, "--out", str(tmp_path / "again")]) == 0
    assert trainer.load_model(tmp_path / "again/active-pd").card == models["active-pd"].card


@pytest.mark.parametrize(
    "options",
    [
        {"biases": [], "methods": ["echo-pd"], "rejected": [2]},
        {"methods": ["vanilla"], "settings": {"weight_decay": 0.1}, "id_column": ""},
        {"methods": ["active-pd"], "settings": {"hidden_units": 0}, "name": "a b", "terms": "-x"},
        {
            "methods": ["lff", "echoes"],
            "settings": {"alpha": 0.3},
            "skew": 0.9,
            "equal_classes": True,
            "fraction": 0.2,
            "backbone": "encoder.onnx",
        },
    ],
    ids=range(4),
)
def test_the_report_s_commands_reproduce_the_models(options, demo_models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_encoder("encoder.onnx")
    options["settings"] = options.get("settings", {}) | {"epochs": 1, "steps_per_epoch": 10}
    models = trainer.train("demo", **options, out=tmp_path / "first")
    trainer.report(models, tmp_path / "r.html")
    commands = re.findall("<pre>(.*)</pre>", (tmp_path / "r.html").read_text("utf-8"))
    for command, (name, model) in zip(commands, models.items(), strict=True):
        assert "--tune" not in command
        arguments = shlex.split(html.unescape(command))[1:]
        assert main([*arguments, "--out", str(tmp_path / "again")]) == 0
        retrained = trainer.load_model(tmp_path / "again" / name)
        assert (retrained.card, retrained.head.graph) == (model.card, model.head.graph)


class TopLeftModel:
    """Its second class's log-odds are the brightness of the top left pixel."""

    head = encoder = property(lambda self: self)
    threshold = None

    def encode(self, pixels):
        return pixels[:, 0, 0, :1] / 100

    def predict_probabilities(self, embeddings):
        return np.hstack([np.ones_like(embeddings), np.exp(embeddings)]) / (1 + np.exp(embeddings))


def test_a_heat_map_highlights_the_pixels_that_the_model_uses():
    model, white = TopLeftModel(), np.full((70, 70, 3), 255, np.uint8)
    embeddings = heat_maps.embed_occlusions(model, white)
    heat_map = heat_maps.compute_heat_map(model, embeddings)
    # One mask, of gray 124, hides that pixel. Its four cells are in 1, 2, 2 and 4 masks.
    expected = np.zeros((7, 7))
    expected[:2, :2] = (2.55 - 1.24) * np.array([[1, 1 / 2], [1 / 2, 1 / 4]])
    assert heat_map == pytest.approx(expected, abs=1e-6)
    model.threshold = 0.99  # It now predicts the first class, whose log-odds that pixel lowers.
    assert heat_maps.compute_heat_map(model, embeddings) == pytest.approx(-heat_map)
    overlay = heat_maps.draw_heat_map(white, heat_map)
    assert overlay[0, 0, 0] > overlay[0, 0, 2] + 100
    assert len(set(overlay[-1, -1])) == 1
