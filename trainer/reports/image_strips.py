"""Titled rows of example images, such as one per group of class and attribute value."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trainer.metrics.groups import Attribute, format_group_name, is_aligned
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery, get_file_names
from trainer.shortcuts.findings import Shortcut

IMAGES_PER_STRIP = 8
_MAX_CLASSES, _MAX_VALUES = 6, 4


class Strip(NamedTuple):
    """A titled row of images. With only a title, it is a note on the strips before it."""

    title: str
    images: Sequence[np.ndarray] = ()
    captions: Sequence[str] = ()
    subtitle: str = ""
    fraction: float | None = None
    """The length of a bar: the group's size, as a fraction of its class."""
    is_conflicting: bool = False


type ImageLoader = Callable[[int, int], tuple[Sequence[np.ndarray], Sequence[str]]]


def make_group_strips(
    target: Attribute,
    attribute: Attribute,
    counts: np.ndarray,
    load_images: ImageLoader,
    shortcut: Shortcut | None = None,
) -> list[Strip]:
    """Return a strip per group of the class-by-value `counts`, for the largest classes and values.

    `load_images` maps a class index and a value index to images and their captions. `shortcut`
    is the finding behind `attribute`, if `counts` are its training counts.
    """
    labels = _find_largest(counts.sum(axis=1), _MAX_CLASSES)
    values = _find_largest(counts.sum(axis=0), _MAX_VALUES)
    is_conflicting, strips = ~is_aligned(counts), []
    conflict_text = "against the shortcut"
    if shortcut and shortcut.has_false_conflicts:
        conflict_text = "likely sorted wrongly"
    for group in ((label, value) for label in labels for value in values):
        case = conflict_text if is_conflicting[group] else "the usual case"
        strips.append(
            Strip(
                format_group_name((target, attribute), group),
                *load_images(*group),
                f"{counts[group]:,} in training: {case}"
                if shortcut
                else f"{counts[group]:,} images",
                counts[group] / max(counts[group[0]].sum(), 1),
                is_conflicting[group],
            )
        )
    for noun, shown, total in zip(
        ("classes", "sides"), (labels, values), counts.shape, strict=True
    ):
        if len(shown) < total:
            strips.append(Strip(f"Only the {len(shown)} largest of {total:,} {noun} are shown."))
    return strips


def make_finding_strips(
    collection: ModelCollection, shortcut: Shortcut, gallery: Gallery | None
) -> list[Strip]:
    """Return the groups of `shortcut`. Without `gallery`, they have counts and no images."""
    model = collection.search_model
    assert model is not None

    def load_images(label: int, value: int) -> tuple[list[np.ndarray], list[str]]:
        if gallery is None:
            return [], []
        split, rows = gallery.select_examples(model, shortcut, value, IMAGES_PER_STRIP, label)
        crops = gallery.load_outlined_crops(model, shortcut, split, rows)
        return crops, get_file_names(gallery.splits[split], rows)

    attribute, counts = collection.annotations.get_attribute(shortcut), shortcut.train_counts
    strips = make_group_strips(
        collection.card.target, attribute, np.array(counts), load_images, shortcut
    )
    if gallery:
        split = gallery.get_example_split(model).replace("train", "training")
        strips.append(Strip(f"These are {split} images, the clearest first."))
    return strips


def _find_largest(sizes: np.ndarray, count: int) -> list[int]:
    """Return the indices of the `count` largest `sizes`, in ascending order."""
    return sorted(np.argsort(-sizes, kind="stable")[:count].tolist())
