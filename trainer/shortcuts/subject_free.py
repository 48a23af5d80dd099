"""How well the class can be told without seeing the subject."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from trainer.encoders import extraction
from trainer.encoders.backbones.default import DinoV2
from trainer.encoders.preprocessing import PADDING
from trainer.metrics.intervals import estimate_metric
from trainer.shortcuts import file_properties, linear, subjects, weights
from trainer.shortcuts.detectors import SearchData
from trainer.shortcuts.findings import SubjectFreeAccuracy, SubjectFreeView
from trainer.utils.parallel import map_with_prefetch

# As a fraction of the image's width and height, on each edge.
_BORDER_WIDTH = 0.1
# The default backbone takes any size, and a pass at 84 px costs a sixth of one at 210 px.
_REDUCED_SIZE = 84
_FULL_SIZE_IMAGE_COUNT = 80


def measure_subject_free_accuracies(data: SearchData) -> list[SubjectFreeAccuracy]:
    """Return a linear probe's accuracy on each view of the training images that omits the subject.

    The background is measured only if the images have a distinct subject.
    """
    images, masks = data.images, data.subjects
    if images is None:
        return []
    symptoms = [item for item in file_properties.list_symptoms(data) if item.is_file_property]
    columns = [symptom.features.compute(images)[data.train] for symptom in symptoms]
    properties = np.hstack([np.zeros((data.sizes["train"], 1)), *columns])
    results = [_measure_accuracy("file_properties", properties, data.train_labels)]

    is_resizable = isinstance(images.encoder, DinoV2)
    rows = data.sample_rows[: None if is_resizable else _FULL_SIZE_IMAGE_COUNT]
    size = images.encoder.preprocessing.size
    size = min(size, _REDUCED_SIZE) if is_resizable else size

    def measure_view(
        view: SubjectFreeView, hide_subject: Callable[[int], np.ndarray]
    ) -> SubjectFreeAccuracy:
        crops = map_with_prefetch(hide_subject, rows.tolist())
        resized = (np.asarray(Image.fromarray(crop).resize((size, size))) for crop in crops)
        embeddings = extraction.extract_from_pixels(resized, images.encoder)
        pooled = images.encoder.layout.split(embeddings)[0].reshape(len(rows), -1)
        return _measure_accuracy(view, pooled.astype(np.float32), data.labels[rows])

    def crop_borders(row: int) -> np.ndarray:
        image = images.load_image(row)
        if images.encoder.preprocessing.framing == "face":
            return np.asarray(_cover_center(Image.fromarray(images.crop_image(image))))
        return images.crop_image(_cover_center(image))

    results.append(measure_view("borders", crop_borders))
    if masks:

        def crop_background(row: int) -> np.ndarray:
            background = subjects.remove_subject(images.load_image(row), masks.score_maps[row])
            return images.crop_image(background)

        results.append(measure_view("background", crop_background))
    return results


def _cover_center(image: Image.Image) -> Image.Image:
    covered = image.copy()
    box = np.outer((_BORDER_WIDTH, 1 - _BORDER_WIDTH), image.size).ravel()
    ImageDraw.Draw(covered).rectangle(box.tolist(), PADDING)
    return covered


def _measure_accuracy(
    view: SubjectFreeView, features: np.ndarray, labels: np.ndarray
) -> SubjectFreeAccuracy:
    """Return the class-balanced, out-of-fold accuracy of a linear probe on `features`."""
    labels = np.unique(labels, return_inverse=True)[1]
    # Sorted by class, every fold has the same class frequencies.
    order = np.argsort(labels, kind="stable")
    inputs, labels = linear.standardize_columns(features[order]), labels[order]
    sample_weights = weights.compute_balancing_weights(labels, [])
    scores = linear.predict_out_of_fold(inputs, labels, sample_weights)
    # Features that say nothing give tied scores, and each tied class gets an equal credit.
    is_top = scores >= scores.max(axis=1, keepdims=True) - 1e-3
    is_top |= np.ptp(inputs, axis=0).max() == 0
    credits = is_top[np.arange(len(labels)), labels] / is_top.sum(axis=1)
    counts = np.bincount(labels)
    accuracy, interval = estimate_metric(
        lambda rates: rates.mean(axis=-1), np.bincount(labels, credits), counts
    )
    return SubjectFreeAccuracy(
        view=view,
        accuracy=accuracy,
        interval=interval,
        chance=1 / len(counts),
        image_count=len(labels),
    )
