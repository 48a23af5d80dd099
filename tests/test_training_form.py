"""The sidebar's training form: widgets keep their values, and the run uses those values."""

import io

import pytest
from helpers import read_csv, write_csv, write_noise
from pages import (
    click_button,
    find_widget,
    get_heat_map_captions,
    get_visible_text,
    open_app,
    rerun,
    set_widget,
    visit_page,
)
from tiny_encoder import write_encoder

import trainer
from streamlit_app.sidebar import training_form
from trainer.data.sources import uploads
from trainer.models.config import TrainConfig
from trainer.runs import jobs, store, worker
from trainer.training import duration_estimate


@pytest.fixture
def form(shapes, home, tmp_path, monkeypatch):
    """The form for a table with a numeric column and an id column. Its jobs never start."""
    monkeypatch.setattr(jobs, "_launch_worker", lambda run, state: None)
    header, *rows = read_csv(shapes)
    rows = [
        (shapes.parent / path, *cells, 20 + index % 40, f"o{index}")
        for index, (path, *cells) in enumerate(rows)
    ]
    table = write_csv(tmp_path / "t.csv", [(*header, "age", "owner"), *rows])
    app = set_widget(open_app("audit"), "Data", "A path on this machine")
    return set_widget(set_widget(app, "Table, directory or zip", str(table)), "Target", "shape")


def start_training(app):
    click_button(click_button(app, "Review and train"), "Start training")
    return store.list_runs()[0]


def test_no_change_resets_another_widget(form):
    for label, value in {
        "Methods": ["vanilla", "echoes", "lff"],
        "Keep together by": "owner",
        "Image size": 56,
        "Seed": 3,
        "Change": ["epochs", "alpha"],
        "epochs": 2,
        "alpha": 0.25,
        "Biases": ["colour", "age"],
        "Cut age into bands at": "thirty",
    }.items():
        set_widget(form, label, value)
    assert "edges as numbers" in get_visible_text(form.sidebar)
    set_widget(form, "Cut age into bands at", "30")
    set_widget(form, "Methods", ["vanilla", "active-pd"])
    assert find_widget(form, "Change").value == ["epochs"]
    set_widget(form, "Biases", [])
    assert "until a bias is chosen: Active PD" in get_visible_text(form.sidebar)
    set_widget(form, "Methods", ["vanilla", "echoes"])
    set_widget(form, "Biases", ["colour", "age"])
    set_widget(set_widget(form, "Target", "background"), "Target", "shape")

    config = start_training(visit_page(form, "results")).read_record().config
    assert config.methods == ("vanilla", "echoes", "active-pd")
    assert (config.id_column, config.size, config.seed) == ("owner", 56, 3)
    assert (config.settings, config.bins) == ({"epochs": 2, "alpha": 0.25}, {"age": (30,)})


def test_a_rerun_with_stale_widget_values_changes_no_selection(form):
    """The browser sends such a rerun if one starts before it has received the previous result."""
    set_widget(set_widget(form, "Biases", ["colour"]), "Keep together by", "owner")
    for label, values in (
        ("Target", ["colour", "shape"]),
        ("Data", ["Demo: generated shapes", "A path on this machine"]),
    ):
        for value in values:
            find_widget(form, label).set_value(value)
            stale_states = form._tree.get_widget_states()
            for _ in range(3):
                form._run(stale_states)
    assert find_widget(form, "Biases").value == ["colour"]
    assert find_widget(form, "Methods").value == ["vanilla", "echoes", "active-pd", "echo-pd"]
    assert find_widget(form, "Keep together by").value == "owner"
    assert "Left out" not in get_visible_text(form.sidebar)


def test_the_table_of_an_upload_stays_selected(form, shapes):
    content = shapes.read_bytes()
    paths = list(shapes.parent.glob("images/*"))
    images = [(f"images/{path.name}", io.BytesIO(path.read_bytes())) for path in paths]
    upload = uploads.save_upload(
        [(name, io.BytesIO(content)) for name in ("a.csv", "b.csv")] + images
    )
    set_widget(set_widget(rerun(form), "Data", f"Uploaded: {upload.name}"), "Table", "b.csv")
    set_widget(set_widget(form, "Data", "Upload a zip"), "Data", f"Uploaded: {upload.name}")
    assert find_widget(visit_page(form, "runs"), "Table").value == "b.csv"


@pytest.mark.parametrize(
    ("label", "value", "expected"),
    [("Image size", 5000, "from 16 to 1024"), ("epochs", 0, "from 1 to 10000")],
)
def test_a_number_out_of_range_stops_the_form(label, value, expected, form):
    set_widget(form, "Change", ["epochs"])
    assert not find_widget(form, label).proto.has_max or find_widget(form, label).proto.max > 1e15
    page_text = get_visible_text(set_widget(form, label, value).sidebar)
    assert expected in page_text
    assert "Review and train" not in page_text


def test_the_review_lists_what_will_run_and_stays_open_when_a_job_ends(form):
    other_run = store.create_run(TrainConfig(data="demo"))
    set_widget(set_widget(form, "Seed", 3), "Fraction", 0.955)
    assert find_widget(form, "Fraction").proto.format % 0.955 == "0.955"
    page_text = get_visible_text(click_button(form, "Review and train"))
    for text in (
        "Search the training",
        "Train Vanilla",
        "Train Echo PD",
        "seed 3",
        "fraction 0.955",
    ):
        assert text in page_text
    assert "too few images to search" not in page_text
    other_run.write_state(store.RunState(status="done"))
    assert "has finished" in get_visible_text(rerun(form).sidebar)
    assert "Start training" not in get_visible_text(click_button(form, "Start training"))


def test_the_review_warns_of_too_few_images_to_search(form, tmp_path):
    for index in range(20):
        write_noise(tmp_path / "pets" / ("cat", "dog")[index % 2] / f"{index}.png", index)
    set_widget(form, "Table, directory or zip", str(tmp_path / "pets"))
    page_text = get_visible_text(click_button(form, "Review and train"))
    assert "too few images to search for shortcuts: that takes 60" in page_text
    assert "Search the training" not in page_text


def test_the_review_corrects_a_mistyped_backbone(form, in_process_conversion, monkeypatch):
    assert find_widget(form, "Backbone").proto.accept_new_options
    # AppTest cannot type a new option, so the name is offered as one.
    monkeypatch.setattr(training_form, "_TIMM_BACKBONES", ["timm/resnet-18"])
    set_widget(rerun(form), "Backbone", "timm/resnet-18")
    assert "Is it timm/resnet18?" in get_visible_text(click_button(form, "Review and train"))


def test_an_uploaded_encoder_supports_training_heat_maps_and_the_image_table(form, tmp_path):
    set_widget(set_widget(form, "Methods", ["vanilla"]), "Backbone", "Upload an ONNX encoder")
    assert "Upload the encoder" in get_visible_text(form.sidebar)
    content = write_encoder(tmp_path / "custom.onnx").read_bytes()
    set_widget(form, "ONNX encoder", ("custom.onnx", content, ""))
    page_text = get_visible_text(click_button(form, "Review and train"))
    assert "Backbone: custom.onnx, at 48 px." in page_text
    assert "(under Scale pixels as)" in page_text
    run = start_training(set_widget(form, "Scale pixels as", "-1..1"))
    worker.execute_run(run)
    assert trainer.load_model(run.models / "vanilla").card.config.normalise == "-1..1"

    app = open_app(task=run.name)
    assert "on too few images to be sure" in get_visible_text(app.main)  # It has 32 test images.
    assert "Vanilla: " in get_heat_map_captions(app)
    set_widget(visit_page(app, "export"), "Prepare the table", True)
    assert "Download the table" in get_visible_text(app)


def test_full_mode_is_reviewed_with_its_size_and_duration(form, monkeypatch):
    monkeypatch.setattr(duration_estimate, "estimate_seconds", lambda *arguments: 600)
    set_widget(set_widget(form, "How", "Full: the paper's recipe"), "Image size", 32)
    review = get_visible_text(click_button(form, "Review and train"))
    assert ("at 32 px" in review, "about 10 min" in review) == (True, True)
    click_button(form, "Start training")
    assert store.list_runs()[0].read_record().config.preset == "paper"


def test_the_best_preset_shows_its_duration_and_provisional_findings(form, monkeypatch):
    monkeypatch.setattr(duration_estimate, "estimate_seconds", lambda *arguments: 600)
    set_widget(form, "How", "Best: a fine-tuned backbone")
    set_widget(set_widget(form, "Change", ["fine_tune_steps"]), "fine_tune_steps", 50)
    review = get_visible_text(click_button(form, "Review and train"))
    assert (review.count("Then fine-tune its backbone"), "about 10 min" in review) == (1, True)
    click_button(form, "Start training")
    (run,) = store.list_runs()
    assert run.read_record().config.get_settings("echo-pd")["fine_tune_steps"] == 50

    monkeypatch.setattr(jobs, "list_active_jobs", lambda: [run])
    monkeypatch.setattr(
        store.Run, "read_state", lambda run: store.RunState(status="running", provisional="*Blur*")
    )
    assert [box.value for box in rerun(form).sidebar.info] == [r"\*Blur\*"]
