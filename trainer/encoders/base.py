"""`Encoder`, which computes embeddings with an ONNX graph, and the records that describe it."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from trainer.encoders import runtime
from trainer.encoders.preprocessing import Preprocessing
from trainer.utils.progress import SILENT, Progress

# Patch features are average-pooled to GRID×GRID cells, which preserves the spatial layout.
GRID = 3
# The key of the ONNX metadata property that holds the `EmbeddingLayout` as JSON.
LAYOUT_PROPERTY = "evenhand_layout"


class BackboneCard(BaseModel):
    name: str
    revision: str
    features: str
    pretrained: bool


@dataclass(frozen=True)
class EmbeddingLayout:
    """The columns of an embedding: for each block, its pooled features and then each cell's."""

    pooled: int
    """The width of the pooled features."""
    patch: int = 0
    """The width of one grid cell's features. 0 for an encoder with no patch features."""
    blocks: int = 1

    @property
    def width(self) -> int:
        return self.blocks * (self.pooled + GRID**2 * self.patch)

    def split(self, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pooled (N×blocks×D) and grid (N×blocks×cells×D) views of `embeddings`."""
        by_block = embeddings.reshape(len(embeddings), self.blocks, -1)
        cells = by_block[..., self.pooled :].reshape(*by_block.shape[:2], GRID**2, self.patch)
        return by_block[..., : self.pooled], cells


class Encoder:
    """Computes embeddings with the self-contained ONNX graph at `path`.

    Its input is `image`, uint8 N×H×W×3. Its outputs are `features` and, optionally, `patches`.
    """

    def __init__(self, card: BackboneCard, preprocessing: Preprocessing, path: Path) -> None:
        self.card = card
        self.preprocessing = preprocessing
        self._path = path

    @cached_property
    def layout(self) -> EmbeddingLayout:
        session = runtime.get_session(self.get_graph())
        if layout_json := session.get_modelmeta().custom_metadata_map.get(LAYOUT_PROPERTY):
            return EmbeddingLayout(**json.loads(layout_json))
        return EmbeddingLayout(session.get_outputs()[0].shape[1])

    @property
    def key(self) -> str:
        """The cache key, which is equal for encoders that compute equal embeddings."""
        return f"{self.digest}/{self.preprocessing.cache_key}"

    @cached_property
    def digest(self) -> str:
        """The hash of the graph's file. Raises if the graph refers to external files."""
        return hashlib.sha256(runtime.read_self_contained(self._path)).hexdigest()[:32]

    def get_graph(self, progress: Progress = SILENT) -> Path:
        """Return the path of the graph. A subclass may create it first, and report `progress`."""
        _ = self.digest  # Validates the file before its first use.
        return self._path

    def encode(self, pixels: np.ndarray) -> np.ndarray:
        """Return the embeddings of `pixels`, a batch of crops from `preprocessing`."""
        return runtime.encode_with_graph(self.get_graph(), pixels)
