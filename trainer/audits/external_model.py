"""The predictors of models that Evenhand did not train, and that it runs on images."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from scipy.special import softmax

from trainer.audits.predictor import Predictor, Transform, get_output_counts
from trainer.data.dataset import Dataset
from trainer.data.imaging import image_io
from trainer.encoders.extraction import read_unchanged
from trainer.metrics.groups import Attribute
from trainer.utils.errors import EvenhandError
from trainer.utils.limits import MAX_IMAGE_SIZE
from trainer.utils.option_names import format_option

_CHUNK_SIZE = 1024
_FULL_RESOLUTION = 2**30
# An image is decoded at this multiple of the model's input size, or more.
DECODE_FACTOR = 3
# The mean difference between two inputs that show the same, relative to their standard deviation.
_MAX_RESAMPLING_ERROR = 0.1


class ExternalPredictor(Predictor):
    """A subclass preprocesses one image, and scores a batch of the results."""

    batch_size = 16
    _outputs_logits = False
    _decode_size: int | None = None

    @abstractmethod
    def preprocess_image(self, image: Image.Image) -> Any:
        """Return the model's input for `image`. It is called on several threads."""

    @abstractmethod
    def score_batch(self, inputs: Sequence[Any], classes: Attribute) -> np.ndarray:
        """Return a row of logits or probabilities, or a class index, for each of `inputs`."""

    def load_image(self, dataset: Dataset, index: int) -> Image.Image:
        if self.crops_faces:
            return super().load_image(dataset, index)
        content = read_unchanged(dataset.paths[index], dataset.digests[index])
        self._decode_size = self._decode_size or self._find_decode_size(dataset)
        return image_io.load_image(content, self._decode_size, dataset.value_range)

    def _find_decode_size(self, dataset: Dataset) -> int:
        """Return a reduced size if `preprocess_image` gives the same input at any resolution.

        Large photos then decode faster, and a transform has the effect that the search measured.
        """
        content = read_unchanged(dataset.paths[0], dataset.digests[0])
        image = image_io.load_image(content, MAX_IMAGE_SIZE, dataset.value_range)
        first, second = (
            np.asarray(self.preprocess_image(item), np.float32)
            for item in (image, ImageOps.scale(image, 2))
        )
        if first.shape != second.shape:
            return _FULL_RESOLUTION
        is_invariant = np.abs(first - second).mean() < _MAX_RESAMPLING_ERROR * first.std()
        return DECODE_FACTOR * max(first.shape) if is_invariant else _FULL_RESOLUTION

    def compute_outputs(
        self, dataset: Dataset, indices: np.ndarray, transform: Transform | None
    ) -> Iterator[np.ndarray]:
        classes = self.get_classes(dataset.target)
        inputs = self.load_inputs(dataset, indices, transform, self.preprocess_image)
        batches = (self.score_batch(batch, classes) for batch in batched(inputs, self.batch_size))
        # A few logits can lie in [0, 1] by chance, so the output type is inferred from many.
        for chunk in batched(batches, max(_CHUNK_SIZE // self.batch_size, 1)):
            scores = np.concatenate(chunk)
            if not np.isfinite(scores).all():
                raise EvenhandError("The model's scores are not finite. Check the normalisation.")
            if scores.ndim == 1:
                if self.threshold is not None:
                    raise EvenhandError(
                        "A threshold needs scores, and the model outputs only classes."
                    )
                yield scores
                continue
            self._outputs_logits |= has_logits(scores)
            yield convert_to_probabilities(scores, self._outputs_logits)


class CallablePredictor(ExternalPredictor):
    """Calls a function that maps a list of PIL images to their scores."""

    def __init__(
        self, function: Callable[[list[Image.Image]], Any], class_names: Sequence[str]
    ) -> None:
        self.function, self.class_names = function, class_names

    def preprocess_image(self, image: Image.Image) -> Image.Image:
        return image

    def score_batch(self, inputs: Sequence[Image.Image], classes: Attribute) -> np.ndarray:
        return convert_scores(self.function(list(inputs)), len(inputs), classes)


def get_logits(output: Any) -> Any:
    """Return the class scores in `output`, which may be a transformers output or a dict."""
    return output.get("logits", output) if isinstance(output, Mapping) else output


def convert_scores(output: Any, row_count: int, classes: Attribute) -> np.ndarray:
    """Return the tensor or array-like `output` as `row_count` rows of scores for `classes`."""
    scores, class_count = get_logits(output), len(classes.values)
    if hasattr(scores, "detach"):
        scores = scores.detach().float().cpu()
    try:
        scores = np.asarray(scores, np.float32)
    except (TypeError, ValueError) as error:
        raise EvenhandError(
            f"The model's output is a {type(output).__name__}. It must be an array or a tensor "
            "with a row of class scores per image."
        ) from error
    if scores.shape[:1] != (row_count,):
        raise EvenhandError(f"The scores of {row_count} images have the shape {scores.shape}.")
    scores = scores.reshape(row_count, -1)
    if scores.shape[1] not in get_output_counts(class_count):
        raise EvenhandError(
            f"The model gives {scores.shape[1]} scores for {class_count} classes. "
            f"List all of its classes in order ({format_option('classes')})."
        )
    return scores


def has_logits(scores: np.ndarray) -> bool:
    return bool(scores.min() < 0 or scores.max() > 1)


def convert_to_probabilities(scores: np.ndarray, is_logit: bool) -> np.ndarray:
    """Return normalised rows for `scores`. A single column is for the second of two classes."""
    if scores.shape[1] == 1:
        scores = np.hstack([0 * scores if is_logit else 1 - scores, scores])
    is_normalised = not is_logit and np.allclose(scores.sum(axis=1), 1, 1e-2)
    return scores if is_normalised else softmax(scores, axis=1)
