"""Refitting a fine-tuned head on the val split.

A network memorises the few conflicting training images, so a correction in training is too weak.
Its errors on val show what it still relies on, including a bias that the search did not find.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trainer.encoders.projection import TOTAL_VARIANCE
from trainer.methods.base import compute_sample_losses
from trainer.methods.classifier import ClassifierHead
from trainer.methods.intercept import compute_group_fractions
from trainer.methods.optimisers import minimise
from trainer.methods.samples import Samples
from trainer.training.cross_validation import get_min_group_size

_FOLD_COUNT = 5
# Relative to the loss summed over images, so that a small split changes the head little.
_WEIGHT_PENALTY, _OTHER_PENALTY = 300, 0.5


class _HeadUpdate(NamedTuple):
    log_scale: Tensor
    weight: Tensor
    intercept: Tensor

    def __call__(self, logits: Tensor, inputs: Tensor) -> Tensor:
        return self.log_scale.exp() * logits + inputs @ self.weight + self.intercept


def refit_head(head: ClassifierHead, val: Samples) -> Tensor:
    """Refit `head` in place on `val`, which holds its inputs, and return out-of-fold logits.

    If a group is too small, the fit would learn the bias, so `head` is left unchanged.
    """
    logits = val.compute_outputs(head)
    if get_min_group_size(val) < _FOLD_COUNT:
        return logits
    mean = val.inputs.mean(dim=0)
    inputs, folds, out_of_fold = (
        val.inputs - mean,
        val.assign_folds(_FOLD_COUNT),
        torch.empty_like(logits),
    )
    for fold in range(_FOLD_COUNT):
        is_train = folds != fold
        update = _fit_update(logits[is_train], inputs[is_train], val.take(is_train))
        out_of_fold[~is_train] = update(logits[~is_train], inputs[~is_train])
    update = _fit_update(logits, inputs, val)
    with torch.no_grad():
        for parameter in (head.weight[:, : head.classes], head.hidden_output, head.intercept):
            parameter.mul_(update.log_scale.exp())
        head.weight[:, : head.classes] += update.weight
        head.intercept.add_(update.intercept - mean @ update.weight)
    return out_of_fold


def _fit_update(logits: Tensor, inputs: Tensor, data: Samples) -> _HeadUpdate:
    """Fit a regularised update of `logits` that minimises the group-balanced loss on `data`."""
    fractions = compute_group_fractions(data.group_counts) / data.classes
    weights = (fractions / data.group_counts.flatten())[data.groups]
    effective_size = 1 / weights.square().sum()  # Kish's effective sample size.
    penalty = _WEIGHT_PENALTY * inputs.var(dim=0).sum() / TOTAL_VARIANCE
    shapes = (1,), (inputs.shape[1], data.classes), (data.classes,)
    update = _HeadUpdate(*(torch.zeros(shape, requires_grad=True) for shape in shapes))

    def compute_loss() -> Tensor:
        scale_norm = update.log_scale.square().sum() + update.intercept.square().sum()
        cost = penalty * update.weight.square().sum() + _OTHER_PENALTY * scale_norm
        return (
            weights @ compute_sample_losses(update(logits, inputs), data.labels)
            + cost / effective_size
        )

    minimise(update, compute_loss)
    return _HeadUpdate(*(parameter.detach() for parameter in update))
