"""The search stage: pass features to `trainer.shortcuts.search` as arrays, and cache the result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.imaging.scanning import compute_digest
from trainer.data.tables.column_roles import list_label_columns
from trainer.shortcuts import search
from trainer.shortcuts.detectors import SearchData
from trainer.shortcuts.findings import Findings
from trainer.shortcuts.search_images import SearchImages
from trainer.training.features import Features
from trainer.utils import cache
from trainer.utils.progress import Progress
from trainer.zero_shot import topic_scan


def search_features(features: Features, scans_words: bool, progress: Progress) -> Findings:
    """Return the shortcuts in the train split of `features`, from the cache if possible.

    `scans_words` adds a scan of the image-text model's vocabulary.
    """
    train, encoder = features.embeddings.dataset.split("train"), features.embeddings.encoder
    scan = partial(topic_scan.scan_topics, train, encoder.preprocessing.framing, progress)

    def run_search() -> bytes:
        progress.log_info("Searching for shortcuts.")
        data = make_search_data(features, progress)
        return search.search_shortcuts(data, scan if scans_words else None).to_bytes()

    content = get_or_compute(
        features, f"findings/{scans_words and topic_scan.get_version()}", run_search
    )
    findings = Findings.from_bytes(content, features.by_split["train"], train.labels)
    if not (unsampled := features.embeddings.dataset.unsampled):
        return findings
    other_count = len(unsampled.split("train"))
    update = {
        "sampled_fraction": len(train) / (len(train) + other_count),
        "unchecked": [
            f"the {other_count:,} training images outside a random sample of {len(train):,}",
            *findings.search.unchecked,
        ],
    }
    return replace(findings, search=findings.search.model_copy(update=update))


def make_search_data(features: Features, progress: Progress) -> SearchData:
    """Return the arrays of `features` and access to their images, without any bias label."""
    dataset = features.embeddings.dataset.sort_by_split()
    images = SearchImages(
        dataset.paths,
        dataset.digests,
        _get_unused_columns(dataset),
        features.embeddings.training_encoder,
        features.projection,
        progress,
    )
    inputs = np.concatenate(list(features.by_split.values()))
    sizes = {split: len(rows) for split, rows in features.by_split.items()}
    return SearchData(inputs, dataset.labels, sizes, images, dataset.target.names)


def get_or_compute(features: Features, key: str, compute: Callable[[], bytes]) -> bytes:
    """Cache the result of `compute` by `key` and by all that the search of `features` reads."""
    dataset = features.embeddings.dataset
    columns = _get_unused_columns(dataset.sort_by_split())
    digest = compute_digest(
        "".join(
            [
                dataset.compute_fingerprint(),
                *dataset.digests,
                str(columns),
                key,
                *dataset.target.names,
            ]
        ).encode()
    )
    return cache.get_or_compute(
        f"{features.cache_namespace}/search-{search.get_version()}", digest, compute
    )


def _get_unused_columns(dataset: Dataset) -> dict[str, list[str]]:
    """Return the table columns of `dataset` that are not the target, the ID or a bias."""
    options, source = dataset.options, dataset.source
    used = (options.target, options.id_column, *(options.biases or ()), *source.biases)
    return dataset.read_columns(name for name in list_label_columns(source) if name not in used)
