"""The tensors that a method receives: a split's `Samples`, and each `Batch` of them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

_PER_SAMPLE_FIELDS = (
    "labels",
    "bias_labels",
    "search_confidence",
    "search_weights",
    "rejected_attributes",
)


class Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor
    indices: Tensor
    bias_labels: Tensor
    """One column per bias. A label-free method gets no columns."""


class CounterfactualPairs(NamedTuple):
    """The samples at `rows`, and `copies` of them in which only one shortcut's value differs."""

    rows: Tensor
    copies: Tensor
    weights: Tensor
    """They sum to 1 for each shortcut."""

    def select(self, sample_mask: Tensor) -> CounterfactualPairs:
        """Keep the pairs of the samples in `sample_mask`, with renumbered rows."""
        pair_mask = sample_mask[self.rows]
        rows = (sample_mask.cumsum(0) - 1)[self.rows[pair_mask]]
        weights = self.weights[pair_mask] * len(pair_mask) / pair_mask.sum().clamp(min=1)
        return CounterfactualPairs(rows, self.copies[pair_mask], weights)


@dataclass(frozen=True)
class Samples:
    inputs: Tensor
    """Features, or uint8 images. They may stay on the CPU while the labels are on a GPU."""
    labels: Tensor
    bias_labels: Tensor
    classes: int
    bias_values: tuple[int, ...]
    """The number of values of each bias."""
    search_confidence: Tensor | None = None
    search_weights: Tensor | None = None
    rejected_attributes: Tensor | None = None
    """One column of attribute values per shortcut that the user rejected."""
    pairs: CounterfactualPairs | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def drop_bias_labels(self) -> Self:
        return replace(self, bias_labels=self.labels.new_empty(len(self), 0), bias_values=())

    def take(self, rows: Tensor) -> Self:
        """Select `rows`, as indices or a boolean mask. Only a mask keeps `pairs`."""
        inputs = self.inputs[rows.to(self.inputs.device)]
        columns = {name: getattr(self, name) for name in _PER_SAMPLE_FIELDS}
        selected = {name: column[rows] for name, column in columns.items() if column is not None}
        pairs = self.pairs.select(rows) if self.pairs and rows.dtype == torch.bool else None
        return replace(self, inputs=inputs, pairs=pairs, **selected)

    @cached_property
    def label_confidence(self) -> Tensor:
        """The estimated probability that each label is correct; 1 without a search."""
        return torch.ones(len(self)) if self.search_confidence is None else self.search_confidence

    @cached_property
    def weights(self) -> Tensor:
        """The sample weights that mitigate the shortcuts found, or else `label_confidence`."""
        return self.label_confidence if self.search_weights is None else self.search_weights

    def preserve_rejected_skew(self, weights: Tensor) -> Tensor:
        """Rescale `weights` so that each rejected shortcut keeps its distribution in each class."""
        if self.rejected_attributes is None:
            return weights
        cells = torch.column_stack([self.labels, self.rejected_attributes])
        cells = cells.unique(dim=0, return_inverse=True)[1]

        def compute_fractions(values: Tensor) -> Tensor:
            return cells.bincount(values)[cells] / self.labels.bincount(values)[self.labels]

        original_fractions = compute_fractions(self.label_confidence + 1e-9)
        return weights * original_fractions / compute_fractions(weights + 1e-9)

    def regress_out_rejected(self) -> Self:
        """Subtract the rejected attributes' linear effect from the features, given the class."""
        if self.rejected_attributes is None or self.has_images:
            return self
        columns = [one_hot(column) for column in (self.labels, *self.rejected_attributes.T)]
        design_matrix = torch.cat(columns, dim=1).double()
        coefficients = (torch.linalg.pinv(design_matrix) @ self.inputs.double())[self.classes :]
        effects = design_matrix[:, self.classes :] @ coefficients
        return replace(self, inputs=self.inputs - effects.float())

    def get_batch(self, rows: Tensor) -> Batch:
        """Return the samples at `rows`. Images are flipped horizontally at random."""
        inputs = self.inputs.index_select(0, rows.to(self.inputs.device)).to(self.labels.device)
        if self.has_images:
            inputs = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, inputs.flip(2), inputs)
        return Batch(inputs, self.labels[rows], rows, self.bias_labels[rows])

    def assign_folds(self, count: int) -> Tensor:
        """Assign each sample to one of `count` folds, stratified by group."""
        folds = torch.empty_like(self.labels)
        folds[self.groups.argsort(stable=True)] = torch.arange(len(self)) % count
        return folds

    @property
    def has_images(self) -> bool:
        return self.inputs.ndim == 4

    @property
    def domain_count(self) -> int:
        return math.prod(self.bias_values)

    @cached_property
    def domains(self) -> Tensor:
        """Each sample's combination of bias values, as one index."""
        domains = torch.zeros_like(self.labels)
        for column, count in zip(self.bias_labels.T, self.bias_values, strict=True):
            domains = domains * count + column
        return domains

    @cached_property
    def groups(self) -> Tensor:
        """Each sample's combination of class and domain, as one index."""
        return self.labels * self.domain_count + self.domains

    @cached_property
    def group_counts(self) -> Tensor:
        """The sample counts, as a class-by-domain table."""
        counts = torch.bincount(self.groups, minlength=self.classes * self.domain_count)
        return counts.reshape(self.classes, -1)

    @cached_property
    def group_weights(self) -> Tensor:
        """Sample weights with a mean of 1 and the same total in every group."""
        weights = 1 / self.group_counts.flatten()[self.groups]
        return weights / weights.mean()

    @torch.no_grad()
    def compute_outputs(self, network: nn.Module) -> Tensor:
        """Apply `network` to all inputs, in batches and in evaluation mode."""
        was_training = network.training
        network.eval()
        batches = self.inputs.split(128 if self.has_images else 8192)
        outputs = torch.cat([network(batch.to(self.labels.device)) for batch in batches])
        network.train(was_training)
        return outputs

    def predict(self, network: nn.Module) -> Tensor:
        return self.compute_outputs(network).argmax(dim=1)

    def compute_group_accuracies(self, network: nn.Module) -> Tensor:
        """Return the accuracy of `network` in each group, and NaN for an empty group."""
        counts = self.group_counts.flatten()
        is_correct = self.predict(network) == self.labels
        return torch.bincount(self.groups[is_correct], minlength=len(counts)) / counts
