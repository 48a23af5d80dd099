"""Learning Not to Learn (Kim et al. 2019): a reversed gradient, and an entropy term that bounds
the mutual information between representation and bias."""

from torch import Tensor
from torch.nn.functional import nll_loss

from trainer.methods.about import About, Knob
from trainer.methods.adv_debias import AdvDebias
from trainer.methods.samples import Batch

ABOUT = About(
    title="LNL",
    summary="Pushes a bias predictor on the representation towards knowing nothing.",
    bias_labels="training",
    defaults={"layer_units": 128, "weight_decay": 0.01},
    knobs={
        "strength": Knob(1.0, 0, 1000, "The weight of the reversed gradient."),
        "entropy": Knob(0.1, 0, 1000, "The weight of the bias predictor's negative entropy."),
    },
    search={"strength": (1.0, 0.3, 3.0)},
)


class LNL(AdvDebias):
    def compute_penalty(self, representation: Tensor, batch: Batch) -> Tensor:
        penalty = representation.new_zeros(())
        for adversary, values in zip(self.adversaries, batch.bias_labels.T, strict=True):
            log_p = adversary(representation).log_softmax(dim=1)
            penalty = penalty - self.settings["strength"] * nll_loss(log_p, values)
            penalty = penalty + self.settings["entropy"] * (log_p.exp() * log_p).sum(dim=1).mean()
        return penalty
