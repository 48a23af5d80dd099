"""Key patches: a diverse subset of an image's patch features, which includes small artifacts.

Storing all patches would take twenty times the space of the embedding, so only a sample of the
training images keeps them.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.metrics.groups import interleave_groups

KEY_PATCH_COUNT = 24

_MAPPED_IMAGE_COUNT = 200
_MAX_MAP_LENGTH = 21


@dataclass(frozen=True)
class KeyPatches:
    """The key patches of N images."""

    features: np.ndarray
    """N×KEY_PATCH_COUNT×D, as int8. The scale of each vector is arbitrary."""
    coordinates: np.ndarray
    """N×KEY_PATCH_COUNT×2: the (y, x) of each patch's center, as a fraction of the crop."""

    def get_unit_vectors(self) -> np.ndarray:
        return normalize_vectors(self.features.astype(np.float32))

    def to_bytes(self, row: int) -> bytes:
        return self.coordinates[row].astype(np.float16).tobytes() + self.features[row].tobytes()

    @classmethod
    def from_bytes(cls, records: list[bytes]) -> Self:
        """Deserialize `records`, which has one result of `to_bytes` per image."""
        table = np.frombuffer(b"".join(records), np.int8).reshape(len(records), -1)
        coordinate_bytes, features = np.split(table, [4 * KEY_PATCH_COUNT], axis=1)
        coordinates = coordinate_bytes.copy().view(np.float16).astype(np.float32)
        shape = (len(records), KEY_PATCH_COUNT, -1)
        return cls(features.reshape(shape), coordinates.reshape(shape))


def select_key_patches(patches: np.ndarray) -> KeyPatches:
    """Select from the N×H×W×D `patches` by farthest-point sampling on cosine similarity."""
    image_count, height, width, _ = patches.shape
    rows = np.arange(image_count)
    directions = normalize_vectors(patches.reshape(image_count, height * width, -1))
    similarities = directions @ directions.mT
    selected = [similarities.mean(axis=1).argmax(axis=1)]
    max_similarities = similarities[rows, selected[0]]
    while len(selected) < KEY_PATCH_COUNT:
        selected.append(max_similarities.argmin(axis=1))
        max_similarities = np.maximum(max_similarities, similarities[rows, selected[-1]])
    indices = np.column_stack(selected)
    coordinates = (np.stack(np.divmod(indices, width), axis=2) + 0.5) / (height, width)
    return KeyPatches(_quantize_vectors(directions[rows[:, None], indices]), coordinates)


def select_mapped_rows(labels: np.ndarray) -> np.ndarray:
    """Return a class-balanced sample of the rows of `labels`, for which all patches are kept."""
    return interleave_groups(labels)[:_MAPPED_IMAGE_COUNT]


def encode_patch_map(patches: np.ndarray) -> bytes:
    """Serialise one image's H×W×D `patches` as int8, sampled to a square grid of limited size."""
    length = min(*patches.shape[:2], _MAX_MAP_LENGTH)
    rows, columns = (
        ((np.arange(length) + 0.5) * n / length).astype(int) for n in patches.shape[:2]
    )
    return _quantize_vectors(patches[np.ix_(rows, columns)]).tobytes()


def decode_patch_map(record: bytes, width: int) -> np.ndarray:
    """Deserialise a result of `encode_patch_map`, whose vectors have `width` entries."""
    length = math.isqrt(len(record) // width)
    return np.frombuffer(record, np.int8).reshape(length, length, width)


def _quantize_vectors(vectors: np.ndarray) -> np.ndarray:
    scaled = vectors * 127 / (np.abs(vectors).max(axis=-1, keepdims=True) + 1e-9)
    return scaled.round().astype(np.int8)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)
