"""Manual labelling of validation images, to check a shortcut's inferred attribute values."""

import streamlit as st

from streamlit_app import galleries, ui
from trainer.metrics.groups import UNKNOWN
from trainer.models import annotations
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery
from trainer.models.model import Model
from trainer.reports import labels
from trainer.reports.verdict import describe_choice
from trainer.shortcuts.findings import Shortcut

_IMAGES_PER_FORM = 12


def show_attribute_check(
    collection: ModelCollection, search_model: Model, shortcut: Shortcut, gallery: Gallery
) -> None:
    """Show how often the user's labels match the inferred values of `shortcut`, and offer more."""
    assignments = search_model.get_assignments("val")
    if assignments is None or not len(assignments.attribute_values):
        return
    inferred_values = assignments.attribute_values[:, shortcut.number - 1]
    user_values = collection.annotations.get(shortcut).checked
    rows = annotations.select_rows_to_check(gallery.splits["val"].labels, inferred_values)
    st.subheader("Check the inferred groups")
    effect = "A rejected shortcut has no say in which model is recommended."
    if shortcut in collection.mitigated_shortcuts:
        effect = (
            "Your answers replace the inferred ones, and these groups then count when a model is "
            "recommended."
        )
    progress = f"{len(user_values)} of {len(rows)} done"
    st.caption(f"Say which side each validation image is on: {progress}. {effect}")
    if agreement := annotations.compute_agreement(inferred_values, user_values):
        fraction, interval = agreement
        recommendation = describe_choice(collection)
        st.info(
            f"You agree with the inferred side on {fraction:.0%} (95% interval "
            f"{labels.format_interval(interval)}). {ui.escape_markdown(recommendation)}"
        )
        clear_checks = collection.annotations.clear_checks
        st.button("Forget my answers", on_click=clear_checks, args=(shortcut,))
    pending_rows = [row for row in rows if row not in user_values][:_IMAGES_PER_FORM]
    if pending_rows and st.toggle("Label images", key=f"checking/{shortcut.key}"):
        _show_labelling_form(collection, shortcut, gallery, pending_rows)


def _show_labelling_form(
    collection: ModelCollection, shortcut: Shortcut, gallery: Gallery, rows: list[int]
) -> None:
    names = dict(enumerate(collection.annotations.get_attribute(shortcut).values))
    names[UNKNOWN] = "Cannot tell"
    with st.form(f"check/{shortcut.key}/{rows[0]}"):
        user_values = {}
        with st.container(horizontal=True):
            for row, crop in zip(rows, gallery.load_crops("val", rows), strict=True):
                with st.container(width=150, gap="xsmall"):
                    galleries.show_images([crop], width=140)
                    value = st.pills(
                        "Side",
                        names,
                        format_func=lambda index: ui.escape_markdown(names[index]),
                        key=f"value/{shortcut.key}/{row}",
                        label_visibility="collapsed",
                    )
                    if value is not None:
                        user_values[row] = value
        st.caption("An unmarked image is not counted, and is shown again.")
        if st.form_submit_button("Save and go on"):
            if user_values:
                collection.annotations.record_checks(shortcut, user_values)
                st.rerun()
            st.warning("Nothing was saved, because no image is marked.")
