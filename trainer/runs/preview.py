"""A preview of a run's steps, warnings and duration, computed before it starts."""

from typing import NamedTuple

from trainer.data.summary import DatasetSummary, summarise_dataset
from trainer.methods import registry
from trainer.models.card import ResolvedConfig
from trainer.models.config import TrainConfig
from trainer.runs import differences
from trainer.shortcuts.findings import MIN_TRAIN_IMAGES
from trainer.training import duration_estimate, loading, plan
from trainer.utils.options import list_options
from trainer.utils.progress import Progress

# Options that the steps or the data summary already show.
_SHOWN = ("methods", "mode", "preset", "backbone", "network", "size", "framing", "seed", "target")


class RunPreview(NamedTuple):
    summary: DatasetSummary
    steps: list[str]
    """A description of each step, and of the non-default options."""
    warnings: list[str]
    seconds: float | None
    """The estimated time, if a network is trained."""


def preview_run(config: TrainConfig, progress: Progress) -> RunPreview:
    """Load the data and resolve `config`, raising the same errors as training would."""
    config.check()
    dataset = loading.load_training_data(config, progress)
    encoder = loading.open_frozen_encoder(config, dataset, progress)
    configs = plan.resolve_configs(config, dataset, encoder, progress)
    summary = summarise_dataset(dataset)
    train_count = len(dataset.split("train"))
    needs_search = any(plan.mitigates_findings(config, method) for method in configs)

    steps, warnings = [_describe_network(next(iter(configs.values())), config)], []
    if needs_search and train_count >= MIN_TRAIN_IMAGES:
        steps.append("Search the training images for shortcuts.")
    elif needs_search:
        warnings.append(
            f"There are too few images to search for shortcuts: that takes {MIN_TRAIN_IMAGES} for "
            f"training, and there are {train_count}. The methods that rely on the "
            "search will give the ordinary model."
        )
    elif not dataset.biases:
        warnings.append("None of these methods searches for shortcuts, and no bias is labelled.")

    steps += [_describe_method(method, resolved) for method, resolved in configs.items()]
    option_names = [field.name for field in list_options(TrainConfig) if field.name not in _SHOWN]
    options = [f"seed {config.seed}", *differences.describe_options(config, option_names)]
    steps.append(f"Options: {'; '.join(options)}.")
    is_slow = not encoder or config.preset == "best"
    seconds = duration_estimate.estimate_seconds(configs, dataset, encoder) if is_slow else None
    return RunPreview(summary, steps, warnings, seconds)


def _describe_network(resolved: ResolvedConfig, config: TrainConfig) -> str:
    label = "Backbone" if resolved.mode == "fast" else "Network"
    crop = "largest face" if resolved.preprocessing.framing == "face" else "whole image"
    return (
        f"{label}: {resolved.backbone.name}, at {resolved.preprocessing.size} px. It sees the "
        f"{crop}, in {resolved.mode} mode with the {config.preset} preset."
    )


def _describe_method(method: str, resolved: ResolvedConfig) -> str:
    about, variant_count = registry.get_about(method), len(resolved.variants)
    selection = f", the best of {variant_count} settings" if variant_count > 1 else ""
    step = f"Train {about.title}{selection}. {about.summary}"
    if resolved.preset == "best":
        step += " Then fine-tune its backbone, and keep that if it validates better."
    return step
