"""Out-of-fold predictions, for when the val split has too few images that conflict with a bias."""

import math
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import torch

from trainer.methods import registry
from trainer.methods.base import Method
from trainer.methods.classifier import Classifier
from trainer.methods.samples import Samples
from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE, count_groups
from trainer.metrics.scores import Scores
from trainer.metrics.selection import GroupResults
from trainer.models.card import ResolvedConfig
from trainer.models.config import TrainConfig
from trainer.shortcuts.findings import COUNTERFACTUAL_SPLIT, Findings
from trainer.training import inputs, plan
from trainer.training.base import Trainer
from trainer.training.distributed import fork_rng
from trainer.utils.progress import SILENT

_FOLD_COUNT = 3
_MIN_GROUP_SIZE = MIN_RELIABLE_GROUP_SIZE


@dataclass(frozen=True)
class CrossValidator:
    """Refits a trained `method` on folds of its training data, at the first call of `predict`."""

    trainer: Trainer
    method: Method
    val: Samples
    seed: int
    display_name: str
    _cache: dict[bool, dict[str, np.ndarray]] = field(default_factory=dict)

    def predict(self, findings: Findings | None) -> dict[str, np.ndarray]:
        """Return out-of-fold probabilities for "train" and any counterfactuals in `findings`."""
        trainer, train = self.trainer, self.method.data
        folds = train.assign_folds(_FOLD_COUNT)[trainer.original_rows]
        rows = slice(len(trainer.splits["train"].labels))  # Rows that extend a sample are biased.
        splits = {"train": (train.inputs[rows], folds[rows])}
        if findings and len(findings.counterfactuals):
            splits[COUNTERFACTUAL_SPLIT] = (
                torch.tensor(findings.counterfactuals),
                folds[findings.originals[:, 0]],
            )
        if (COUNTERFACTUAL_SPLIT in splits) in self._cache:
            return self._cache[COUNTERFACTUAL_SPLIT in splits]
        # Half as many steps at twice the learning rate give nearly the same model.
        settings = dict(self.method.settings)
        settings["epochs"] = math.ceil(settings["epochs"] / 2)
        settings["learning_rate"] *= 2
        probabilities = {
            split: np.empty((len(features), train.classes), np.float32)
            for split, (features, _) in splits.items()
        }
        trainer.progress.start_stage(
            f"Cross-fitting {registry.get_title(self.display_name)}", _FOLD_COUNT
        )
        for fold in range(_FOLD_COUNT):
            with trainer.use_device():
                fold_data = train.take(folds != fold)
                refitted = trainer.fit(type(self.method), fold_data, settings, self.seed, SILENT)
                with fork_rng(self.seed):
                    refitted.finish(self.val)
            for split, (features, row_folds) in splits.items():
                mask = (row_folds == fold).numpy()
                probabilities[split][mask] = _predict(refitted.network.eval(), features[mask])
            trainer.progress.advance()
        self._cache[COUNTERFACTUAL_SPLIT in splits] = probabilities
        return probabilities


class ShortcutGroups:
    """Groups held-out images by class and by the attribute values of the mitigated shortcuts."""

    def __init__(self, trainer: Trainer, config: TrainConfig, findings: Findings) -> None:
        self._trainer, self._findings = trainer, findings
        self.indices = inputs.get_mitigated_indices(findings, config)
        val = inputs.assign_inferred_labels(trainer.samples["val"], "val", findings, self.indices)
        self.needs_cross_validation = _needs_cross_validation(trainer.samples["train"], val)

    def count_results(self, candidates: Mapping[str, CrossValidator]) -> list[GroupResults]:
        """Count the correct predictions of `candidates` on val and, if needed, out of fold.

        Counterfactuals get a table of their own: many easy ones would hide a few real failures.
        """
        findings, val, probabilities = self._findings, self._trainer.samples["val"], {}
        for name, validator in candidates.items():
            by_split = {"val": _predict(validator.method.network, val.inputs)}
            if self.needs_cross_validation:
                by_split |= validator.predict(findings)
            probabilities[name] = by_split
        labels = {name: split.labels for name, split in self._trainer.splits.items()}
        labels[COUNTERFACTUAL_SPLIT] = labels["train"][findings.originals[:, 0]]
        shortcuts = [findings.search.shortcuts[index] for index in self.indices]

        def count_splits(splits: list[str]) -> GroupResults:
            predictions = {
                name: np.vstack([arrays[split] for split in splits]).argmax(axis=1)
                for name, arrays in probabilities.items()
            }
            values = np.vstack([findings.by_split[split].attribute_values for split in splits])
            return GroupResults.from_predictions(
                predictions,
                np.concatenate([labels[split] for split in splits]),
                values[:, self.indices],
                findings.search.get_train_counts(shortcuts),
            )

        if not self.needs_cross_validation:
            return [count_splits(["val"])]
        results = [count_splits(["val", "train"])]
        if len(findings.counterfactuals):
            results.append(count_splits([COUNTERFACTUAL_SPLIT]).select_conflicts())
        return results


def get_min_group_size(data: Samples) -> int:
    """Return the size of the smallest class of `data`, or of a class with one value of one bias."""
    labels, columns = data.labels.numpy(), data.bias_labels.numpy().T
    tables = [np.bincount(labels, minlength=data.classes)]
    for column, value_count in zip(columns, data.bias_values, strict=True):
        tables.append(count_groups(labels, column[:, None], (data.classes, value_count)))
    return min(int(table.min()) for table in tables)


def has_small_groups(data: Samples) -> bool:
    """Return whether `data` has bias labels, and a group too small to compare models on."""
    return bool(data.bias_values) and get_min_group_size(data) < _MIN_GROUP_SIZE


def _needs_cross_validation(train: Samples, val: Samples) -> bool:
    is_possible = not train.has_images and train.labels.bincount().min() >= _FOLD_COUNT
    return bool(is_possible) and has_small_groups(val)


def finish_out_of_fold(method: Method, val: Samples) -> np.ndarray:
    """Finish a `method` that fits on `val`, and return out-of-fold probabilities for those rows."""
    state, folds = deepcopy(method.network.state_dict()), val.assign_folds(_FOLD_COUNT)
    probabilities = np.empty((len(val), val.classes), np.float32)
    for fold in folds.unique():
        method.finish(val.take(folds != fold))
        logits = val.take(folds == fold).compute_outputs(method.network)
        probabilities[(folds == fold).cpu().numpy()] = logits.softmax(dim=1).cpu().numpy()
        method.network.load_state_dict(state)
    method.finish(val)
    return probabilities


def score_for_recommendation(
    validator: CrossValidator,
    config: TrainConfig,
    run_configs: Collection[ResolvedConfig],
    findings: Findings | None,
) -> dict[str, Scores]:
    """Return out-of-fold scores by split, or none if val can rank the models of `run_configs`."""
    trainer, train = validator.trainer, validator.trainer.splits["train"]
    is_needed = _needs_cross_validation(trainer.samples["train"], trainer.samples["val"])
    if findings and config.regime == "fast" and any(map(plan.depends_on_search, run_configs)):
        indices = [item.number - 1 for item in findings.search.get_grouping(config.rejected, ())]
        val = inputs.assign_inferred_labels(trainer.samples["val"], "val", findings, indices)
        is_needed |= _needs_cross_validation(trainer.samples["train"], val)
    if not is_needed:
        return {}
    predicted = validator.predict(findings)
    scores = {
        "train": Scores.from_probabilities(train.labels, train.bias_labels, predicted["train"])
    }
    if findings and COUNTERFACTUAL_SPLIT in predicted:
        rows, shortcuts = findings.originals.T
        biases, attribute_values = (
            train.bias_labels[rows],
            findings.by_split[COUNTERFACTUAL_SPLIT].attribute_values,
        )
        # A counterfactual has the bias value that matches its new attribute value.
        for index, (column, values) in inputs.match_shortcuts_to_biases(findings, train).items():
            biases[shortcuts == index, column] = values[attribute_values[shortcuts == index, index]]
        scores[COUNTERFACTUAL_SPLIT] = Scores.from_probabilities(
            train.labels[rows], biases, predicted[COUNTERFACTUAL_SPLIT]
        )
    return scores


@torch.no_grad()
def _predict(network: Classifier, features: torch.Tensor) -> np.ndarray:
    return network(features).softmax(dim=1).numpy()
