"""XRM (Pezeshki et al. 2024): twin networks train on disjoint halves, and adopt each other's
confident errors as labels. Their errors then define the groups for Group DRO."""

import torch
from torch import Tensor

from trainer.methods.about import About, Knob
from trainer.methods.base import TwoStage, balance_weights, compute_weighted_loss
from trainer.methods.group_dro import GroupDRO
from trainer.methods.samples import Batch

ABOUT = About(
    title="XRM",
    summary="Infers groups from two networks' mistakes on each other's data, then runs Group DRO.",
    defaults={"weight_decay": 0.1},
    knobs={
        "first_epochs": Knob(5, 1, 10_000, "Epochs that the twins train for."),
        "group_step": Knob(0.01, 0, 10, "The step size of the groups' weights."),
        "adjustment": Knob(0.0, 0, 100, "C in the C/√n that is added to a group's loss."),
    },
    search={"first_epochs": (5, 1)},
    cost=2.5,
)


class XRM(TwoStage, GroupDRO):
    held_in: Tensor
    twin_labels: Tensor

    def setup(self) -> None:
        super().setup()
        self.twin = self.register_network(self.reference_optimiser, self.create_network())
        self.register_buffer("held_in", torch.rand(len(self.data)) < 0.5)
        self.register_buffer("twin_labels", self.data.labels.clone())
        self.register_buffer("groups", self.data.labels.clone())
        self.register_buffer("log_q", torch.zeros(2 * self.data.classes))
        # The paper calibrates the untrained twins; at zero they are exactly calibrated.
        for twin in (self.reference, self.twin):
            torch.nn.init.zeros_(twin.head.weight[:, : self.data.classes])

    def compute_reference_loss(self, batch: Batch) -> Tensor:
        first, second = self.reference(batch.inputs), self.twin(batch.inputs)
        is_first = self.held_in[batch.indices, None]
        held_in_logits = torch.where(is_first, first, second)
        labels = self.twin_labels[batch.indices]
        self.flip_labels(batch.indices, torch.where(is_first, second, first).detach())
        weights = balance_weights(torch.ones(len(labels)), labels)
        return compute_weighted_loss(held_in_logits, labels, weights)

    def flip_labels(self, indices: Tensor, held_out_logits: Tensor) -> None:
        """Relabel `indices` as `held_out_logits` predict, more often at higher confidence."""
        confidence, predictions = held_out_logits.softmax(dim=1).max(dim=1)
        classes = self.data.classes
        should_flip = torch.rand(len(indices)) < (confidence * classes - 1) / (classes - 1)
        self.twin_labels[indices[should_flip]] = predictions[should_flip]

    def start(self) -> None:
        labels = self.data.labels
        first, second = (self.data.predict(twin) for twin in (self.reference, self.twin))
        self.groups = 2 * labels + ((first != labels) | (second != labels))
        super().start()
