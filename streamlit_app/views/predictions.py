"""The Try page's result: one image, and a row for each model's prediction."""

import html

import streamlit as st

from streamlit_app import cards, ui
from streamlit_app.session_images import SessionImage
from trainer.data.imaging.image_io import encode_data_url
from trainer.methods import palette, registry
from trainer.models.collection import ModelCollection
from trainer.models.model import Model
from trainer.models.prediction import Prediction
from trainer.models.samples import Sample
from trainer.reports import labels
from trainer.reports.prediction_table import has_disagreement

_MAX_CLASSES = 3


def show_predictions(
    image: SessionImage,
    sample: Sample | None,
    predictions: dict[str, Prediction],
    collection: ModelCollection,
    models: dict[str, Model],
) -> None:
    """Show `image` beside a row for each of `predictions`. A `sample` supplies the true label."""
    target = collection.card.target
    true_label = sample.label if sample else None
    note = ""
    if any(prediction.unfamiliar for prediction in predictions.values()):
        note = "This is unlike the training images, so a class would be only a guess."
    elif sample and true_label in target.values:
        class_name = target.names[target.values.index(true_label)]
        note = f"This image's label is “{class_name}”. {sample.note}"
    elif has_disagreement(predictions):
        note = "The models disagree about this image."
    crop = next(filter(None, map(image.get_crop, models.values())))
    with st.container(key="prediction"):
        st.html(
            f'<figure><img src="{encode_data_url(crop.pixels)}" alt=""><figcaption>'
            f"<b>{html.escape(note)}</b> {html.escape(image.name)}, as the models see it."
            "</figcaption></figure>"
        )
        with st.container(gap=None):
            for name, prediction in predictions.items():
                badge = _render_badge(prediction, predictions.get(registry.BASELINE), true_label)
                st.container(key=f"answer-{name}").html(
                    f'<div class="model-row" style="--colour:{palette.get_colour(name)}">'
                    f"{_render_model(collection, name)}"
                    f"<div>{_render_prediction(prediction, models[name], badge)}</div></div>"
                )
    cards.show_recommendation_reason(collection, models)


def _render_model(collection: ModelCollection, name: str) -> str:
    return (
        f"<div>{cards.render_heading(collection, name)}"
        f"<small>{html.escape(cards.format_worst_group(collection, name))}</small></div>"
    )


def _render_badge(
    prediction: Prediction, baseline: Prediction | None, true_label: str | None
) -> str:
    if true_label is not None and not prediction.unfamiliar:
        is_correct = prediction.label == true_label
        return ui.render_badge(*(("Right", "green") if is_correct else ("Wrong", "red")))
    if baseline and has_disagreement({"baseline": baseline, "model": prediction}):
        return ui.render_badge("Disagrees with vanilla", "blue")
    return ""


def _render_prediction(prediction: Prediction, model: Model, badge: str) -> str:
    """Return the predicted class, and bars for the most probable classes.

    Two classes share one bar, in which the predicted class's end is filled.
    """
    if prediction.unfamiliar:
        return f"<h3>No answer</h3><small>{labels.OOD_LABEL}</small>"
    heading = f"<h3>{html.escape(prediction.name)}</h3> {badge}"
    classes = list(zip(model.card.target.names, prediction.probabilities.values(), strict=True))
    captions = [f"{name}: {probability:.0%}" for name, probability in classes]
    if len(classes) == 2:
        if prediction.threshold:  # Only the probability of the second class then decides.
            captions = [labels.format_threshold_comparison(*classes[1], prediction.threshold)]
        index = model.card.target.values.index(prediction.label)
        return heading + _render_bar(classes[index][1], captions, is_reversed=index == 1)
    indices = sorted(range(len(classes)), key=lambda index: -classes[index][1])[:_MAX_CLASSES]
    return heading + "".join(_render_bar(classes[index][1], [captions[index]]) for index in indices)


def _render_bar(probability: float, captions: list[str], is_reversed: bool = False) -> str:
    style = f"--probability:{probability:.1%};--direction:{'left' if is_reversed else 'right'}"
    text = "".join(f"<small>{html.escape(caption)}</small>" for caption in captions)
    return f'<div class="probability" style="{style}"></div><div class="captions">{text}</div>'
