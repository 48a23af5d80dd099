"""The `demo` data set: generated images of discs and squares, with two shortcuts.

In training, 95% of discs are on stripes and 95% are orange; squares are on dots and are blue.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from trainer.data.source import Row, Source
from trainer.utils import files, paths
from trainer.utils.progress import Progress

NAME = "demo"
SIZE = 84
VALUES = {
    "shape": ("disc", "square"),
    "background": ("stripes", "dots"),
    "colour": ("orange", "blue"),
}

# Change this name whenever `draw_shape` changes, to invalidate the cached images.
_DIRECTORY_NAME = "demo-1"
_TRAIN_COUNT_PER_CLASS = 600
_HELD_OUT_COUNT_PER_GROUP = {"val": 20, "test": 50}
_ALIGNED_FRACTION = 0.95
_RGB_VALUES = {"orange": (235, 130, 30), "blue": (40, 100, 225)}
_CANVAS_SIZE = 3 * SIZE


def draw_shape(shape: str, background: str, colour: str, seed: int) -> Image.Image:
    """Draw a `SIZE`×`SIZE` image, given one value from each entry of `VALUES`."""
    rng = np.random.default_rng(seed)
    y, x = (a.astype(np.float32) / _CANVAS_SIZE for a in np.ogrid[:_CANVAS_SIZE, :_CANVAS_SIZE])
    angle = rng.uniform(0, np.pi)
    frequency = 2 * np.pi * rng.uniform(5, 8)
    wave = np.sin(frequency * (x * math.cos(angle) + y * math.sin(angle)))
    cross_wave = np.sin(frequency * (y * math.cos(angle) - x * math.sin(angle)))
    pattern = wave > 0 if background == "stripes" else wave + cross_wave > 1
    base_colour = rng.uniform(190, 235) + rng.uniform(-12, 12, 3)
    canvas = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE), tuple(map(int, base_colour)))
    canvas.paste(tuple(map(int, base_colour - 60)), mask=Image.fromarray(pattern))

    # Superellipses from a circle (power 2) to a sharp square, so some are hard to classify.
    power = rng.uniform(2, 2.3) if shape == "disc" else rng.uniform(3, 6)
    theta = np.linspace(0, 2 * np.pi, 90)
    radius = (np.abs(np.cos(theta)) ** power + np.abs(np.sin(theta)) ** power) ** (-1 / power)
    radius *= _CANVAS_SIZE * rng.uniform(0.14, 0.24) / radius.mean()
    theta += rng.uniform(0, np.pi / 2)
    outline = radius * np.array([np.cos(theta), np.sin(theta)])
    outline += _CANVAS_SIZE * rng.uniform(0.4, 0.6, (2, 1))
    fill = tuple(int(channel + rng.uniform(-20, 20)) for channel in _RGB_VALUES[colour])
    ImageDraw.Draw(canvas).polygon(outline.T.ravel().tolist(), fill=fill)
    return canvas.reduce(_CANVAS_SIZE // SIZE)


def read_source(progress: Progress) -> Source:
    """Return the demo source, generating its images if they are not in the cache."""
    source = describe_source()
    directory = paths.get_cache_directory() / _DIRECTORY_NAME
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            progress.start_stage("Drawing the demo images", len(source.rows))
            with files.create_directory(directory, flush=False) as temporary_directory:
                for seed, row in enumerate(source.rows):
                    shape, background, colour, _ = row.cells
                    image = draw_shape(shape, background, colour, seed)
                    image.save(temporary_directory / row.origin, compress_level=1)
                    progress.advance()
    return source


def describe_source() -> Source:
    """Return the demo source without generating its images."""
    directory = paths.get_cache_directory() / _DIRECTORY_NAME
    return Source(
        "generated",
        (*VALUES, "split"),
        [Row(directory / f"{i}.png", f"{i}.png", cells) for i, cells in enumerate(_iter_cells())],
        name=NAME,
        target="shape",
        biases=("background", "colour"),
        size=SIZE,
        terms="Trained on generated images, which are free for any use.",
    )


def _iter_cells() -> Iterator[tuple[str, ...]]:
    """Yield (shape, background, colour, split) for each image."""
    for group in itertools.product(range(2), repeat=3):
        cells = tuple(values[index] for values, index in zip(VALUES.values(), group, strict=True))
        rates = [_ALIGNED_FRACTION if i == group[0] else 1 - _ALIGNED_FRACTION for i in group[1:]]
        train_count = round(_TRAIN_COUNT_PER_CLASS * math.prod(rates))
        for split, count in {"train": train_count, **_HELD_OUT_COUNT_PER_GROUP}.items():
            yield from itertools.repeat((*cells, split), count)
