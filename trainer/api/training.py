"""The public functions that load, embed and train on data."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from trainer.api.arguments import (
    PathLike,
    make_config,
    make_train_config,
    write_outline,
)
from trainer.api.keywords import DataKeywords, TrainKeywords, expand_options
from trainer.api.serving import picture_table
from trainer.data.dataset import DataConfig
from trainer.data.imaging.scanning import ImageIdentity, scan_images
from trainer.data.loading import load_dataset
from trainer.data.source import Framing
from trainer.data.sources.in_memory import convert_to_images
from trainer.data.summary import DatasetSummary, summarise_dataset
from trainer.encoders.backbones import open_encoder
from trainer.encoders.extraction import extract_embeddings
from trainer.encoders.preprocessing import DEFAULT_SIZES, Normalisation, Preprocessing
from trainer.experiments import comparison, studies
from trainer.experiments.experiment import run_experiment
from trainer.experiments.result import ExperimentResult
from trainer.models import image_table, prediction
from trainer.models.model import Model
from trainer.reports import sections
from trainer.runs import store, worker
from trainer.training.pipeline import Pipeline
from trainer.utils import files, parallel
from trainer.utils.errors import EvenhandError, convert_validation_errors
from trainer.utils.files import require_new_path, resolve_path
from trainer.utils.progress import INTERACTIVE, Progress
from trainer.zero_shot.attribute_labels import add_zero_shot_biases


@expand_options()
def inspect(
    data: Any,
    *,
    sides: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[DataKeywords],
) -> DatasetSummary:
    """Load `data` as `train` does, and summarise its classes, groups, splits and skipped files.

    Args:
        data: the images and their labels.
        sides: a new HTML file, with example images for each attribute value of each `bias_text`.
        options: the data options of `train`.

    Example:
        >>> print(trainer.inspect("labels.csv", target="diagnosis").as_text())
    """
    config = make_config(DataConfig, data, options)
    report_path = sides and require_new_path(sides)
    if report_path and not config.bias_text:
        raise EvenhandError("Only a bias from a description has sides to show. Set `bias_text`.")
    dataset = add_zero_shot_biases(load_dataset(config, progress), progress)
    for issue in dataset.issues:
        progress.report_issue(issue)
    if report_path:
        framing, value_range = dataset.framing, dataset.value_range
        preprocessing = Preprocessing(
            framing=framing, size=DEFAULT_SIZES[framing], value_range=value_range
        )
        outline = sections.make_zero_shot_outline(dataset, preprocessing)
        write_outline(report_path, f"sides in {dataset.name}", outline)
    return summarise_dataset(dataset)


@expand_options()
def train(
    data: Any,
    *,
    out: PathLike | None = None,
    table: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[TrainKeywords],
) -> dict[str, Model]:
    """Train one model per method, and return them by method name.

    Args:
        data: the images and their labels, or a whole `TrainConfig`.
        out: the models go to `out/METHOD`. Without it they go to a run that the dashboard shows.
        table: a new CSV file for `picture_table`.
        options: the fields of `TrainConfig`, such as `target`, `biases`, `methods` and `backbone`.

    Example:
        >>> models = trainer.train(frame, target="diagnosis", biases=["hospital"])
        >>> models["active-pd"].card.metrics.worst_group_accuracy
    """
    config = make_train_config(data, options)
    table_path = table and require_new_path(table)
    if out is not None:
        models = Pipeline(progress).run(config, resolve_path(out))
    elif parallel.get_process_count() > 1:
        raise EvenhandError("Several processes need --out, a directory that they all can read.")
    else:
        run = store.create_run(config)
        try:
            models = worker.execute_run(run, progress, config)
        except EvenhandError:
            if not run.models.exists():  # A failed run is kept only if it has models.
                files.delete_directory(run.directory)
            raise
    if table_path and parallel.is_main_process():
        frame = picture_table(models, config.data, progress=progress)
        files.write_bytes(table_path, image_table.encode_csv(frame))
    return models


@expand_options(tune=True)
def compare(
    data: Any,
    *,
    seeds: int = 3,
    out: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[TrainKeywords],
) -> ExperimentResult:
    """Train and rank every method that applies to `data`. Each is tuned unless `tune=False`.

    Args:
        data: the images and their labels.
        seeds: the number of seeds per method.
        out: a directory for the tables, figures and models. Without it, the dashboard shows them.
        options: those of `train`.

    Returns:
        `table`, formatted for display; `records`, with the same rows as numbers; and `figures`. The
        directory gets `table.md`, `table.tex`, `table.csv`, `figure-N.svg` and `models/`. A later
        run into it reuses the models, and moves the earlier tables to `earlier-N`.

    Example:
        >>> trainer.compare("demo", methods=["vanilla", "jtt"]).table
    """
    config = make_train_config(data, {"tune": True, **options})
    directory = None if out is None else resolve_path(out)
    return run_experiment("compare", comparison.compare, config, seeds, directory, progress)


@expand_options()
def study(
    study: str,
    data: Any,
    *,
    seeds: int = 3,
    out: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[TrainKeywords],
) -> ExperimentResult:
    """Run one of the papers' analyses, named by `study`. The other arguments are `compare`'s.

    A study needs bias labels. `methods` replaces the default methods of the studies from
    `data-fraction` on.

    Studies:
        biased-models: compares biased models trained ordinarily, by generalised cross-entropy and
            by Echoes.
        alpha, class-balance: vary Echoes' α, and its class balancing.
        naive-active: compares Naive with Active PD.
        proxy-size: varies the size of the proxies.
        data-fraction: varies the amount of training data.
        conflict-share: varies the fraction of images that conflict with the first bias.
        bias-count: trains against each of two biases, and against both.
        exchange: exchanges the target with the first bias.
        skew: varies the probability of the target given the bias, for two classes and two values.
        tsne: plots the test images' representation, by the first bias.

    Example:
        >>> trainer.study("alpha", "demo", seeds=1).table
    """
    run_study = studies.get_study(study).run
    config = make_train_config(data, options)
    directory = None if out is None else resolve_path(out)
    return run_experiment(study, run_study, config, seeds, directory, progress)


def embed(
    pictures: Any,
    *,
    backbone: PathLike | None = None,
    framing: Framing = "whole",
    size: int | None = None,
    normalise: Normalisation | None = None,
    value_range: tuple[float, float] | None = None,
    progress: Progress = INTERACTIVE,
) -> np.ndarray:
    """Compute the embeddings that fast mode trains on, or read them from the cache.

    Args:
        pictures: one image, several, a directory, or a data set in memory.
        backbone: a timm model's name or an ONNX file. The default is DINOv2-S.
        framing: "whole", or "face" for the largest face.
        size: the side length of the backbone's input, in pixels.
        normalise: the scaling of an ONNX backbone's float input.
        value_range: black and white for images of over 8 bits. By default each is scaled alone.

    Returns:
        A float32 row per image, in order: its pooled features, then those of a 3×3 grid.

    Example:
        >>> trainer.embed(["a.jpg", "b.jpg"]).shape
        (2, 3840)
    """
    options = {"backbone": backbone, "size": size, "framing": framing, "normalise": normalise}
    config = make_train_config("demo", options)
    config.check()
    images = convert_to_images(pictures)
    paths = np.fromiter(prediction.expand_directories(images, progress), object)
    digests = []
    for path, scan in zip(paths, scan_images(list(paths), progress), strict=True):
        if not isinstance(scan, ImageIdentity):  # Skipping it would misalign the later rows.
            raise EvenhandError(f"{path} cannot be used: {scan}")
        digests.append(scan.digest)
    request = replace(config.make_encoder_request(framing, None), value_range=value_range)
    with convert_validation_errors():
        encoder = open_encoder(request, progress)
    embeddings = extract_embeddings(paths, np.array(digests, object), encoder, progress)
    return embeddings.astype(np.float32)
