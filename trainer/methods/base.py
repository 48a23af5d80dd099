"""The base classes of methods. Most override `loss` alone, and keep their state in buffers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainer.methods.classifier import Classifier
from trainer.methods.optimisers import Adam
from trainer.methods.samples import Batch, Samples


class Correction(NamedTuple):
    """A trained method's mitigation, as each training sample's loss weight and logit offsets."""

    weights: Tensor
    offsets: Tensor


class Method(nn.Module):
    """Trains `self.network` on `data`. The loop calls `start`, `update`, `end_epoch`, `finish`."""

    sampling_weights: Tensor
    """If any is nonzero, batches are drawn with these weights, with replacement."""

    def __init__(
        self, data: Samples, settings: Mapping[str, Any], create_network: Callable[..., Classifier]
    ) -> None:
        super().__init__()
        self.data = data
        self.settings = settings
        self.create_network = create_network
        self.optimisers: list[Adam] = []
        self.register_buffer("sampling_weights", torch.zeros(len(data)))
        self.network = self.build_network()
        self.optimiser = self.create_optimiser(self.network.get_parameter_groups(settings))
        self.setup()

    @classmethod
    def deduplicate_variants(
        cls, variants: list[dict[str, Any]], data: Samples
    ) -> list[dict[str, Any]]:
        """Drop the `variants` that would train the same model on `data` as an earlier one."""
        return variants

    def build_network(self) -> Classifier:
        return self.create_network()

    def setup(self) -> None:
        """Create the method's buffers and auxiliary networks."""

    def start(self) -> None:
        """Run once before the first epoch, and after any first stage."""

    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.network(batch.inputs), batch.labels)

    def update(self, batch: Batch) -> Tensor:
        """Take one optimisation step on `batch`, and return the detached loss."""
        return step_optimiser(self.optimiser, self.loss(batch))

    def end_epoch(self) -> None:
        pass

    def finish(self, validation: Samples) -> None:
        """Adjust the trained network. `validation` may be empty."""

    def correction(self) -> Correction:
        """Return the weights and offsets that the best preset fine-tunes the backbone with."""
        sample_count = len(self.data)
        return Correction(torch.ones(sample_count), torch.zeros(sample_count, self.data.classes))

    def create_auxiliary_network(self, **overrides: Any) -> Classifier:
        """Create a second network that shares the optimiser of `self.network`."""
        return self.register_network(self.optimiser, self.create_network(**overrides))

    def register_network(self, optimiser: Adam, network: Classifier) -> Classifier:
        """Add the parameters of `network` to `optimiser`, and return `network`."""
        for group in network.get_parameter_groups(self.settings):
            optimiser.add_param_group(group)
        return network

    def create_optimiser(self, groups: Iterable[dict[str, Any]]) -> Adam:
        """Create an Adam on the loop's schedule. A group's `speed` multiplies its learning rate."""
        self.optimisers.append(Adam(groups))
        return self.optimisers[-1]


class TwoStage(Method):
    """A method that first trains a reference network, for `first_epochs`."""

    def setup(self) -> None:
        self.reference = self.create_network()
        groups = self.reference.get_parameter_groups(self.settings)
        self.reference_optimiser = self.create_optimiser(groups)

    def compute_reference_loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.reference(batch.inputs), batch.labels)

    def update_reference(self, batch: Batch) -> Tensor:
        return step_optimiser(self.reference_optimiser, self.compute_reference_loss(batch))


def step_optimiser(optimiser: Adam, loss: Tensor) -> Tensor:
    """Backpropagate `loss`, step `optimiser`, and return the detached loss."""
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.detach()


def compute_weighted_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    return (weights * compute_sample_losses(logits, labels)).mean()


def compute_sample_losses(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits, labels, reduction="none")


def get_label_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.softmax(dim=1).gather(1, labels[:, None])[:, 0]


def balance_weights(weights: Tensor, labels: Tensor) -> Tensor:
    """Rescale `weights` to a mean of 1, with the same total for each value in `labels`."""
    fractions = weights / (average_by_index(labels, weights) * torch.bincount(labels))[labels]
    return fractions / fractions.mean()


def average_by_index(indices: Tensor, values: Tensor, min_length: int = 0) -> Tensor:
    """Return the mean of `values` for each integer in `indices`, and 0 for an absent integer."""
    counts = torch.bincount(indices, minlength=min_length)
    return values.new_zeros(len(counts)).index_add(0, indices, values) / counts.clamp(min=1)
