"""Occlusion heat maps: the drop in a prediction's log-odds when a region is masked.

They need no gradients or inner layers, and models with one backbone share the embeddings.
"""

import numpy as np
from PIL import Image

from trainer.encoders.preprocessing import PADDING
from trainer.metrics.scores import predict_classes
from trainer.models.model import Model

_GRID_SIZE = 7
_MASK_SIZE = 2  # In grid cells.
_MIN_LOG_ODDS_DROP = 1e-3  # Anything smaller is rounding error.
_HIGHLIGHT_COLOR = np.array([255, 230, 0])


def embed_occlusions(model: Model, crop: np.ndarray) -> np.ndarray:
    """Return the embedding of `crop`, followed by one per occlusion mask."""
    occluded = np.where(_make_masks(len(crop))[..., None], np.array(PADDING, np.uint8), crop)
    return model.encoder.encode(np.stack([crop, *occluded]))


def compute_heat_map(model: Model, embeddings: np.ndarray) -> np.ndarray:
    """Return each cell's mean drop in log-odds, given the `embeddings` of `embed_occlusions`."""
    probabilities = model.head.predict_probabilities(embeddings).astype(np.float64) + 1e-38
    predicted = predict_classes(probabilities[0], model.threshold)
    complement = np.delete(probabilities, predicted, axis=1).sum(axis=1)
    log_odds = np.log(probabilities[:, predicted] / complement)
    masks = _make_masks(_GRID_SIZE)
    return np.tensordot(log_odds[0] - log_odds[1:], masks, 1) / masks.sum(axis=0)


def is_blank(heat_map: np.ndarray) -> bool:
    """Return whether no mask lowers the log-odds in `heat_map`."""
    return not heat_map.max() >= _MIN_LOG_ODDS_DROP


def draw_heat_map(crop: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    """Return `crop` in dimmed grayscale, with `heat_map` as a colored overlay."""
    scaled = (heat_map.clip(min=0) / max(heat_map.max(), _MIN_LOG_ODDS_DROP)).astype(np.float32)
    resized = Image.fromarray(scaled).resize(crop.shape[:2], Image.Resampling.BICUBIC)
    alpha = 0.7 * np.asarray(resized).clip(0, 1)[..., None] ** 2
    gray = crop.mean(axis=2, keepdims=True)
    return ((1 - alpha) * 0.7 * gray + alpha * _HIGHLIGHT_COLOR).astype(np.uint8)


def _make_masks(size: int) -> np.ndarray:
    """Return a `size` by `size` boolean mask for each position of a sliding window."""
    cells = np.arange(size) * _GRID_SIZE // size
    starts = range(_GRID_SIZE - _MASK_SIZE + 1)
    windows = [(cells >= start) & (cells < start + _MASK_SIZE) for start in starts]
    return np.array([np.outer(rows, columns) for rows in windows for columns in windows])
