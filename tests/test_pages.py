"""The content and state of each page, and their handling of deleted items, run by AppTest."""

import io
import re
import shutil

import numpy as np
import pytest
from helpers import QUICK, draw_two_faces, encode_image, load_portrait
from pages import (
    click_button,
    create_finished_run,
    download_rows,
    find_widget,
    get_visible_text,
    list_download_names,
    open_app,
    rerun,
    set_widget,
    train_on_stamps,
    upload_files,
    visit_page,
)
from stamps import write_stamp_classes

import trainer
from streamlit_app import authentication
from trainer.data.sources import demo, uploads
from trainer.models import heat_maps
from trainer.models.config import TrainConfig
from trainer.runs import jobs, store
from trainer.utils import trash


@pytest.fixture(scope="module")
def stamps(shared, converted_backbone):
    return train_on_stamps(shared)


@pytest.fixture(scope="module")
def ambiguous_stamps(texture_encoder, tmp_path_factory):
    table = write_stamp_classes(tmp_path_factory.mktemp("stamp-classes"))
    options = {"methods": ["vanilla", "echo-pd"], "settings": QUICK["settings"]}
    options |= {"backbone": texture_encoder, "out": table.with_name("models")}
    return table, trainer.train(table, **options)


@pytest.fixture
def run(stamps, home):
    return create_finished_run(stamps[1].values(), data=str(stamps[0]))


@pytest.fixture
def uploaded_run(stamps, home):
    """A run on an upload of the stamps data, created while no token is set."""
    directory = stamps[0].parent
    images = [(path.name, io.BytesIO(path.read_bytes())) for path in directory.glob("*.png")]
    content = stamps[0].read_text().replace(f"{directory}/", "").encode()
    upload = uploads.save_upload([("data.csv", io.BytesIO(content)), *images])
    return create_finished_run(stamps[1].values(), data=str(upload))


@pytest.fixture
def no_workers(monkeypatch):
    monkeypatch.setattr(jobs, "_launch_worker", store.Run.write_state)


def count_images(area):
    return sum(node.proto.body.count("data:image/jpeg") for node in area.html)


def test_the_first_screen_summarises_the_task_and_defines_its_terms(home):
    app = open_app()
    page_text = get_visible_text(app.main)
    assert "the smiling people were mostly young women" in page_text
    assert re.search(r"gets \d+% right on its worst group: Smiling · Male · Not young", page_text)
    for term in ("Active PD: ", "Worst group: the kind of", "Proxy, or stand-in: ", "PD is short"):
        assert term in page_text
    assert "is recommended from its results on validation images" in page_text
    assert "Wrong" in get_visible_text(app.container(key="answer-vanilla"))
    assert "Right" in get_visible_text(app.container(key="answer-active-pd"))
    assert "Upload them under Train" in page_text

    app.slider[0].set_value(1.0)
    assert "points from neutral" in rerun(app).metric[0].delta
    assert set_widget(app, "Task", "narrow-eyes").slider[0].value == 0.5
    set_widget(app, "Task", "cars")
    for page in ("try", "fairness", "shortcuts"):
        assert "Country object: a horse." in get_visible_text(visit_page(app, page).main)


def test_a_shipped_task_explains_its_missing_images_and_shows_counts(home):
    page_text = get_visible_text(open_app("fairness", task="smiling", group="6", of="vanilla"))
    assert "Smiling · Male · Not young" in page_text
    assert re.search(r"Vanilla gets \d+ of these 125 test images right", page_text)
    assert "may not be passed on" in page_text
    page_text = get_visible_text(open_app("shortcuts", task="cars"))
    assert "in training: against the shortcut" in page_text
    assert not re.search(r"--[a-z]", page_text)
    app = open_app("fairness", task="smiling", group="-1", of="vanilla")
    assert "One group" not in get_visible_text(app)


def test_the_url_selects_the_tab_and_a_missing_task_is_reported(home):
    assert "coloured groups" in get_visible_text(open_app("fairness", tab="the-skew-behind-it"))
    app = open_app("fairness", task="<b>gone")
    assert "There is no task '<b>gone'" in get_visible_text(app.main)
    assert (len(app.metric), find_widget(app, "Task").value) == (0, None)
    assert set_widget(app, "Task", "blond").query_params == {"task": "blond"}
    assert set_widget(app, "Models", ["vanilla"]).query_params["model"] == "vanilla"
    assert len(app.metric) == 1


def test_a_shortcut_has_a_class_by_value_grid_and_a_slider_with_examples(run):
    app = open_app("shortcuts", task=run.name)
    (grid,) = (node.proto.body for node in app.main.html if "<section" in node.proto.body)
    cells = grid.split("<section")[1:]
    pattern = r"(disc|square) · (with\w*) Mark.*?</b>.*training: (the usual|against)"
    assert [re.search(pattern, cell, re.S).groups() for cell in cells] == [
        ("disc", "without", "the usual"),
        ("disc", "with", "against"),
        ("square", "without", "against"),
        ("square", "with", "the usual"),
    ]
    assert [cell.count("<img") for cell in cells] == [8] * 4
    assert "held-out images, or edited copies" in get_visible_text(app.main)

    page_text = get_visible_text(visit_page(app, "try").main)
    assert "Proxy for Mark at the top right (inferred): 0 is “without”, 1 is “with”" in page_text
    assert count_images(app.main) == 1 + 2 * 4
    assert "Sample: one of the test images" in page_text
    # Only two test images conflict with the stamp, which is too few for a worst-group accuracy.
    assert "Too few test images go against that" in page_text
    assert "in testing: too few images" in page_text


def test_the_step_bar_links_each_page_to_the_next(run):
    app = open_app(task=run.name)
    route = []
    while links := app.container(key="steps").page_link:
        route.append(links[0].proto.page)
        assert f"task={run.name}" in links[0].proto.query_string
        visit_page(app, route[-1])
    assert route == ["shortcuts", "fairness", "export"]
    labels = {button.label for button in app.download_button}
    assert labels >= {"Download ONNX", "Download script", "Download report"}


@pytest.mark.parametrize(("label", "expected"), [("Accept", ((), (1,))), ("Reject", ((1,), ()))])
def test_an_ambiguous_finding_can_be_decided(label, expected, ambiguous_stamps, home, no_workers):
    data, models = ambiguous_stamps
    first_run = create_finished_run(models.values(), data=str(data))
    app = open_app("fairness", task=first_run.name)
    assert [metric.label for metric in app.metric] == ["Worst measured group"]
    expected_step = "Next: say whether “Mark at the top right (inferred)” is a shortcut"
    assert expected_step in get_visible_text(app.main)
    assert "it may be the class itself" in get_visible_text(visit_page(app, "shortcuts").main)
    click_button(app, f"{label} it and retrain")
    (config,) = (run.read_record().config for run in store.list_runs() if run != first_run)
    assert (config.rejected, config.accepted) == expected
    assert "is queued. Its findings come next" in get_visible_text(app.main)


def test_runs_have_names_and_show_what_differs(run, stamps):
    second_run = create_finished_run(stamps[1].values(), data=str(stamps[0]), seed=3, biases=())
    app = open_app("runs", task=second_run.name)
    assert {"data, run 1 (default options)", "data, run 2 (no biases; seed 3)"} <= {
        *find_widget(app, "Task").options
    }
    next(box for box in app.main.text_input if box.value == second_run.title).set_value("*Mine*")
    next(button for button in app.button if second_run.name in button.form_id).click()
    assert "*Mine* (no biases; seed 3)" in find_widget(rerun(app), "Task").options
    assert find_widget(app, "Task").value == second_run.name
    assert {"mine-vanilla.onnx", "data-run-1-vanilla.onnx"} <= {*list_download_names(app)}
    assert "mine-report.html" in list_download_names(visit_page(app, "export"))
    run.rename("Mine!")
    names = list_download_names(visit_page(app, "runs"))
    assert len(set(names)) == len(names) == 4


def test_only_the_latest_finished_job_keeps_a_card_and_cards_can_be_dismissed(home):
    runs = [store.create_run(TrainConfig(data="demo")) for _ in range(3)]
    app = open_app("audit")
    runs[0].write_state(store.RunState(status="failed", error="It needs a bias (--bias COLUMN)."))
    for run in runs[1:]:
        run.write_state(store.RunState(status="done"))
    page_text = get_visible_text(rerun(app).sidebar)
    assert (page_text.count("Use the new models"), page_text.count("Dismiss")) == (1, 2)
    assert "It needs a bias (under Biases)." in page_text
    click_button(click_button(app, "Dismiss"), "Dismiss")
    assert "Dismiss" not in get_visible_text(app.sidebar)


def test_a_data_path_that_failed_for_one_task_works_for_another(stamps, home, monkeypatch):
    directory = stamps[0].parent / "models"
    monkeypatch.setenv("EVENHAND_MODELS", str(directory))
    app = open_app("shortcuts")
    label = "The path of the data that these models were trained on"
    assert set_widget(app, label, str(stamps[0])).error
    set_widget(app, "Task", str(directory))
    assert count_images(set_widget(app, label, str(stamps[0])).main) >= 32
    assert count_images(open_app("shortcuts", task=str(directory)).main) >= 32  # After a reload.


def test_images_reload_after_the_cache_is_deleted(stamps, home, tmp_path):
    """The cache holds the extracted files of a zip, and likewise the demo's images."""
    directory = shutil.copytree(stamps[0].parent, tmp_path / "data", ignore=lambda *_: ["models"])
    (directory / "data.csv").write_text(stamps[0].read_text().replace(f"{stamps[0].parent}/", ""))
    run = create_finished_run(
        stamps[1].values(), data=shutil.make_archive(directory, "zip", directory)
    )
    app = open_app("fairness", task=run.name, group="0", of="vanilla")
    assert count_images(app)
    jobs.delete_cache()
    assert count_images(visit_page(app, "shortcuts").main) >= 32
    assert not app.error


def test_other_sessions_report_a_deletion(uploaded_run, home):
    (name,) = uploads.list_uploads()
    run = uploaded_run
    run.write_state(store.RunState(status="cancelled"))
    app, runs_app = open_app("shortcuts", task=run.name), open_app("runs")
    set_widget(app, "Data", f"Uploaded: {name}")
    jobs.delete_upload(name)
    rerun(app)
    for area in (app.main, app.sidebar, click_button(runs_app, "Carry on").main):
        assert f"The data set {name!r} was deleted" in get_visible_text(area)
        assert str(home) not in get_visible_text(area)
    assert find_widget(app, "Data").value == f"Uploaded: {name}"

    click_button(runs_app, "Delete run")
    jobs.delete(run)
    for page in (
        click_button(runs_app, "Yes, delete"),
        rerun(app),
        visit_page(app, "try"),
        visit_page(app, "runs"),
    ):
        assert "The run “data, run 1” was deleted" in get_visible_text(page)
        assert str(home) not in get_visible_text(page)
    trash.find_item("run", run.name).restore()
    assert visit_page(app, "fairness").metric


def test_runs_on_uploads_still_work_after_a_token_is_set(uploaded_run, monkeypatch, no_workers):
    monkeypatch.setenv("EVENHAND_TOKEN", "a token for this test")
    assert not open_app("runs").button
    monkeypatch.setattr(authentication, "is_signed_in", lambda cookies: True)
    uploaded_run.write_state(store.RunState(status="cancelled"))
    app = open_app("shortcuts", task=uploaded_run.name)
    assert count_images(app.main) >= 32
    assert not click_button(visit_page(app, "runs"), "Carry on").error
    assert uploaded_run.read_state().status == "queued"


def test_the_prediction_table_lists_every_upload_with_its_selected_face(home):
    app = open_app()
    files = {"two.png": encode_image(draw_two_faces()), ".one.png": encode_image(load_portrait())}
    upload_files(app, [(name, content, "image/png") for name, content in files.items()])
    rows = download_rows(click_button(app, "Face 2"), "Download predictions")
    assert [(row["file"], row["face"], row["faces"], row["vanilla"]) for row in rows] == [
        ("two.png", "2", "2", "Smiling"),
        (".one.png", "1", "1", "Smiling"),
    ]
    assert float(rows[1]["vanilla P(Smiling)"]) > 0.5


def test_a_blank_heat_map_is_explained(run, monkeypatch):
    monkeypatch.setattr(heat_maps, "compute_heat_map", lambda model, embeddings: -np.ones((7, 7)))
    app = open_app(task=run.name, model="vanilla")
    upload_files(app, [("a.png", encode_image(demo.draw_shape("disc", "dots", "blue", 1)), "")])
    set_widget(app, "Show where each model looks", True)
    assert "Nothing is lit for Vanilla" in get_visible_text(app)
