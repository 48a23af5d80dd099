"""`Frame`, a square and possibly rotated region of an image, and cropping to it."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

CELEBA_SIZE = (178, 218)


class Frame(NamedTuple):
    """A square with its center at (`x`, `y`) pixels, rotated clockwise by `angle` radians."""

    x: float
    y: float
    side_length: float
    angle: float = 0

    def scale(self, factor: float) -> Frame:
        return self._replace(side_length=factor * self.side_length)

    def apply_offset(self, right: float, down: float, log_zoom: float, rotation: float) -> Frame:
        """Return a moved frame. `right` and `down` are side lengths along this frame's axes."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        return Frame(
            self.x + self.side_length * (right * cos - down * sin),
            self.y + self.side_length * (right * sin + down * cos),
            self.side_length * math.exp(log_zoom),
            self.angle + rotation,
        )

    def compute_offset(self, other: Frame) -> tuple[float, float, float, float]:
        """Return the arguments for which `apply_offset` returns `other`."""
        cos, sin = math.cos(self.angle), math.sin(self.angle)
        x, y = (other.x - self.x) / self.side_length, (other.y - self.y) / self.side_length
        log_zoom = math.log(other.side_length / self.side_length)
        return x * cos + y * sin, y * cos - x * sin, log_zoom, other.angle - self.angle


def is_prealigned(image: Image.Image) -> bool:
    """Return whether `image` has CelebA's size. Training then skips face detection."""
    return image.size == CELEBA_SIZE


def get_default_frame(image: Image.Image) -> Frame:
    """Return CelebA's face frame if `image` has its aspect ratio, and else the central square."""
    width, height = image.size
    if abs(width / height - CELEBA_SIZE[0] / CELEBA_SIZE[1]) < 0.01:
        scale = width / CELEBA_SIZE[0]
        return Frame(89 * scale, 118 * scale, 160 * scale)
    return Frame(width / 2, height / 2, min(width, height))


def crop_frame(image: Image.Image, frame: Frame, size: int) -> np.ndarray:
    """Return the pixels of `image` within `frame`, resized to `size`×`size`."""
    half = frame.side_length / 2
    box = (frame.x - half, frame.y - half, frame.x + half, frame.y + half)
    if frame.angle or min(box) < 0 or box[2] > image.width or box[3] > image.height:
        image = _warp_to_frame(image, frame)
        box = (0, 0, *image.size)
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))


def _warp_to_frame(image: Image.Image, frame: Frame) -> Image.Image:
    """Return `frame` upright, at the scale of `image`. Borders are replicated, as in CelebA."""
    import cv2

    size = max(round(frame.side_length), 1)
    cos, sin = math.cos(frame.angle), math.sin(frame.angle)
    rotation = np.array([[cos, -sin], [sin, cos]]) * frame.side_length / size
    offset = np.array([frame.x, frame.y]) - 0.5 - rotation @ np.full(2, (size - 1) / 2)
    pixels = cv2.warpAffine(
        np.asarray(image),
        np.column_stack([rotation, offset]),
        (size, size),
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return Image.fromarray(pixels)
