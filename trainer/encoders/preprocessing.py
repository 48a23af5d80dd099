"""Converting an image file's bytes to a model's input pixels, for both training and serving."""

import re
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator

from trainer.data.imaging import image_io
from trainer.data.imaging.bit_depth import ValueRange
from trainer.data.source import Framing
from trainer.encoders import faces, frames, runtime
from trainer.utils.errors import EvenhandError
from trainer.utils.limits import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from trainer.utils.source_hash import hash_source

Normalisation = Literal["imagenet", "0..1", "-1..1", "0..255"]

DEFAULT_SIZES = {"whole": 210, "face": 126}
# ImageNet's mean colour, which the backbone's normalisation maps to zero.
PADDING = (124, 116, 104)
# The mean and the standard deviation, for pixels from 0 to 1.
NORMALISATIONS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "0..1": ((0.0,), (1.0,)),
    "-1..1": ((0.5,), (0.5,)),
    "0..255": ((0.0,), (1 / 255,)),
}
_DTYPES = {
    "tensor(uint8)": np.uint8,
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
}
# Large enough to keep a small face in a photo sharp.
_FACE_DECODE_SIZE = 720


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True)

    framing: Framing
    size: int = Field(ge=MIN_IMAGE_SIZE, le=MAX_IMAGE_SIZE)
    value_range: tuple[FiniteFloat, FiniteFloat] | None = None
    """Black and white for images of over 8 bits. With None, each such image is scaled alone."""

    @field_validator("value_range")
    @classmethod
    def _validate_range(cls, value_range: ValueRange | None) -> ValueRange | None:
        if value_range and value_range[0] >= value_range[1]:
            raise EvenhandError(f"value_range must be (black, white), ascending: {value_range}.")
        return value_range

    @property
    def cache_key(self) -> str:
        """A key that changes whenever the same file would give different pixels."""
        patterns = ["encoders/preprocessing.py"]
        if self.framing == "face":
            patterns += ["encoders/face*", "encoders/frames.py"]
        options = "-".join(map(str, (self.framing, self.size, *(self.value_range or ()))))
        return f"{image_io.SOURCE_HASH}/{hash_source(*patterns)}/{options}"

    def load(self, content: bytes) -> Image.Image:
        """Decode `content` at the resolution that `framing` and `size` require."""
        decode_size = _FACE_DECODE_SIZE if self.framing == "face" else 2 * self.size
        return image_io.load_image(content, decode_size, self.value_range)

    def extract_crops(self, content: bytes) -> list[np.ndarray]:
        """Return the crops of `content` for serving: the whole image, or any faces by size."""
        image = self.load(content)
        if self.framing == "whole":
            return [pad_to_square(image, self.size)]
        return [frames.crop_frame(image, frame, self.size) for frame in faces.find_faces(image)]

    def crop_image(self, image: Image.Image) -> np.ndarray:
        """Return the training crop of `image`, which is its center if a face is not detected.

        Metrics exclude such images; see `extraction.find_images_without_face`.
        """
        if self.framing == "whole":
            return pad_to_square(image, self.size)
        return frames.crop_frame(image, self._find_training_frame(image), self.size)

    def map_box_to_image(self, image: Image.Image, box: np.ndarray) -> np.ndarray:
        """Map `box` from the training crop of `image` to `image`.

        Both boxes are (left, top, right, bottom), as fractions.
        """
        frame = self._find_training_frame(image)
        edges = box.astype(float) - 0.5
        corners = [frame.apply_offset(x, y, 0, 0)[:2] for x in edges[::2] for y in edges[1::2]]
        bounds = np.array([np.min(corners, axis=0), np.max(corners, axis=0)])
        return (bounds / image.size).ravel().clip(0, 1)

    def _find_training_frame(self, image: Image.Image) -> frames.Frame:
        if self.framing == "whole":
            return frames.Frame(image.width / 2, image.height / 2, max(image.size))
        face_frames = [] if frames.is_prealigned(image) else faces.find_faces(image)
        return face_frames[0] if face_frames else frames.get_default_frame(image)


class InputShape(NamedTuple):
    """The image input of an external ONNX model. None is a dynamic dimension."""

    name: str
    type: type
    batch: int | None
    channels: int
    channels_first: bool
    height: int | None
    width: int | None

    @classmethod
    def from_session(cls, session: runtime.Session) -> InputShape:
        image, *other_inputs = session.get_inputs()
        shape = [dim if isinstance(dim, int) and dim > 0 else None for dim in image.shape]
        axis = _find_channel_axis(image.shape, shape) if len(shape) == 4 else None
        if other_inputs or not axis or image.type not in _DTYPES:
            raise EvenhandError(
                "The model must take one input: a batch of images with 1 or 3 channels, as "
                f"uint8 or float. It takes {image.type} {image.shape}."
            )
        channels_first = axis == 1
        channels, height, width = shape[1:] if channels_first else (shape[3], *shape[1:3])
        dtype = _DTYPES[image.type]
        return cls(image.name, dtype, shape[0], channels or 3, channels_first, height, width)


def _find_channel_axis(dimensions: list[object], shape: list[int | None]) -> int | None:
    """Return 1 or 3 for a batch of images. `shape` has None for each symbolic of `dimensions`."""
    fixed = [axis for axis in (1, 3) if shape[axis] in (1, 3)]
    symbolic = [axis for axis in (1, 3) if shape[axis] is None]
    named = [axis for axis in symbolic if re.search(r"(?i)chan|^c$", str(dimensions[axis]))]
    return next(iter(fixed + named + symbolic), None)


def pad_to_square(image: Image.Image, size: int) -> np.ndarray:
    """Resize `image` to fit `size`×`size` at its aspect ratio, and pad it with `PADDING`."""
    width, height = (max(round(length * size / max(image.size)), 1) for length in image.size)
    square = Image.new("RGB", (size, size), PADDING)
    resized = image.resize((width, height), Image.Resampling.BICUBIC)
    square.paste(resized, ((size - width) // 2, (size - height) // 2))
    return np.asarray(square)
