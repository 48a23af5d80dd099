"""Fit the face detector's probe: python scripts/fit_face_probe.py FAIRFACE_DIRECTORY

Faces come from FairFace (Kärkkäinen and Joo 2021, CC BY 4.0) at padding 1.25, whose alignment
gives the ground-truth frame. Non-faces come from scikit-image's sample images. Unlike CelebA,
neither restricts the use of a user's models. It needs the `benchmarks` extra.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
from PIL import Image, ImageEnhance
from safetensors.numpy import save_file
from tqdm import tqdm

from trainer.encoders import dinov2, runtime
from trainer.encoders.faces import PROBE_FILE, PROBE_SIZE, Probe
from trainer.encoders.frames import Frame, crop_frame

# The frame that maps FairFace's eye positions to CelebA's, in image widths.
FACE = Frame(0.497, 0.43, 0.665)
NON_FACE_IMAGES = (
    *("brick", "chelsea", "chelsea", "clock", "coffee", "coins", "colorwheel", "grass", "gravel"),
    *("horse", "hubble_deep_field", "logo", "moon", "page", "retina", "rocket", "rocket", "text"),
)
FACE_VIEW_COUNT, PERIPHERY_VIEW_COUNT, OBJECT_VIEW_COUNT = 80, 10, 70

# A crop, and its offset to the face, which is empty if it shows no face.
type View = tuple[np.ndarray, tuple[float, ...]]


class Views(NamedTuple):
    """The probe's training data. Each array has the shape (images, views, values)."""

    faces: np.ndarray
    moves: np.ndarray
    """The target offsets for the embeddings in `faces`."""
    parts: np.ndarray
    """The embeddings of `sample_periphery_view`."""
    objects: np.ndarray


def sample_face_view(image: Image.Image, rng: np.random.Generator) -> View:
    """Return a randomly misaligned crop of the face in `image`, and the offset that aligns it."""
    face = Frame(*(image.width * value for value in FACE[:3]))
    if rng.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        face = face._replace(x=image.width - face.x)
    if rng.random() < 0.25:  # A tight crop, as in UTKFace.
        half = face.side_length * rng.uniform(0.28, 0.5)
        left, top = round(face.x - half), round(face.y + 0.06 * face.side_length - half)
        image = image.crop((left, top, left + round(2 * half), top + round(2 * half)))
        face = face._replace(x=face.x - left, y=face.y - top)
    magnitude = rng.choice([0.4, 1.0])
    frame = face.apply_offset(*(magnitude * rng.uniform(-1, 1, 4) * (0.18, 0.18, 0.65, 0.65)))
    return crop_and_augment(image, frame, rng), frame.compute_offset(face)


def sample_periphery_view(image: Image.Image, rng: np.random.Generator) -> View:
    """Return a hard negative from above or below the face in `image`: hair, a hat or a collar."""
    face = Frame(*(image.width * value for value in FACE[:3]))
    down = rng.choice([-0.42, 0.62])
    frame = face.apply_offset(rng.uniform(-0.3, 0.3), down, rng.uniform(-1.4, -0.7), 0)
    return crop_and_augment(image, frame, rng), ()


def sample_object_view(image: Image.Image, rng: np.random.Generator) -> View:
    x, y = rng.uniform(0.2, 0.8, 2) * image.size
    side_length = min(image.size) * math.exp(rng.uniform(-2.5, 0.4))
    return crop_and_augment(image, Frame(x, y, side_length, rng.uniform(-0.6, 0.6)), rng), ()


def crop_and_augment(image: Image.Image, frame: Frame, rng: np.random.Generator) -> np.ndarray:
    """Crop `image` to `frame`, with random resolution, saturation and brightness."""
    crop = Image.fromarray(crop_frame(image, frame, PROBE_SIZE))
    if rng.random() < 0.3:
        size = int(rng.integers(32, PROBE_SIZE))
        crop = crop.resize((size, size)).resize(crop.size)
    crop = ImageEnhance.Color(crop).enhance(0 if rng.random() < 0.12 else rng.uniform(0.7, 1.3))
    return np.asarray(ImageEnhance.Brightness(crop).enhance(rng.uniform(0.6, 1.3)))


def embed_views(
    images: Sequence[Image.Image], sample_view: Callable[..., View], view_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the embeddings and offsets of `view_count` views of each of `images`."""
    rng = np.random.default_rng(0)
    embeddings, offsets = [], []
    for image in tqdm(images, desc=sample_view.__name__):
        crops, targets = zip(*(sample_view(image, rng) for _ in range(view_count)), strict=True)
        embeddings.append(runtime.encode_with_graph(dinov2.prepare_graph(), np.stack(crops)))
        offsets.append(targets)
    return np.array(embeddings), np.array(offsets)


def embed_training_views(paths: Sequence[Path]) -> Views:
    """Embed random views of the FairFace images at `paths`, and of images without faces."""
    portraits = [Image.open(path).convert("RGB") for path in paths]
    arrays = [getattr(skimage.data, name)() for name in NON_FACE_IMAGES]
    arrays += skimage.data.stereo_motorcycle()[:2]
    arrays.append(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8))
    objects = [Image.fromarray(array).convert("RGB") for array in arrays]
    return Views(
        *embed_views(portraits, sample_face_view, FACE_VIEW_COUNT),
        embed_views(portraits, sample_periphery_view, PERIPHERY_VIEW_COUNT)[0],
        embed_views(objects, sample_object_view, OBJECT_VIEW_COUNT)[0],
    )


def fit_ridge(inputs: np.ndarray, targets: np.ndarray, alpha: float) -> tuple[np.ndarray, ...]:
    """Return the weight and the bias. `alpha` is relative to the mean variance of `inputs`."""
    mean = inputs.mean(axis=0)
    centered = inputs - mean
    covariance = centered.T @ centered / len(inputs)
    penalty = alpha * covariance.diagonal().mean() * np.eye(len(mean))
    weight = np.linalg.solve(covariance + penalty, centered.T @ targets / len(inputs))
    return weight, targets.mean(axis=0) - mean @ weight


def fit(views: Views) -> Probe:
    """Fit a probe to `views`. Its outputs are the face score and then the four offsets."""
    faces, offsets, peripheries, objects = (array.reshape(-1, array.shape[-1]) for array in views)
    is_face = np.repeat([1.0, 0.0], [len(faces), len(peripheries) + len(objects)])[:, None]
    score_fit = fit_ridge(np.concatenate([faces, peripheries, objects]), is_face, alpha=3)
    offset_fit = fit_ridge(faces, offsets, alpha=0.3)
    weight, bias = map(np.hstack, zip(score_fit, offset_fit, strict=True))
    return {"weight": np.ascontiguousarray(weight, np.float32), "bias": bias.astype(np.float32)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fairface", type=Path)
    views = embed_training_views(sorted(parser.parse_args().fairface.glob("*.jpg")))
    credit = "Fitted on FairFace (Karkkainen and Joo 2021), CC BY 4.0"
    save_file(fit(views), PROBE_FILE, metadata={"credit": credit})
