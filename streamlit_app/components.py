"""Mounts the custom components whose sources are in `frontend`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import streamlit as st

_SOURCE_DIRECTORY = Path(__file__).with_name("frontend")


def mount_component(name: str, key: str, data: object, *events: str) -> Mapping[str, Any]:
    """Run `frontend/{name}.js` with `data`, and return the values that it set for `events`."""
    source = (_SOURCE_DIRECTORY / f"{name}.js").read_text("utf-8")
    component = st.components.v2.component(f"evenhand_{name}", js=source, isolate_styles=False)
    callbacks: dict[str, Any] = {f"on_{event}_change": lambda: None for event in events}
    return component(key=key, data=data, **callbacks)
