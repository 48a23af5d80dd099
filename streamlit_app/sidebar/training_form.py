"""The sidebar's training form.

Every widget has a key and keeps its value while hidden, so that no change resets another. Number
inputs have no min or max: the browser would display a rejected value but send the last valid one.
"""

from pathlib import Path
from typing import Any

import streamlit as st

from streamlit_app import session, ui
from streamlit_app.authentication import get_access_policy
from streamlit_app.sidebar import data_form, review
from trainer.data.dataset import DataConfig
from trainer.data.source import Framing
from trainer.data.summary import SourcePreview
from trainer.encoders.backbones import onnx_file
from trainer.methods import registry, settings
from trainer.methods.about import Number, Regime
from trainer.models.config import Preset, TrainConfig
from trainer.training import plan
from trainer.utils.errors import EvenhandError
from trainer.utils.limits import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from trainer.utils.options import Option, list_options

_MODES: dict[str, tuple[Regime, Preset]] = {
    "Fast: a head, in seconds": ("fast", "stable"),
    "Accurate: a head on richer features": ("fast", "accurate"),
    "Best: a fine-tuned backbone": ("fast", "best"),
    "Full: a whole network": ("full", "stable"),
    "Full: the paper's recipe": ("paper", "paper"),
}
_DEFAULT_BACKBONE = "DINOv2 small"
_TIMM_BACKBONES = ("timm/vit_base_patch14_dinov2.lvd142m", "timm/resnet18.a1_in1k")
_UPLOAD_BACKBONE = "Upload an ONNX encoder"
# Every other option of `TrainConfig` gets a generic widget under Settings.
_OPTIONS_WITH_CUSTOM_WIDGETS = {
    *("target", "biases", "bins", "id_column", "skew", "methods", "mode", "preset", "backbone"),
    *("normalise", "network", "pretrained", "size", "framing", "settings", "rejected", "accepted"),
    *("name", "bias_text"),
}
_FRAMINGS: dict[Framing, str] = {"whole": "The whole image", "face": "The largest face"}


@st.fragment
def show_form() -> None:
    """Show Data, Target and the review button, with every other widget folded away below."""
    st.subheader("Train")
    data_area, button_area = st.container(), st.container()
    options_area = st.expander("More options", key="train/more")
    selected_data = None
    with data_area, ui.show_errors():
        selected_data = data_form.select_data("train", options_area)
    if selected_data is None:
        options_area.caption("The other options follow once the data is valid.")
        return
    data_config, preview = selected_data
    with button_area, ui.show_errors():
        with options_area:
            options = _read_options(data_config, preview)
        config = _build_config(data_config, options)
        if st.button("Review and train", type="primary", width="stretch"):
            review.open_dialog(config)
        biases = ", ".join([*(config.biases or ()), *config.bias_text]) or "none labelled"
        methods = ", ".join(map(registry.get_title, options["methods"]))
        ui.show_caption(f"Biases: {biases}. Methods: {methods}.")


def _build_config(data_config: DataConfig, options: dict[str, Any]) -> TrainConfig:
    """Validate the form's `options`, and combine them with `data_config`."""
    if not options["methods"]:
        raise EvenhandError("Choose at least one method.")
    backbone = options.get("backbone") or ""
    if backbone == _UPLOAD_BACKBONE:
        raise EvenhandError("Upload the encoder, or choose another backbone.")
    if onnx_file.claims(backbone) and backbone != st.session_state.get("encoder_path"):
        get_access_policy().get_confinement_directory(backbone)  # Raises for a forbidden path.
    size = options["size"]
    if size is not None and not MIN_IMAGE_SIZE <= size <= MAX_IMAGE_SIZE:
        raise EvenhandError(
            f"Image size is {size}. It must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}."
        )
    config = TrainConfig(**dict(data_config) | options)
    for directory in config.local_directories.values():
        get_access_policy().get_confinement_directory(str(directory))
    config.check()
    return config


def _read_options(data_config: DataConfig, preview: SourcePreview) -> dict[str, Any]:
    """Show the training widgets, and return their values as keywords of `TrainConfig`."""
    name = st.text_input(
        "Name of the run", placeholder="Numbered after its data", **_make_key_args("name")
    )
    methods = _select_methods(has_biases=bool(data_config.biases or data_config.bias_text))
    regime, preset = _MODES[st.selectbox("How", list(_MODES), **_make_key_args("mode"))]
    options: dict[str, Any] = {"methods": methods, "preset": preset, "name": name.strip() or None}
    if regime == "fast" and preset != "accurate":
        options |= _select_backbone()
    with st.container(), st.expander("Settings", key="train/settings"):
        if regime != "fast":
            options["network"] = st.text_input(
                "Network",
                plan.DEFAULT_NETWORKS[regime],
                help="timm/NAME or torchvision/NAME",
                **_make_key_args(f"network/{regime}"),
            ).strip()
            label = "Start from pretrained weights"
            key_args = _make_key_args(f"pretrained/{regime}")
            options["pretrained"] = st.toggle(label, regime == "full", **key_args)
        options["framing"] = st.radio(
            "Show the model",
            list(_FRAMINGS),
            list(_FRAMINGS).index(preview.framing),
            _FRAMINGS.__getitem__,
            **_make_key_args(f"framing/{preview.framing}"),
        )
        options["size"] = st.number_input(
            "Image size",
            value=None,
            step=1,
            placeholder="The usual for this backbone",
            help="Larger sees finer detail. Twice the size takes about four times as long.",
            **_make_key_args("size"),
        )
        for option in list_options(TrainConfig):
            if option.name not in _OPTIONS_WITH_CUSTOM_WIDGETS:
                options[option.name] = _read_option(option)
        options["settings"] = _read_hyperparameters(methods, regime, fine_tunes=preset == "best")
    return options


def _make_key_args(name: str) -> dict[str, Any]:
    """Return the keywords that make the widget `name` keep its value while it is hidden."""
    return {"key": f"train/{name}", "persist_state": "session"}


def _select_methods(has_biases: bool) -> list[str]:
    catalogue = registry.list_methods()
    available = [name for name in catalogue if has_biases or not catalogue[name].needs_bias_labels]
    key = "train/methods"
    methods = session.show_multiselect(
        "Methods", available, registry.DEFAULT_METHODS, key, format_func=registry.get_title
    )
    if unavailable := session.list_unavailable_selections(available, key):
        titles = ", ".join(map(registry.get_title, unavailable))
        ui.show_caption(f"Left out until a bias is chosen: {titles}.")
    return methods


def _select_backbone() -> dict[str, Any]:
    """Return the option `backbone`, and for an ONNX encoder also `normalise`."""
    backbone = st.selectbox(
        "Backbone",
        [_DEFAULT_BACKBONE, *_TIMM_BACKBONES, _UPLOAD_BACKBONE],
        accept_new_options=True,
        help="What turns images into embeddings. You can type any timm model's name.",
        **_make_key_args("backbone"),
    ).strip()
    if backbone != _UPLOAD_BACKBONE and not onnx_file.claims(backbone):
        return {"backbone": None if backbone == _DEFAULT_BACKBONE else backbone}
    (normalise,) = (option for option in list_options(TrainConfig) if option.name == "normalise")
    options = {"normalise": _read_option(normalise, "Scale pixels as")}
    if backbone != _UPLOAD_BACKBONE:
        return options | {"backbone": str(Path(backbone).expanduser().absolute())}
    # An uploader loses its file once it is hidden, so the session stores the saved file's path.
    state = st.session_state
    file = st.file_uploader("ONNX encoder", [".onnx"], key="train/encoder")
    if file and state.get("encoder_id") != file.file_id:
        state.encoder_path = str(onnx_file.store_upload(file.name, file.getvalue()))
        state.encoder_id = file.file_id
    if "encoder_path" in state:
        ui.show_caption(f"Using {Path(state.encoder_path).name}.")
    return options | {"backbone": state.get("encoder_path", _UPLOAD_BACKBONE)}


def _read_option(option: Option, label: str = "") -> Any:
    """Show a widget for the type of `option`, and return its value."""
    label = label or option.name.replace("_", " ").capitalize()
    kwargs = _make_key_args(option.name)
    kwargs["help"] = option.help[0].upper() + option.help[1:]
    if option.container is tuple:
        return ui.read_lines(label, placeholder="One a line", **kwargs) or option.default
    if option.type is bool:
        return st.toggle(label, bool(option.default), **kwargs)
    if option.choices:
        default_index = option.choices.index(option.default) if option.default else None
        return st.selectbox(label, option.choices, default_index, placeholder="Default", **kwargs)
    if option.type is str:
        return st.text_input(label, option.default, **kwargs) or None
    # Streamlit's default format would round a float to two decimals.
    kwargs["format"] = "%d" if option.type is int else "%g"
    return st.number_input(label, value=option.default and option.type(option.default), **kwargs)


def _read_hyperparameters(
    methods: list[str], regime: Regime, fine_tunes: bool
) -> dict[str, Number]:
    """Offer the hyperparameters of `methods`, and return those that the user overrides."""
    specs = {
        name: spec
        for method in methods
        for name, spec in settings.get_knobs(method, regime, fine_tunes).items()
    }
    names = session.show_multiselect(
        "Change", list(specs), [], "train/overrides", placeholder="Each method's own defaults"
    )
    return {
        name: st.number_input(
            ui.escape_markdown(name),
            value=specs[name].default,
            format="%d" if isinstance(specs[name].default, int) else "%g",
            help=f"{specs[name].help} From {specs[name].low:g} to {specs[name].high:g}.",
            **_make_key_args(f"override/{name}"),
        )
        for name in names
    }
