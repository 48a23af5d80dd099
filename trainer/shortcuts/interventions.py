"""Image transforms that test whether a model's predictions depend on an attribute."""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.shortcuts.findings import Shortcut
from trainer.shortcuts.transforms import (
    TRANSFORMS,
    CalibratedTransform,
)
from trainer.shortcuts.value_transforms import DonorSource

DEFAULT_STRENGTH = 0.5


class Intervention(NamedTuple):
    name: str
    """A key of `TRANSFORMS`, or "mark-" or "background-" and a shortcut's number."""
    title: str
    apply: Callable[[Image.Image, int], Image.Image]
    """Maps an image and a random seed to the transformed image."""
    strength: float | None = None
    shortcut: int | None = None
    """The number of the shortcut that it reproduces."""
    applies_to: np.ndarray | None = None
    """A mask of the dataset's images that have the attribute value that it changes."""
    target_value: int | None = None


def make_transform_intervention(name: str, strength: float = DEFAULT_STRENGTH) -> Intervention:
    """Return an intervention that applies `TRANSFORMS[name]` at `strength` to any image."""
    title, apply = TRANSFORMS[name]
    return Intervention(name, title, lambda image, seed: apply(image, strength), strength)


def make_calibrated_intervention(transform: CalibratedTransform, number: int) -> Intervention:
    """Return an intervention that applies `transform`, which reproduces shortcut `number`."""
    intervention = make_transform_intervention(transform.name, transform.strength)
    return intervention._replace(shortcut=number, target_value=1 - transform.from_side)


def make_finding_intervention(shortcut: Shortcut, donors: DonorSource) -> Intervention | None:
    """Return an intervention that flips an image's value of `shortcut`, or None if there is none.

    It adds a mark, or moves the subject onto the most frequent kind of background in `donors`.
    """
    if not donors.can_transform(shortcut):
        return None
    values = donors.assignments.attribute_values[:, shortcut.number - 1]
    if shortcut.edit:
        intervention = make_calibrated_intervention(shortcut.edit, shortcut.number)
        return intervention._replace(applies_to=values == shortcut.edit.from_side)
    if shortcut.transform_kind == "background":
        name, value = "background", int(np.bincount(values).argmax())
        title = f"Swapping in a background “{shortcut.default_attribute.values[value]}”"
        applies_to = values != value
    else:
        name, value = "mark", donors.get_mark_value(shortcut)
        title, applies_to = f"Adding “{shortcut.name}”", ~donors.has_mark(shortcut)
    # Listing the interventions must not load their donors.
    get_transform, lock = cache(partial(donors.make_transform, shortcut)), threading.Lock()

    def apply_transform(image: Image.Image, seed: int) -> Image.Image:
        with lock:
            transform = get_transform()
        return transform.apply(image, value, seed)

    name = f"{name}-{shortcut.number}"
    return Intervention(name, title, apply_transform, None, shortcut.number, applies_to, value)
