"""EnD (Tartaglione et al. 2021): two terms on the cosine similarities within a batch."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from trainer.methods.about import FEWER_STEPS, About, Knob
from trainer.methods.base import Method
from trainer.methods.samples import Batch

ABOUT = About(
    title="EnD",
    summary="Pulls a class together across bias values, and pushes one value's images apart.",
    bias_labels="training",
    defaults={"layer_units": 128, "weight_decay": 0.01} | FEWER_STEPS,
    knobs={
        "disentangle": Knob(0.3, 0, 1000, "The weight of the term on pairs that share a bias."),
        "entangle": Knob(10.0, 0, 1000, "The weight of the term on one class across biases."),
    },
    search={"entangle": (10.0, 3.0, 30.0)},
)


class EnD(Method):
    def loss(self, batch: Batch) -> Tensor:
        representation = self.network.encoder(batch.inputs)
        loss = cross_entropy(self.network.head(representation), batch.labels)
        return loss + self.compute_penalty(representation, batch)

    def compute_penalty(self, representation: Tensor, batch: Batch) -> Tensor:
        """Penalise similarity within a bias value, and dissimilarity across values in a class."""
        directions = normalize(representation)
        similarity = directions @ directions.T
        same_class = batch.labels[:, None] == batch.labels
        off_diagonal = ~torch.eye(len(similarity), dtype=torch.bool)
        repulsion, attraction = torch.zeros(2, *similarity.shape)
        for values in batch.bias_labels.T:
            same_bias = values[:, None] == values
            repulsion += _split_weight(self.settings["disentangle"], same_bias & off_diagonal)
            attraction += _split_weight(self.settings["entangle"], same_class & ~same_bias)
        return (repulsion * similarity.abs() + attraction * (1 - similarity)).sum()


def _split_weight(weight: float, mask: Tensor) -> Tensor:
    """Divide `weight` equally among the true elements of `mask`."""
    indicator = mask.float()
    return indicator * (weight / indicator.sum().clamp(min=1))
