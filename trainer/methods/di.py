"""Domain-independent training (Wang et al. 2020): a head per domain, and their logits combined."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainer.methods.about import About
from trainer.methods.base import Method
from trainer.methods.classifier import Classifier
from trainer.methods.samples import Batch

ABOUT = About(
    title="DI",
    summary="Trains a classifier for each combination of bias values, and averages them.",
    bias_labels="training",
    defaults={"weight_decay": 0.1},
)


class DI(Method):
    def build_network(self) -> Classifier:
        return self.create_network(hidden_units=0)  # Only linear heads average into one.

    def setup(self) -> None:
        output_count = self.data.domain_count * self.data.classes
        heads = Classifier(nn.Identity(), self.network.width, output_count)
        self.heads = self.register_network(self.optimiser, heads)

    def loss(self, batch: Batch) -> Tensor:
        logits = self.heads(self.network.encoder(batch.inputs))
        by_domain = logits.unflatten(1, (-1, self.data.classes))
        domains = self.data.domains[batch.indices]
        return cross_entropy(by_domain[torch.arange(len(logits)), domains], batch.labels)

    @torch.no_grad()
    def end_epoch(self) -> None:
        # The mean has the same argmax as the paper's sum, and less extreme probabilities.
        present = self.data.domains.unique()
        for name in ("weight", "intercept"):
            by_domain = getattr(self.heads.head, name).unflatten(-1, (-1, self.data.classes))
            getattr(self.network.head, name).copy_(by_domain[..., present, :].mean(dim=-2))
