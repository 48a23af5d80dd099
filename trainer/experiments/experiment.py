"""The shared parts of comparisons and studies: training models, and aggregating their metrics."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import stdev
from typing import Any, NamedTuple

import numpy as np

from trainer.data.dataset import Dataset
from trainer.experiments import formats, result
from trainer.experiments.result import ExperimentResult, ResultRow
from trainer.methods import registry, settings
from trainer.metrics.groups import is_aligned
from trainer.metrics.measures import average_ignoring_none
from trainer.models.card import Card, ResolvedConfig
from trainer.models.config import TrainConfig
from trainer.shortcuts import search
from trainer.training import plan
from trainer.training.pipeline import Pipeline, require_writable
from trainer.utils import files, parallel
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

_CLASS_METRICS = {
    "Worst group": "Lowest class",
    "Average group": "Average class",
    "Accuracy": "Accuracy",
}
_NO_BIAS_LABELS = "With no bias labels, the figures are by class, and say nothing about fairness."


@dataclass(frozen=True)
class Experiment:
    config: TrainConfig
    dataset: Dataset
    seeds: Sequence[int]
    directory: Path
    pipeline: Pipeline

    def make_config(
        self, method: str, seed: int, data_options: dict[str, Any] | None = None, **overrides: float
    ) -> TrainConfig:
        """Return the config of one model. `overrides` are settings, kept if `method` has them."""
        config = self.config
        can_fine_tune = config.preset == "best" and registry.get_about(method).can_fine_tune
        knobs = settings.get_knobs(method, config.regime, can_fine_tune)
        requested = config.settings | overrides
        supported = {name: value for name, value in requested.items() if name in knobs}
        update = {"methods": (method,), "seed": seed, "settings": supported}
        if config.preset == "best" and not can_fine_tune:
            update["preset"] = "stable"
        if data_options:
            options = dict(self.dataset.options) | data_options
            columns = (options["target"], *options["biases"])
            bins = {name: edges for name, edges in options["bins"].items() if name in columns}
            update |= options | {"bins": bins}
        return config.model_copy(update=update)

    def resolve_config(self, config: TrainConfig) -> ResolvedConfig:
        (resolved,) = self.pipeline.resolve_configs(config).values()
        return resolved

    def get_models_directory(self, config: TrainConfig, condition: str = "") -> Path:
        """Return the directory for the seed of `config`. `condition` names a point of a sweep."""
        subdirectory = files.make_slug(condition) if condition else ""
        return self.directory / "models" / subdirectory / f"seed-{config.seed}"

    def train_model(self, config: TrainConfig, condition: str = "") -> Card:
        """Train the one model of `config`, unless an earlier attempt finished it."""
        self.copy_existing_model(config, condition)
        (model,) = self.pipeline.run(config, self.get_models_directory(config, condition)).values()
        return model.card

    def copy_existing_model(self, config: TrainConfig, condition: str = "") -> None:
        """Copy the model of `config` from any result that differs only in its methods or seeds."""
        if not parallel.is_main_process():
            return
        name = registry.get_name(config.methods[0])
        destination = self.get_models_directory(config, condition) / name
        for directory in result.list_related_directories(self.directory):
            source = directory / destination.relative_to(self.directory)
            if source.exists() and not destination.exists():
                for timing in source.parent.glob(f"{name}.seconds"):
                    files.write_bytes(destination.with_name(timing.name), timing.read_bytes())
                with files.create_directory(destination) as temporary_directory:
                    shutil.copytree(source, temporary_directory, dirs_exist_ok=True)

    def select_metrics(self, names: Sequence[str]) -> list[str]:
        """Return the keys of `METRICS` to report for `names`.

        Without bias labels, only the classes are common to all models: each search infers its own
        groups. Class metrics then replace the group metrics.
        """
        if self.dataset.biases:
            return list(names)
        return [_CLASS_METRICS[name] for name in names if name in _CLASS_METRICS]

    def describe_conditions(self) -> str:
        regimes = {"fast": "Fast mode", "full": "Full mode", "paper": "The paper preset"}
        if self.config.preset == "best":
            regimes["fast"] = "The best preset, for the methods that it can fine-tune"
        conditions = (
            f"{regimes[self.config.regime]}, test split, in %. Mean ± standard deviation over "
            f"seeds {', '.join(map(str, self.seeds))}."
        )
        return conditions if self.dataset.biases else f"{conditions} {_NO_BIAS_LABELS}"


def run_experiment(
    name: str,
    compute_result: Callable[[Experiment], ExperimentResult],
    config: TrainConfig,
    seed_count: int,
    output_directory: Path | None,
    progress: Progress,
) -> ExperimentResult:
    """Run the comparison or study `name` with `compute_result`, and write its files.

    With no `output_directory`, the same inputs always get the same directory, and resume there.
    """
    if not isinstance(seed_count, int | np.integer) or seed_count < 1:
        raise EvenhandError(f"There must be at least one seed, as a count. It is {seed_count!r}.")
    # A study may train other methods than the default ones, so any method's setting is allowed.
    methods = config.methods or tuple(registry.list_methods())
    config.model_copy(update={"methods": methods}).check()
    pipeline = Pipeline(progress)
    dataset = pipeline.load_dataset(config)
    identity = config.model_dump_json(exclude={"methods"}) + dataset.compute_fingerprint()
    identity += repr(getattr(pipeline.load_encoder(config), "key", None))
    # After a change to the code, the same command starts a new result and reuses no old model.
    identity += plan.hash_training_source() + search.get_version()
    identity += "".join(registry.get_external_digest(method) or "" for method in sorted(methods))
    directory = output_directory or result.get_default_directory(
        name, config.name or dataset.name, identity, scope=f"{sorted(methods)} {seed_count}"
    )
    require_writable(directory)
    if parallel.is_main_process():
        result.reserve_directory(directory, name)
    seeds = range(config.seed, config.seed + seed_count)
    new_result = compute_result(Experiment(config, dataset, seeds, directory, pipeline))
    if parallel.is_main_process():
        result.archive_previous(directory, new_result)
        formats.write_files(new_result, directory)
        progress.log_info(f"The table (CSV, Markdown, LaTeX) and figures are in {directory}")
    return new_result


def format_method(cards: Sequence[Card]) -> str:
    """Return the title of the method of `cards`, one per seed, and say how often it fell back."""
    title = cards[0].method_title or cards[0].method
    if fallback_count := sum(card.trained_as != card.method for card in cards):
        return f"{title} (as Vanilla in {fallback_count} of {len(cards)} seeds)"
    return title


def _average_group_accuracies(card: Card, aligned: bool) -> float | None:
    """Average the test accuracy of the `aligned` groups of `card`, or of the conflicting ones."""
    indices = np.flatnonzero(is_aligned(card.train_counts).ravel() == aligned)
    return average_ignoring_none(card.metrics.groups[index].accuracy for index in indices)


METRICS: dict[str, Callable[[Card], float | None]] = {
    "Worst group": lambda card: card.metrics.worst_group_accuracy,
    "Average group": lambda card: card.metrics.average_group_accuracy,
    "Lowest class": lambda card: card.metrics.worst_class_accuracy,
    "Average class": lambda card: average_ignoring_none(c.accuracy for c in card.metrics.classes),
    "Accuracy": lambda card: card.metrics.accuracy,
    "Bias gap": lambda card: card.metrics.average_bias_gap,
    "Equal odds": lambda card: average_ignoring_none(card.metrics.equal_odds.values()),
    "Counter@P": lambda card: average_ignoring_none(card.metrics.counter_p.values()),
    "Aligned accuracy": lambda card: _average_group_accuracies(card, aligned=True),
    "Conflicting accuracy": lambda card: _average_group_accuracies(card, aligned=False),
}


class SeedStatistics(NamedTuple):
    """A metric's mean and standard deviation over seeds. `std` is None with one seed."""

    mean: float | None
    std: float | None

    def __str__(self) -> str:
        if self.mean is None:
            return "unknown"
        return f"{100 * self.mean:.1f}" + ("" if self.std is None else f" ± {100 * self.std:.1f}")

    def to_cells(self, name: str) -> ResultRow:
        return {name: self.mean, f"{name}, spread": self.std}


def aggregate_seeds(values: Iterable[float | None]) -> SeedStatistics:
    defined = [value for value in values if value is not None]
    std = stdev(defined) if len(defined) > 1 else None
    return SeedStatistics(average_ignoring_none(defined), std)
