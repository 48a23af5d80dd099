"""A repair, or a comparison of two models, as an outline for the terminal and HTML."""

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageOps

from trainer.audits.model_comparison import AccuracyChange, ModelComparison
from trainer.encoders.preprocessing import Preprocessing
from trainer.models.gallery import load_row_crops
from trainer.repair.result import RepairResult
from trainer.reports.image_strips import Strip
from trainer.reports.sections import Outline, Section
from trainer.utils.text import format_names

_IMAGES_PER_STRIP, _THUMBNAIL_SIZE = 12, 192
_MAX_GROUP_ROWS = 40
_INTERVAL_NOTE = "Changes are in points, with paired 95% intervals."


def make_repair_outline(result: RepairResult) -> Outline:
    """Return the verdict and table of `result`, with images that it fixed and broke."""
    notes = [*result.cautions, *(issue.message for issue in result.data_issues)]
    assessment, source = result.assessment, result.source
    if assessment is None or source is None:
        return Outline(result.verdict, [], "\n".join(notes))

    def make_strips() -> list[Strip]:
        views = {"Now right": assessment.fixed, "Now wrong": assessment.broken}
        return [
            Strip(
                f"{title}: {len(items):,}",
                [_make_thumbnail(source.load_image(view)) for view in items[:_IMAGES_PER_STRIP]],
                [source.describe_view(view) for view in items[:_IMAGES_PER_STRIP]],
            )
            for title, items in views.items()
            if items
        ]

    text = f"The new weights were fitted against {format_names(result.shortcut_names)}."
    section = Section("Images that changed", "", make_strips)
    limits = "\n".join([text, _INTERVAL_NOTE, *notes])
    return Outline(result.verdict, [section], limits, _make_table(result.changes))


def make_comparison_outline(result: ModelComparison) -> Outline:
    """Return the verdict and table of `result`, with the images on which the models disagree."""
    dataset, (before, after) = result.dataset, result.predictions
    labels, indices = np.array(dataset.target.values)[dataset.labels], result.changed_indices
    preprocessing = Preprocessing(
        framing="whole", size=_THUMBNAIL_SIZE, value_range=dataset.value_range
    )

    def make_strips() -> list[Strip]:
        strips = []
        for title, predictions in (("Now wrong", before), ("Now right", after)):
            rows = indices[(predictions == labels)[indices]]
            shown = rows[:_IMAGES_PER_STRIP]
            if len(rows) and dataset.digests.any():
                captions = [f"{dataset.paths[i].name}: {before[i]} → {after[i]}" for i in shown]
                images = load_row_crops(dataset, shown, preprocessing)
                strips.append(Strip(f"{title}: {len(rows):,}", images, captions))
        return strips

    text = f"The models disagree on {len(indices):,} of {len(dataset):,} images."
    notes = [text, result.grouping, _INTERVAL_NOTE]
    if len(result.groups) > _MAX_GROUP_ROWS:
        notes.append(f"The table has the {_MAX_GROUP_ROWS} groups with the lowest change.")
    notes += [issue.message for issue in result.data_issues]
    table = _make_table([result.overall, *result.groups[:_MAX_GROUP_ROWS]])
    section = Section("Images that changed", "", make_strips)
    return Outline(result.verdict, [section], "\n".join(notes), table)


def _make_table(changes: Iterable[AccuracyChange]) -> list[tuple[str, ...]]:
    def format_row(row: AccuracyChange) -> tuple[str, ...]:
        change = "{:+.1f} ({:+.1f} to {:+.1f})".format(
            *(100 * np.array([row.change, *row.interval]))
        )
        return row.name, f"{row.image_count:,}", f"{row.before:.1%}", f"{row.after:.1%}", change

    return [("Group", "Images", "Before", "After", "Change"), *map(format_row, changes)]


def _make_thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(ImageOps.contain(image, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)))
