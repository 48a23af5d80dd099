"""Validation of the public functions' arguments, and their conversion to internal types."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.data.dataset import DataConfig
from trainer.data.sources.discovery import resolve_data
from trainer.models.catalogue import load_model, load_task
from trainer.models.collection import ModelCollection
from trainer.models.config import TrainConfig
from trainer.models.gallery import Gallery, make_data_config
from trainer.models.model import Model
from trainer.reports.sections import Outline
from trainer.runs import store
from trainer.utils import files
from trainer.utils.errors import EvenhandError, convert_validation_errors
from trainer.utils.options import list_options
from trainer.utils.progress import Progress
from trainer.utils.text import format_names

PathLike = str | Path
ModelsLike = Mapping[str, Model] | Model | PathLike


def make_config[Config: DataConfig](
    config_class: type[Config], data: Any, options: Mapping[str, Any]
) -> Config:
    """Validate `options` as a `config_class`. If `data` is a config, they override its fields."""
    if unknown := set(options) - set(config_class.model_fields):
        valid = format_names((option.name for option in list_options(config_class)), 50)
        raise EvenhandError(f"There is no option {format_names(unknown)}. There are {valid}.")
    fields = dict(data) if isinstance(data, DataConfig) else {"data": data}
    fields |= {"data": resolve_data(fields["data"]), **options}
    with convert_validation_errors():
        return config_class.model_validate(fields)


def make_train_config(data: Any, options: Mapping[str, Any]) -> TrainConfig:
    """Validate `options` as a `TrainConfig`, and make its paths absolute."""
    if isinstance(options.get("backbone"), os.PathLike):
        options = {**options, "backbone": os.fspath(options["backbone"])}
    return make_config(TrainConfig, data, options).resolve_paths()


def open_gallery(collection: ModelCollection, data: Any, progress: Progress) -> Gallery:
    """Open the training images of `collection`, from `data` or else from its run's config."""
    model = next(iter(collection.models.values()))
    config = store.get_data_config(model)
    if data is not None:
        config = make_data_config(collection.card, resolve_data(data))
    if config is None:
        raise EvenhandError("These models do not say where their data is. Pass it as well.")
    return Gallery(model, config, progress)


def to_list(strings: Sequence[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else list(map(str, strings))


def resolve_model(model: Model | PathLike) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def resolve_collection(models: ModelsLike) -> ModelCollection:
    """Return the models in a mapping, or else those of the task or directory `models`."""
    if isinstance(models, Mapping) and models:
        return ModelCollection({name: resolve_model(model) for name, model in models.items()})
    return ModelCollection(load_task(models.folder if isinstance(models, Model) else models))


def write_outline(file: Path, title: str, outline: Outline) -> None:
    """Write `outline` to `file` as an HTML document."""
    from trainer.reports.rendering import render_template

    files.write_text(file, render_template("outline.html", title=title, outline=outline))
