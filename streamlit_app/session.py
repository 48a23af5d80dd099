"""State that persists across the reruns of a session: cached values and widget selections.

Streamlit discards a selected value once it is not among a widget's options. These widgets restore
it when it is available again. They use no callbacks: a rerun that the browser sent before it
received new options still carries the old value, and a callback would take that for an edit.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import streamlit as st


def get_or_compute[Value](name: str, key: object, compute: Callable[[], Value]) -> Value:
    """Return the session's value `name`, and call `compute` for a new one if `key` has changed."""
    if name not in st.session_state or st.session_state[name][0] != key:
        st.session_state[name] = key, compute()
    return st.session_state[name][1]


def show_multiselect(
    label: str, options: Sequence[str], default: Sequence[str], key: str, **widget_options: Any
) -> list[str]:
    """Show an `st.multiselect` that follows `default` until the user changes it."""
    stored = [name for name in st.session_state.get(f"{key}/selected", default) if name in options]
    widget_key = _make_widget_key(key, options, default)
    selected = st.multiselect(label, options, stored, key=widget_key, **widget_options)
    if selected != stored:
        unavailable = list_unavailable_selections(options, key)
        st.session_state[f"{key}/selected"] = [*selected, *unavailable]
    return selected


def list_unavailable_selections(options: Sequence[str], key: str) -> list[str]:
    """Return the values that the user selected in the multiselect `key` and `options` now lacks."""
    return [name for name in st.session_state.get(f"{key}/selected", ()) if name not in options]


def show_selectbox(
    label: str, options: Sequence[str], default: str | None, key: str, **widget_options: Any
) -> str | None:
    """Show a clearable `st.selectbox` that follows `default` until the user changes it."""
    state = st.session_state
    candidates = (state.get(f"{key}/selected", default), default, None)
    stored = next(value for value in candidates if value is None or value in options)
    widget_key = _make_widget_key(key, options, default)
    state.setdefault(widget_key, stored)  # A selectbox is clearable only if its index is None.
    selected = st.selectbox(label, options, None, key=widget_key, **widget_options)
    if selected != stored:
        state[f"{key}/selected"] = selected
    return selected


def _make_widget_key(key: str, options: Sequence[str], default: object) -> str:
    """Return a new key whenever `options` or `default` changes, so that stale values miss it."""
    versions = st.session_state.setdefault("widget_versions", count())
    version = get_or_compute(f"{key}/version", (list(options), default), lambda: next(versions))
    return f"{key}/{version}"
