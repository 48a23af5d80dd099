"""The wait for a first search's findings, and the pixel traits that come first."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import trainer
from benchmarks.measurement import Cost, Row, make_python_command, measure, use_empty_home
from benchmarks.serving import write_photo
from trainer.data.imaging.scanning import compute_digest
from trainer.shortcuts import file_statistics
from trainer.utils.progress import SILENT, Progress

_PHOTOS = 40


def measure_traits(data: Path) -> Iterator[Row]:
    """Time the image statistics against CleanVision, from the `benchmarks` extra."""
    with tempfile.TemporaryDirectory() as directory:
        content = write_photo(Path(directory, "0.jpg")).read_bytes()
        for index in range(1, _PHOTOS):  # What follows a JPEG's end makes it another file.
            Path(directory, f"{index}.jpg").write_bytes(content + bytes(index))
        for description, image_directory in (
            ("small", data / "utkface"),
            ("12-megapixel", Path(directory)),
        ):
            baseline = measure(
                make_python_command("-m", "benchmarks.baselines.clean_vision", image_directory)
            )
            with use_empty_home():
                actual = measure(make_python_command("-m", __name__, image_directory))
            work = f"Pixel traits of {len(list(image_directory.iterdir())):,} {description} images"
            yield Row(work, baseline.use_printed_seconds(), actual.use_printed_seconds(), faster=2)


def measure_provisional(data: Path) -> Iterator[Row]:
    """Time provisional findings on 20,000 images: all faces, and every fifth mirrored."""
    table = pd.read_csv(data / "celeba" / "list_attr_celeba.txt", sep=r"\s+", skiprows=1)
    paths = [data / "celeba" / "img_align_celeba" / name for name in table.index]
    with use_empty_home() as home:
        for path in paths[::5]:
            paths.append(home / path.name)
            Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(paths[-1], quality=95)
        labels = [*table["Wearing_Lipstick"], *table["Wearing_Lipstick"][::5]]
        pd.DataFrame({"path": paths, "label": labels}).to_csv(home / "table.csv", index=False)
        clock = _Clock()
        trainer.find_shortcuts(home / "table.csv", framing="face", progress=clock)
        total = Cost(time.perf_counter() - clock.start_time)
    for stage, seconds in zip(("pixel traits", "search of a sample"), clock.seconds, strict=True):
        yield Row(
            f"`find` on {len(paths):,} faces, to the {stage}", total, Cost(seconds), within=0.1
        )


class _Clock(Progress):
    def __init__(self) -> None:
        self.start_time = time.perf_counter()
        self.seconds: list[float] = []

    def provisional(self, text: str) -> None:
        if text:
            self.seconds.append(time.perf_counter() - self.start_time)


if __name__ == "__main__":
    start_time, files = time.perf_counter(), np.array(sorted(Path(sys.argv[1]).iterdir()))
    file_statistics.measure_files(
        files, np.array([compute_digest(f.read_bytes()) for f in files]), SILENT
    )
    print(time.perf_counter() - start_time)
