"""The tables that compare a task's models, and the sentences on the recommended one."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trainer.methods import registry
from trainer.metrics.comparison import Gain, compute_gain
from trainer.metrics.groups import is_aligned
from trainer.metrics.measures import Assessment, Metrics
from trainer.models.assessments import assess_by_shortcuts, assess_models, list_vanilla_duplicates
from trainer.models.collection import ModelCollection, cache_per_collection
from trainer.models.gains import compute_gain_over_vanilla, compute_threshold_effect
from trainer.models.recommendation import get_exclusion_reasons, recommend_model
from trainer.models.worst_group import estimate_worst_group, get_held_out_scores, list_real_splits
from trainer.reports import labels
from trainer.reports.tables import Table
from trainer.utils.text import format_names

_HIGH_CONFIDENCE = 0.9
_MODELS_NOTE = (
    "Worst group: the accuracy on the kind of image that a model fails most, by any finding or "
    "bias label, with its 95% interval. Plain accuracy: on all images. Cost: the accuracy lost "
    "against Vanilla, the ordinary model, {}. All are on {:,} held-out images."
)


class Cost(NamedTuple):
    """A model's accuracy and vanilla's on the bias-aligned held-out images, without thresholds."""

    accuracy: float
    baseline_accuracy: float


def get_test_groups(collection: ModelCollection) -> Assessment:
    """Return one test assessment, for the groups and counts that all of them have in common."""
    return next(iter(assess_models(collection).values()))


def list_held_out_methods(collection: ModelCollection) -> list[str]:
    """Return the methods for which the validation images are held out."""
    return [name for name, m in collection.models.items() if m.card.bias_labels != "validation"]


@cache_per_collection
def measure_cost(collection: ModelCollection, method: str) -> Cost | None:
    """Compare `method` with vanilla. None for vanilla, without it, or without aligned images."""
    splits = list_real_splits(collection)
    shortcuts = collection.grouping_shortcuts if collection.has_inferred_groups else []
    assessments = assess_by_shortcuts(collection, splits, shortcuts)
    if method == registry.BASELINE or not assessments.keys() >= {method, registry.BASELINE}:
        return None
    indices = np.flatnonzero(is_aligned(assessments[method].train_counts)).tolist()
    rows = np.concatenate([assessments[method].get_group_indices(index) for index in indices])
    pair = (assessments[name].remove_threshold().scores for name in (method, registry.BASELINE))
    return Cost(*(float(scores.is_correct[rows].mean()) for scores in pair)) if len(rows) else None


def make_models_table(collection: ModelCollection) -> Table:
    """Return each model's worst group, plain accuracy and cost, on all of its held-out images."""
    rows: list[tuple[str, ...]] = [("Model", "Worst group", "Plain accuracy", "Cost")]
    recommendation, image_count = recommend_model(collection), 0
    for method in list_held_out_methods(collection):
        worst = estimate_worst_group(collection, method).worst
        scores = get_held_out_scores(collection, method)
        image_count, threshold = int(scores.is_answered.sum()), collection.models[method].threshold
        is_recommended = recommendation and method == recommendation.method
        tags = ["recommended"] if is_recommended and worst else []
        tags += [f"threshold {threshold:g}"] if threshold else []
        rows.append(
            (
                ", ".join([collection.titles[method], *tags]),
                labels.format_rate(worst.accuracy, worst.interval) if worst else "cannot tell",
                labels.format_percent(scores.is_correct[scores.is_answered].mean()),
                _format_cost(collection, method),
            )
        )
    has_biases = get_test_groups(collection).biases
    images = "where the shortcut gives the right answer" if has_biases else "on all images"
    return Table("Models", rows, _MODELS_NOTE.format(images, image_count))


def make_test_table(collection: ModelCollection) -> Table:
    """Return each model's metrics on the test split, and its gain over vanilla."""
    metrics, gains = {}, {}
    for method, assessment in assess_models(collection).items():
        if method not in list_vanilla_duplicates(collection):
            metrics[collection.titles[method]] = assessment.metrics
            if gain := compute_gain_over_vanilla(collection, method):
                gains[collection.titles[method]] = gain
    table = make_metrics_table(metrics, gains, collection.has_inferred_groups)
    count = get_test_groups(collection).metrics.count
    return table._replace(title=f"On the {count:,} test images alone")


def make_metrics_table(
    metrics_by_title: Mapping[str, Metrics], gains: Mapping[str, Gain], is_inferred: bool = False
) -> Table:
    """Return a row per model. `gains` over vanilla are keyed like `metrics_by_title`."""
    first = next(iter(metrics_by_title.values()))
    titles = labels.get_headline(first, is_inferred).title, labels.get_average_title(first)
    rows: list[tuple[str, ...]] = [("Model", *titles, "Plain accuracy", "Gain in the worst group")]
    for title, metrics in metrics_by_title.items():
        worst, gain = metrics.worst_pooled_group, gains.get(title)
        fields = "average_group_accuracy", "accuracy"
        rows.append(
            (
                f"{title}, threshold {metrics.threshold:g}" if metrics.threshold else title,
                labels.format_rate(worst.accuracy, worst.interval) if worst else labels.TOO_FEW,
                *(
                    labels.format_rate(getattr(metrics, f), metrics.intervals.get(f))
                    for f in fields
                ),
                f"{labels.format_difference(gain)}: {gain.verdict}" if gain else "",
            )
        )
    rows = rows if gains else [row[:-1] for row in rows]
    return Table("Accuracy", rows, "The ranges are 95% intervals.")


def make_group_table(metrics_by_title: Mapping[str, Metrics]) -> Table:
    rows: list[tuple[str, ...]] = [("Group", "Images", *metrics_by_title)]
    for groups in zip(*(metrics.groups for metrics in metrics_by_title.values()), strict=True):
        rates = (labels.format_rate(group.accuracy, group.interval) for group in groups)
        rows.append((groups[0].name, f"{groups[0].count:,}", *rates))
    return Table("Accuracy by group", rows)


def make_selection_table(collection: ModelCollection) -> Table:
    """Return the validation results that chose the recommended model, and any model left out."""
    recommendation = recommend_model(collection)
    rows: list[tuple[str, ...]] = [("Model", "Lowest score", "Average score", "Outcome")]
    for item in recommendation.candidates if recommendation else ():
        outcome = "clearly beaten" if item.is_beaten else "not clearly beaten"
        rates = map(labels.format_percent, (item.worst_group_accuracy, item.average_group_accuracy))
        rows.append(
            (collection.titles[item.name], *rates, "chosen" if item.is_selected else outcome)
        )
    for method, reason in get_exclusion_reasons(collection).items():
        rows.append((collection.titles[method], "", "", f"left out: {reason}"))
    note = (
        "Accuracies by group on validation and cross-validated images, never on test images. They "
        "only rank the models, and can leave a finding out. In a close call, a model needs a shown "
        "gain to replace Vanilla, and one that counters every finding is preferred."
    )
    return Table("How the model was chosen", rows if len(rows) > 2 else [], note)


def describe_estimate(collection: ModelCollection) -> str:
    """Return a sentence on the worst group of the recommended model, or "" if there is none."""
    recommendation = recommend_model(collection)
    if recommendation is None:
        return ""
    title, (worst, untested) = collection.titles[recommendation.method], recommendation.worst_group
    if worst:
        return (
            f"Expect {title} to get about {worst.accuracy:.0%} right on its worst group "
            f"({worst.count:,} held-out images): {worst.name}."
        )
    if untested:
        return f"The worst group is unknown: too few images go against {format_names(untested)}."
    return "The worst group is unknown: that takes more images, and bias labels or a search."


def describe_higher_test_score(collection: ModelCollection) -> str:
    """Return a sentence if a model beats the recommended one on the worst test group, or ""."""
    assessments, recommendation = assess_models(collection), recommend_model(collection)
    pools = {name: result.metrics.worst_pooled_group for name, result in assessments.items()}
    worst = {name: pool.accuracy for name, pool in pools.items() if pool}
    if recommendation is None or recommendation.method not in worst:
        return ""
    method, best = recommendation.method, max(worst, key=worst.__getitem__)
    gain = compute_gain(assessments[method], assessments[best])
    if gain is None or gain.worst_group <= 0:
        return ""
    conclusion = "Try both on new images." if gain.is_clear else "That gap could be chance."
    return (
        f"{collection.titles[method]} was chosen on validation images. On test images, the worst "
        f"group of {collection.titles[best]} is higher: {worst[best]:.1%} against "
        f"{worst[method]:.1%}. {conclusion}"
    )


def describe_threshold_effect(collection: ModelCollection, method: str) -> str:
    """Return what the threshold of the model `method` changes, or "" if it has none."""
    assessment = assess_models(collection)[method]
    if assessment.scores.threshold is None:
        return ""
    effect = compute_threshold_effect(collection, method)
    return (
        f"The threshold of {assessment.scores.threshold:g} on {collection.titles[method]} takes "
        f"its test accuracy from {assessment.remove_threshold().metrics.accuracy:.1%} to "
        f"{assessment.metrics.accuracy:.1%}, and changes its lowest accuracy by "
        f"{labels.format_difference(effect) if effect else 'an unknown amount'}."
    )


def describe_group_result(title: str, assessment: Assessment, group_index: int) -> str:
    """Describe the errors of the model `title` on the group `group_index`."""
    group, scores = assessment.metrics.groups[group_index], assessment.scores
    rows, counts = assessment.get_group_indices(group_index), assessment.train_counts
    errors = rows[~scores.is_correct[rows]]
    count = (scores.probabilities[errors, scores.predictions[errors]] > _HIGH_CONFIDENCE).sum()
    return (
        f"{title} gets {group.correct_count:,} of these {group.count:,} test images right. Errors "
        f"with over {_HIGH_CONFIDENCE:.0%} confidence: {count:,}. The group has "
        f"{counts.flat[group_index]:,} of the {counts.sum():,} training images."
    )


def _format_cost(collection: ModelCollection, method: str) -> str:
    card, cost = collection.models[method].card, measure_cost(collection, method)
    if method in list_vanilla_duplicates(collection):
        return "the same model as Vanilla"
    if card.trained_as != card.method:
        return "not debiased: it fell back on ordinary training"
    if cost is None:
        return "baseline" if method == registry.BASELINE else "unknown"
    loss = 100 * (cost.baseline_accuracy - cost.accuracy)
    rates = f"from {cost.baseline_accuracy:.0%} to {cost.accuracy:.0%}"
    return f"{loss:.1f} points, {rates}" if loss > 0 else "none measured"
