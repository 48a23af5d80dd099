"""The step bar above each page: the current step from training to export, and the next action."""

import streamlit as st

from streamlit_app import navigation, selection, ui
from streamlit_app.sidebar import live_jobs
from trainer.models.bias_matching import list_undecided_shortcuts
from trainer.models.collection import ModelCollection
from trainer.runs.store import ACTIVE
from trainer.utils import files, paths

_STEPS = ("Train", "Findings", "Decide", "Export")
_STEP_BY_PAGE = {"Shortcuts": "Findings", "Fairness": "Decide", "Export": "Export"}


def show_guide(page: str) -> None:
    """Show the step bar on the page titled `page`. A watched run takes precedence over the task."""
    if page in ("Audit", "Results"):
        return
    for run in reversed(live_jobs.list_watched_runs()):
        status = run.read_state().status
        if status in ACTIVE:
            activity = "queued" if status == "queued" else "training"
            _show_step_bar("Train", f"“{run.title}” is {activity}. Its findings come next.")
            return
        if status == "done":
            _show_step_bar("Train", f"Next: see what “{run.title}” found", "Shortcuts", run.name)
            return
    task = st.session_state.selected_task
    if task is None or files.is_inside(task.directory, paths.SHIPPED_MODELS):
        st.caption(
            "Have images of your own? Upload them under **Train** in the sidebar, and Evenhand "
            "leads you from there to a model that you can export."
        )
    elif collection := selection.load_collection(task, ignore_errors=True):
        step = _STEP_BY_PAGE.get(page, "Train")
        _show_step_bar(step, *_get_next_action(step, collection))


def _get_next_action(step: str, collection: ModelCollection) -> tuple[str, str | None]:
    """Return the instruction that follows `step`, and the page to link to, if any."""
    if step == "Train":
        return "Next: see what was found", "Shortcuts"
    if undecided := list_undecided_shortcuts(collection):
        name = collection.annotations.get_attribute(undecided[0]).name
        if step == "Findings":
            return f"Next: look at the images, and say below whether “{name}” is a shortcut.", None
        return f"Next: say whether “{name}” is a shortcut", "Shortcuts"
    if step == "Findings":
        return "Next: compare the models", "Fairness"
    if step == "Decide":
        return "Next: take the model with you", "Export"
    return "Last: download the model, its script and the report.", None


def _show_step_bar(step: str, text: str, page: str | None = None, task: str | None = None) -> None:
    """Highlight `step`, and show `text`: as a link to `page` for `task` if `page` is set."""
    step_labels = [f"**{name}**" if name == step else name for name in _STEPS]
    with st.container(
        horizontal=True,
        horizontal_alignment="distribute",
        vertical_alignment="center",
        gap="xxsmall",
        key="steps",
    ):
        st.markdown(" › ".join(step_labels), width="content")
        if page:
            navigation.show_link(page, ui.escape_markdown(f"{text} →"), task)
        else:
            st.markdown(ui.escape_markdown(text), width="content")
