"""The project stage: from a dataset's embeddings to the features that later stages take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load, save

from trainer.data.imaging.scanning import compute_digest
from trainer.encoders.extraction import get_cache_namespace
from trainer.encoders.projection import Projection, fit_with_settings
from trainer.training.embedding import Embeddings
from trainer.utils import cache
from trainer.utils.progress import Progress
from trainer.utils.source_hash import hash_source


class Features(NamedTuple):
    """Projected embeddings: the input of the search, and of fast-mode training."""

    embeddings: Embeddings
    projection: Projection
    by_split: dict[str, np.ndarray]
    cache_namespace: str


def project_embeddings(
    embeddings: Embeddings, settings: Mapping[str, Any], seed: int, progress: Progress
) -> Features:
    """Fit a projection to the train split of `embeddings`, through the cache, and apply it."""
    dataset, _, by_split, encoder = embeddings
    namespace = (
        f"{get_cache_namespace(encoder)}/projection-{hash_source('encoders/projection.py')}/"
        f"{int(settings['components'])}/{settings['edge_weight']}/{seed}"
    )

    def fit() -> bytes:
        return save(vars(fit_with_settings(by_split["train"], encoder.layout, settings, seed)))

    progress.start_stage("Reducing the features", 1)
    key = compute_digest("".join(dataset.split("train").digests).encode())
    projection = Projection(**load(cache.get_or_compute(namespace, key, fit)))
    projected = {split: projection(rows) for split, rows in by_split.items()}
    progress.advance()
    return Features(embeddings, projection, projected, namespace)
