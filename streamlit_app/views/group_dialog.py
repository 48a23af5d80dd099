"""The dialog with one group's results and images. The URL stores it as `group` and `of`."""

import streamlit as st

from streamlit_app import galleries, ui
from streamlit_app.navigation import update_params
from trainer.methods import registry
from trainer.metrics.measures import Assessment
from trainer.models.collection import ModelCollection
from trainer.models.gallery import get_file_names
from trainer.reports import group_charts, labels, model_tables

_MAX_IMAGES = 30


def open_dialog(assessments: dict[str, Assessment], model_title: str, row_name: str) -> None:
    """Set the URL parameters for the chart point with `model_title` and `row_name`."""
    for name, assessment in assessments.items():
        row_names = [group_charts.format_row_name(group) for group in assessment.metrics.groups]
        if registry.get_title(name) == model_title and row_name in row_names:
            update_params(group=str(row_names.index(row_name)), of=name)


def show_group_selector(assessments: dict[str, Assessment]) -> None:
    """Show a list that opens a group's dialog, since the chart's points take no keyboard focus."""
    groups = next(iter(assessments.values())).metrics.groups

    def open_selected_group() -> None:
        index, st.session_state.group_index = st.session_state.group_index, None
        if index is not None:
            accuracies = {n: a.metrics.groups[index].accuracy or 0 for n, a in assessments.items()}
            update_params(group=str(index), of=min(accuracies, key=accuracies.__getitem__))

    st.selectbox(
        "Open a group",
        [index for index, group in enumerate(groups) if group.count],
        index=None,
        format_func=lambda index: groups[index].name,
        key="group_index",
        on_change=open_selected_group,
        width=560,
    )


def show_pending_dialog(collection: ModelCollection, assessments: dict[str, Assessment]) -> None:
    """Show the dialog if the URL names a group that has test images, and no other is open."""
    name = st.query_params.get("of", "")
    if name in assessments and not st.session_state.has_dialog:
        for index, group in enumerate(assessments[name].metrics.groups):
            if group.count and str(index) == st.query_params.get("group"):
                _show_dialog(collection, assessments, name, index)


@st.dialog("One group", width="large", on_dismiss=lambda: update_params(group=None, of=None))
def _show_dialog(
    collection: ModelCollection, assessments: dict[str, Assessment], name: str, group_index: int
) -> None:
    if not collection.directory.exists():
        st.rerun()
    with st.container(key="group-images"), ui.show_errors():
        group = assessments[name].metrics.groups[group_index]
        st.markdown(f"**{ui.escape_markdown(group.name)}**")
        methods = list(assessments)
        name = st.radio("Model", methods, methods.index(name), registry.get_title, horizontal=True)
        title, assessment = registry.get_title(name), assessments[name]
        ui.show_text(model_tables.describe_group_result(title, assessment, group_index))
        if gallery := galleries.request_gallery(collection):
            rows = assessment.get_group_indices(group_index)[:_MAX_IMAGES]
            ui.show_caption(f"{title}'s answers, the mistakes first:")
            pairs = zip(rows, get_file_names(gallery.splits["test"], rows), strict=True)
            captions = [f"{_format_caption(assessment, row)} {file}" for row, file in pairs]
            galleries.show_images(gallery.load_crops("test", rows), captions)
        by_title = group_charts.index_by_title(assessments)
        ui.show_chart(group_charts.make_group_chart(by_title, group_index))


def _format_caption(assessment: Assessment, row: int) -> str:
    """Return the prediction for the test image `row`, marked as correct or incorrect."""
    scores = assessment.scores
    prediction = labels.format_class(
        assessment.target.names,
        scores.predictions[row],
        scores.probabilities[row],
        scores.threshold,
    )
    return f"{'✓' if scores.is_correct[row] else '✗'} {prediction}"
