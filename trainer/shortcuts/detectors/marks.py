"""Detects local artifacts: marks and objects that recur, at any position.

Patch features are clustered into a codebook, and each image is scored by its best match to each
code. An artifact is present or absent, so its scores are bimodal. Those of a texture are not.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from trainer.encoders.patches import KeyPatches, normalize_vectors
from trainer.shortcuts import statistics
from trainer.shortcuts.detectors import Candidate, SearchData, make_binary_scores
from trainer.shortcuts.features import PatchMatchFeatures
from trainer.shortcuts.linear import encode_one_hot
from trainer.shortcuts.search_images import SearchImages
from trainer.shortcuts.transforms import paste_box, paste_strokes, remove_strokes, select_donor

CHECKS = "recurring marks and objects"

_CODE_COUNT = 192
_CODEBOOK_IMAGE_COUNT = 600
_SAMPLE_SIZE = 3000
_KMEANS_STEPS = 6
_BATCH_SIZE = 500
_MAX_ARTIFACTS = 16
_MIN_JACCARD_INDEX = 0.8
# These three are fractions of the crop's side length.
_MAX_PATCH_OFFSET, _BOX_PADDING, _MAX_STATIC_JITTER = 0.4, 0.075, 0.15
_TOO_FEW_CLASSES = "Only a few of the classes ever show it, so it may be a part of their subject."
_REGION_NAMES = (
    ("top left", "top", "top right"),
    ("left", "middle", "right"),
    ("bottom left", "bottom", "bottom right"),
)


def find(data: SearchData) -> list[Candidate] | None:
    """Return a candidate per bimodal code, or None if the encoder has no patch features."""
    images = data.images
    if images is None or not images.encoder.layout.patch:
        return None
    sample = np.arange(min(data.sizes["train"], _SAMPLE_SIZE))
    codebook = _fit_codebook(images.get_key_patches(sample[:_CODEBOOK_IMAGE_COUNT]))
    cosines, sample_coordinates = _find_best_matches(codebook, images, sample)
    fits = [statistics.fit_two_means(column) for column in cosines.T]
    sample_scores = np.array([fit.rescale(cosines[:, code]) for code, fit in enumerate(fits)])
    is_present = sample_scores > 0

    artifacts: dict[int, _Artifact] = {}
    for code in np.argsort([fit.valley_ratio for fit in fits]).tolist():
        is_cooccurring = _find_cooccurring(is_present, code)
        is_new = not is_cooccurring[list(artifacts)].any()
        if is_new and fits[code].valley_ratio <= data.config.max_valley_ratio:
            examples = sample_coordinates[sample_scores[code] > data.config.min_score_margin]
            matches = sample_scores[code], sample_coordinates[:, code]
            artifacts[code] = _Artifact(
                data, *matches, examples[:, code], examples[:, is_cooccurring]
            )
    if not artifacts:
        return []
    # C order fixes the order of summation, and so which of two tied codes comes first.
    r2 = statistics.compute_adjusted_r2(is_present.T.copy(), data.labels[sample])
    codes = sorted(artifacts, key=lambda code: (artifacts[code].may_be_subject, -r2[code]))
    codes = codes[:_MAX_ARTIFACTS]
    selected = PatchMatchFeatures(mean=codebook.mean, codes=codebook.codes[codes])
    cosines, coordinates = _find_best_matches(selected, images, np.arange(len(data.labels)))

    candidates = []
    for index, code in enumerate(codes):
        scores = fits[code].rescale(cosines[:, index])
        artifact = replace(artifacts[code], scores=scores, coordinates=coordinates[:, index])
        features = PatchMatchFeatures(mean=codebook.mean, codes=codebook.codes[[code]])
        metrics = {"match": fits[code].high, "valley": fits[code].valley_ratio}
        first, *alternatives = artifact.make_candidates(features, metrics)
        candidates.append(replace(first, alternatives=alternatives))
    return candidates


def _fit_codebook(patches: KeyPatches) -> PatchMatchFeatures:
    """Cluster the centered features of `patches` with spherical k-means."""
    points = patches.get_unit_vectors().reshape(-1, patches.features.shape[2])
    mean = points.mean(axis=0)
    points = normalize_vectors(points - mean)
    codes = np.random.default_rng(0).permutation(points)[:_CODE_COUNT]
    for _ in range(_KMEANS_STEPS):
        nearest = (points @ codes.T).argmax(axis=1)
        codes = normalize_vectors(encode_one_hot(nearest, len(codes)).T @ points)
    return PatchMatchFeatures(mean=mean, codes=codes)


def _find_best_matches(
    codebook: PatchMatchFeatures, images: SearchImages, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, per row and code, the best patch's cosine similarity and (y, x) coordinates."""
    best_cosines, coordinates = [], []
    for batch in np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE)):
        patches = images.get_key_patches(batch)
        cosines = codebook.compute_similarities(patches)
        best_cosines.append(cosines.max(axis=1))
        best_patches = cosines.argmax(axis=1)[..., None]
        coordinates.append(np.take_along_axis(patches.coordinates, best_patches, 1))
    return np.concatenate(best_cosines), np.concatenate(coordinates)


def _find_cooccurring(is_present: np.ndarray, code: int) -> np.ndarray:
    """Return a mask of the codes (rows of `is_present`) in nearly the same images as `code`."""
    union_sizes = np.maximum((is_present | is_present[code]).sum(axis=1), 1)
    return (is_present & is_present[code]).sum(axis=1) >= _MIN_JACCARD_INDEX * union_sizes


@dataclass(frozen=True)
class _Artifact:
    data: SearchData
    scores: np.ndarray
    """For the first images of `data`. They are positive where the artifact is present."""
    coordinates: np.ndarray
    """Of each image's best-matching patch."""
    example_coordinates: np.ndarray
    """The same, for the sampled images that clearly have the artifact."""
    part_coordinates: np.ndarray
    """Of the co-occurring codes in those images. They determine the artifact's extent."""

    @cached_property
    def center(self) -> np.ndarray:
        return np.median(self.example_coordinates, axis=0)

    @cached_property
    def is_static(self) -> bool:
        offsets = np.abs(self.example_coordinates - self.center)
        return bool(np.quantile(offsets, 0.8, axis=0).max() <= _MAX_STATIC_JITTER)

    @property
    def name(self) -> str:
        if not self.is_compact:
            return "Thin mark"
        if not self.is_static:
            return "Recurring mark or object"
        row, column = (self.center * 3).astype(int)
        return f"Mark at the {_REGION_NAMES[row][column]}"

    @cached_property
    def boxes(self) -> np.ndarray:
        origins, anchors = self.example_coordinates[:, None], self.coordinates
        if self.is_static:
            origins, anchors = self.center, np.broadcast_to(self.center, anchors.shape)
        offsets = self.part_coordinates - origins
        offsets = offsets[np.abs(offsets).max(axis=2) <= _MAX_PATCH_OFFSET]
        low, high = np.quantile(offsets, (0.03, 0.97), axis=0)
        corners = anchors + low - _BOX_PADDING, anchors + high + _BOX_PADDING
        return np.hstack([corner[:, ::-1] for corner in corners]).clip(0, 1)

    @cached_property
    def is_compact(self) -> bool:
        """Whether its box is small enough to paste without the subject."""
        boxes = self.boxes[self.data.train][self.scores[self.data.train] > 0]
        area = np.median((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
        return bool(area <= self.data.config.max_artifact_area)

    @cached_property
    def is_class_specific(self) -> bool:
        """Whether only a few classes show it, and it lies where a part of their subject would."""
        data, scores = self.data, self.scores[self.data.train]
        is_present = scores > data.config.min_score_margin
        counts = np.bincount(data.labels[: len(scores)], is_present)
        if self._is_on_subject():
            frequencies = counts / np.bincount(data.labels[: len(scores)]).clip(min=1)
            class_fraction = np.mean(frequencies >= data.config.min_conflict_fraction)
            return bool(class_fraction <= data.config.min_artifact_class_fraction)
        return not self.is_static and np.mean(counts > 0) < data.config.min_artifact_class_fraction

    @property
    def may_be_subject(self) -> bool:
        return self.is_class_specific or not self.is_compact

    def make_candidates(
        self, features: PatchMatchFeatures, metrics: dict[str, float]
    ) -> list[Candidate]:
        """Return a candidate per transform: pasting a box, and pasting only its thin lines."""
        candidate = Candidate(
            make_binary_scores(self.scores),
            self.name,
            ("without", "with"),
            metrics,
            features=[features],
            ambiguity_reason=_TOO_FEW_CLASSES if self.is_class_specific else "",
            may_be_subject=self.may_be_subject,
            boxes=np.where(self.scores[:, None] > 0, self.boxes, np.nan),
            transform_kind="box",
            make_counterfactual=self._swap_box,
            erase=self._cover_box,
            is_fully_erasable=True,
        )
        thin = replace(
            candidate,
            transform_kind="strokes",
            make_counterfactual=self._swap_strokes,
            erase=self._erase_strokes,
        )
        if not self.is_compact:
            return [thin]
        return [candidate] if self.is_static else [candidate, thin]

    def _is_on_subject(self) -> bool:
        if self.data.subjects is None:
            return False
        subject_scores = [
            score_map[*(self.coordinates[row] * len(score_map)).astype(int)]
            for row, score_map in self.data.subjects.score_maps.items()
            if row < len(self.scores) and self.scores[row] > 0
        ]
        return bool(subject_scores and np.median(subject_scores) > 0)

    def _swap_box(self, row: int) -> np.ndarray:
        """Return the crop of `row` with the artifact added or covered, from another image."""
        has_artifact = self.scores[row] > 0
        donor = self._select_donor(row, has_artifact=not has_artifact)
        box = self.boxes[row if has_artifact else donor]
        return np.asarray(paste_box(self._load_crop(row), self._load_crop(donor), box))

    def _cover_box(self, row: int) -> np.ndarray:
        """Return the crop of `row` with a grey box, whether or not it has the artifact."""
        crop = self._load_crop(row)
        grey = Image.new("RGB", crop.size, (128, 128, 128))
        return np.asarray(paste_box(crop, grey, self._get_box(row)))

    def _swap_strokes(self, row: int) -> np.ndarray:
        if self.scores[row] > 0:
            return self._erase_strokes(row)
        donor = self._select_donor(row, has_artifact=True)
        crops = self._load_crop(row), self._load_crop(donor)
        return np.asarray(paste_strokes(*crops, self.boxes[donor]))

    def _erase_strokes(self, row: int) -> np.ndarray:
        return np.asarray(remove_strokes(self._load_crop(row), self._get_box(row)))

    def _get_box(self, row: int) -> np.ndarray:
        """Return the box of `row`, or else that of a donor that has the artifact."""
        return self.boxes[row if self.scores[row] > 0 else self._select_donor(row, True)]

    def _select_donor(self, row: int, has_artifact: bool) -> int:
        scores = self.scores[self.data.train] * (1 if has_artifact else -1)
        return select_donor(scores > self.data.config.min_score_margin, seed=row)

    def _load_crop(self, row: int) -> Image.Image:
        images = self.data.images
        assert images is not None
        return Image.fromarray(images.crop_image(images.load_image(row)))
