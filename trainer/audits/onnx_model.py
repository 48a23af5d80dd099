"""The predictor of an ONNX classifier, with the preprocessing that it was trained with.

The model takes one batch of images, as uint8 or floats, with 1 or 3 channels first or last. A model
that is uploaded in the browser must have its weights inside the file.
"""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.audits import ground_truth, onnx_metadata, onnx_outputs
from trainer.audits.external_model import DECODE_FACTOR, ExternalPredictor
from trainer.audits.input_format import InputFormat
from trainer.data.dataset import Dataset
from trainer.data.duplicates.training_index import TrainingIndex
from trainer.data.imaging import image_io
from trainer.data.imaging.bit_depth import ValueRange
from trainer.data.source import Framing
from trainer.data.tables.attributes import find_value_index
from trainer.encoders import runtime
from trainer.encoders.extraction import read_unchanged
from trainer.encoders.preprocessing import (
    InputShape,
    Preprocessing,
)
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.models.card import CARD_PROPERTY, THRESHOLD_PROPERTY
from trainer.models.inferred_groups import InferredGroups
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option
from trainer.utils.text import format_names

_BLANK_SIZE = 256
# An export does not name its findings, nor list their images.
_REDACTED_FINDING = Attribute(name="the search's findings", values=(), names=())


class OnnxPredictor(ExternalPredictor):
    def __init__(
        self,
        model: Path | bytes,
        input_format: InputFormat,
        class_names: Sequence[str] = (),
        preprocess: Callable[[Image.Image], Any] | None = None,
    ) -> None:
        """The metadata of `model` supplies defaults for `input_format` and `class_names`.

        `preprocess` maps an image to the model's input, unless `input_format` has a `resize`.
        """
        self.model, self.session = model, _open_session(model)
        self.input = InputShape.from_session(self.session)
        self.class_names, self.resize = class_names, input_format.resize
        properties = self.session.get_modelmeta().custom_metadata_map
        requested_bgr = input_format.bgr if "bgr" in input_format.model_fields_set else None
        self.is_bgr = onnx_metadata.resolve_bgr(properties, requested_bgr)
        self._stored_classes = onnx_metadata.read_class_names(properties)
        self._value_range: ValueRange | None = None
        self.is_export = CARD_PROPERTY in properties
        self._read_export(properties)
        onnx_metadata.require_same_order(class_names, self._stored_classes)
        self.batch_size = self.input.batch or runtime.get_batch_size(self.session)
        self._preprocess = None if self.resize else preprocess
        self.scaling: tuple[np.ndarray, np.ndarray] | None = None
        if self._preprocess:
            self.size, self.is_bgr = (_BLANK_SIZE, _BLANK_SIZE), False
        else:
            self._resolve_input(input_format)
        self._stored_classes = self._stored_classes or self._read_map_classes()
        self._has_requested_classes = bool(class_names)
        self.class_names = class_names or self._stored_classes

    def open_variant(self, model: bytes) -> OnnxPredictor:
        """Return a predictor of `model`, which has the same input and classes as this one."""
        variant = copy(self)
        variant.model, variant.session = model, _open_session(model)
        return variant

    def _resolve_input(self, input_format: InputFormat) -> None:
        """Set the size, framing and scaling, from `input_format` and the model's input shape."""
        if not self.resize:
            option = format_option("resize")
            raise EvenhandError(f"Say how images are resized ({option}): stretch, crop, pad, face.")
        self.input_format = input_format.model_copy(update={"resize": self.resize})
        size, height, width = input_format.size, self.input.height, self.input.width
        if size and {height, width} - {None, size}:
            raise EvenhandError(f"The model takes {width}×{height} images, not {size}.")
        self.size = (width or size or 0, height or size or 0)
        if not all(self.size):
            option = format_option("size")
            raise EvenhandError(f"The model takes any size. Give its training size ({option}).")
        if self.resize in ("pad", "face"):
            if len(set(self.size)) > 1 or self.size[0] < 16:
                raise EvenhandError(f"{self.resize} needs a square of 16 px or more: {self.size}.")
            framing: Framing = "face" if self.resize == "face" else "whole"
            self.preprocessing = Preprocessing(
                framing=framing, size=self.size[0], value_range=self._value_range
            )
        self.scaling = self._resolve_scaling()

    def get_classes(self, target: Attribute) -> Attribute:
        """Return `target` in the model's order. Classes 0, 1, 2… need not match its own names."""
        indices = [find_value_index(target, name) for name in self.class_names]
        is_unmatched = set(indices) == {UNKNOWN} and len(indices) == len(target.values)
        if is_unmatched and not self._has_requested_classes and not self.is_export:
            if ground_truth.has_evident_order(target):
                return target
            raise EvenhandError(
                f"The model's metadata names its classes {format_names(self.class_names, 20)}. "
                f"List the data's classes in that order ({format_option('classes')})."
            )
        return super().get_classes(target)

    def _read_export(self, properties: Mapping[str, str]) -> None:
        """Read the threshold, classes, framing and training index of an Evenhand export."""
        self.threshold = json.loads(properties.get(THRESHOLD_PROPERTY, "null"))
        card = json.loads(properties.get(CARD_PROPERTY, "null"))
        if not card:
            return
        from trainer.models.export import TRAINING_HASHES_PROPERTY  # Imports onnx, which is slow.

        self._stored_classes = tuple(card["target"]["values"])
        self._value_range = card["preprocessing"].get("value_range")
        is_face_model = card["preprocessing"]["framing"] == "face"
        self.resize = self.resize or ("face" if is_face_model else "pad")
        if TRAINING_HASHES_PROPERTY not in properties:  # An export of release 0.4.0 or earlier.
            return
        pixel_hashes = np.frombuffer(base64.b64decode(properties[TRAINING_HASHES_PROPERTY]), "<u8")
        self.training_index = TrainingIndex(pixel_hashes)
        has_findings = "groups" not in card["metrics"]
        if not card["biases"] and (has_findings or card["metrics"]["worst_group"] is not None):
            attributes = (_REDACTED_FINDING,) if has_findings else ()
            no_counts = np.zeros(len(self._stored_classes))
            no_values = np.empty((0, len(attributes)), int)
            self.inferred_groups = InferredGroups(attributes, no_counts, np.empty(0), no_values)

    def load_image(self, dataset: Dataset, index: int) -> Image.Image:
        if self.crops_faces or self._preprocess:
            return super().load_image(dataset, index)
        content = read_unchanged(dataset.paths[index], dataset.digests[index])
        value_range = self._value_range if self.is_export else dataset.value_range
        if self.preprocessing:
            return self.preprocessing.model_copy(update={"value_range": value_range}).load(content)
        return image_io.load_image(content, DECODE_FACTOR * max(self.size), value_range)

    def score_batch(self, inputs: Sequence[np.ndarray], classes: Attribute) -> np.ndarray:
        row_count = self.input.batch or len(inputs)
        outputs = onnx_outputs.extract_outputs(self.run_batch(inputs), row_count, classes)
        return outputs[: len(inputs)]

    def preprocess_image(self, image: Image.Image) -> np.ndarray:
        if self._preprocess:
            pixels = np.asarray(self._preprocess(image))
            return np.moveaxis(pixels, 0, -1) if self.input.channels_first else pixels
        image = self.input_format.resize_image(image, self.size)
        if self.input.channels == 1:
            image = image.convert("L")
        return np.atleast_3d(np.asarray(image))

    def run_batch(self, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
        """Return the model's outputs by name, for `inputs` padded to any fixed batch size."""
        padding = [inputs[-1]] * ((self.input.batch or 0) - len(inputs))
        batch = np.stack([*inputs, *padding])
        if self.scaling:
            batch = (batch / np.float32(255) - self.scaling[0]) / self.scaling[1]
        batch = batch[..., ::-1] if self.is_bgr else batch
        batch = batch.transpose(0, 3, 1, 2) if self.input.channels_first else batch
        batch = np.ascontiguousarray(batch, self.input.type)
        try:
            results = self.session.run(None, {self.input.name: batch})
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise EvenhandError(f"The model failed on these images: {error}") from error
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, results, strict=True))

    def _read_map_classes(self) -> tuple[str, ...]:
        """Return the keys of a ZipMap output, unless they are only the indices of the classes."""
        if not any("map" in output.type for output in self.session.get_outputs()):
            return ()
        keys = onnx_outputs.list_map_keys(
            self.run_batch([self.preprocess_image(Image.new("RGB", self.size))])
        )
        return () if keys == list(range(len(keys))) else tuple(map(str, keys))

    def _resolve_scaling(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the mean and std for pixels from 0 to 1, or None if the input is uint8."""
        stated = self.input_format
        if self.input.type != np.uint8:
            return stated.get_scaling(self.input.channels)
        if (stated.normalise or stated.mean or stated.std) and stated.normalise != "0..255":
            raise EvenhandError("The model takes raw uint8 pixels, so it needs no normalising.")
        return None


def _open_session(model: Path | bytes) -> runtime.Session:
    try:
        return runtime.open_session(model, prefer_cuda=True)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise EvenhandError(f"This is no ONNX model that can be run: {error}") from error
