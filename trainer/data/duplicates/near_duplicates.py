"""Finding resized, recompressed, flipped, rotated and cropped copies in a data set.

Candidates come from 8×8 thumbnails, so a split is the same for every backbone. Embeddings give
the candidates for stronger crops and rotations. `alignment` decides each pair.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce

import numpy as np
from PIL import Image

from trainer.data.dataset import SPLITS, Dataset
from trainer.data.duplicates import alignment
from trainer.data.duplicates.alignment import (
    MARGIN,
    MAX_CROP_RESIDUAL,
    apply_orientation,
    verify_alignment,
)
from trainer.data.imaging import image_io, scanning
from trainer.utils import cache
from trainer.utils.parallel import limit_library_threads, map_with_prefetch
from trainer.utils.progress import Progress
from trainer.utils.source_hash import hash_source

_DESCRIPTOR_SIZE = 8
_TREE_COUNT, _LEAF_SIZE = 2, 512
_MAX_NEIGHBORS, _MAX_MISMATCHES = 32, 2
# Correlations of descriptors. The search across classes takes fewer candidates, to stay quick.
_MIN_SIMILARITY, _MIN_CROSS_CLASS_SIMILARITY = 0.65, 0.85

type Matcher = Callable[[tuple[int, int], np.ndarray, int], bool]
"""Whether two images match, given their indices, greyscale thumbnails and relative orientation."""


def find_pairs(dataset: Dataset, progress: Progress) -> np.ndarray:
    """Return index pairs of shape (n, 2) whose connected components are the near-duplicates."""
    load = _make_loader(dataset)

    def match(pair: tuple[int, int], thumbnails: np.ndarray, orientation: int) -> bool:
        return alignment.match_images(thumbnails, orientation, lambda: list(map(load, pair)))

    def search() -> np.ndarray:
        within = find_pairs_by_class(dataset, match, progress)
        across = _link_similar(dataset, np.arange(len(dataset)), match, is_cross_class=True)
        return np.concatenate([within, across])

    return _get_or_compute(search, dataset.pixel_hashes, dataset.labels, dataset.splits)


def find_pairs_by_class(dataset: Dataset, match: Matcher, progress: Progress) -> np.ndarray:
    """Return the pairs within each class that `match` accepts."""
    progress.start_stage("Looking for near copies", len(dataset))
    pairs = []
    for label in np.unique(dataset.labels):
        rows = np.flatnonzero(dataset.labels == label)
        pairs.append(_link_similar(dataset, rows, match))
        progress.advance(len(rows))
    return np.concatenate(pairs)


def find_cropped_pairs(dataset: Dataset, embeddings: np.ndarray) -> np.ndarray:
    """Return pairs of a val or test image and a copy of it in an earlier split.

    Each image is compared with its nearest neighbor by `embeddings`, which has a row per image.
    """

    def search() -> np.ndarray:
        load = _make_loader(dataset)
        pairs = []
        for index, split in enumerate(SPLITS):
            earlier = np.flatnonzero(np.isin(dataset.splits, SPLITS[:index]))
            if not len(earlier):
                continue
            references = embeddings[earlier].astype(np.float32)
            references /= np.linalg.norm(references, axis=1, keepdims=True) + 1e-6
            for rows in map(list, itertools.batched(np.flatnonzero(dataset.splits == split), 128)):
                similarities = embeddings[rows].astype(np.float32) @ references.T
                candidates = np.column_stack([rows, earlier[similarities.argmax(axis=1)]])
                grey = scanning.load_thumbnails(dataset, candidates.ravel()) @ image_io.LUMA
                fits = map_with_prefetch(alignment.align_cropped, np.split(grey, len(rows)))
                for pair, fit in zip(candidates, fits, strict=True):
                    if fit and verify_alignment([*map(load, pair)], fit, MAX_CROP_RESIDUAL):
                        pairs.append(pair)
        return np.array(pairs, np.int64)

    return _get_or_compute(search, dataset.pixel_hashes, dataset.splits, embeddings)


def _link_similar(
    dataset: Dataset, subset: np.ndarray, match: Matcher, is_cross_class: bool = False
) -> np.ndarray:
    """Link the images at the indices `subset` to their copies among them, in near-linear time."""
    is_query = dataset.splits[subset] != "train"
    # Copies within train matter only if a split is still to be made from it.
    is_query |= not all(split in dataset.splits for split in SPLITS)
    labels = dataset.labels[subset] if is_cross_class else None
    batches = np.split(subset, range(_LEAF_SIZE, len(subset), _LEAF_SIZE))
    descriptors = np.concatenate([_compute_descriptors(dataset, batch) for batch in batches])
    components = [{row} for row in range(len(descriptors))]
    pairs, mismatches = [], set()
    for rows in _iter_leaves(descriptors):
        thumbnails = scanning.load_thumbnails(dataset, subset[rows]) @ image_io.LUMA
        grey = dict(zip(rows, thumbnails, strict=True))
        for first, neighbors in _find_neighbors(descriptors, rows[is_query[rows]], rows, labels):
            mismatch_count = 0
            for second, orientation in neighbors:
                if second in components[first]:
                    continue
                pair = min(first, second), max(first, second)
                indices = subset[first], subset[second]
                pair_thumbnails = np.array([grey[first], grey[second]])
                if pair not in mismatches and match(indices, pair_thumbnails, orientation):
                    smaller, larger = sorted((components[first], components[second]), key=len)
                    larger |= smaller
                    for row in smaller:
                        components[row] = larger
                    pairs.append(pair)
                    continue
                mismatches.add(pair)
                mismatch_count += 1
                if mismatch_count == _MAX_MISMATCHES:
                    break
    return subset[np.array(pairs, np.int64).reshape(-1, 2)]


def _make_loader(dataset: Dataset) -> Callable[[int], np.ndarray]:
    """Return a cached function from an index of `dataset` to its greyscale verification image."""
    size = alignment.VERIFICATION_SIZE

    @lru_cache(maxsize=2048)
    def load_grey(row: int) -> np.ndarray:
        image = image_io.load_image(image_io.read_image_file(dataset.paths[row]), 2 * size)
        return np.asarray(image.convert("F").resize((size, size), Image.Resampling.BILINEAR))

    return load_grey


def _get_or_compute(search: Callable[[], np.ndarray], *inputs: np.ndarray) -> np.ndarray:
    """Cache the pairs from `search` under `inputs` and the source code of the search."""
    digest = hashlib.sha256(hash_source("data/duplicates/*.py", "data/imaging/*.py").encode())
    for array in inputs:
        digest.update(array.tobytes())

    def compute() -> bytes:
        with limit_library_threads():
            return search().tobytes()

    content = cache.get_or_compute("near-duplicates", digest.hexdigest(), compute)
    return np.frombuffer(content, np.int64).reshape(-1, 2)


def _compute_descriptors(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return the thumbnail centres of `rows`, scaled so that a dot product is a correlation."""
    thumbnails = scanning.load_thumbnails(dataset, rows)
    step = (scanning.THUMBNAIL_SIZE - 2 * MARGIN) // _DESCRIPTOR_SIZE
    centers = thumbnails[:, MARGIN:-MARGIN, MARGIN:-MARGIN].astype(np.float32)
    blocks = sum(centers[:, y::step, x::step] for y in range(step) for x in range(step))
    blocks = blocks - np.mean(blocks, axis=(1, 2), keepdims=True)
    return blocks / (np.sqrt(np.square(blocks).sum(axis=(1, 2, 3), keepdims=True)) + 1e-6)


def _iter_leaves(descriptors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the leaves of random projection trees: small sets of similar images."""
    if len(descriptors) <= _TREE_COUNT * _LEAF_SIZE:
        yield np.arange(len(descriptors))
        return
    half = _DESCRIPTOR_SIZE // 2
    quadrants = [apply_orientation(descriptors, index)[:, :half, :half] for index in range(8)]
    points = reduce(np.add, quadrants).reshape(len(descriptors), -1)  # Invariant to orientation.
    rng = np.random.default_rng(0)
    pending = [np.arange(len(descriptors))] * _TREE_COUNT
    while pending:
        rows = pending.pop()
        if len(rows) <= _LEAF_SIZE:
            yield rows
        else:
            start, end = points[rng.choice(rows, 2, replace=False)]
            order = np.argsort(points[rows] @ (start - end), kind="stable")
            pending += np.array_split(rows[order], 2)


def _find_neighbors(
    descriptors: np.ndarray, queries: np.ndarray, rows: np.ndarray, labels: np.ndarray | None
) -> Iterator[tuple[int, Iterator[tuple[int, int]]]]:
    """Yield each of `queries` with its nearest `rows` and its best orientation for each."""
    flat = descriptors[rows].reshape(len(rows), -1).T
    oriented = (apply_orientation(descriptors[queries], orientation) for orientation in range(8))
    scores = np.stack([batch.reshape(-1, len(flat)) @ flat for batch in oriented])
    similarities = scores.max(axis=0)
    if labels is None:
        is_candidate = similarities > _MIN_SIMILARITY
    else:
        is_candidate = similarities > _MIN_CROSS_CLASS_SIMILARITY
        is_candidate &= labels[queries, None] != labels[rows]
    for index, query in enumerate(queries.tolist()):
        nearest = np.flatnonzero(is_candidate[index])
        nearest = nearest[np.argsort(-similarities[index, nearest], kind="stable")[:_MAX_NEIGHBORS]]
        orientations = scores[:, index, nearest].argmax(axis=0)
        yield query, zip(rows[nearest].tolist(), orientations.tolist(), strict=True)
