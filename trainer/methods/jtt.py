"""Just Train Twice (Liu et al. 2021)."""

import torch

from trainer.methods.about import About, Knob
from trainer.methods.base import TwoStage

ABOUT = About(
    title="JTT",
    summary="Trains briefly, then again with the first model's mistakes repeated many times.",
    bias_labels="selection",
    defaults={"weight_decay": 0.3},
    knobs={
        "first_epochs": Knob(1, 1, 10_000, "Epochs of the model whose mistakes are kept."),
        "upweight": Knob(50.0, 1, 10_000, "How many times each mistake is repeated."),
    },
    search={"upweight": (50.0, 20.0, 10.0)},
    cost=1.1,
)


class JTT(TwoStage):
    def start(self) -> None:
        is_wrong = self.data.predict(self.reference) != self.data.labels
        self.sampling_weights = torch.where(is_wrong, self.settings["upweight"], 1.0)
