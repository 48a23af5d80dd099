"""Transforms that give any image a chosen value of a finding. They can be stored and pickled."""

import io
from base64 import b64encode
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

import numpy as np
from PIL import Image
from pydantic import Base64Bytes, BaseModel

from trainer.data.dataset import Dataset
from trainer.encoders import runtime
from trainer.encoders.backbones import default
from trainer.encoders.base import BackboneCard, Encoder
from trainer.encoders.extraction import load_training_crops, read_unchanged
from trainer.encoders.preprocessing import Preprocessing
from trainer.shortcuts import subjects, transforms
from trainer.shortcuts.findings import AttributeAssignments, Shortcut, TransformKind
from trainer.shortcuts.transforms import TRANSFORMS, Box, CalibratedTransform

# Each donor of a background costs one encoder pass.
_MAX_DONOR_COUNT = 48
_MAX_CACHED_SEGMENTATIONS = 20_000


class Segmentation(NamedTuple):
    segmenter: subjects.SubjectSegmenter
    encoder: Encoder


class Donor(BaseModel):
    """A training image with the attribute `value`, from which a mark or a background is copied."""

    value: int
    png: Base64Bytes
    box: tuple[float, float, float, float] | None = None
    """The region to copy. None for a background, from which the subject is already removed."""

    @cached_property
    def image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.png)).convert("RGB")


class ValueTransform(BaseModel):
    """Sets the value of one finding, and keeps the image's subject."""

    kind: TransformKind
    value_count: int
    calibrated: CalibratedTransform | None = None
    donors: list[Donor] = []
    mark_value: int | None = None
    """The value of the images that have the mark."""
    segmenter: subjects.SubjectSegmenter | None = None
    backbone: BackboneCard | None = None
    preprocessing: Preprocessing | None = None

    @property
    def target_values(self) -> list[int]:
        """The values that it can set. A calibrated transform, such as a blur, has no inverse."""
        if self.calibrated:
            return [1 - self.calibrated.from_side]
        return sorted({donor.value for donor in self.donors})

    @cached_property
    def encoder(self) -> Encoder:
        """The encoder of `segmenter`. Only the default backbone can be opened from its card."""
        assert self.backbone and self.preprocessing
        return default.DinoV2(self.backbone, self.preprocessing)

    def apply(
        self, image: Image.Image, value: int, seed: int, box: Box | None = None
    ) -> Image.Image:
        """Return the RGB `image` with `value`, one of `target_values`. `seed` selects a donor.

        `box` is the mark's region in `image`, if that is known. Otherwise it is a donor's.
        """
        if self.calibrated:
            return TRANSFORMS[self.calibrated.name].apply(image, self.calibrated.strength)
        donors = [donor for donor in self.donors if donor.value == value]
        donor = donors[np.random.default_rng(seed).integers(len(donors))]
        if self.kind == "background":
            return subjects.paste_subject(image, self.score_subject(image), donor.image)
        if box is None or value == self.mark_value:
            box = np.array(donor.box)
        if self.kind == "box":
            return transforms.paste_box(image, donor.image, box)
        if value == self.mark_value:
            return transforms.paste_strokes(image, donor.image, box)
        return transforms.remove_strokes(image, box)

    def score_subject(self, image: Image.Image) -> np.ndarray:
        """Return the subject scores of the patches of `image`, and cache them for later epochs."""
        assert self.segmenter is not None
        pixels = self.encoder.preprocessing.crop_image(image)[None]
        key = hash(pixels.tobytes())
        if (scores := self._score_maps.get(key)) is None:
            _, patch_maps = runtime.run_file(self.encoder.get_graph(), pixels, 2)
            scores = self.segmenter.score_patches(patch_maps[0])
            if len(self._score_maps) < _MAX_CACHED_SEGMENTATIONS:
                self._score_maps[key] = scores
        return scores

    @cached_property
    def _score_maps(self) -> dict[int, np.ndarray]:
        return {}


class DonorSource(NamedTuple):
    """Searched images, from which marks and backgrounds are copied."""

    dataset: Dataset
    assignments: AttributeAssignments
    preprocessing: Preprocessing
    """That of the search."""
    takes_face_crops: bool = False
    """Whether the transforms are applied to face crops, and not to full images."""
    segmentation: Segmentation | None = None

    def can_transform(self, shortcut: Shortcut) -> bool:
        if shortcut.transform_kind == "background":
            return self.segmentation is not None
        return bool(shortcut.edit or (shortcut.has_boxes and self.has_mark(shortcut).any()))

    def has_mark(self, shortcut: Shortcut) -> np.ndarray:
        return ~np.isnan(self.assignments.boxes[:, shortcut.number - 1, 0])

    def get_mark_value(self, shortcut: Shortcut) -> int:
        values = self.assignments.attribute_values[self.has_mark(shortcut), shortcut.number - 1]
        return int(np.bincount(values).argmax())

    def get_box(self, shortcut: Shortcut, row: int, image: Image.Image) -> Box | None:
        """Return the box of `shortcut` in `image`, which is that of `row`, if it has the mark."""
        box = self.assignments.boxes[row, shortcut.number - 1].astype(float)
        if np.isnan(box).any():
            return None
        return box if self._uses_crops else self.preprocessing.map_box_to_image(image, box)

    def make_transform(self, shortcut: Shortcut) -> ValueTransform:
        """Return the transform of `shortcut`, for which `can_transform` must be true."""
        value_count = len(shortcut.train_counts[0])
        if shortcut.edit:
            return ValueTransform(
                kind="calibrated", value_count=value_count, calibrated=shortcut.edit
            )
        rows = [self._select_rows(shortcut, value) for value in range(value_count)]
        images = [[self._load_image(row) for row in value_rows] for value_rows in rows]
        if shortcut.transform_kind == "background":
            assert self.segmentation is not None
            segmenter, encoder = self.segmentation
            transform = ValueTransform(
                kind="background",
                value_count=value_count,
                segmenter=segmenter,
                backbone=encoder.card,
                preprocessing=encoder.preprocessing,
            )
            vars(transform)["encoder"] = encoder
            transform.donors = [
                _make_donor(value, subjects.remove_subject(image, transform.score_subject(image)))
                for value, value_images in enumerate(images)
                for image in value_images
            ]
            return transform
        mark_value = self.get_mark_value(shortcut)
        marked = zip(rows[mark_value], images[mark_value], strict=True)
        boxes = [self.get_box(shortcut, row, image) for row, image in marked]
        # An image without the mark gives the same regions, so that a seam says nothing.
        donors = [
            _make_donor(value, image, box)
            for value, value_images in enumerate(images)
            for image, box in zip(value_images, cycle(boxes))
        ]
        kind = shortcut.transform_kind or "box"
        return ValueTransform(
            kind=kind, value_count=value_count, donors=donors, mark_value=mark_value
        )

    @property
    def _uses_crops(self) -> bool:
        return self.takes_face_crops and self.preprocessing.framing == "face"

    def _select_rows(self, shortcut: Shortcut, value: int) -> list[int]:
        """Return the first rows among the clearer half of those that have `value`."""
        has_value = self.assignments.attribute_values[:, shortcut.number - 1] == value
        if shortcut.has_boxes and value == self.get_mark_value(shortcut):
            has_value &= self.has_mark(shortcut)
        rows = np.flatnonzero(has_value)
        margins = self.assignments.score_margins[rows, shortcut.number - 1]
        is_clear = margins >= (np.median(margins) if len(rows) else 0)
        return rows[is_clear][: _MAX_DONOR_COUNT // len(shortcut.train_counts[0]) + 1].tolist()

    def _load_image(self, row: int) -> Image.Image:
        paths, digests = self.dataset.paths[[row]], self.dataset.digests[[row]]
        if self._uses_crops:
            return Image.fromarray(*load_training_crops(paths, digests, self.preprocessing))
        return self.preprocessing.load(read_unchanged(paths[0], digests[0]))


def _make_donor(value: int, image: Image.Image, box: Box | None = None) -> Donor:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return Donor(
        value=value, png=b64encode(content.getvalue()), box=None if box is None else tuple(box)
    )
