"""Opening any kind of model, or its predictions, as a `Predictor`."""

import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.api.arguments import PathLike, make_train_config, resolve_model
from trainer.audits import predictions as prediction_tables
from trainer.audits.external_model import CallablePredictor
from trainer.audits.ground_truth import map_codes
from trainer.audits.held_out import HeldOutSet, select_held_out
from trainer.audits.input_format import InputFormat
from trainer.audits.onnx_model import OnnxPredictor
from trainer.audits.prediction_arrays import ArrayPredictor
from trainer.audits.predictor import Predictor
from trainer.audits.stored_model import StoredPredictor
from trainer.data.dataset import DataOptions
from trainer.data.source import Source
from trainer.models import catalogue
from trainer.models.config import TrainConfig
from trainer.models.model import Model
from trainer.utils import limits
from trainer.utils.errors import EvenhandError, convert_validation_errors
from trainer.utils.files import resolve_path
from trainer.utils.progress import Progress

# Maps a PIL image to a module's input tensor.
Preprocess = Callable[..., Any] | None

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".pickle", ".joblib", ".tar")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".json", ".jsonl", ".parquet")
_HUB_NAME = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*)/(\w[\w.-]*)")
_TIMM_NAME = re.compile(r"[a-z]\w*\.\w+_\w+")


def open_predictor(
    model: Any, classes: Sequence[str], preprocess: Any, options: Mapping[str, Any]
) -> tuple[Predictor, dict[str, Any]]:
    """Return the predictor of `model`, and those of `options` that do not describe its input."""
    if isinstance(model, Predictor):
        return model, dict(options)
    input_fields, remaining = split_options(options, InputFormat.model_fields)
    with convert_validation_errors():
        input_format = InputFormat(**input_fields)
    if isinstance(model, PathLike) and (name := _find_pretrained_name(model)):
        from trainer.audits.pretrained import load_pretrained

        model = load_pretrained(name)
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from trainer.audits.torch_model import ModulePredictor

        return ModulePredictor(model, preprocess, input_format, classes), remaining
    if callable(model) and not isinstance(model, Model):
        return CallablePredictor(model, classes), remaining
    if not isinstance(model, Model | PathLike):
        raise EvenhandError(
            f"The model is a {type(model).__name__}. Give a PyTorch module, a function from a "
            "list of PIL images to scores, an ONNX file, or a model's directory or name."
        )
    if isinstance(model, Model) or resolve_path(model).suffix.lower() != ".onnx":
        return StoredPredictor(resolve_model(model)), dict(options)
    resolve_path(model).stat()  # FileNotFoundError is clearer than ONNX Runtime's error.
    return OnnxPredictor(resolve_path(model), input_format, classes, preprocess), remaining


def is_predictions(value: Any) -> bool:
    """Whether `value` is an array, a DataFrame or a table file, and not a model to run."""
    if not isinstance(value, PathLike):
        return isinstance(value, Source | list) or hasattr(value, "shape")
    path = resolve_path(value)
    _refuse_checkpoint(path)
    suffix = path.suffix.lower()
    return suffix in _TABLE_SUFFIXES or (path.is_file() and suffix != ".onnx")


def open_predictions(
    predictions: Any,
    source: Source | None,
    labels: DataOptions,
    column: str | None,
    classes: Sequence[str],
    progress: Progress,
    **flags: bool,
) -> tuple[Predictor, Source]:
    """Return the predictor of `predictions`, and `source`, which defaults to a table's own rows.

    `flags` are the keyword arguments of `TablePredictor`.
    """
    if not isinstance(predictions, Source | PathLike):
        import pandas as pd

        has_names = isinstance(predictions, pd.DataFrame) and (
            column or not predictions.columns.equals(pd.RangeIndex(predictions.shape[1]))
        )
        if source is None and not has_names:
            raise EvenhandError("An array of predictions needs `data`, which has the labels.")
        if source is not None:
            predictions = _align_index(predictions, source)
            if not has_names and np.ndim(predictions) == 2:
                return ArrayPredictor(predictions, source, labels, classes), source
        if not has_names:
            values = predictions.tolist() if hasattr(predictions, "tolist") else predictions
            predictions = pd.DataFrame({"prediction": values})
        predictions = prediction_tables.convert_frame(predictions)
        flags["may_match_by_position"] = True
    table = _read_table(predictions, column)
    source = source or table
    predictor = prediction_tables.TablePredictor(
        table, source, labels, column, classes, progress, **flags
    )
    return predictor, source


def make_search_config(data: Any, options: Mapping[str, Any], size: int | None) -> TrainConfig:
    """Return the config of a search of `data` with `options`, and any image `size`."""
    return make_train_config(data, options if size is None else {**options, "size": size})


def adapt_config(config: TrainConfig, predictor: Predictor | None, source: Source) -> TrainConfig:
    """Return the config of a search of `source` that frames the images as `predictor` does."""
    update: dict[str, Any] = {"data": source}
    if isinstance(predictor, StoredPredictor):
        card, target = predictor.card, predictor.find_target_column(source, config.target)
        update |= {"target": target, "bins": {target: card.target.bins} | config.bins}
        update["framing"] = config.framing or card.preprocessing.framing
        if predictor.has_default_backbone and not config.backbone:
            update["size"] = config.size or card.preprocessing.size
    elif predictor and predictor.crops_faces:
        update["framing"] = config.framing or "face"
    return config.model_copy(update=update)


def select_checked_held_out(
    predictor: Predictor,
    source: Source,
    config: TrainConfig,
    progress: Progress,
    includes_val: bool = False,
) -> HeldOutSet:
    """Return the held-out images of `source`. Raise if `predictor` lacks any of their classes."""
    held_out = select_held_out(predictor, source, config.get_options(), progress, includes_val)
    target = held_out.dataset.target
    map_codes(np.arange(len(target.values)), target, predictor.get_classes(target))
    return held_out


def split_options(
    options: Mapping[str, Any], names: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the items of `options` whose keys are in `names`, and the remaining items."""
    selected = {name: options[name] for name in names if name in options}
    return selected, {name: value for name, value in options.items() if name not in names}


def _align_index(predictions: Any, source: Source) -> Any:
    """Return `predictions` in the order of a DataFrame `source`, if their indices are the same."""
    if source.index is None or not hasattr(predictions, "loc"):
        return predictions
    index, row_index = source.index, predictions.index
    # A default index says nothing: `DataFrame(array)` has one whatever the data's order is.
    is_default = list(row_index) == list(range(len(row_index)))
    is_permutation = (
        index.is_unique and len(row_index) == len(index) and set(row_index) == set(index)
    )
    return predictions.loc[index] if is_permutation and not is_default else predictions


def _find_pretrained_name(model: PathLike) -> str | None:
    """Return the directory or hub repository if `model` names a timm or transformers model."""
    path = resolve_path(model)
    _refuse_checkpoint(path)
    if path.exists() or not isinstance(model, str) or path.suffix.lower() == ".onnx":
        return str(path) if (path / "config.json").is_file() else None
    if _TIMM_NAME.fullmatch(model):
        return f"timm/{model}"
    # A misspelled stored model or directory gets its own error, and no request to the hub.
    match, tasks = _HUB_NAME.fullmatch(model), [task.name for task in catalogue.list_tasks()]
    if match and match[1] not in tasks and not Path(match[1]).is_dir():
        return f"{match[1]}/{match[2]}"
    return None


def _refuse_checkpoint(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (*_CHECKPOINT_SUFFIXES, ".safetensors") or path.is_dir():
        return
    cause = "is a pickled checkpoint, which can run code when it is opened"
    load = f"torch.load({str(path)!r}, weights_only=True)"
    if suffix == ".safetensors":
        cause, load = (
            "has weights and no architecture",
            f"safetensors.torch.load_file({str(path)!r})",
        )
    raise EvenhandError(
        f"{path.name} {cause}. Load it in Python:\n"
        "    model = ...  # Create your network, as in training.\n"
        f"    model.load_state_dict({load})\n"
        "    trainer.find_shortcuts(data, model=model, preprocess=transform, classes=classes)"
    )


def _read_table(predictions: Any, column: str | None) -> Source:
    if isinstance(predictions, Source):
        return predictions
    path = resolve_path(predictions)
    _refuse_checkpoint(path)
    limits.check_limit(path.stat().st_size, limits.MAX_TABLE_BYTES, f"bytes in {path.name}")
    return prediction_tables.read_predictions(path.name, path.read_bytes(), column)
