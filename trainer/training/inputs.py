"""The samples that a method trains on: with bias labels, imputed labels, or the findings."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainer.methods.about import About
from trainer.methods.classifier import Classifier
from trainer.methods.optimisers import minimise
from trainer.methods.samples import CounterfactualPairs, Samples
from trainer.metrics.groups import UNKNOWN, count_groups, match_attribute_values
from trainer.models.card import ResolvedConfig
from trainer.models.config import TrainConfig
from trainer.shortcuts.findings import Findings
from trainer.training import plan
from trainer.utils.errors import EvenhandError

_PROBE_WEIGHT_DECAY = 0.03


def restrict_bias_labels(about: About, train: Samples, val: Samples) -> tuple[Samples, Samples]:
    """Return `train` and `val` with bias labels only where `about` declares a need for them."""
    labelled_val = drop_unlabelled(val)
    if about.bias_labels == "training":
        return impute_bias_labels(train), labelled_val
    if about.bias_labels == "never" or not len(labelled_val):
        return train.drop_bias_labels(), val.drop_bias_labels()
    return train.drop_bias_labels(), labelled_val


def drop_unlabelled(data: Samples) -> Samples:
    """Return the rows of `data` that have a label for every bias."""
    is_labelled = (data.bias_labels != UNKNOWN).all(dim=1)
    return data if is_labelled.all() else data.take(is_labelled)


def get_group_counts(data: Samples) -> np.ndarray:
    """Return the number of rows of `data` per group, with an axis for the class and each bias."""
    return data.group_counts.reshape(data.classes, *data.bias_values).cpu().numpy()


def get_mitigated_indices(findings: Findings, config: TrainConfig) -> list[int]:
    """Return the indices of the shortcuts to mitigate, given those that `config` overrides."""
    shortcuts = findings.search.get_checked_mitigated(config.rejected, config.accepted)
    return [shortcut.number - 1 for shortcut in shortcuts]


def apply_findings(
    findings: Findings, config: TrainConfig, about: About, train: Samples, val: Samples
) -> tuple[Samples, Samples]:
    """Return `train` and `val` with the confidences, labels and weights that `findings` give."""
    indices = get_mitigated_indices(findings, config)
    train = replace(train, search_confidence=torch.tensor(findings.label_confidence).float())
    if config.rejected:
        values = findings.by_split["train"].attribute_values[
            :, [number - 1 for number in config.rejected]
        ]
        train = replace(train, rejected_attributes=torch.tensor(values))
    if about.shortcuts == "guard":
        return train, val
    train = assign_inferred_labels(train, "train", findings, indices)
    weights = findings.compute_sample_weights(indices)
    if weights is not None:
        rescaled = train.preserve_rejected_skew(torch.tensor(weights, dtype=torch.float32))
        train = replace(train, search_weights=rescaled)
    return train, assign_inferred_labels(val, "val", findings, indices)


def assign_inferred_labels(
    data: Samples, split: str, findings: Findings, indices: list[int]
) -> Samples:
    """Use the attribute values of the shortcuts at `indices` as the bias labels of `data`."""
    counts = tuple(len(findings.search.shortcuts[i].default_attribute.values) for i in indices)
    labels = torch.tensor(findings.by_split[split].attribute_values[:, indices])
    return replace(data, bias_labels=labels, bias_values=counts)


def get_counterfactual_indices(
    findings: Findings, config: TrainConfig, method: str, train: plan.SplitLabels
) -> Collection[int]:
    """Return the indices of the shortcuts whose counterfactual pairs `method` trains on."""
    if not plan.uses_counterfactuals(config, method):
        return ()
    if plan.mitigates_findings(config, method):
        return get_mitigated_indices(findings, config)
    return match_shortcuts_to_biases(findings, train)


def add_counterfactuals(train: Samples, findings: Findings, indices: Collection[int]) -> Samples:
    """Return `train` with the counterfactual pairs of the shortcuts at `indices`."""
    is_used = np.isin(findings.originals[:, 1], list(indices))
    if not is_used.any():
        return train
    rows, shortcuts = torch.tensor(findings.originals[is_used]).T
    weights = 1 / shortcuts.bincount()[shortcuts]
    return replace(
        train,
        pairs=CounterfactualPairs(rows, torch.tensor(findings.counterfactuals[is_used]), weights),
    )


def match_shortcuts_to_biases(
    findings: Findings, train: plan.SplitLabels
) -> dict[int, tuple[int, np.ndarray]]:
    """Find the shortcuts that have counterfactuals and coincide with a labelled bias in `train`.

    Each shortcut's index maps to the bias's column, and the bias value for each attribute value.
    """
    matches = {}
    for index in np.unique(findings.originals[:, 1]).tolist():
        attribute_values = findings.by_split["train"].attribute_values[:, index]
        for column, value_count in enumerate(train.group_shape[1:]):
            pairs = np.column_stack([attribute_values, train.bias_labels[:, column]])
            counts = count_groups(train.labels, pairs, (train.group_shape[0], 2, value_count))
            bias_values = match_attribute_values(counts)
            if bias_values is not None:
                matches[index] = column, bias_values
    return matches


def require_separable(
    resolved: ResolvedConfig, train: plan.SplitLabels, findings: Findings | None
) -> None:
    """Raise if a bias equals the target in `train` and `findings` has no counterfactuals for it."""
    for index in plan.find_inseparable_biases(resolved):
        matches = {}
        if findings and resolved.mode == "fast":
            matches = match_shortcuts_to_biases(findings, train)
        if index not in [column for column, _ in matches.values()]:
            raise EvenhandError(
                f"The bias {resolved.biases[index].name!r} is identical to the target "
                f"{resolved.target.name!r} in the training images, and no transform in fast mode "
                "reproduces it, so no method can separate them. Add images where they differ."
            )


def impute_bias_labels(data: Samples) -> Samples:
    """Predict the missing bias labels of `data` with a linear probe on the labelled rows."""
    columns = [
        _impute_column(data, column, value_count) if (column == UNKNOWN).any() else column
        for column, value_count in zip(data.bias_labels.T, data.bias_values, strict=True)
    ]
    return replace(data, bias_labels=torch.stack(columns, dim=1))


def _impute_column(data: Samples, column: Tensor, value_count: int) -> Tensor:
    is_labelled = column != UNKNOWN
    groups = (data.labels * value_count + column)[is_labelled]
    counts = groups.bincount(minlength=data.classes * value_count).reshape(data.classes, -1)
    # The class enters as a prior, so that the probe learns the bias and not the class.
    prior = (counts + 1).log()[data.labels]
    probe = Classifier(nn.Identity(), data.inputs.shape[1], value_count)
    inputs, offsets, targets = data.inputs[is_labelled], prior[is_labelled], column[is_labelled]

    def compute_loss() -> Tensor:
        loss = cross_entropy(probe(inputs) + offsets, targets)
        return loss + _PROBE_WEIGHT_DECAY / 2 * probe.head.weight.square().sum()

    minimise(probe.parameters(), compute_loss)
    with torch.no_grad():
        return torch.where(is_labelled, column, (probe(data.inputs) + prior).argmax(dim=1))
