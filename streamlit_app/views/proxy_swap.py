"""The proxy swap on the Try page. It reuses the image's embeddings, so only the head runs."""

import numpy as np
import streamlit as st

from streamlit_app import galleries, selection, ui
from streamlit_app.session_images import Crop
from trainer.methods import palette, registry
from trainer.metrics.groups import Attribute, format_group_name, format_value_name
from trainer.models.bias_matching import describe_bias_match
from trainer.models.collection import ModelCollection
from trainer.models.model import Model
from trainer.models.prediction import compute_swaps, predict_embedding
from trainer.reports.charts import GREY, Chart, make_bar_spec
from trainer.shortcuts.findings import Shortcut

_EXAMPLES_PER_VALUE = 4


@selection.make_fragment
def show_proxy_swap(collection: ModelCollection, crops: dict[str, Crop]) -> None:
    """Show a slider for each proxy. `crops` maps names of models with proxies to their inputs."""
    st.subheader(
        "What if the model were told the shortcut?",
        help="The paper's term is a counterfactual contrast.",
    )
    st.caption(
        "In training, a few extra numbers called a proxy told the model what the shortcut "
        "showed in each image, so it had no need to learn that from the pixels. In use the "
        "proxy is a neutral 0.5. A slider swaps in another value. It does not edit the "
        "image, and says nothing about its subject."
    )
    controls, chart_column = st.columns([2, 3], gap="large")
    with controls:
        key = f"swap/{st.session_state.task}"
        name = next(iter(crops))
        if len(crops) > 1:
            name = st.selectbox("Model", list(crops), format_func=registry.get_title, key=key)
        model = collection.models[name]
        target = model.card.target
        shortcuts = model.card.mitigated_shortcuts if model.card.has_inferred_proxies else []
        inferred_biases = tuple(map(collection.annotations.get_attribute, shortcuts))
        biases = inferred_biases or model.proxy_attributes
        embeddings = crops[name].get_embeddings(model)
        neutral = predict_embedding(model, embeddings)
        class_index = 1
        if len(target.values) > 2:
            predicted_index = target.values.index(neutral.label)
            class_index = st.selectbox(
                "Class", range(len(target.values)), predicted_index, target.names.__getitem__
            )
        label = target.values[class_index]
        axis_title = f"Probability of {target.names[class_index]}"
        interpolations = []
        for bias_index, bias in enumerate(biases):
            value, weight = _read_proxy_slider(bias, f"{key}/{name}/{bias_index}")
            interpolations.append((value, weight))
            if shortcuts:
                _show_value_examples(collection, model, shortcuts[bias_index], value)
        proxies = model.head.interpolate_proxies(interpolations)
        probability = predict_embedding(model, embeddings, proxies).probabilities[label]
        change = 100 * (probability - neutral.probabilities[label])
        st.container(key="swapped").metric(
            ui.escape_markdown(f"{axis_title} with these proxies"),
            f"{probability:.0%}",
            f"{change:+.0f} points from neutral" if abs(change) >= 0.5 else None,
            delta_color="off",
        )

    probabilities = {"Neutral 0.5, as used": neutral.probabilities[label]}
    combinations = np.ndindex(*(len(bias.values) for bias in biases))
    for values, swap in zip(combinations, compute_swaps(model, embeddings), strict=True):
        probabilities[format_group_name(biases, values)] = swap.probabilities[label]
    with chart_column:
        ui.show_chart(_make_swap_chart(name, axis_title, probabilities))


def _make_swap_chart(method: str, axis_title: str, probabilities: dict[str, float]) -> Chart:
    """Return a bar chart of `probabilities` by proxy, with the first (neutral) bar highlighted."""
    bars = [
        {"row": proxy, "value": value, "colour": GREY if index else palette.get_colour(method)}
        for index, (proxy, value) in enumerate(probabilities.items())
    ]
    title = f"{registry.get_title(method)}, under each proxy"
    records = [{"proxy": proxy, axis_title: value} for proxy, value in probabilities.items()]
    return Chart(title, make_bar_spec(bars, title, axis_title, ".0%"), records)


def _read_proxy_slider(bias: Attribute, key: str) -> tuple[int, float]:
    """Return a value index of `bias`, and a weight from 0 (neutral proxy) to 1 (that value's)."""
    if len(bias.values) == 2:
        label = f"Proxy for {bias.name}: 0 is “{bias.names[0]}”, 1 is “{bias.names[1]}”"
        proxy = st.slider(ui.escape_markdown(label), 0.0, 1.0, 0.5, 0.05, key=key)
        return int(proxy > 0.5), abs(2 * proxy - 1)
    label = ui.escape_markdown(f"Proxy for {bias.name}")
    value = st.selectbox(label, range(len(bias.values)), 0, bias.names.__getitem__, f"{key}/value")
    label = f"From neutral (0) to {format_value_name(bias, value)} (1)"
    return value, st.slider(ui.escape_markdown(label), 0.0, 1.0, 0.0, 0.05, key=key)


def _show_value_examples(
    collection: ModelCollection, model: Model, shortcut: Shortcut, selected_value: int
) -> None:
    """Show images for both values of a binary `shortcut`, or else for `selected_value`."""
    if gallery := galleries.get_available_gallery(collection):
        names = collection.annotations.get_attribute(shortcut).names
        values = [0, 1] if len(names) == 2 else [selected_value]
        for column, value in zip(st.columns(2), values, strict=False):
            with column, st.container(gap=None):
                ui.show_caption(f"Side “{names[value]}”")
                examples = gallery.load_examples(model, shortcut, value, _EXAMPLES_PER_VALUE)
                galleries.show_images(examples, width=64)
    elif match := describe_bias_match(collection, shortcut):
        ui.show_caption(f"The search found this by itself. {match}")
