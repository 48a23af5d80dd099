"""Training: from images on disk, again with a warm cache, and a whole network's epoch."""

import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import trainer
from benchmarks.measurement import (
    Cost,
    Row,
    get_median,
    make_python_command,
    measure,
    measure_evenhand,
    use_empty_home,
)
from trainer.data.dataset import DataConfig
from trainer.data.loading import load_dataset
from trainer.methods import registry
from trainer.metrics.groups import compute_group_indices
from trainer.training import distributed
from trainer.utils.progress import CurvePoint, Progress

_METHOD_FLAGS = ("--method=vanilla", "--method=echoes", "--method=active-pd")
_EPOCH_IMAGE_COUNT = 256
_H100_SECONDS = 150
_PAPER_EPOCHS, _PAPER_WORST_GROUP = 100, 0.587


def make_data_config(data: Path, task: str, fraction: float = 1) -> DataConfig:
    if task == "cars":
        return DataConfig(data=str(data / "cars"), fraction=fraction)
    table = str(data / "celeba" / "smiling.csv")
    return DataConfig(data=table, target="Smiling", biases=("Male", "Young"), fraction=fraction)


def make_flags(config: DataConfig) -> list[str]:
    faces = [f"--target={config.target}", "--framing=face"] if config.target else []
    biases = [f"--bias={bias}" for bias in config.biases or ()]
    return [str(config.data), f"--fraction={config.fraction}", *faces, *biases]


def make_table(config: DataConfig) -> pd.DataFrame:
    """Return the images of `config` as a table for the baselines."""
    dataset = load_dataset(config)
    groups = compute_group_indices(dataset.labels, dataset.bias_labels, dataset.group_shape)
    columns = {
        "path": dataset.paths,
        "label": dataset.labels,
        "group": groups,
        "split": dataset.splits,
    }
    return pd.DataFrame(columns)


def measure_cold(data: Path, fraction: float) -> Iterator[Row]:
    """Time training from an empty cache, on `fraction` of the training images."""
    for task, target in (("smiling", 3), ("cars", 2)):
        config = make_data_config(data, task, fraction)
        table = make_table(config)
        with use_empty_home() as home:
            table.to_csv(home / "table.csv")
            baseline = measure(
                make_python_command(
                    "-m", "benchmarks.baselines.frozen", "train", home / "table.csv"
                )
            )
            actual = measure_evenhand(
                "train", *make_flags(config), *_METHOD_FLAGS, "--out", home / "out"
            )
            search = _measure_search(home, config)
            echoes, active = (
                trainer.load_model(home / "out" / name).card.metrics.worst_group_accuracy or 0
                for name in ("echoes", "active-pd")
            )
        baseline_accuracy = float(baseline.output)
        yield Row(
            f"{len(table):,} images to three models, cold: {task}",
            baseline,
            actual,
            faster=target,
            remark=f"worst group {baseline_accuracy:.1%}; Active PD {active:.1%}",
            meets_conditions=active >= baseline_accuracy - 0.01,
        )
        remainder = Cost(actual.seconds - search.seconds)
        yield Row(f"The search, against the rest of that: {task}", remainder, search, within=0.25)
        if task == "smiling":
            full_table = make_table(make_data_config(data, task))
            extrapolated = actual._replace(seconds=actual.seconds * len(full_table) / len(table))
            yield from _compare_with_paper(full_table, extrapolated, echoes)


def _measure_search(home: Path, config: DataConfig) -> Cost:
    """Time `find` with the embeddings cached, but none of the search's own results."""
    with closing(sqlite3.connect(home / "cache" / "pictures.sqlite")) as cache, cache:
        for names in ("%/search-%", "%/edited", "traits/%"):
            cache.execute("DELETE FROM entries WHERE recipe LIKE ?", (names,))
    return measure_evenhand("find", *make_flags(config))


def measure_warm(data: Path) -> Iterator[Row]:
    """Time retraining each method with the user's cache, which the first run may have to fill."""
    baseline = get_median([measure(make_python_command("-c", "import torch")) for _ in range(5)])
    for method, about in registry.list_methods().items():
        config = make_data_config(data, "smiling")
        if about.one_bias_only:
            config = config.model_copy(update={"biases": ("Male",)})
        with tempfile.TemporaryDirectory() as out:
            flags = [*make_flags(config), "--method", method]
            actual = get_median(
                [measure_evenhand("train", *flags, "--out", f"{out}/{index}") for index in range(3)]
            )
        yield Row(f"Retrain `{method}` on Smiling, warm", baseline, actual, within=3)


def measure_gpu(data: Path) -> Iterator[Row]:
    if torch.cuda.is_available():
        with use_empty_home() as home:
            flags = [
                *make_flags(make_data_config(data, "smiling")),
                "--preset=paper",
                "--method=echoes",
            ]
            actual = measure_evenhand("train", *flags, "--out", home / "out")
        work = f"The paper preset on {torch.cuda.get_device_name()}"
        yield Row(
            work, Cost(_H100_SECONDS), actual, within=1, remark="against the goal for an H100"
        )


class _EpochTimer(Progress):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def record_curve_point(self, point: CurvePoint) -> None:
        self.ends.append(time.perf_counter())


def _compare_with_paper(table: pd.DataFrame, cold_run: Cost, worst_group: float) -> Iterator[Row]:
    count = (table["split"] == "train").sum()
    sizes = {"train": _EPOCH_IMAGE_COUNT, "val": 8, "test": 8}
    sample = pd.concat(
        table[table["split"] == s].sample(n, random_state=0) for s, n in sizes.items()
    )
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "sample.csv")
        sample.to_csv(file, index=False)
        baseline = measure(
            make_python_command("-m", "benchmarks.baselines.paper_loop", file)
        ).use_printed_seconds()
        actual = measure(make_python_command("-m", __name__, file)).use_printed_seconds()
    yield Row(
        "All of Smiling, against the paper's recipe",
        baseline._replace(seconds=baseline.seconds * _PAPER_EPOCHS * count / _EPOCH_IMAGE_COUNT),
        cold_run,
        faster=300,
        remark=f"both scaled up; Echoes {worst_group:.1%}, the paper {_PAPER_WORST_GROUP:.1%}",
        meets_conditions=worst_group >= _PAPER_WORST_GROUP,
    )
    is_fast = torch.cuda.is_available() or distributed.has_bf16(torch.device("cpu"))
    work = f"A full-mode Echoes epoch, {_EPOCH_IMAGE_COUNT} images at 224 px"
    yield Row(work, baseline, actual, faster=2.5 if is_fast else 1.15, remark="the paper preset")


def measure_epoch(table: str) -> float:
    """Return the seconds of the second epoch on `table`, with its checkpoint and validation."""
    epochs, out = _EpochTimer(), Path(table).with_name("out")
    options: dict[str, Any] = {"preset": "paper", "methods": ["echoes"], "settings": {"epochs": 2}}
    trainer.train(table, target="label", **options, out=out, progress=epochs)
    return epochs.ends[1] - epochs.ends[0]


if __name__ == "__main__":
    import sys

    print(measure_epoch(sys.argv[1]))
