"""The pages, the links between them, and the query parameters of the URL.

The URL holds the view state, so that links, reloads and the Back button work. A widget writes its
parameter when the user changes it, and is set from that parameter on every rerun.
"""

from collections.abc import Sequence
from importlib import import_module

import streamlit as st

PAGES = ("Try", "Fairness", "Shortcuts", "Export", "Audit", "Results", "Runs")
_SHARED_PARAMS = ("task", "model")


def get_current_page() -> st.Page:
    """Register the pages, and return the one that the URL names."""
    st.session_state.pages = {title: _create_page(title) for title in PAGES}
    # Streamlit's built-in links would drop the query parameters.
    return st.navigation(list(st.session_state.pages.values()), position="hidden")


def show_page_links() -> None:
    with st.container(horizontal=True, gap="xxsmall", key="links"):
        for title in PAGES:
            show_link(title, title)


def show_link(page: str, label: str, task: str | None = None) -> None:
    """Show a link to `page` for `task`, or by default for the selected task and models."""
    params = {name: values for name in _SHARED_PARAMS if (values := st.query_params.get_all(name))}
    if task:
        params = {"task": [task]}
    st.page_link(st.session_state.pages[page], label=label, query_params=params)


def open_page(page: str, task: str | None, **params: str) -> None:
    """Switch to `page` for `task`, with all of its models selected, and with extra `params`."""
    params |= {"task": task} if task else {}
    st.switch_page(st.session_state.pages[page], query_params=params)


def update_params(**changes: str | Sequence[str] | None) -> None:
    """Apply `changes` to the query parameters in one history entry. An empty value removes one."""
    params = {name: st.query_params.get_all(name) for name in st.query_params} | changes
    st.query_params.from_dict({name: value for name, value in params.items() if value})


def _create_page(title: str) -> st.Page:
    """Return a page that imports its module lazily, which speeds up the first page load."""
    module_name = f"streamlit_app.views.{'try_it' if title == 'Try' else title.lower()}"

    def show_page() -> None:
        import_module(module_name).show_page()

    return st.Page(show_page, title=title, url_path=title.lower(), default=title == PAGES[0])
