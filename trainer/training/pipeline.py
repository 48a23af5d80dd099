"""The stages of a training run: load, embed, project, search, fit, select, predict, evaluate, save.

Modules that need torch are imported inside methods, so that invalid input is rejected first.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.data.dataset import Dataset
from trainer.data.summary import summarise_dataset
from trainer.encoders.base import Encoder
from trainer.encoders.quantization import select_training_encoder
from trainer.methods import registry
from trainer.models.card import ResolvedConfig
from trainer.models.config import TrainConfig
from trainer.models.model import Model
from trainer.models.search_result import SearchResult
from trainer.shortcuts.findings import Findings
from trainer.training import (
    duration_estimate,
    embedding,
    loading,
    plan,
    provisional,
    sampling,
    search,
)
from trainer.training.features import Features, project_embeddings
from trainer.utils import files, parallel
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress
from trainer.utils.text import format_duration

if TYPE_CHECKING:
    from trainer.training.fast import FastTrainer
    from trainer.training.full import FullTrainer


class Pipeline:
    """Runs the stages, and keeps the last result of those that consecutive runs can share."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._results: dict[str, tuple[object, Any]] = {}

    def run(
        self, config: TrainConfig, directory: Path, is_run_directory: bool = False
    ) -> dict[str, Model]:
        """Train the models of `config` that `directory` lacks, and return all by method name.

        `is_run_directory` says that `directory` was made for this config, by any release.
        """
        if is_run_directory:
            config = plan.drop_removed_settings(config)
        config.check()
        require_writable(directory)
        # A run killed after its last model leaves no later write to do this.
        files.remove_stale_files(directory)
        configs, pending = self.resolve_configs(config), {}
        for method, resolved in configs.items():
            if (directory / resolved.method).exists():
                model = plan.load_matching_model(directory, resolved, is_run_directory)
                self.progress.log_info(f"{model.folder} is finished already, and was kept.")
            else:
                pending[method] = resolved
        if any(resolved.preset == "best" for resolved in pending.values()):
            dataset, encoder = self.load_dataset(config), self.load_encoder(config)
            seconds = duration_estimate.estimate_seconds(pending, dataset, encoder)
            self.progress.log_info(
                f"This will take about {format_duration(seconds)} on this machine."
            )
        for method in pending:
            self._train_model(config, method, configs, directory / configs[method].method)
        return {
            c.method: plan.load_matching_model(directory, c, is_run_directory)
            for c in configs.values()
        }

    def _train_model(
        self,
        config: TrainConfig,
        method: str,
        configs: Mapping[str, ResolvedConfig],
        directory: Path,
    ) -> None:
        """Run every stage for `method`, one of the run's `configs`, and save it in `directory`."""
        from trainer.training import cross_validation, distributed, inputs, saving
        from trainer.training.selection import train_and_select

        resolved, is_full = configs[method], config.regime != "fast"
        # Named by the resolved config, so that a run never resumes from another's checkpoints.
        digest = hashlib.sha256(resolved.model_dump_json(exclude={"config"}).encode()).hexdigest()
        checkpoints = directory.with_name(f".{directory.name}-{digest[:12]}")

        trainer = self.create_trainer(config, resolved)
        # Under torchrun, all ranks embed. Only in full mode do they all search and fit too.
        if is_full or parallel.is_main_process():
            is_needed = plan.needs_findings(resolved, configs.values())
            findings = self.search_shortcuts(config, resolved) if is_needed else None
            inputs.require_separable(resolved, trainer.splits["train"], findings)
            selection = train_and_select(
                trainer, config, method, findings, checkpoints if is_full else None
            )
        if parallel.is_main_process():
            # A concurrent run may have just saved this model. `run` checks that it is the same.
            with (
                suppress(files.DestinationExistsError),
                files.create_temporary_directory(directory) as temporary,
            ):
                if resolved.preset == "best":
                    from trainer.training.best_preset import FineTuner  # It imports timm.

                    tuner = FineTuner(trainer, config, method, selection, findings)
                    selection, exported = tuner.run(checkpoints / "fine-tuning.pt", temporary)
                else:
                    exported = trainer.export(selection.method.network.eval(), temporary)
                trained = saving.TrainedModel(trainer.dataset, resolved, selection, exported)
                scores = saving.predict_splits(trained)
                groups = saving.infer_groups(trainer.dataset, config, findings)
                card = saving.evaluate_model(trained, config, method, scores, groups)
                if (len(configs) > 1 or selection.findings) and not exported.is_fine_tuned:
                    scores |= cross_validation.score_for_recommendation(
                        selection.validator, config, configs.values(), findings
                    )
                saving.save_model(trained, card, scores, groups, directory)
            files.delete_directory(checkpoints)
        distributed.wait_for_all()

    def load_dataset(self, config: TrainConfig) -> Dataset:
        """Load the data of `config`, and report its summary and issues."""

        def load() -> Dataset:
            dataset = loading.load_training_data(config, self.progress)
            self.progress.log_info(summarise_dataset(dataset).as_text())
            if parallel.is_main_process():
                for issue in dataset.issues:
                    self.progress.report_issue(issue)
            return dataset

        key = (
            config.get_data_config(),
            config.bias_text and config.make_encoder_request("whole", None),
        )
        return self._get_or_compute("dataset", key, load)

    def load_encoder(self, config: TrainConfig) -> Encoder | None:
        """Open the frozen encoder of `config`. Return None in full mode."""
        dataset = self.load_dataset(config)
        request = config.make_encoder_request(dataset.framing, dataset.size)
        key = config.regime, request, dataset.value_range
        return self._get_or_compute(
            "encoder", key, lambda: loading.open_frozen_encoder(config, dataset, self.progress)
        )

    def resolve_configs(self, config: TrainConfig) -> dict[str, ResolvedConfig]:
        """Resolve `config` for each of its methods, by the method's name or file path."""
        dataset, encoder = self.load_dataset(config), self.load_encoder(config)
        return plan.resolve_configs(config, dataset, encoder, self.progress)

    def compute_features(self, config: TrainConfig, resolved: ResolvedConfig) -> Features:
        """Embed and project the data of `config`. Full mode uses the result only to search."""

        def compute() -> Features:
            dataset, encoder = self.load_dataset(config), self.load_encoder(config)
            settings, is_fast = resolved.settings, encoder is not None
            if encoder is None:
                encoder, settings = loading.open_search_encoder(resolved, dataset, self.progress)

            def extract_features(data: Dataset) -> Features:
                embeddings = embedding.embed_dataset(data, encoder, settings, self.progress)
                if is_fast:
                    embeddings = embedding.exclude_cropped_duplicates(embeddings, self.progress)
                return project_embeddings(embeddings, settings, resolved.seed, self.progress)

            if is_fast and plan.will_search(config) and parallel.get_process_count() == 1:
                sample = provisional.select_sample(
                    dataset, select_training_encoder(encoder, settings)
                )
                if sample is not None:
                    sample_data = search.make_search_data(extract_features(sample), self.progress)
                    provisional.report_findings(sample_data, dataset, self.progress)
            if resolved.may_sample:
                features = extract_features(sampling.select_sample(dataset))
                findings = search.search_features(features, False, self.progress)
                if sampling.is_conclusive(findings.search):
                    return self._add_sample_issue(features)
                self.progress.log_info(
                    "A sample has too few images that conflict with its findings, so all are used."
                )
            return extract_features(dataset)

        return self._get_or_compute("features", _get_input_key(resolved), compute)

    def _add_sample_issue(self, features: Features) -> Features:
        dataset = features.embeddings.dataset
        issue = sampling.describe_sample(dataset)
        self.progress.report_issue(issue)
        embeddings = features.embeddings._replace(dataset=dataset.with_issues(issue))
        return features._replace(embeddings=embeddings)

    def search_shortcuts(self, config: TrainConfig, resolved: ResolvedConfig) -> Findings:
        """Search the features of `config` for shortcuts, or read the findings from the cache."""

        def run_search() -> Findings:
            features = self.compute_features(config, resolved)
            if resolved.mode == "full":  # No later stage needs them.
                del self._results["features"]
            findings = search.search_features(features, config.words, self.progress)
            self.progress.provisional("")
            if findings.search.shortcuts:
                self.progress.log_info(findings.search.verdict)
            return findings

        key = _get_input_key(resolved), config.words
        return self._get_or_compute("findings", key, run_search)

    def find_shortcuts(self, config: TrainConfig, may_sample: bool = False) -> SearchResult:
        """Run the stages of `config` up to the search, whatever its methods are.

        With `may_sample`, a large data set is sampled as it is for training.
        """
        method = registry.DEFAULT_LABEL_FREE
        embed_all = config.embed_all or not may_sample
        update = {"methods": (method,), "bias_text": (), "embed_all": embed_all}
        config = config.model_copy(update=update)
        config.check()
        if config.regime != "fast":
            raise EvenhandError(
                "The search runs on a frozen backbone. Leave out full mode's options."
            )
        resolved = self.resolve_configs(config)[method]
        features = self.compute_features(config, resolved)
        findings = self.search_shortcuts(config, resolved)
        dataset = features.embeddings.dataset.sort_by_split()
        data = search.make_search_data(features, self.progress)
        return SearchResult(dataset, findings, data, resolved.preprocessing)

    def create_trainer(
        self, config: TrainConfig, resolved: ResolvedConfig
    ) -> FastTrainer | FullTrainer:
        """Prepare the inputs of `config`: features in fast mode, and decoded images otherwise."""

        def create() -> FastTrainer | FullTrainer:
            if resolved.mode == "fast":
                from trainer.training.fast import FastTrainer

                return FastTrainer(self.compute_features(config, resolved), self.progress)
            from trainer.training.full import FullTrainer

            return FullTrainer(self.load_dataset(config), resolved, self.progress)

        return self._get_or_compute("trainer", _get_input_key(resolved), create)

    def _get_or_compute[T](self, stage: str, key: object, compute: Callable[[], T]) -> T:
        if stage not in self._results or self._results[stage][0] != key:
            self._results.pop(stage, None)  # Frees its memory before the next result is computed.
            self._results[stage] = key, compute()
        return self._results[stage][1]


def find_shortcuts(
    config: TrainConfig, progress: Progress, may_sample: bool = False
) -> SearchResult:
    """Run the stages of `config` up to the search. Training reuses the cached findings."""
    return Pipeline(progress).find_shortcuts(config, may_sample)


def require_writable(directory: Path) -> None:
    """Raise unless `directory`, or else its closest existing parent, is a writable directory."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise EvenhandError(f"Cannot write to {directory}: {existing} is not a writable directory.")


def _get_input_key(resolved: ResolvedConfig) -> object:
    """Return the fields of `resolved` that determine the features and the findings."""
    settings = [resolved.settings.get(name) for name in ("components", "edge_weight", "int8")]
    data = resolved.data, resolved.may_sample
    return data, resolved.preprocessing, resolved.backbone, resolved.seed, settings
