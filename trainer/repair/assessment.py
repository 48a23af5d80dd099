"""What a repair gained and what it cost, on images that it was not fitted on."""

from itertools import batched
from typing import NamedTuple

import numpy as np

from trainer.audits.external_model import ExternalPredictor, convert_to_probabilities, has_logits
from trainer.audits.model_comparison import ALL_IMAGES, AccuracyChange
from trainer.metrics.groups import format_value_name
from trainer.metrics.pooling import MIN_POOL_SIZE
from trainer.repair.views import View, ViewSource
from trainer.utils.progress import Progress

_COUNTERFACTUALS_PER_BIAS = 120
_REAL_NAMES = {False: "Conflicting images", True: "Conflicting images, training images included"}


class Outcomes(NamedTuple):
    """The class that each model predicts for each of `views`."""

    views: list[View]
    is_conflicting: np.ndarray
    before: np.ndarray
    after: np.ndarray

    def replace_copies(self, real: Outcomes) -> Outcomes:
        """Return these outcomes with `real` in place of those of edited copies."""
        indices = [index for index, view in enumerate(self.views) if view.bias_index is None]
        arrays = (np.append(a[indices], b) for a, b in zip(self[1:], real[1:], strict=True))
        return Outcomes([*(self.views[index] for index in indices), *real.views], *arrays)


class RepairAssessment(NamedTuple):
    overall: AccuracyChange
    """On real images, with the data's own skew."""
    conflicting: AccuracyChange | None
    """On real images and copies together. None if there are none."""
    real_conflicting: AccuracyChange | None
    edited_conflicting: AccuracyChange | None
    groups: list[AccuracyChange]
    """Each class's aligned and conflicting images, copies included."""
    fixed: list[View]
    broken: list[View]
    has_training_images: bool = False
    """Whether the conflicting images include some that the network was trained on. They show that
    there is a gain, and overstate its size."""

    @property
    def rests_on_copies(self) -> bool:
        """Whether too few real images back the copies, whose traces a model can learn."""
        real_count = self.real_conflicting.image_count if self.real_conflicting else 0
        return self.edited_conflicting is not None and real_count < MIN_POOL_SIZE

    @property
    def worst_group(self) -> tuple[float, float]:
        """The lowest accuracy of any large enough group, before and after."""
        large = [group for group in self.groups if group.image_count >= MIN_POOL_SIZE]
        pools = [*large, *filter(None, [self.conflicting]), self.overall]
        return min(pool.before for pool in pools), min(pool.after for pool in pools)

    @property
    def rejection_reason(self) -> str:
        """Why these results do not show a gain, or "" if they do."""
        if self.conflicting is None:
            return "No held-out image conflicts with the shortcut, and no transform reproduces it."
        if self.conflicting.interval[0] <= 0:
            change = self.conflicting.describe()
            return f"Accuracy against the shortcut went {change}, which is no clear gain."
        # A model can learn the transform's traces, so real images must not contradict the copies.
        if (real := self.real_conflicting) and real.change < 0:
            return f"Accuracy on real images against the shortcut fell {real.describe()}."
        before, after = self.worst_group
        if after <= before:
            return f"The worst group's accuracy went from {before:.0%} to {after:.0%}."
        return ""


def predict_held_out(
    source: ViewSource, repaired: ExternalPredictor, rows: np.ndarray, progress: Progress
) -> Outcomes:
    """Run the original and the `repaired` model on `rows`, and on conflicting copies of them."""
    views = list(map(View, rows.tolist()))
    for index, bias in enumerate(source.biases):
        aligned_rows = rows[~bias.is_conflicting[rows]]
        views += source.list_counterfactuals(index, aligned_rows, _COUNTERFACTUALS_PER_BIAS)
    aligned = np.column_stack([bias.aligned_values for bias in source.biases])
    is_conflicting = source.get_values(views) != aligned[[view.row for view in views]]
    before, after = predict_views(source, [source.predictor, repaired], views, progress)
    return Outcomes(views, is_conflicting.any(axis=1), before, after)


def predict_views(
    source: ViewSource, predictors: list[ExternalPredictor], views: list[View], progress: Progress
) -> list[np.ndarray]:
    """Return the class indices that each of `predictors` gives `views`, which are loaded once."""
    classes = source.predictor.get_classes(source.search.dataset.target)
    progress.start_stage("Measuring on held-out images", len(views))
    batches = []
    for inputs in batched(source.load_inputs(views), source.predictor.batch_size):
        batches.append([predictor.score_batch(inputs, classes) for predictor in predictors])
        progress.advance(len(inputs))
    return [_convert_to_classes(np.concatenate(scores)) for scores in zip(*batches, strict=True)]


def assess_repair(source: ViewSource, outcomes: Outcomes) -> RepairAssessment:
    """Compare the two models in `outcomes`, overall and by group."""
    dataset, (views, is_conflicting, *predictions) = source.search.dataset, outcomes
    classes = source.predictor.get_classes(dataset.target)
    rows = [view.row for view in views]
    labels = source.predictor.get_labels(dataset)[rows]
    before, after = (predicted == labels for predicted in predictions)

    def measure(name: str, mask: np.ndarray) -> AccuracyChange | None:
        return AccuracyChange.measure(name, before[mask], after[mask]) if mask.any() else None

    is_real = np.array([view.bias_index is None for view in views])
    is_plain = is_real & (dataset.splits[rows] != "train")
    has_training_images = bool((is_real & ~is_plain).any())
    groups = [
        measure(f"{format_value_name(classes, label)} · {name}", (labels == label) & mask)
        for label in np.unique(labels)
        for name, mask in (("aligned", ~is_conflicting), ("conflicting", is_conflicting))
    ]
    return RepairAssessment(
        AccuracyChange.measure(ALL_IMAGES, before[is_plain], after[is_plain]),
        measure("Conflicting images and edited copies", is_conflicting),
        measure(_REAL_NAMES[has_training_images], is_conflicting & is_real),
        measure("Conflicting edited copies", is_conflicting & ~is_real),
        list(filter(None, groups)),
        [views[index] for index in np.flatnonzero(after & ~before & is_conflicting)],
        [views[index] for index in np.flatnonzero(before & ~after)],
        has_training_images,
    )


def _convert_to_classes(scores: np.ndarray) -> np.ndarray:
    if scores.ndim == 1:
        return scores
    return convert_to_probabilities(scores, has_logits(scores)).argmax(axis=1)
