"""The selected task and models, which the URL stores as `task` and `model`."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path

import streamlit as st

from streamlit_app import navigation, ui
from trainer.methods import registry
from trainer.models import catalogue
from trainer.models.assessments import list_vanilla_duplicates
from trainer.models.collection import ModelCollection
from trainer.models.model import Model
from trainer.runs import access, differences, store
from trainer.utils import paths
from trainer.utils.errors import EXPECTED_ERRORS


def show_selectors() -> None:
    """Show the task and model selectors. If the URL names a missing task, none is selected."""
    state = st.session_state
    model_directories = access.read_directory_list(access.MODELS_VARIABLE)
    tasks = {task.name: task for task in catalogue.list_tasks(model_directories)}
    task_name = st.query_params.get("task") or catalogue.get_default_task(list(tasks.values()))
    state.selected_task = tasks.get(task_name)
    state.task = task_name if task_name in tasks else None
    runs = [run for run in store.list_runs() if run.name in tasks]
    differences_by_run = differences.describe_differences(runs)
    labels = _make_task_labels(list(tasks), differences_by_run)
    st.selectbox(
        "Task",
        list(tasks),
        format_func=lambda name: labels.get(name, name),
        key="task",
        on_change=lambda: st.query_params.from_dict({"task": state.task or ""}),
    )
    state.task_slug = store.make_task_slug(task_name) if state.selected_task else ""
    if state.selected_task is None:
        return
    for run, difference in differences_by_run.items():
        if run.name == task_name and difference:
            ui.show_caption(f"Differs by: {difference}")
    methods = state.selected_task.list_methods()
    state.models = [method for method in st.query_params.get_all("model") if method in methods]
    state.selected_methods = state.models or methods
    # The title shows an active filter, which would otherwise hide models with no visible cause.
    title = f"Models: {len(state.selected_methods)} of {len(methods)} shown"
    st.expander(title, key="model-filter", type="compact").multiselect(
        "Models",
        methods,
        format_func=registry.get_title,
        key="models",
        on_change=lambda: navigation.update_params(model=state.models),
        placeholder="All",
        label_visibility="collapsed",
    )


def load_collection(task: catalogue.Task, ignore_errors: bool = False) -> ModelCollection | None:
    """Return the models of `task` that load, if any. Show each error unless `ignore_errors`."""
    mtimes = {}
    for method in task.list_methods():
        directory = task.directory / method
        with suppress(*EXPECTED_ERRORS) if ignore_errors else ui.show_errors():
            mtime = directory.stat().st_mtime_ns
            _load_model(directory, mtime)
            mtimes[directory] = mtime
    notes_directory = paths.get_notes_directory()
    notes_mtime = notes_directory.stat().st_mtime_ns if notes_directory.exists() else 0
    return _build_collection(repr((mtimes, notes_mtime)), mtimes) if mtimes else None


def get_selected_models() -> tuple[ModelCollection, dict[str, Model]]:
    """Return the task's collection and its selected models, or else show why not and stop."""
    task = st.session_state.selected_task
    if task is None and (task_name := st.query_params.get("task")):
        reason = store.describe_missing_task(task_name)
        ui.show_warnings(f"{reason} The sidebar lists the other tasks.")
        st.stop()
    collection = load_collection(task) if task else None
    if collection is None:
        st.info("There are no models to show. Train some from the sidebar.")
        st.stop()
    if excluded_names := ", ".join(collection.names_with_other_data):
        ui.show_warnings(f"Not shown, being trained on other data: {excluded_names}.")
    names = [name for name in collection.models if name in st.session_state.selected_methods]
    if registry.BASELINE in names:
        names = [name for name in names if name not in list_vanilla_duplicates(collection)]
    return collection, {name: collection.models[name] for name in names or collection.models}


def make_fragment[**Params](show: Callable[Params, None]) -> Callable[Params, None]:
    """Wrap `show` in an `st.fragment` that shows errors, and reruns the app if the task is gone."""

    @wraps(show)
    def show_checked(*args: Params.args, **kwargs: Params.kwargs) -> None:
        task = st.session_state.selected_task
        if task and not task.directory.exists():
            st.rerun()
        with ui.show_errors():
            show(*args, **kwargs)

    return st.fragment(show_checked)


def _make_task_labels(names: list[str], differences_by_run: dict[store.Run, str]) -> dict[str, str]:
    """Return a unique label for each of `names`: Streamlit identifies options by their labels."""
    labels = {name: name for name in names}
    for run, difference in differences_by_run.items():
        labels[run.name] = f"{run.title} ({difference})" if difference else run.title
    counts = Counter(labels.values())
    return {name: label if counts[label] == 1 else name for name, label in labels.items()}


@st.cache_resource(max_entries=100, show_spinner=False)
def _load_model(directory: Path, mtime: int) -> Model:
    """Load the model in `directory`. `mtime` is only part of the cache key."""
    return Model(directory)


@st.cache_resource(max_entries=30, show_spinner=False)
def _build_collection(cache_key: str, _mtimes: dict[Path, int]) -> ModelCollection:
    """Collect the model directories in `_mtimes`, whose underscore excludes it from hashing."""
    return ModelCollection({path.name: _load_model(path, mtime) for path, mtime in _mtimes.items()})
