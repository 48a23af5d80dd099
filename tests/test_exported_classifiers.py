"""ONNX classifiers and prediction tables, as other tools write them."""

import json

import numpy as np
import onnx
import pytest
from helpers import write_csv
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx_classifiers import INPUT_OPTIONS, write_colour_classifier
from pages import click_button, get_visible_text, open_app, set_widget, upload_files
from PIL import Image
from tiny_encoder import write_encoder

import trainer
from trainer.audits.onnx_metadata import read_class_names
from trainer.utils.errors import EvenhandError

COLOURS = {"red": (200, 90, 20), "green": (90, 200, 20), "blue": (20, 90, 200)}


def write_colours(directory, names):
    """Write four images per colour in `names`, of which one is labelled as the next colour."""
    rows = [("path", "label")]
    for index in range(4 * len(names)):
        colour = np.add(COLOURS[names[index % len(names)]], index)
        Image.new("RGB", (8, 8), tuple(colour.tolist())).save(directory / f"{index}.png")
        rows.append((f"{index}.png", names[(index + (index < len(names))) % len(names)]))
    return write_csv(directory / "labels.csv", rows)


def write_model(path, names, outputs=("scores",), metadata=None):
    """Write a classifier of the brightest channel, with the `outputs` that exporters add."""
    weights = 9 * np.eye(3)[:, [list(COLOURS).index(name) for name in names]]
    model = onnx.load(write_colour_classifier(path, weights=weights))
    zip_map = {"domain": "ai.onnx.ml", "inputs": ["softmax"], "op_type": "ZipMap"}
    nodes = [
        helper.make_node("Softmax", ["scores"], ["softmax"]),
        helper.make_node("Neg", ["scores"], ["embedding"]),
        helper.make_node("Concat", ["embedding", "embedding"], ["output_0"], axis=1),
        helper.make_node("ArgMax", ["scores"], ["class"], axis=1, keepdims=0),
        helper.make_node("Cast", ["class"], ["class_index"], to=TensorProto.FLOAT),
        helper.make_node("TopK", ["softmax", "one"], ["confidence", "top"]),
        helper.make_node("TopK", ["softmax", "two"], ["top_scores", "top_classes"]),
        helper.make_node(**zip_map, outputs=["by_name"], classlabels_strings=names),
        helper.make_node(**zip_map, outputs=["by_index"], classlabels_int64s=range(len(names))),
    ]
    model.graph.node.extend(nodes)
    for name, count in {"one": 1, "two": 2}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array([count]), name))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("names", [["red", "blue"], ["red", "green", "blue"]], ids=len)
@pytest.mark.parametrize(
    "outputs",
    [
        "class confidence",
        "confidence class_index",
        "top_scores top_classes",
        "class",
        "embedding scores",
        "output_0 scores",
        "class by_index",
        "by_name",
    ],
)
def test_each_output_convention_gives_the_same_accuracy(outputs, names, tmp_path):
    model = write_model(tmp_path / "m.onnx", names, outputs.split())
    classes = [] if outputs == "by_name" else names
    metrics = trainer.audit(model, write_colours(tmp_path, names), classes=classes, **INPUT_OPTIONS)
    assert metrics.accuracy == pytest.approx(0.75)


@given(st.permutations(["ant", "sea lion", "é", "7"]), st.integers(0, 4))
def test_class_names_are_read_in_each_notation(names, notation):
    key, text = [
        ("names", str(dict(enumerate(names)))),
        ("id2label", json.dumps(dict(reversed(list(enumerate(names)))))),
        ("class_to_idx", json.dumps({name: names.index(name) for name in sorted(names)})),
        ("Classes", json.dumps(names)),
        ("labels", ", ".join(names)),
    ][notation]
    assert read_class_names({"author": "a, b", key: text}) == tuple(names)


def test_metadata_supplies_the_options_and_refuses_contradictions(tmp_path):
    data = write_colours(tmp_path, ["red", "blue"])
    # In BGR order, the first channel is blue.
    metadata = {"names": "['blue', 'red']", "Image.BitmapPixelFormat": "Bgr8"}
    model = write_model(tmp_path / "m.onnx", ["red", "blue"], metadata=metadata)
    assert trainer.audit(model, data, **INPUT_OPTIONS).accuracy == 0.75
    with pytest.raises(EvenhandError, match="metadata lists its classes as 'blue', 'red'"):
        trainer.audit(model, data, classes=["red", "blue"], **INPUT_OPTIONS)
    with pytest.raises(EvenhandError, match="channel order BGR"):
        trainer.audit(model, data, bgr=False, **INPUT_OPTIONS)


def test_placeholder_names_in_the_metadata_can_be_replaced(tmp_path):
    data = write_colours(tmp_path, ["red", "blue"])
    model = write_model(tmp_path / "m.onnx", ["red", "blue"], metadata={"labels": "L0,L1"})
    assert trainer.audit(model, data, classes=["red", "blue"], **INPUT_OPTIONS).accuracy == 0.75
    with pytest.raises(EvenhandError, match="'L0', 'L1'"):
        trainer.audit(model, data, **INPUT_OPTIONS)


def test_the_mean_is_in_rgb_order_with_bgr(tmp_path):
    data, model = write_colours(tmp_path, ["red", "blue"]), tmp_path / "m.onnx"
    write_colour_classifier(model, weights=((0, 1), (0, 0), (1, 0)))
    options = {"resize": "stretch", "bgr": True, "std": [1], "classes": ["red", "blue"]}
    # Subtracting 1 from red makes every image blue.
    metrics = trainer.audit(model, data, mean=[1, 0, 0], **options)
    assert [group.accuracy for group in metrics.classes] == [0, 1]


@pytest.mark.parametrize(
    "shape", [("n", "c", "h", "w"), ("n", "h", "w", "channels"), (1, 8, 8, "k")]
)
def test_a_symbolic_channel_dimension(shape, tmp_path):
    fixed_shape = ("n", 3, 8, 8) if shape[1] == "c" else ("n", 8, 8, 3)
    model = onnx.load(write_colour_classifier(tmp_path / "m.onnx", fixed_shape))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    onnx.save(model, tmp_path / "m.onnx")
    data, options = (
        write_colours(tmp_path, ["red", "blue"]),
        {"classes": ["red", "blue"], "size": 8},
    )
    assert trainer.audit(tmp_path / "m.onnx", data, **options, **INPUT_OPTIONS).accuracy == 0.75


def test_a_backbone_with_a_symbolic_channel_dimension(tmp_path):
    model = onnx.load(write_encoder(tmp_path / "e.onnx", "flat", size="side"))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "num_channels"
    onnx.save(model, tmp_path / "e.onnx")
    image, options = Image.new("RGB", (16, 16), (10, 20, 30)), {"size": 16, "normalise": "0..255"}
    embedding = trainer.embed(image, backbone=tmp_path / "e.onnx", **options)
    assert embedding[0] == pytest.approx([10] * 4 + [20] * 4 + [30] * 4, abs=0.02)


def audit_table(path, header, rows, **options):
    return trainer.audit(write_csv(path / "p.csv", [header, *rows]), target="truth", **options)


@pytest.mark.parametrize("header", ["prob_benign", "P(Benign)", "benign score", "proba_0"])
def test_a_probability_belongs_to_the_class_in_its_header(header, tmp_path):
    rows = [("benign", 0.9), ("benign", 0.6), ("benign", 0.4), ("malignant", 0.2)]
    options = {"classes": ["benign", "malignant"], "prediction": header}
    assert audit_table(tmp_path, ("truth", header), rows, **options).accuracy == 0.75


SCORE_ROWS = [("a1", 7, 2, 1), ("b2", 1, 6, 3), ("c3", 2, 2, 6), ("c3", 5, 1, 4)]


@pytest.mark.parametrize(
    ("template", "scale", "offset"),
    [("{name}", 0.1, 0), ("prob_{name}", 10, 0), ("{name}_logit", 1, -4), ("p{index}", 0.1, 0)],
)
def test_a_score_column_per_class(template, scale, offset, tmp_path):
    names = ["a1", "b2", "c3"]
    header = [template.format(name=name.upper(), index=i) for i, name in enumerate(names)]
    rows = [(label, *(scale * np.array(row[::-1]) + offset)) for label, *row in SCORE_ROWS]
    classes = names if "index" in template else []
    assert audit_table(tmp_path, ("truth", *header[::-1]), rows, classes=classes).accuracy == 0.75


def test_the_score_of_a_class_that_the_data_lacks_is_not_dropped(tmp_path):
    header, rows = ("truth", "a1", "b2", "c3"), [("a1", 0.3, 0.1, 0.6), ("b2", 0.1, 0.8, 0.1)]
    with pytest.raises(EvenhandError, match="also scores 'c3'"):
        audit_table(tmp_path, header, rows)
    assert audit_table(tmp_path, header, rows, classes=header[1:]).accuracy == 0.5


def test_the_dashboard_audits_a_column_per_class(home, tmp_path):
    table = write_csv(tmp_path / "p.csv", [("label", "a1", "b2", "c3"), *SCORE_ROWS])
    app = set_widget(open_app("audit"), "Question", "Which labelled groups does it fail?")
    click_button(upload_files(app, ("p.csv", table.read_bytes(), "text/csv")), "Audit")
    assert "75.0%" in get_visible_text(app)
