"""Active Proxy Debiasing (Zhang et al. 2022): each step is followed by an enhancement step that
trains the proxies alone to predict the class, so that the shortcut in the image is redundant."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainer.methods.about import About, Knob
from trainer.methods.base import Correction, compute_weighted_loss, step_optimiser
from trainer.methods.naive_pd import NaivePD
from trainer.methods.optimisers import minimise
from trainer.methods.samples import Batch

KNOBS = {
    "proxy_size": Knob(64, 1, 4096, "Numbers in each bias's proxy."),
    "proxy_speed": Knob(1, 1, 1000, "Multiplies the enhancement's rate.", full=30, paper=1),
    "fit_proxies": Knob(1, 0, 1, "1 fits the proxies before training.", paper=0, full_only=True),
    "edit_weight": Knob(
        0.5, 0, 100, "The penalty for answering an edited copy otherwise.", fast_only=True
    ),
}

ABOUT = About(
    title="Active PD",
    summary="Trains stand-ins that take over the biases, and uses neutral ones afterwards.",
    bias_labels="training",
    uses_edits=True,
    can_fine_tune=True,
    knobs={
        **KNOBS,
        "rebalance": Knob(1, 0, 1, "1 refits the intercept on balanced groups.", paper=0),
    },
    variants=({"hidden_units": 32}, {"hidden_units": 0}),
    search={"hidden_units": (32, 0)},
)

_PROXY_FREE_LOSS_WEIGHT = 0.05


class ActivePD(NaivePD):
    anchor: Tensor

    def setup(self) -> None:
        self.register_buffer("anchor", torch.randn(1, self.proxies.width))
        head = self.network.head
        parameters = [*self.proxies.parameters(), head.proxy_weight, head.hidden_output]
        # At a fine-tuning rate, the encoder would learn the shortcut before the proxies could.
        self.proxy_optimiser = self.create_optimiser(
            [{"params": parameters, "speed": self.settings["proxy_speed"]}]
        )

    def start(self) -> None:
        """Fit the proxy weights in advance, since a short fine-tuning would not converge on them.

        This needs a linear head, under which the proxies' effect does not depend on the image.
        """
        head, data = self.network.head, self.data
        if not (self.settings.get("fit_proxies") and head.is_linear):
            return
        unused = data.labels.new_empty(0)
        batch = Batch(unused, data.labels, unused, data.bias_labels)

        def compute_loss() -> Tensor:
            effect = self.compute_proxy_effect(unused, batch)
            # One uniformly labelled pseudo-sample keeps the odds finite where a group is empty.
            smoothing = -effect.log_softmax(dim=1).mean() / len(data)
            return compute_weighted_loss(effect, data.labels, data.label_confidence) + smoothing

        minimise([head.proxy_weight], compute_loss)

    @torch.no_grad()
    def correction(self) -> Correction:
        batch = self.data.get_batch(torch.arange(len(self.data)))
        effect = self.compute_proxy_effect(self.network.encoder(self.data.inputs), batch)
        return Correction(self.data.label_confidence, effect)

    def update(self, batch: Batch) -> Tensor:
        representation = self.network.encoder(batch.inputs)
        loss = step_optimiser(
            self.optimiser,
            self.compute_proxy_loss(representation, batch)
            + self.compute_counterfactual_loss(representation, batch),
        )
        effect = self.compute_proxy_effect(representation.detach(), batch)
        step_optimiser(self.proxy_optimiser, cross_entropy(effect, batch.labels))
        return loss

    def compute_counterfactual_loss(self, representation: Tensor, batch: Batch) -> Tensor | float:
        """Penalise the squared logit difference in each counterfactual pair; 0 with no pairs."""
        pairs = self.data.pairs
        if not pairs:
            return 0
        changes = self.network(pairs.copies) - self.network(self.data.inputs[pairs.rows])
        penalty = self.settings["edit_weight"] / 2 * pairs.weights @ changes.square().sum(dim=1)
        # With no conflicting sample the proxies explain every label, and the rest gets no gradient.
        proxy_free_loss = cross_entropy(self.network.head(representation), batch.labels)
        return penalty + _PROXY_FREE_LOSS_WEIGHT * proxy_free_loss

    def compute_proxy_effect(self, representation: Tensor, batch: Batch) -> Tensor:
        """Return the logits with the proxies of `batch`, minus those with the anchor."""
        head = self.network.head
        shifts = self.proxies.compute_shifts(batch.bias_labels, head.proxy_weight, learn=True)
        anchor_shift = head.compute_shift(self.anchor)
        if head.is_linear:  # The terms in `representation` cancel.
            return shifts - anchor_shift
        sums = representation @ head.weight.detach()
        return head.compute_logits(sums + shifts) - head.compute_logits(sums + anchor_shift)
