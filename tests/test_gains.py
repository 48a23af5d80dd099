"""What the report, the terminal and the Fairness page say that a model gained."""

import html
import json
import re

import numpy as np
import pytest
from helpers import copy_models
from pages import create_finished_run, get_visible_text, open_app

import trainer
from trainer.cli import formatting
from trainer.models import catalogue


@pytest.fixture
def models(tmp_path):
    """Two models of a task with two classes and one bias. Groups 0 and 3 conflict with it."""
    task = catalogue.load_task("blond")
    return copy_models({name: task[name] for name in ("vanilla", "active-pd")}, tmp_path)


def write_scores(model, correct_counts, image_counts):
    """Replace the test scores. Counts are per group, and each prediction has probability 0.7."""
    labels, bias_values = np.repeat(list(np.ndindex(2, 2)), image_counts, axis=0).T
    pairs = zip(correct_counts, image_counts, strict=True)
    is_correct = np.concatenate([np.arange(count) < correct for correct, count in pairs])
    empty = np.zeros((len(labels), 0))
    np.savez(
        model.folder / "scores.npz",
        labels=labels,
        bias_labels=bias_values[:, None],
        probabilities=0.3 + 0.4 * np.eye(2)[np.where(is_correct, labels, 1 - labels)],
        swap_shifts=empty,
        swap_flips=empty,
    )


def update_card(model, **fields):
    path = model.folder / "card.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | fields), "utf-8")
    return trainer.load_model(model.folder)


def render_report(models, directory):
    trainer.report(models, directory / "report.html")
    return html.unescape((directory / "report.html").read_text("utf-8"))


def test_38_against_25_of_the_same_40_images_is_a_clear_gain(models):
    write_scores(models["vanilla"], [2, 40, 40, 25], [2, 40, 40, 40])
    write_scores(models["active-pd"], [2, 40, 40, 38], [2, 40, 40, 40])
    assert re.search(r"\+32.5 points .*: better than vanilla", formatting.format_models(models))


def test_a_single_image_gives_neither_a_headline_nor_a_gain(models, tmp_path):
    write_scores(models["vanilla"], [0, 40, 40, 1], [1, 40, 40, 1])
    write_scores(models["active-pd"], [1, 40, 40, 1], [1, 40, 40, 1])
    table, report = formatting.format_models(models), render_report(models, tmp_path)
    assert "+100" not in table + re.sub("<picture>.*</picture>", "", report)
    assert table.count("Too few images  ") == report.count(">Too few images<") == 2
    assert "98.8% (" in table  # Vanilla's plain accuracy: 81 of 82.


@pytest.mark.parametrize("name", ["vanilla", "active-pd"])
def test_a_threshold_s_effect_is_not_presented_as_that_of_debiasing(name, models, tmp_path):
    for model in models.values():
        write_scores(model, [80, 100, 100, 80], [100] * 4)
    models[name].save_threshold(0.8)  # The second class is then never predicted.
    table, report = formatting.format_models(models), render_report(models, tmp_path)
    assert re.search(r"\+0.0 points .*: not clearly better than vanilla", table)
    assert "+0.0 points" in report
    assert ">none measured<" in report
    for text in (table, report):
        assert "from 90.0% to 50.0%, and changes its lowest accuracy by -80.0 points" in text


def test_a_method_that_fell_back_is_not_called_debiased(models, tmp_path):
    models["active-pd"] = update_card(models["active-pd"], trained_as="vanilla")
    report = render_report(models, tmp_path)
    assert "trained against the shortcut" not in report
    assert "not debiased: it fell back on ordinary training" in report
    assert "not debiased" in formatting.format_models(models)


def test_data_issues_reach_the_report_and_the_fairness_page(models, tmp_path):
    issue = {"kind": "leak", "message": "3 <b>test</b> images are near-duplicates.", "count": 3}
    models = {name: update_card(model, data_issues=[issue]) for name, model in models.items()}
    assert render_report(models, tmp_path).count(issue["message"]) == 1
    assert "<b>test" not in (tmp_path / "report.html").read_text("utf-8")
    run = create_finished_run(models.values(), data="demo")
    assert issue["message"] in get_visible_text(open_app("fairness", task=run.name).main)


def test_unchecked_labels_are_reported_as_not_checked(tmp_path):
    model = copy_models({"echoes": catalogue.load_task("blond")["echoes"]}, tmp_path)["echoes"]
    search = model.card.search.model_dump(mode="json") | {"doubtful_labels": None}
    model = update_card(model, search=search)
    assert "labels were not checked" in render_report({"echoes": model}, tmp_path)
