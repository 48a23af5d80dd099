"""The constants and files of DINOv2-S, the backbone for fast mode and for face detection."""

from pathlib import Path

from filelock import FileLock

from trainer.encoders.child_process import create_in_subprocess
from trainer.utils import files, paths
from trainer.utils.progress import SILENT, Progress

NAME = "timm/vit_small_patch14_dinov2.lvd142m"
REVISION = "4610ca143709d58a633b6397a74412c2c3842454"
WEIGHTS_SHA256 = "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"

PATCH_SIZE = 14
WIDTH = 384
MIN_SIZE = 3 * PATCH_SIZE
MAX_SIZE = 37 * PATCH_SIZE
# The values of `BackboneCard.features`, and the transformer blocks that each reads, from 1.
STANDARD = "class-token+grid-3x3"
RICH = "class-token+grid-3x3 of blocks 6, 9 and 12"
BLOCKS = {STANDARD: (12,), RICH: (6, 9, 12)}


def get_graph_path(features: str = STANDARD) -> Path:
    suffix = "".join(f"-block{block}" for block in BLOCKS[features][:-1])
    return paths.get_backbones_directory() / f"dinov2-small-{REVISION[:8]}-patches{suffix}.onnx"


def fetch_weights(progress: Progress = SILENT) -> Path:
    """Return the path of the PyTorch weights, and download them if they are missing."""
    path = paths.get_backbones_directory() / f"dinov2-small-{REVISION[:8]}.safetensors"
    return create_in_subprocess(path, "download:fetch_dinov2_weights", progress)


def prepare_graph(progress: Progress = SILENT, features: str = STANDARD) -> Path:
    """Return the path of the ONNX graph for `features`, and create it if it is missing."""
    path = get_graph_path(features)
    if not path.exists():
        from trainer.encoders.dinov2_graph import build_graph  # Importing onnx is slow.

        weights_path = fetch_weights(progress)
        with FileLock(path.with_name(f"{path.name}.lock")):
            if not path.exists():
                files.write_bytes(path, build_graph(weights_path, features))
    return path
