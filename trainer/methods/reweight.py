from torch import Tensor

from trainer.methods.about import About
from trainer.methods.base import Correction, Method, compute_weighted_loss
from trainer.methods.samples import Batch

ABOUT = About(
    title="Reweighting",
    summary="Weights each image so that every group counts the same.",
    bias_labels="training",
    can_fine_tune=True,
    defaults={"weight_decay": 0.3},
)


class Reweight(Method):
    def loss(self, batch: Batch) -> Tensor:
        weights = self.data.group_weights[batch.indices]
        return compute_weighted_loss(self.network(batch.inputs), batch.labels, weights)

    def correction(self) -> Correction:
        return super().correction()._replace(weights=self.data.group_weights)
