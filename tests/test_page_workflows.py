"""Multi-step workflows on the Shortcuts and Export pages, run by AppTest."""

import onnxruntime
import pandas as pd
import pytest
from helpers import encode_image, load_portrait
from pages import (
    click_button,
    create_finished_run,
    download_file,
    download_rows,
    find_widget,
    get_heat_map_captions,
    get_selected_label,
    get_visible_text,
    open_app,
    rerun,
    set_widget,
    upload_files,
    visit_page,
)

import trainer
from trainer.data.sources import demo
from trainer.models.assessments import assess_models
from trainer.models.collection import ModelCollection
from trainer.runs import jobs, store, worker
from trainer.utils import paths


@pytest.fixture(scope="module")
def unlabelled_run(demo_models):
    """A run on the demo with no bias labels, in the home that has the demo's embeddings."""
    options = {"biases": [], "methods": ["vanilla", "echo-pd"], "settings": {"epochs": 2}}
    return store.find_run_of_model(trainer.train("demo", **options)["vanilla"])


@pytest.fixture(autouse=True)
def isolated_notes_and_runs(unlabelled_run, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "get_notes_directory", lambda: tmp_path / "notes")
    existing_runs = set(store.list_runs())
    yield
    for run in set(store.list_runs()) - existing_runs:
        jobs.delete(run)


@pytest.fixture
def run(unlabelled_run):
    """A copy of `unlabelled_run` that a test may change."""
    models = [trainer.load_model(unlabelled_run.models / name) for name in ("vanilla", "echo-pd")]
    return create_finished_run(models, **dict(unlabelled_run.read_record().config))


def test_name_check_and_reject_a_shortcut(run, monkeypatch):
    app = open_app("shortcuts", task=run.name)
    assert "Found 2 shortcuts" in get_visible_text(app.main)
    assert "Labels that are likely wrong" in get_visible_text(app.main)
    assert len(download_rows(app, "conflicts")) == 62  # The demo has 2 × (29 + 2) of them.
    set_widget(app, "Show heat maps", True)
    assert "Vanilla: " in get_visible_text(app.main).partition("Show heat maps")[2]
    set_widget(app, "Show heat maps", False)

    sides = {"Side typical of disc": "dotted", "Side typical of square": "striped"}
    for label, name in ({"What it is": "<b>wall"} | sides).items():
        find_widget(app, label).set_value(name)
    assert get_selected_label(click_button(app, "Save names").main.radio[0]) == "<b>wall (inferred)"
    set_widget(app, "Label images", True).main.pills[0].set_value(0)
    page_text = get_visible_text(click_button(app, "Save and go on").main)
    assert "1 of 120 done" in page_text
    assert "You agree with the inferred side on" in page_text

    app.main.radio[0].set_value(1)
    find_widget(rerun(app), "What it is").set_value("paint")
    assert get_selected_label(click_button(app, "Save names").main.radio[0]) == "paint (inferred)"

    monkeypatch.setattr(jobs, "_launch_worker", store.Run.write_state)
    existing_runs = set(store.list_runs())
    click_button(app, "Reject it and retrain")
    (new_run,) = set(store.list_runs()) - existing_runs
    assert new_run.read_record().config.rejected == (2,)
    worker.execute_run(new_run)
    app = open_app(task=new_run.name)
    assert "Proxy for <b>wall (inferred): 0 is “dotted”" in get_visible_text(app.main)
    assert len(app.main.slider) == 1
    assert "Echo PD: " in get_heat_map_captions(app)


def test_a_url_restores_the_selected_models_on_every_page(run):
    app = open_app("fairness", task=run.name, model="vanilla")
    assert (find_widget(app, "Models").value, len(app.metric)) == (["vanilla"], 1)
    assert "Use Echo PD" in get_visible_text(visit_page(app, "export").main)
    assert app.query_params == {"task": run.name, "model": "vanilla"}


def test_every_page_and_download_follows_the_threshold_after_a_reload(run):
    def get_worst_group_accuracy():
        collection = ModelCollection({"echo-pd": trainer.load_model(run.models / "echo-pd")})
        return assess_models(collection)["echo-pd"].metrics.worst_group_accuracy

    initial_accuracy = get_worst_group_accuracy()
    app = open_app("export", task=run.name)
    app.main.slider[0].set_value(0.01)
    session = onnxruntime.InferenceSession(download_file(app, "Download ONNX, threshold 0.01"))
    assert session.get_modelmeta().custom_metadata_map["evenhand_threshold"] == "0.01"
    assert (accuracy := get_worst_group_accuracy()) < initial_accuracy - 0.1
    assert b"decision" in download_file(app, "Download script")
    assert f">{accuracy:.1%} (" in download_file(app, "Download report").decode()
    headline = open_app("fairness", task=run.name).container(key="headline-echo-pd")
    assert f"{accuracy:.1%}" in get_visible_text(headline)

    app = open_app(task=run.name)
    card_text = get_visible_text(app.container(key="answer-echo-pd"))
    assert "over the threshold of 1%" in card_text
    assert "disc: " not in card_text
    images = {"face.png": load_portrait(), "disc.png": demo.draw_shape("disc", "dots", "blue", 1)}
    upload_files(app, [(name, encode_image(image), "image/png") for name, image in images.items()])
    assert "Unlike its training images" in get_visible_text(app.container(key="answer-echo-pd"))
    face, disc = download_rows(app, "Download predictions")
    assert (face["echo-pd"], face["note"]) == ("", "Unlike its training images")
    assert disc["echo-pd threshold"] == "0.01"
    assert (disc["echo-pd"] == "square") == (float(disc["echo-pd P(square)"]) > 0.01)


def test_the_image_table_downloads_in_the_order_of_the_data(demo_models):
    run = create_finished_run([demo_models["vanilla"]], data="demo")
    app = set_widget(open_app("export", task=run.name), "Prepare the table", True)
    table = pd.DataFrame(download_rows(app, "Download the table"))
    assert list(table["label"]) == [row.cells[0] for row in demo.describe_source().rows]
    test = table[table["split"] == "test"]
    assert (test["vanilla"] == test["label"]).mean() == demo_models["vanilla"].card.metrics.accuracy
