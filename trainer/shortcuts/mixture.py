"""A Gaussian mixture that refines a biased model's predictions into attribute values.

The model is features = class effect + earlier attributes' effects + this attribute's effect +
noise. A biased model mixes shortcut and class, and the separate class effect removes the latter.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

_CONVERGENCE_TOLERANCE = 1e-4
_RIDGE_PENALTY = 0.1


@dataclass(frozen=True)
class Mixture:
    covariate_effects: np.ndarray
    """A row per class, and then per value of each earlier attribute."""
    value_effects: np.ndarray
    precision: np.ndarray
    log_prior: np.ndarray
    """Class by attribute value."""

    def compute_log_posteriors(self, inputs: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """Return the unnormalised log posterior of each attribute value, per row of `inputs`."""
        directions = self.precision @ self.value_effects.T
        log_likelihoods = inputs @ directions - covariates @ (self.covariate_effects @ directions)
        log_likelihoods -= (self.value_effects * directions.T).sum(axis=1) / 2
        return log_likelihoods + covariates[:, : len(self.log_prior)] @ self.log_prior


def fit_mixture(
    inputs: np.ndarray,
    covariates: np.ndarray,
    responsibilities: np.ndarray,
    class_count: int,
    max_steps: int = 30,
) -> Mixture:
    """Fit a mixture to `inputs` by EM, from initial `responsibilities` (image by attribute value).

    `covariates` has indicator columns: `class_count` classes, then earlier attributes' values.
    """
    covariate_count, covariates = covariates.shape[1], covariates.astype(np.float64)
    scatter = inputs.T @ inputs
    scatter += np.eye(len(scatter)) * (1e-6 * scatter.trace() / len(scatter) + 1e-9)
    covariate_gram, covariate_sums = covariates.T @ covariates, covariates.T @ inputs
    for _ in range(max_steps):
        cross_gram = covariates.T @ responsibilities
        value_gram = np.diag(responsibilities.sum(axis=0))
        gram = np.block([[covariate_gram, cross_gram], [cross_gram.T, value_gram]])
        sums = np.vstack([covariate_sums, responsibilities.T @ inputs])
        effects = np.linalg.solve(gram + _RIDGE_PENALTY * np.eye(len(gram)), sums)
        smoothed_counts = cross_gram[:class_count] + 0.5
        mixture = Mixture(
            effects[:covariate_count],
            effects[covariate_count:],
            np.linalg.inv((scatter - effects.T @ sums) / len(inputs)),
            np.log(smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True)),
        )
        updated = softmax(mixture.compute_log_posteriors(inputs, covariates), axis=1)
        if np.abs(updated - responsibilities).mean() < _CONVERGENCE_TOLERANCE:
            break
        responsibilities = updated
    return mixture
