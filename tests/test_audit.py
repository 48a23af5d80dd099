"""`audit`, on tables of predictions and on ONNX classifiers."""

import re
import tracemalloc

import numpy as np
import pytest
from helpers import read_csv, run_cli, write_csv
from onnx_classifiers import COLOUR_OPTIONS, write_colour_classifier
from PIL import Image

import trainer
from trainer.audits import evaluation, predictions
from trainer.audits.onnx_model import InputFormat, OnnxPredictor
from trainer.data.dataset import DataOptions
from trainer.data.loading import label_and_scan
from trainer.data.sources.discovery import read_source
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import SILENT

ROWS = [
    ("cat", "CAT", "in"),
    ("cat", "CAT", "in"),
    ("cat", "DOG", "out"),
    ("cat", "CAT", "out"),
    ("dog", "CAT", "in"),
    ("dog", "DOG", "out"),
]
LABELS = np.arange(40) % 2
CONFIDENCE = np.linspace(0.6, 0.99, 40)
POSITIVE_PROBABILITY = np.where(LABELS, CONFIDENCE, 1 - CONFIDENCE)
NOISE = np.random.default_rng(0).random(40)
TEXT_SORTED_CLASSES = sorted(map(str, range(12)))


def get_accuracies(metrics):
    return [group.accuracy for group in metrics.groups]


def audit_columns(directory, columns, labels=LABELS, **options):
    rows = zip(labels, *columns.values(), strict=True)
    return trainer.audit(write_csv(directory / "p.csv", [("y", *columns), *rows]), **options)


@pytest.fixture
def colour_table(tmp_path):
    """Four plain images. The second is labelled red, but has more blue."""
    colours = [(200, 0, 50), (90, 0, 120), (0, 9, 250), (5, 0, 99)]
    rows = [("path", "label")]
    for index, colour in enumerate(colours):
        Image.new("RGB", (30, 20), colour).save(tmp_path / f"{index}.png")
        rows.append((f"{index}.png", "red" if index < 2 else "blue"))
    return write_csv(tmp_path / "colours.csv", rows)


@pytest.mark.parametrize(
    ("header", "separator"),
    [("label,prediction,place\n", ","), ("\ufeffResults of May\n\ny_true;Y pred;place\r\n", ";")],
)
def test_table_with_labels_needs_no_images(header, separator, tmp_path):
    (tmp_path / "p.csv").write_text(header + "\n".join(map(separator.join, ROWS)), encoding="utf-8")
    metrics = trainer.audit(tmp_path / "p.csv", biases=["place"], report=tmp_path / "p.html")
    assert (get_accuracies(metrics), metrics.equal_odds) == ([1, 0.5, 0, 1], {"place": 0.75})
    assert metrics.bias_gaps == {"place": None}, "The aligned groups are unknown."
    assert ": dog · place: in" in (tmp_path / "p.html").read_text(encoding="utf-8")


def test_probabilities_need_a_class_order_unless_it_is_evident(tmp_path):
    rows = [("label", "score"), ("cat", 0.2), ("cat", 0.6), ("dog", 1), ("dog", "0,7")]
    table = write_csv(tmp_path / "p.csv", rows)
    with pytest.raises(EvenhandError, match="could be for either"):
        trainer.audit(table)
    assert get_accuracies(trainer.audit(table, classes=["cat", "dog"])) == [0.5, 1]
    assert get_accuracies(trainer.audit(table, classes=["dog", "cat"])) == [0, 0.5]
    assert get_accuracies(trainer.audit(table, classes=["cat", "dog"], threshold=0.8)) == [1, 0.5]
    write_csv(table, [("label", "score"), ("yes", 0.9), ("no", 0.9)])
    assert get_accuracies(trainer.audit(table)) == [0, 1]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([("label", "pred"), ("cat", "cat"), ("dog", "dgo")], "row 3: the prediction 'dgo'"),
        ([("label", "pred"), ("cat", ""), ("dog", "")], "No row has both"),
        ([("y", "pred"), ("p1", "cat"), ("p2", "dog")], "true classes are read from 'y'"),
        ([("label", "score"), (0, 0.3), (1, 2.5)], "row 3: the prediction '2.5'"),
        ([("label", "answer"), ("cat", "cat")], "a column 'prediction'"),
    ],
)
def test_invalid_table_error_names_the_row_or_column(rows, cause, tmp_path):
    with pytest.raises(EvenhandError, match=re.escape(cause)):
        trainer.audit(write_csv(tmp_path / "p.csv", rows))


@pytest.mark.parametrize("blank", ["", "NaN"])
@pytest.mark.parametrize(
    "columns",
    [
        {"prediction": LABELS},
        {"score": POSITIVE_PROBABILITY},
        {"prob_0": 1 - POSITIVE_PROBABILITY, "prob_1": POSITIVE_PROBABILITY},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_blank_predictions_are_reported_as_unanswered(columns, blank, tmp_path):
    columns = {name: [blank, *cells[1:-1], blank] for name, cells in columns.items()}
    with pytest.warns(UserWarning, match="(?s)2 rows have a blank prediction.*row 2.*row 41"):
        metrics = audit_columns(tmp_path, columns)
    assert (metrics.count, metrics.unanswered, metrics.accuracy) == (38, 2, 1)


def test_a_blank_confidence_does_not_exclude_its_prediction(tmp_path):
    metrics = audit_columns(tmp_path, {"prediction": LABELS, "confidence": ["", *CONFIDENCE[1:]]})
    assert (metrics.count, metrics.unanswered) == (40, 0)


def test_predictions_are_matched_to_data_by_path(shapes, tmp_path):
    shape_by_colour = {"orange": "disc", "blue": "square"}
    rows = [
        ("C:\\elsewhere\\" + row[0].replace("/", "\\"), shape_by_colour[row[3]])
        for row in read_csv(shapes)[:0:-1]
    ]
    table = write_csv(tmp_path / "p.csv", [("file", "prediction"), *rows])
    metrics = trainer.audit(table, shapes, target="shape", biases=["colour"])
    assert (metrics.count, get_accuracies(metrics)) == (32, [0, 1, 1, 0])
    assert metrics.bias_gaps == {"colour": 1}
    write_csv(table, [("file", "prediction"), *rows, rows[0]])
    with pytest.raises(EvenhandError, match="same image as"):
        trainer.audit(table, shapes, target="shape")


@pytest.mark.parametrize("key", ["image", "id", "id_code"])
def test_predictions_are_matched_by_an_id_without_extension(key, shapes, tmp_path):
    test_rows = [row for row in read_csv(shapes) if row[-1] == "test"]
    rows = [(rank, row[0][7:-4], row[1]) for rank, row in enumerate(test_rows, start=1)]
    table = write_csv(tmp_path / "p.csv", [("rank", key, "prediction"), *rows])
    metrics = trainer.audit(table, shapes, target="shape")
    assert (metrics.count, metrics.accuracy) == (32, 1)


@pytest.mark.parametrize(
    ("graph_options", "options", "expected"),
    [
        ({}, {}, [0.5, 1]),
        ({"shape": [3, "h", "w", 3]}, {"size": 8, "resize": "crop"}, [0.5, 1]),
        ({"shape": [1, 3, 8, 8], "weights": [[-1], [0], [1]]}, {}, [0.5, 1]),
        ({}, {"bgr": True}, [0.5, 0]),
        ({}, {"mean": [0, 0, 0.2], "std": [1]}, [1, 1]),
    ],
)
def test_onnx_input_follows_the_input_format(graph_options, options, expected, colour_table):
    model = write_colour_classifier(colour_table.with_name("m.onnx"), **graph_options)
    metrics = trainer.audit(model, colour_table, **COLOUR_OPTIONS | options)
    assert get_accuracies(metrics) == expected


def test_crop_keeps_the_centre(tmp_path):
    image = Image.new("RGB", (200, 100), "red")
    image.paste("blue", (70, 20, 130, 80))
    image.save(tmp_path / "a.png")
    model = write_colour_classifier(tmp_path / "m.onnx", ["n", 3, 32, 32])
    input_format = InputFormat(resize="crop", crop_share=0.5, normalise="imagenet")
    table = write_csv(tmp_path / "a.csv", [("path", "label"), ("a.png", "blue")])
    dataset = label_and_scan(read_source(str(table)), DataOptions(), SILENT)
    predictor = OnnxPredictor(model, input_format, ["red", "blue"])
    (probabilities,) = next(predictor.compute_outputs(dataset, np.arange(1), None))
    log_odds = np.log(probabilities[1] / probabilities[0])
    assert log_odds == pytest.approx(0.485 / 0.229 + 0.594 / 0.225, rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"normalise": None}, "how they are scaled"),
        ({"resize": None}, "how images are resized"),
        ({"classes": []}, "order of the model's outputs"),
        ({"classes": ["red", "green"]}, "'blue', which the list lacks"),
        ({"classes": ["red", "blue", "green"]}, "2 scores for 3 classes"),
        ({"mean": [124, 116, 104]}, "Divide them by 255"),
        ({"size": 9}, "takes 8×8"),
    ],
)
def test_missing_or_invalid_preprocessing_is_rejected(overrides, cause, colour_table):
    model = write_colour_classifier(colour_table.with_name("m.onnx"))
    with pytest.raises(EvenhandError, match=cause):
        trainer.audit(model, colour_table, **COLOUR_OPTIONS | overrides)


def test_audit_of_an_export_equals_evaluate(shape_models, shapes, tmp_path):
    model, path = shape_models["vanilla"], tmp_path / "m.onnx"
    trainer.export(model, path, threshold=0.05)
    metrics = trainer.audit(path, shapes, target="shape", biases=["background", "colour"])
    assert metrics == trainer.evaluate(model, shapes, threshold=0.05) != model.card.metrics


@pytest.mark.parametrize(
    "columns",
    [
        {"index": LABELS, "prob": CONFIDENCE},
        {"score": CONFIDENCE, "top": LABELS},
        {"prediction": LABELS, "confidence": 100 * CONFIDENCE},
        {"pred": LABELS, "y_pred": LABELS, "probability": 1 - POSITIVE_PROBABILITY},
        {"score": POSITIVE_PROBABILITY, "smoker": NOISE < 0.5},
        {"prediction": LABELS, "smoker": NOISE < 0.5, "brightness": NOISE},
    ],
    ids=",".join,
)
def test_prediction_column_is_detected_among_others(columns, tmp_path):
    assert audit_columns(tmp_path, columns).accuracy == 1


def test_threshold_reads_confidence_as_that_of_the_predicted_class(tmp_path):
    metrics = audit_columns(tmp_path, {"index": LABELS, "prob": CONFIDENCE}, threshold=0.805)
    assert get_accuracies(metrics) == [1, 0.5]
    with pytest.raises(EvenhandError, match="threshold needs two classes and their probabilities"):
        audit_columns(tmp_path, {"prediction": LABELS}, threshold=0.8)


@pytest.mark.parametrize(
    "columns",
    [
        {"score": NOISE, "model_output": POSITIVE_PROBABILITY},
        {"score": NOISE, "resnet": POSITIVE_PROBABILITY},
        {"pred": LABELS, "pred_v2": 1 - LABELS},
        {"prediction": LABELS, "score": NOISE},
        {"prob": CONFIDENCE, "top": LABELS, "smoker": NOISE < 0.5},
        {"score": CONFIDENCE},
    ],
    ids=",".join,
)
def test_ambiguous_prediction_column_error_lists_the_candidates(columns, tmp_path):
    with pytest.raises(EvenhandError) as error:
        audit_columns(tmp_path, columns)
    assert all(repr(name) in str(error.value) for name in columns.keys() - {"prob"})
    assert audit_columns(tmp_path, columns, prediction=next(iter(columns))).count == 40


@pytest.mark.parametrize(("step", "exit_code"), [(1, 0), (2, 3)])
def test_partial_predictions_are_reported_and_miss_the_limit(step, exit_code, shapes, tmp_path):
    rows = [row[:2] for row in read_csv(shapes) if row[-1] == "test"][::step]
    table = write_csv(tmp_path / "p.csv", [("file", "prediction"), *rows])
    limits = ["--min-accuracy=0.9", "--min-group-size=8"]
    result = run_cli("audit", table, shapes, "--target=shape", *limits)
    assert result.returncode == exit_code
    assert re.search(f"Images answered +{len(rows)} of 32", result.stdout)


@pytest.mark.parametrize("gate", ["min-worst-group", "min-average-group", "max-equal-odds"])
@pytest.mark.parametrize(("last_site", "exit_code"), [("b", 0), ("a", 3), ("", 3)])
def test_empty_group_misses_the_limit(gate, last_site, exit_code, tmp_path):
    rows = [(y, site, y) for y, site in [(0, "a"), (0, "b"), (1, "a"), (1, last_site)] * 9]
    table = write_csv(tmp_path / "p.csv", [("y", "site", "prediction"), *rows])
    result = run_cli("audit", table, "--bias=site", "--min-group-size=9", f"--{gate}=0.9")
    assert result.returncode == exit_code


def test_order_of_more_than_ten_numeric_classes_is_required(colour_table):
    write_csv(colour_table, [("path", "label"), *(("0.png", label) for label in range(12))])
    weights = np.zeros((3, 12))
    weights[0, 2] = 1
    model = write_colour_classifier(colour_table.with_name("m.onnx"), weights=weights)
    with pytest.raises(EvenhandError, match="10 comes before 2"):
        trainer.audit(model, colour_table, **COLOUR_OPTIONS | {"classes": []})
    options = COLOUR_OPTIONS | {"classes": TEXT_SORTED_CLASSES}
    groups = trainer.audit(model, colour_table, **options).groups
    assert [group.label for group in groups if group.accuracy] == ["10"]


def test_indices_into_text_sorted_classes_are_not_read_as_classes(tmp_path):
    indices = {"prediction": [TEXT_SORTED_CLASSES.index(str(label)) for label in range(12)]}
    with pytest.raises(EvenhandError, match="as ImageFolder numbers them"):
        audit_columns(tmp_path, indices, range(12))
    assert audit_columns(tmp_path, indices, range(12), classes=TEXT_SORTED_CLASSES).accuracy == 1
    assert audit_columns(tmp_path, {"prediction": range(12)}, range(12)).accuracy == 1
    metrics = audit_columns(tmp_path, {"prediction": [2, 0, 0]}, "abc", classes=["b", "c", "a"])
    assert get_accuracies(metrics) == [1, 0, 1]


def test_memory_does_not_scale_with_rows_times_classes(tmp_path):
    row_count, class_count = 5000, 1000
    rows = [(index % class_count, index % class_count // 2 * 2) for index in range(row_count)]
    table = write_csv(tmp_path / "p.csv", [("y", "pred"), *rows])
    source = predictions.read_predictions("p.csv", table.read_bytes())
    tracemalloc.start()
    predictor = predictions.TablePredictor(source, source, DataOptions(), None, (), SILENT)
    assessment = evaluation.assess(predictor, source, DataOptions(), SILENT)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert assessment.scores.is_correct.mean() == 0.5
    assert peak_bytes < row_count * class_count
