"""The public functions that run, evaluate and export stored models."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.api.arguments import (
    ModelsLike,
    PathLike,
    make_config,
    open_gallery,
    resolve_collection,
    resolve_model,
)
from trainer.audits import evaluation
from trainer.audits.stored_model import StoredPredictor
from trainer.data.dataset import DataConfig
from trainer.data.imaging.image_io import read_image_file
from trainer.data.source import Framing
from trainer.data.sources.discovery import read_source
from trainer.data.sources.in_memory import convert_to_image, convert_to_images
from trainer.encoders.preprocessing import Preprocessing
from trainer.metrics.measures import Metrics
from trainer.models import image_table, prediction
from trainer.models.model import Model
from trainer.models.recommendation import Recommendation, recommend_model
from trainer.utils import files
from trainer.utils.errors import convert_validation_errors
from trainer.utils.progress import INTERACTIVE, Progress

if TYPE_CHECKING:
    import pandas as pd


def predict(
    model: Model | PathLike, images: Any, *, progress: Progress = INTERACTIVE
) -> list[dict[str, Any]]:
    """Classify `images` with `model`.

    Args:
        model: a model, its directory, or a name such as "smiling/echo-pd".
        images: one image, several, a directory, or a data set in memory.

    Returns:
        A record per image, in order, as `evenhand predict --json` prints them. An image that
        cannot be read, or has no face, has only `path` and `error`, and the command exits with 1.

    Fields:
        label, name: the class as the data spells it, and as it is displayed.
        probabilities: every class's probability.
        swaps: for a proxy model, `proxy` and `probabilities` for each combination of bias values.
        faces: for a face model, the number of faces. The prediction is for the largest.
        unfamiliar: present only if the image is out of distribution.
        threshold: present only if the model has one.

    Example:
        >>> trainer.predict("cars/echo-pd", Image.open("pickup.jpg"))[0]["label"]
        'country'
    """
    model = resolve_model(model)
    return list(prediction.predict_images(model, convert_to_images(images), progress))


def prepare(
    image: Any, *, framing: Framing, size: int, value_range: tuple[float, float] | None = None
) -> np.ndarray:
    """Return the input of an exported model: all of `image` or its largest face, at `size`.

    `value_range` is black and white for an image of over 8 bits: the card's
    `preprocessing.value_range`. By default the image is scaled alone.

    Example:
        >>> trainer.prepare("photo.jpg", framing="face", size=126).shape
        (126, 126, 3)
    """
    with convert_validation_errors():
        preprocessing = Preprocessing(framing=framing, size=size, value_range=value_range)
    content = read_image_file(convert_to_image(image, "The image"))
    return prediction.require_crops(content, preprocessing)[0]


def evaluate(
    model: Model | PathLike,
    data: Any,
    *,
    target: str | None = None,
    biases: Sequence[str] | None = None,
    bias_text: Sequence[str] = (),
    bins: Mapping[str, Sequence[float]] | None = None,
    threshold: float | None = None,
    progress: Progress = INTERACTIVE,
) -> Metrics:
    """Compute the metrics by group, on the test split of `data` or, if it has none, on all of it.

    Args:
        model: a model, its directory, or its name.
        data: the images and their labels. The model's training images are excluded.
        target: the column of classes, if its name differs from that in training.
        biases: the columns to group by. The default is those that the model was trained with.
        bias_text: biases to label zero-shot, such as "scene: indoors / outdoors".
        bins: the bin edges of numeric columns.
        threshold: overrides the model's decision threshold.

    Example:
        >>> trainer.evaluate(model, "new.csv", biases=["hospital"]).worst_group_accuracy
    """
    options = {"target": target, "biases": biases, "bias_text": bias_text, "bins": bins or {}}
    config = make_config(DataConfig, data, options)
    predictor = StoredPredictor(resolve_model(model))
    source = read_source(config.data, progress=progress)
    return evaluation.assess(predictor, source, config.get_options(), progress, threshold).metrics


def picture_table(
    models: ModelsLike, data: Any = None, *, progress: Progress = INTERACTIVE
) -> "pd.DataFrame":  # noqa: UP037 - `inspect.signature` would look for the lazy import.
    """Return every per-image result in one table, in the order of the rows of `data`.

    Args:
        models: what `train` returned, or a task's name or directory.
        data: their training data. A run on files records its own.

    Returns:
        A DataFrame, with the index of `data` if it has one. The columns from `shortcut_N` on need a
        search, as `find` and `echo-pd` run.

    Columns:
        path, label, split, note: the path as the data spells it, how the row was used, and if it
            was not, why.
        duplicate_group: a number that near-duplicates share. Keep each group in one split.
        METHOD, METHOD_probability, METHOD_unfamiliar: each trained model's prediction.
        prediction, failure_group_N: in the table of `find_shortcuts`, the checked model's
            prediction and failure groups.
        shortcut_N, shortcut_N_score: the image's attribute value for each finding, and its score.
            With two values, the score is negative for the first.
        label_doubt, likely_label: the probability that the label is wrong, and the likeliest label.
        is_conflicting: whether the image conflicts with any finding that is not rejected.
        sample_weight: for a training row, a weight that balances the classes and the mitigated
            findings, and discounts likely wrong labels.

    Example:
        >>> trainer.picture_table(models, frame).nlargest(20, "label_doubt")
    """
    collection = resolve_collection(models)
    dataset = open_gallery(collection, data, progress).dataset
    return image_table.build_image_table(collection, dataset, progress)


def set_threshold(model: Model | PathLike, threshold: float | None) -> None:
    """Save the decision `threshold` of a binary `model`. None removes it.

    Predictions, metrics and exports then use the second class if its probability is above it.

    Example:
        >>> trainer.set_threshold("models/echo-pd", 0.3)
    """
    resolve_model(model).save_threshold(threshold)


def recommend(models: ModelsLike) -> Recommendation | None:
    """Select the best of `models` on validation data. Return None if they have no such data.

    Example:
        >>> best = models[trainer.recommend(models).method]
    """
    return recommend_model(resolve_collection(models))


def export(
    model: Model | PathLike,
    file: PathLike,
    *,
    threshold: float | None = None,
    progress: Progress = INTERACTIVE,
) -> None:
    """Write `model` and its backbone to the new ONNX `file`. `threshold` overrides the model's.

    The graph takes `image`, as uint8 RGB of N×H×W×3, and returns `probabilities` and `decision`.
    For a proxy model, the initializer `intervention` holds the neutral proxies, all 0.5.

    Metadata:
        evenhand_card: JSON with the task, preprocessing, settings, terms and metrics. It has the
            values of the target and bias columns, but no findings, since those can be named after
            other columns' values.
        evenhand_threshold: the threshold, if there is one.
        evenhand_training_hashes: base64 of the sorted little-endian uint64 pixel hashes of the
            train and val images.

    Example:
        >>> trainer.export("cars/echo-pd", "cars.onnx")
    """
    from trainer.models.export import build_standalone_onnx

    path = files.require_new_path(file)
    files.write_bytes(path, build_standalone_onnx(resolve_model(model), threshold, progress))


def report(
    models: ModelsLike, file: PathLike, *, pictures: Any = False, progress: Progress = INTERACTIVE
) -> None:
    """Write the results of `models` to the new HTML `file`.

    It opens offline, and has the verdict, the evidence, and the commands that train each model
    again. It holds no images unless `pictures` adds thumbnails with their file names.

    Args:
        models: what `train` returned, or a task's name or directory.
        pictures: the training data, to add galleries; or True for the data that a run records.

    Example:
        >>> trainer.report(models, "report.html")
    """
    from trainer.reports import document

    path = files.require_new_path(file)
    collection, gallery = resolve_collection(models), None
    if pictures is not False and pictures is not None:
        gallery = open_gallery(collection, None if pictures is True else pictures, progress)
    files.write_text(path, document.render_models_report(collection, gallery))
