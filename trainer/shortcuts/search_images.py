"""The detectors' access to a dataset's images: statistics, patch features and pixels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image

from trainer.encoders import extraction
from trainer.encoders.base import Encoder
from trainer.encoders.patches import KeyPatches
from trainer.encoders.projection import Projection
from trainer.shortcuts import file_statistics
from trainer.shortcuts.image_statistics import LOG_ASPECT_RATIO_COLUMN
from trainer.utils.progress import Progress


@dataclass(eq=False, repr=False)
class SearchImages:
    paths: np.ndarray
    digests: np.ndarray
    columns: Mapping[str, list[str]]
    """The cells of the table's unused columns, by name."""
    encoder: Encoder
    project: Projection | None
    """From the encoder's output to `SearchData.embeddings`. None outside a search."""
    progress: Progress

    @property
    def statistics(self) -> np.ndarray:
        """A row per image, and a column for each of `image_statistics.STATISTICS`."""
        return self._measurements[0]

    @property
    def metadata(self) -> dict[str, list[str]]:
        """Columns of camera and format metadata, with "" where a file has none."""
        return self._measurements[1]

    @cached_property
    def all_columns(self) -> dict[str, list[str]]:
        """`metadata` and `columns` together, under distinct names."""
        return {
            f"{name} (file metadata)" if name in self.columns else name: cells
            for name, cells in self.metadata.items()
        } | dict(self.columns)

    @cached_property
    def aspect_ratios(self) -> np.ndarray:
        """Each image's width over its height."""
        return np.exp(self.statistics[:, LOG_ASPECT_RATIO_COLUMN])

    def get_key_patches(self, rows: np.ndarray) -> KeyPatches:
        paths, digests = self.paths[rows], self.digests[rows]
        return extraction.extract_key_patches(paths, digests, self.encoder, self.progress)

    def get_patch_maps(self, rows: np.ndarray) -> np.ndarray:
        paths, digests = self.paths[rows], self.digests[rows]
        return extraction.extract_patch_maps(paths, digests, self.encoder, self.progress)

    def load_image(self, row: int) -> Image.Image:
        """Return the image in `row` before it is cropped for the encoder."""
        content = extraction.read_unchanged(self.paths[row], self.digests[row])
        return self.encoder.preprocessing.load(content)

    def crop_image(self, image: Image.Image) -> np.ndarray:
        return self.encoder.preprocessing.crop_image(image)

    def embed(self, crops: Iterable[np.ndarray]) -> np.ndarray:
        """Return the projected embeddings of `crops`, from the cache if possible."""
        assert self.project is not None
        return self.project(extraction.extract_from_pixels(crops, self.encoder))

    @cached_property
    def _measurements(self) -> tuple[np.ndarray, dict[str, list[str]]]:
        value_range = self.encoder.preprocessing.value_range
        return file_statistics.measure_files(self.paths, self.digests, self.progress, value_range)
