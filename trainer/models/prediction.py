"""Predictions for new images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.imaging.image_io import is_image_file, read_image_file
from trainer.data.source import ImageFile
from trainer.data.sources import listing
from trainer.encoders.preprocessing import Preprocessing
from trainer.metrics.groups import Attribute
from trainer.metrics.scores import predict_classes
from trainer.models.model import Model
from trainer.utils.errors import ImageError
from trainer.utils.parallel import map_with_prefetch
from trainer.utils.progress import SILENT, Progress

NO_FACE = "No face was found."


@dataclass(frozen=True)
class Swap:
    """The class probabilities under one proxy, which is given as a value per bias name."""

    proxy: dict[str, str]
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Prediction:
    label: str
    name: str
    probabilities: dict[str, float]
    threshold: float | None = None
    unfamiliar: bool = False
    """Whether the image is out of distribution, which makes the prediction unreliable."""


def predict_embeddings(
    model: Model, embeddings: np.ndarray, proxy: np.ndarray | None = None
) -> list[Prediction]:
    """Return a prediction per row of `embeddings`, under the saved threshold of `model`."""
    target, threshold = model.target, model.threshold
    probabilities = model.head.predict_probabilities(embeddings, proxy)
    classes, ood_flags = predict_classes(probabilities, threshold), model.is_ood(embeddings)
    return [
        Prediction(target.values[i], target.names[i], _to_dict(target, row), threshold, is_ood)
        for i, row, is_ood in zip(classes, probabilities, ood_flags.tolist(), strict=True)
    ]


def predict_embedding(
    model: Model, embedding: np.ndarray, proxy: np.ndarray | None = None
) -> Prediction:
    return predict_embeddings(model, embedding[None], proxy)[0]


def compute_swaps(
    model: Model, embedding: np.ndarray, biases: Sequence[Attribute] = ()
) -> list[Swap]:
    """Return the probabilities for `embedding` under every combination of bias values.

    `biases` defaults to `model.proxy_attributes`, which reads a file on every access.
    """
    biases = biases or model.proxy_attributes
    combinations = list(np.ndindex(*(len(bias.values) for bias in biases)))
    proxies = model.head.get_proxies(np.array(combinations))
    probabilities = model.head.predict_probabilities(embedding[None], proxies)
    return [
        Swap(
            {bias.name: bias.values[index] for bias, index in zip(biases, indices, strict=True)},
            _to_dict(model.target, row),
        )
        for indices, row in zip(combinations, probabilities, strict=True)
    ]


def predict_images(
    model: Model, inputs: Iterable[ImageFile], progress: Progress = SILENT
) -> Iterator[dict[str, Any]]:
    """Yield a record per image in `inputs`, in order. An unusable one has "path" and "error"."""
    paths = list(expand_directories(inputs, progress))
    preprocessing, biases = model.card.preprocessing, model.proxy_attributes
    progress.start_stage(f"Predicting on {model.prepare(progress)}", len(paths))

    def load_crops(path: ImageFile) -> list[np.ndarray] | str:
        """Return the crops of `path`, largest first, or an error message."""
        try:
            if isinstance(path, Path) and path.is_dir():
                return "The directory holds no images."
            return require_crops(read_image_file(path), preprocessing)
        except (ImageError, OSError) as error:
            return str(error)

    loaded = zip(paths, map_with_prefetch(load_crops, paths), strict=True)
    for batch in batched(loaded, model.feed_size):
        largest = [crops[0] for _, crops in batch if not isinstance(crops, str)]
        embeddings = model.encoder.encode(np.stack(largest)) if largest else np.empty((0, 0))
        predictions = predict_embeddings(model, embeddings) if largest else []
        results = zip(embeddings, predictions, strict=True)
        progress.advance(len(batch))
        for path, crops in batch:
            if isinstance(crops, str):
                yield {"path": str(path), "error": crops}
                continue
            embedding, prediction = next(results)
            record: dict[str, Any] = {"path": str(path)}
            record |= {name: value for name, value in vars(prediction).items() if value}
            if preprocessing.framing == "face":
                record["faces"] = len(crops)
            if biases:
                record["swaps"] = [vars(swap) for swap in compute_swaps(model, embedding, biases)]
            yield record


def expand_directories(inputs: Iterable[ImageFile], progress: Progress) -> Iterator[ImageFile]:
    """Yield `inputs`, with each directory replaced by its images if it has any."""
    for entry in inputs:
        if not (isinstance(entry, Path) and entry.is_dir()):
            yield entry
            continue
        paths = list(listing.walk_files(entry))
        images = list(filter(is_image_file, paths))
        if skipped_count := len(paths) - len(images):
            progress.log_info(
                f"Files in {entry} that are not images, and were passed over: {skipped_count}."
            )
        yield from images or [entry]


def require_crops(content: bytes, preprocessing: Preprocessing) -> list[np.ndarray]:
    """Return the crops of the image file `content`. Raise `ImageError` if it has none."""
    if crops := preprocessing.extract_crops(content):
        return crops
    raise ImageError(NO_FACE)


def _to_dict(target: Attribute, probabilities: np.ndarray) -> dict[str, float]:
    return dict(zip(target.values, probabilities.tolist(), strict=True))
