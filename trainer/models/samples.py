"""The sample image that the dashboard shows until the user uploads one."""

import io
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.data.imaging.image_io import read_image_file
from trainer.data.sources import demo
from trainer.methods import registry
from trainer.models import task_info
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery
from trainer.models.recommendation import recommend_model
from trainer.utils import files
from trainer.utils.errors import ImageError

PORTRAIT_PATH = Path(__file__).with_name("sample_portrait.jpg")
_PORTRAIT_FACE_BOX = (165, 60, 285, 180)
_SELECTION_NOTE = "It was picked because Vanilla gets it wrong."


class Sample(NamedTuple):
    name: str
    content: bytes
    label: str | None = None
    """The true class, if it is known."""
    note: str = ""
    """How it was selected, since a selected image is not representative."""


def select_sample(collection: ModelCollection, gallery: Gallery | None = None) -> Sample:
    """Return a sample, preferably one on which only the recommended model corrects vanilla.

    The sources are, in order: the task's own sample, the test split of `gallery`, a stock image.
    """
    card, directory = collection.card, collection.directory
    info, path = task_info.read_task_info(directory), directory / task_info.SAMPLE
    if info and info.sample and files.is_inside(path, directory):
        name = f"Sample: {info.sample.caption}"
        note = f"{_SELECTION_NOTE} {info.sample.caveat}".strip()
        return Sample(name, read_image_file(path), info.sample.label, note)
    if gallery:
        row, test = _find_most_improved_row(collection), gallery.splits["test"]
        label = card.target.values[test.labels[row or 0]]
        note = "" if row is None else _SELECTION_NOTE
        with suppress(ImageError):
            content = read_image_file(test.paths[row or 0])
            return Sample("Sample: one of the test images", content, label, note)
    if card.preprocessing.framing == "face" or card.data.layout in ("UTKFace", "BFFHQ"):
        is_cropped = card.preprocessing.framing == "whole"
        return Sample("Sample: a NASA portrait, public domain", _read_portrait(is_cropped))
    drawing = demo.draw_shape("disc", "dots", "blue", seed=10_003)
    return Sample("Sample: a drawing, unlike this task's images", _encode_png(drawing))


def _find_most_improved_row(collection: ModelCollection) -> int | None:
    """Return the test row that the recommended model corrects by the largest probability gain."""
    vanilla, recommendation = collection.models.get(registry.BASELINE), recommend_model(collection)
    if not (vanilla and recommendation):
        return None
    baseline, scores = vanilla.scores, collection.models[recommendation.method].scores
    rows = np.flatnonzero(scores.is_correct & ~baseline.is_correct)
    gains = (scores.probabilities - baseline.probabilities)[rows, baseline.labels[rows]]
    return int(rows[gains.argmax()]) if len(rows) else None


@cache
def _read_portrait(is_cropped: bool) -> bytes:
    """Return the encoded sample portrait, cropped to the face if `is_cropped`."""
    if not is_cropped:
        return PORTRAIT_PATH.read_bytes()
    with Image.open(PORTRAIT_PATH) as portrait:
        return _encode_png(portrait.crop(_PORTRAIT_FACE_BOX))


def _encode_png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()
