"""A card states only what was measured, and a model is reused only if its code is current."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import write_csv
from PIL import Image
from sklearn.linear_model import LogisticRegression
from tiny_encoder import write_encoder

import trainer
from trainer.encoders.preprocessing import Preprocessing

pytestmark = pytest.mark.usefixtures("converted_backbone")
SETTINGS = {"epochs": 2, "steps_per_epoch": 30}


def write_noise_table(directory, rows):
    """Write a noise image per (label, site, split) row, so that no class can be learned."""
    random = np.random.default_rng(0)
    for index in range(len(rows)):
        pixels = random.integers(0, 256, (12, 12, 3), np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    table = [(f"{index}.png", *row) for index, row in enumerate(rows)]
    return write_csv(directory / "labels.csv", [("path", "label", "site", "split"), *table])


def train_on_noise(directory, rows, **options):
    options = {"settings": SETTINGS, "backbone": write_encoder(directory / "tiny.onnx")} | options
    table = write_noise_table(directory, rows)
    return trainer.train(table, target="label", out=directory / "models", **options)


def make_rows(class_count, **counts_per_group):
    return [
        (f"class {label}", site, split)
        for split, count in counts_per_group.items()
        for label in range(class_count)
        for site in "ab" * count
    ]


def test_a_model_and_its_card_have_a_short_repr():
    model = trainer.load_model("smiling/echo-pd")
    metrics = model.card.metrics
    assert repr(model.card) == (
        f"Card(task='smiling', method='echo-pd', accuracy={round(metrics.accuracy, 3)}, "
        f"worst_group_accuracy={round(metrics.worst_group_accuracy, 3)})"
    )
    assert repr(model) == f"Model({str(model.folder)!r}, card={model.card!r})"


def test_dfr_validation_metrics_are_out_of_fold(tmp_path):
    settings = SETTINGS | {"inverse_penalty": 1, "refits": 1}
    rows = make_rows(2, train=20, val=15, test=5)
    models = train_on_noise(tmp_path, rows, methods=["dfr"], biases=["site"], settings=settings)
    # The refit has more weights than there are images, so its in-sample accuracy is near 100%.
    assert models["dfr"].card.validation.accuracy == pytest.approx(0.5, abs=0.2)


def test_unchecked_labels_and_a_fallback_are_stated(tmp_path):
    rows = make_rows(21, train=2, val=1, test=1)
    card = train_on_noise(tmp_path, rows, methods=["echo-pd"])["echo-pd"].card
    assert card.search.doubtful_labels is None
    assert (card.method, card.trained_as) == ("echo-pd", "vanilla")
    assert "trained_as='vanilla'" in repr(card)


def test_the_worst_group_is_unknown_without_bias_labels_or_a_search(tmp_path):
    rows = make_rows(2, train=20, val=5, test=5)
    metrics = train_on_noise(tmp_path, rows, methods=["vanilla"])["vanilla"].card.metrics
    assert metrics.worst_group_accuracy is None
    assert metrics.worst_class_accuracy == min(group.accuracy for group in metrics.groups)


@pytest.mark.parametrize("method", ["vanilla", "echo-pd"])
def test_a_rare_class_is_recalled_as_by_balanced_logistic_regression(method):
    random = np.random.default_rng(0)

    def draw_samples(common_count, rare_count):
        labels = np.repeat([0, 1], [common_count, rare_count])
        return random.normal(size=(len(labels), 30)) + 0.35 * labels[:, None], labels

    (inputs, labels), (test_inputs, test_labels) = draw_samples(650, 13), draw_samples(500, 500)
    reference = LogisticRegression(class_weight="balanced").fit(inputs, labels)
    model = trainer.DebiasedClassifier(method, settings={"epochs": 3}).fit(inputs, labels)
    rare = test_inputs[test_labels == 1]
    assert model.predict(rare).mean() >= reference.predict(rare).mean() - 0.05
    assert model.score(test_inputs, test_labels) >= reference.score(test_inputs, test_labels) - 0.03


def test_editing_a_method_makes_its_stored_model_stale(tmp_path):
    rows = make_rows(2, train=20, val=5, test=5)
    train_on_noise(tmp_path, rows, methods=["vanilla"], settings={"epochs": 1})
    package = shutil.copytree(Path(trainer.__file__).parent, tmp_path / "source" / "trainer")

    def train_again():
        arguments = ["train", "labels.csv", "--target=label", "--backbone=tiny.onnx"]
        arguments += ["--method=vanilla", "--set=epochs=1", "--out=models"]
        return subprocess.run(
            [sys.executable, "-m", "trainer", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(package.parent)},
            capture_output=True,
            text=True,
        )

    assert "finished already" in train_again().stderr
    source = package / "methods" / "base.py"
    source.write_text(source.read_text().replace("loss.backward()", "(2 * loss).backward()"))
    result = train_again()
    assert (result.returncode, "other data, settings or code" in result.stderr) == (1, True)


def test_a_rare_class_in_many_dimensions_is_recalled_like_the_common_one():
    random = np.random.default_rng(0)
    labels, test_labels = np.repeat([0, 1], [650, 13]), np.repeat([0, 1], 500)
    inputs, test_inputs = (
        random.normal(size=(len(y), 300)) + 0.2 * y[:, None] for y in (labels, test_labels)
    )
    model = trainer.DebiasedClassifier("vanilla").fit(inputs, labels)
    recalls = (model.predict(test_inputs) == test_labels).reshape(2, -1).mean(axis=1)
    # The squared distance of the class means is 12, and its estimate from 12 samples has a squared
    # error of 25. The best threshold on that direction recalls Phi(12 / sqrt(37) / 2) = 84%.
    assert recalls.min() > 0.7


@pytest.mark.parametrize(
    ("file_name", "stale_framings"),
    [
        ("data/imaging/bit_depth.py", {"whole", "face"}),
        ("encoders/preprocessing.py", {"whole", "face"}),
        ("encoders/face_probe.safetensors", {"face"}),
        ("reports/charts.py", set()),
    ],
)
def test_pixel_cache_keys_follow_the_code_that_makes_the_pixels(
    file_name, stale_framings, tmp_path
):
    package = shutil.copytree(Path(trainer.__file__).parent, tmp_path / "trainer")
    with (package / file_name).open("ab") as file:
        file.write(b"\nEDITED = True\n")
    script = "from trainer.encoders.preprocessing import Preprocessing as P\n"
    script += "print(*(P(framing=f, size=56).cache_key for f in ('whole', 'face')))"
    keys = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    for framing, key in zip(("whole", "face"), keys, strict=True):
        is_stale = key != Preprocessing(framing=framing, size=56).cache_key
        assert is_stale == (framing in stale_framings)
