"""Transforms on the Try page, and the audits that need no bias labels."""

import re
from functools import partial

import pytest
from pages import (
    click_button,
    create_finished_run,
    find_widget,
    get_visible_text,
    open_app,
    run_queued_audit,
    set_widget,
    train_on_stamps,
)

from trainer import api
from trainer.data.sources import demo
from trainer.runs import jobs, store
from trainer.utils import paths


@pytest.fixture(scope="module")
def run(shared, converted_backbone):
    data, models = train_on_stamps(shared)
    return create_finished_run(models.values(), data=str(data), size=demo.SIZE)


def test_a_transform_shows_the_predictions_before_and_after(run):
    app = open_app(task=run.name)
    first_option = find_widget(app, "Edit").options[0]
    assert first_option == "Adding “Mark at the top right” (found in the data)"
    assert get_visible_text(set_widget(app, "Edit", "mark-1").main).count("After: ") == 2
    set_widget(app, "Edit", "darken")
    weak_text = get_visible_text(set_widget(app, "Strength", 0.05).main)
    assert get_visible_text(set_widget(app, "Strength", 1.0).main) != weak_text


def test_an_audit_finds_the_shortcut_of_a_stored_model(run, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_launch_worker", store.Job.write_state)
    monkeypatch.setattr(paths, "get_audits_directory", lambda: tmp_path)
    app = set_widget(open_app("audit", task=run.name), "Or one of this task's models", "vanilla")
    app.selectbox(key="audit/data").set_value("A path on this machine").run()
    app.text_input(key="audit/path").set_value(run.read_record().config.data).run()
    page_text = get_visible_text(run_queued_audit(click_button(app, "Audit")).main)
    assert "Mark at the top right: the model leans on it" in page_text
    assert re.search("disc · with Mark at the top right\\s+8 in training: against", page_text)
    assert "Next: train Echo PD" in page_text
    click_button(set_widget(app, "Question", "Which edits flip its answers?"), "Audit")
    assert "leans on it" not in get_visible_text(app.main)
    monkeypatch.setattr(api, "stress", partial(api.stress, pictures=2))
    assert "Mostly toward" in get_visible_text(run_queued_audit(app).main)
