"""Results as plain text for the terminal."""

from collections.abc import Mapping, Sequence
from textwrap import fill, indent
from typing import Any

from trainer.experiments.formats import format_rows
from trainer.experiments.result import ExperimentResult
from trainer.metrics.groups import Attribute
from trainer.metrics.intervals import Interval
from trainer.metrics.measures import Metrics
from trainer.metrics.pooling import MIN_POOL_SIZE
from trainer.models.bias_matching import list_undecided_shortcuts
from trainer.models.collection import ModelCollection
from trainer.models.model import Model
from trainer.models.prediction import Prediction
from trainer.models.search_result import SearchResult
from trainer.reports import labels, model_tables, sections, verdict
from trainer.reports.tables import Block, BulletList
from trainer.shortcuts.findings import Shortcut
from trainer.shortcuts.search import FOLLOW_UP_DETECTOR

_NOTE_WIDTH = 100
_BIAS_METRIC_TITLES = {
    "bias_gaps": "Bias gap",
    "equal_odds": "Equal odds",
    "counter_p": "Counter@P",
    "flip_rate": "Flipped by a swap",
}


def format_models(models: Mapping[str, Model]) -> str:
    """Return the test metrics of `models`, and then the verdict on them and their data."""
    collection = ModelCollection(models)
    directories = [f"{collection.titles.get(name, name)}: {m.folder}" for name, m in models.items()]
    blocks: list[Block] = [
        model_tables.make_test_table(collection),
        BulletList("Directories", directories),
    ]
    hints = map(_format_hint, list_undecided_shortcuts(collection))
    text = _format_verdict(verdict.describe_training(collection))
    return "\n".join(["\n\n".join([*map(_format_block, blocks), text]), *hints])


def format_search(result: SearchResult) -> str:
    hints = [_format_hint(shortcut) for shortcut in result.shortcuts if shortcut.doubt]
    if any(shortcut.finder == FOLLOW_UP_DETECTOR for shortcut in result.shortcuts):
        hints.append("Train with --words too, or the findings and their numbers will differ.")
    if any(shortcut.is_nameless for shortcut in result.shortcuts):
        hints.append("--words suggests names, and --report FILE.html shows the images.")
    return "\n".join([format_outline(sections.make_search_outline(result)), *hints])


def format_outline(outline: sections.Outline) -> str:
    body = [f"{item.title}\n{indent(item.text, '   ')}".rstrip() for item in outline.sections]
    if outline.table:  # The table has all the information in the sections.
        body = [_format_table(outline.table)]
    if outline.candidates and not outline.candidates.is_empty:
        body.append(f"{outline.candidates.title}.")
    text = "\n".join(filter(None, [outline.verdict, *body, outline.limits]))
    return f"{text}\n\n{_format_verdict(outline.data_verdict)}" if outline.data_verdict else text


def format_metrics(metrics: Metrics, is_inferred: bool = False) -> str:
    """Return a table by group and a summary. `is_inferred` marks groups that a search found."""
    worst = metrics.worst_pooled_group
    heading = "inferred group" if is_inferred else "group" if metrics.has_biases else "class"
    groups = [(heading, "images", "accuracy in % (95% interval)")]
    for index, group in enumerate(metrics.groups):
        suffix = "  worst" if worst and worst.group_indices == [index] else ""
        accuracy = _format_percent(group.accuracy, group.interval) + suffix
        groups.append((group.name, f"{group.count:,}", accuracy))
    lowest = _format_headline(metrics)
    if worst and len(worst.group_indices) > 1:
        lowest += f", on {worst.name}"
    average = _format_metric(metrics, "average_group_accuracy")
    summary = [
        ("Images answered", f"{metrics.count:,} of {metrics.count + metrics.unanswered:,}"),
        ("Accuracy", _format_metric(metrics, "accuracy")),
        (f"{labels.get_average_title(metrics)} accuracy", average),
        (f"{labels.get_headline(metrics, is_inferred).title} accuracy", lowest),
    ]
    if metrics.has_biases and all(group.count >= MIN_POOL_SIZE for group in metrics.classes):
        summary.append(("Lowest class accuracy", _format_metric(metrics, "worst_class_accuracy")))
    for field, title in _BIAS_METRIC_TITLES.items():
        for bias, value in getattr(metrics, field).items():
            interval = metrics.intervals.get(f"{field}/{bias}")
            summary.append((f"{title}, {bias}", _format_percent(value, interval)))
    if metrics.threshold:
        summary.append(("Threshold", f"{metrics.threshold:g}"))
    coverage = labels.describe_missing_coverage(metrics)
    return f"{_format_table(groups)}\n\n{_format_table(summary)}\n{coverage}".rstrip()


def format_experiment(result: ExperimentResult) -> str:
    return f"{result.title}\n{_format_table(format_rows(result))}\n{result.method}"


def format_prediction(target: Attribute, record: Mapping[str, Any]) -> str:
    """Return one line for a `record` of `trainer.predict`, with the class names of `target`."""
    if "error" in record:
        return f"{record['path']}: error: {record['error']}"
    suffix = f", the largest of {record['faces']} faces" if record.get("faces", 1) > 1 else ""
    fields = {name: record[name] for name in Prediction.__annotations__ if name in record}
    return f"{record['path']}: {labels.format_prediction(target, Prediction(**fields))}{suffix}"


def _format_verdict(text: verdict.VerdictText) -> str:
    """Return `text` with its details first, so that its conclusions stay on a terminal's screen."""
    steps = [block for block in text.lists if block.title == verdict.NEXT_TITLE]
    details: list[Block] = [*text.evidence, *(block for block in text.lists if block not in steps)]
    conclusions: list[Block] = [*text.tables, *steps]
    headline = f"{text.question} {text.headline}"
    return "\n\n".join([*map(_format_block, details), headline, *map(_format_block, conclusions)])


def _format_block(block: Block) -> str:
    if isinstance(block, BulletList):
        return "\n- ".join([block.title, *block.lines])
    return f"{block.title}\n{_format_table(block.rows)}\n{fill(block.note, _NOTE_WIDTH)}".rstrip()


def _format_hint(shortcut: Shortcut) -> str:
    return f"If finding {shortcut.number} is a shortcut, train with --accept {shortcut.number}."


def _format_percent(value: float | None, interval: Interval | None) -> str:
    if value is None or interval is None:
        return "unknown"
    return f"{100 * value:.1f} ({100 * interval[0]:.1f}-{100 * interval[1]:.1f})"


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


def _format_headline(metrics: Metrics) -> str:
    worst = metrics.worst_pooled_group
    return _format_percent(worst.accuracy, worst.interval) if worst else labels.TOO_FEW.lower()


def _format_metric(metrics: Metrics, name: str) -> str:
    return _format_percent(getattr(metrics, name), metrics.intervals.get(name))
