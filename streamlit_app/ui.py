"""Streamlit elements that several pages use. Text is escaped, since Streamlit renders Markdown."""

import html
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import streamlit as st
from pydantic import ValidationError

from trainer.reports.charts import PICK, Chart
from trainer.utils import files, option_names
from trainer.utils.errors import EXPECTED_ERRORS, describe_error
from trainer.utils.text import escape_markdown, to_csv


def show_text(text: str) -> None:
    st.markdown(escape_markdown(text))


def show_caption(text: str) -> None:
    st.caption(escape_markdown(text))


def show_info(text: str) -> None:
    st.info(escape_markdown(text))


def show_error(text: str) -> None:
    st.error(escape_markdown(text))


def show_warnings(*messages: str) -> None:
    """Show a warning box for each of `messages` that is not empty."""
    for message in filter(None, messages):
        st.warning(escape_markdown(message))


@contextmanager
def show_errors() -> Iterator[None]:
    """Catch an expected error and show its message, with widget names in place of CLI flags."""
    try:
        with option_names.use_interface("dashboard"):
            yield
    except (*EXPECTED_ERRORS, ValidationError) as error:
        show_error(describe_error(error))


def render_badge(text: str, colour: Literal["green", "red", "blue", "grey"]) -> str:
    """Return the HTML of a badge that wraps. Streamlit's own badges cut their text off."""
    return f'<span class="badge {colour}">{html.escape(text)}</span>'


def show_bullets(markdown_lines: Iterable[str]) -> None:
    st.markdown("\n".join(f"- {line}" for line in markdown_lines))


def show_lines(lines: Sequence[str]) -> None:
    """Show the plain text `lines` as a bullet list, if there are any."""
    if lines:
        show_bullets(map(escape_markdown, lines))


def format_definitions(definitions: Mapping[str, str]) -> list[str]:
    """Return a Markdown line for each term in `definitions`."""
    return [
        f"**{escape_markdown(term)}**: {escape_markdown(definition)}."
        for term, definition in definitions.items()
    ]


def show_definitions(definitions: Mapping[str, str]) -> None:
    if definitions:
        st.caption(" ".join(format_definitions(definitions)))


def show_table(table: Sequence[Sequence[object]], **options: Any) -> None:
    """Show `table`, whose first row is the header. `options` go to `st.dataframe`."""
    header, *rows = table
    st.dataframe([dict(zip(header, row, strict=True)) for row in rows], hide_index=True, **options)


def read_lines(label: str, **options: Any) -> tuple[str, ...]:
    """Show `st.text_area(label, **options)`, and return its stripped, non-empty lines."""
    lines = st.text_area(label, **options).splitlines()
    return tuple(line.strip() for line in lines if line.strip())


def set_download_prefix(prefix: str) -> None:
    """Start the file names of the page's downloads with `prefix`, which names their subject."""
    st.session_state.download_prefix = prefix


def show_download_button(
    label: str,
    content: Any,
    file_name: str,
    mime: str | None = None,
    prefix: str | None = None,
    **options: Any,
) -> None:
    """Show a download button that causes no rerun. A callable `content` is called on the click.

    `prefix` replaces the page's prefix of `file_name`.
    """
    prefix = st.session_state.download_prefix if prefix is None else prefix
    file_name = f"{prefix}-{file_name}" if prefix else file_name
    st.download_button(label, content, file_name, mime, on_click="ignore", **options)


def show_csv_button(
    label: str, rows: Sequence[Mapping[str, object]], file_name: str, **options: Any
) -> None:
    """Show a button that downloads `rows` as CSV. `options` go to `st.download_button`."""
    icon = ":material/download:"
    show_download_button(label, lambda: to_csv(rows), file_name, "text/csv", icon=icon, **options)


def show_chart(
    chart: Chart, key: str = "", on_click: Callable[[dict[str, Any]], None] | None = None
) -> None:
    """Show `chart` with a download of its data. `on_click` receives a clicked point's fields."""
    if on_click:
        # A new key clears the selection, so that the same point can be clicked again.
        chart_key = f"{key}/{st.session_state.setdefault('chart_clicks', 0)}"

        def handle_selection() -> None:
            for point in st.session_state[chart_key]["selection"].get(PICK) or ():
                st.session_state.chart_clicks += 1
                on_click(point)

        st.vega_lite_chart(chart.spec, width="stretch", key=chart_key, on_select=handle_selection)
    else:
        st.vega_lite_chart(chart.spec, width="stretch")
    if chart.caption:
        show_caption(chart.caption)
    slug = files.make_slug(chart.title)
    button_key = f"{slug}/{key}"
    show_csv_button("Download data", chart.records, f"{slug}.csv", key=button_key, type="tertiary")
