"""The recall and the false matches of near-duplicate detection, on images that look alike.

    python -m benchmarks.near_duplicates [DIRECTORY ...]

Each directory holds distinct photos. Generated fundus images are always measured too.
"""

import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from trainer.data import loading
from trainer.data.dataset import DataOptions, Dataset
from trainer.data.duplicates import near_duplicates, split_groups
from trainer.data.duplicates.alignment import align_oriented
from trainer.data.duplicates.training_index import TrainingIndex
from trainer.data.source import InMemoryImage, Row, Source
from trainer.utils.progress import SILENT

IMAGE_COUNT, COPIES_PER_TRANSFORM = 400, 25


def encode(image: Image.Image, image_format: str = "PNG", **options: int) -> bytes:
    content = io.BytesIO()
    image.save(content, image_format, **options)
    return content.getvalue()


def crop_center(image: Image.Image, fraction: float) -> Image.Image:
    x, y = (round(side * (1 - fraction) / 2) for side in image.size)
    return ImageOps.crop(image, (x, y))


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG at quality 50": lambda image: Image.open(io.BytesIO(encode(image, "JPEG", quality=50))),
    "half size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "mirrored": ImageOps.mirror,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "cropped to 90%": lambda image: crop_center(image, 0.9),
    "rotated by 5°": lambda image: image.rotate(5, Image.Resampling.BICUBIC),
}


def draw_fundus(seed: int, size: int = 192) -> Image.Image:
    """Draw a retina. The rim, the vignette and the optic disc are the same for every `seed`."""
    random = np.random.default_rng(seed)
    vessels = Image.new("L", (2 * size, 2 * size))
    draw = ImageDraw.Draw(vessels)
    branches = [(0.7 + 0.5j, angle, 0.014) for angle in (-2.1, 2.1, -0.9, 0.9)]
    while branches:
        start, angle, width = branches.pop()
        for _ in range(4):
            angle += random.normal(0, 0.25)
            end = start + 0.035 * np.exp(1j * angle)
            line = [
                2 * size * value for point in (start, end) for value in (point.real, point.imag)
            ]
            draw.line(line, 255, round(2 * size * width))
            start = end
        if width > 0.005:
            branches += [(start, angle + turn, width * 0.7) for turn in (-0.5, 0.5)]
    darkening = np.asarray(vessels.reduce(2).filter(ImageFilter.GaussianBlur(0.7))) / 255
    y, x = np.mgrid[:size, :size] / size
    radius = np.hypot(x - 0.5, y - 0.5)
    disc = np.exp(-((np.hypot(x - 0.7, y - 0.5) / 0.07) ** 4))
    pixels = (1 - 1.6 * radius**2)[..., None] * (190, 90, 45) + disc[..., None] * (60, 130, 110)
    pixels *= ((1 - 0.25 * darkening) * (radius < 0.48))[..., None]
    return Image.fromarray((pixels + random.normal(0, 1.5, pixels.shape)).clip(0, 255).astype("u1"))


def make_dataset(images: Sequence[Image.Image]) -> Dataset:
    """Return a data set of one class, whose `rows` are the indices in `images`."""
    contents = [encode(image, compress_level=1) for image in images]
    rows = [Row(InMemoryImage("", lambda c=c: c), "", ("a",)) for c in contents]  # type: ignore[misc]
    return loading.label_and_scan(Source("table", ("label",), rows), DataOptions(), SILENT)


def match_thumbnails(_: tuple[int, int], thumbnails: np.ndarray, orientation: int) -> bool:
    return align_oriented(thumbnails, orientation) is not None


def measure_pool(name: str, images: list[Image.Image]) -> None:
    count, transforms = len(images), list(TRANSFORMS.values())
    originals = np.arange(COPIES_PER_TRANSFORM * len(transforms))
    copies = [transforms[index % len(transforms)](images[index]) for index in originals]
    dataset = make_dataset([*images, *copies])
    distinct = dataset.take(dataset.rows < count)

    def format_recall(is_found: np.ndarray) -> str:
        recalls = is_found.reshape(-1, len(transforms)).mean(axis=0)
        return ", ".join(f"{n} {r:.0%}" for n, r in zip(TRANSFORMS, recalls, strict=True))

    searches: dict[str, Callable[[Dataset], np.ndarray]] = {
        "thumbnails": lambda d: near_duplicates.find_pairs_by_class(d, match_thumbnails, SILENT),
        "verified": lambda d: near_duplicates.find_pairs(d, SILENT),
    }
    for method, search in searches.items():
        false_count = len(np.unique(search(distinct)))
        groups = split_groups.find_connected_components(len(dataset), dataset.rows[search(dataset)])
        recall = format_recall(groups[originals] == groups[count:])
        print(f"{name}, {method}: {false_count} of {count} falsely paired; {recall}")

    index = TrainingIndex.from_images(dataset.take(dataset.rows < count // 2))
    is_found = index.contains(dataset)[np.argsort(dataset.rows)]
    unseen = is_found[count // 2 : count]
    recall = format_recall(is_found[count:])
    print(f"{name}, signatures: {unseen.sum()} of {len(unseen)} falsely matched; {recall}")


if __name__ == "__main__":
    measure_pool("fundus", [draw_fundus(seed) for seed in range(IMAGE_COUNT)])
    for directory in map(Path, sys.argv[1:]):
        paths = sorted(directory.iterdir())[:IMAGE_COUNT]
        measure_pool(directory.name, [Image.open(path).convert("RGB") for path in paths])
