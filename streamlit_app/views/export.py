"""The Export page: the recommended model, its decision threshold, and the downloads."""

from functools import partial

import streamlit as st

from streamlit_app import cards, galleries, selection, ui, verdict
from streamlit_app.progress import PageProgress
from trainer.methods import registry
from trainer.models import image_table, script
from trainer.models.assessments import assess_models, get_selection_split
from trainer.models.collection import ModelCollection
from trainer.models.model import Model
from trainer.models.recommendation import recommend_model
from trainer.reports import group_charts, labels
from trainer.reports.verdict import describe_training


def show_page() -> None:
    collection, _ = selection.get_selected_models()
    st.header("Which model should I use?")
    verdict.show_summary(describe_training(collection))
    if collection.has_inferred_groups:
        st.caption(f"{labels.INFERRED} You can check them on the Shortcuts page.")
    _show_model_downloads(collection)
    _show_table_download(collection)
    _show_report_download(collection)


def _show_model_downloads(collection: ModelCollection) -> None:
    # A threshold can change the recommendation, which must not change the selection.
    key = f"export/{st.session_state.task}"
    st.session_state.setdefault(key, (recommend_model(collection) or collection.card).method)
    name = st.selectbox(
        "Model to export", collection.models, format_func=registry.get_title, key=key, width=320
    )
    model = collection.models[name]
    script_source = script.render_script(cards.get_onnx_file_name(model))
    with st.container(horizontal=True):
        cards.show_onnx_button(model, button_type="primary")
        ui.show_download_button(
            "Download script", script_source, script.NAME, "text/x-python", prefix=""
        )
    requirements = "only onnxruntime and Pillow"
    if model.card.preprocessing.framing == "face":
        requirements = "Evenhand installed, to frame faces"
    elif model.card.preprocessing.value_range:
        requirements = "Evenhand installed, to read images of over 8 bits"
    st.caption(
        "The ONNX file is the whole model. Save the script beside it, and run "
        f"`python {script.NAME} photo.jpg`. It needs {requirements}."
    )
    st.expander("Read the script").code(script_source)
    ui.show_caption(model.card.terms)
    if len(model.card.target.values) == 2:
        _show_threshold_slider(collection, name, model)


def _show_threshold_slider(collection: ModelCollection, name: str, model: Model) -> None:
    """Show a slider that saves the threshold of the binary `model`, and the group accuracies."""
    key = f"threshold/{model.folder}"
    st.subheader("Adjust its threshold")

    def save_threshold() -> None:
        if model.folder.exists():  # Otherwise the rerun reports that the run was deleted.
            with ui.show_errors():
                model.save_threshold(st.session_state[key])

    st.session_state[key] = model.threshold or 0.5
    label = f"Threshold: answer “{model.card.target.names[1]}” when its probability is over"
    bounds = min(0.01, st.session_state[key]), max(0.99, st.session_state[key])
    threshold = st.slider(
        ui.escape_markdown(label),
        *bounds,
        step=0.01,
        format="%g",
        key=key,
        on_change=save_threshold,
    )
    split = get_selection_split(collection)
    assessment = assess_models(collection, split)[name]
    metrics = assessment.metrics
    headline = labels.get_headline(metrics, collection.has_inferred_groups)
    average = labels.format_percent(metrics.average_group_accuracy)
    st.caption(
        f"{headline.title}: {labels.format_headline(headline)}. "
        f"{labels.get_average_title(metrics)}: {average}. The threshold is saved with the "
        "model: every page, report and download follows it. 0.5 removes it."
    )
    if split == "test":
        st.caption(
            "These models keep only test scores, so a threshold chosen here looks better than "
            "it is."
        )
    title = f"{'Validation' if split == 'val' else 'Test'} accuracy at a threshold of {threshold:g}"
    ui.show_chart(group_charts.make_accuracy_chart({registry.get_title(name): assessment}, title))


@selection.make_fragment
def _show_table_download(collection: ModelCollection) -> None:
    st.subheader("Every image's results")
    st.caption(
        "One table in the order of your own rows: each model's answer and its probability, the "
        "inferred groups, and the doubt about each label."
    )
    if not st.toggle("Prepare the table"):
        return
    if gallery := galleries.request_gallery(collection, key_suffix="table"):
        with PageProgress() as progress:
            table = image_table.build_image_table(collection, gallery.dataset, progress)
        encode_table = partial(image_table.encode_csv, table)
        ui.show_download_button("Download the table", encode_table, "pictures.csv", "text/csv")


@selection.make_fragment
def _show_report_download(collection: ModelCollection) -> None:
    st.subheader("Send a report")
    st.caption(
        "One HTML file that opens offline: what was found, what was done, what it gained and cost, "
        "and what is still unknown."
    )
    include_images = collection.shortcuts and st.toggle("Include images from the data")
    gallery = galleries.request_gallery(collection) if include_images else None

    def render_report() -> str:
        from trainer.reports import document

        return document.render_models_report(collection, gallery)

    file_name = "report-with-images.html" if gallery else "report.html"
    ui.show_download_button("Download report", render_report, file_name, "text/html")
