"""Automatic feature reweighting (Qiu et al. 2023): the last layer is refitted on held-out
training images, with more weight on those whose label the first fit finds improbable."""

import torch
from torch import Tensor

from trainer.methods.about import About, Knob
from trainer.methods.base import Method, compute_weighted_loss, get_label_probabilities
from trainer.methods.optimisers import minimise
from trainer.methods.samples import Samples

ABOUT = About(
    title="AFR",
    summary="Refits the last layer on held-out images, stressing those that it got wrong.",
    bias_labels="selection",
    defaults={"weight_decay": 0.1},
    knobs={
        "gamma": Knob(6.0, 0, 100, "How sharply the weights favour wrong answers."),
        "pull": Knob(0.1, 0, 1000, "The L2 penalty on leaving the first fit."),
        "held_share": Knob(0.2, 0.05, 0.95, "The share of training images kept for the refit."),
    },
    search={"gamma": (6.0, 4.0, 10.0), "pull": (0.1, 0.5)},
)


class AFR(Method):
    def start(self) -> None:
        held_out_count = max(1, round(self.settings["held_share"] * len(self.data)))
        self.sampling_weights = (torch.randperm(len(self.data)) >= held_out_count).float()

    def finish(self, validation: Samples) -> None:
        held_out, head = self.data.take(self.sampling_weights == 0), self.network.head
        embeddings = held_out.compute_outputs(self.network.encoder)
        weights = self.compute_weights(head(embeddings).detach(), held_out.labels)
        initial_weight = head.weight.detach().clone()

        def compute_loss() -> Tensor:
            loss = compute_weighted_loss(head(embeddings), held_out.labels, weights)
            return loss + self.settings["pull"] * (head.weight - initial_weight).square().sum()

        minimise([head.weight, head.intercept], compute_loss)

    def compute_weights(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return exp(−gamma × the label's probability) / class size, scaled to a mean of 1."""
        exponents = -self.settings["gamma"] * get_label_probabilities(logits, labels)
        weights = (exponents - exponents.max()).exp() / torch.bincount(labels)[labels]
        return weights / weights.mean()
