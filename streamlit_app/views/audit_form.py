"""The Audit page's form: a question, a model and its data."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import streamlit as st

from streamlit_app import navigation, session, ui
from streamlit_app.authentication import get_access_policy
from streamlit_app.sidebar import data_form, live_jobs
from streamlit_app.views import zero_shot
from streamlit_app.views.model_form import ModelInput, select_model
from trainer.audit_jobs import worker
from trainer.audit_jobs.table_preview import preview_table
from trainer.data.dataset import DataOptions
from trainer.runs import audits, jobs
from trainer.runs.audits import Audit, AuditRequest, AuditType
from trainer.utils.errors import EXPECTED_ERRORS

_QUESTIONS: dict[str, tuple[AuditType, str]] = {
    "What does it lean on?": ("search", "It needs images with their classes, and no bias labels."),
    "Which edits flip its answers?": (
        "stress",
        "A stress test: it darkens, blurs and marks images, and counts the changed answers.",
    ),
    "Which labelled groups does it fail?": (
        "groups",
        "It needs a column for each bias, or a description of it.",
    ),
}


def show_form() -> None:
    question = st.radio(
        "Question",
        _QUESTIONS,
        captions=[caption for _, caption in _QUESTIONS.values()],
        key="audit/question",
        persist_state="session",
    )
    audit_type, _ = _QUESTIONS[question]
    model_column, data_column = st.columns(2, gap="large")
    with model_column:
        model = select_model(
            allow_stored=audit_type != "groups", allow_table=audit_type != "stress"
        )
        if model is None and audit_type == "groups":
            st.caption("A table needs a row per image, such as:")
            st.code("label,prediction,hospital\nbenign,benign,north\nmalignant,benign,south", None)
    if model is None:
        return
    with data_column:
        fields = _read_data_fields(model, audit_type)
    if fields is None or not st.button("Audit", type="primary"):
        return
    request = AuditRequest(audit_type=audit_type, model=model.spec, **fields)
    if request.data is None:  # It reads no images, so it need not wait in the queue.
        audit = audits.create_audit(request, model.content)
        with suppress(*EXPECTED_ERRORS):  # The audit's state has the error.
            worker.execute_audit(audit)
        _open_audit(audit)
    if model.spec.format == "onnx" and model.content is not None:
        worker.open_onnx_model(model.spec, model.content)  # Raises before the job is queued.
    submit_audit(request, model.content)


def submit_audit(request: AuditRequest, model_file: bytes | Path | None) -> None:
    """Queue `request`, and rerun the page to show it."""
    if request.data:
        get_access_policy().require_allowed(request.data)
    audit = jobs.submit_audit(request, model_file)
    live_jobs.watch_job(audit)
    _open_audit(audit)


def _open_audit(audit: Audit) -> None:
    navigation.update_params(audit=audit.name)
    st.rerun()


def _read_data_fields(model: ModelInput, audit_type: AuditType) -> dict[str, Any] | None:
    """Show the data widgets, and return fields of `AuditRequest`, or None while incomplete."""
    if audit_type == "groups" and model.table:
        label = "Take the labels from a data set"
        if not st.toggle(label, key="audit/uses_data", persist_state="session"):
            options = _read_table_labels(model)
            return {"table_labels": options} if options else None
    selected_data = data_form.select_data("audit", with_biases=audit_type == "groups")
    if selected_data is None:
        return None
    if audit_type == "groups":
        return {"data": selected_data[0]}
    search_size = st.number_input(
        "Image size for the search",
        value=None,
        step=1,
        placeholder="The usual for this backbone",
        help="Smaller is faster, and larger sees finer detail. The model's own input is unchanged.",
        key="audit/search_size",
        persist_state="session",
    )
    if audit_type == "stress":
        return {"data": selected_data[0], "search_size": search_size}
    suggest_names = st.toggle(
        "Suggest names", key="audit/names", help="A minute for each.", persist_state="session"
    )
    if suggest_names:
        st.caption(zero_shot.get_download_notice())
    return {"data": selected_data[0], "suggest_names": suggest_names, "search_size": search_size}


def _read_table_labels(model: ModelInput) -> DataOptions | None:
    """Show the widgets for the labels in `model.table`. Their titles are those that errors cite."""
    table, spec = model.table, model.spec
    assert table is not None
    key = f"audit/{spec.location}"
    preview = session.get_or_compute(
        "audit_table_preview", (key, spec.column), lambda: preview_table(table, spec.column)
    )
    label = "Target: the true class"
    target = session.show_selectbox(label, preview.columns, preview.target, f"{key}/target")
    if target is None:
        ui.show_info("Choose the column that has each image's true class.")
        return None
    columns = [name for name in preview.columns if name != target]
    biases = session.show_multiselect("Biases: what to group by", columns, [], f"{key}/biases")
    numeric_columns = [name for name in (target, *biases) if name in preview.numeric_columns]
    bins = {name: data_form.read_bin_edges(name, f"bins/{key}") for name in numeric_columns}
    return DataOptions(target=target, biases=tuple(biases), bins=bins)
