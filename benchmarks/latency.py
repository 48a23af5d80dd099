"""Every command, method, study and page, on a small input and on a large one.

The small input is the demo, and the large one Arched Eyebrows. They use the user's own feature
cache and fill it first, so the backbone's time is in `predict` and the ONNX audit alone.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import trainer
from benchmarks import dashboard
from benchmarks.measurement import Cost, Row, measure_call, measure_evenhand
from trainer.data.dataset import DataConfig
from trainer.data.loading import load_dataset
from trainer.data.source import Framing
from trainer.experiments.studies import STUDIES
from trainer.methods import registry
from trainer.models.model import Model
from trainer.runs import jobs, store


class Workload(NamedTuple):
    data: str
    target: str
    biases: tuple[str, ...]
    image_count: int
    """How many to predict or to audit a model on."""
    rows: int
    """In a table of predictions."""

    @property
    def options(self) -> dict[str, Any]:
        return {"target": self.target, "biases": self.biases}

    @property
    def flags(self) -> list[str]:
        return [f"--target={self.target}", *(f"--bias={bias}" for bias in self.biases)]

    @property
    def framing(self) -> Framing:
        return "whole" if self.data == "demo" else "face"

    def train(self, **options: Any) -> dict[str, Model]:
        return trainer.train(self.data, **self.options, framing=self.framing, **options)


class Job(NamedTuple):
    command: Sequence[object]
    call: Callable[[], object]


def measure_commands(data: Path) -> Iterator[Row]:
    return _measure_both_interfaces(data, _make_command_jobs)


def measure_checks(data: Path) -> Iterator[Row]:
    """Time `find` and `stress`. Each Python call reuses what its command has cached."""
    return _measure_both_interfaces(data, _make_check_jobs)


def _measure_both_interfaces(
    data: Path, make_jobs: Callable[[Workload, Path], dict[str, Job]]
) -> Iterator[Row]:
    costs: dict[str, list[Cost]] = {}
    for workload in _prepare_workloads(data):
        with _create_temporary_directory() as directory:
            for name, job in make_jobs(workload, directory).items():
                costs.setdefault(f"{name}, as a command", []).append(measure_evenhand(*job.command))
                costs.setdefault(f"{name}, in Python", []).append(measure_call(job.call))
    yield from (_make_row(work, pair) for work, pair in costs.items())


def measure_methods(data: Path) -> Iterator[Row]:
    inputs = _prepare_workloads(data)
    for name, about in registry.list_methods().items():
        costs = []
        for workload in inputs:
            biases = workload.biases[:1] if about.one_bias_only else workload.biases
            with _create_temporary_directory() as out:
                method_workload = workload._replace(biases=biases)
                costs.append(measure_call(partial(method_workload.train, methods=[name], out=out)))
        yield _make_row(f"Train `{name}`, in Python", costs)


def measure_studies(data: Path) -> Iterator[Row]:
    inputs = _prepare_workloads(data)
    for name in STUDIES:
        costs = []
        for workload in inputs:
            with _create_temporary_directory() as out:
                flags = [
                    *workload.flags,
                    f"--framing={workload.framing}",
                    "--seeds=1",
                    "--out",
                    out,
                ]
                costs.append(measure_evenhand("study", name, workload.data, *flags))
        yield _make_row(f"`study {name}`, one seed", costs)


def measure_pages(data: Path) -> Iterator[Row]:
    """A page's first visit after the server's start, when nothing is computed yet."""
    costs: dict[str, list[Cost]] = {}
    for workload in _prepare_workloads(data):
        run = store.find_run_of_model(next(iter(workload.train().values())))
        assert run is not None
        try:
            for name, seconds in dashboard.measure_first_visits(run.name).items():
                costs.setdefault(name, []).append(Cost(seconds))
        finally:
            jobs.delete(run)
    yield from (_make_row(f"The {name} page, first visit", pair) for name, pair in costs.items())


def _make_row(work: str, costs: list[Cost]) -> Row:
    small, large = costs
    return Row(work, small, large)


def _prepare_workloads(data: Path) -> list[Workload]:
    table = str(data / "celeba" / "arched-eyebrows.csv")
    inputs = [
        Workload("demo", "shape", ("background", "colour"), image_count=40, rows=1_000),
        Workload(table, "Arched_Eyebrows", ("Male", "Young"), image_count=400, rows=100_000),
    ]
    for workload in inputs:
        with _create_temporary_directory() as out:
            workload.train(methods=["echoes"], out=out)
    return inputs


def _make_command_jobs(workload: Workload, directory: Path) -> dict[str, Job]:
    """Return the jobs by name, in order: later ones read what earlier ones write."""
    models, onnx = directory / "models", directory / "model.onnx"
    model, data, flags, options = (
        models / "active-pd",
        workload.data,
        workload.flags,
        workload.options,
    )
    images, labels, predictions = _write_samples(workload, directory)
    method_names = ["vanilla", "active-pd"]
    compared = [*(f"--method={name}" for name in method_names), "--seeds=1", "--no-tune"]
    training = [data, *flags, f"--framing={workload.framing}"]
    compare = partial(
        trainer.compare, data, **options, framing=workload.framing, methods=method_names
    )
    return {
        "`inspect`": Job(["inspect", data, *flags], partial(trainer.inspect, data, **options)),
        "`train`, four methods": Job(
            ["train", *training, "--out", models], partial(workload.train, out=directory / "again")
        ),
        "`compare`, two methods": Job(
            ["compare", *training, *compared, "--out", directory / "compared"],
            partial(compare, seeds=1, tune=False, out=directory / "compared-again"),
        ),
        "`predict`": Job(["predict", model, images], partial(trainer.predict, model, images)),
        "`evaluate`": Job(["evaluate", model, data], partial(trainer.evaluate, model, data)),
        "`export`": Job(
            ["export", model, onnx], partial(trainer.export, model, directory / "again.onnx")
        ),
        "`report` with images": Job(
            ["report", models, directory / "report.html", "--pictures", data],
            partial(trainer.report, models, directory / "again.html", pictures=data),
        ),
        "`audit` of an ONNX file": Job(
            ["audit", onnx, labels, *flags], partial(trainer.audit, onnx, labels, **options)
        ),
        "`audit` of a table": Job(
            ["audit", predictions, *flags], partial(trainer.audit, predictions, **options)
        ),
    }


def _make_check_jobs(workload: Workload, directory: Path) -> dict[str, Job]:
    model = workload.train(methods=["vanilla"], out=directory / "models")["vanilla"].folder
    data, target, framing = workload.data, workload.target, workload.framing
    find = ["find", data, f"--target={target}", f"--framing={framing}"]
    search = partial(trainer.find_shortcuts, data, target=target, framing=framing)
    return {
        "`find`": Job(find, search),
        "`find --model`": Job([*find, "--model", model], partial(search, model=model)),
        "`stress`": Job(
            ["stress", model, data, f"--target={target}"],
            partial(trainer.stress, model, data, target=target),
        ),
    }


def _write_samples(workload: Workload, directory: Path) -> tuple[Path, Path, Path]:
    """A directory of test images, their labels, and a table of made-up predictions."""
    test = load_dataset(DataConfig(data=workload.data, **workload.options)).split("test")
    random = np.random.default_rng(0)
    test = test.take(random.permutation(len(test))[: workload.image_count])
    images, labels, predictions = (directory / n for n in ("pictures", "labels.csv", "answers.csv"))
    images.mkdir()
    paths = [shutil.copy(p, images / f"{index}{p.suffix}") for index, p in enumerate(test.paths)]
    columns = zip((test.target, *test.biases), (test.labels, *test.bias_labels.T), strict=True)
    table = pd.DataFrame(
        {attribute.name: np.array(attribute.values)[codes] for attribute, codes in columns}
    )
    table.assign(path=paths).to_csv(labels, index=False)
    rows = table.sample(workload.rows, replace=True, random_state=0)
    predicted = random.choice(test.target.values, workload.rows)
    rows.assign(prediction=predicted).to_csv(predictions, index=False)
    return images, labels, predictions


@contextmanager
def _create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)
