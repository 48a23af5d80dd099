"""One audit on the Audit page: its progress or result, its downloads, and the repair step."""

from functools import partial
from pathlib import Path

import streamlit as st

from streamlit_app import deletion, galleries, session, ui
from streamlit_app.sidebar import live_jobs
from streamlit_app.views import audit_form
from trainer.audit_jobs import results
from trainer.audit_jobs.results import AuditResult
from trainer.runs import jobs
from trainer.runs.audits import Audit, AuditRequest
from trainer.runs.store import ACTIVE
from trainer.utils import files


def show_audit(audit: Audit) -> None:
    request, state = audit.read_request(), audit.read_state()
    ui.set_download_prefix(f"{files.make_slug(Path(request.model.name).stem)}-{audit.number}")
    ui.show_caption(request.describe_data())
    live_jobs.show_status(audit, state)
    if state.status in ACTIVE:
        st.caption("This goes on if you leave the page.")
        live_jobs.show_cancel_button(audit, "audit")
        return
    if state.status == "done":
        _show_result(audit, request)
    if state.notes:
        st.expander("How it was read, and what was left out").code("\n".join(state.notes), None)
    with st.container(horizontal=True):
        if state.status != "done" and request.data and st.button("Run it again"):
            is_stored = request.model.format == "stored"
            audit_form.submit_audit(request, None if is_stored else audit.model_file)
        question = f"Delete “{audit.title}” and its copy of the model? {deletion.RESTORE_HINT}"
        deletion.show_button("Delete audit", question, partial(jobs.delete, audit))


def _show_result(audit: Audit, request: AuditRequest) -> None:
    result = session.get_or_compute("audit_result", audit, lambda: results.read_result(audit))
    if result.outline:
        with galleries.show_outline(result.outline.to_outline()):
            if audit.repaired_file.exists():
                label, content = "Download repaired ONNX", audit.repaired_file.read_bytes
                ui.show_download_button(label, content, "repaired.onnx", type="primary")
            elif result.has_reliance:
                with st.container(border=True):
                    _show_repair_step(audit, request, result)
    ui.show_warnings(*result.warnings)
    if result.tiles:
        for column, tile in zip(st.columns(len(result.tiles)), result.tiles, strict=True):
            column.metric(tile.title, tile.value)
            column.caption(f"95% interval: {tile.interval}")
    for chart in result.charts:
        ui.show_chart(chart)
    report = audit.report_file.read_bytes
    ui.show_download_button(
        "Download report", report, f"{request.audit_type}-report.html", "text/html"
    )


def _show_repair_step(audit: Audit, request: AuditRequest, result: AuditResult) -> None:
    if not result.is_repairable:
        step = "train Echo PD on this data, under **Train** in the sidebar"
        if request.model.format == "table":
            step = "upload the model itself as an ONNX file, to repair it"
        st.markdown(f"Next: {step}.")
        return
    st.markdown(
        "**Next: repair it.** This refits its last layer, and "
        "gives you a new ONNX file if that shows a gain on held-out images."
    )
    names = {finding.number: f"{finding.number}. {finding.name}" for finding in result.findings}
    selected = st.multiselect(
        "Findings to remove",
        names,
        [finding.number for finding in result.findings if not finding.is_ambiguous],
        names.__getitem__,
        key=f"repair/{audit.name}",
        help="Leave out a finding that is part of the class. Unclear ones are left out at first.",
    )
    if st.button("Repair the model", type="primary", disabled=not selected):
        audit_form.submit_audit(result.make_repair_request(request, selected), audit.model_file)
