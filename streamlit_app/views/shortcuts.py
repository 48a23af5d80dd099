"""The Shortcuts page: the search's findings, their conflicting images, and model reliance."""

from pathlib import Path

import numpy as np
import streamlit as st

from streamlit_app import galleries, selection, session, ui, verdict
from streamlit_app.authentication import get_access_policy
from streamlit_app.session_images import Crop
from streamlit_app.sidebar import live_jobs
from streamlit_app.views import attribute_check, data_map, heat_maps, zero_shot
from trainer.models.annotations import MAX_NAME_LENGTH
from trainer.models.bias_matching import list_undecided_shortcuts
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery
from trainer.models.model import Model
from trainer.reports import finding_tables, group_charts, image_strips, summary
from trainer.reports.verdict import describe_training
from trainer.runs import jobs, store
from trainer.shortcuts.findings import Shortcut

_MAX_CONFLICTS_PER_CLASS = 8
_MAX_LABEL_ERRORS = 24


def show_page() -> None:
    collection, models = selection.get_selected_models()
    st.header("What shortcuts does this data offer?")
    result, search_model = describe_training(collection), collection.search_model
    verdict.show_summary(result)
    if search_model is None:
        st.info("None of these models searched for shortcuts. Train Echo PD from the sidebar.")
    with st.container():
        gallery = galleries.request_gallery(collection)
    if search_model and collection.shortcuts:
        _show_shortcut(collection, models, search_model, _select_shortcut(collection), gallery)
    zero_shot.show_attribute_examples(collection, gallery)
    if gallery:
        data_map.show_map(collection, gallery)
    st.subheader("Evidence and limits")
    verdict.show_blocks([*result.evidence, *result.lists[1:]])
    if search_model and (search := collection.search):
        if not (candidates := finding_tables.make_candidates_table(search)).is_empty:
            with st.expander(candidates.title):
                verdict.show_table(candidates)
        if search.was_possible and search.doubtful_labels is not None:
            _show_label_errors(search_model, search.doubtful_labels, gallery)


def _select_shortcut(collection: ModelCollection) -> Shortcut:
    st.subheader("Look at a finding")
    assert collection.search is not None
    label = f"{collection.search.verdict} Each sorts the images into sides, which can be wrong."
    names = [
        ui.escape_markdown(collection.annotations.get_attribute(shortcut).name)
        + (", unclear" if shortcut in list_undecided_shortcuts(collection) else "")
        for shortcut in collection.shortcuts
    ]
    # A radio resets when its options are renamed, so its value is also stored under `index_key`.
    index_key = f"shortcut/{st.session_state.task}"
    key = f"{index_key}/{names}"
    st.session_state.setdefault(key, st.session_state.get(index_key, 0))
    index = st.radio(label, range(len(names)), 0, names.__getitem__, key, horizontal=True)
    st.session_state[index_key] = index
    return collection.shortcuts[index]


def _show_shortcut(
    collection: ModelCollection,
    models: dict[str, Model],
    search_model: Model,
    shortcut: Shortcut,
    gallery: Gallery | None,
) -> None:
    verdict.show_strips(image_strips.make_finding_strips(collection, shortcut, gallery))
    ui.show_lines(finding_tables.list_finding_facts(shortcut, collection))
    ui.show_definitions(summary.get_meanings(collection))
    if gallery:
        records = gallery.list_conflict_records(search_model, shortcut)
        ui.show_csv_button(f"Download all {len(records):,} conflicts", records, "conflicts.csv")
    reliance_column, actions_column = st.columns([3, 2], gap="large")
    with reliance_column:
        st.subheader("Who leans on it")
        ui.show_chart(group_charts.make_reliance_chart(collection, shortcut, models))
    with actions_column:
        _show_decision_buttons(search_model, shortcut)
        _show_name_form(collection, shortcut)
        zero_shot.show_name_suggestion(collection, shortcut, gallery)
    if gallery:
        _show_conflict_heat_maps(gallery, *gallery.find_conflicts(search_model, shortcut), models)
        attribute_check.show_attribute_check(collection, search_model, shortcut, gallery)


def _show_name_form(collection: ModelCollection, shortcut: Shortcut) -> None:
    """Show a form that renames `shortcut` and its attribute values."""
    st.subheader("Name it")
    annotation = collection.annotations.get(shortcut)
    with st.form(f"name/{shortcut.key}"):
        default = annotation.get_suggested_attribute(shortcut)
        name = st.text_input(
            "What it is", annotation.name, MAX_NAME_LENGTH, placeholder=default.name
        )
        value_names = []
        current_names = annotation.sides or default.values
        for default_name, current_name in zip(default.values, current_names, strict=True):
            label = ui.escape_markdown(f"Side {default_name}")
            initial_text = "" if current_name == default_name else current_name
            value_names.append(st.text_input(label, initial_text, MAX_NAME_LENGTH))
        if st.form_submit_button("Save names"):
            with ui.show_errors():
                collection.annotations.rename(shortcut, name, value_names)
                st.rerun()


def _show_decision_buttons(search_model: Model, shortcut: Shortcut) -> None:
    """Offer to retrain with `shortcut` accepted or rejected, whichever changes its status."""
    st.subheader("Is it a shortcut?")
    rule = "It is if the right answer should not depend on it. Reject what is a part of the class."
    run = store.find_run_of_model(search_model)
    if run is None:
        st.caption(f"{rule} To decide that yourself, train on this data from the sidebar.")
        return
    st.caption(f"{rule} A decision makes a new run, and this one stays.")
    card = search_model.card
    actions = []
    if shortcut not in card.mitigated_shortcuts:
        actions.append("Restore" if shortcut.countered else "Accept")
    if shortcut in card.mitigated_shortcuts or shortcut.number not in card.rejected:
        actions.append("Reject")
    for action in actions:
        if st.button(f"{action} it and retrain", f"decide/{action}/{run.name}/{shortcut.key}"):
            with ui.show_errors():
                get_access_policy().require_allowed(run.read_record().config)
                is_shortcut = action != "Reject"
                live_jobs.watch_job(jobs.apply_decision(run, card, shortcut, is_shortcut))
                st.rerun()


@selection.make_fragment
def _show_conflict_heat_maps(
    gallery: Gallery, split: str, rows_by_class: list[np.ndarray], models: dict[str, Model]
) -> None:
    """Offer heat maps of the conflicting images, whose rows in `split` are `rows_by_class`."""
    rows = np.concatenate([class_rows[:_MAX_CONFLICTS_PER_CLASS] for class_rows in rows_by_class])
    st.subheader("Where the models look")
    if not len(rows):
        st.caption("Heat maps are drawn for images that go against it, and there are none.")
        return
    if not st.toggle("Show heat maps"):
        return
    if not gallery.is_readable:
        st.rerun()
    number = st.number_input("Which of the images that go against it", 1, len(rows), width=320)
    (pixels,) = gallery.load_crops(split, rows[[number - 1]])
    preprocessing = gallery.card.preprocessing
    cache_key = (gallery.card.data.fingerprint, split, rows[number - 1], preprocessing)
    crop = session.get_or_compute("conflict_crop", cache_key, lambda: Crop(pixels))
    if crops := {name: crop for name in models if models[name].card.preprocessing == preprocessing}:
        heat_maps.show_heat_maps(crops, models)


def _show_label_errors(search_model: Model, error_count: int, gallery: Gallery | None) -> None:
    st.subheader("Labels that are likely wrong")
    st.caption(
        f"{error_count:,} training images look like another class to a model that ignores the "
        "shortcuts and never saw them. Some are only hard."
    )
    if gallery is None:
        return
    rows, records = gallery.find_label_errors(search_model)
    if records:
        names = dict(zip(gallery.card.target.values, gallery.card.target.names, strict=True))
        captions = [
            f"{Path(record['path']).name}: labelled {names[record['label']]}, "
            f"likely {names[record['likely']]}"
            for record in records[:_MAX_LABEL_ERRORS]
        ]
        galleries.show_images(gallery.load_crops("train", rows[:_MAX_LABEL_ERRORS]), captions, 104)
        ui.show_csv_button("Download likely wrong labels", records, "likely-wrong-labels.csv")
