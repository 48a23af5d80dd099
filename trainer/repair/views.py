"""The images that a repair fits and measures: originals, and copies with one attribute changed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from trainer.audits.external_model import ExternalPredictor
from trainer.metrics import groups
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.models.search_result import SearchResult
from trainer.shortcuts.findings import Shortcut
from trainer.shortcuts.transforms import paste_box
from trainer.shortcuts.value_transforms import ValueTransform
from trainer.utils.parallel import map_with_prefetch

# As a fraction of the image's width and height.
_MIXTURE_SIZE_RANGE = (0.3, 0.8)


class View(NamedTuple):
    """The image in `row` of the searched dataset, a counterfactual copy of it, or a mixture."""

    row: int
    bias_index: int | None = None
    """The index of the bias that the copy has `value` of."""
    value: int = UNKNOWN
    seed: int = 0
    donor_row: int | None = None
    """For a mixture: the row from which a random rectangle is pasted."""


class Bias(NamedTuple):
    """A finding or a labelled bias that a repair removes."""

    attribute: Attribute
    values: np.ndarray
    """Per row. An unknown value, or an uncertain conflict, counts as aligned."""
    aligned_values: np.ndarray
    """Per row: the value that goes with its class."""
    shortcut: Shortcut | None = None
    transform: ValueTransform | None = None

    @property
    def is_conflicting(self) -> np.ndarray:
        return self.values != self.aligned_values


@dataclass(frozen=True)
class ViewSource:
    """Loads views at the resolution and framing that `predictor` takes."""

    search: SearchResult
    predictor: ExternalPredictor
    biases: Sequence[Bias]

    def load_image(self, view: View) -> Image.Image:
        image = self.predictor.load_image(self.search.dataset, view.row)
        if view.donor_row is not None:
            generator = np.random.default_rng(view.seed)
            size = generator.uniform(*_MIXTURE_SIZE_RANGE, 2)
            corner = generator.uniform(0, 1 - size)
            return paste_box(
                image, self.load_image(View(view.donor_row)), np.append(corner, corner + size)
            )
        if view.bias_index is None:
            return image
        _, _, _, shortcut, transform = self.biases[view.bias_index]
        assert shortcut and transform
        box = None
        if shortcut.has_boxes:
            donors = self.search.get_donors(shortcut, self.predictor.crops_faces)
            box = donors.get_box(shortcut, view.row, image)
        return transform.apply(image, view.value, view.seed, box)

    def describe_view(self, view: View) -> str:
        name = self.search.dataset.paths[view.row].name
        return name if view.bias_index is None else f"{name}, edited"

    def load_inputs(self, views: Iterable[View]) -> Iterator[Any]:
        """Yield the predictor's input for each of `views`."""
        return map_with_prefetch(
            lambda view: self.predictor.preprocess_image(self.load_image(view)), views
        )

    def list_counterfactuals(
        self, bias_index: int, rows: np.ndarray, count: int, repeats: int = 1
    ) -> list[View]:
        """Return up to `repeats` copies with another value, for up to `count` of `rows`.

        The rows alternate among the classes.
        """
        bias, generator = self.biases[bias_index], np.random.default_rng(bias_index)
        targets = bias.transform.target_values if bias.transform else []
        rows = rows[(bias.values[rows, None] != targets).any(axis=1)]
        rows = rows[groups.interleave_groups(self.search.dataset.labels[rows])[:count]]
        if bias.transform and bias.transform.calibrated:  # Its copies of an image are all equal.
            repeats = 1
        views = []
        for seed, row in enumerate(np.tile(rows, repeats).tolist()):
            value = generator.choice([value for value in targets if value != bias.values[row]])
            views.append(View(row, bias_index, int(value), seed))
        return views

    def get_values(self, views: Sequence[View]) -> np.ndarray:
        """Return a row for each of `views`, with its value of each bias."""
        rows = [view.row for view in views]
        values = np.column_stack([bias.values[rows] for bias in self.biases])
        for index, view in enumerate(views):
            if view.bias_index is not None:
                values[index, view.bias_index] = view.value
        return values


def list_biases(
    search: SearchResult, shortcuts: Sequence[Shortcut], takes_face_crops: bool
) -> list[Bias]:
    """Return a `Bias` for each of `shortcuts`, and for each labelled bias of the searched data."""
    dataset, assignments, biases = search.dataset, search.assignments, []
    for shortcut in shortcuts:
        column = shortcut.number - 1
        aligned = groups.find_aligned_values(np.array(shortcut.train_counts))[dataset.labels]
        is_sure = assignments.score_margins[:, column] >= shortcut.min_score_margin
        is_sure &= not shortcut.has_false_conflicts
        values = np.where(is_sure, assignments.attribute_values[:, column], aligned)
        donors = search.get_donors(shortcut, takes_face_crops)
        transform = donors.make_transform(shortcut) if shortcut.edited_pictures else None
        biases.append(Bias(shortcut.default_attribute, values, aligned, shortcut, transform))
    train = dataset.split("train")
    counts = groups.count_groups(train.labels, train.bias_labels, dataset.group_shape)
    for index, attribute in enumerate(dataset.biases):
        aligned = groups.find_aligned_values(counts, index)[dataset.labels]
        values = dataset.bias_labels[:, index]
        biases.append(Bias(attribute, np.where(values == UNKNOWN, aligned, values), aligned))
    return biases
