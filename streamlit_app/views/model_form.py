"""The Audit page's widgets that select a model and its input format."""

from typing import Any, NamedTuple, get_args

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from streamlit_app import selection, session, ui
from trainer.audits import predictions
from trainer.audits.input_format import Resize
from trainer.data.source import Source
from trainer.data.tables.table_parsing import SUFFIXES
from trainer.encoders.preprocessing import NORMALISATIONS
from trainer.runs.audits import ModelSpec


class ModelInput(NamedTuple):
    """A model to audit. An upload has its `content`, and predictions also their parsed `table`."""

    spec: ModelSpec
    content: bytes | None = None
    table: Source | None = None


def select_model(allow_stored: bool, allow_table: bool) -> ModelInput | None:
    """Return an uploaded ONNX file or table, or with no upload one of the task's stored models."""
    file = _read_upload(allow_table)
    if file is None:
        return _select_stored_model() if allow_stored else None
    if file.name.lower().endswith(".onnx"):
        return _configure_onnx_model(file)
    if not allow_table:
        st.warning("Edited images must be shown to the model itself, so a table will not do.")
        return None
    placeholder = "prediction, score or the like"
    text = st.text_input("Column of predictions", placeholder=placeholder, **_persist("column"))
    column_name = text.strip() or None
    label = "Classes in the model's order, one a line, if it gives numbers"
    classes = ui.read_lines(label, height=80, **_persist("table_classes"))
    table = session.get_or_compute(
        "audit_table",
        (file.file_id, column_name),
        lambda: predictions.read_predictions(file.name, file.getvalue(), column_name),
    )
    column = table.get_column(text) if column_name else None
    spec = ModelSpec(
        name=file.name, format="table", location=file.file_id, classes=classes, column=column
    )
    return ModelInput(spec, file.getvalue(), table)


def _read_upload(allow_table: bool) -> UploadedFile | None:
    """Return the latest upload. The session holds it, since a hidden uploader loses its file."""
    state = st.session_state
    key = f"audit/file/{state.setdefault('audit_upload_count', 0)}"
    file = st.file_uploader(
        "An ONNX classifier" + (", or a table of its predictions" if allow_table else ""),
        [".onnx", *SUFFIXES],
        key=key,
        help="Each audit keeps a copy on this machine, until you delete the audit.",
    )
    if file:
        state.audit_upload = file
        state.audit_upload_count += 1  # A new key empties the uploader.
        st.rerun()
    if file := state.get("audit_upload"):
        with st.container(horizontal=True, vertical_alignment="center"):
            ui.show_text(f"Using {file.name}")
            st.button("Remove", type="tertiary", on_click=state.pop, args=("audit_upload", None))
    return file


def _persist(name: str) -> dict[str, Any]:
    """Return the keywords that make the widget `name` keep its value on other pages."""
    return {"key": f"audit/{name}", "persist_state": "session"}


def _select_stored_model() -> ModelInput | None:
    task = st.session_state.selected_task
    collection = selection.load_collection(task) if task else None
    if collection is None:
        return None
    titles = collection.titles
    label, key = "Or one of this task's models", f"audit/model/{task.name}"
    name = session.show_selectbox(label, list(titles), None, key, format_func=titles.__getitem__)
    if name is None:
        return None
    location = str(collection.models[name].folder)
    title = f"{titles[name]} of {st.session_state.task_slug}"
    return ModelInput(ModelSpec(name=title, format="stored", location=location))


def _configure_onnx_model(file: UploadedFile) -> ModelInput:
    st.caption("How the model expects its images. Evenhand's own exports need none of this.")
    size_label, scalings = "Size, if the model takes any", list(NORMALISATIONS)
    fields: dict[str, Any] = {
        "resize": st.selectbox("Resize by", get_args(Resize), None, **_persist("resize")),
        "size": st.number_input(size_label, value=None, step=1, **_persist("size")),
        "normalise": st.selectbox("Scale pixels as", scalings, None, **_persist("normalise")),
    }
    with st.expander("More"):
        for name in ("mean", "std"):
            text = st.text_input(f"Its own {name}, for pixels from 0 to 1", **_persist(name))
            fields[name] = text.replace(",", " ").split() or None
        fields["crop_share"] = st.number_input(
            "Share that a crop keeps", value=0.875, format="%g", **_persist("crop_share")
        )
        if st.toggle("Blue comes first (BGR)", **_persist("bgr")):
            fields["bgr"] = True  # Otherwise the file's metadata decides.
    label = "Classes in the order of its outputs, one a line"
    classes = ui.read_lines(label, height=80, **_persist("classes"))
    spec = ModelSpec(
        name=file.name, format="onnx", location=file.file_id, classes=classes, input_format=fields
    )
    return ModelInput(spec, file.getvalue())
