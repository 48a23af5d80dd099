"""The Runs page: training runs with their progress, stored data, and the trash."""

import math
from functools import partial

import streamlit as st

from streamlit_app import cards, deletion, navigation, selection, ui, verdict
from streamlit_app.authentication import get_access_policy
from streamlit_app.sidebar import live_jobs
from trainer.data.sources import uploads
from trainer.methods import registry
from trainer.models.catalogue import Task
from trainer.reports.charts import Chart, make_curve_spec
from trainer.reports.verdict import describe_training
from trainer.runs import differences, jobs, store
from trainer.runs.audits import Audit
from trainer.runs.store import ACTIVE, Run, RunState
from trainer.utils import cache, files, limits, option_names, trash
from trainer.utils.text import format_names

_RUNS_PER_PAGE = 5


def show_page() -> None:
    st.header("Runs")
    if st.session_state.selected_task is None and (task_name := st.query_params.get("task")):
        ui.show_info(store.describe_missing_task(task_name))
    runs = store.list_runs()
    if not runs:
        st.info("Nothing has been trained yet. The demo in the sidebar takes about a minute.")
    offset = 0
    if len(runs) > _RUNS_PER_PAGE:
        labels = {
            start: f"{start + 1} to {min(start + _RUNS_PER_PAGE, len(runs))} of {len(runs)}"
            for start in range(0, len(runs), _RUNS_PER_PAGE)
        }
        offset = st.selectbox("Show", labels, format_func=labels.__getitem__, width=200)
    differences_by_run = differences.describe_differences(runs)
    for run in runs[offset : offset + _RUNS_PER_PAGE]:
        with st.container(border=True):
            _show_run(run, differences_by_run[run])
    _show_storage()
    _show_trash()


@ui.show_errors()
def _show_run(run: Run, difference: str) -> None:
    """Show the state and models of `run`. `difference` says how its options differ from others."""
    if not run.directory.exists():
        ui.show_info(store.describe_missing_task(run.name))
        return
    state = run.read_state()
    ui.set_download_prefix(store.make_task_slug(run.name))
    st.markdown(f"**{ui.escape_markdown(run.title)}** :gray-badge[{state.status}]")
    prefix = f"Differs by: {difference}. " if difference else ""
    ui.show_caption(f"{prefix}Id: {run.name}")
    live_jobs.show_status(run, state, "Its finished models and features are kept.")

    collection = selection.load_collection(Task(run.name, run.models))
    if state.curves:
        _show_curves(run, state, "class" if collection and not collection.card.biases else "group")
    if collection:
        for name, model in cards.iter_model_cards(collection, collection.models, run.name):
            st.write(cards.format_worst_group(collection, name))
            cards.show_onnx_button(model)
        if state.status == "done":
            verdict.show_summary(describe_training(collection))
    if state.notes:
        notes = option_names.translate_message("\n".join(state.notes))
        st.expander("The data, as it was understood").code(notes, language=None)
    _show_actions(run, state, has_models=collection is not None)


def _show_curves(run: Run, state: RunState, group_noun: str) -> None:
    """Chart the training loss, and the validation accuracy of the worst `group_noun`."""
    rows = [
        point.model_dump() | {"model": registry.get_title(point.method)} for point in state.curves
    ]
    curves = (
        ("loss", "Training loss", "Loss", ".2f"),
        ("worst_group", f"Worst {group_noun}, validation", "Accuracy", "%"),
    )
    for column, (field, title, *axis) in zip(st.columns(2, gap="large"), curves, strict=True):
        with column:
            ui.show_chart(Chart(title, make_curve_spec(rows, field, title, *axis), rows), run.name)


def _show_actions(run: Run, state: RunState, has_models: bool) -> None:
    buttons = st.container(horizontal=True)
    if has_models and buttons.button("Use these models", key=f"use/{run.name}", type="primary"):
        navigation.open_page("Shortcuts", run.name)
    if state.status in ACTIVE:
        with buttons:
            live_jobs.show_cancel_button(run, "runs")
    elif state.status != "done" and buttons.button("Carry on", key=f"restart/{run.name}"):
        with ui.show_errors():
            get_access_policy().require_allowed(run.read_record().config)
            jobs.restart(run)
            st.rerun()
    with buttons:
        with st.popover("Rename"), st.form(f"rename/{run.name}/{run.title}", border=False):
            title = st.text_input("Name", run.title, store.MAX_TITLE_LENGTH)
            if st.form_submit_button("Save name"):
                with ui.show_errors():
                    run.rename(title)
                    st.rerun()
        question = f"Delete the run “{run.title}” and its models? {deletion.RESTORE_HINT}"
        deletion.show_button("Delete run", question, partial(jobs.delete, run), run.name)


def _show_storage() -> None:
    st.subheader("Stored on this machine")
    for name in uploads.list_uploads():
        with st.container(horizontal=True, vertical_alignment="center"), ui.show_errors():
            st.text(f"Uploaded data set {name}: {_format_size(_compute_upload_size(name))}")
            question = f"Delete the data set {name}? Its models stay. {deletion.RESTORE_HINT}"
            deletion.show_button("Delete data set", question, partial(jobs.delete_upload, name))
    with st.container(horizontal=True, vertical_alignment="center"):
        st.text(f"Cache of features and unpacked zips: {_format_size(cache.get_size())}")
        question = "Delete the cache? Training will compute features again."
        deletion.show_button("Delete cache", question, jobs.delete_cache)


def _show_trash() -> None:
    items = trash.list_items()
    if not items:
        return
    st.subheader("Recently deleted")
    for item in items:
        with st.container(horizontal=True, vertical_alignment="center"), ui.show_errors():
            days_left = math.ceil(item.days_left)
            st.text(f"{item.kind.capitalize()} {_get_item_title(item)}: {days_left} d left")
            if st.button("Restore", key=f"restore/{item.directory.name}"):
                item.restore()
                st.rerun()
    question = f"Erase {format_names(map(_get_item_title, items), len(items))} for good?"
    deletion.show_button("Empty the trash", question, partial(trash.erase_items, items))


def _get_item_title(item: trash.TrashItem) -> str:
    job_type = {"run": Run, "audit": Audit}.get(item.kind)
    return job_type(item.directory).title if job_type else item.name


@st.cache_data(show_spinner=False)
def _compute_upload_size(name: str) -> int:
    return files.compute_directory_size(uploads.get_upload_directory(name))


def _format_size(byte_count: int) -> str:
    return f"{byte_count / limits.MEGABYTE:,.1f} MB"
