"""Deep feature reweighting (Kirichenko et al. 2023): after ordinary training, the last layer is
refitted on group-balanced subsets of the validation split."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.svm import l1_min_c
from torch import Tensor

from trainer.methods.about import About, Knob
from trainer.methods.base import Method
from trainer.methods.classifier import Classifier
from trainer.methods.samples import Samples

ABOUT = About(
    title="DFR",
    summary="Refits the last layer on balanced groups of validation images.",
    bias_labels="validation",
    defaults={"weight_decay": 0.001},
    knobs={
        "inverse_penalty": Knob(0.1, 1e-4, 1e4, "C, the inverse of the refit's L1 penalty."),
        "refits": Knob(10, 1, 100, "Balanced subsets whose fits are averaged."),
    },
    search={"inverse_penalty": (0.1, 1.0, 0.7, 0.3, 0.07, 0.03)},
)


class DFR(Method):
    def build_network(self) -> Classifier:
        return self.create_network(hidden_units=0)

    @torch.no_grad()
    def finish(self, validation: Samples) -> None:
        embeddings = validation.compute_outputs(self.network.encoder)
        mean, std = embeddings.mean(dim=0), embeddings.std(dim=0, correction=0).clamp(min=1e-4)
        inputs, labels = ((embeddings - mean) / std).cpu(), validation.labels.cpu()
        classes = range(validation.classes)
        fits = []
        for _ in range(self.settings["refits"]):
            rows = sample_balanced_subset(validation.groups).cpu()
            fits.append([self.fit_binary(inputs[rows], labels[rows] == label) for label in classes])
        coefficients = torch.tensor(np.mean(fits, axis=0), dtype=torch.float32).T
        if validation.classes == 2:
            coefficients /= 2  # Each of the two fits gives the full log odds.
        head = self.network.head
        head.weight.copy_(coefficients[:-1] / std[:, None])
        head.intercept.copy_(coefficients[-1] - mean @ head.weight)

    def fit_binary(self, inputs: Tensor, is_class: Tensor) -> np.ndarray:
        """Fit an L1 logistic regression of `is_class`. Return its weights, then its intercept."""
        x, y = inputs.numpy(), is_class.numpy()
        # With few images the default penalty would zero every weight, and give a constant model.
        inverse_penalty = max(self.settings["inverse_penalty"], 5 * l1_min_c(x, y, loss="log"))
        model = LogisticRegression(alpha=1 / inverse_penalty, l1_ratio=1).fit(x, y)
        return np.append(model.coef_, model.intercept_)


def sample_balanced_subset(groups: Tensor) -> Tensor:
    """Return random indices into `groups`: as many from each group as the smallest one has."""
    present, sizes = groups.unique(return_counts=True)
    shuffled = torch.randperm(len(groups))
    return torch.cat([shuffled[groups[shuffled] == group][: sizes.min()] for group in present])
