"""DebiAN (Li et al. 2022): a discoverer splits each class into the two groups on which the
classifier's confidence differs most, and the classifier upweights the worse group."""

import torch
from torch import Tensor

from trainer.methods.about import About
from trainer.methods.base import (
    Method,
    average_by_index,
    compute_weighted_loss,
    get_label_probabilities,
    step_optimiser,
)
from trainer.methods.samples import Batch

ABOUT = About(
    title="DebiAN",
    summary="Alternates between discovering an unfair split of each class and evening it out.",
    defaults={"weight_decay": 0.003},
    cost=2,
)

_EPSILON = 1e-6


class DebiAN(Method):
    def setup(self) -> None:
        self.discoverer = self.create_network()
        # With constant outputs the two groups are identical, and the discoverer has no gradient.
        torch.nn.init.normal_(self.discoverer.head.weight, std=0.1 / self.discoverer.width**0.5)
        groups = self.discoverer.get_parameter_groups(self.settings)
        self.discoverer_optimiser = self.create_optimiser(groups)

    def update(self, batch: Batch) -> Tensor:
        logits = self.network(batch.inputs)
        membership = self.discoverer(batch.inputs).gather(1, batch.labels[:, None])[:, 0].sigmoid()
        confidence = get_label_probabilities(logits.detach(), batch.labels)
        weights, loss = self.compute_weights_and_loss(confidence, membership, batch.labels)
        step_optimiser(self.discoverer_optimiser, loss)
        return step_optimiser(self.optimiser, compute_weighted_loss(logits, batch.labels, weights))

    def compute_weights_and_loss(
        self, confidence: Tensor, membership: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the classifier's sample weights and the discoverer's loss.

        Per sample, `confidence` is the probability of the label, and `membership` of group 1.
        """
        fraction = average_by_index(labels, membership)
        inside = average_by_index(labels, membership * confidence) / (fraction + _EPSILON)
        outside = average_by_index(labels, (1 - membership) * confidence) / (
            1 - fraction + _EPSILON
        )
        violation = -((inside - outside).abs() + _EPSILON).log()
        imbalance = -(1 - (2 * fraction - 1).abs() + _EPSILON).log()
        weights = 1 + torch.where((inside >= outside)[labels], 1 - membership, membership)
        return weights.detach(), (violation + imbalance)[labels.unique()].mean()
