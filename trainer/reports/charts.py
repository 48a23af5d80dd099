"""Vega-Lite specs. Field names are fixed, so users' text is only ever data, never an expression.

They are plain dictionaries, because Altair's validation takes longer than the rest of a page.
Each row's label is above the row, which leaves the whole width of a narrow screen for the data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.methods import palette

Rows = Sequence[Mapping[str, Any]]
Spec = dict[str, Any]

PICK = "pick"  # The name of a clickable chart's selection parameter.
GREY = "#8a8f98"

_LABEL_HEIGHT = 22
_SHAPES = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross")
# The container decides, since `width` changes during layout. A resize still updates `width`.
_LEGEND_COLUMNS = "width && containerSize()[0] ? max(floor(containerSize()[0] / 110), 1) : 4"
_LEGEND = {"title": None, "orient": "top", "columns": {"expr": _LEGEND_COLUMNS}}
_VALUE_LABEL = {"type": "text", "align": "left", "fontWeight": "bold"}


@dataclass(frozen=True)
class Chart:
    title: str
    spec: Spec
    records: Rows
    """The chart's data, for download."""
    caption: str = ""


def make_interval_spec(
    rows: Rows, title: str, axis_title: str, *, full_scale: bool = True, clickable: bool = False
) -> Spec:
    """Return a dot plot of 95% intervals, or a heat map if there are more models than shapes.

    `rows` have the keys "row", "model", "value", "low", "high" and "mark", a text annotation.
    """
    models = _list_unique(rows, "model")
    tooltip = [
        _make_tooltip("row", "For"),
        _make_tooltip("model", "Model"),
        _make_tooltip("value", axis_title, ".1%"),
        _make_tooltip("low", "From", ".1%"),
        _make_tooltip("high", "To", ".1%"),
    ]
    selection = {"name": PICK, "select": {"type": "point", "fields": ["row", "model"]}}
    params = {"params": [selection]} if clickable else {}
    if len(models) > len(_SHAPES):
        return _make_heat_map_spec(rows, title, axis_title, tooltip, params)
    band_height = 13 * len(models)
    legend = _LEGEND if len(models) > 1 else None
    encoding = {
        "y": _encode_rows(rows, band_height),
        "yOffset": _encode_nominal("model", scale={"domain": models}),
        "color": _encode_model_color(models, legend),
        "tooltip": tooltip,
    }
    background = {
        "transform": [{"aggregate": [], "groupby": ["row"]}],
        "mark": {"type": "rect", "color": GREY, "opacity": 0.1, "tooltip": None},
        "encoding": {"y": encoding["y"]},
    }
    intervals = _make_layer(
        {"type": "rule", "strokeWidth": 2}, x=_encode_number("low"), x2={"field": "high"}
    )
    cursor = "pointer" if clickable else "default"
    points = _make_layer(
        {"type": "point", "filled": True, "size": 90, "opacity": 1, "cursor": cursor},
        x=_encode_percent("value", axis_title, full_scale),
        shape=_encode_nominal("model", scale={"domain": models, "range": _SHAPES}, legend=legend),
    )
    annotations = _make_layer(
        _VALUE_LABEL | {"dx": 6},
        x=_encode_number("high"),
        text={"field": "mark"},
        color={"value": "currentColor"},
    )
    foreground = {"encoding": encoding, "layer": [intervals, points | params, annotations]}
    height = len(_list_unique(rows, "row")) * (band_height + _LABEL_HEIGHT)
    return _make_spec(rows, title, height, {}, [background, foreground])


def make_bar_spec(rows: Rows, title: str, axis_title: str, number_format: str) -> Spec:
    """Return a labelled bar for each of `rows`, which have the keys "row", "value" and "colour"."""
    x = _encode_number("value", title=axis_title, axis={"tickCount": 5})
    if number_format.endswith("%"):
        x = _encode_percent("value", axis_title, full_scale=True)
    tooltip = [_make_tooltip("row", "For"), _make_tooltip("value", axis_title, number_format)]
    encoding = {"x": x, "y": _encode_rows(rows, 14), "tooltip": tooltip}
    bars = _make_layer({"type": "bar"}, color=_encode_nominal("colour", scale=None))
    labels = _make_layer(
        _VALUE_LABEL | {"dx": 4, "color": "currentColor"},
        text=_encode_number("value", format=number_format),
    )
    return _make_spec(rows, title, len(rows) * (14 + _LABEL_HEIGHT), encoding, [bars, labels])


def make_curve_spec(
    rows: Rows, field: str, title: str, axis_title: str, number_format: str
) -> Spec:
    """Return a line chart of `field` by "epoch", with a line per "model" and "variant"."""
    tooltip = [_make_tooltip(name, name.capitalize()) for name in ("model", "variant", "epoch")]
    encoding = {
        "x": _encode_number("epoch", title="Epoch", axis={"tickMinStep": 1}),
        "y": _encode_number(field, title=axis_title, axis={"format": number_format}),
        "color": _encode_model_color(_list_unique(rows, "model"), _LEGEND),
        "detail": _encode_nominal("variant"),
        "tooltip": [*tooltip, _make_tooltip(field, axis_title, ".3f")],
    }
    return _make_spec(rows, title, 220, encoding, [_make_layer({"type": "line", "point": True})])


def _make_heat_map_spec(
    rows: Rows, title: str, axis_title: str, tooltip: list[Spec], params: Spec
) -> Spec:
    axis = {"orient": "top", "labelAngle": -45, "labelOverlap": False}
    x = _encode_nominal("model", sort=None, title="Model", axis=axis)
    scale, legend = {"scheme": "cividis", "domain": [0, 1]}, {"format": "%", "orient": "bottom"}
    cell_color = _encode_number("value", title=axis_title, scale=scale, legend=legend)
    text_color = {"condition": {"test": "datum.value > 0.55", "value": "black"}, "value": "white"}
    layers = [
        _make_layer({"type": "rect"}, color=cell_color) | params,
        _make_layer({"type": "text"}, text=_encode_number("value", format=".0%"), color=text_color),
    ]
    encoding = {"x": x, "y": _encode_rows(rows, 22), "tooltip": tooltip}
    height = len(_list_unique(rows, "row")) * (22 + _LABEL_HEIGHT)
    return _make_spec(rows, title, height, encoding, layers)


def _make_spec(rows: Rows, title: str, height: int, encoding: Spec, layers: list[Spec]) -> Spec:
    return {
        "title": {"text": title, "anchor": "start", "frame": "group"},
        "height": height,
        "autosize": {"type": "fit-x", "contains": "padding"},
        # Nested data stays JSON. Streamlit would import pandas to convert top-level data.
        "layer": [{"data": {"values": list(rows)}, "encoding": encoding, "layer": layers}],
    }


def _make_layer(mark: Spec, **encoding: Spec) -> Spec:
    return {"mark": mark, "encoding": encoding}


def _encode_rows(rows: Rows, band_height: int) -> Spec:
    """Return a y encoding with a band of `band_height` pixels per "row", labelled above it."""
    padding = _LABEL_HEIGHT / (band_height + _LABEL_HEIGHT)
    domain = _list_unique(rows, "row")
    scale = {"domain": domain, "paddingInner": padding, "paddingOuter": padding / 2, "align": 0.9}
    axis = {
        "labelAlign": "left",
        "labelBaseline": "bottom",
        "labelPadding": -3,
        "labelOffset": -band_height / 2 - 2,
        "labelLimit": {"expr": "width"},
        **dict.fromkeys(("labelOverlap", "ticks", "domain", "grid"), False),
    }
    return _encode_nominal("row", title=None, scale=scale, axis=axis)


def _encode_model_color(models: list[str], legend: Spec | None) -> Spec:
    scale = {"domain": models, "range": palette.get_colours(models)}
    return _encode_nominal("model", scale=scale, legend=legend)


def _encode_percent(field: str, title: str, full_scale: bool) -> Spec:
    scale = {"domain": [0, 1]} if full_scale else {"zero": True}
    # A long chart ends below the screen, so its axis is at the top.
    axis = {"format": "%", "tickCount": 5, "grid": True, "orient": "top"}
    return _encode_number(field, title=title, scale=scale, axis=axis)


def _encode_number(field: str, **properties: Any) -> Spec:
    return {"field": field, "type": "quantitative", **properties}


def _encode_nominal(field: str, **properties: Any) -> Spec:
    return {"field": field, "type": "nominal", **properties}


def _make_tooltip(field: str, title: str, number_format: str = "") -> Spec:
    # Vega compiles a tooltip to an expression, so `title` keeps only safe characters.
    title = "".join(char for char in title if char.isalnum() or char in " @-")
    if number_format:
        return _encode_number(field, title=title, format=number_format)
    return _encode_nominal(field, title=title)


def _list_unique(rows: Rows, field: str) -> list[str]:
    return list(dict.fromkeys(row[field] for row in rows))
