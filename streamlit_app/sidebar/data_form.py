"""The widgets that select a data source and the options for reading it."""

import re
from collections.abc import Sequence
from pathlib import Path
from uuid import uuid4

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from streamlit_app import session, ui, upload_errors
from streamlit_app.authentication import get_access_policy
from streamlit_app.progress import PageProgress
from streamlit_app.views import zero_shot
from trainer.data.dataset import DataConfig
from trainer.data.sources import demo, uploads
from trainer.data.summary import SourcePreview, preview_source
from trainer.utils import option_names
from trainer.utils.errors import EvenhandError

_DEMO = "Demo: generated shapes"
_ZIP = "Upload a zip"
_DIRECTORY = "Upload a directory"
_PATH = "A path on this machine"
_UPLOAD_PREFIX = "Uploaded: "


@option_names.use_interface("dashboard")
def select_data(
    form_id: str, training_area: DeltaGenerator | None = None, with_biases: bool = True
) -> tuple[DataConfig, SourcePreview] | None:
    """Show the data widgets, and return the config with a preview, or None while incomplete.

    `form_id` prefixes the widget keys. With `training_area`, the widgets after Target go there,
    along with those for resampling.
    """
    source = _select_source(form_id)
    if source is None:
        return None
    confine_to = get_access_policy().get_confinement_directory(source)
    mtime = Path(source).stat().st_mtime_ns if Path(source).exists() else 0
    preview = _load_preview(source, confine_to, mtime)
    tooltip = "\n\n".join(map(ui.escape_markdown, preview.notes))
    st.caption(f"{preview.image_count:,} images, read as {preview.layout}", help=tooltip or None)

    targets: list[str | None] = [*preview.label_columns]
    if preview.is_multi_label:
        targets.insert(0, None)
    target = st.selectbox(
        "Target",
        targets,
        targets.index(preview.target) if preview.target in targets else 0,
        lambda column: column or "Which label?",
        key=f"{form_id}/target/{source}",
        help="What to predict.",
        persist_state="session",
    )
    if target is None:
        st.info("An image can have several of these labels. Choose the one to predict.")
        return None
    config = DataConfig(data=source, confine_to=confine_to, target=target)
    with training_area or st.container():
        config = _add_bias_options(config, preview, form_id, with_biases)
        config = _add_skew(config) if training_area else config
        return _add_id_column(config, preview, form_id), preview


def _add_bias_options(
    config: DataConfig, preview: SourcePreview, form_id: str, with_biases: bool
) -> DataConfig:
    """Show the widgets for `biases`, `bias_text` and `bins`, and return `config` with them."""
    source, target = config.data, config.target
    biases = [column for column in preview.biases if column != target]
    if with_biases:
        biases = session.show_multiselect(
            "Biases",
            [column for column in preview.label_columns if column != target],
            preview.biases,
            f"{form_id}/biases/{source}",
            placeholder="None labelled",
            help="Columns that say what the model should not go by. With none, Evenhand searches.",
        )
    bias_text = zero_shot.read_bias_descriptions(form_id) if with_biases else ()
    numeric_columns = [column for column in (target, *biases) if column in preview.numeric_columns]
    key = f"bins/{form_id}/{source}"
    bins = {
        column: read_bin_edges(column, key, preview.bins.get(column, ()))
        for column in numeric_columns
    }
    fields = {"biases": tuple(biases), "bias_text": bias_text, "bins": bins}
    return DataConfig.model_validate(dict(config) | fields)


def _add_skew(config: DataConfig) -> DataConfig:
    """Show the widgets for `skew`, and return `config` with its value."""
    skew = None
    if config.biases and st.toggle(
        "Resample to a skew",
        key="train/resample",
        help="Thins the training split, as the papers do.",
        persist_state="session",
    ):
        label = "Share with the class's usual bias value"
        skew = st.slider(
            label, 0.3, 0.995, 0.95, 0.005, "%.3f", "train/skew", persist_state="session"
        )
    return config.model_copy(update={"skew": skew})


def _add_id_column(config: DataConfig, preview: SourcePreview, form_id: str) -> DataConfig:
    """Show a widget for `id_column` if any column is left, and return `config` with its value."""
    id_column = preview.id_column
    used_columns = (config.target, *(config.biases or ()), "split")
    if candidates := [column for column in preview.columns if column not in used_columns]:
        id_column = session.show_selectbox(
            "Keep together by",
            candidates,
            id_column,
            f"{form_id}/id/{config.data}",
            placeholder="No id column",
            help="Rows that share this column's value, such as one person's, stay in one split.",
        )
    # None lets the loader detect the column, which it does better given the target. "" disables it.
    id_override = None if id_column == preview.id_column else id_column or ""
    return config.model_copy(update={"id_column": id_override})


def _select_source(form_id: str) -> str | None:
    """Show the source widgets, and return a path or the demo's name, or None while incomplete."""
    policy = get_access_policy()
    options = [_DEMO, _ZIP, _DIRECTORY]
    if policy.accepts_paths:
        options.append(_PATH)
    options += [_UPLOAD_PREFIX + name for name in uploads.list_uploads()]
    # Each upload gets a new widget, which a rerun with the old widget's value cannot reset.
    if new_upload := st.session_state.pop(f"{form_id}/next_data", None):
        st.session_state[f"{form_id}/data_key"] = key = f"{form_id}/data/{uuid4().hex}"
        st.session_state[key] = new_upload
    key = st.session_state.get(f"{form_id}/data_key", f"{form_id}/data")
    # A deleted upload stays selected, so that the form reports it and does not switch to another.
    if st.session_state.get(key) and st.session_state[key] not in options:
        options.append(st.session_state[key])
    tooltip = "A directory or zip with a directory per class, or a table of paths and labels."
    option = st.selectbox("Data", options, key=key, help=tooltip, persist_state="session")
    if option == _DEMO:
        return demo.NAME
    if option == _PATH:
        roots = "".join(f" Under {ui.escape_markdown(root)}." for root in policy.data_roots)
        path = st.text_input(
            "Table, directory or zip",
            key=f"{form_id}/path",
            help=f"The full path.{roots}",
            persist_state="session",
        ).strip("\"' ")
        return str(Path(path).expanduser().absolute()) if path else None
    if option in (_ZIP, _DIRECTORY):
        _show_uploader(form_id, is_directory=option == _DIRECTORY)
        return None
    name = option.removeprefix(_UPLOAD_PREFIX)
    directory = uploads.get_upload_directory(name)
    tables = _list_tables(name)
    ui.show_warnings(*st.session_state.get(f"upload_messages/{name}", ()))
    table = ""
    if len(tables) > 1:
        table = st.selectbox(
            "Table",
            ["", *tables],
            format_func=lambda table: table or "Worked out from the files",
            key=f"{form_id}/table/{name}",
            help="Pick one to read that table alone.",
            persist_state="session",
        )
    return str(directory / table)


def _show_uploader(form_id: str, is_directory: bool) -> None:
    """Show an uploader, and on confirmation save its files and select them as the source."""
    uploader_key = f"{form_id}/files/{is_directory}"
    files = st.file_uploader(
        "Directory" if is_directory else "A zip, a zip per class, or a table with its images",
        accept_multiple_files="directory" if is_directory else True,
        key=uploader_key,
        help="A table of paths and labels with its images, a directory per class, or a public data "
        "set's layout. It is kept on this machine until you delete it on the Runs page.",
    )
    warning = upload_errors.describe_failures(upload_errors.watch_uploader(uploader_key))
    ui.show_warnings(warning)
    # Files arrive one at a time with no completion event, so the user confirms the upload.
    label = f"Use {len(files):,} uploaded {'files' if len(files) > 1 else 'file'}"
    if files and st.button(label, key=f"{form_id}/use", type="primary"):
        saved = st.session_state.setdefault("saved_uploads", {})  # A double click sends two events.
        file_ids = tuple(file.file_id for file in files)
        if file_ids not in saved:
            with PageProgress() as progress:
                named_files = [(file.name, file) for file in files]
                saved[file_ids] = uploads.save_upload(named_files, progress).name
            st.session_state[f"upload_messages/{saved[file_ids]}"] = [warning, *progress.messages]
        st.session_state[f"{form_id}/next_data"] = _UPLOAD_PREFIX + saved[file_ids]
        st.rerun()


def read_bin_edges(
    column: str, key_prefix: str, default: Sequence[float] = ()
) -> tuple[float, ...]:
    """Show an input for the edges that cut the numeric `column` into bins, and return them."""
    text = st.text_input(
        ui.escape_markdown(f"Cut {column} into bands at"),
        ", ".join(f"{edge:g}" for edge in default),
        key=f"{key_prefix}/{column}",
        placeholder="35, 55",
        help="Leave it empty to keep each value apart.",
        persist_state="session",
    )
    try:
        return tuple(float(edge) for edge in re.findall(r"[^,;\s]+", text))
    except ValueError as error:
        raise EvenhandError("Write the bands' edges as numbers, as in 35, 55.") from error


@st.cache_data(ttl=60, max_entries=20, show_spinner="Reading the data")
def _load_preview(source: str, confine_to: Path | None, mtime: int) -> SourcePreview:
    """Preview `source`. `mtime` is only part of the cache key."""
    return preview_source(source, confine_to)


@st.cache_data(show_spinner=False)
def _list_tables(upload_name: str) -> list[str]:
    return uploads.list_tables(upload_name)
