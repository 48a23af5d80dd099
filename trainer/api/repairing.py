"""The public function that removes the found shortcuts from a user's own model."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from trainer.api.arguments import PathLike, to_list, write_outline
from trainer.api.keywords import RepairKeywords, expand_options
from trainer.api.predictors import (
    Preprocess,
    adapt_config,
    make_search_config,
    open_predictor,
    select_checked_held_out,
)
from trainer.audits.external_model import CallablePredictor, ExternalPredictor
from trainer.audits.onnx_model import OnnxPredictor
from trainer.audits.predictor import Predictor
from trainer.data.sources.discovery import read_source
from trainer.repair.result import RepairResult
from trainer.reports import model_changes
from trainer.training.pipeline import require_writable
from trainer.utils import files, paths
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option
from trainer.utils.progress import INTERACTIVE, Progress


@expand_options()
def repair_model(
    model: Any,
    data: Any,
    *,
    preprocess: Preprocess = None,
    classes: Sequence[str] = (),
    fine_tune: bool = False,
    out: PathLike | None = None,
    search_size: int | None = None,
    report: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[RepairKeywords],
) -> RepairResult:
    """Give a copy of `model` new weights that do not rely on the shortcuts in `data`.

    The new weights are kept only if they show a gain on the val and test images. `model` itself is
    never changed.

    Args:
        model: a PyTorch module, an ONNX file, or the hub name or directory of a timm or
            transformers classifier.
        data: the images that it was trained on, with held-out ones as the val or test split.
        preprocess: maps a PIL image to a module's input tensor.
        classes: the class names, in the order of the model's outputs.
        fine_tune: train the whole module. By default only its last linear layer is refitted.
        out: a new path for the repaired model: an .onnx file for ONNX, a .safetensors file for a
            module's weights, or a directory for a transformers model or a timm model's name. An
            ONNX file is written to Evenhand's data directory by default.
        search_size: the backbone's image size, as in `find_shortcuts`.
        report: a new HTML file, with the images that changed.
        options: those of `find_shortcuts`; and `accepted` and `rejected`, as in `train`.

    Returns:
        `model`, which is a module or an ONNX file's path; `is_improved`; `verdict`; and `table`,
        with the held-out accuracy before and after.

    Example:
        >>> trainer.repair_model(model, "photos", preprocess=transform, classes=classes).model
    """
    destination, report_path = (path and files.require_new_path(path) for path in (out, report))
    predictor, search_options = open_predictor(model, to_list(classes), preprocess, options)
    original = _require_repairable(predictor, fine_tune, destination or None)
    config = make_search_config(data, search_options, search_size)
    source = read_source(config.data, config.confine_to, progress)
    config = adapt_config(config, original, source)
    held_out = select_checked_held_out(original, source, config, progress, includes_val=True)

    from trainer.repair.pipeline import repair_predictor

    result, repaired = repair_predictor(original, config, held_out, fine_tune, progress)
    destination = destination if destination and result.is_improved else None
    if isinstance(repaired, OnnxPredictor):
        path = _write_onnx(repaired, Path(model), destination) if result.is_improved else None
        result = replace(result, model=type(model)(path) if path else model, path=path)
    else:
        from trainer.audits import pretrained
        from trainer.repair.module_layer import restore_module

        assert isinstance(repaired, pretrained.ModulePredictor)
        result = replace(result, model=restore_module(repaired), path=destination)
        if destination:
            pretrained.save_module(result.model, repaired, files.require_new_path(destination))
    if report_path:
        write_outline(report_path, "repair", model_changes.make_repair_outline(result))
    return result


def _require_repairable(
    predictor: Predictor, fine_tune: bool, destination: Path | None
) -> ExternalPredictor:
    """Return `predictor`, if it can be repaired in that way and written to any `destination`."""
    if isinstance(predictor, CallablePredictor):
        raise EvenhandError("A function has no weights to repair. Give its module or ONNX file.")
    if not isinstance(predictor, ExternalPredictor) or getattr(predictor, "is_export", False):
        raise EvenhandError("Evenhand trained this model. Train Echo PD on the data instead.")
    if destination:
        require_writable(destination.parent)
    if not isinstance(predictor, OnnxPredictor):
        from trainer.audits import pretrained

        if destination:
            pretrained.require_savable(vars(predictor)["original"], destination)
    elif fine_tune:
        raise EvenhandError(
            f"An ONNX file cannot be fine-tuned ({format_option('fine_tune')}). Give the PyTorch "
            "module, or refit only the last layer."
        )
    elif destination and destination.suffix.lower() != ".onnx":
        raise EvenhandError(f"An ONNX model is written to an .onnx file, not {destination.name}.")
    return predictor


def _write_onnx(repaired: OnnxPredictor, original: Path, destination: Path | None) -> Path:
    """Write `repaired` to `destination`, or else under a name that its content determines."""
    assert isinstance(repaired.model, bytes)
    name = f"{original.stem}-{hashlib.sha256(repaired.model).hexdigest()[:8]}.onnx"
    path = paths.get_repaired_directory() / name
    if destination:
        path = files.require_new_path(destination)
    files.write_bytes(path, repaired.model)
    return path
