"""The interface to a model's last linear layer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trainer.audits.external_model import ExternalPredictor


class LinearWeights(NamedTuple):
    matrix: np.ndarray
    """Features by outputs. A binary model may have one output, for the second class."""
    bias: np.ndarray | None


class LastLayer(ABC):
    predictor: ExternalPredictor
    weights: LinearWeights

    @abstractmethod
    def compute_features(self, inputs: Sequence[Any]) -> np.ndarray:
        """Return the layer's input for a batch of the predictor's preprocessed `inputs`."""

    @abstractmethod
    def replace_weights(self, weights: LinearWeights) -> ExternalPredictor:
        """Return the predictor of a copy of the model, with `weights` in this layer."""
