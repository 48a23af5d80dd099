"""Training a fast-mode model's backbone, while its method's correction is held fixed."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trainer.encoders.networks import TunableBackbone
from trainer.encoders.preprocessing import Preprocessing
from trainer.encoders.projection import Projection
from trainer.methods.base import Correction, Method, compute_weighted_loss
from trainer.methods.classifier import Classifier
from trainer.methods.loop_parts import OffsetLoss
from trainer.methods.optimisers import minimise
from trainer.methods.samples import Batch, Samples
from trainer.shortcuts.transforms import TRANSFORMS

_HEAD_RATE_FACTOR = 5
_WARM_UP_FRACTION = 0.1
_MAX_GRADIENT_NORM = 1.0
_PAIRS_PER_STEP = 4
_MAX_AUGMENTATION_STRENGTH = 0.3
# The fraction of the logit offsets that is replaced by oversampling conflicting images.
_SAMPLED_FRACTION = 0.5
_MIN_PROBABILITY = 1e-3


class ProjectedBackbone(nn.Module):
    """Maps images to the input of a fast-mode head."""

    speed = 1 / _HEAD_RATE_FACTOR

    def __init__(self, backbone: TunableBackbone, projection: Projection, layer: nn.Module) -> None:
        """`layer` is the fast-mode network's encoder, which is usually the identity."""
        super().__init__()
        self.backbone, self.layer = backbone, layer
        self.mean, self.matrix = map(torch.from_numpy, (projection.mean, projection.matrix))

    def forward(self, images: Tensor) -> Tensor:
        return self.layer((self.backbone(images) - self.mean) @ self.matrix)


def attach_backbone(
    network: Classifier, backbone: TunableBackbone, projection: Projection
) -> Classifier:
    """Return a copy of `network` that takes images, through `backbone` and `projection`."""
    copy = deepcopy(network)
    copy.encoder = ProjectedBackbone(backbone, projection, copy.encoder)
    return copy


def compute_sampling_correction(method: Method) -> Correction:
    """Return the correction of `method`, with a part of its logit offsets as sampling weights.

    The optimum is the same, but fewer steps go to aligned images, which teach little. The offsets
    are then shifted per class to calibrate the frozen model, so that fine-tuning starts balanced.
    """
    weights, offsets = method.correction()
    labels = method.data.labels
    offsets = offsets.log_softmax(dim=1).clamp(min=math.log(_MIN_PROBABILITY))
    weights = weights * (-_SAMPLED_FRACTION * offsets[torch.arange(len(labels)), labels]).exp()
    weights, offsets = weights / weights.mean(), (1 - _SAMPLED_FRACTION) * offsets
    logits = method.data.compute_outputs(method.network) + offsets
    shift = torch.zeros(method.data.classes, requires_grad=True)
    minimise([shift], lambda: compute_weighted_loss(logits + shift, labels, weights))
    return Correction(weights, offsets + shift.detach())


def get_loop_settings(settings: Mapping[str, Any], schedule: Mapping[str, int]) -> dict[str, Any]:
    """Return the settings for `loop.fit`, from a method's `settings` and the `schedule`."""
    rate = settings["fine_tune_rate"] * _HEAD_RATE_FACTOR
    rates = {"learning_rate": rate, "rate_factor": 0, "warm_up_share": _WARM_UP_FRACTION}
    fixed = {"weight_decay": 0, "free_intercept": 0}
    return {"edit_weight": settings.get("edit_weight", 0), **schedule, **rates, **fixed}


class FineTuning(Method):
    def __init__(
        self,
        images: Samples,
        settings: Mapping[str, Any],
        network: Classifier,
        correction: Correction,
        pairs: Tensor,
    ) -> None:
        """`pairs` has images and their counterfactuals, as N×2×H×W×3. It may be empty."""
        super().__init__(images, settings, lambda: network)
        self.sampling_weights, self.offset_loss = correction.weights, OffsetLoss(correction.offsets)
        self.pairs = pairs

    def loss(self, batch: Batch) -> Tensor:
        logits = self.network(_augment(batch.inputs))
        loss = self.offset_loss(logits, batch.labels, batch.indices)
        if not len(self.pairs):
            return loss
        pairs = self.pairs[torch.randint(len(self.pairs), (_PAIRS_PER_STEP,))]
        differences = self.network(pairs.flatten(0, 1)).unflatten(0, (-1, 2)).diff(dim=1)
        return loss + self.settings["edit_weight"] / 2 * differences.square().sum(dim=2).mean()

    def update(self, batch: Batch) -> Tensor:
        self.optimiser.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM)
        self.optimiser.step()
        return loss.detach()


def _augment(images: Tensor) -> Tensor:
    """Apply one weak random transform to each of `images`, so that none is memorised."""
    crop = Preprocessing(framing="whole", size=images.shape[1]).crop_image
    transforms = list(TRANSFORMS.values())
    indices = torch.randint(len(transforms), (len(images),)).tolist()
    strengths = (_MAX_AUGMENTATION_STRENGTH * torch.rand(len(images))).tolist()
    augmented = [
        crop(transforms[index].apply(Image.fromarray(pixels), strength))
        for pixels, index, strength in zip(images.numpy(), indices, strengths, strict=True)
    ]
    return torch.from_numpy(np.stack(augmented))
