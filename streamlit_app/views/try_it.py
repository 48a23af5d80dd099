"""The Try page: each model's prediction for an uploaded or sample image."""

import streamlit as st

from streamlit_app import components, galleries, selection, session_images, ui
from streamlit_app.progress import PageProgress
from streamlit_app.session_images import Crop, SessionImage
from streamlit_app.views import heat_maps, image_transforms, proxy_swap
from streamlit_app.views.predictions import show_predictions
from trainer.encoders import dinov2
from trainer.methods import registry
from trainer.models.collection import ModelCollection
from trainer.models.model import Model
from trainer.models.prediction import NO_FACE, Prediction
from trainer.models.samples import select_sample
from trainer.reports import summary
from trainer.reports.prediction_table import PredictionRow
from trainer.utils.errors import EXPECTED_ERRORS, describe_error
from trainer.utils.text import format_names

_MAX_THUMBNAILS = 200


def show_page() -> None:
    collection, models = selection.get_selected_models()
    first_model = next(iter(models.values()))
    st.header("What do the models say about an image?")
    ui.show_caption(summary.describe_task(collection))
    _require_backbone()
    result_area, table_area = st.container(key="result"), st.container()
    images = session_images.collect_images()
    sample = None
    with table_area:  # Temporary progress bars in here do not shift the elements below.
        if not images:
            sample = select_sample(collection, galleries.get_available_gallery(collection))
            images = [session_images.get_shared_image(sample.name, sample.content)]
        for model in models.values():
            session_images.embed_images(images, model)
        image = _select_image(images, models) if len(images) > 1 else images[0]

    in_distribution_crops = {}
    crops_or_error = image.get_crops(first_model)
    with result_area:
        if isinstance(crops_or_error, str):
            hint = " These models answer only for faces." if crops_or_error == NO_FACE else ""
            ui.show_warnings(f"{image.name}: {crops_or_error}{hint}")
        else:
            predictions = _predict_image(image, models)
            show_predictions(image, sample, predictions, collection, models)
            _show_face_selector(image, crops_or_error)
            for name, model in models.items():
                if (crop := image.get_crop(model)) and not predictions[name].unfamiliar:
                    in_distribution_crops[name] = crop
    _show_introduction(collection)
    if in_distribution_crops:
        _show_heat_map_toggle(in_distribution_crops, models)
    proxy_crops = {
        name: crop for name, crop in in_distribution_crops.items() if models[name].card.has_proxies
    }
    if proxy_crops:
        proxy_swap.show_proxy_swap(collection, proxy_crops)
    if in_distribution_crops:
        image_transforms.show_transforms(image, collection, models)
    st.subheader("The words used here")
    ui.show_bullets(ui.format_definitions(summary.build_glossary(collection)))
    terms = ui.escape_markdown(collection.card.terms)
    st.caption(f"Running on the {first_model.prepare()} with ONNX Runtime. {terms}")


def _require_backbone() -> None:
    """Download and convert the default backbone if it is missing, and then rerun the page."""
    if dinov2.get_graph_path().exists():
        return
    st.subheader("Setting up, this once")
    st.write("Evenhand fetches its image backbone and converts it. After that it needs no network.")
    try:
        dinov2.prepare_graph(PageProgress())
    except EXPECTED_ERRORS as error:
        ui.show_error(describe_error(error))
        st.button("Try again")
        st.stop()
    st.rerun()


def _show_introduction(collection: ModelCollection) -> None:
    texts = {
        "The shortcut": summary.describe_skew(collection),
        "With debiasing": summary.describe_gain(collection),
    }
    if titles := [title for title, text in texts.items() if text]:
        for column, title in zip(st.columns(len(titles), gap="medium"), titles, strict=True):
            column.markdown(f"**{title}.** {ui.escape_markdown(texts[title])}")


def _predict_image(image: SessionImage, models: dict[str, Model]) -> dict[str, Prediction]:
    """Return the prediction of each of `models` that can preprocess `image`."""
    crops = {name: image.get_crop(model) for name, model in models.items()}
    return {name: crop.predict(models[name]) for name, crop in crops.items() if crop}


def _make_prediction_row(image: SessionImage, models: dict[str, Model]) -> PredictionRow:
    first_model = next(iter(models.values()))
    crops = image.get_crops(first_model)
    if isinstance(crops, str):
        return PredictionRow(image.name, first_model.card.target, problem=crops)
    is_face = first_model.card.preprocessing.framing == "face"
    face = (image.face % len(crops) + 1, len(crops)) if is_face else None
    return PredictionRow(image.name, first_model.card.target, _predict_image(image, models), face)


def _select_image(images: list[SessionImage], models: dict[str, Model]) -> SessionImage:
    """Show a table of the predictions for `images`, and return the image of its selected row."""
    titles = {name: registry.get_title(name) for name in models}
    rows = [_make_prediction_row(image, models) for image in images]
    table = []
    for index, (image, row) in enumerate(zip(images, rows, strict=True)):
        crop = image.get_crop(next(iter(models.values())))
        thumbnail = crop.thumbnail if crop and index < _MAX_THUMBNAILS else ""
        name, note, *cells = row.format_cells(titles).values()
        table.append({"thumbnail": thumbnail, "name": name, "note": note, "cells": cells})
    key = f"image-table-{st.session_state.upload_batch}"
    selected_index = min(st.session_state.get(key, {}).get("selected") or 0, len(images) - 1)
    data = {"titles": ["File", *titles.values()], "rows": table, "selected": selected_index}
    components.mount_component("image_table", key, data, "selected")
    with st.container(horizontal=True, vertical_alignment="center"):
        records = [row.to_record() for row in rows]
        ui.show_csv_button("Download predictions", records, "predictions.csv")
        st.caption(f"{len(images):,} files. Select a row to look at one.")
    failed_names = [image.name for image in images if image.upload_error]
    ui.show_warnings(f"Not uploaded: {format_names(failed_names)}." if failed_names else "")
    return images[selected_index]


def _show_face_selector(image: SessionImage, faces: list[Crop]) -> None:
    if len(faces) == 1:
        return
    st.write(f"This image has {len(faces)} faces. Pick one.")
    with st.container(horizontal=True):
        for index, face in enumerate(faces):
            with st.container(width=84, gap="xsmall"):
                galleries.show_images([face.pixels], width=84)
                st.button(
                    f"Face {index + 1}",
                    type="primary" if index == image.face else "secondary",
                    on_click=setattr,
                    args=(image, "face", index),
                )


@selection.make_fragment
def _show_heat_map_toggle(crops: dict[str, Crop], models: dict[str, Model]) -> None:
    if st.toggle("Show where each model looks"):
        heat_maps.show_heat_maps(crops, models)
