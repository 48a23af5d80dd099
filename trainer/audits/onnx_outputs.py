"""Finding the class scores, or else the predicted class, among an ONNX model's outputs.

The outputs may be logits or probabilities (one per class, or one for two classes), a ZipMap, or the
top classes.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from trainer.audits.predictor import get_output_counts
from trainer.data.tables.attributes import find_value_index
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option

_SCORE_NAME = re.compile(r"logit|prob|score|softmax|sigmoid|conf", re.IGNORECASE)
_FEATURE_NAME = re.compile(r"feat|embed|hidden|pool|latent|aux|pre_?logit", re.IGNORECASE)
_INDEX_NAME = re.compile(r"(?i).*(index|indices|idx|argmax|class_?id)s?")


def list_map_keys(outputs: Mapping[str, Any]) -> list[Any]:
    """Return the sorted keys of the ZipMap among `outputs`, or [] if there is none."""
    maps = (value[0] for value in outputs.values() if isinstance(value, list) and value)
    return next((sorted(row) for row in maps if isinstance(row, dict)), [])


def extract_outputs(outputs: Mapping[str, Any], batch_size: int, classes: Attribute) -> np.ndarray:
    """Return a row of scores per image in `outputs`, by name. Without any, return class indices.

    A binary model's class and confidence become probabilities, which a threshold needs.
    """
    class_count = len(classes.values)
    arrays = {name: _convert_map(value, classes) for name, value in outputs.items()}
    arrays = {
        name: array.reshape(batch_size, -1)
        for name, array in arrays.items()
        if isinstance(array, np.ndarray) and array.shape[:1] == (batch_size,)
    }
    floats = {
        name: array.astype(np.float32)
        for name, array in arrays.items()
        if array.dtype.kind == "f"
        if not (_INDEX_NAME.fullmatch(name) and (array == array.round()).all())
    }
    labels = next((array for name, array in arrays.items() if name not in floats), None)
    if not floats and labels is None:
        raise EvenhandError("The model gives no scores for each image, so it is no classifier.")
    names = sorted(floats, key=lambda n: (bool(_FEATURE_NAME.search(n)), not _SCORE_NAME.search(n)))
    # Scores in the shape of the classes beside them are those of the top classes, in that order.
    top_names = [
        name for name in names if labels is not None and floats[name].shape == labels.shape
    ]
    widths = get_output_counts(class_count)
    candidates = [
        name for name in names if name not in top_names and floats[name].shape[1] in widths
    ]
    if candidates and (labels is None or not _FEATURE_NAME.search(candidates[0])):
        return floats[candidates[0]]
    if labels is None:
        raise EvenhandError(
            f"The model gives {floats[names[0]].shape[1]} scores for {class_count} classes. "
            f"List all of its classes in order ({format_option('classes')})."
        )
    indices = _parse_labels(labels[:, 0].tolist(), classes)
    if class_count > 2 or not top_names:
        return indices
    return _convert_confidences(indices, floats[top_names[0]][:, 0])


def _convert_map(value: Any, classes: Attribute) -> Any:
    """Return a ZipMap `value` as a matrix in the order of `classes`, and any other unchanged."""
    if not (keys := list_map_keys({"": value})):
        return value
    indices = [find_value_index(classes, str(key)) for key in keys]
    if UNKNOWN not in indices and keys != list(range(len(keys))):
        keys = [key for _, key in sorted(zip(indices, keys, strict=True))]
    return np.array([[row[key] for key in keys] for row in value], np.float32)


def _parse_labels(labels: Sequence[object], classes: Attribute) -> np.ndarray:
    """Return the predicted `labels`, which are names or indices, as indices into `classes`."""
    indices = np.array(
        [
            int(v) if isinstance(v, int | float) else find_value_index(classes, str(v))
            for v in labels
        ]
    )
    is_invalid = (indices < 0) | (indices >= len(classes.values))
    if is_invalid.any():
        raise EvenhandError(
            f"The model predicts {labels[is_invalid.argmax()]!r}, which is none of the "
            f"{len(classes.values)} classes. List them all in order ({format_option('classes')})."
        )
    return indices


def _convert_confidences(indices: np.ndarray, confidences: np.ndarray) -> np.ndarray:
    """Return the probabilities of two classes, of which `indices` are the predicted ones.

    `confidences` may be of the predicted class or of the second class, or their logits.
    """
    is_probability = (confidences >= 0) & (confidences <= 1)
    values = np.where(is_probability, confidences, expit(confidences))
    top = np.maximum(0.5 + np.abs(values - 0.5), 0.5 + 1e-6)
    return np.where(indices[:, None] == np.arange(2), top[:, None], 1 - top[:, None])
