"""Which images to collect, so that a finding no longer predicts the class."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trainer.metrics.groups import Attribute, is_aligned
from trainer.shortcuts.findings import Shortcut

if TYPE_CHECKING:
    import pandas as pd

# A group needs this many training images, or this fraction of its class's aligned group if more.
_MIN_IMAGE_COUNT, _MIN_FRACTION = 50, 0.2


class CollectionTarget(NamedTuple):
    """A group of class and attribute value that has too few training images."""

    label: str
    attribute: str
    value: str
    image_count: int
    required_count: int
    """The total to reach, including `image_count`."""


def plan_collection(
    target: Attribute, findings: Iterable[tuple[Shortcut, Attribute]], sampled_fraction: float = 1
) -> list[CollectionTarget]:
    """Return the groups to collect for `findings`, which are paired with their display names.

    If only a `sampled_fraction` of the training images was searched, the counts are estimates.
    """
    targets = []
    for shortcut, attribute in findings:
        counts = (np.array(shortcut.train_counts) / sampled_fraction).round().astype(int)
        is_conflicting = ~is_aligned(counts)
        if shortcut.has_false_conflicts:
            counts = np.where(is_conflicting, 0, counts.sum(axis=1, keepdims=True))
        for label, value in np.argwhere(is_conflicting).tolist():
            aligned_count = int(counts[label, ~is_conflicting[label]].sum())
            required = max(min(_MIN_IMAGE_COUNT, aligned_count), _MIN_FRACTION * aligned_count)
            if counts[label, value] < required:
                names = target.values[label], attribute.name, attribute.values[value]
                targets.append(
                    CollectionTarget(*names, int(counts[label, value]), math.ceil(required))
                )
    return targets


def to_frame(targets: Sequence[CollectionTarget]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(targets, columns=["class", *CollectionTarget._fields[1:]])
