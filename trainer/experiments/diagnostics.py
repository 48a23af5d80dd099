"""The studies that inspect training: the biased models, and the learned representation."""

from collections import defaultdict

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from trainer.experiments.experiment import Experiment, aggregate_seeds
from trainer.experiments.result import ExperimentResult, Figure, Point, ResultRow
from trainer.methods import registry
from trainer.methods.base import Method
from trainer.methods.echoes import Echoes
from trainer.methods.lff import compute_gce_loss
from trainer.methods.samples import Batch, Samples
from trainer.metrics import groups
from trainer.metrics.groups import UNKNOWN
from trainer.models.card import ResolvedConfig
from trainer.models.config import TrainConfig
from trainer.training import loop, plan
from trainer.training.inputs import drop_unlabelled
from trainer.training.selection import train_and_select
from trainer.utils.errors import EvenhandError

_GCE_EXPONENT = 0.7
_MAX_POINTS = 2000
_LAYER_UNITS = 128


class _GCE(Method):
    def loss(self, batch: Batch) -> Tensor:
        return compute_gce_loss(self.network(batch.inputs), batch.labels, _GCE_EXPONENT)


class _PerEpochEchoes(Echoes):
    """Echoes with one fit of the biased model per epoch, instead of all before the first."""

    def setup(self) -> None:
        if self.data.has_images:  # The other biased models are whole networks too.
            self.settings = {**self.settings, "rounds": 0}
        super().setup()

    def start(self) -> None:
        pass

    def end_epoch(self) -> None:
        if self.rounds:
            self.fit_biased()
        self.update_weights(self.biased_model_data.predict(self.biased))


# By title: the method that supplies the settings, and the class to train.
_BIASED_MODELS = {
    "ERM": ("vanilla", Method),
    "GCE": ("vanilla", _GCE),
    "Echo": ("echoes", _PerEpochEchoes),
}


def compare_biased_models(experiment: Experiment) -> ExperimentResult:
    """Measure each biased model's training error and test accuracy on the conflicting groups."""
    train_errors: dict[str, list[np.ndarray]] = defaultdict(list)
    test_accuracies: dict[str, list[np.ndarray]] = defaultdict(list)
    for seed in experiment.seeds:
        for name, (method, method_class) in _BIASED_MODELS.items():
            config = experiment.make_config(method, seed)
            errors, accuracies = _train_biased_model(experiment, config, name, method_class)
            train_errors[name].append(errors)
            test_accuracies[name].append(accuracies)

    resolved = experiment.resolve_config(config)
    is_aligned = groups.is_aligned(resolved.train_counts).ravel()
    table, records = [], []
    for name, runs in test_accuracies.items():
        row: ResultRow = {"Biased model": name}
        record = dict(row)
        for title, values in {
            "Aligned test accuracy": [run[is_aligned] for run in runs],
            "Conflicting test accuracy": [run[~is_aligned] for run in runs],
            "Conflicting training error": [run[-1, ~is_aligned] for run in train_errors[name]],
        }.items():
            statistics = aggregate_seeds(map(_average_ignoring_nan, values))
            row[title] = str(statistics)
            record |= statistics.to_cells(title)
        table.append(row)
        records.append(record)
    conditions = experiment.describe_conditions()
    return ExperimentResult(
        title="Biased models",
        method=f"{conditions} A good biased model keeps failing the conflicting groups.",
        table=table,
        records=records,
        figures=[_plot_errors(name, runs, resolved) for name, runs in train_errors.items()],
    )


def inspect_representation(experiment: Experiment) -> ExperimentResult:
    """Plot each method's test embeddings with t-SNE, and probe them for the first bias."""
    bias, column = experiment.dataset.biases[0], "Bias read by a linear probe"
    table: list[ResultRow] = []
    records: list[ResultRow] = []
    figures = []
    for method in experiment.config.methods or ("vanilla", "active-pd"):
        embeddings, values = _embed_test_split(experiment, method)
        tsne = TSNE(perplexity=min(30, len(values) / 4), random_state=0)
        coordinates = tsne.fit_transform(embeddings)
        points = [
            Point(series=groups.format_value_name(bias, value), x=x, y=y)
            for value, (x, y) in sorted(zip(values.tolist(), coordinates.tolist(), strict=True))
        ]
        name = registry.get_title(method)
        title = f"{name}, coloured by {bias.name}"
        figures.append(
            Figure(title=title, kind="cloud", x_title="t-SNE 1", y_title="t-SNE 2", points=points)
        )
        probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        accuracy = cross_val_score(probe, embeddings, values, scoring="balanced_accuracy").mean()
        table.append({"Method": name, column: f"{100 * accuracy:.1f}"})
        records.append({"Method": name, column: float(accuracy)})
    return ExperimentResult(
        title="The representation",
        method=f"Test images, seed {experiment.seeds[0]}. The probe's figure is its balanced "
        "accuracy in %, by five-fold cross-validation.",
        table=table,
        records=records,
        figures=figures,
    )


def _embed_test_split(experiment: Experiment, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Train `method`. Return its embeddings of test images, and their values of the first bias."""
    # A frozen backbone's features are the same for all methods, so fast mode trains a layer.
    config = experiment.make_config(
        method, experiment.seeds[0], layer_units=_LAYER_UNITS, hidden_units=0
    )
    pipeline, resolved = experiment.pipeline, experiment.resolve_config(config)
    trainer = pipeline.create_trainer(config, resolved)
    needs_search = plan.depends_on_search(resolved)
    findings = pipeline.search_shortcuts(config, resolved) if needs_search else None
    network = train_and_select(trainer, config, method, findings).method.network
    with trainer.use_device():
        test = trainer.samples["test"]
        test = test.take((test.bias_labels[:, 0] != UNKNOWN).nonzero()[:_MAX_POINTS, 0])
        values = test.bias_labels[:, 0].cpu().numpy()
        if np.bincount(values, minlength=2).min() < 5:
            bias_name = experiment.dataset.biases[0].name
            raise EvenhandError(f"This study needs five test images of each {bias_name!r}.")
        return test.compute_outputs(network.encoder).cpu().numpy(), values


def _train_biased_model(
    experiment: Experiment, config: TrainConfig, name: str, method_class: type[Method]
) -> tuple[np.ndarray, np.ndarray]:
    """Train `method_class`. Return training errors (epoch × group) and test accuracies."""
    resolved, progress = experiment.resolve_config(config), experiment.pipeline.progress
    trainer = experiment.pipeline.create_trainer(config, resolved)
    errors = []
    with trainer.use_device():
        train, test = (drop_unlabelled(trainer.samples[split]) for split in ("train", "test"))
        data, settings = trainer.samples["train"].drop_bias_labels(), resolved.settings
        progress.start_stage(f"Training the {name} model", loop.count_steps(settings, len(data)))

        def record_errors(method: Method, *_: object) -> None:
            errors.append(1 - _compute_group_accuracies(method, train))

        method = trainer.fit(method_class, data, settings, resolved.seed, progress, record_errors)
        return np.array(errors), _compute_group_accuracies(method, test)


def _compute_group_accuracies(method: Method, data: Samples) -> np.ndarray:
    return data.compute_group_accuracies(getattr(method, "biased", method.network)).cpu().numpy()


def _average_ignoring_nan(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _plot_errors(name: str, runs: list[np.ndarray], resolved: ResolvedConfig) -> Figure:
    """Plot the mean of `runs`, which each hold a seed's training error by epoch and group."""
    attributes = (resolved.target, *resolved.biases)
    points = [
        Point(series=groups.format_group_name(attributes, group), x=epoch, y=error)
        for epoch, errors in enumerate(np.mean(runs, axis=0), start=1)
        for group, error in zip(np.ndindex(resolved.group_shape), errors, strict=True)
        if not np.isnan(error)
    ]
    title = f"{name}: training error by group"
    return Figure(title=title, kind="lines", x_title="Epoch", y_title="Error", points=points)
