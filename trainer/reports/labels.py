"""The text of single values: rates, intervals, predictions and the headline metric."""

from collections.abc import Sequence
from typing import NamedTuple

from trainer.metrics.comparison import Gain
from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE, Attribute
from trainer.metrics.intervals import Interval
from trainer.metrics.measures import Metrics
from trainer.metrics.pooling import MIN_POOL_SIZE
from trainer.models.prediction import Prediction
from trainer.utils.text import format_names

INFERRED = (
    "This data has no bias labels, so the groups are inferred from the images. They can be "
    "wrong, and a shortcut that was not found is in none of them."
)
ONLY_CLASSES = (
    "The figures are by class alone. They cannot show a shortcut that was missed, so try the model "
    "on images from another source."
)
OOD_LABEL = "Unlike its training images"
TOO_FEW = "Too few images"
_MAX_NAMES = 4


class Headline(NamedTuple):
    """The lowest reliable group accuracy. `title` names the metric, such as "Worst group"."""

    title: str
    accuracy: float | None
    interval: Interval | None
    group_name: str


def format_percent(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.1%}"


def format_interval(interval: Interval | None) -> str:
    return "unknown" if interval is None else f"{interval[0]:.0%} to {interval[1]:.0%}"


def format_rate(rate: float | None, interval: Interval | None) -> str:
    """Return `rate` with its 95% `interval`, as in "82.4% (75% to 91%)"."""
    return "unknown" if rate is None else f"{rate:.1%} ({format_interval(interval)})"


def format_difference(gain: Gain) -> str:
    lower, upper = (100 * bound for bound in gain.interval)
    return f"{100 * gain.worst_group:+.1f} points (95% interval {lower:+.0f} to {upper:+.0f})"


def format_class(
    names: Sequence[str], index: int, probabilities: Sequence[float], threshold: float | None
) -> str:
    """Return the name of the class `index` with its probability, or with the `threshold` test."""
    if threshold is None:
        return f"{names[index]} ({probabilities[index]:.0%})"
    return f"{names[index]} ({format_threshold_comparison(names[1], probabilities[1], threshold)})"


def format_threshold_comparison(name: str, probability: float, threshold: float) -> str:
    relation = "over" if probability > threshold else "not over"
    return f"{name}: {probability:.0%}, {relation} the threshold of {100 * threshold:g}%"


def format_prediction(target: Attribute, prediction: Prediction) -> str:
    if prediction.unfamiliar:
        return OOD_LABEL
    index = target.values.index(prediction.label)
    probabilities = list(prediction.probabilities.values())
    return format_class(target.names, index, probabilities, prediction.threshold)


def list_coverage_gaps(metrics: Metrics) -> list[str]:
    """Return a sentence for each way in which `metrics` omit or pool images."""
    sentences = []
    if metrics.unanswered:
        total = metrics.count + metrics.unanswered
        sentences.append(f"{metrics.unanswered:,} of {total:,} images have no answer.")
    if metrics.untested:
        names = format_names(metrics.untested, _MAX_NAMES)
        sentences.append(f"Groups with no test image, which may be worse: {names}.")
    if metrics.ungrouped:
        sentences.append(
            f"{metrics.ungrouped:,} of {metrics.count:,} images lack a bias label and are in no "
            "group."
        )
    if small_count := count_small_groups(metrics):
        pooled = metrics.worst_pooled_group
        sentences.append(
            f"{'Groups' if metrics.has_biases else 'Classes'} with under {MIN_POOL_SIZE} images "
            f"are pooled: {small_count:,} of {len(metrics.groups):,}."
        )
        if pooled is None or pooled.is_partial:
            sentences.append("Even pooled, some have too few images to judge, and may be lower.")
    return sentences


def describe_missing_coverage(metrics: Metrics) -> str:
    return " ".join(list_coverage_gaps(metrics))


def get_headline(metrics: Metrics, is_inferred: bool = False) -> Headline:
    """Return the main metric of `metrics`. `is_inferred` says that the groups were inferred."""
    pooled = metrics.worst_pooled_group
    if not metrics.has_biases:
        title = "Lowest class"
    elif metrics.untested:
        title = "Worst measured group"
    elif count_small_groups(metrics):
        title = "Worst pooled group"
    else:
        title = "Worst inferred group" if is_inferred else "Worst group"
    if pooled is None:
        return Headline(title, None, None, "")
    return Headline(title, pooled.accuracy, pooled.interval, pooled.name)


def format_headline(headline: Headline) -> str:
    return TOO_FEW if headline.accuracy is None else format_percent(headline.accuracy)


def format_test_headline(metrics: Metrics, is_inferred: bool) -> str:
    """Return the headline of `metrics` as one short line, without its interval."""
    headline = get_headline(metrics, is_inferred)
    sentence = f"{headline.title} in testing: {format_headline(headline).lower()}"
    if count_small_groups(metrics, MIN_RELIABLE_GROUP_SIZE) and headline.accuracy is not None:
        return f"{sentence}, on too few images to be sure"
    return sentence


def count_small_groups(metrics: Metrics, min_size: int = MIN_POOL_SIZE) -> int:
    """Count the groups of `metrics` that have some images, but fewer than `min_size`."""
    return sum(0 < group.count < min_size for group in metrics.groups)


def get_average_title(metrics: Metrics) -> str:
    return "Average group" if metrics.has_biases else "Average class"
