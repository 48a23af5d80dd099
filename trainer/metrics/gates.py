"""Limits on a model's metrics, for a team's CI. A metric that was not measured misses its limit."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from trainer.utils.text import format_names

if TYPE_CHECKING:
    from trainer.metrics.measures import Metrics

GATES = {
    "min_worst_group": "worst_group_accuracy",
    "min_average_group": "average_group_accuracy",
    "min_worst_class": "worst_class_accuracy",
    "min_accuracy": "accuracy",
    "max_equal_odds": "equal_odds",
    "max_bias_gap": "bias_gaps",
}
# 30 correct of 30 puts the accuracy above 88% at 95% confidence; 10 of 10, only above 69%.
DEFAULT_MIN_GROUP_SIZE = 30

_TOLERANCE = 1e-9
_NO_GROUPS = (
    "The groups are unknown: these images have neither bias labels nor values from a shortcut "
    "search. Name a column with --bias, or use --min-worst-class for a limit on the classes."
)


def find_missed_limits(
    metrics: Metrics, limits: Mapping[str, float], min_group_size: int | None = None
) -> list[str]:
    """Return a message for each reason why `metrics` misses `limits`, whose keys are in `GATES`.

    Each group or class that a limit covers must have at least `min_group_size` images, by default
    `DEFAULT_MIN_GROUP_SIZE`. With no `limits`, a `min_group_size` is checked on the groups.
    """
    messages: list[str] = []
    if min_group_size and not limits:
        gate = "min_worst_group" if metrics.has_biases else "min_worst_class"
        messages += _check_coverage(metrics, gate, min_group_size)
    for gate, limit in limits.items():
        messages += _check_coverage(metrics, gate, min_group_size or DEFAULT_MIN_GROUP_SIZE)
        messages += _check_values(metrics, gate, limit)
    return list(dict.fromkeys(messages))


def _check_coverage(metrics: Metrics, gate: str, min_group_size: int) -> Iterator[str]:
    """Yield each reason why the images cannot support the limit `gate`."""
    if metrics.unanswered:
        total = metrics.count + metrics.unanswered
        yield f"{metrics.unanswered:,} of {total:,} images have no answer to judge."
    if sum(group.count > 0 for group in metrics.classes) < 2:
        yield "Fewer than two classes were measured, so a constant prediction would pass."

    if gate == "min_accuracy":
        counts = {"all images": metrics.count}
    elif gate == "min_worst_class":
        counts = {group.name: group.count for group in metrics.classes}
    else:
        counts = dict.fromkeys(metrics.untested, 0)
        counts |= {group.name: group.count for group in metrics.groups}
        if metrics.worst_group is None:
            yield _NO_GROUPS
        for bias in metrics.groups[0].bias:
            if len({group.bias[bias] for group in metrics.groups}) < 2:
                yield f"The bias {bias!r} has only one value, so it separates no groups."
    empty = [name for name, count in counts.items() if not count]
    small = {name: count for name, count in counts.items() if 0 < count < min_group_size}
    if empty:
        yield f"No image tests {format_names(empty)}."
    if small:
        yield (
            f"Too few images test {format_names(list(small))}: the smallest count is "
            f"{min(small.values())}, and --min-group-size is {min_group_size}."
        )


def _check_values(metrics: Metrics, gate: str, limit: float) -> Iterator[str]:
    """Yield a message per value that is unknown, outside `limit`, or outside it at worst."""

    def is_outside(value: float) -> bool:
        return (limit - value if gate.startswith("min") else value - limit) > _TOLERANCE

    field = GATES[gate]
    values = getattr(metrics, field)
    if isinstance(values, dict):
        entries = [(f"{field} of {b!r}", f"{field}/{b}", value) for b, value in values.items()]
    else:
        entries = [(field, field, values)]
    for name, key, value in entries or [(field, field, None)]:
        if value is None:
            yield f"{name} is unknown, and its limit is {limit:g}."
            continue
        worst_case = metrics.worst_cases.get(key, float(value))
        if is_outside(value):
            yield f"{name} is {value:.4g}, and its limit is {limit:g}."
        elif is_outside(worst_case):
            causes = ["opposite gaps do not cancel"] if gate == "max_bias_gap" else []
            if metrics.ungrouped:
                causes.append(f"the {metrics.ungrouped:,} images in no group count against it")
            yield (
                f"{name} is {value:.4g}, but {worst_case:.4g} if {' and '.join(causes)}. "
                f"Its limit is {limit:g}."
            )
