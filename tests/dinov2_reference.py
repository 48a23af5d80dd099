"""DINOv2-S as timm computes it, against which the ONNX graph is tested."""

from functools import cache

import timm
import torch
from safetensors.torch import load_file
from torch.nn.functional import adaptive_avg_pool2d

from trainer.encoders import dinov2


@cache
def load_timm_model():
    model = timm.create_model(dinov2.NAME.removeprefix("timm/"), dynamic_img_size=True)
    model.load_state_dict(load_file(dinov2.fetch_weights()))
    return model.eval()


@torch.inference_mode()
def compute_reference_features(pixels, blocks):
    """Return the embeddings of `pixels` from `blocks`, and the last one's patch features."""
    model = load_timm_model()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) * 255 for key in ("mean", "std"))
    outputs = model.forward_intermediates(
        ((torch.from_numpy(pixels).float() - mean) / std).permute(0, 3, 1, 2),
        [block - 1 for block in blocks],
        return_prefix_tokens=True,
        norm=True,
        intermediates_only=True,
    )
    tokens = []
    for patches, class_token in outputs:
        tokens += [class_token, adaptive_avg_pool2d(patches, 3).flatten(2).mT]
    return torch.cat(tokens, dim=1).flatten(1).numpy(), patches.permute(0, 2, 3, 1).numpy()
