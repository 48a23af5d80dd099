"""The dialog that shows a run's steps and a summary of its data before the run starts."""

from typing import Any

import streamlit as st

from streamlit_app import ui
from streamlit_app.authentication import get_access_policy
from streamlit_app.progress import PageProgress
from streamlit_app.sidebar import live_jobs
from trainer.data.source import SkippedFile
from trainer.data.summary import DatasetSummary
from trainer.models.config import TrainConfig
from trainer.runs import jobs
from trainer.runs.preview import preview_run
from trainer.utils.text import format_duration, format_names


def open_dialog(config: TrainConfig) -> None:
    """Open the review of `config`. It is session state, so it survives a rerun of the page."""
    st.session_state.review = {"config": config}
    st.rerun()


def show_pending_dialog() -> bool:
    """Show the dialog if a review is open, and return whether one is."""
    if review := st.session_state.get("review"):
        _show_dialog(review)
    return bool(review)


def _close_dialog() -> None:
    st.session_state.pop("review", None)


@st.dialog("Review before training", width="large", on_dismiss=_close_dialog)
def _show_dialog(review: dict[str, Any]) -> None:
    """Show the preview of `review["config"]`, which is computed once and stored in `review`."""
    config = review["config"]
    with ui.show_errors():
        get_access_policy().require_allowed(config)
        with st.container():
            if "preview" not in review:
                with PageProgress() as progress, st.spinner("Looking at the data"):
                    review["preview"] = preview_run(config, progress), progress.messages
        preview, messages = review["preview"]
        issue_messages = [issue["message"] for issue in preview.summary.data_issues]
        ui.show_warnings(*issue_messages, *preview.warnings)
        st.subheader("What will run")
        ui.show_lines([*preview.steps, *messages])
        if preview.seconds is not None:
            st.info(f"Training will take about {format_duration(preview.seconds)} on this machine.")
        st.subheader("Is this your data?")
        _show_data_summary(preview.summary)
        if st.button("Start training", type="primary"):
            live_jobs.watch_job(jobs.submit(config))
            _close_dialog()
            st.rerun()


def _show_data_summary(summary: DatasetSummary) -> None:
    split_sizes = ", ".join(f"{count:,} {split}" for split, count in summary.pictures.items())
    lines = [
        f"Read as {summary.layout}: {split_sizes}.",
        f"Classes of {summary.target.name}: {format_names(summary.target.values, 20)}.",
        *(f"{correlation.as_text()}." for correlation in summary.correlations),
        *summary.plain_notes,
    ]
    ui.show_lines(lines)
    rows = [(row.name, row.train, row.val, row.test, row.verdict) for row in summary.groups]
    ui.show_table([("Group", "Train", "Val", "Test", "Note"), *rows])
    _show_file_list("Skipped", summary.skipped, "skipped.csv")
    _show_file_list("Repeated across splits", summary.repeats, "repeated.csv")
    _show_file_list("Near copies across splits", summary.near_copies, "near-copies.csv")


def _show_file_list(title: str, entries: list[SkippedFile], csv_name: str) -> None:
    if entries:
        rows = [{"Where": origin, "Why": reason} for origin, reason in entries]
        with st.expander(f"{title}: {len(rows):,}", expanded=len(rows) <= 5):
            st.dataframe(rows, hide_index=True)
            ui.show_csv_button("Download this list", rows, csv_name, prefix="")
