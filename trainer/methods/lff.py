"""Learning from Failure (Nam et al. 2020): upweights samples with a high biased-model loss."""

import torch
from torch import Tensor

from trainer.methods.about import About, Knob
from trainer.methods.base import Method, compute_sample_losses, get_label_probabilities
from trainer.methods.samples import Batch

ABOUT = About(
    title="LfF",
    summary="Trains a biased model beside the real one, and stresses what the biased one fails.",
    knobs={
        "q": Knob(0.7, 0.01, 1, "The exponent of the generalised cross-entropy."),
        "memory": Knob(0.7, 0, 1, "How much of a sample's earlier loss its average keeps."),
    },
    defaults={"weight_decay": 0.01},
    cost=2,
)


def compute_gce_loss(logits: Tensor, labels: Tensor, q: float) -> Tensor:
    """Return the generalised cross-entropy: the mean of (1 − P(label)^`q`) / `q`."""
    return ((1 - get_label_probabilities(logits, labels).clamp(min=1e-8) ** q) / q).mean()


class LfF(Method):
    average_losses: Tensor

    def setup(self) -> None:
        self.biased = self.create_auxiliary_network()
        self.register_buffer("average_losses", torch.zeros(2, len(self.data)))

    def loss(self, batch: Batch) -> Tensor:
        biased_logits = self.biased(batch.inputs)
        losses = compute_sample_losses(self.network(batch.inputs), batch.labels)
        biased_losses = compute_sample_losses(biased_logits, batch.labels)
        weights = self.compute_difficulty(batch, torch.stack([biased_losses, losses]))
        gce_loss = compute_gce_loss(biased_logits, batch.labels, self.settings["q"])
        return gce_loss + (weights * losses).mean()

    @torch.no_grad()
    def compute_difficulty(self, batch: Batch, losses: Tensor) -> Tensor:
        """Return biased / (biased + debiased) loss per sample, from the two rows of `losses`.

        Each row updates a moving average, which is divided by its maximum in the sample's class.
        """
        averages = losses.lerp(self.average_losses[:, batch.indices], self.settings["memory"])
        self.average_losses[:, batch.indices] = averages
        class_maxima = torch.zeros(2, self.data.classes).scatter_reduce(
            1, self.data.labels.expand(2, -1), self.average_losses, "amax"
        )
        biased, debiased = averages / class_maxima[:, batch.labels].clamp(min=1e-8)
        return biased / (biased + debiased + 1e-8)
