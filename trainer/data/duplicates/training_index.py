"""The hashes by which a model recognises its images in other data, without their file names."""

import zlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from trainer.data.duplicates.alignment import MIN_NORMALIZED_DETAIL, normalize_detail
from trainer.data.imaging import scanning
from trainer.data.imaging.image_io import LUMA
from trainer.metrics.scores import ArrayRecord
from trainer.utils import cache
from trainer.utils.source_hash import hash_source

if TYPE_CHECKING:
    from trainer.data.dataset import Dataset

SIGNATURE_BYTES = 32
# Of 256 bits. Unrelated signatures differ in about half.
_MAX_HAMMING_DISTANCE = 30
# A signature is compared with this many others per lookup key at most.
_MAX_BUCKET_SIZE = 256
_BATCH_SIZE = 4096


@dataclass(frozen=True)
class TrainingIndex(ArrayRecord):
    """The images that must stay out of a model's metrics, and the rows of its own splits."""

    pixel_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """Of the train and val images before any resampling, and of their known near-duplicates."""
    signatures: np.ndarray = field(default_factory=lambda: np.empty((0, SIGNATURE_BYTES), np.uint8))
    """Their perceptual hashes. Empty for card formats 1 to 3, shipped models and exports."""
    row_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """The pixel hash of each row that the model used. Empty for card formats 1 to 3."""
    row_splits: np.ndarray = field(default_factory=lambda: np.empty(0, "U5"))
    row_checksums: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint32))
    """From `compute_label_checksums`."""
    unsampled_count: np.ndarray = field(default_factory=lambda: np.array(0))
    """A scalar: the number of trailing rows that are outside the sample, if one was taken."""

    @classmethod
    def from_images(cls, dataset: Dataset) -> Self:
        """Index every image of `dataset`."""
        pixel_hashes = np.unique(dataset.pixel_hashes)
        if not dataset.may_have_duplicates:
            return cls(pixel_hashes)

        def compute() -> bytes:
            signatures = np.unique(_compute_signatures(dataset), axis=0)
            return signatures[signatures.any(axis=1)].tobytes()

        version = hash_source("data/duplicates/*.py", "data/imaging/*.py")
        key = scanning.compute_digest("".join(dataset.digests).encode())
        content = cache.get_or_compute(f"signatures-{version}", key, compute)
        return cls(pixel_hashes, np.frombuffer(content, np.uint8).reshape(-1, SIGNATURE_BYTES))

    def with_rows(self, dataset: Dataset) -> Self:
        """Return a copy that records the rows and splits of `dataset`, and its unsampled ones."""
        rows = dataset.concatenate(dataset.unsampled) if dataset.unsampled else dataset
        return replace(
            self,
            row_hashes=rows.pixel_hashes,
            row_splits=rows.splits,
            row_checksums=compute_label_checksums(rows),
            unsampled_count=np.array(len(rows) - len(dataset)),
        )

    def contains(self, dataset: Dataset) -> np.ndarray:
        """Return a mask of the images of `dataset` that are indexed, or are near-duplicates."""
        is_indexed = np.isin(dataset.pixel_hashes, self.pixel_hashes)
        # The model's test images have already passed the more exact pixel comparison.
        is_query = ~is_indexed & ~np.isin(dataset.pixel_hashes, self.row_hashes)
        if len(self.signatures) and is_query.any():
            for is_mirrored in (False, True):
                queries = _compute_signatures(dataset.take(is_query), is_mirrored)
                is_indexed[is_query] |= _match_signatures(queries, self.signatures)
        return is_indexed


def compute_label_checksums(dataset: Dataset) -> np.ndarray:
    """Return a CRC-32 per row of its class and of the bias labels that the source gives."""
    labels = np.column_stack([dataset.labels, dataset.source_bias_labels]).astype("<i8", order="C")
    return np.array([zlib.crc32(row.tobytes()) for row in labels], np.uint32)


def _compute_signatures(dataset: Dataset, is_mirrored: bool = False) -> np.ndarray:
    """Return the signs of 16×16 DCT coefficients of each thumbnail's normalized detail.

    Stored models hold these, so a change to them needs a new field. A flat image gets zeros.
    """
    import cv2

    signatures = np.zeros((len(dataset), SIGNATURE_BYTES), np.uint8)
    for start in range(0, len(dataset), _BATCH_SIZE):
        rows = np.arange(start, min(start + _BATCH_SIZE, len(dataset)))
        grey = scanning.load_thumbnails(dataset, rows) @ LUMA
        for index, thumbnail in enumerate(grey[:, :, ::-1] if is_mirrored else grey, start):
            detail = normalize_detail(thumbnail, sigma=1)
            if detail.std() > MIN_NORMALIZED_DETAIL:
                signatures[index] = np.packbits(cv2.dct(detail)[2:18, 2:18] > 0)
    return signatures


def _match_signatures(queries: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """Return which `queries` are near one of `signatures`, by multi-index hashing.

    The keys are the 16 rows and the 16 columns of a signature's bits. Only signatures that share
    a key are compared.
    """

    def compute_keys(packed: np.ndarray) -> np.ndarray:
        columns = np.unpackbits(packed, axis=1).reshape(-1, 16, 16).mT.reshape(len(packed), -1)
        return np.hstack([packed, np.packbits(columns, axis=1)]).view(np.uint16).T

    is_matched = np.zeros(len(queries), bool)
    for query_keys, keys in zip(compute_keys(queries), compute_keys(signatures), strict=True):
        order = np.argsort(keys, kind="stable")
        starts = np.searchsorted(keys[order], query_keys)
        ends = np.searchsorted(keys[order], query_keys, side="right")
        rows = np.flatnonzero(~is_matched)
        for offset in range(min((ends - starts).max(), _MAX_BUCKET_SIZE)):
            rows = rows[starts[rows] + offset < ends[rows]]
            differences = queries[rows] ^ signatures[order[starts[rows] + offset]]
            is_matched[rows] |= np.bitwise_count(differences).sum(axis=1) <= _MAX_HAMMING_DISTANCE
    return is_matched
