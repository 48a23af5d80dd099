"""The map of the data on the Shortcuts page, and the images that are selected in it."""

import numpy as np
import streamlit as st

from streamlit_app import galleries, selection, session, ui
from streamlit_app.progress import PageProgress
from trainer.models import data_map
from trainer.models.collection import ModelCollection
from trainer.models.data_map import Coloring, DataMap, Region
from trainer.models.gallery import Gallery
from trainer.reports.charts import PICK
from trainer.reports.map_chart import make_map_spec
from trainer.utils.text import to_csv

_MAX_IMAGES = 24


@selection.make_fragment
def show_map(collection: ModelCollection, gallery: Gallery) -> None:
    st.subheader("Map of the data")
    st.caption(
        "Each dot is an image, and similar images lie close together. Errors are measured only "
        "on held-out images."
    )
    if not st.toggle("Show the map"):
        return
    if not gallery.is_readable:
        st.rerun()
    with st.container(), st.spinner("Placing the images"), PageProgress() as progress:
        image_map = session.get_or_compute(
            "data_map", gallery, lambda: data_map.build_map(collection, gallery, progress)
        )
    colorings = data_map.list_colorings(collection, gallery)
    chart_column, images_column = st.columns(2, gap="medium")
    with chart_column:
        title = st.selectbox("Colour by", colorings)
        region = _select_region(image_map, colorings[title], title)
    with images_column:
        names = colorings[title].names
        category = st.selectbox(
            "Select only", range(len(names)), None, names.__getitem__, placeholder="Any colour"
        )
        if region is None and category is None:
            st.caption("Drag a rectangle on the map, or choose a colour, to see the images.")
            return
        indices = image_map.select_images(region or Region(), colorings[title], category)
        _show_selection(image_map, indices, colorings, title)


def _select_region(image_map: DataMap, coloring: Coloring, title: str) -> Region | None:
    """Show the map and its zoom buttons. Return the dragged rectangle, or else a zoomed view."""
    view_key = f"map_view/{st.session_state.task}"
    view = st.session_state.get(view_key, Region())
    spec = make_map_spec(image_map.coordinates, coloring, view)
    event = st.vega_lite_chart(spec, width="stretch", key=f"map/{title}/{view}", on_select="rerun")
    bounds = event["selection"].get(PICK)
    region = Region(*sorted(bounds["x"]), *sorted(bounds["y"])) if bounds else None
    with st.container(horizontal=True):
        for label, target in (("Zoom to the rectangle", region), ("Show the whole map", Region())):
            is_disabled = target is None or target == view or not target.has_area
            arguments = ({view_key: target},)
            st.button(label, on_click=st.session_state.update, args=arguments, disabled=is_disabled)
    return region or (None if view == Region() else view)


def _show_selection(
    image_map: DataMap, indices: np.ndarray, colorings: dict[str, Coloring], title: str
) -> None:
    sample = np.random.default_rng(0).permutation(indices)[:_MAX_IMAGES]
    st.caption(f"Selected: {len(indices):,}. Shown, at random: {len(sample)}.")
    crops, file_names = image_map.load_images(sample)
    pairs = zip(file_names, map(colorings[title].get_name, sample), strict=True)
    galleries.show_images(crops, [f"{file} ({name})" for file, name in pairs], width=84)
    ui.show_download_button(
        "Download the selection",
        lambda: to_csv(image_map.list_records(indices, colorings)),
        "map-selection.csv",
        "text/csv",
        disabled=not len(indices),
    )
