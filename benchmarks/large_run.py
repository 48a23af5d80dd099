"""A cold run on 20,000 whole images, and what sampling them costs in accuracy."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

import trainer
from benchmarks.measurement import (
    Cost,
    Row,
    make_python_command,
    measure,
    measure_evenhand,
    use_empty_home,
)

_SKEW = 0.95
# The baseline's time is linear in the images, so it is extrapolated from two small runs.
_SMALL_COUNT, _LARGE_COUNT = 40, 1000


def measure_large_run(data: Path) -> Iterator[Row]:
    """Time the default `train`, with no bias labels, on CelebA's images with a skewed mark."""
    with use_empty_home() as home, tempfile.TemporaryDirectory() as directory:
        table = _write_marked_images(data / "celeba", Path(directory))
        table[["path", "label"]].to_csv(home / "table.csv", index=False)
        baseline = estimate_baseline(table, home / "subset.csv")
        actual = measure_evenhand("train", home / "table.csv", "--out", home / "out")
        recommendation = trainer.recommend(home / "out")
    assert recommendation is not None
    estimate = recommendation.worst_group_estimate or np.nan
    yield Row(
        f"{len(table):,} whole images to three models, cold",
        baseline,
        actual,
        faster=4,
        remark=f"baseline scaled up; {recommendation.method}, worst group {estimate:.0%}",
    )


def estimate_baseline(table: pd.DataFrame, path: Path) -> Cost:
    """Return the baseline's cost for all of `table`. `path` is for a temporary file."""

    def measure_subset(count: int) -> Cost:
        table[:count].assign(split=np.resize(["train", "val", "test"], count)).to_csv(path)
        return measure(make_python_command("-m", "benchmarks.baselines.frozen", "train", path))

    measure_subset(_SMALL_COUNT)  # It may download the weights.
    small, large = map(measure_subset, (_SMALL_COUNT, _LARGE_COUNT))
    rate = (large.seconds - small.seconds) / (_LARGE_COUNT - _SMALL_COUNT)
    return large._replace(seconds=large.seconds + rate * (len(table) - _LARGE_COUNT))


def _write_marked_images(celeba: Path, directory: Path) -> pd.DataFrame:
    """Write every face and every fifth one mirrored. Return `path`, `label` and `group`."""
    attributes = pd.read_csv(celeba / "list_attr_celeba.txt", sep=r"\s+", skiprows=1)
    labels = (pd.concat([attributes, attributes[::5]])["Smiling"] > 0).astype(int)
    has_mark = labels ^ (np.random.default_rng(0).random(len(labels)) > _SKEW)
    paths = [directory / f"{index}.jpg" for index in range(len(labels))]
    for index, (name, is_marked) in enumerate(has_mark.items()):
        image: Image.Image = Image.open(celeba / "img_align_celeba" / str(name))
        if index >= len(attributes):
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if is_marked:
            ImageDraw.Draw(image).regular_polygon((25, 25, 18), 5, fill="gold", outline="black")
        image.save(paths[index], quality=92)
    groups = 2 * labels.to_numpy() + has_mark.to_numpy()
    return pd.DataFrame({"path": paths, "label": labels.to_numpy(), "group": groups})
