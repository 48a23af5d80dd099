"""MFD (Jung et al. 2021): each group's features are matched to a teacher's for the whole class."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from trainer.methods.about import FEWER_STEPS, About, Knob
from trainer.methods.base import TwoStage
from trainer.methods.samples import Batch

ABOUT = About(
    title="MFD",
    summary="Distils a biased teacher so that all groups of a class get the same features.",
    bias_labels="training",
    defaults={"layer_units": 128, "weight_decay": 0.1} | FEWER_STEPS,
    knobs={
        "first_epochs": Knob(5, 1, 10_000, "Epochs of the teacher."),
        "strength": Knob(3.0, 0, 1000, "The weight of the maximum mean discrepancy."),
    },
    search={"strength": (3.0, 0.3, 30.0)},
    cost=1.9,
)


class MFD(TwoStage):
    def start(self) -> None:
        self.sampling_weights = self.data.group_weights.clone()

    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            teacher = self.reference.eval().encoder(batch.inputs)
        student = self.network.encoder(batch.inputs)
        loss = cross_entropy(self.network.head(student), batch.labels)
        return loss + self.settings["strength"] / 2 * self.compute_mmd(teacher, student, batch)

    def compute_mmd(self, teacher: Tensor, student: Tensor, batch: Batch) -> Tensor:
        """Sum the squared Gaussian MMD of each group in `student` from its class in `teacher`."""
        present, groups = self.data.groups[batch.indices].unique(return_inverse=True)
        in_group = one_hot(groups).T.float()
        in_class = (batch.labels == (present // self.data.domain_count)[:, None]).float()
        class_weights = in_class / in_class.sum(dim=1, keepdim=True)
        group_weights = in_group / in_group.sum(dim=1, keepdim=True)
        cross_distances = _compute_squared_distances(teacher, student)
        scale = -0.5 / cross_distances.detach().mean().clamp(min=1e-6)

        def sum_kernel(distances: Tensor, row_weights: Tensor, column_weights: Tensor) -> Tensor:
            return (row_weights @ (scale * distances).exp() * column_weights).sum()

        return (
            sum_kernel(_compute_squared_distances(teacher, teacher), class_weights, class_weights)
            + sum_kernel(_compute_squared_distances(student, student), group_weights, group_weights)
            - 2 * sum_kernel(cross_distances, class_weights, group_weights)
        )


def _compute_squared_distances(x: Tensor, y: Tensor) -> Tensor:
    norms = x.square().sum(dim=1, keepdim=True) + y.square().sum(dim=1)
    return torch.addmm(norms, x, y.T, alpha=-2)
