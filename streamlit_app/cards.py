"""A bordered container for each model, and the per-model elements that several pages show."""

import html
from collections.abc import Iterator

import streamlit as st

from streamlit_app import ui
from trainer.methods import palette, registry
from trainer.models.assessments import assess_models
from trainer.models.collection import ModelCollection
from trainer.models.gains import compute_gain_over_vanilla
from trainer.models.model import Model
from trainer.models.recommendation import recommend_model
from trainer.reports import labels, summary
from trainer.utils import files


def iter_model_cards(
    collection: ModelCollection, models: dict[str, Model], key_prefix: str
) -> Iterator[tuple[str, Model]]:
    """Yield each item of `models` while its container, keyed `key_prefix`-name, is active."""
    with st.container(key=f"cards-{key_prefix}"):  # style.css lays it out as a wrapping grid.
        for name, model in models.items():
            key = f"{key_prefix}-{name}"
            with st.container(border=True, height="stretch", gap="xsmall", key=key):
                st.html(
                    f'<div class="card-heading" style="--colour:{palette.get_colour(name)}">'
                    f"{render_heading(collection, name)}</div>"
                )
                yield name, model


def show_recommendation_reason(collection: ModelCollection, models: dict[str, Model]) -> None:
    """Explain the recommendation if the recommended model is one of `models`."""
    if _get_recommended_method(collection) in models:
        ui.show_caption(summary.explain_recommendation(collection))


def format_worst_group(collection: ModelCollection, name: str) -> str:
    """Return the worst-group test accuracy of the model `name` as a line of text."""
    metrics = assess_models(collection)[name].metrics
    return labels.format_test_headline(metrics, collection.has_inferred_groups)


def get_onnx_file_name(model: Model) -> str:
    """Return a name that differs by task, method and threshold."""
    suffix = f" threshold {model.threshold:g}" if model.threshold else ""
    return f"{st.session_state.download_prefix}-{files.make_slug(model.card.method + suffix)}.onnx"


def show_onnx_button(model: Model, button_type: str = "secondary") -> None:
    """Show a button that downloads `model` as a standalone ONNX file."""

    def build_onnx() -> bytes:
        from trainer.models.export import build_standalone_onnx

        return build_standalone_onnx(model)

    threshold = model.threshold
    label = f"Download ONNX, threshold {threshold:g}" if threshold else "Download ONNX"
    key = f"onnx/{model.folder}/{threshold}"
    file_name = get_onnx_file_name(model)
    ui.show_download_button(label, build_onnx, file_name, prefix="", key=key, type=button_type)


def _get_recommended_method(collection: ModelCollection) -> str | None:
    recommendation = recommend_model(collection)
    return recommendation.method if recommendation else None


def render_heading(collection: ModelCollection, name: str) -> str:
    """Return the HTML of the title, tags and role of the model `name`."""
    model = collection.models[name]
    method_info = registry.list_methods().get(name)
    gain = compute_gain_over_vanilla(collection, name)
    tags = ["recommended"] if _get_recommended_method(collection) == name else []
    if gain and (gain.is_loss or not (gain.is_clear or tags)):
        tags.append(gain.verdict)
    if model.threshold:
        tags.append(f"threshold {model.threshold:g}")
    badges = " ".join(ui.render_badge(tag.capitalize(), "grey") for tag in tags)
    return (
        f'<b title="{html.escape(method_info.summary if method_info else "")}">'
        f"{html.escape(collection.titles[name])}</b> {badges}"
        f'<small class="role">{summary.describe_role(model.card)}</small>'
    )
