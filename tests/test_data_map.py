"""The map of the data: its coordinates, its chart, and the selection on the Shortcuts page."""

import base64
import io
import json

import numpy as np
import streamlit as st
from pages import (
    click_button,
    create_finished_run,
    download_rows,
    get_visible_text,
    open_app,
    rerun,
    set_widget,
    train_on_stamps,
)
from PIL import Image, ImageColor

from trainer.data.sources import demo
from trainer.models import data_map
from trainer.models.data_map import Coloring, Region
from trainer.reports.charts import PICK
from trainer.reports.map_chart import make_map_spec


def test_images_that_are_not_landmarks_land_in_their_cluster(monkeypatch):
    monkeypatch.setattr(data_map, "_MAX_LANDMARKS", 60)
    monkeypatch.setattr(data_map, "_CHUNK_SIZE", 100)
    rng, clusters = np.random.default_rng(0), np.arange(300) % 3
    embeddings = rng.normal(0, 3, (3, 40))[clusters] + rng.normal(size=(300, 40))
    coordinates = data_map.compute_coordinates(embeddings.__getitem__, 300)
    assert Region().contains(coordinates).all()
    centers = np.array([coordinates[clusters == index].mean(axis=0) for index in range(3)])
    distances = np.linalg.norm(coordinates[:, None] - centers, axis=2)
    assert (distances.argmin(axis=1) == clusters).all()


def test_one_error_among_100_000_points_is_drawn_at_its_coordinates_in_a_small_chart():
    coordinates = np.random.default_rng(0).random((100_000, 2))
    coordinates[0] = 0.25, 0.9
    coloring = Coloring(["Right", "Wrong"], (np.arange(100_000) == 0).astype(int))
    spec = make_map_spec(coordinates, coloring, Region())
    assert len(json.dumps(spec)) < 300_000
    bitmap, overlay = spec["layer"]
    content = base64.b64decode(bitmap["data"]["values"][0]["url"].partition(",")[2])
    pixels = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    legend = overlay["encoding"]["color"]["scale"]
    assert legend["domain"] == ["Right (99,999)", "Wrong (1)"]
    center = np.argwhere((pixels == ImageColor.getrgb(legend["range"][1])).all(axis=2)).mean(axis=0)
    assert np.abs(center / len(pixels) - (0.1, 0.25)).max() < 0.005


def test_a_selection_shows_its_images_and_downloads_its_rows(
    shared, converted_backbone, monkeypatch
):
    data, models = train_on_stamps(shared)
    run = create_finished_run(models.values(), data=str(data), size=demo.SIZE)
    app = set_widget(open_app("shortcuts", task=run.name), "Show the map", True)
    set_widget(set_widget(app, "Colour by", "Errors of Vanilla"), "Select only", 1)
    rows = download_rows(app, "Download the selection")
    assert {row["Errors of Vanilla"] for row in rows} == {"Wrong"}
    test_labels = sorted(row["label"] for row in rows if row["split"] == "test")
    scores = models["vanilla"].scores
    assert test_labels == sorted(np.array(["disc", "square"])[scores.labels[~scores.is_correct]])

    event = {"selection": {PICK: {"x": [0, 0.5], "y": [1, 0]}}}
    monkeypatch.setattr(st, "vega_lite_chart", lambda *_, **__: event)  # AppTest cannot drag.
    rows = download_rows(set_widget(app, "Select only", None), "Download the selection")
    assert 0.4 < max(float(row["x"]) for row in rows) <= 0.5
    page_text = get_visible_text(app.main).partition(f"Selected: {len(rows)}.")[2]
    assert page_text.count(".png (") == min(24, len(rows))
    click_button(app, "Zoom to the rectangle")
    event["selection"] = {}
    assert f"Selected: {len(rows)}." in get_visible_text(rerun(app).main)
