"""Detecting faces and aligning them as in CelebA.

An OpenCV Haar cascade proposes frames, with high recall. A linear probe on the backbone then
predicts each frame's face score and its offset to the face. scripts/fit_face_probe.py fits it.
"""

import math
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from trainer.encoders import dinov2, runtime
from trainer.encoders.frames import Frame, crop_frame, get_default_frame, is_prealigned

PROBE_FILE = Path(__file__).with_name("face_probe.safetensors")
PROBE_SIZE = 84

type Probe = dict[str, np.ndarray]

_MAX_SEARCH_SIZE = 640
_MAX_PROPOSALS = 48
_FRAME_TO_BOX_RATIO = 1.6
_RETRY_ANGLES = (30, -30)
# The probe scores faces near 1 and non-faces near 0.
_MIN_PROPOSAL_SCORE, _MIN_PREALIGNED_SCORE, _MIN_FACE_SCORE = 0.3, 0.5, 0.65
# The largest offset (right, down, log zoom, rotation) at which a frame counts as aligned.
_MAX_ALIGNED_OFFSET = np.array([0.08, 0.08, 0.2, 0.3])

_thread_local = threading.local()


def find_faces(image: Image.Image, probe: Probe | None = None) -> list[Frame]:
    """Return the frames of the faces in `image`, largest first. `probe` overrides `PROBE_FILE`."""
    probe = probe or _load_probe()
    default = get_default_frame(image)
    if is_prealigned(image) and _passes_strict_cascade(image):
        return [default]
    ((score, *offset),) = _score_frames(image, [default], probe)
    if is_prealigned(image) and score > _MIN_PREALIGNED_SCORE:
        return [default]
    fills_image = default.side_length > 0.7 * max(image.size)
    if score > _MIN_FACE_SCORE and fills_image and all(np.abs(offset) < _MAX_ALIGNED_OFFSET):
        return [default]

    thumbnail = image.convert("L")
    thumbnail.thumbnail((_MAX_SEARCH_SIZE, _MAX_SEARCH_SIZE))
    scale = image.width / thumbnail.width
    faces = _refine_frames(image, _propose_frames(thumbnail, scale, 0), probe)
    if not faces:
        rotated = [
            frame for angle in _RETRY_ANGLES for frame in _propose_frames(thumbnail, scale, angle)
        ]
        faces = _refine_frames(image, [*rotated, default, default.scale(0.6)], probe)
    if not faces and is_prealigned(image):  # Some of CelebA's crops are too tight.
        ((score, *_),) = _score_frames(image, [default.scale(1.25)], probe)
    if not faces and score > _MIN_FACE_SCORE:
        return [default]
    return sorted(faces, key=lambda frame: -frame.side_length)


def _passes_strict_cascade(crop: Image.Image) -> bool:
    """Return whether a high-precision cascade finds a large face in `crop`: a fast first test."""
    pixels = np.asarray(crop.convert("L").reduce(3))
    min_size = (pixels.shape[1] * 2 // 5,) * 2
    return len(_get_cascade().detectMultiScale(pixels, 1.15, minNeighbors=7, minSize=min_size)) > 0


def _propose_frames(thumbnail: Image.Image, scale: float, angle: int) -> list[Frame]:
    """Return candidate frames, largest first, from `thumbnail` rotated by `angle` degrees.

    They are in the coordinates of the original image, which is `scale` times as large.
    """
    pixels = np.asarray(thumbnail.rotate(angle, Image.Resampling.BILINEAR))
    boxes = _get_cascade().detectMultiScale(pixels, scaleFactor=1.15, minNeighbors=1)
    boxes = sorted(map(tuple, boxes), key=lambda box: (-box[2], box[0], box[1]))
    width, height = thumbnail.size
    center = Frame(width / 2 * scale, height / 2 * scale, scale, math.radians(angle))
    return [
        center.apply_offset(
            x + (size - width) / 2, y + (size - height) / 2, math.log(size * _FRAME_TO_BOX_RATIO), 0
        )
        for x, y, size, _ in boxes[:_MAX_PROPOSALS]
    ]


def _refine_frames(image: Image.Image, frames: list[Frame], probe: Probe) -> list[Frame]:
    """Align `frames` in two steps, each with a score threshold and non-maximum suppression."""
    for threshold in (_MIN_PROPOSAL_SCORE, _MIN_FACE_SCORE):
        scored = zip(_score_frames(image, frames, probe), frames, strict=True)
        frames = []
        for (score, *offset), frame in sorted(scored, key=lambda pair: -pair[0][0]):
            aligned = frame.apply_offset(*offset)
            if score > threshold and not any(_is_same_face(aligned, other) for other in frames):
                frames.append(aligned)
    return frames


def _is_same_face(first: Frame, second: Frame) -> bool:
    return math.dist(first[:2], second[:2]) < 0.3 * max(first.side_length, second.side_length)


def _score_frames(image: Image.Image, frames: list[Frame], probe: Probe) -> list[list[float]]:
    """Return a row for each of `frames`: its face score, then its offset to the face."""
    if not frames:
        return []
    crops = np.stack([crop_frame(image, frame, PROBE_SIZE) for frame in frames])
    embeddings = runtime.encode_with_graph(dinov2.prepare_graph(), crops)
    return (embeddings @ probe["weight"] + probe["bias"]).tolist()


@cache
def _load_probe() -> Probe:
    return load_file(PROBE_FILE)


def _get_cascade() -> Any:
    import cv2.data

    if not hasattr(_thread_local, "cascade"):  # CascadeClassifier is not thread-safe.
        path = Path(cv2.data.haarcascades, "haarcascade_frontalface_alt2.xml")
        # Read from memory, since OpenCV on Windows cannot open a non-ASCII path.
        flags = cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY
        storage = cv2.FileStorage(path.read_text(encoding="utf-8"), flags)
        _thread_local.cascade = cv2.CascadeClassifier()
        _thread_local.cascade.read(storage.getFirstTopLevelNode())
    return _thread_local.cascade
