"""A task's images as points in two dimensions, where similar embeddings lie close together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainer.data.dataset import SPLITS
from trainer.data.imaging.scanning import compute_digest
from trainer.encoders.extraction import extract_embeddings, get_cache_namespace
from trainer.metrics.groups import UNKNOWN, Attribute, format_value_name
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery
from trainer.models.model import Model
from trainer.utils import cache
from trainer.utils.progress import Progress
from trainer.utils.source_hash import hash_source

# t-SNE is fitted to a sample of landmarks, which bounds its time for any number of images.
_MAX_LANDMARKS, _COMPONENT_COUNT, _NEIGHBOR_COUNT = 2000, 32, 5
_CHUNK_SIZE = 4096
_MARGIN = 0.02
UNKNOWN_NAME = "Not measured"


class Region(NamedTuple):
    """A rectangle in the coordinates of a map. The default is the whole map."""

    left: float = 0
    right: float = 1
    bottom: float = 0
    top: float = 1

    @property
    def has_area(self) -> bool:
        return self.left < self.right and self.bottom < self.top

    def contains(self, coordinates: np.ndarray) -> np.ndarray:
        x, y = coordinates.T
        return (self.left <= x) & (x <= self.right) & (self.bottom <= y) & (y <= self.top)


class Coloring(NamedTuple):
    """A partition of the images into named categories."""

    names: list[str]
    categories: np.ndarray
    """An index into `names` per image, or UNKNOWN."""

    def get_name(self, index: int) -> str:
        category = self.categories[index]
        return self.names[category] if category != UNKNOWN else UNKNOWN_NAME


@dataclass(frozen=True)
class DataMap:
    """An image's index counts through the splits of `gallery`, in the order of `SPLITS`."""

    gallery: Gallery
    coordinates: np.ndarray
    """N×2, from 0 to 1."""

    def select_images(self, region: Region, coloring: Coloring, category: int | None) -> np.ndarray:
        """Return the indices of the images in `region` and, unless it is None, in `category`."""
        is_selected = region.contains(self.coordinates)
        if category is not None:
            is_selected &= coloring.categories == category
        return np.flatnonzero(is_selected)

    def locate_image(self, index: int) -> tuple[str, int]:
        """Return the split of the image `index`, and its row there."""
        for split in SPLITS:
            if index < len(self.gallery.splits[split]):
                break
            index -= len(self.gallery.splits[split])
        return split, index

    def load_images(self, indices: np.ndarray) -> tuple[list[np.ndarray], list[str]]:
        """Return the crop and the file name of each of `indices`."""
        locations = list(map(self.locate_image, indices.tolist()))
        crops = [self.gallery.load_crops(split, [row])[0] for split, row in locations]
        return crops, [self.gallery.splits[split].paths[row].name for split, row in locations]

    def list_records(
        self, indices: np.ndarray, colorings: dict[str, Coloring]
    ) -> list[dict[str, Any]]:
        """Return a row for each of `indices`: its file, its coordinates and its `colorings`."""
        return [
            self.gallery.get_record(*self.locate_image(index))
            | dict(zip("xy", (round(float(v), 4) for v in self.coordinates[index]), strict=True))
            | {title: coloring.get_name(index) for title, coloring in colorings.items()}
            for index in indices.tolist()
        ]


def build_map(collection: ModelCollection, gallery: Gallery, progress: Progress) -> DataMap:
    """Map the images of `gallery` by their embeddings. The coordinates are cached on disk."""
    # A fine-tuned backbone has no cached embeddings, and has unlearned the shortcuts.
    encoder = min(collection.models.values(), key=lambda model: model.card.is_fine_tuned).encoder
    paths = np.concatenate([gallery.splits[split].paths for split in SPLITS])
    digests = np.concatenate([gallery.splits[split].digests for split in SPLITS])

    def load_embeddings(rows: np.ndarray) -> np.ndarray:
        return extract_embeddings(paths[rows], digests[rows], encoder, progress)

    content = cache.get_or_compute(
        f"{get_cache_namespace(encoder)}/map-{hash_source('models/data_map.py')}",
        compute_digest("".join(digests).encode()),
        lambda: compute_coordinates(load_embeddings, len(paths)).tobytes(),
    )
    return DataMap(gallery, np.frombuffer(content, np.float32).reshape(-1, 2))


def compute_coordinates(
    load_embeddings: Callable[[np.ndarray], np.ndarray], image_count: int
) -> np.ndarray:
    """Return float32 coordinates from 0 to 1 for `image_count` images.

    t-SNE places the landmarks, and each other image is at a weighted mean of its nearest ones.
    `load_embeddings` maps row indices to embeddings, and gets a chunk at a time to bound memory.
    """
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE
    from sklearn.neighbors import KNeighborsRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows = np.random.default_rng(0).permutation(image_count)
    landmarks, others = rows[:_MAX_LANDMARKS], rows[_MAX_LANDMARKS:]
    embeddings = load_embeddings(landmarks).astype(np.float32)
    pca = PCA(min(_COMPONENT_COUNT, *embeddings.shape), random_state=0)
    reducer = make_pipeline(StandardScaler(), pca)
    features = reducer.fit_transform(embeddings)
    tsne = TSNE(perplexity=min(30, len(landmarks) / 4), max_iter=500, random_state=0)
    coordinates = np.empty((image_count, 2), np.float32)
    coordinates[landmarks] = tsne.fit_transform(features)
    regressor = KNeighborsRegressor(_NEIGHBOR_COUNT, weights="distance")
    regressor.fit(features, coordinates[landmarks])
    for start in range(0, len(others), _CHUNK_SIZE):
        chunk = others[start : start + _CHUNK_SIZE]
        features = reducer.transform(load_embeddings(chunk).astype(np.float32))
        coordinates[chunk] = regressor.predict(features)
    coordinates -= coordinates.min(axis=0)
    return _MARGIN + (1 - 2 * _MARGIN) * coordinates / np.maximum(coordinates.max(axis=0), 1e-9)


def list_colorings(collection: ModelCollection, gallery: Gallery) -> dict[str, Coloring]:
    """Return, by title, the partitions by class, by each finding and by each model's errors."""

    def concatenate(get_values: Callable[[str], np.ndarray | None]) -> np.ndarray:
        by_split = ((get_values(split), len(gallery.splits[split])) for split in SPLITS)
        return np.concatenate([np.full(n, UNKNOWN) if v is None else v for v, n in by_split])

    def make_coloring(attribute: Attribute, categories: np.ndarray) -> Coloring:
        names = [format_value_name(attribute, value) for value in range(len(attribute.values))]
        return Coloring(names, categories)

    labels = concatenate(lambda split: gallery.splits[split].labels)
    colorings = {"Class": make_coloring(collection.card.target, labels)}
    for shortcut in collection.shortcuts:
        attribute = collection.annotations.get_attribute(shortcut)
        values = concatenate(
            partial(collection.annotations.get_attribute_values, shortcut=shortcut)
        )
        colorings[f"Finding {shortcut.number}: {attribute.name}"] = make_coloring(attribute, values)
    for name, model in collection.models.items():
        errors = concatenate(partial(_find_errors, model))
        colorings[f"Errors of {collection.titles[name]}"] = Coloring(["Right", "Wrong"], errors)
    return colorings


def _find_errors(model: Model, split: str) -> np.ndarray | None:
    """Return 1 where `model` is wrong in `split` and 0 where right. None unless it is held out."""
    scores = model.get_scores(split)
    if scores is None or (split == "val" and model.card.bias_labels == "validation"):
        return None
    return np.where(scores.is_answered, ~scores.is_correct, UNKNOWN)
