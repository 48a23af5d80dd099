"""The chart of a data map. Its points are one bitmap, so the browser's work is independent of N."""

import base64
import io

import numpy as np
from PIL import Image, ImageColor

from trainer.models.data_map import UNKNOWN_NAME, Coloring, Region
from trainer.reports.charts import GREY, PICK, Spec

_BITMAP_SIZE, _CHART_HEIGHT = 1000, 480
# Okabe and Ito's colours, then Tol's.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#AA4499", "#999933")
_MIN_RADIUS, _MAX_RADIUS = 1, 6
_BRUSH = {"fill": GREY, "fillOpacity": 0.25, "stroke": GREY}


def make_map_spec(coordinates: np.ndarray, coloring: Coloring, view: Region) -> Spec:
    """Return a chart of the `coordinates` inside `view`, in which a drag selects a rectangle."""
    counts = np.bincount(coloring.categories + 1, minlength=1 + len(coloring.names))[1:]
    colored = np.sort(np.argsort(-counts, kind="stable")[: len(_COLORS)])
    color_indices = np.zeros(len(counts) + 1, int)  # The last entry serves the category -1.
    color_indices[colored] = 1 + np.arange(len(colored))
    colors = color_indices[coloring.categories]
    legend = {f"{coloring.names[c]} ({counts[c]:,})": _COLORS[i] for i, c in enumerate(colored)}
    if grey_count := np.count_nonzero(colors == 0):
        name = "Others" if len(counts) > len(colored) else UNKNOWN_NAME
        legend[f"{name} ({grey_count:,})"] = GREY

    x: Spec = {"field": "x", "type": "quantitative", "axis": None}
    y = x | {"field": "y", "scale": {"domain": view[2:], "nice": False, "zero": False}}
    x["scale"] = {"domain": view[:2], "nice": False, "zero": False}
    corners = dict(zip(("x", "x2", "y", "y2"), view, strict=True))
    bitmap = {
        "data": {"values": [corners | {"url": _draw_points(coordinates, colors, view)}]},
        "mark": {"type": "image", "aspect": False},
        "encoding": {"x": x, "y": y} | {name: {"field": name} for name in ("x2", "y2", "url")},
    }
    color = {
        "field": "name",
        "type": "nominal",
        "scale": {"domain": list(legend), "range": list(legend.values())},
        "legend": {"title": None, "orient": "bottom", "direction": "vertical", "labelLimit": 300},
    }
    # These invisible points carry the legend and the selection.
    overlay = {
        "data": {"values": [corners | {"name": name} for name in legend]},
        "mark": {"type": "circle", "size": 0, "opacity": 1},
        "encoding": {"x": x, "y": y, "color": color},
        "params": [{"name": PICK, "select": {"type": "interval", "zoom": False, "mark": _BRUSH}}],
    }
    return {
        "description": "A map of the images",
        "height": _CHART_HEIGHT,
        "autosize": {"type": "fit-x", "contains": "padding"},
        "view": {"stroke": GREY, "cursor": "crosshair"},
        "layer": [bitmap, overlay],
    }


def _draw_points(coordinates: np.ndarray, colors: np.ndarray, view: Region) -> str:
    """Return a PNG data URL. `colors` has 0 for grey, or else 1 plus an index into `_COLORS`."""
    is_visible = view.contains(coordinates)
    (x, y), colors = coordinates[is_visible].T, colors[is_visible]
    radius = int(np.clip(200 / np.sqrt(len(x) + 1), _MIN_RADIUS, _MAX_RADIUS))
    columns = ((x - view.left) / (view.right - view.left) * (_BITMAP_SIZE - 1)).astype(int)
    rows = ((view.top - y) / (view.top - view.bottom) * (_BITMAP_SIZE - 1)).astype(int)
    # Rare colours are drawn last, and grey first, so that a few errors stay visible.
    order = np.argsort(-np.where(colors, np.bincount(colors)[colors], np.inf), kind="stable")
    offsets = np.argwhere(np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius)
    pixels = np.zeros((_BITMAP_SIZE + 2 * radius,) * 2, np.uint8)
    pixels[rows[order, None] + offsets[:, 0], columns[order, None] + offsets[:, 1]] = (
        1 + colors[order, None]
    )
    image = Image.fromarray(pixels[radius:-radius, radius:-radius])
    image.putpalette([v for color in (GREY, GREY, *_COLORS) for v in ImageColor.getrgb(color)])
    content = io.BytesIO()
    image.save(content, "PNG", transparency=bytes([0, 110]))
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
