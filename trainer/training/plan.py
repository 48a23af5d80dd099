"""Resolving a config into the models to train, before any image is embedded."""

import math
from collections.abc import Collection, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.data.dataset import SPLITS, Dataset
from trainer.encoders.base import BackboneCard, Encoder
from trainer.encoders.local_weights import store_weights
from trainer.encoders.preprocessing import DEFAULT_SIZES, Preprocessing
from trainer.methods import registry
from trainer.methods.about import Number
from trainer.methods.settings import REMOVED_SETTINGS
from trainer.metrics.groups import UNKNOWN, count_groups, get_pair_counts, is_identical_to_target
from trainer.models.card import Card, DataCard, ResolvedConfig
from trainer.models.config import TrainConfig
from trainer.models.model import CARD_FILE, Model
from trainer.shortcuts import search
from trainer.training import sampling
from trainer.utils import option_names, parallel
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress
from trainer.utils.source_hash import hash_source
from trainer.zero_shot import topic_scan

DEFAULT_NETWORKS = {"full": "timm/resnet18.a1_in1k", "paper": "torchvision/resnet18"}
# The number of training images on which a fine-tuned model's out-of-distribution detector is fit.
OOD_IMAGE_COUNT = 1000

_PAPER_SIZE = 224
_FINE_TUNING_BATCH_SIZE, _FINE_TUNING_EPOCHS, _MAX_PASSES = 32, 5, 2


class LabelArrays(NamedTuple):
    """The labels of a split that has no `Dataset`."""

    labels: np.ndarray
    bias_labels: np.ndarray
    group_shape: tuple[int, ...]


type SplitLabels = Dataset | LabelArrays


def resolve_configs(
    config: TrainConfig, dataset: Dataset, encoder: Encoder | None, progress: Progress
) -> dict[str, ResolvedConfig]:
    """Resolve `config` for each method that suits `dataset`. `encoder` is None in full mode."""
    splits = {name: dataset.split(name) for name in SPLITS}
    counts = count_groups(splits["train"].labels, splits["train"].bias_labels, dataset.group_shape)
    data = DataCard(
        layout=dataset.layout,
        fingerprint=dataset.compute_fingerprint(),
        options=dataset.options,
        pictures={name: len(split) for name, split in splits.items()},
        train_counts=counts.ravel().tolist(),
    )
    preprocessing = encoder.preprocessing if encoder else _get_full_preprocessing(config, dataset)
    return {
        method: ResolvedConfig(
            target=dataset.target,
            biases=dataset.biases,
            preprocessing=preprocessing,
            mode="fast" if encoder else "full",
            preset=config.get_preset(method),
            backbone=encoder.card if encoder else _get_full_backbone(config),
            method=registry.get_name(method),
            method_source=registry.get_external_digest(method),
            settings=config.get_settings(method),
            variants=config.get_variants(method),
            seed=config.seed,
            data=data,
            may_sample=sampling.may_sample(config, dataset, encoder),
            rejected=tuple(sorted(set(config.make_card_config(method).rejected))),
            config=config.make_card_config(method),
            accepted=tuple(sorted(set(config.make_card_config(method).accepted))),
            versions=_get_versions(
                preprocessing,
                mitigates_findings(config, method) or uses_counterfactuals(config, method),
                config.words,
            ),
        )
        for method in get_usable_methods(config, splits, config.default_methods, progress)
    }


def drop_removed_settings(config: TrainConfig) -> TrainConfig:
    """Return the stored `config` without the settings that its methods no longer have."""
    methods = config.methods or config.default_methods
    removed = REMOVED_SETTINGS.difference(*map(config.get_settings, methods))
    settings = {name: value for name, value in config.settings.items() if name not in removed}
    return config.model_copy(update={"settings": settings})


def is_current(card: Card) -> bool:
    """Return whether the running code would give the model of `card` the same weights."""
    return card.versions == _get_versions(
        card.preprocessing, depends_on_search(card), "words" in card.versions
    )


def hash_training_source() -> str:
    """Return a digest of the code that fits, selects and exports a model."""
    return hash_source(
        "training/*.py",
        "methods/*.py",
        "encoders/projection.py",
        "metrics/selection.py",
        "models/ood_detection.py",
    )


def _get_versions(
    preprocessing: Preprocessing, includes_search: bool, scans_words: bool
) -> dict[str, str]:
    versions = {"pixels": preprocessing.cache_key, "training": hash_training_source()}
    if scans_words:
        versions["words"] = topic_scan.get_version()
    return versions | ({"search": search.get_version()} if includes_search else {})


def mitigates_findings(config: TrainConfig, method: str) -> bool:
    """Return whether `method` is given the search's findings, as labels or as a guard."""
    use = registry.get_about(method).shortcuts
    is_guarded = bool(
        config.rejected or config.accepted or config.get_settings(method).get("guard")
    )
    return use == "labels" or (use == "guard" and is_guarded)


def uses_counterfactuals(config: TrainConfig, method: str) -> bool:
    """Return whether `method` trains on the counterfactual pairs that the search makes."""
    return registry.get_about(method).uses_edits and bool(
        config.get_settings(method).get("edit_weight")
    )


def depends_on_search(resolved: ResolvedConfig) -> bool:
    """Return whether the method of `resolved` takes findings or counterfactual pairs."""
    return "search" in resolved.versions


def needs_findings(resolved: ResolvedConfig, run_configs: Collection[ResolvedConfig]) -> bool:
    """Return whether training or evaluating `resolved`, one of `run_configs`, needs the search."""
    is_fast = resolved.mode == "fast"
    if depends_on_search(resolved) or (is_fast and find_inseparable_biases(resolved)):
        return True
    # The findings define the groups for cross-validation, and for data without bias labels.
    return (is_fast or not resolved.biases) and any(map(depends_on_search, run_configs))


def will_search(config: TrainConfig) -> bool:
    """Return whether this is rank 0 and some method of `config` mitigates findings."""
    methods = config.methods or config.default_methods
    return parallel.is_main_process() and any(mitigates_findings(config, m) for m in methods)


def find_inseparable_biases(resolved: ResolvedConfig) -> list[int]:
    """Return the indices of the biases of `resolved` that equal the target in the train split."""
    indices = range(len(resolved.biases))
    return [
        index
        for index in indices
        if is_identical_to_target(get_pair_counts(resolved.train_counts, index))
    ]


def get_fine_tuning_schedule(settings: Mapping[str, Number], image_count: int) -> dict[str, int]:
    """Return the best preset's loop settings. A small `image_count` gets fewer steps."""
    batch_size = min(_FINE_TUNING_BATCH_SIZE, image_count)
    total_steps = min(settings["fine_tune_steps"], _MAX_PASSES * image_count / batch_size)
    steps = math.ceil(total_steps / _FINE_TUNING_EPOCHS)
    return {"epochs": _FINE_TUNING_EPOCHS, "steps_per_epoch": steps, "batch_size": batch_size}


def load_matching_model(
    output_directory: Path, resolved: ResolvedConfig, is_run_directory: bool
) -> Model:
    """Load the model of `resolved` from `output_directory`, and raise if another one is there.

    With `is_run_directory`, only the data must match, since another release may have made it.
    """
    directory = output_directory / resolved.method
    if (directory / CARD_FILE).exists():
        model = Model(directory)
        if (
            model.card.data == resolved.data
            if is_run_directory
            else model.card.matches_config(resolved)
        ):
            return model
    raise EvenhandError(
        f"{directory} already exists, from other data, settings or code, and was kept. "
        f"Delete it, or {option_names.format_option('elsewhere')}."
    )


def get_usable_methods(
    config: TrainConfig,
    splits: Mapping[str, SplitLabels],
    defaults: tuple[str, ...],
    progress: Progress,
) -> list[str]:
    """Return `config.methods`, which must all suit `splits`, or else the `defaults` that do."""
    usable = []
    for method in dict.fromkeys(config.methods or defaults):
        reason = _get_incompatibility_reason(method, splits["train"], splits["val"], config)
        if reason is None:
            usable.append(method)
        elif config.methods:
            raise EvenhandError(f"{registry.get_name(method)} {reason}.")
        else:
            progress.log_info(f"Leaving out {method}: it {reason}.")
    return usable


def _get_incompatibility_reason(
    method: str, train: SplitLabels, val: SplitLabels, config: TrainConfig
) -> str | None:
    about = registry.get_about(method)
    columns = train.bias_labels.T
    option = option_names.format_option("biases")
    if about.one_bias_only and len(columns) > 1:
        return "cannot take several biases"
    if about.bias_labels == "training":
        if not len(columns) or any(len(np.unique(c[c != UNKNOWN])) < 2 for c in columns):
            return f"needs training images with two or more values of each bias ({option})"
        if config.regime != "fast" and (columns == UNKNOWN).any():
            return "needs a bias label on every training image in full mode"
    if about.bias_labels == "validation":
        counts = count_groups(val.labels, val.bias_labels, val.group_shape)
        if not len(columns) or counts.reshape(len(counts), -1).sum(axis=1).min() < 2:
            return f"needs validation images of every class with bias labels ({option})"
    return None


def _get_full_backbone(config: TrainConfig) -> BackboneCard:
    name = store_weights(config.network or DEFAULT_NETWORKS[config.regime])
    if not name.startswith(("timm/", "torchvision/")):
        name = f"timm/{name}"
    library = name.split("/")[0]
    version = f"{library} {metadata.version(library)}"
    return BackboneCard(
        name=name, revision=version, features="pooled", pretrained=config.is_pretrained
    )


def _get_full_preprocessing(config: TrainConfig, dataset: Dataset) -> Preprocessing:
    framing = config.framing or dataset.framing
    default = _PAPER_SIZE if config.preset == "paper" else dataset.size or DEFAULT_SIZES[framing]
    return Preprocessing(
        framing=framing, size=config.size or default, value_range=dataset.value_range
    )
