"""The widgets that use the image-text model: zero-shot attribute labels and shortcut names."""

import streamlit as st

from streamlit_app import galleries, ui
from streamlit_app.progress import PageProgress
from trainer.data import bias_descriptions
from trainer.models import name_suggestions
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery
from trainer.reports import sections
from trainer.shortcuts.findings import Shortcut
from trainer.zero_shot import image_text


def get_download_notice() -> str:
    return "" if image_text.is_downloaded() else f"This downloads {image_text.MEGABYTES} MB, once."


def read_bias_descriptions(form_id: str) -> tuple[str, ...]:
    """Show a text area for the option `bias_text`, and return its validated lines."""
    descriptions = ui.read_lines(
        "Describe a bias that has no column",
        placeholder=bias_descriptions.EXAMPLE,
        help="A model then guesses each image's side from your phrases. One bias a line.",
        key=f"{form_id}/bias_text",
        persist_state="session",
    )
    for description in descriptions:
        bias_descriptions.parse_description(description)
    if descriptions:
        st.caption(f"These will be guesses; check them afterwards. {get_download_notice()}")
    return descriptions


def show_name_suggestion(
    collection: ModelCollection, shortcut: Shortcut, gallery: Gallery | None
) -> None:
    """Show the suggested name of an unnamed `shortcut`, and a button that computes one."""
    if not shortcut.is_nameless:
        return
    if suggestion := collection.annotations.get(shortcut).suggestion:
        ui.show_caption(suggestion.as_text())
    if gallery:
        label = "Your own phrases to try, one a line"
        phrases = ui.read_lines(label, key=f"phrases/{shortcut.key}", height=68)
        st.caption(f"A name takes up to a minute. {get_download_notice()}")
        if st.button("Suggest names"):
            with ui.show_errors(), PageProgress() as progress:
                name_suggestions.suggest_for_models(collection, gallery, phrases, progress)
                st.rerun()


def show_attribute_examples(collection: ModelCollection, gallery: Gallery | None) -> None:
    """Show test images for each value of the biases that were labelled zero-shot."""
    if gallery and collection.card.data.options.bias_text:
        st.subheader("Check the described biases")
        model = next(iter(collection.models.values()))
        dataset = gallery.get_scored_dataset(model)
        galleries.show_outline(sections.make_zero_shot_outline(dataset, model.card.preprocessing))
