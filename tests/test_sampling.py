"""A large data set is searched on a sample, and trained on that and its hard images."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import (
    QUICK,
    load_portrait,
    load_test_dataset,
    run_fit_stages,
    write_csv,
    write_noise,
    write_shapes,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageOps

import trainer
from trainer.data.dataset import SPLITS, DataOptions
from trainer.data.loading import label_and_scan
from trainer.data.sources.discovery import read_source
from trainer.encoders import extraction
from trainer.encoders.base import EmbeddingLayout
from trainer.models.config import TrainConfig
from trainer.training import hard_examples, sampling
from trainer.training.embedding import Embeddings
from trainer.utils.progress import SILENT

TRAIN_COUNT, SAMPLE_SIZE = 288, 96


@pytest.fixture(scope="module")
def large_table(tmp_path_factory, converted_backbone):
    return write_shapes(tmp_path_factory.mktemp("large"), scale=3)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch, reduced_search):
    monkeypatch.setattr(sampling, "SAMPLE_SIZES", {"train": SAMPLE_SIZE, "val": 10, "test": 20})
    monkeypatch.setattr(sampling, "MIN_GROUP_SIZE", 3)
    monkeypatch.setattr(sampling, "MIN_CONFLICT_COUNT", 5)
    monkeypatch.setattr(sampling, "MIN_IMAGE_SIZE", 56)
    monkeypatch.setattr(hard_examples, "_MAX_ERROR_GAIN", 1)


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.booleans()), max_size=60))
def test_repeats_restore_the_easy_count_of_each_class(rows):
    rows = [(label, False, True) for label in range(3)] + rows
    labels, is_hard, is_drawn = map(np.array, zip(*rows, strict=True))
    is_embedded = is_hard | is_drawn
    repeats = hard_examples.select_repeated_rows(labels, is_hard, is_embedded)
    assert is_embedded[repeats].all() and not is_hard[repeats].any()
    assert sorted(labels[repeats]) == sorted(labels[~is_embedded])
    counts = np.bincount(repeats, minlength=len(rows))
    assert np.ptp(counts[(labels == 0) & is_embedded & ~is_hard]) <= 1


def test_conflicting_images_are_hard():
    rng = np.random.default_rng(0)
    labels, is_conflicting = rng.integers(0, 2, 2000), rng.random(2000) < 0.05
    inputs = rng.normal(size=(2000, 20)).astype(np.float32)
    inputs[:, 0] += 12 * (labels ^ is_conflicting)
    inputs[:, 1] += labels
    is_hard = hard_examples.find_low_margins(inputs, labels)
    assert is_hard[is_conflicting].all() and is_hard[~is_conflicting].mean() < 0.1


@pytest.mark.parametrize(("width", "is_flat"), [(2, True), (300, False)])
def test_the_sample_grows_until_the_learning_curve_is_flat(width, is_flat, monkeypatch):
    monkeypatch.setattr(hard_examples, "_MAX_ERROR_GAIN", 0.005)
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 4000)
    inputs = (rng.normal(size=(4000, width)) + 3 * labels[:, None] / width**0.5).astype(np.float32)
    is_hard = np.arange(3000) == 2999
    is_embedded = hard_examples.select_embedded_rows(
        labels[:3000], is_hard, 400, inputs.__getitem__, inputs[3000:], labels[3000:]
    )
    assert is_embedded[:400].all() and is_embedded[-1]
    assert (is_embedded.sum() == 401) == is_flat


def test_a_sample_covers_rare_classes_and_keeps_a_given_test_split(tmp_path):
    rows = [
        (write_noise(tmp_path / f"{seed}.png", seed), "rare" if seed < 4 else "common", "train")
        for seed in range(400)
    ]
    rows += [(write_noise(tmp_path / f"{s}.png", s), "common", "test") for s in range(400, 450)]
    dataset = load_test_dataset(write_csv(tmp_path / "a.csv", [("path", "label", "split"), *rows]))
    sample = sampling.select_sample(dataset)
    assert len(sample.split("test")) == 50
    assert 10 <= len(sample.split("val")) < len(dataset.split("val"))
    assert sample.split("train").labels.sum() == 3 == dataset.split("train").labels.sum()
    assert sorted([*sample.rows, *sample.unsampled.rows]) == list(range(450))


def test_no_added_image_is_a_crop_of_a_held_out_one(tmp_path):
    portrait = load_portrait()
    portrait.save(tmp_path / "test.png")
    ImageOps.crop(portrait, portrait.width // 8).save(tmp_path / "crop.png")
    rows = [("test.png", "a", "test"), ("crop.png", "a", "train")]
    rows += [(write_noise(tmp_path / f"{s}.png", len(s)), "b", s) for s in ("train", "val")]
    table = write_csv(tmp_path / "a.csv", [("path", "label", "split"), *rows])
    dataset = label_and_scan(read_source(str(table), None, SILENT), DataOptions(), SILENT)
    by_split = {split: np.eye(2)[dataset.split(split).labels] for split in SPLITS}
    encoder = SimpleNamespace(layout=EmbeddingLayout(2, 0, 1))
    features = SimpleNamespace(embeddings=Embeddings(dataset, encoder, by_split, encoder))
    added = dataset.split("train")
    is_copy = hard_examples._find_held_out_copies(added, by_split["train"], features)
    assert [path.name for path in added.paths[is_copy]] == ["crop.png"]


def test_a_method_sees_the_whole_split_through_repeats(large_table):
    config = TrainConfig(data=str(large_table), target="shape", methods=("echo-pd",), **QUICK)
    model_trainer, selection = run_fit_stages(config, "echo-pd")
    train, original_rows = selection.method.data, model_trainer.original_rows
    assert train.labels.bincount().tolist() == [TRAIN_COUNT // 2] * 2
    assert SAMPLE_SIZE < len(original_rows.unique()) < 0.7 * TRAIN_COUNT
    assert train.inputs.equal(train.inputs[original_rows])
    assert len(selection.validator.predict(None)["train"]) == SAMPLE_SIZE


def test_results_cover_every_row_when_they_are_asked_for(large_table, tmp_path):
    options = {"target": "shape", "biases": []}
    models = trainer.train(large_table, **options, methods=["echo-pd"], out=tmp_path / "a", **QUICK)
    card = models["echo-pd"].card
    (issue,) = (issue for issue in card.data_issues if issue.kind == "sampled")
    assert f"{SAMPLE_SIZE} of {TRAIN_COUNT} train" in issue.message
    assert card.search.sampled_fraction == pytest.approx(1 / 3)
    assert f"{TRAIN_COUNT - SAMPLE_SIZE} training images outside" in card.search.unchecked[0]

    result = trainer.find_shortcuts(large_table, **options, size=56)
    assert result.findings.search.shortcuts == card.search.shortcuts != []
    truth = pd.read_csv(large_table)
    for table in (result.table, trainer.picture_table(models, large_table)):
        assert table["split"].tolist() == truth["split"].tolist() and table["note"].isna().all()
        assert table["sample_weight"].count() == TRAIN_COUNT
        tables = (pd.crosstab(table["shortcut_1"], truth[b]) for b in ("background", "colour"))
        assert max(counts.max(axis=1).sum() for counts in tables) > 0.95 * len(truth)
    assert table["echo-pd"].notna().all()
    assert len(result.make_sampler()) == TRAIN_COUNT
    counts = result.collection_plan["image_count"]
    assert (counts % 3 == 0).all() and counts.any()


@pytest.mark.parametrize(
    ("options", "min_conflict_count"), [({"embed_all": True}, 5), ({}, SAMPLE_SIZE)]
)
def test_all_images_are_searched_on_request_or_with_too_few_conflicts(
    options, min_conflict_count, large_table, monkeypatch
):
    monkeypatch.setattr(sampling, "MIN_CONFLICT_COUNT", min_conflict_count)
    result = trainer.find_shortcuts(large_table, target="shape", size=56, **options)
    assert np.sum(result.shortcuts[0].train_counts) == TRAIN_COUNT
    assert "sampled" not in [issue.kind for issue in result.data_issues]


def call_stress(table, size, **options):
    def predict(images):
        return [[0, np.mean(image) - 200] for image in images]

    options |= {"classes": ["disc", "square"], "search_size": size, "pictures": 4}
    return trainer.stress(predict, table, **options)


@pytest.mark.parametrize(
    ("function", "options", "train_count"),
    [
        (trainer.find_shortcuts, {}, SAMPLE_SIZE),
        (call_stress, {}, SAMPLE_SIZE),
        (call_stress, {"screen": False}, TRAIN_COUNT),
    ],
)
def test_a_check_embeds_only_the_sample(function, options, train_count, large_table):
    with mock.patch("trainer.training.embedding.extract_embeddings") as spy:
        spy.side_effect = extraction.extract_embeddings
        result = function(large_table, target="shape", size=56, **options)
    assert [len(call.args[0]) for call in spy.call_args_list] == [train_count + 16 + 32]
    is_reported = "sampled" in [issue.kind for issue in result.data_issues]
    assert is_reported == (train_count == SAMPLE_SIZE)
