"""Provisional findings, and the choice of input size for tiny images."""

import numpy as np
import pytest
from helpers import load_portrait, load_test_dataset, write_noise
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

import trainer
from trainer.data.dataset import DataOptions
from trainer.data.sources.discovery import read_source
from trainer.models.config import TrainConfig
from trainer.runs import store, worker
from trainer.shortcuts import file_statistics, image_statistics, transforms
from trainer.training import loading, provisional
from trainer.utils.progress import SILENT, Progress


class RecordingProgress(Progress):
    def __init__(self):
        self.events = []

    def start_stage(self, name, total):
        self.events.append((name, total))

    def provisional(self, text):
        self.events.append((text, None))


def write_crops(directory, is_blurred):
    """Write two classes of 50 crops of one photo, blurred where `is_blurred(label, index)`."""
    photo, rng = load_portrait(), np.random.default_rng(0)
    for label in (0, 1):
        (directory / str(label)).mkdir(parents=True)
        for index, (left, top) in enumerate(rng.integers(0, 280, (50, 2)).tolist()):
            crop = photo.crop((left, top, left + 128, top + 128))
            transforms.blur(crop, is_blurred(label, index)).save(directory / f"{label}/{index}.png")
    return directory


def collect_statistics_messages(directory):
    progress = RecordingProgress()
    provisional.report_image_statistics(read_source(str(directory)), DataOptions(), progress)
    return [text for text, _ in progress.events]


def test_image_statistics_are_reported_first_unless_cached(home, tmp_path):
    directory = write_crops(tmp_path / "crops", lambda label, index: label != (index < 3))
    (directory / "0/corrupt.png").write_bytes(b"no image")
    progress = RecordingProgress()
    loading.load_training_data(TrainConfig(data=str(directory)), progress)
    (text, _), (stage, _) = progress.events[:2]
    assert "100 images: the classes differ in “" in text
    assert "“Sharpness”" in text
    assert stage == "Checking images"
    dataset = load_test_dataset(directory)
    file_statistics.measure_files(dataset.paths, dataset.digests, SILENT)
    assert collect_statistics_messages(directory) == []


def test_an_empty_result_lists_the_remaining_checks(home, tmp_path):
    directory = write_crops(tmp_path / "crops", lambda label, index: index % 2)
    (text,) = collect_statistics_messages(directory)
    assert "no pixel trait stands out yet. Marks, scenes and styles are still to be" in text


@pytest.mark.usefixtures("reduced_search")
def test_searching_a_sample_first_does_not_change_the_result(home, shapes, monkeypatch):
    monkeypatch.setattr(provisional, "_SAMPLE_SIZE", 70)
    monkeypatch.setattr(provisional, "_MIN_UNCACHED_RATIO", 1)
    cold, warm = RecordingProgress(), RecordingProgress()
    first = trainer.find_shortcuts(shapes, target="shape", size=42, progress=cold)
    steps = [e for e in cold.events if e[0].startswith(("Computing", "Provisional, from a search"))]
    assert [total for _, total in steps] == [70, None, 144 - 70]
    assert "70 of the 96 training images. Likely shortcuts: “" in steps[1][0]
    assert cold.events[-1] == ("", None)
    second = trainer.find_shortcuts(shapes, target="shape", size=42, progress=warm)
    assert not any(text.startswith("Provisional") for text, _ in warm.events)
    assert second.to_json() == first.to_json()


def test_a_run_stores_only_its_latest_provisional_findings(home):
    run = store.create_run(TrainConfig(data="demo"))
    progress = worker.RunProgress(run, SILENT)
    for text in ("first", "second", ""):
        progress.provisional(text)
        assert run.read_state().provisional == text


def test_the_statistics_of_a_uniform_image_match_their_formulas():
    pixels = np.full((64, 128, 3), (200, 100, 50), np.uint8)
    luma, colour = 0.299 * 200 + 0.587 * 100 + 0.114 * 50, np.log([201, 101, 51])
    casts = [colour[0] - colour[2], colour[1] - (colour[0] + colour[2]) / 2]
    exposure = [luma + 8, 124 + 8, 124 + 16, 1.01 / (luma + 8.01)]
    others = [152.01 / (luma + 8.01), 1, 0.3, 1, 1, 1, 2, 90]
    expected = [*np.log(exposure), *casts * 2, *np.log(others)]
    assert image_statistics.compute_statistics(pixels, 90) == pytest.approx(expected, abs=2e-3)


def test_the_leave_one_out_error_matches_refitting():
    inputs, labels = scale(np.random.default_rng(0).normal(size=(12, 5))), np.arange(12) % 3
    design, targets = np.hstack([inputs / 5**0.5, np.ones((12, 1))]), np.eye(3)[labels]
    predictions = cross_val_predict(Ridge(0.5, fit_intercept=False), design, targets, cv=12)
    expected = np.square(predictions - targets).sum(axis=1).mean()
    assert loading.compute_leave_one_out_error(inputs, labels) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("error_at_126", "options", "width", "expected_size"),
    [
        (0.2, {}, 8, 126),
        (0.21, {}, 8, 210),
        (0.2, {}, 65, 210),
        (0.2, {"size": 168}, 8, 168),
        (0.2, {"preset": "accurate"}, 8, 294),
    ],
)
def test_tiny_images_get_the_smaller_size_only_at_equal_error(
    error_at_126, options, width, expected_size, home, tmp_path, monkeypatch
):
    for index in range(20):
        path = write_noise(tmp_path / f"data/{index % 2}/{index}.png", index)
        Image.open(path).resize((width if index < 10 else 8, 8)).save(path)
    monkeypatch.setattr(loading, "_MIN_TRAIN_COUNT", 10)
    monkeypatch.setattr(
        loading, "extract_embeddings", lambda _, __, encoder, ___: encoder.preprocessing.size
    )
    errors = {126: error_at_126, 210: 0.2}
    monkeypatch.setattr(loading, "compute_leave_one_out_error", lambda size, labels: errors[size])
    config = TrainConfig(data=str(tmp_path / "data"), **options)
    encoder = loading.open_frozen_encoder(config, load_test_dataset(config.data), SILENT)
    assert encoder.preprocessing.size == expected_size
