"""Ten times the images, and ten times the classes.

Tiny generated files stand in for the images, and made-up cached features, of full width and with
a shortcut, for the backbone, whose time is linear. All else is the whole default command.
"""

import io
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.measurement import Cost, Row, make_scaling_row, measure_evenhand, use_empty_home
from trainer.data.imaging.scanning import compute_digest
from trainer.encoders import dinov2, patches
from trainer.encoders.backbones import EncoderRequest, open_encoder
from trainer.encoders.extraction import get_cache_namespace, get_patches_namespace
from trainer.utils import cache

_BASE_IMAGE_COUNT = 2_000
_SKEW = 0.95


def measure_images(data: Path) -> Iterator[Row]:
    costs = (_measure_training(count, 2) for count in (_BASE_IMAGE_COUNT, 10 * _BASE_IMAGE_COUNT))
    yield make_scaling_row("2,000 images, then 20,000", next(costs), next(costs), "features cached")


def measure_classes(data: Path) -> Iterator[Row]:
    costs = (_measure_training(_BASE_IMAGE_COUNT, count) for count in (10, 100))
    yield make_scaling_row("10 classes, then 100", next(costs), next(costs), "features cached")


def _measure_training(count: int, class_count: int) -> Cost:
    random = np.random.default_rng(0)
    labels = random.integers(0, class_count, count)
    biases = (labels % 2) ^ (random.random(count) > _SKEW)
    encoder = open_encoder(EncoderRequest(dinov2.NAME))
    effects = random.standard_normal((class_count + 1, encoder.layout.width), np.float32)
    with use_empty_home() as home:

        def write_entry(index: int) -> tuple[str, bytes]:
            content = io.BytesIO()
            Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(content, "BMP")
            (home / f"{index}.bmp").write_bytes(content.getvalue())
            embeddings = random.standard_normal(encoder.layout.width, np.float32)
            embeddings += 0.1 * effects[labels[index]] + 0.3 * biases[index] * effects[-1]
            return compute_digest(content.getvalue()), embeddings.astype(np.float16).tobytes()

        with (
            cache.open_namespace(get_cache_namespace(encoder)) as embedding_cache,
            cache.open_namespace(get_patches_namespace(encoder)) as patch_cache,
        ):
            for rows in batched(range(count), 4096):
                embedding_cache.put(entries := list(map(write_entry, rows)))
                shape = (len(rows), patches.KEY_PATCH_COUNT, encoder.layout.patch)
                features = random.integers(-127, 128, shape, np.int8)
                key_patches = patches.KeyPatches(features, random.random((*shape[:2], 2)))
                patch_cache.put(
                    (key, key_patches.to_bytes(index)) for index, (key, _) in enumerate(entries)
                )
        table = {
            "path": [f"{index}.bmp" for index in range(count)],
            "label": labels,
            "bias": biases,
        }
        pd.DataFrame(table).to_csv(home / "table.csv", index=False)
        size = f"--size={encoder.preprocessing.size}"
        return measure_evenhand(
            "train", home / "table.csv", "--bias=bias", size, "--embed-all", "--out", home / "out"
        )
