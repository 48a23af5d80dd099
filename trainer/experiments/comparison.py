"""`evenhand compare`: trains each method with each seed, and builds a leaderboard."""

import time

from trainer.data.dataset import SPLITS
from trainer.experiments.experiment import METRICS, Experiment, aggregate_seeds, format_method
from trainer.experiments.result import ExperimentResult, Figure, Point, ResultRow
from trainer.methods import registry, settings
from trainer.metrics.measures import average_ignoring_none
from trainer.metrics.pooling import MIN_POOL_SIZE
from trainer.models.card import Card
from trainer.models.config import TrainConfig
from trainer.training import plan
from trainer.utils import files, parallel

_BIAS_LABEL_USES = {
    "never": "none",
    "selection": "val, to select",
    "validation": "val, to fit",
    "training": "train and val",
}
_METRIC_NAMES = ("Worst group", "Average group", "Accuracy", "Bias gap", "Equal odds")
_INTERVAL_KEYS = {
    "Worst group": "worst_group_accuracy",
    "Average group": "average_group_accuracy",
    "Lowest class": "worst_class_accuracy",
    "Accuracy": "accuracy",
}
_AXIS_TITLES = {
    "Worst group": "Worst group (higher is fairer)",
    "Equal odds": "Equal odds (lower is fairer)",
    "Lowest class": "Lowest class accuracy",
}


def compare(experiment: Experiment) -> ExperimentResult:
    """Train the methods of `experiment`, and rank them by worst-group or lowest-class accuracy."""
    config, dataset = experiment.config, experiment.dataset
    splits = {split: dataset.split(split) for split in SPLITS}
    methods = plan.get_usable_methods(
        config, splits, tuple(registry.list_methods()), experiment.pipeline.progress
    )
    cards: dict[str, list[Card]] = {method: [] for method in methods}
    durations: dict[str, list[float | None]] = {method: [] for method in methods}
    for seed in experiment.seeds:
        for method in methods:
            # The first seed tunes, and the others reuse its settings.
            tuned_settings = cards[method][0].chosen if cards[method] and config.tune else {}
            model_config = experiment.make_config(method, seed, None, **tuned_settings)
            if tuned_settings:
                model_config = model_config.model_copy(update={"tune": False})
            card, seconds = _train_and_time(experiment, model_config)
            cards[method].append(card)
            durations[method].append(seconds)

    metric_names = experiment.select_metrics(_METRIC_NAMES)
    lowest_name, average_name = metric_names[:2]
    entries = [_make_entry(cards[name], metric_names, durations[name]) for name in methods]
    entries.sort(key=lambda entry: -float(entry[1][lowest_name] or 0))
    records = [record for _, record in entries]
    notes = [experiment.describe_conditions()]
    if config.tune:
        notes.append(f"Each method tried {settings.TUNING_BUDGET} settings with the first seed.")
    notes.append(
        "An interval is the seeds' mean 95% interval, since they share their test images. "
        "Seconds are for one fit, without the features."
    )
    metrics = cards[methods[0]][0].metrics
    min_count = min(
        group.count for group in (metrics.groups if dataset.biases else metrics.classes)
    )
    if min_count < MIN_POOL_SIZE:
        notes.append(
            f"The smallest test count in a group is {min_count}, too few to rank the methods by "
            f"their {lowest_name.lower()}."
        )
    return ExperimentResult(
        title=f"Leaderboard: {config.name or dataset.name}",
        method=" ".join(notes),
        table=[row for row, _ in entries],
        records=records,
        figures=[
            _plot_against_average(records, name, average_name)
            for name in _AXIS_TITLES
            if records[0].get(name) is not None
        ],
    )


def _train_and_time(experiment: Experiment, config: TrainConfig) -> tuple[Card, float | None]:
    """Train or reuse the model of `config`. Return its card and the seconds per variant, if known.

    The time is stored outside the model's directory, whose content must be deterministic.
    """
    resolved = experiment.resolve_config(config)
    directory = experiment.get_models_directory(config)
    timing_path = directory / f"{resolved.method}.seconds"
    experiment.copy_existing_model(config)
    if (directory / resolved.method).exists():
        card = experiment.train_model(config)
        return card, float(timing_path.read_text()) if timing_path.exists() else None
    experiment.pipeline.create_trainer(config, resolved)  # Excludes the features from the time.
    start_time = time.perf_counter()
    card = experiment.train_model(config)
    variant_count = len(card.candidates.get("variant") or resolved.variants)
    seconds = (time.perf_counter() - start_time) / variant_count
    if parallel.is_main_process():
        files.write_text(timing_path, str(seconds))
    return card, seconds


def _make_entry(
    cards: list[Card], metric_names: list[str], durations: list[float | None]
) -> tuple[ResultRow, ResultRow]:
    """Return a method's formatted row and numeric record, from its `cards`, one per seed."""
    first = cards[0]
    row: ResultRow = {"Method": format_method(cards)}
    record: ResultRow = {"Method": first.method_title}
    for name in metric_names:
        statistics = aggregate_seeds(map(METRICS[name], cards))
        row[name] = str(statistics)
        record |= statistics.to_cells(name)
        if name in _INTERVAL_KEYS and statistics.mean is not None:
            intervals = [card.metrics.intervals[_INTERVAL_KEYS[name]] for card in cards]
            low, high = (sum(bounds) / len(cards) for bounds in zip(*intervals, strict=True))
            row[name] = f"{statistics} ({100 * low:.0f}-{100 * high:.0f})"
            record |= {f"{name}, low": low, f"{name}, high": high}
    seconds = average_ignoring_none(durations)
    common: ResultRow = {
        "Bias labels": _BIAS_LABEL_USES[first.bias_labels or "never"],
        "Selected by": _get_selection_unit(first),
        "Seconds": "unknown" if seconds is None else round(seconds, 1),
    }
    details: ResultRow = {
        "Selection rule": first.selection,
        "Chosen": ", ".join(f"{name}={value:g}" for name, value in first.chosen.items()),
        "Seeds trained as Vanilla": sum(card.trained_as != card.method for card in cards),
    }
    return row | common, record | common | details


def _get_selection_unit(card: Card) -> str:
    """Return the grouping of the validation accuracies that selected the variant of `card`."""
    if "variant" not in card.candidates:
        return "nothing"
    if card.trained_as != card.method:
        return "classes"
    if card.search:
        return "inferred groups"
    groups = card.validation.groups if card.biases and card.validation else ()
    has_bias_labels = card.bias_labels != "never" and any(group.count for group in groups)
    return "groups" if has_bias_labels else "classes"


def _plot_against_average(records: list[ResultRow], name: str, average_name: str) -> Figure:
    """Plot each method's metric `name` against its metric `average_name`."""
    topic = "By class" if name == "Lowest class" else "Accuracy against fairness"
    return Figure(
        title=f"{topic}: {name.lower()}",
        kind="markers",
        x_title=f"{average_name} accuracy",
        y_title=_AXIS_TITLES[name],
        points=[
            Point.model_validate({"series": row["Method"], "x": row[average_name], "y": row[name]})
            for row in records
        ],
    )
