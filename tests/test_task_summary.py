"""A task's description, its sample image, and the explanation of its recommendation."""

import numpy as np
import pytest
from helpers import copy_models, encode_image

from scripts.draw_samples import draw_controls
from trainer.cli.formatting import format_models
from trainer.models import catalogue, samples
from trainer.models.assessments import assess_models
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery, make_data_config
from trainer.models.prediction import predict_embedding, require_crops
from trainer.models.recommendation import recommend_model
from trainer.reports import summary
from trainer.utils import files, paths

SHIPPED = [path.name for path in files.list_visible_directories(paths.SHIPPED_MODELS)]


def predict_label(model, content):
    pixels = np.stack(require_crops(content, model.card.preprocessing))
    prediction = predict_embedding(model, model.encoder.encode(pixels)[0])
    assert not prediction.unfamiliar
    return prediction.label


@pytest.mark.parametrize("task", SHIPPED)
def test_a_shipped_sample_shows_the_gain_of_the_recommended_model_or_says_not(
    task, converted_backbone
):
    collection = ModelCollection(catalogue.load_task(task))
    sample, method = samples.select_sample(collection), recommend_model(collection).method
    is_correct = {
        name: predict_label(collection.models[name], sample.content) == sample.label
        for name in {"vanilla", "active-pd", method}
    }
    assert (is_correct["vanilla"], is_correct["active-pd"]) == (False, True)
    assert is_correct[method] == (task != "smiling")
    assert is_correct[method] != (f"{collection.titles[method]} misses it" in sample.note)
    # A model that gave one class to every drawing would pass the checks above.
    if control := draw_controls().get(task):
        assert predict_label(collection.models[method], encode_image(control)) != sample.label


@pytest.mark.parametrize("task", SHIPPED)
def test_a_recommendation_discloses_a_higher_test_score(task):
    collection = ModelCollection(catalogue.load_task(task))
    worst = {
        name: result.metrics.worst_group_accuracy
        for name, result in assess_models(collection).items()
    }
    is_beaten = worst[recommend_model(collection).method] < max(worst.values())
    for text in (summary.explain_recommendation(collection), format_models(collection.models)):
        assert ("On test images, the worst group of" in text) == is_beaten


def test_a_run_s_sample_is_a_test_image_that_shows_the_gain(demo_models):
    collection, card = ModelCollection(demo_models), demo_models["vanilla"].card
    gallery = Gallery(demo_models["vanilla"], make_data_config(card, "demo"))
    sample = samples.select_sample(collection, gallery)
    pixels = np.stack(require_crops(sample.content, card.preprocessing))
    models = [demo_models[name] for name in ("vanilla", recommend_model(collection).method)]
    predictions = [predict_embedding(model, model.encoder.encode(pixels)[0]) for model in models]
    assert [prediction.label == sample.label for prediction in predictions] == [False, True]
    assert "picked because" in sample.note


def test_a_task_without_a_description_is_described_by_its_labels(tmp_path):
    collection = ModelCollection(copy_models(catalogue.load_task("blond"), tmp_path))
    description = summary.describe_skew(collection)
    assert "the class goes with 'Male' 60% of the time" in description
    assert description.endswith("worst group: Blond hair · Male.")
