import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import copy_models

import trainer
from scripts.ship_models import name_findings
from trainer.models import catalogue
from trainer.models.bias_matching import find_matching_bias
from trainer.models.collection import ModelCollection
from trainer.models.gains import compute_gain_over_vanilla
from trainer.models.recommendation import recommend_model
from trainer.utils import files
from trainer.utils.paths import SHIPPED_MODELS

TASKS = ("smiling", "narrow-eyes", "arched-eyebrows", "blond", "cars")


@pytest.mark.parametrize("task", TASKS)
def test_shipped_models_load_completely_and_state_their_terms(task):
    collection = ModelCollection(catalogue.load_task(task))
    assert list(collection.models) == ["vanilla", "echoes", "active-pd", "echo-pd"]
    vanilla, _, active_pd, echo_pd = collection.models.values()
    for model in collection.models.values():
        assert "non-commercial research" in model.card.terms
        scores = model.scores
        assert scores.is_correct.mean() == model.card.metrics.accuracy
        by_group = pd.Series(scores.is_correct).groupby([scores.labels, *scores.bias_labels.T])
        assert by_group.mean().mean() == pytest.approx(model.card.metrics.average_group_accuracy)
        assert bool(model.head.proxies) == (model in (active_pd, echo_pd))
        assert (model.get_scores("val"), model.get_assignments("train")) == (None, None)
    for name in ("echoes", "active-pd", "echo-pd"):
        assert compute_gain_over_vanilla(collection, name).is_clear
    assert all(find_matching_bias(collection, s) for s in collection.shortcuts if s.countered)
    has_age = any(bias.name == "Young" for bias in collection.card.biases)
    assert has_age == any("Apparent age" in bias.name for bias in echo_pd.proxy_attributes)
    assert recommend_model(collection).method != "vanilla"
    assert (
        active_pd.card.metrics.average_group_accuracy >= vanilla.card.metrics.average_group_accuracy
    )


@pytest.mark.parametrize("task", TASKS)
def test_shipped_findings_have_the_names_that_the_script_writes(task, home, tmp_path):
    models = copy_models(catalogue.load_task(task), tmp_path)
    attributes = models["echo-pd"].proxy_attributes
    names = {attribute.name.partition(" (")[0]: attribute.values for attribute in attributes}
    if task == "cars":
        assert names["Object beside the car"] == ("a road sign", "a horse")
    elif task != "blond":
        assert names["Apparent age"] == ("younger", "older")
    notes_path = models["echo-pd"].folder / "notes.json"
    expected = json.loads(notes_path.read_text("utf-8"))
    suggestions = {key: item for key, item in expected["shortcuts"].items() if item["suggestion"]}
    notes_path.write_text(json.dumps(expected | {"shortcuts": suggestions}), "utf-8")
    name_findings(notes_path.parents[1])
    assert json.loads(notes_path.read_text("utf-8")) == expected


def list_test_images(task, card, real_data):
    """Return the test image paths by group, without using Evenhand's loaders."""
    if task == "cars":
        directories = sorted((real_data / "cars").glob("*/test/*"))
        return {
            tuple(re.findall("urban|country", directory.name)): sorted(directory.glob("*.jpg"))
            for directory in directories
        }
    table = pd.read_csv(real_data / "celeba" / f"{task}.csv", dtype=str).query("split == 'test'")
    groups = table.groupby([attribute.name for attribute in (card.target, *card.biases)])
    return {group: [real_data / "celeba" / path for path in rows["path"]] for group, rows in groups}


@pytest.mark.parametrize("task", TASKS)
def test_shipped_models_reproduce_their_stored_scores_on_real_images(
    task, real_data, converted_backbone
):
    models = catalogue.load_task(task)
    card = models["vanilla"].card
    groups = list_test_images(task, card, real_data)
    count_per_group = 24 // len(groups)
    paths = [path for group_paths in groups.values() for path in group_paths[:count_per_group]]
    labels = np.repeat([card.target.values.index(group[0]) for group in groups], count_per_group)
    embeddings = trainer.embed(paths, **card.preprocessing.model_dump())
    actual = np.hstack([model.head.predict_probabilities(embeddings) for model in models.values()])
    stored = np.hstack([model.scores.probabilities for model in models.values()])
    # The stored rows have no paths, so each image is matched with the nearest row.
    distances = np.abs(actual[:, None] - stored).max(axis=2)
    assert distances.min(axis=1).max() < 0.005
    assert list(models["vanilla"].scores.labels[distances.argmin(axis=1)]) == list(labels)
    assert max(model.is_ood(embeddings).mean() for model in models.values()) < 0.05


def test_shipped_models_are_small():
    assert 0 < files.compute_directory_size(SHIPPED_MODELS) < 25_000_000


def test_the_car_model_classifies_plain_photos_and_responds_to_swaps(real_data, converted_backbone):
    records = trainer.predict("cars/active-pd", sorted(real_data.glob("car-photos/test/*/*"))[1::2])
    assert np.mean([f"/{record['label']}/" in record["path"] for record in records]) >= 0.85
    urban = [[swap["probabilities"]["urban"] for swap in record["swaps"]] for record in records]
    assert sum(max(row) - min(row) for row in urban) / len(urban) > 0.2


def test_real_face_crops_have_predictions(real_data, converted_backbone):
    for directory in ("celeba/img_align_celeba", "utkface"):
        paths = sorted((real_data / directory).iterdir())[::500]
        assert [r for r in trainer.predict("smiling/vanilla", paths) if "error" in r] == []
    tight_crop = real_data / "celeba/img_align_celeba/195995.jpg"
    assert trainer.predict("smiling/vanilla", tight_crop)[0]["faces"] == 1
