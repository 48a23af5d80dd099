"""Prediction: many faces, one large photo, and the backbone alone."""

import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measurement import Cost, Row, make_python_command, measure, measure_evenhand
from trainer.encoders import dinov2, runtime
from trainer.models import prediction
from trainer.models.catalogue import load_task
from trainer.models.model import Model
from trainer.models.samples import PORTRAIT_PATH

_FACES = 600
_BLOCKS = 12


def measure_faces(data: Path) -> Iterator[Row]:
    paths = sorted((data / "celeba" / "img_align_celeba").iterdir())[-_FACES:]
    baseline = measure(make_python_command("-m", "benchmarks.baselines.frozen", "predict", *paths))
    actual = measure_evenhand("predict", "smiling/active-pd", *paths, "--json")
    yield Row(f"`predict` on {_FACES} faces", baseline, actual, faster=3)


def write_photo(path: Path) -> Path:
    """Write a 12-megapixel JPEG to `path`. Sensor noise makes it as large as a phone's."""
    pixels = np.asarray(Image.open(PORTRAIT_PATH).resize((4000, 4000)))[:3000]
    grain = np.random.default_rng(0).normal(0, 4, pixels.shape)
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path


def measure_photo(data: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        file = write_photo(Path(directory, "photo.jpg"))
        for task in ("cars", "smiling"):
            work = partial(_predict_photo, file, list(load_task(task).values()))
            command = make_python_command("-m", "benchmarks.baselines.one_photo", file, len(work()))
            yield Row(
                f"A 12-megapixel photo to {len(work())} answers: {task}",
                Cost(measure(command).use_printed_seconds().seconds),
                Cost(_measure_median_seconds(work, 7)),
                faster=4,
                remark="only Evenhand looks for the face" if task == "smiling" else "",
            )


def measure_throughput(data: Path) -> Iterator[Row]:
    import torch

    matrix_size, width = 2048, dinov2.WIDTH
    matrix = np.random.default_rng(0).standard_normal((matrix_size, matrix_size), np.float32)
    products = (partial(np.matmul, matrix, matrix), partial(torch.mm, *[torch.tensor(matrix)] * 2))
    rate = 2 * matrix_size**3 / min(_measure_median_seconds(product, 15) for product in products)
    for size in (126, 210):
        pixels = np.random.default_rng(0).integers(0, 256, (64, size, size, 3), np.uint8)
        tokens = (size // dinov2.PATCH_SIZE) ** 2 + 1
        block = 24 * tokens * width**2 + 4 * tokens**2 * width
        operations = len(pixels) * (_BLOCKS * block + 6 * size**2 * width)
        actual = _measure_median_seconds(
            partial(runtime.encode_with_graph, dinov2.prepare_graph(), pixels), 3
        )
        yield Row(
            f"The backbone on 64 images at {size} px",
            Cost(operations / rate),
            Cost(actual),
            faster=0.85,
            remark=f"the baseline is its arithmetic at {rate / 1e9:.0f} GFLOPS",
        )


def _predict_photo(file: Path, models: list[Model]) -> list[object]:
    """Return the predictions and proxy swaps of `models` for `file`, as the Try page does."""
    first = models[0]
    (embeddings,) = first.encoder.encode(
        prediction.require_crops(file.read_bytes(), first.card.preprocessing)[0][None]
    )
    predictions: list[object] = [
        prediction.predict_embedding(model, embeddings) for model in models
    ]
    return predictions + [
        s for m in models if m.card.has_proxies for s in prediction.compute_swaps(m, embeddings)
    ]


def _measure_median_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))
