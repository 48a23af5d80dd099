"""RNF (Du et al. 2021): the head is retrained on midpoints of images that share a class but
not a bias value, with a teacher's softened probabilities as targets."""

import torch
from torch import Tensor

from trainer.methods.about import FEWER_STEPS, About, Knob
from trainer.methods.base import TwoStage
from trainer.methods.samples import Batch

ABOUT = About(
    title="RNF",
    summary="Retrains the head on representations in which the bias has been averaged out.",
    bias_labels="training",
    one_bias_only=True,
    defaults={"layer_units": 128, "hidden_units": 32, "weight_decay": 0.02} | FEWER_STEPS,
    knobs={
        "first_epochs": Knob(5, 1, 10_000, "Epochs of the teacher, whose encoder is kept."),
        "temperature": Knob(2.0, 1, 100, "Softens the teacher's answers."),
        "smoothing": Knob(0.1, 0, 100, "The weight of equal answers along each pair's line."),
    },
    search={"smoothing": (0.1, 0.02, 0.5)},
)


class RNF(TwoStage):
    features: Tensor

    def setup(self) -> None:
        super().setup()
        data = self.data
        self.register_buffer("features", torch.zeros(len(data), self.network.width))
        self.partner_pools = [
            ((data.labels == group // data.domain_count) & (data.groups != group)).nonzero()[:, 0]
            for group in range(data.group_counts.numel())
        ]

    def start(self) -> None:
        self.network.load_state_dict(self.reference.state_dict())
        self.features = self.data.compute_outputs(self.reference.encoder)

    def loss(self, batch: Batch) -> Tensor:
        anchors, partners = self.features[batch.indices], self.features[self.sample_partners(batch)]
        with torch.no_grad():
            teacher = torch.stack([self.reference.head(anchors), self.reference.head(partners)])
            target = (teacher / self.settings["temperature"]).softmax(dim=2).mean(dim=0)
        # The head's first layer is linear, so interpolating its outputs equals doing so before it.
        head = self.network.head
        fractions = torch.tensor([0.5, 0.6, 0.7, 0.8, 0.9])[:, None, None]
        sums = (partners @ head.weight).lerp(anchors @ head.weight, fractions)
        logits = head.compute_logits(sums.flatten(0, 1))
        probabilities = logits.softmax(dim=1).unflatten(0, sums.shape[:2])
        midpoint = probabilities[0]
        variation = (probabilities[1:] - midpoint).abs().sum(dim=0).mean()
        return (midpoint - target).square().mean() + self.settings["smoothing"] * variation

    def sample_partners(self, batch: Batch) -> Tensor:
        """Pair each sample with one of its class and another bias value, or else with itself."""
        partners, groups = batch.indices.clone(), self.data.groups[batch.indices]
        for group in groups.unique().tolist():
            pool, in_group = self.partner_pools[group], groups == group
            if len(pool):
                partners[in_group] = pool[torch.randint(len(pool), (int(in_group.sum()),))]
        return partners
