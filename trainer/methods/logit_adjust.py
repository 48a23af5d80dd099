"""Logit adjustment (Menon et al. 2021), with the class prior taken within each domain."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from trainer.methods.about import About, Knob
from trainer.methods.base import Correction, Method
from trainer.methods.samples import Batch

ABOUT = About(
    title="Logit adjustment",
    summary="Adds the shortcut's own odds to the logits in training, so they need not be learned.",
    bias_labels="training",
    can_fine_tune=True,
    knobs={"tau": Knob(1.0, 0, 10, "How strongly the odds are added.")},
    search={"tau": (1.0, 1.25)},
)


class LogitAdjust(Method):
    def setup(self) -> None:
        counts = self.data.group_counts + 0.5  # Smoothing keeps an empty group's prior above 0.
        log_prior = (counts / counts.sum(dim=0)).log().T
        self.offsets = self.settings["tau"] * log_prior[self.data.domains]

    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.network(batch.inputs) + self.offsets[batch.indices], batch.labels)

    def correction(self) -> Correction:
        return super().correction()._replace(offsets=self.offsets)
