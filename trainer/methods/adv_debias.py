"""Adversarial debiasing (Wang et al. 2019): the encoder hides the biases from an adversary."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainer.methods.about import About, Knob
from trainer.methods.base import Method, step_optimiser
from trainer.methods.samples import Batch

ABOUT = About(
    title="AdvDebias",
    summary="Trains the representation so that an adversary cannot read the biases from it.",
    bias_labels="training",
    defaults={"layer_units": 128, "weight_decay": 0.01},
    knobs={"strength": Knob(1.0, 0, 1000, "The weight of the adversary's loss.")},
    search={"strength": (1.0, 0.3, 3.0)},
)


class AdvDebias(Method):
    def setup(self) -> None:
        self.adversaries = nn.ModuleList(
            nn.Sequential(nn.Linear(self.network.width, 64), nn.ReLU(), nn.Linear(64, value_count))
            for value_count in self.data.bias_values
        )
        # Against a slow adversary, the encoder would move the bias instead of removing it.
        self.adversary_optimiser = self.create_optimiser(
            [{"params": self.adversaries.parameters(), "speed": 5}]
        )

    def update(self, batch: Batch) -> Tensor:
        representation = self.network.encoder(batch.inputs)
        adversary_loss = self.compute_adversary_loss(representation.detach(), batch)
        step_optimiser(self.adversary_optimiser, adversary_loss)
        loss = cross_entropy(self.network.head(representation), batch.labels)
        step_optimiser(self.optimiser, loss + self.compute_penalty(representation, batch))
        return loss.detach()

    def compute_penalty(self, representation: Tensor, batch: Batch) -> Tensor:
        return -self.settings["strength"] * self.compute_adversary_loss(representation, batch)

    def compute_adversary_loss(self, representation: Tensor, batch: Batch) -> Tensor:
        """Sum over the biases the cross-entropy of predicting each from `representation`."""
        pairs = zip(self.adversaries, batch.bias_labels.T, strict=True)
        losses = [cross_entropy(adversary(representation), values) for adversary, values in pairs]
        return torch.stack(losses).sum()
