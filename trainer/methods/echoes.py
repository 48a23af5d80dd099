"""Echoes (Hu et al. 2023): a biased model repeatedly downweights the samples that it misclassifies
(the paper's "echo chamber"), and the target model trains with the inverse weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from trainer.encoders.projection import TOTAL_VARIANCE
from trainer.methods.about import About, Knob
from trainer.methods.base import (
    Correction,
    Method,
    average_by_index,
    balance_weights,
    compute_weighted_loss,
)
from trainer.methods.classifier import Classifier
from trainer.methods.intercept import calibrate_rare_classes
from trainer.methods.optimisers import minimise
from trainer.methods.samples import Batch, Samples

ABOUT = About(
    title="Echoes",
    summary="Finds the images that go against the shortcut and weights them up. No bias labels.",
    shortcuts="guard",
    can_fine_tune=True,
    defaults={"weight_decay": 0.1},
    knobs={
        "alpha": Knob(0.5, 0.01, 1, "What a wrong answer multiplies a sample's weight by."),
        "t_error": Knob(0.5, 0, 1, "Classes with this error rate or more keep their weights."),
        "lambda": Knob(1.0, 0, 1e6, "The weight of the target model's loss.", paper=1000.0),
        "balance_classes": Knob(1, 0, 1, "1 gives each class the same total target weight."),
        "balance_biased": Knob(1, 0, 1, "1 does the same for the biased model.", paper=0),
        "unit_mean": Knob(1, 0, 1, "Target weights: 1 for a mean of 1, 0 for a maximum.", paper=0),
        "weight_cap": Knob(3.0, 0, 1000, "k in the cap k(1 − s)³/s; 0 is no cap.", paper=0.0),
        "rounds": Knob(8, 0, 100, "Biased fits on frozen features; 0 is one an epoch.", paper=0),
        "guard": Knob(1, 0, 1, "1 trains as vanilla if no shortcut is found.", fast_only=True),
        "biased_decay": Knob(40.0, 0, 1000, "The L2 penalty in those fits."),
    },
    search={"weight_cap": (3.0, 1.5)},
    cost=2.4,
)

_MIN_WEIGHT = 1e-8
_MIN_WEIGHT_CAP = 2


class Echoes(Method):
    biased_weights: Tensor
    target_weights: Tensor

    def setup(self) -> None:
        # With 0 rounds, the biased model trains alongside the target model, as in the paper.
        self.rounds = self.settings.get("rounds", 0)
        if not self.rounds:
            self.biased = self.create_auxiliary_network(hidden_units=0)
        elif self.data.has_images:
            self.biased = Classifier(nn.Identity(), self.network.width, self.data.classes)
        else:
            self.biased = self.create_network(hidden_units=0)
        self.register_buffer("biased_weights", torch.ones(len(self.data)))
        # The paper starts at 0. Adam then follows its decay alone, and erases pretrained weights.
        initial_weight = 1.0 if self.settings["unit_mean"] else 0.0
        self.register_buffer("target_weights", torch.full((len(self.data),), initial_weight))

    @cached_property
    def biased_model_data(self) -> Samples:
        """The biased model's inputs: with `rounds`, frozen features without rejected shortcuts."""
        data = self.data
        if not self.rounds:
            return data
        if data.has_images:
            # A fine-tuned biased model would learn the class itself, and flag almost no sample.
            features = data.compute_outputs(self.network.encoder)
            features = (features - features.mean(dim=0)) / features.std(dim=0).clamp(min=1e-3)
            data = replace(data, inputs=features * (TOTAL_VARIANCE / self.network.width) ** 0.5)
        return data.regress_out_rejected()

    def start(self) -> None:
        # Each fit runs to convergence: reweighting would reinforce a partial fit's random errors.
        for _ in range(self.rounds):
            self.fit_biased()
            self.update_weights(self.biased_model_data.predict(self.biased))

    def compute_losses(self, batch: Batch) -> Iterator[Tensor]:
        """Yield the target model's loss on `batch`, then the biased model's if it trains too."""
        inputs, labels, rows, _ = batch
        loss = compute_weighted_loss(self.network(inputs), labels, self.target_weights[rows])
        yield self.settings["lambda"] * loss
        if not self.rounds:
            weights = self.get_biased_loss_weights()[rows]
            yield compute_weighted_loss(self.biased(inputs), labels, weights)

    def update(self, batch: Batch) -> Tensor:
        """Backpropagate each loss in turn, so that only one network's activations are in memory."""
        self.optimiser.zero_grad()
        total = torch.zeros(())
        for loss in self.compute_losses(batch):
            loss.backward()
            total += loss.detach()
        self.optimiser.step()
        return total

    def end_epoch(self) -> None:
        if not self.rounds:
            self.update_weights(self.data.predict(self.biased))

    def finish(self, validation: Samples) -> None:
        if self.settings["balance_classes"]:
            calibrate_rare_classes(self.network, self.data, self.settings["weight_decay"])

    def correction(self) -> Correction:
        return super().correction()._replace(weights=self.target_weights)

    def get_biased_loss_weights(self) -> Tensor:
        if self.settings["balance_biased"]:
            return balance_weights(self.biased_weights, self.data.labels)
        return self.biased_weights

    def fit_biased(self) -> None:
        """Fit the biased model to convergence under the current weights, with an L2 penalty."""
        data, weights = self.biased_model_data, self.get_biased_loss_weights()

        def compute_loss() -> Tensor:
            loss = compute_weighted_loss(self.biased(data.inputs), data.labels, weights)
            return loss + self.settings["biased_decay"] / 2 * self.biased.head.weight.square().sum()

        minimise(self.biased.parameters(), compute_loss)

    def update_weights(self, predictions: Tensor) -> None:
        """Decay the biased weights where `predictions` are wrong; invert them for the target."""
        labels, settings = self.data.labels, self.settings
        is_wrong = predictions != labels
        error_rates = average_by_index(labels, is_wrong.float())
        should_decay = is_wrong & (error_rates < settings["t_error"])[labels]
        self.biased_weights[should_decay] *= settings["alpha"]
        self.biased_weights.clamp_(min=_MIN_WEIGHT)

        weights = 1 / self.biased_weights
        confidence = self.data.label_confidence
        # With no cap, mislabelled images dominate the loss. A fixed cap reverses a mild bias.
        if settings["weight_cap"]:
            flagged_confidence = average_by_index(labels, confidence * (self.biased_weights < 1))
            flagged_fraction = flagged_confidence / average_by_index(labels, confidence)
            cap = settings["weight_cap"] * (1 - flagged_fraction) ** 3 / flagged_fraction
            weights = weights.minimum(cap.clamp(min=_MIN_WEIGHT_CAP)[labels])
        weights = self.data.preserve_rejected_skew(weights * confidence)
        if settings["balance_classes"]:
            weights = balance_weights(weights, labels)
        scale = weights.mean() if settings["unit_mean"] else weights.max()
        self.target_weights = (weights / scale).clamp(min=_MIN_WEIGHT)
