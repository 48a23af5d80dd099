"""Helpers that run the dashboard in Streamlit's AppTest, without a server or a browser."""

import csv
import html
import io
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import streamlit as st
from filelock import FileLock
from helpers import reduce_search
from stamps import COUNT, add_stamp, write_table
from streamlit import config
from streamlit.testing.v1 import AppTest
from streamlit.util import calc_hash

import trainer
from trainer.audit_jobs.worker import execute_audit
from trainer.data.sources import demo
from trainer.models.config import TrainConfig
from trainer.runs import audits, store

APP_PATH = Path(trainer.__file__).parents[1] / "streamlit_app" / "app.py"


def open_app(page="try", **query_params):
    config.set_option("server.address", "127.0.0.1")
    app = AppTest.from_file(str(APP_PATH), default_timeout=360)
    app.query_params = query_params
    return visit_page(app, page)


def visit_page(app, page):
    app._page_hash = calc_hash(page)  # `switch_page` accepts only pages that are files.
    return rerun(app)


def rerun(app):
    assert not app.run().exception, app.exception[0].stack_trace
    return app


def find_widget(app, label):
    (widget,) = (node for node in app if _strip_markup(getattr(node, "label", "")) == label)
    return widget


def set_widget(app, label, value):
    find_widget(app, label).set_value(value)
    return rerun(app)


def click_button(app, label):
    next(button for button in app.button if button.label == label).click()
    return rerun(app)


def upload_files(app, value):
    """Set the main area's uploader to `value`: a (name, content, MIME type) tuple, or a list."""
    app.main.file_uploader[0].set_value(value)
    return rerun(app)


def download_file(app, label):
    """Rerun `app`, and return the bytes of the first download whose label contains `label`."""
    with mock.patch.object(st, "download_button", wraps=st.download_button) as spy:
        rerun(app)
    content = next(call.args[1] for call in spy.call_args_list if label in call.args[0])
    content = content() if callable(content) else content
    return content.encode() if isinstance(content, str) else content


def list_download_names(app):
    """Rerun `app`, and return the file name of each of its downloads."""
    with mock.patch.object(st, "download_button", wraps=st.download_button) as spy:
        rerun(app)
    return [call.args[2] for call in spy.call_args_list]


def run_queued_audit(app):
    """Execute in this process the newest audit, whose worker must not have been started."""
    execute_audit(audits.list_audits()[0])
    return rerun(app)


def download_rows(app, label):
    return list(csv.DictReader(io.StringIO(download_file(app, label).decode("utf-8-sig"))))


def get_visible_text(area):
    """Return the text of all elements in `area`, without markup or tooltips."""
    values = [
        getattr(getattr(node, "proto", None), field, "")
        for node in area
        for field in ("label", "body", "code_text")
    ]
    return "\n".join(_strip_markup(value) for value in values if isinstance(value, str))


def get_heat_map_captions(app):
    """Turn on the Try page's heat maps, and return the text of their captions."""
    text = get_visible_text(set_widget(app, "Show where each model looks", True).main)
    return text.partition("Show where")[2].partition("Bright parts")[0]


def get_selected_label(widget):
    return _strip_markup(widget.options[widget.index])


def _strip_markup(markup):
    text = re.sub(r"<style>.*?</style>|(?<!\\)<[^>]*>|\*\*|\u2060", "", markup, flags=re.DOTALL)
    return html.unescape(re.sub(r"\\(.)", r"\1", text))


def create_finished_run(models=(), **options):
    """Create a run with the config `options` and copies of `models`, without training."""
    run = store.create_run(TrainConfig(**options))
    for model in models:
        shutil.copytree(model.folder, run.models / model.folder.name)
    run.write_state(store.RunState(status="done"))
    return run


def train_on_stamps(shared):
    """Return a table in which a stamp correlates with the shape, and models trained on it.

    Both are cached under `shared`.
    """
    directory = shared / "stamps"
    table = directory / "data.csv"
    rows = np.arange(COUNT)
    with FileLock(directory.with_suffix(".lock")), reduce_search():
        if not table.exists():
            write_table(directory, add_stamp, (rows % 2 == 1) ^ (rows % 13 == 0))
        options = {"size": demo.SIZE, "methods": ["vanilla", "echo-pd"], "settings": {"epochs": 2}}
        return table, trainer.train(table, **options, out=directory / "models")
