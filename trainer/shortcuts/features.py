"""The per-image features from which detectors score attributes.

Each record holds what was fitted on the training images, so that it can be stored with a model and
applied to new images. See `attribute_classifier`.
"""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from trainer.encoders.extraction import extract_embeddings
from trainer.encoders.patches import KeyPatches, normalize_vectors
from trainer.shortcuts.column_values import parse_ordinal
from trainer.shortcuts.linear import encode_one_hot
from trainer.shortcuts.search_images import SearchImages
from trainer.shortcuts.subjects import SubjectSegmenter, find_content
from trainer.utils.arrays import Array, ArrayModel

_BATCH_SIZE = 500


class EmbeddingFeatures(ArrayModel):
    kind: Literal["embedding"] = "embedding"

    def compute(self, images: SearchImages) -> np.ndarray:
        return extract_embeddings(images.paths, images.digests, images.encoder, images.progress)


class StatisticFeatures(ArrayModel):
    """The image statistic at `column` of `STATISTICS`."""

    kind: Literal["statistic"] = "statistic"
    column: int

    def compute(self, images: SearchImages) -> np.ndarray:
        return images.statistics[:, [self.column]]


class BinnedStatisticFeatures(ArrayModel):
    """Indicators of an image statistic's bins. A value equal to an edge has its own bin."""

    kind: Literal["binned_statistic"] = "binned_statistic"
    column: int
    edges: Array

    def compute(self, images: SearchImages) -> np.ndarray:
        values = images.statistics[:, self.column].astype(np.float32)
        bins = self.edges.searchsorted(values, "left") + self.edges.searchsorted(values, "right")
        return encode_one_hot(bins, 2 * len(self.edges) + 1)


class CategoryFeatures(ArrayModel):
    """Indicators of the `categories` of the column `name`, and then of any other cell."""

    kind: Literal["category"] = "category"
    name: str
    categories: tuple[str, ...]

    def compute(self, images: SearchImages) -> np.ndarray:
        codes = {cell: code for code, cell in enumerate(self.categories)}
        values = [codes.get(cell, len(codes)) for cell in images.all_columns[self.name]]
        return encode_one_hot(np.array(values), len(codes) + 1)


class OrdinalFeatures(ArrayModel):
    """Indicators of a low, a high and a missing number or date in the column `name`."""

    kind: Literal["ordinal"] = "ordinal"
    name: str
    threshold: float

    def compute(self, images: SearchImages) -> np.ndarray:
        values = np.array([parse_ordinal(cell) for cell in images.all_columns[self.name]])
        return encode_one_hot(np.where(np.isnan(values), 2, values > self.threshold), 3)


class PatchMatchFeatures(ArrayModel):
    """Per row of `codes`, the highest cosine similarity of an image's centered key patches."""

    kind: Literal["patch_match"] = "patch_match"
    mean: Array
    codes: Array

    def compute(self, images: SearchImages) -> np.ndarray:
        batches = map(images.get_key_patches, _split_rows(images))
        return np.concatenate([self.compute_similarities(batch).max(axis=1) for batch in batches])

    def compute_similarities(self, patches: KeyPatches) -> np.ndarray:
        """Return the cosine similarities of `patches`, as image by key patch by code."""
        centered = normalize_vectors(patches.get_unit_vectors() - self.mean)
        return np.tensordot(centered, self.codes.T, 1)


class RegionFeatures(ArrayModel):
    """The mean of an image's key patches in the background, or in the subject if `is_subject`."""

    kind: Literal["region"] = "region"
    segmenter: SubjectSegmenter
    is_subject: bool = False

    def compute(self, images: SearchImages) -> np.ndarray:
        means = []
        for rows in _split_rows(images):
            patches = images.get_key_patches(rows)
            vectors = self.segmenter.normalize_patches(patches.features)
            weights = (self.segmenter.score_patches(patches.features) > 0) == self.is_subject
            weights &= find_content(patches.coordinates, images.aspect_ratios[rows])
            means.append(normalize_vectors((vectors * weights[..., None]).sum(axis=1)))
        return np.concatenate(means)


type FeatureExtractor = Annotated[
    EmbeddingFeatures
    | StatisticFeatures
    | BinnedStatisticFeatures
    | CategoryFeatures
    | OrdinalFeatures
    | PatchMatchFeatures
    | RegionFeatures,
    Field(discriminator="kind"),
]


def _split_rows(images: SearchImages) -> list[np.ndarray]:
    row_count = len(images.paths)
    return np.array_split(np.arange(row_count), math.ceil(row_count / _BATCH_SIZE))
