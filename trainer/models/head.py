"""A model's ONNX head, which maps embeddings and an optional proxy to class probabilities."""

from collections.abc import Sequence

import numpy as np

from trainer.encoders import runtime
from trainer.methods.about import INTERVENTION_VALUE
from trainer.metrics.groups import UNKNOWN
from trainer.metrics.scores import Scores, predict_classes

INTERVENTION = "intervention"

_BATCH_SIZE = 4096


class OnnxHead:
    def __init__(self, graph: bytes, proxies: Sequence[np.ndarray]) -> None:
        """`proxies` holds one table per bias, with a row for each of its values."""
        self.graph = graph
        self.proxies = list(proxies)
        self._session = runtime.open_session(graph, threads=1)

    def predict_probabilities(
        self, embeddings: np.ndarray, proxy: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a row per row of `embeddings` and `proxy`. A single row of either is broadcast."""
        inputs = {"features": embeddings} | ({} if proxy is None else {INTERVENTION: proxy})
        outputs = []
        for start in range(0, max(map(len, inputs.values())), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            batch = {
                name: (array if len(array) == 1 else array[rows]).astype(np.float32)
                for name, array in inputs.items()
            }
            outputs.append(self._session.run(None, batch)[0])
        return np.concatenate(outputs)

    def get_proxies(self, bias_labels: np.ndarray) -> np.ndarray:
        """Return the concatenated proxies of `bias_labels`. UNKNOWN maps to the intervention."""
        pairs = zip(self.proxies, bias_labels.T, strict=True)
        return np.hstack(
            [np.where(ids[:, None] < 0, INTERVENTION_VALUE, table[ids]) for table, ids in pairs]
        )

    def interpolate_proxies(self, targets: Sequence[tuple[int, float]]) -> np.ndarray:
        """Return one proxy row, given a (value, weight) pair per bias in `targets`.

        Weight 0 gives the intervention, and weight 1 the value's proxy.
        """
        proxies = [
            INTERVENTION_VALUE + weight * (table[value] - INTERVENTION_VALUE)
            for table, (value, weight) in zip(self.proxies, targets, strict=True)
        ]
        return np.concatenate(proxies)[None]


def compute_scores(
    head: OnnxHead,
    embeddings: np.ndarray,
    labels: np.ndarray,
    bias_labels: np.ndarray,
    swap: bool = True,
    threshold: float | None = None,
) -> Scores:
    """Score `embeddings` with `head`.

    With `swap`, also measure the effect of swapping each proxy. That requires that the head's
    proxies represent the columns of `bias_labels`.
    """
    probabilities = head.predict_probabilities(embeddings)
    if not (swap and head.proxies):
        return Scores.from_probabilities(labels, bias_labels, probabilities, threshold)
    shifts = np.zeros((len(labels), len(head.proxies)), dtype=np.float32)
    flips = np.zeros_like(shifts)
    factual = head.predict_probabilities(embeddings, head.get_proxies(bias_labels))
    factual_classes = predict_classes(factual, threshold)
    for column, table in enumerate(head.proxies):
        swap_count = len(table) - 1
        for offset in range(1, len(table)):
            swapped = bias_labels.copy()
            swapped[:, column] = (swapped[:, column] + offset) % len(table)
            counterfactual = head.predict_probabilities(embeddings, head.get_proxies(swapped))
            # The total variation distance: for two classes, the change of either probability.
            shifts[:, column] += np.abs(counterfactual - factual).sum(axis=1) / 2 / swap_count
            is_flipped = predict_classes(counterfactual, threshold) != factual_classes
            flips[:, column] += is_flipped / swap_count
    shifts[bias_labels == UNKNOWN] = flips[bias_labels == UNKNOWN] = np.nan
    return Scores(labels, bias_labels, probabilities, shifts, flips, threshold)
