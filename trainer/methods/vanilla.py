import torch
from torch import Tensor

from trainer.methods.about import About, Knob
from trainer.methods.base import Correction, Method, balance_weights, compute_weighted_loss
from trainer.methods.intercept import calibrate_rare_classes
from trainer.methods.samples import Batch, Samples

ABOUT = About(
    title="Vanilla",
    summary="Ordinary training, which takes whatever shortcut there is.",
    can_fine_tune=True,
    knobs={"balance_classes": Knob(1, 0, 1, "1 gives each class the same total weight.", paper=0)},
    defaults={"weight_decay": 0.1},
    # A strong penalty suits small or noisy data, and a weak one suits data with a shortcut.
    variants=tuple({"weight_decay": decay} for decay in (0.1, 0.5, 0.01, 0.001)),
    search={"weight_decay": (0.1, 0.3, 1.0, 0.03, 0.01, 0.001)},
)


class Vanilla(Method):
    """Empirical risk minimisation, with a class-balanced loss by default."""

    def setup(self) -> None:
        self.weights = torch.ones(len(self.data))
        if self.settings["balance_classes"]:
            self.weights = balance_weights(self.weights, self.data.labels)

    def loss(self, batch: Batch) -> Tensor:
        weights = self.weights[batch.indices]
        return compute_weighted_loss(self.network(batch.inputs), batch.labels, weights)

    def finish(self, validation: Samples) -> None:
        if self.settings["balance_classes"]:
            calibrate_rare_classes(self.network, self.data, self.settings["weight_decay"])

    def correction(self) -> Correction:
        return super().correction()._replace(weights=self.weights)
