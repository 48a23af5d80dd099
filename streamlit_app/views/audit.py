"""The Audit page: a form that checks a user's model, and the result of the selected audit."""

import streamlit as st

from streamlit_app import navigation, ui
from streamlit_app.views import audit_form, audit_result
from trainer.runs import audits
from trainer.runs.audits import Audit
from trainer.runs.store import ACTIVE
from trainer.utils import option_names


@option_names.use_interface("dashboard")
def show_page() -> None:
    st.header("What is wrong with a model that you already have?")
    form_area = st.container()
    audit = _select_audit()
    needs_form = audit is None or audit.read_state().status not in (*ACTIVE, "done")
    # The key changes with the audit, so that a submission folds the form and a failure opens it.
    key = f"audit/form/{audit and audit.name}/{needs_form}"
    with form_area.expander("Check a model", needs_form, key=key), ui.show_errors():
        audit_form.show_form()
    if audit:
        audit_result.show_audit(audit)


def _select_audit() -> Audit | None:
    """Return the audit that the URL names, or else the last one shown, or else the newest."""
    state = st.session_state
    by_name = {audit.name: audit for audit in audits.list_audits()}
    name = st.query_params.get("audit")
    if name and name not in by_name:
        st.warning("That audit does not exist. If it was deleted, the Runs page can restore it.")
        name = None
    elif not name:
        name = state.get("last_audit") if state.get("last_audit") in by_name else None
        name = name or next(iter(by_name), None)
    if not by_name:
        return None
    state.last_audit = state["audit/selected"] = name
    titles = {name: audit.title for name, audit in by_name.items()}
    st.selectbox(
        "Result of",
        titles,
        format_func=titles.__getitem__,
        key="audit/selected",
        on_change=lambda: navigation.update_params(audit=state["audit/selected"]),
    )
    return by_name.get(name or "")
