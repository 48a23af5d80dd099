"""Charts of metrics by group. `assessments` are keyed by the model's display name."""

from collections.abc import Collection, Mapping
from typing import Any

from trainer.methods import palette, registry
from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE, compute_aligned_fraction, is_aligned
from trainer.metrics.intervals import Interval
from trainer.metrics.measures import Assessment, Group
from trainer.models.collection import ModelCollection
from trainer.models.worst_group import measure_finding
from trainer.reports.charts import GREY, Chart, make_bar_spec, make_interval_spec
from trainer.reports.model_tables import list_held_out_methods
from trainer.shortcuts.findings import Shortcut

_MAX_GROUPS = 60
_ALIGNED_COLOR = "#B8860B"
# The title and caption of each per-bias field of `Metrics`.
_GAP_METRICS = {
    "bias_gaps": (
        "Bias gap",
        "Accuracy where the shortcut helps, against where it misleads. 0 is fair. Opposite gaps "
        "in two classes can cancel, so read it beside equal odds.",
    ),
    "equal_odds": (
        "Equal odds",
        "How far accuracy differs between a bias's values, averaged over the classes. 0 is fair.",
    ),
    "counter_p": (
        "Effect of a proxy swap",
        "Counter@P: how far a swap moves the probability. A large effect means that the proxy "
        "carries the shortcut.",
    ),
    "flip_rate": ("Answers that a swap flips", "The share of test images that change class."),
}


def index_by_title(assessments: Mapping[str, Assessment]) -> dict[str, Assessment]:
    return {registry.get_title(method): assessment for method, assessment in assessments.items()}


def make_accuracy_chart(
    assessments: Mapping[str, Assessment], title: str = "Accuracy by group", clickable: bool = False
) -> Chart:
    """Chart each model's accuracy per group, on at most the `_MAX_GROUPS` lowest groups."""
    first = next(iter(assessments.values()))
    rows, records = [], []
    for index, train_count in enumerate(first.train_counts.ravel().tolist()):
        for model, assessment in assessments.items():
            group, worst = assessment.metrics.groups[index], assessment.metrics.worst_pooled_group
            point = _make_point(format_row_name(group), model, group.accuracy, group.interval)
            if group.count:
                is_worst = worst and worst.group_indices == [index]
                rows.append(point | {"mark": "worst" if is_worst else ""})
            records.append(
                {"group": group.name, "model": model, "train": train_count, "pictures": group.count}
                | {"accuracy": group.accuracy, "low": point["low"], "high": point["high"]}
            )
    ranked = list(dict.fromkeys(row["row"] for row in sorted(rows, key=lambda row: row["value"])))
    if len(ranked) > _MAX_GROUPS:
        lowest = set(ranked[:_MAX_GROUPS])
        rows = [row for row in rows if row["row"] in lowest]
        title = f"{title}: the {_MAX_GROUPS} weakest"
    empty = [group.name for group in first.metrics.groups if not group.count]
    caption = f"Unknown, with no images: {'; '.join(empty[:_MAX_GROUPS])}" if empty else ""
    spec = make_interval_spec(rows, title, "Accuracy", clickable=clickable)
    return Chart(title, spec, records, caption)


def make_group_chart(assessments: Mapping[str, Assessment], group_index: int) -> Chart:
    """Chart each model's accuracy on the group `group_index`."""
    colors = palette.get_colours(list(assessments))
    rows = [
        {"row": model, "value": assessment.metrics.groups[group_index].accuracy, "colour": color}
        for (model, assessment), color in zip(assessments.items(), colors, strict=True)
    ]
    title = "Accuracy on this group"
    records = [{"model": row["row"], "accuracy": row["value"]} for row in rows]
    return Chart(title, make_bar_spec(rows, title, "Accuracy", ".0%"), records)


def make_skew_chart(assessment: Assessment) -> Chart:
    """Chart the number of training images per group, and highlight the aligned groups."""
    counts = assessment.train_counts
    colors = [_ALIGNED_COLOR if flag else GREY for flag in is_aligned(counts).flat]
    rows: list[dict[str, Any]] = [
        {"row": group.name, "value": int(count), "colour": color}
        for group, count, color in zip(assessment.metrics.groups, counts.flat, colors, strict=True)
    ]
    records = [{"group": row["row"], "pictures": row["value"]} for row in rows]
    caption = ""
    if assessment.biases and counts.any():
        caption = (
            f"{compute_aligned_fraction(counts):.0%} of the training images are in the "
            "coloured groups, where every bias points to the right class. A model can do well on "
            "those and ignore its subject."
        )
    if len(rows) > _MAX_GROUPS:
        rows = sorted(rows, key=lambda row: -row["value"])[:_MAX_GROUPS]
    title = "Training images by group"
    return Chart(title, make_bar_spec(rows, title, "Images", ","), records, caption)


def make_gap_charts(assessments: Mapping[str, Assessment]) -> list[Chart]:
    """Return a chart for each per-bias metric that `assessments` have values for."""
    charts = []
    for field, (title, caption) in _GAP_METRICS.items():
        points = [
            _make_point(bias, model, value, assessment.metrics.intervals.get(f"{field}/{bias}"))
            for model, assessment in assessments.items()
            for bias, value in getattr(assessment.metrics, field).items()
            if value is not None
        ]
        if points:
            rows = [point | {"mark": ""} for point in points]
            spec = make_interval_spec(rows, title, title, full_scale=False)
            charts.append(Chart(title, spec, points, caption))
    return charts


def make_reliance_chart(
    collection: ModelCollection, shortcut: Shortcut, methods: Collection[str]
) -> Chart:
    """Chart the accuracy of `methods` on images aligned and in conflict with `shortcut`.

    It uses the measurement of the findings table, so that the two show the same numbers.
    """
    rows: list[dict[str, Any]] = []
    for method in (name for name in list_held_out_methods(collection) if name in methods):
        result, title = measure_finding(collection, method, shortcut), collection.titles[method]
        accuracies = {"with": result.aligned_accuracy, "against": result.conflicting_accuracy}
        rows += [
            {"row": f"{title}, {subset} it ({accuracy.image_count:,})", "value": accuracy.rate}
            | {"colour": palette.get_colour(method)}
            for subset, accuracy in accuracies.items()
            if accuracy and accuracy.image_count
        ]
    title = "Accuracy with it and against it"
    records = [{"pictures": row["row"], "accuracy": row["value"]} for row in rows]
    caption = "On held-out images or edited copies. A missing bar has too few of them."
    return Chart(title, make_bar_spec(rows, title, "Accuracy", ".0%"), records, caption)


def format_row_name(group: Group) -> str:
    warning = ", too few to judge" if group.count < MIN_RELIABLE_GROUP_SIZE else ""
    return f"{group.name} ({group.count:,}{warning})"


def _make_point(
    row: str, model: str, value: float | None, interval: Interval | None
) -> dict[str, Any]:
    low, high = interval or (None, None)
    return {"row": row, "model": model, "value": value, "low": low, "high": high}
