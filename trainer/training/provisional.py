"""Provisional findings, shown while a long first search runs. Nothing stored depends on them."""

import time
from contextlib import suppress

import numpy as np

from trainer.data.dataset import DataOptions, Dataset
from trainer.data.imaging import image_io
from trainer.data.imaging.scanning import compute_digest
from trainer.data.loading import label_rows
from trainer.data.source import ImageFile, Source
from trainer.encoders.base import Encoder
from trainer.encoders.extraction import count_uncached
from trainer.metrics.groups import UNKNOWN, rank_within_groups
from trainer.shortcuts import evaluation, file_statistics, search
from trainer.shortcuts.detectors import SearchData, pixel_traits, run_detectors
from trainer.shortcuts.findings import MIN_TRAIN_IMAGES
from trainer.utils.errors import ImageError
from trainer.utils.parallel import map_with_prefetch
from trainer.utils.progress import Progress

_MAX_MEASURED_COUNT, _TIMEOUT_SECONDS = 500, 3
_SAMPLE_SIZE, _MIN_CLASS_SIZE = 600, 5
# With fewer uncached images than this multiple of the sample, the full search ends soon enough.
_MIN_UNCACHED_RATIO = 6
_MAX_NAME_COUNT = 3


def report_image_statistics(source: Source, options: DataOptions, progress: Progress) -> None:
    """Report the statistics that correlate with the class in a sample of an unsearched `source`."""
    labelled = label_rows(source, options)
    rows = np.flatnonzero((labelled.splits == "train") & (labelled.labels != UNKNOWN))
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_MEASURED_COUNT]
    paths = [source.rows[row].path for row in rows]
    if len(rows) < MIN_TRAIN_IMAGES or _are_statistics_cached(paths[:MIN_TRAIN_IMAGES:10]):
        return
    statistics, deadline = {}, time.monotonic() + _TIMEOUT_SECONDS
    for row, values in zip(rows, map_with_prefetch(_compute_statistics, paths), strict=True):
        if values:
            statistics[row] = values
        if len(statistics) >= MIN_TRAIN_IMAGES and time.monotonic() > deadline:
            break
    labels = np.unique(labelled.labels[list(statistics)], return_inverse=True)[1]
    if len(labels) < MIN_TRAIN_IMAGES or not labels.any():
        return
    data = SearchData(np.empty((len(labels), 0)), labels, {"train": len(labels)})
    scales = pixel_traits.iter_candidates(np.array(list(statistics.values())), data)
    screened = [evaluation.screen_candidate(data, "pixel_traits", item) for _, item, _ in scales]
    findings = sorted((item for item in screened if not item.status), key=evaluation.get_priority)
    text = "no pixel trait stands out yet. Marks, scenes and styles are still to be searched for."
    if findings:
        text = (
            f"the classes differ in {_format_names(findings)}. That may or may not be a shortcut."
        )
    progress.provisional(f"Provisional, from the pixels of {len(labels):,} images: {text}")


def select_sample(dataset: Dataset, encoder: Encoder) -> Dataset | None:
    """Return training images to search first, or None if embedding all of `dataset` is quick."""
    train = dataset.split("train")
    is_first = np.arange(len(train)) < _SAMPLE_SIZE  # The rows are ordered by a content hash.
    sample = train.take(is_first | (rank_within_groups(train.labels) < _MIN_CLASS_SIZE))
    is_slow = count_uncached(train.digests, encoder) >= _MIN_UNCACHED_RATIO * len(sample)
    return sample if is_slow and len(sample) >= _SAMPLE_SIZE else None


def report_findings(sample: SearchData, dataset: Dataset, progress: Progress) -> None:
    """Run every detector on `sample`, which is a part of `dataset`, and report the findings."""
    findings = search.evaluate_candidates(sample, run_detectors(sample))
    categories = {
        "Likely shortcuts": [finding for finding in findings if finding.status == "mitigated"],
        "Unclear": [finding for finding in findings if finding.status == "ambiguous"],
    }
    sentences = [f"{name}: {_format_names(items)}." for name, items in categories.items() if items]
    progress.provisional(
        f"Provisional, from a search of {len(sample.labels):,} of the "
        f"{len(dataset.split('train')):,} training images. "
        f"{' '.join(sentences) or 'Nothing yet.'} The search of them all may find more."
    )


def _format_names(findings: list[evaluation.Finding]) -> str:
    names = dict.fromkeys(finding.candidate.name for finding in findings)
    phrases = [f"“{name}”" if name else "something in the whole image" for name in names]
    text = ", ".join(phrases[:_MAX_NAME_COUNT])
    return f"{text} and more" if len(phrases) > _MAX_NAME_COUNT else text


def _are_statistics_cached(paths: list[ImageFile]) -> bool:
    with suppress(ImageError):
        return file_statistics.is_cached(
            compute_digest(image_io.read_image_file(path)) for path in paths
        )
    return False


def _compute_statistics(path: ImageFile) -> list[float] | None:
    """Return None if `path` is unreadable, which loading the dataset reports later."""
    with suppress(ImageError):
        return file_statistics.measure_file(image_io.read_image_file(path))[0]
    return None
