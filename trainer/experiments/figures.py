"""A result's figures as Altair charts, for files and for the dashboard."""

from typing import Any

import altair as alt

from trainer.experiments.result import Figure
from trainer.methods import palette


def make_chart(figure: Figure) -> Any:
    series = list(dict.fromkeys(point.series for point in figure.points))
    colours = alt.Scale(domain=series, range=palette.get_colours(series))
    legend = alt.Legend(title=None, orient="right", labelLimit=320)
    values = [point.model_dump() for point in figure.points]
    base = alt.Chart({"values": values}).encode(
        alt.Color("series:N", scale=colours, legend=legend), tooltip=["series:N", "x:N", "y:Q"]
    )
    scale = alt.Scale(zero=False, padding=16)
    x = alt.X("x:Q", title=figure.x_title, scale=scale)
    y = alt.Y("y:Q", title=figure.y_title, scale=scale, axis=alt.Axis(format="%"))
    error_bars = base.mark_rule().encode(alt.Y("low:Q"), y2="high:Q")
    if figure.kind == "cloud":
        layers = [base.mark_circle(size=18).encode(x, y.axis(format="~s"))]
    elif figure.kind == "markers":
        # There are more methods than distinguishable colours.
        shapes = alt.Shape("series:N", scale=alt.Scale(domain=series), legend=legend)
        markers = base.mark_point(size=110, filled=True, opacity=0.9)
        layers = [markers.encode(x.axis(format="%"), y, shapes)]
    elif figure.kind == "categories":
        axis = alt.Axis(labelAngle=0, labelLimit=260)
        x = alt.X("x:N", title=figure.x_title, sort=None, axis=axis)
        offset = alt.XOffset("series:N", sort=None)
        markers = base.mark_circle(size=90, opacity=1)
        layers = [markers.encode(x, y, offset), error_bars.encode(x, offset)]
    else:
        layers = [base.mark_line(point=True).encode(x, y), error_bars.encode(x)]
    height = 480 if figure.kind == "markers" else 340
    return alt.layer(*layers).properties(title=figure.title, height=height)
