"""A search, diagnosis or stress test as an outline for the terminal, HTML and the dashboard."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from trainer.audits.diagnosis import Diagnosis, MeasuredShortcut
from trainer.audits.failure_groups import FailureGroup
from trainer.audits.reliance import MeasuredAccuracy
from trainer.audits.stress import StressResult, TransformResult
from trainer.data.dataset import Dataset
from trainer.encoders.preprocessing import Preprocessing
from trainer.metrics.groups import Attribute, count_groups
from trainer.models.gallery import get_file_names, load_row_crops, rank_rows
from trainer.models.search_result import SearchResult
from trainer.reports import finding_tables, verdict
from trainer.reports.image_strips import IMAGES_PER_STRIP, Strip, make_group_strips
from trainer.reports.labels import format_interval
from trainer.reports.tables import BulletList, Table, drop_empty
from trainer.shortcuts.findings import Shortcut

_MAX_ILLUSTRATED_TRANSFORMS = 4
_THUMBNAIL_SIZE = (192, 192)
# By `MeasuredAccuracy.is_held_out`.
_IMAGE_DESCRIPTIONS = {
    True: "held-out images",
    False: "images, training images included",
    None: "images that the model may have been trained on",
}


class Section(NamedTuple):
    title: str
    text: str
    """Sentences, one per line."""
    strips: Callable[[], list[Strip]] = list
    """Loads the images on demand, since the terminal shows none."""


class Outline(NamedTuple):
    verdict: str
    sections: list[Section]
    limits: str = ""
    table: list[tuple[str, ...]] | None = None
    """The first row is the header."""
    data_verdict: verdict.VerdictText | None = None
    candidates: Table | None = None


def make_search_outline(result: SearchResult) -> Outline:
    """Return a section per shortcut of `result`, and for a `Diagnosis` per failure group too."""
    if isinstance(result, Diagnosis):
        return _make_diagnosis_outline(result)
    sections = [
        _make_shortcut_section(result, item, "a shortcut" if item.countered else "unclear")
        for item in result.shortcuts
    ]
    text = verdict.describe_verdict(result.data_verdict, _list_issues(result))
    candidates = finding_tables.make_candidates_table(result.findings.search)
    return Outline(result.verdict, sections, data_verdict=text, candidates=candidates)


def make_stress_outline(result: StressResult) -> Outline:
    """Return a table of all transforms, and a section for those that flip most predictions."""
    sections = [
        Section(item.sentence, _describe_flip_rate(item), partial(_load_flip_strips, result, item))
        for item in result.edits[:_MAX_ILLUSTRATED_TRANSFORMS]
        if item.flipped
    ]
    table: list[tuple[str, ...]] = [("Edit", "Flipped", "95% interval", "Images", "Mostly toward")]
    table += [
        (
            f"{item.title} (found in the data)" if item.shortcut else item.title,
            f"{item.share:.0%}",
            format_interval(item.interval),
            f"{item.pictures}, screened only" if item.was_only_screened else f"{item.pictures}",
            next(iter(item.toward), ""),
        )
        for item in result.edits
    ]
    limits = "\n".join([result.not_tested, *_list_issues(result)])
    return Outline(result.verdict, sections, limits, table)


def make_zero_shot_outline(dataset: Dataset, preprocessing: Preprocessing) -> Outline:
    """Return a section per zero-shot bias of `dataset`, with sample images of each group."""

    def load_strips(bias: Attribute, values: np.ndarray) -> list[Strip]:
        def load_images(label: int, value: int) -> tuple[list[np.ndarray], list[str]]:
            mask = (dataset.labels == label) & (values == value)
            rows = np.flatnonzero(mask)[:IMAGES_PER_STRIP]
            return load_row_crops(dataset, rows, preprocessing), get_file_names(dataset, rows)

        shape = len(dataset.target.values), len(bias.values)
        counts = count_groups(dataset.labels, values[:, None], shape)
        return make_group_strips(dataset.target, bias, counts, load_images)

    text = "These are a fair sample of each side. If many are misplaced, try other phrases."
    columns = list(zip(dataset.biases, dataset.bias_labels.T, strict=True))
    sections = [
        Section(bias.name, text, partial(load_strips, bias, values))
        for bias, values in columns[len(columns) - dataset.zero_shot_bias_count :]
    ]
    limits = "Figures by these groups are only as right as the guesses."
    return Outline("A model guessed these sides from your description.", sections, limits)


def _make_diagnosis_outline(result: Diagnosis) -> Outline:
    sections = []
    rows: list[tuple[str, ...]] = [("Finding", "Accuracy with it", "Against it", "Outcome")]
    for shortcut in [*result.shortcuts, *result.other_shortcuts]:
        status, reliance = "cannot be tested", shortcut.reliance
        if reliance and reliance.is_conclusive:
            status = "the model leans on it" if reliance.is_shown else "no reliance is shown"
        if shortcut.is_model_specific:
            status += "; Evenhand's own models do not, so `train` does not list it"
        pair = (reliance.with_it, reliance.against_it) if reliance else (None, None)
        rows.append((f"{shortcut.number}. {shortcut.name}", *map(_format_accuracy, pair), status))
        sections.append(_make_shortcut_section(result, shortcut, status, _list_reliance(shortcut)))
    sections += [_make_failure_section(result, group) for group in result.failure_groups]
    accuracy = [("Model", "Plain accuracy"), ("This model", _format_accuracy(result.accuracy))]
    steps = ["Test on images from another source before you deploy the model."]
    if result.shortcuts:
        steps.insert(0, "Remove it from the model with `evenhand repair` or `repair_model`.")
        steps.insert(1, "Add images that go against each finding that the model leans on.")
    limits = ["A shortcut that these images do not hold cannot show here."]
    limits += verdict.list_search_limits(result.findings.search)
    is_untested = not all(item and item.is_conclusive for item in result.reliances.values())
    text = verdict.VerdictText(
        result.verdict,
        bool(result.shortcuts or result.failure_groups or result.cautions or is_untested),
        drop_empty(Table("Findings", rows), Table("Models", list(accuracy))),
        drop_empty(
            BulletList(verdict.NEXT_TITLE, steps),
            BulletList(verdict.ISSUES_TITLE, _list_issues(result)),
            BulletList(verdict.UNKNOWNS_TITLE, limits),
        ),
        question="Does the model take a shortcut?",
    )
    return Outline(result.verdict, sections, data_verdict=text)


def _make_shortcut_section(
    result: SearchResult, shortcut: Shortcut, status: str, facts: Sequence[str] = ()
) -> Section:
    def load_images(label: int, value: int) -> tuple[list[np.ndarray], list[str]]:
        values = result.assignments.attribute_values[:, shortcut.number - 1]
        mask = (result.dataset.labels == label) & (values == value)
        rows = rank_rows(result.assignments, shortcut, mask)[:IMAGES_PER_STRIP]
        return result.load_crops(rows, shortcut), _make_captions(result, rows)

    groups = result.dataset.target, shortcut.default_attribute, np.array(shortcut.train_counts)
    return Section(
        f"{shortcut.number}. {shortcut.name}: {status}.",
        "\n".join([*facts, *finding_tables.list_finding_facts(shortcut)]),
        partial(make_group_strips, *groups, load_images, shortcut),
    )


def _make_failure_section(result: Diagnosis, group: FailureGroup) -> Section:
    def load_strips() -> list[Strip]:
        rows = result.sort_by_error(group.members)[: 2 * IMAGES_PER_STRIP]
        captions = _make_captions(result, rows)
        return [Strip("The worst answers first", result.load_crops(rows), captions)]

    scope = f"the class “{group.label}”" if group.label else "all classes"
    text = (
        f"It has {group.size:,} images. On those that had no part in choosing it, the model's "
        f"accuracy is {_format_accuracy(group.accuracy)}, against {group.usual_accuracy:.0%} on "
        f"{'the whole class' if group.label else 'their classes as a whole'}."
    )
    return Section(f"Failure group {group.number}. {group.name}, in {scope}.", text, load_strips)


def _list_issues(result: SearchResult | StressResult) -> list[str]:
    return [issue.message for issue in result.data_issues]


def _list_reliance(shortcut: MeasuredShortcut) -> list[str]:
    reliance = shortcut.reliance
    if reliance is None:
        return ["Next to no answered image goes against it, and no edit could make any."]
    low, high = (100 * bound for bound in reliance.interval)
    facts = [
        f"Within a class, the right answer's probability changes by {-100 * reliance.drop:+.0f} "
        f"points against it (95% interval {-high:+.0f} to {-low:+.0f})."
    ]
    if reliance.edited_pictures:
        facts.append(f"That counts {reliance.edited_pictures} edited copies.")
    if reliance.used_training_split:
        facts.append(
            "Too few held-out images go against it, and training images can hide reliance."
        )
    return facts


def _format_accuracy(accuracy: MeasuredAccuracy | None) -> str:
    if accuracy is None:
        return "unknown"
    images = f"{accuracy.pictures:,} {_IMAGE_DESCRIPTIONS[accuracy.is_held_out]}"
    return f"{accuracy.share:.0%} ({format_interval(accuracy.interval)}, on {images})"


def _describe_flip_rate(transform: TransformResult) -> str:
    """Return a sentence with the flip count of `transform`, its rate and the interval."""
    return (
        f"In all, it flips {transform.flipped} of {transform.pictures} answers: "
        f"{transform.share:.0%} (95% interval {format_interval(transform.interval)})."
    )


def _make_captions(result: SearchResult, rows: np.ndarray) -> list[str]:
    """Return the file name of each of `rows`, and any diagnosed model's result on it."""
    file_names = get_file_names(result.dataset, rows)
    if not isinstance(result, Diagnosis):
        return file_names
    predictions, names = result.predictions.take(rows), result.classes.names
    columns = file_names, predictions.predicted, predictions.is_answered, predictions.is_correct
    return [
        f"{name}\n{'Right' if is_correct else f'Wrong: {names[predicted]}'}"
        if is_answered
        else name
        for name, predicted, is_answered, is_correct in zip(*columns, strict=True)
    ]


def _load_flip_strips(result: StressResult, transform: TransformResult) -> list[Strip]:
    examples = result.get_examples(transform)
    before = [_make_thumbnail(example.before) for example in examples]
    after = [_make_thumbnail(example.after) for example in examples]
    return [
        Strip("Before", before, [example.predictions[0] for example in examples]),
        Strip("After", after, [example.predictions[1] for example in examples]),
    ]


def _make_thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(ImageOps.pad(image, _THUMBNAIL_SIZE, color="grey"))
