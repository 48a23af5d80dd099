"""The layout that all pages share: sign-in check, sidebar, links, step bar and dialogs."""

import sys
from contextlib import suppress
from datetime import date
from pathlib import Path

import streamlit as st
from starlette.formparsers import MultiPartParser

from streamlit_app import (
    authentication,
    deletion,
    guide,
    job_polling,
    navigation,
    selection,
    session,
    ui,
)
from streamlit_app.sidebar import live_jobs, review, training_form
from trainer.runs.access import FORWARDED_REQUEST_MESSAGE, AccessPolicy
from trainer.utils import installation, trash


def show_app() -> None:
    """Show the page that the URL names, inside the shared layout."""
    st.set_page_config(page_title="Evenhand", page_icon="⚖️", layout="wide")
    # By default, Streamlit's web server writes every upload over 1 MB to a temporary file.
    MultiPartParser.spool_max_size = sys.maxsize
    policy = authentication.get_access_policy()
    _require_sign_in(policy)
    st.html(Path(__file__).with_name("style.css"))

    with suppress(OSError):  # The Runs page reports it.
        session.get_or_compute("trash_expiry", date.today(), trash.erase_expired_items)

    page = navigation.get_current_page()
    job_polling.start_polling(policy.needs_login, shows_curves=page.title == "Runs")
    with st.sidebar:
        st.title("Evenhand")
        selection.show_selectors()
        with st.container(), ui.show_errors():
            if not installation.is_complete():
                st.info("PyTorch is not installed yet. Training and audits will wait for it.")
            live_jobs.show_job_cards()
        training_form.show_form()
        if policy.needs_login:
            st.button("Sign out", on_click=lambda: authentication.sign_out(st.context.cookies))
    ui.set_download_prefix(st.session_state.task_slug)
    navigation.show_page_links()
    with st.container(key="guide"), ui.show_errors():
        guide.show_guide(page.title)
    # The containers keep the page's element index constant, so a dialog does not remount the page.
    with st.container(key="dialogs"):
        st.session_state.has_dialog = deletion.show_pending_dialog() or review.show_pending_dialog()
    with ui.show_errors():
        page.run()


def _require_sign_in(policy: AccessPolicy) -> None:
    """Enforce `policy` in the script: after a sign-out, or on a server without the middleware."""
    if policy.rejects_request(st.context.headers):
        st.error(FORWARDED_REQUEST_MESSAGE)
        st.stop()
    if policy.needs_login and not authentication.is_signed_in(st.context.cookies):
        st.session_state.clear()
        st.info(authentication.SIGNED_OUT_MESSAGE)
        st.html("<script>location.reload()</script>", unsafe_allow_javascript=True)
        st.stop()
