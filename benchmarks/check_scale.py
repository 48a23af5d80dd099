"""`find`, `repair` and `diff` at ten times the images, columns and prediction rows.

The images are generated and encoded at 42 px, so that the backbone, whose time is linear, does not
hide the rest.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import timm

from benchmarks.generated_tasks import LOBE_COUNTS, TASKS, write_images
from benchmarks.measurement import Cost, Row, make_scaling_row, measure_evenhand, use_empty_home

_IMAGE_COUNT, _COLUMN_COUNT, _SIZE = 1000, 10, 42


def measure_check_scale(data: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        images = write_images(
            TASKS["compression-always"]._replace(skew=0.95), root / "images", 10 * _IMAGE_COUNT, 0
        )
        network = timm.create_model("test_resnet", num_classes=len(LOBE_COUNTS))
        timm.models.save_for_hf(
            network, root / "model", {"label_names": [*LOBE_COUNTS]}, None, True
        )
        small, large = (
            _measure_commands(images[: factor * _IMAGE_COUNT], root / "model", factor == 1)
            for factor in (1, 10)
        )
    for command, cost in large.items():
        work = f"`{command}`: {_IMAGE_COUNT:,} images, then ten times as many"
        yield make_scaling_row(work, small[command], cost)
    work = f"`find`: {_COLUMN_COUNT} unused columns, then ten times as many"
    yield make_scaling_row(work, small["columns"], small["more columns"], "features cached")


def _measure_commands(images: pd.DataFrame, model: Path, varies_columns: bool) -> dict[str, Cost]:
    """Run the commands in order. Only the first one embeds the images."""
    rng, size, labels = np.random.default_rng(0), f"--size={_SIZE}", images[["path", "label"]]
    with use_empty_home() as home:
        table, predictions = home / "data.csv", [home / "first.csv", home / "second.csv"]
        labels.to_csv(table, index=False)
        for path in predictions:
            guesses = rng.choice([*LOBE_COUNTS], len(images))
            images[["path"]].assign(prediction=guesses).to_csv(path, index=False)
        repair = model, table, "--out", home / "out", size, f"--search-size={_SIZE}"
        costs = {
            "find": measure_evenhand("find", table, size),
            "repair": measure_evenhand("repair", *repair),
        }
        images.to_csv(table, index=False)
        costs["diff"] = measure_evenhand("diff", *predictions, table, "--bias=cue")
        counts = {"columns": _COLUMN_COUNT, "more columns": 10 * _COLUMN_COUNT}
        for name, count in counts.items() if varies_columns else ():
            cells = pd.DataFrame(rng.integers(0, 4, (len(images), count))).add_prefix("column_")
            labels.join(cells).to_csv(table, index=False)
            costs[name] = measure_evenhand("find", table, size, "--target=label")
    return costs
