"""Opening the data that a task's models were trained on, and showing images."""

import html
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from streamlit_app import ui, verdict
from streamlit_app.authentication import get_access_policy
from streamlit_app.progress import PageProgress
from trainer.data.dataset import DataConfig
from trainer.data.imaging.image_io import encode_data_url
from trainer.models.card import Card
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery, make_data_config
from trainer.reports.sections import Outline
from trainer.reports.tables import Table
from trainer.runs import data_paths, store
from trainer.utils import files, paths
from trainer.utils.errors import EXPECTED_ERRORS

_MAX_AUTOLOAD_IMAGES = 5000


def request_gallery(collection: ModelCollection, key_suffix: str = "") -> Gallery | None:
    """Return the gallery for `collection`, or else show why there is none and ask for a path.

    `key_suffix` distinguishes the path inputs of two calls on one page.
    """
    with ui.show_errors():
        if config := _resolve_data_config(collection):
            return _get_cached_gallery(collection.card, config) or _load_gallery(collection, config)
        if files.is_inside(collection.directory, paths.SHIPPED_MODELS):
            st.info(
                "The images behind this task may not be passed on, so they are not part of "
                "Evenhand. Train on the demo or on your own images to see them here."
            )
        else:
            st.info("A model keeps neither images nor file names, so there are none to show.")
    if get_access_policy().accepts_paths:
        fingerprint = collection.card.data.fingerprint
        key = f"data_path/{fingerprint}/{key_suffix}"
        path = data_paths.read_data_path(fingerprint)
        with st.expander("I have this data", expanded=bool(path)):
            label = "The path of the data that these models were trained on"
            st.text_input(label, path, key=key, on_change=_store_data_path, args=(fingerprint, key))
    return None


def get_available_gallery(collection: ModelCollection) -> Gallery | None:
    """Return the gallery for `collection` if it is cached or small. It never prompts or raises."""
    failed_configs = st.session_state.setdefault("unreadable_data", [])
    with suppress(*EXPECTED_ERRORS):
        if config := _resolve_data_config(collection):
            if gallery := _get_cached_gallery(collection.card, config):
                return gallery
            image_count = sum(collection.card.data.pictures.values())
            if config not in failed_configs and image_count <= _MAX_AUTOLOAD_IMAGES:
                try:
                    return _load_gallery(collection, config)
                except EXPECTED_ERRORS:
                    failed_configs.append(config)  # Prevents a retry on every rerun.
    return None


def show_images(crops: Sequence[np.ndarray], captions: Sequence[str] = (), width: int = 96) -> None:
    """Show `crops` in wrapping rows, each `width` pixels wide."""
    figures = "".join(
        f'<figure style="margin:0;width:{width}px"><img src="{encode_data_url(crop)}" '
        f'width="{width}" alt="" style="border-radius:6px"><figcaption style="font-size:12px;'
        f'line-height:1.2;overflow-wrap:anywhere">{html.escape(caption)}</figcaption></figure>'
        for crop, caption in zip(crops, captions or [""] * len(crops), strict=True)
    )
    st.html(f'<div style="display:flex;flex-wrap:wrap;gap:6px">{figures or "None."}</div>')


def show_outline(outline: Outline) -> DeltaGenerator:
    """Show `outline`, and return an empty container that lies directly under its conclusion."""
    result = outline.data_verdict
    if result:
        verdict.show_headline(result)
        action_area = st.container()
        verdict.show_blocks([*result.tables, *result.lists, *result.evidence])
    else:
        ui.show_info(outline.verdict)
        action_area = st.container()
    for section in outline.sections:
        st.markdown(f"##### {ui.escape_markdown(section.title)}")
        verdict.show_strips(section.strips())
        ui.show_lines(section.text.splitlines())
    if outline.table:
        verdict.show_table(Table("", outline.table))
    ui.show_lines(outline.limits.splitlines())
    return action_area


def _store_data_path(fingerprint: str, widget_key: str) -> None:
    with ui.show_errors():
        data_paths.save_data_path(fingerprint, st.session_state[widget_key])


def _resolve_data_config(collection: ModelCollection) -> DataConfig | None:
    """Return the config of the training data, confined by this server's access policy."""
    config = store.get_data_config(next(iter(collection.models.values())))
    if path := data_paths.read_data_path(collection.card.data.fingerprint):
        config = config or make_data_config(collection.card, path)
        config = config.model_copy(update={"data": path, "confine_to": None})
    if config and (root := get_access_policy().get_confinement_directory(str(config.data))):
        return config.model_copy(update={"confine_to": root})
    return config


def _get_cached_gallery(card: Card, config: DataConfig) -> Gallery | None:
    key, gallery = st.session_state.get("gallery", (None, None))
    is_hit = key == (card.data.fingerprint, card.preprocessing, config)
    return gallery if is_hit and gallery.is_readable else None


def _load_gallery(collection: ModelCollection, config: DataConfig) -> Gallery:
    """Read the data of `config`, and store the result as the session's only cached gallery."""
    card = collection.card
    with PageProgress() as progress:
        gallery = Gallery(next(iter(collection.models.values())), config, progress)
    st.session_state.gallery = (card.data.fingerprint, card.preprocessing, config), gallery
    return gallery
