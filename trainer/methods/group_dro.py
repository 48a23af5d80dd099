"""Group DRO (Sagawa et al. 2020): exponentiated ascent on the groups' weights."""

import torch
from torch import Tensor

from trainer.methods.about import About, Knob
from trainer.methods.base import Method, average_by_index, compute_sample_losses
from trainer.methods.samples import Batch

ABOUT = About(
    title="Group DRO",
    summary="Keeps shifting its effort to whichever group has the highest loss.",
    bias_labels="training",
    defaults={"weight_decay": 0.3},
    knobs={
        "group_step": Knob(0.01, 0, 10, "The step size of the groups' weights."),
        "adjustment": Knob(1.0, 0, 100, "C in the C/√n that is added to a group's loss."),
    },
    search={"adjustment": (1.0, 0.0)},
)


class GroupDRO(Method):
    log_q: Tensor
    groups: Tensor

    def setup(self) -> None:
        self.register_buffer("groups", self.data.groups.clone())
        self.register_buffer("log_q", torch.zeros(self.data.group_counts.numel()))

    def start(self) -> None:
        self.sampling_weights = 1 / torch.bincount(self.groups)[self.groups]

    def loss(self, batch: Batch) -> Tensor:
        sizes = torch.bincount(self.groups, minlength=len(self.log_q))
        losses = compute_sample_losses(self.network(batch.inputs), batch.labels)
        losses = average_by_index(self.groups[batch.indices], losses, len(sizes))
        adjusted = losses.detach() + self.settings["adjustment"] / sizes.clamp(min=1).sqrt()
        ascended = self.log_q + self.settings["group_step"] * adjusted
        self.log_q = ascended.masked_fill(sizes == 0, -torch.inf).log_softmax(dim=0)
        return self.log_q.exp() @ losses
