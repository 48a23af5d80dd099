"""The confirmation dialog that precedes a deletion."""

from collections.abc import Callable

import streamlit as st

from streamlit_app import ui
from trainer.utils import trash

RESTORE_HINT = f"The Runs page can restore it for {trash.RETENTION_DAYS} days."


def show_button(label: str, question: str, delete: Callable[[], None], key: str = "") -> None:
    """Show a button that opens a confirmation dialog. `key` defaults to `question`.

    `question` must name every item that `delete` removes, and `delete` must be bound to those
    items: another session can change the stored data while the dialog is open.
    """
    if st.button(label, key=f"delete/{key or question}"):
        st.session_state.deletion = question, delete
        st.rerun()


def show_pending_dialog() -> bool:
    """Show the dialog if a deletion awaits confirmation, and return whether one does."""
    if pending := st.session_state.get("deletion"):
        _show_dialog(*pending)
    return bool(pending)


def _close_dialog() -> None:
    st.session_state.pop("deletion", None)


@st.dialog("Delete it?", on_dismiss=_close_dialog)
def _show_dialog(question: str, delete: Callable[[], None]) -> None:
    ui.show_text(question)
    buttons = st.container(horizontal=True)
    if buttons.button("Yes, delete", type="primary"):
        with ui.show_errors():
            if "deletion" in st.session_state:  # A double click sends two events.
                delete()
            _close_dialog()
            st.rerun()
    if buttons.button("Keep it"):
        _close_dialog()
        st.rerun()
