"""The studies that vary one parameter, and train models for each of its values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.experiments.experiment import METRICS, Experiment, aggregate_seeds, format_method
from trainer.experiments.result import ExperimentResult, Figure, Point, ResultRow
from trainer.methods import registry
from trainer.models.card import Card
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option

_ECHOES_METHODS = ("vanilla", "echoes")
_PROXY_METHODS = ("vanilla", "active-pd")
_ACCURACY_METRICS = ("Worst group", "Average group")
_FAIRNESS_METRICS = ("Average group", "Equal odds")
_PROXY_METRICS = (*_FAIRNESS_METRICS, "Counter@P")


@dataclass(frozen=True)
class Condition:
    """One point of a sweep: overrides of the data options and of the settings."""

    data_options: dict[str, Any] | None = None
    settings: dict[str, float] = field(default_factory=dict)


def sweep_data_fraction(experiment: Experiment) -> ExperimentResult:
    conditions = {x: Condition({"fraction": x}) for x in (0.1, 0.2, 0.4, 0.6, 0.8, 1.0)}
    methods = experiment.config.methods or _ECHOES_METHODS
    return _run_sweep(experiment, "Share of the training data", conditions, methods)


def sweep_alpha(experiment: Experiment) -> ExperimentResult:
    conditions = {x: Condition(settings={"alpha": x}) for x in (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)}
    return _run_sweep(experiment, "Alpha", conditions, ["echoes"])


def sweep_class_balance(experiment: Experiment) -> ExperimentResult:
    values = {"off": 0, "on": 1}
    conditions = {name: Condition(settings={"balance_classes": x}) for name, x in values.items()}
    return _run_sweep(experiment, "Class balancing", conditions, ["echoes"])


def sweep_conflicts(experiment: Experiment) -> ExperimentResult:
    conditions = {x: _make_skew_condition(experiment, 1 - x / 100) for x in (0.5, 1.0, 2.0)}
    methods = experiment.config.methods or _ECHOES_METHODS
    metrics = ("Conflicting accuracy", "Aligned accuracy", "Bias gap")
    return _run_sweep(experiment, "Conflicting training images, %", conditions, methods, metrics)


def compare_proxy_methods(experiment: Experiment) -> ExperimentResult:
    # Both get a linear head, so that they differ only in the enhancement step.
    conditions = {
        "as in the paper": Condition(settings={"rebalance": 0, "hidden_units": 0}),
        "rebalanced": Condition(settings={"rebalance": 1, "hidden_units": 0}),
    }
    methods = ("vanilla", "naive-pd", "active-pd")
    return _run_sweep(experiment, "Intercept", conditions, methods, _PROXY_METRICS)


def sweep_bias_count(experiment: Experiment) -> ExperimentResult:
    first, second = _get_bias_names(experiment, 2)
    conditions = {
        f"1: {first}": Condition({"biases": (first,)}),
        f"2: {second}": Condition({"biases": (second,)}),
        "both": Condition({"biases": (first, second)}),
    }
    methods = experiment.config.methods or _PROXY_METHODS
    return _run_sweep(experiment, "Biases", conditions, methods, _FAIRNESS_METRICS)


def swap_target_and_bias(experiment: Experiment) -> ExperimentResult:
    columns = (experiment.dataset.target.name, *_get_bias_names(experiment, 1))
    conditions = {
        f"predict {target}, despite {bias}": Condition({"target": target, "biases": (bias,)})
        for target, bias in (columns, columns[::-1])
    }
    methods = experiment.config.methods or _PROXY_METHODS
    return _run_sweep(experiment, "Task", conditions, methods, _FAIRNESS_METRICS)


def sweep_skew(experiment: Experiment) -> ExperimentResult:
    if experiment.dataset.group_shape[:2] != (2, 2):
        raise EvenhandError("Pr(T|B) needs two classes, and a first bias with two values.")
    conditions = {x / 10: _make_skew_condition(experiment, x / 10) for x in range(3, 10)}
    methods = experiment.config.methods or _PROXY_METHODS
    return _run_sweep(experiment, "Pr(T|B)", conditions, methods, _FAIRNESS_METRICS)


def sweep_proxy_size(experiment: Experiment) -> ExperimentResult:
    conditions = {str(x): Condition(settings={"proxy_size": x}) for x in (2, 8, 32, 64, 128, 512)}
    return _run_sweep(experiment, "Proxy size", conditions, ["active-pd"], _PROXY_METRICS)


def _run_sweep(
    experiment: Experiment,
    x_title: str,
    conditions: Mapping[Any, Condition],
    methods: Sequence[str],
    metric_names: Sequence[str] = _ACCURACY_METRICS,
) -> ExperimentResult:
    """Train `methods` under `conditions`, keyed by x value, and plot each of `metric_names`."""
    cards: dict[tuple[Any, str], list[Card]] = defaultdict(list)
    # Ordered so that features are recomputed as rarely as possible.
    runs = [(index, x, seed) for index, x in enumerate(conditions) for seed in experiment.seeds]
    if not any(condition.data_options for condition in conditions.values()):
        runs.sort(key=lambda run: run[2])
    for index, x, seed in runs:
        condition = conditions[x]
        for method in methods:
            config = experiment.make_config(
                method, seed, condition.data_options, **condition.settings
            )
            card = experiment.train_model(config, f"{index} {x}")
            cards[x, registry.get_title(method)].append(card)

    table, records, points = [], [], defaultdict(list)
    for (x, title), seed_cards in cards.items():
        row: ResultRow = {x_title: x, "Method": format_method(seed_cards)}
        record: ResultRow = {x_title: x, "Method": title}
        for name in experiment.select_metrics(metric_names):
            statistics = aggregate_seeds(map(METRICS[name], seed_cards))
            is_applicable = name != "Counter@P" or seed_cards[0].has_proxies
            row[name] = str(statistics) if is_applicable else ""
            record |= statistics.to_cells(name)
            mean, std = statistics.mean, statistics.std or 0
            if mean is not None:
                points[name].append(
                    Point(series=title, x=x, y=mean, low=mean - std, high=mean + std)
                )
        table.append(row)
        records.append(record)
    is_categorical = isinstance(next(iter(conditions)), str)
    figures = [
        Figure(
            title=name,
            kind="categories" if is_categorical else "lines",
            x_title=x_title,
            y_title=name,
            points=metric_points,
        )
        for name, metric_points in points.items()
    ]
    description = experiment.describe_conditions()
    return ExperimentResult(
        title=x_title, method=description, table=table, records=records, figures=figures
    )


def _get_bias_names(experiment: Experiment, count: int) -> tuple[str, ...]:
    """Return the names of the first `count` biases, or raise if there are fewer."""
    if len(experiment.dataset.biases) < count:
        raise EvenhandError(f"This study needs {count} bias columns ({format_option('biases')}).")
    return tuple(bias.name for bias in experiment.dataset.biases[:count])


def _make_skew_condition(experiment: Experiment, skew: float) -> Condition:
    """Resample to equal classes, in which the fraction `skew` is aligned with the first bias."""
    biases = _get_bias_names(experiment, 1)
    return Condition({"skew": skew, "equal_classes": True, "biases": biases})
