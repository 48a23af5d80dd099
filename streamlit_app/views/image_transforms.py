"""The Try page's section that applies a stress-test transform to the selected image."""

import streamlit as st

from streamlit_app import cards, galleries, selection, session, ui
from streamlit_app.session_images import Crop, SessionImage
from trainer.encoders.preprocessing import Preprocessing
from trainer.models.collection import ModelCollection
from trainer.models.image_transforms import compute_transformed_crop, list_interventions
from trainer.models.model import Model
from trainer.reports import labels
from trainer.shortcuts.interventions import make_transform_intervention


@selection.make_fragment
def show_transforms(
    image: SessionImage, collection: ModelCollection, models: dict[str, Model]
) -> None:
    """Offer transforms of `image`, and show each model's prediction before and after."""
    st.subheader("Edit the image")
    st.caption("An edit leaves the subject as it is, so a sound model keeps its answer.")
    interventions = list_interventions(collection, galleries.get_available_gallery(collection))
    titles = {
        option.name: f"{option.title} (found in the data)" if option.shortcut else option.title
        for option in interventions.values()
    }
    key = f"transform/{st.session_state.task}"
    left, right = st.columns(2, gap="large")
    name = left.selectbox("Edit", titles, None, titles.__getitem__, key, placeholder="Choose one")
    if name is None:
        return
    intervention = interventions[name]
    if intervention.strength is not None:
        default_strength = float(intervention.strength)
        strength = right.slider("Strength", 0.05, 1.0, default_strength, 0.05, key=f"{key}/{name}")
        intervention = make_transform_intervention(name, strength)

    cache_key = (image, image.face, key, name, intervention.strength)
    cache: dict[Preprocessing, Crop] = session.get_or_compute("transformed_crops", cache_key, dict)
    crop_pairs = {}
    for method, model in models.items():
        if crop := image.get_crop(model):
            preprocessing = model.card.preprocessing
            if preprocessing not in cache:
                cache[preprocessing] = Crop(
                    compute_transformed_crop(
                        image.content, crop.pixels, intervention, preprocessing
                    )
                )
            crop_pairs[method] = crop, cache[preprocessing]
    first_pair = next(iter(crop_pairs.values()))
    galleries.show_images([crop.pixels for crop in first_pair], ["Before", "After"], width=150)
    for method, model in cards.iter_model_cards(collection, models, "transformed"):
        if method in crop_pairs:
            before, after = (crop.predict(model) for crop in crop_pairs[method])
            before_text = ui.escape_markdown(labels.format_prediction(model.card.target, before))
            after_text = ui.escape_markdown(labels.format_prediction(model.card.target, after))
            st.markdown(f"Before: {before_text}  \nAfter: {after_text}")
            if before.label != after.label and not (before.unfamiliar or after.unfamiliar):
                st.html(ui.render_badge("Flipped", "red"))
