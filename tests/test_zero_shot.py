"""Zero-shot names and bias labels. A colour classifier is the stub for the image-text model."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, copy_models, load_test_dataset, run_cli, write_csv
from pages import (
    click_button,
    create_finished_run,
    find_widget,
    get_visible_text,
    open_app,
    set_widget,
)
from safetensors import safe_open

import trainer
from scripts.embed_vocabulary import hash_phrases
from trainer.data import bias_descriptions
from trainer.encoders.extraction import load_training_crops
from trainer.encoders.patches import normalize_vectors
from trainer.encoders.preprocessing import DEFAULT_SIZES, Preprocessing
from trainer.models import annotations
from trainer.models.collection import ModelCollection
from trainer.utils import paths
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import SILENT
from trainer.zero_shot import attribute_labels, image_text, naming, vocabulary
from trainer.zero_shot.image_text import embed_images, embed_phrases  # Not replaced by the stub.

PAINT = "paint: mostly orange / mostly blue"


@pytest.fixture(autouse=True)
def stub_image_text_model(monkeypatch, tmp_path):
    """Give each image the shipped embedding of "mostly orange" or "mostly blue"."""
    shipped = vocabulary.load_vocabulary((), SILENT)
    by_phrase = dict(zip(shipped.phrases, shipped.embeddings, strict=True))
    orange, blue = by_phrase["mostly orange"], by_phrase["mostly blue"]
    by_phrase["tangerine"] = normalize_vectors(2 * orange - blue)

    def embed_colours(dataset, framing, progress):
        preprocessing = Preprocessing(framing=framing, size=42)
        crops = load_training_crops(dataset.paths, dataset.digests, preprocessing)
        red_minus_blue = [np.subtract(crop[..., 0], crop[..., 2], dtype=int) for crop in crops]
        return np.array([orange if d.max() > -d.min() else blue for d in red_minus_blue])

    def look_up_phrases(phrases, progress):
        return np.array([by_phrase.get(phrase, 0 * blue) for phrase in phrases])

    monkeypatch.setattr(image_text, "embed_images", embed_colours)
    monkeypatch.setattr(image_text, "embed_phrases", look_up_phrases)
    monkeypatch.setattr(paths, "get_notes_directory", lambda: tmp_path / "notes")


def test_the_shipped_embeddings_match_the_vocabulary():
    phrases = [phrase for _, phrase in vocabulary.list_shipped_phrases()]
    assert len(set(phrases)) == len(phrases) >= 1000
    assert max(map(len, phrases)) <= annotations.MAX_NAME_LENGTH
    with safe_open(vocabulary.EMBEDDINGS_FILE, "numpy") as file:
        assert file.metadata()["phrases"] == hash_phrases(phrases)
        assert file.get_tensor("phrases").shape == (len(phrases), 768)


def select_synthetic_phrases(effect_size, seed):
    """Phrase 0 depends on the attribute by `effect_size`, and phrase 1 on the correlated class."""
    rng = np.random.default_rng(seed)
    labels = np.arange(600) % 2
    values = labels ^ (rng.random(600) < 0.08)
    rows, is_held_out = naming.sample_rows(labels, values, rng.random(600))
    similarities = rng.normal(size=(600, 300))
    similarities[:, 0] += effect_size * values
    similarities[:, 1] += 10 * labels
    topics = [f"topic {index // 10}" for index in range(300)]
    candidates = vocabulary.Vocabulary(topics, list(map(str, range(300))), None)
    sample = similarities[rows], labels[rows], values[rows]
    return naming.select_phrases(*sample, is_held_out, 2, candidates)


def test_the_attribute_phrase_is_selected_over_the_class_phrase():
    for seed in range(5):
        suggestion = select_synthetic_phrases(3, seed)
        assert (suggestion.topic, suggestion.sides) == ("topic 0", ["", "0"])


def test_noise_gives_no_name():
    assert [select_synthetic_phrases(0, seed).topic for seed in range(30)] == [""] * 30


def test_an_attribute_equal_to_the_class_has_no_sample():
    labels = np.arange(100) % 2
    assert not len(naming.sample_rows(labels, labels, np.ones(100))[0])


def test_suggested_names_are_stored_and_can_be_overridden(demo_models, tmp_path):
    models = copy_models(demo_models, tmp_path)
    background, colour = trainer.name_shortcuts(models, "demo")
    assert background.name == "Background: no clear name"
    assert set(colour.side_names) == {"mostly orange", "mostly blue"}
    assert colour.name.endswith(" (model-labelled)")
    reloaded = trainer.load_model(models["echo-pd"].folder)
    assert reloaded.proxy_attributes[1].values == colour.side_names

    collection = ModelCollection(models)
    store, shortcut = collection.annotations, collection.shortcuts[1]
    assert store.get_attribute(shortcut).name.endswith(" (model-labelled)")
    store.rename(shortcut, "paint", ["one", "two"])
    trainer.name_shortcuts(models, "demo", phrases="Colour: tangerine")
    assert "tangerine" in store.get(shortcut).suggestion.as_text()
    assert store.get_attribute(shortcut).name == "paint (inferred)"
    store.rename(shortcut, "", ["", ""])
    assert "mostly blue" in store.get_attribute(shortcut).values


def test_the_dashboard_suggests_names(demo_models):
    run = create_finished_run(demo_models.values(), data="demo")
    app = click_button(open_app("shortcuts", task=run.name), "Suggest names")
    assert "There is no clear name" in get_visible_text(app.main)
    assert any("labelled" in option for option in app.main.radio[0].options)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("scene: in a city / in the countryside", ("in a city", "in the countryside")),
        ("scene:day/night/dusk", ("day", "night", "dusk")),
        (" scene : a b/w photo /  a  colour photo ", ("a b/w photo", "a colour photo")),
    ],
)
def test_a_description_is_parsed_with_any_spacing(text, values):
    bias = bias_descriptions.parse_description(text)
    assert (bias.name, bias.values) == ("scene (model-labelled)", values)


@pytest.mark.parametrize(
    "text", ["in a city / outside", "scene: city", "scene: a / ", "s: a / A", ": a / b"]
)
def test_an_invalid_description_raises(text):
    with pytest.raises(EvenhandError, match=r"slashes between|twice"):
        trainer.inspect("demo", bias_text=[text])


def test_few_noisy_queries_label_the_conflicting_images():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 4000)
    expected = labels ^ (rng.random(4000) < 0.04)
    inputs = rng.normal(size=(4000, 40))
    inputs[:, 0] += 6 * labels
    inputs[:, 1] += 6 * expected
    # The second phrase has an offset, which needs calibration.
    similarities = np.column_stack([np.zeros(4000), 4 * expected - 1 + rng.normal(size=4000)])
    queried = []

    def query_model(rows):
        queried.extend(rows)
        return [similarities[rows]]

    (scores,) = attribute_labels.propagate_scores(inputs, labels, query_model)
    assert len(queried) == len(set(queried)) < 300
    assert np.mean(scores.argmax(axis=1) == expected) > 0.97
    is_correct = attribute_labels.assign_values(inputs, labels, scores) == expected
    assert is_correct[expected != labels].mean() > 0.95 and is_correct.mean() > 0.995


@pytest.fixture
def zero_shot_model(shapes, converted_backbone, tmp_path):
    options = {"target": "shape", "methods": ["active-pd"], "bias_text": PAINT}
    return trainer.train(shapes, **options, **QUICK, out=tmp_path / "out")["active-pd"]


def test_a_description_replaces_a_bias_column(
    zero_shot_model, shapes, shape_models, tmp_path, monkeypatch
):
    monkeypatch.setitem(DEFAULT_SIZES, "whole", 56)  # `audit` and `inspect` take no size.
    card, frame = zero_shot_model.card, pd.read_csv(shapes)
    train = frame[frame["split"] == "train"]
    counts = pd.crosstab(train["shape"], train["colour"])[["orange", "blue"]]
    assert card.train_counts.tolist() == counts.to_numpy().tolist()
    assert f"'--bias-text={PAINT}'" in card.config.to_command()

    def evaluate_groups(**options):
        groups = trainer.evaluate(shape_models["vanilla"], shapes, **options).groups
        return {g.name.split(" · ")[0] + g.name.split()[-1]: g.accuracy for g in groups}

    assert evaluate_groups(biases=[], bias_text=[PAINT]) == evaluate_groups(biases=["colour"])
    metrics = trainer.evaluate(zero_shot_model, shapes, bias_text=[PAINT])
    assert metrics.groups == card.metrics.groups
    assert trainer.evaluate(zero_shot_model, shapes).untested

    predictions = np.where(frame["colour"] == "blue", "square", "disc")
    rows = [("path", "prediction"), *zip(frame["path"], predictions, strict=True)]
    table = write_csv(tmp_path / "predictions.csv", rows)
    audit = trainer.audit(table, shapes, target="shape", bias_text=[PAINT])
    assert [group.accuracy for group in audit.groups] == [1, 0, 0, 1]
    page = tmp_path / "values.html"
    result = run_cli("inspect", shapes, "--target=shape", f"--bias-text={PAINT}", f"--sides={page}")
    assert not result.returncode
    assert "paint (model-labelled) is a guess" in result.stderr
    heading = "shape: disc · paint (model-labelled): mostly blue</b>\n<div>21 images"
    assert heading in page.read_text(encoding="utf-8")


def test_the_dashboard_takes_a_description_and_shows_its_values(
    zero_shot_model, shapes, monkeypatch
):
    options = {"data": str(shapes), "target": "shape", "bias_text": [PAINT]}
    run = create_finished_run([zero_shot_model], **options)
    with monkeypatch.context() as patch:
        patch.delattr(image_text, "embed_images")  # Viewing a run needs no image-text model.
        app = open_app("shortcuts", task=run.name)
    assert re.search("square · .*mostly orange\n8 images", get_visible_text(app.main))
    set_widget(app, "Biases", [])
    assert "active-pd" not in find_widget(app, "Methods").value
    set_widget(app, "Describe a bias that has no column", PAINT)
    assert "active-pd" in find_widget(app, "Methods").value
    review = get_visible_text(click_button(app, "Review and train"))
    assert "Train Active PD" in review and "paint (model-labelled)" in review


def test_the_real_model_classifies_colours(converted_backbone, shapes):
    if not image_text.is_downloaded():
        pytest.skip("The image-text model is not in TEST_BACKBONES; `find --words` fetches it.")
    dataset = load_test_dataset(shapes, target="colour").split("val")
    phrases = ["mostly blue", "mostly orange"]
    embeddings = embed_phrases(phrases, SILENT)
    assert embeddings == pytest.approx(image_text.embed_phrases(phrases, SILENT), abs=2e-3)
    similarities = embed_images(dataset, "whole", SILENT) @ embeddings.T
    assert np.mean(similarities.argmax(axis=1) == dataset.labels) > 0.9


def test_findings_with_one_topic_get_distinct_names(demo_models, monkeypatch):
    suggestion = naming.Suggestion(topic="Setting", sides=["indoors", ""], held=1)
    monkeypatch.setattr(naming, "suggest_name", lambda *_: suggestion)
    assert [shortcut.name for shortcut in trainer.find_shortcuts("demo", words=True).shortcuts] == [
        "Setting: indoors / typical of square (model-labelled)",
        "Setting 2: indoors / B (model-labelled)",
    ]
