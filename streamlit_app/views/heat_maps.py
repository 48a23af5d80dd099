"""Occlusion heat maps, on the Try and Shortcuts pages."""

import streamlit as st

from streamlit_app import galleries, ui
from streamlit_app.session_images import Crop
from trainer.methods import registry
from trainer.models import heat_maps
from trainer.models.model import Model
from trainer.models.prediction import predict_embedding


def show_heat_maps(crops: dict[str, Crop], models: dict[str, Model]) -> None:
    """Show an image and a heat map for each model. `crops` maps model names to their inputs."""
    images = [next(iter(crops.values())).pixels]
    captions = ["The image"]
    blank_titles = []
    with st.spinner("Covering each part of the image in turn"):
        for name, crop in crops.items():
            embeddings = crop.get_occluded_embeddings(models[name])
            heat_map = heat_maps.compute_heat_map(models[name], embeddings)
            images.append(heat_maps.draw_heat_map(crop.pixels, heat_map))
            title = registry.get_title(name)
            captions.append(f"{title}: {predict_embedding(models[name], embeddings[0]).name}")
            if heat_maps.is_blank(heat_map):
                blank_titles.append(ui.escape_markdown(title))
    galleries.show_images(images, captions, width=168)
    st.caption(
        "Bright parts are those that weaken the model's own answer most when they are covered. "
        "Each map has its own scale."
    )
    if blank_titles:
        st.info(
            f"Nothing is lit for {', '.join(blank_titles)}: covering no single part weakens "
            "the answer. It may rest on the whole image, such as its colour or sharpness."
        )
