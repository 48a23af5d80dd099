"""The layout that the terminal, the report and the pages share, and the Fairness page."""

import html
import json
import re

import numpy as np
import pytest
from helpers import copy_models
from pages import (
    click_button,
    create_finished_run,
    download_rows,
    find_widget,
    get_visible_text,
    open_app,
    set_widget,
    train_on_stamps,
)

import trainer
from trainer.cli import formatting
from trainer.data.sources import demo
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.models import catalogue
from trainer.models.collection import ModelCollection
from trainer.reports import document, model_tables, verdict
from trainer.reports.image_strips import Strip, make_finding_strips, make_group_strips
from trainer.reports.rendering import render_macro
from trainer.reports.tables import Table


def load_collection(task, *methods):
    models = catalogue.load_task(task)
    return ModelCollection({name: models[name] for name in methods or models})


def test_every_interface_has_the_same_verdict_tables_and_steps(home):
    collection = load_collection("cars")
    result = verdict.describe_training(collection)
    assert [table.title for table in result.tables] == ["Findings", "Models"]
    cells = [cell for table in result.tables for row in table.rows for cell in row]
    expected = [result.headline, *cells, "What to do next", "Use Echo PD."]
    for text in (
        formatting.format_models(collection.models),
        html.unescape(document.render_models_report(collection)),
        get_visible_text(open_app("shortcuts", task="cars").main),
    ):
        assert re.search(".*?".join(map(re.escape, expected)), text, re.S)
        assert "plain model" not in text.partition("What to do next")[0].lower()


def test_the_models_table_has_the_estimate_and_the_cost_on_aligned_images():
    collection = load_collection("cars")
    *_, row = model_tables.make_models_table(collection).rows
    estimate = trainer.recommend(collection.models).worst_group_estimate
    vanilla, scores = (collection.models[name].scores for name in ("vanilla", "echo-pd"))
    is_aligned = (scores.bias_labels == scores.labels[:, None]).all(axis=1)
    cost = vanilla.is_correct[is_aligned].mean() - scores.is_correct[is_aligned].mean()
    assert row[0] == "Echo PD, recommended"
    assert [cell.split()[0] for cell in row[1:]] == [
        f"{estimate:.1%}",
        f"{scores.is_correct.mean():.1%}",
        f"{100 * cost:.1f}",
    ]


def test_without_a_search_the_verdict_warns_and_blames_vanilla_only_if_it_fails():
    result = verdict.describe_training(load_collection("smiling", "vanilla"))
    assert result.is_warning
    assert result.headline.endswith("only 30% right on the group Smiling · Male · Not young.")
    unbiased = ModelCollection({"vanilla": catalogue.load_task("smiling")["active-pd"]})
    assert verdict.describe_training(unbiased).headline.startswith("Unknown: no model searched")


def test_a_rejected_finding_is_listed_and_is_not_reported_as_no_finding(tmp_path):
    model = copy_models({"echo-pd": catalogue.load_task("blond")["echo-pd"]}, tmp_path)["echo-pd"]
    path = model.folder / "card.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | {"rejected": [1]}), "utf-8")
    report = document.render_models_report(
        ModelCollection({"echo-pd": trainer.load_model(model.folder)})
    )
    assert re.search("1. Apparent gender.*>Rejected by the user<", report)
    assert "Safe only if the class is meant to depend on" in report
    assert "No shortcut was found" not in report


def test_a_gallery_says_when_it_leaves_classes_out():
    names = tuple("abcdefghi")
    target = Attribute(name="y", values=names, names=names)
    attribute = Attribute(name="site", values=names[:2], names=names[:2])
    counts = np.arange(18).reshape(9, 2)
    *groups, note = make_group_strips(target, attribute, counts, lambda *_: ([], []))
    assert (len(groups), groups[0].title) == (12, "y: d · site: a")
    assert "Only the 6 largest of 9 classes are shown." in render_macro("render_strips", [note])


def test_a_gallery_does_not_present_detector_errors_as_conflicts():
    collection = load_collection("cars")
    shortcut = collection.shortcuts[0].model_copy(update={"has_false_conflicts": True})
    strips = make_finding_strips(collection, shortcut, None)
    assert strips[0].subtitle == "200 in training: likely sorted wrongly"


def test_tables_and_strips_escape_text():
    markup = '"><img src=x>'
    strip = Strip(markup, [np.zeros((2, 2, 3), np.uint8)], [markup], markup, 1)
    table = Table("", [(markup,), (markup,)], markup)
    page = render_macro("render_strips", [strip]) + render_macro("render_table", table)
    assert (page.count("<img"), page.count("&lt;img")) == (1, 7)


def test_the_reliance_chart_has_the_numbers_of_the_findings_table(home):
    _, finding, _ = verdict.describe_training(load_collection("cars")).tables[0].rows
    rows = download_rows(open_app("shortcuts", task="cars"), "Download data")
    charted = {row["pictures"].partition(" (")[0]: float(row["accuracy"]) for row in rows}
    assert finding[2] == f"{charted['Vanilla, against it']:.0%}"
    assert finding[3].startswith(f"{charted['Echo PD, against it']:.0%} of ")


def test_fairness_opens_on_its_chart_and_a_list_opens_each_group(home):
    app = open_app("fairness", task="smiling")
    types = [node.type for node in app.main]
    assert types.index("vega_lite_chart") < types.index("metric")
    assert len(find_widget(app, "Open a group").options) == 8
    page_text = get_visible_text(set_widget(app, "Open a group", 6))
    assert (app.query_params["group"], app.query_params["of"]) == ("6", "vanilla")
    assert "Vanilla gets 38 of these 125 test images right" in page_text
    assert "Echo PD gets" in get_visible_text(set_widget(app, "Model", "echo-pd"))


@pytest.fixture
def run(shared, converted_backbone):
    data, models = train_on_stamps(shared)
    return create_finished_run(models.values(), data=str(data), size=demo.SIZE)


def test_only_marked_images_count_as_checked(run):
    app = set_widget(open_app("shortcuts", task=run.name), "Label images", True)
    page_text = get_visible_text(click_button(app, "Save and go on").main)
    assert "Nothing was saved" in page_text
    assert re.search(r": 0 of \d+ done", page_text)
    app.main.pills[0].set_value(UNKNOWN)
    assert re.search(r": 1 of \d+ done", get_visible_text(click_button(app, "Save and go on").main))
