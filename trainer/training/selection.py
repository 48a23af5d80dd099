"""The fit and select stages: train a method's variants, and select one on held-out images."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from trainer.methods import registry
from trainer.methods.about import Number
from trainer.methods.base import Method
from trainer.methods.samples import Samples
from trainer.metrics.selection import (
    CandidateResult,
    GroupResults,
    SelectionPolicy,
    get_selected,
    select_model,
)
from trainer.models.card import SelectionStage
from trainer.models.config import TrainConfig
from trainer.shortcuts.findings import Findings
from trainer.training import cross_validation, inputs, loop, plan
from trainer.training.base import Trainer
from trainer.training.cross_validation import CrossValidator, ShortcutGroups
from trainer.training.distributed import fork_rng
from trainer.utils.progress import CurvePoint


@dataclass(frozen=True)
class SelectionResult:
    method: Method
    variant: dict[str, Number]
    validator: CrossValidator
    findings: Findings | None
    """Set only for a method that mitigates the findings."""
    out_of_fold_val: np.ndarray | None
    """For a method that fits on the val split: probabilities for the rows with bias labels."""
    description: str = "The last epoch; nothing else was compared."
    candidates: dict[SelectionStage, list[CandidateResult]] = field(default_factory=dict)
    is_fallback: bool = False
    """Whether vanilla was trained in place of the requested method."""


def train_and_select(
    trainer: Trainer,
    config: TrainConfig,
    method: str,
    findings: Findings | None,
    checkpoint_directory: Path | None = None,
) -> SelectionResult:
    """Return the best variant of `method`, or vanilla if mitigating `findings` does not help.

    `findings` may be None if `method` takes neither findings nor counterfactual pairs.
    """
    if method == registry.BASELINE:
        return _train_vanilla(trainer, config, method, checkpoint_directory)
    if not plan.mitigates_findings(config, method):
        return _train_variants(trainer, config, method, method, findings, checkpoint_directory)
    assert findings is not None
    title = registry.get_about(method).title
    candidates: dict[SelectionStage, list[CandidateResult]] = {}
    if inputs.get_mitigated_indices(findings, config):
        result = _train_variants(trainer, config, method, method, findings, checkpoint_directory)
        if config.rejected or config.accepted or config.regime != "fast":
            return result
        candidates["fallback"] = _compare_with_vanilla(config, method, result.validator, findings)
        if get_selected(candidates["fallback"]).name != registry.BASELINE:
            return replace(result, candidates=result.candidates | candidates)
        reason = f"On held-out images, {title}'s own training was no better than vanilla's."
    else:  # With nothing to mitigate, debiasing could only do harm.
        reason = "Every shortcut was rejected." if config.rejected else findings.search.verdict
    message = f"{reason} {title} was trained as vanilla is."
    trainer.progress.log_info(message)
    result = _train_vanilla(trainer, config, method, checkpoint_directory)
    return replace(
        result,
        description=f"{message} {result.description}",
        findings=findings,
        candidates=result.candidates | candidates,
        is_fallback=True,
    )


def _compare_with_vanilla(
    config: TrainConfig, method: str, validator: CrossValidator, findings: Findings
) -> list[CandidateResult]:
    """Select `method` if it gains over vanilla by inferred group. A guard needs a clear gain."""
    trainer, name, vanilla = validator.trainer, registry.get_name(method), registry.BASELINE
    groups = ShortcutGroups(trainer, config, findings)

    def count_vanilla_results() -> bytes:
        candidates = {vanilla: _train_vanilla(trainer, config, vanilla, None).validator}
        tables = [item.correct_counts[vanilla] for item in groups.count_results(candidates)]
        return np.array(tables, np.int64).tobytes()

    results = groups.count_results({name: validator})
    key = (
        f"{groups.indices}/{config.words}/{_get_vanilla_key(config)}/{plan.hash_training_source()}"
    )
    content = trainer.get_or_compute(key, count_vanilla_results)
    tables = np.frombuffer(content, np.int64).reshape(len(results), *results[0].image_counts.shape)
    results = [
        item._replace(correct_counts={vanilla: counts, **item.correct_counts})
        for item, counts in zip(results, tables, strict=True)
    ]
    default = name if registry.get_about(method).shortcuts == "labels" else vanilla
    return select_model(results, SelectionPolicy([default], baseline=vanilla))


def _get_vanilla_key(config: TrainConfig) -> str:
    method = registry.BASELINE
    return repr((config.get_settings(method), config.get_variants(method), config.seed))


def _train_vanilla(
    trainer: Trainer, config: TrainConfig, display_name: str, checkpoint_directory: Path | None
) -> SelectionResult:
    key = _get_vanilla_key(config)
    result = trainer.baselines.get(key) or _train_variants(
        trainer, config, registry.BASELINE, display_name, None, checkpoint_directory
    )
    if config.regime == "fast":  # A whole network is large, and its export modifies it.
        trainer.baselines[key] = result
    return result


def _train_variants(
    trainer: Trainer,
    config: TrainConfig,
    method: str,
    display_name: str,
    findings: Findings | None,
    checkpoint_directory: Path | None,
) -> SelectionResult:
    """Fit each variant of `method`, reporting progress as `display_name`, and select one."""
    about, settings, progress = (
        registry.get_about(method),
        config.get_settings(method),
        trainer.progress,
    )
    mitigated = findings if plan.mitigates_findings(config, method) else None
    method_class, results, predictions = registry.get_method_class(method), {}, {}
    with trainer.use_device():
        samples = trainer.samples
        train, val = inputs.restrict_bias_labels(about, samples["train"], samples["val"])
        if mitigated:
            train, val = inputs.apply_findings(
                trainer.extend_findings(mitigated), config, about, train, val
            )
        if findings:
            labels = trainer.splits["train"]
            indices = inputs.get_counterfactual_indices(findings, config, method, labels)
            train = inputs.add_counterfactuals(train, findings, indices)
        variants = config.get_variants(method) if len(val) else [{}]
        runs = [(variant, train) for variant in method_class.deduplicate_variants(variants, train)]
        # A transform can damage the subject too, which large enough labelled groups reveal.
        may_drop_pairs = train.pairs and not mitigated and "edit_weight" not in config.settings
        if may_drop_pairs and not cross_validation.has_small_groups(val):
            without_pairs = replace(train, pairs=None)
            runs += [(variant | {"edit_weight": 0}, without_pairs) for variant, _ in runs]
        step_count = sum(loop.count_steps(settings | variant, len(train)) for variant, _ in runs)
        progress.start_stage(f"Training {registry.get_title(display_name)}", step_count)
        for index, (variant, data) in enumerate(runs):
            name = ", ".join(f"{setting} {value:g}" for setting, value in variant.items())
            checkpoint = checkpoint_directory / f"{index}.pt" if checkpoint_directory else None
            callback = partial(_report_epoch, trainer, display_name, name)
            fitted = trainer.fit(
                method_class, data, settings | variant, config.seed, progress, callback, checkpoint
            )
            out_of_fold = None
            with fork_rng(config.seed):
                if about.bias_labels == "validation":
                    out_of_fold = cross_validation.finish_out_of_fold(fitted, val)
                    predictions[name] = out_of_fold.argmax(axis=1)
                else:
                    fitted.finish(val)
                    if len(runs) > 1:
                        predictions[name] = val.predict(fitted.network).cpu().numpy()
            validator = CrossValidator(trainer, fitted, val, config.seed, display_name)
            results[name] = SelectionResult(fitted, variant, validator, mitigated, out_of_fold)

    result = results[name]
    if len(runs) > 1:
        groups = ShortcutGroups(trainer, config, mitigated) if mitigated else None
        result = _select_variant(
            results, count_val_results(predictions, train, val), groups, config
        )
    pairs = result.method.data.pairs
    if pairs:
        sentence = f"It was trained to give {len(pairs.rows)} edited copies the same answers."
        return replace(result, description=f"{result.description} {sentence}")
    return result


def _select_variant(
    variants: dict[str, SelectionResult],
    val_results: GroupResults,
    groups: ShortcutGroups | None,
    config: TrainConfig,
) -> SelectionResult:
    """Select one of `variants` by their `val_results`, or else by the inferred `groups`."""
    policy, source = SelectionPolicy(), "the validation split"
    results = [val_results]
    unit = "group" if val_results.image_counts.ndim > 1 else "class"
    if groups:
        unit = "inferred group"
        # A skewed split would select the variant that mitigates least, and a small one would
        # select by chance. So it takes cross-validation, or a likely win over the first variant.
        # The first also covers missed shortcuts, which matters less once words have found them.
        if groups.needs_cross_validation:
            source += " and cross-fitted training images"
        elif not (config.tune or config.words):
            policy = SelectionPolicy(list(variants)[:1])
        if groups.needs_cross_validation or not config.tune:
            results = groups.count_results({n: result.validator for n, result in variants.items()})
    table = select_model(results, policy)
    description = (
        f"The last epoch of the best of {len(variants)} variants, by the mean of worst and "
        f"average {unit} accuracy on {source}."
    )
    selected = variants[get_selected(table).name]
    return replace(selected, description=description, candidates={"variant": table})


def count_val_results(
    predictions: dict[str, np.ndarray], train: Samples, val: Samples
) -> GroupResults:
    """Count each candidate's correct `predictions` per group of `val`."""
    # If `train` has no bias labels, the val counts decide which groups conflict with a bias.
    counts = inputs.get_group_counts(train if train.bias_values == val.bias_values else val)
    labels, bias_labels = val.labels.cpu().numpy(), val.bias_labels.cpu().numpy()
    return GroupResults.from_predictions(predictions, labels, bias_labels, counts)


def _report_epoch(
    trainer: Trainer, name: str, variant: str, method: Method, epoch: int, loss: float
) -> None:
    """Report a point of the training curve. It is only displayed, so it may use bias labels."""
    val, accuracy = inputs.drop_unlabelled(trainer.samples["val"]), None
    if len(val):
        accuracy = val.compute_group_accuracies(method.network)[val.groups.unique()].min().item()
    name = registry.get_name(name)
    point = CurvePoint(method=name, variant=variant, epoch=epoch, loss=loss, worst_group=accuracy)
    trainer.progress.record_curve_point(point)
