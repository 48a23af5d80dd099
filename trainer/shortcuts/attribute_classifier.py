"""The stored form of a finding, which assigns its attribute values to new images."""

from collections.abc import Sequence

import numpy as np

from trainer.encoders.base import BackboneCard
from trainer.encoders.preprocessing import Preprocessing
from trainer.shortcuts.detectors import Candidate, SearchData
from trainer.shortcuts.features import (
    CategoryFeatures,
    EmbeddingFeatures,
    FeatureExtractor,
    OrdinalFeatures,
    PatchMatchFeatures,
    RegionFeatures,
)
from trainer.shortcuts.linear import encode_one_hot
from trainer.shortcuts.search_images import SearchImages
from trainer.shortcuts.subjects import SubjectSegmenter
from trainer.utils.arrays import Array, ArrayModel

_MAX_ROW_COUNT = 10_000
_RIDGE_PENALTY = 1e-6


class AttributeClassifier(ArrayModel):
    """Scores each attribute value as a linear function of `features`, plus a class's offsets."""

    features: list[FeatureExtractor]
    weights: Array
    class_offsets: Array

    @property
    def needs_encoder(self) -> bool:
        encoded = EmbeddingFeatures | PatchMatchFeatures | RegionFeatures
        return any(isinstance(item, encoded) for item in self.features)

    def predict(self, images: SearchImages, labels: np.ndarray) -> np.ndarray | None:
        """Return the attribute value of each of `images`. None if they lack a needed column."""
        columns = [
            f.name for f in self.features if isinstance(f, CategoryFeatures | OrdinalFeatures)
        ]
        if any(name not in images.all_columns for name in columns):
            return None
        return self.compute_scores(images, labels).argmax(axis=1)

    def compute_scores(self, images: SearchImages, labels: np.ndarray) -> np.ndarray:
        """Return `Candidate.scores` for `images`, whose classes are `labels`."""
        inputs = np.hstack([item.compute(images) for item in self.features])
        return inputs @ self.weights + self.class_offsets[labels]


class AttributeClassifiers(ArrayModel):
    """A classifier per finding, with the encoder that the search used."""

    backbone: BackboneCard
    preprocessing: Preprocessing
    classifiers: list[AttributeClassifier]
    segmenter: SubjectSegmenter | None = None


def parse_classifiers(content: str) -> AttributeClassifiers | None:
    """Parse `Findings.classifiers_json`, which is empty if there is no finding."""
    return AttributeClassifiers.model_validate_json(content) if content else None


def fit_classifiers(
    data: SearchData, candidates: Sequence[Candidate]
) -> AttributeClassifiers | None:
    """Return a classifier for each of `candidates`, or None if `data` has no images."""
    if data.images is None:
        return None
    return AttributeClassifiers(
        backbone=data.images.encoder.card,
        preprocessing=data.images.encoder.preprocessing,
        classifiers=[_fit_classifier(data, candidate) for candidate in candidates],
        segmenter=data.subjects and data.subjects.segmenter,
    )


def _fit_classifier(data: SearchData, candidate: Candidate) -> AttributeClassifier:
    """Regress the scores of `candidate` on its features, of which they are a linear function."""
    assert data.images is not None and data.images.project is not None
    features = list(candidate.features) or [EmbeddingFeatures()]
    inputs = data.embeddings
    if candidate.features:
        inputs = np.hstack([item.compute(data.images) for item in features])
    rows = slice(min(data.sizes["train"], _MAX_ROW_COUNT))
    # Only a latent attribute's scores depend on the class. A wider model could recover the class.
    classes = encode_one_hot(data.labels, data.train_labels.max() + 1)
    offset_columns = classes if candidate.is_latent else np.ones((len(inputs), 1))
    design_matrix = np.hstack([inputs, offset_columns])[rows].astype(np.float64)
    gram = design_matrix.T @ design_matrix + _RIDGE_PENALTY * np.eye(design_matrix.shape[1])
    coefficients = np.linalg.solve(gram, design_matrix.T @ candidate.scores[rows])
    weights, offsets = np.split(coefficients, [inputs.shape[1]])
    if not candidate.features:
        weights = data.images.project.matrix @ weights
        offsets = offsets - data.images.project.mean @ weights
    offsets = np.broadcast_to(offsets, (classes.shape[1], candidate.value_count))
    return AttributeClassifier(features=features, weights=weights, class_offsets=offsets)
