"""The public functions that search data for shortcuts, and audit a model of any origin."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from trainer.api.arguments import (
    ModelsLike,
    PathLike,
    open_gallery,
    resolve_collection,
    to_list,
    write_outline,
)
from trainer.api.keywords import AuditKeywords, SearchKeywords, expand_options
from trainer.api.predictors import (
    Preprocess,
    adapt_config,
    is_predictions,
    make_search_config,
    open_predictions,
    open_predictor,
    select_checked_held_out,
    split_options,
)
from trainer.audits import evaluation
from trainer.audits.diagnosis import diagnose_model
from trainer.audits.input_format import InputFormat
from trainer.audits.predictor import Predictor
from trainer.audits.stored_model import StoredPredictor
from trainer.audits.stress import DEFAULT_IMAGE_COUNT, StressResult, run_stress_test
from trainer.data import loading
from trainer.data.dataset import LABEL_OPTIONS, DataOptions
from trainer.data.source import Row, Source
from trainer.data.sources.data_directory import DataDirectory, NoLabelsError
from trainer.data.sources.discovery import read_source, resolve_data
from trainer.metrics.measures import Metrics
from trainer.models import image_table, name_suggestions
from trainer.models.model import Model
from trainer.models.search_result import SearchResult
from trainer.reports import sections
from trainer.shortcuts.findings import Shortcut
from trainer.training import pipeline
from trainer.utils import files
from trainer.utils.errors import EvenhandError, NotLearnableError, convert_validation_errors
from trainer.utils.option_names import format_option
from trainer.utils.progress import INTERACTIVE, Progress

# An nn.Module is callable too.
PredictorLike = Model | Predictor | PathLike | Callable[..., Any]


@expand_options()
def find_shortcuts(
    data: Any,
    *,
    model: PredictorLike | None = None,
    predictions: Any = None,
    preprocess: Preprocess = None,
    classes: Sequence[str] = (),
    prediction: str | None = None,
    search_size: int | None = None,
    words: bool = False,
    phrases: Sequence[str] = (),
    out: PathLike | None = None,
    report: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[SearchKeywords],
) -> SearchResult:
    """Search labelled images for shortcuts, and measure which of them a model relies on.

    Args:
        data: the images and their labels. Bias labels are not used.
        model: a PyTorch module; a function from a list of PIL images to their scores; an ONNX
            file; the hub name or directory of a timm or transformers classifier; or one of
            Evenhand's models. It is not changed.
        predictions: a model's predictions, instead of `model`: a table's path, or an array or
            DataFrame with a row per row of `data`, in order.
        preprocess: maps a PIL image to a module's input tensor. By default, a timm or
            transformers model's own.
        classes: the class names, in the order of the model's outputs.
        prediction: the table's column of classes, or of the second class's probabilities.
        search_size: the backbone's image size, as `size` in `train`. It is needed only with
            `model` or `predictions`.
        words: also search the vocabulary of an image-text model, and suggest names from it. Its
            first use downloads 813 MB. Pass it to `train` too, for the same findings.
        phrases: extra phrases for that model's vocabulary. They imply `words`.
        out: a new CSV file for the result's `table`.
        report: a new HTML file, with galleries.
        options: the data and backbone options of `train`. With an external model or its
            predictions, the fields of `InputFormat`, including `size` and `normalise`, describe
            that model's input and do not change the search.

    Returns:
        `verdict`; `shortcuts`, each a `Shortcut` with its detector's metrics (`evidence`), whether
        it is continuous (`is_gradual`), and whether training would mitigate it (`countered`);
        `table`, with the columns of `picture_table`; and `collection_plan`, a DataFrame of the
        groups that need more images. For a model, `shortcuts` has only those that it relies on, by
        descending `reliance`, and `other_shortcuts` has the rest. Each of its `failure_groups` has
        `name`, `label`, `size` and `accuracy`. `find --json` also prints the fields of
        `SearchSummary`.

    Example:
        >>> [shortcut.name for shortcut in trainer.find_shortcuts("photos").shortcuts]
        ['Mark at the top left']
    """
    table_path = out and files.require_new_path(out)
    report_path = report and files.require_new_path(report)
    classes, phrases = to_list(classes), to_list(phrases)
    if model is not None and predictions is not None:
        raise EvenhandError("Pass `model` or `predictions`, and not both.")
    predictor, search_options = None, dict(options)
    if model is not None:
        predictor, search_options = open_predictor(model, classes, preprocess, options)
    elif predictions is not None:
        _, search_options = split_options(options, InputFormat.model_fields)
    search_options["words"] = bool(words or phrases)
    config = make_search_config(data, search_options, search_size)
    source = read_source(config.data, config.confine_to, progress)
    config = adapt_config(config, predictor, source)
    if predictions is not None:
        arguments = predictions, source, config.get_options(), prediction, classes, progress
        predictor, _ = open_predictions(*arguments, reads_all_splits=True)
    held_out = predictor and select_checked_held_out(predictor, source, config, progress)
    result = pipeline.find_shortcuts(config, progress, may_sample=predictor is None)
    if predictor and held_out:
        result = diagnose_model(result, predictor, held_out, progress)
        for issue in held_out.issues:
            progress.report_issue(issue)
    if words or phrases:
        result.suggest_names(phrases, progress)
    if table_path:
        files.write_bytes(table_path, image_table.encode_csv(result.table))
    if report_path:
        title = f"shortcuts in {result.dataset.name}"
        write_outline(report_path, title, sections.make_search_outline(result))
    return result


def name_shortcuts(
    models: ModelsLike,
    data: Any = None,
    *,
    phrases: Sequence[str] = (),
    progress: Progress = INTERACTIVE,
) -> list[Shortcut]:
    """Name the shortcuts of `models` with an image-text model, and save the suggested names.

    Args:
        models: what `train` returned, or a task's name or directory.
        data: their training data. A run on files records its own.
        phrases: extra phrases for the vocabulary. Each may start with a topic and a colon.

    Example:
        >>> trainer.name_shortcuts("my-models", "labels.csv")[0].name
        'Picture style: a cartoon / a pencil sketch (model-labelled)'
    """
    collection = resolve_collection(models)
    gallery = open_gallery(collection, data, progress)
    name_suggestions.suggest_for_models(collection, gallery, to_list(phrases), progress)
    annotations = collection.annotations
    return [annotations.get(shortcut).rename(shortcut) for shortcut in collection.shortcuts]


@expand_options()
def stress(
    model: PredictorLike,
    data: Any,
    *,
    pictures: int = DEFAULT_IMAGE_COUNT,
    screen: bool = True,
    preprocess: Preprocess = None,
    classes: Sequence[str] = (),
    search_size: int | None = None,
    report: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[SearchKeywords],
) -> StressResult:
    """Apply many transforms to a sample of images, and count the predictions that flip.

    Args:
        model: any model that `find_shortcuts` takes, with its `preprocess` and `search_size`.
        data: labelled images, or a directory of unlabelled ones. They are searched for artifacts,
            which are then pasted onto images that lack them.
        pictures: the number of images per transform.
        screen: try most transforms on a quarter of those, and complete only the worst three.
            Search only a sample of a large data set, as `train` does.
        classes: the class names, in the order of an external model's outputs.
        report: a new HTML file, with images before and after.
        options: those of `find_shortcuts`.

    Returns:
        `verdict`; and `edits`, by descending flip rate. Each has its `title`, that rate as `share`,
        its `interval`, and in `toward` the number of flips to each class.

    Example:
        >>> trainer.stress("my-models/vanilla", "photos").verdict
        'Adding “Mark at the top left” turns 74% of “mountain” into “glacier” (37 of 50).'
    """
    report_path = report and files.require_new_path(report)
    predictor, search_options = open_predictor(model, to_list(classes), preprocess, options)
    if not isinstance(pictures, int) or pictures < 1:
        raise EvenhandError(f"`pictures` must be an integer of 1 or more, and not {pictures!r}.")
    config = make_search_config(data, search_options, search_size)
    try:
        source = read_source(config.data, config.confine_to, progress)
    except NoLabelsError as error:
        source = _label_with_predictions(predictor, error.directory, progress)
        config = config.model_copy(update={"bins": {source.target: ()}})
    config = adapt_config(config, predictor, source)
    held_out = select_checked_held_out(predictor, source, config, progress)
    try:
        search = pipeline.find_shortcuts(config, progress, may_sample=screen)
        dataset = search.dataset
    except NotLearnableError:
        search, dataset = None, loading.label_and_scan(source, config.get_options(), progress)
    result = run_stress_test(dataset, search, predictor, held_out, pictures, screen, progress)
    # The search has reported the data set's issues already.
    for issue in result.data_issues[len(dataset.issues) if search else 0 :]:
        progress.report_issue(issue)
    if report_path:
        title = f"stress test on {dataset.name}"
        write_outline(report_path, title, sections.make_stress_outline(result))
    return result


@expand_options()
def audit(
    model: Any,
    data: Any = None,
    *,
    preprocess: Preprocess = None,
    classes: Sequence[str] = (),
    prediction: str | None = None,
    threshold: float | None = None,
    report: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[AuditKeywords],
) -> Metrics:
    """Compute the metrics by group of a model that Evenhand did not train.

    Args:
        model: any model that `find_shortcuts` takes, with its `preprocess`; or its predictions.
        data: the images and their labels. It is optional for a table that has the labels.
        classes: the class names, in the order of the model's outputs.
        prediction: the table's column of classes, or of the second class's probabilities.
        threshold: the probability above which the second of two classes is predicted.
        report: a new HTML file, with charts.
        options: the label options of `evaluate`; and for a model, the fields of `InputFormat`.

    Example:
        >>> trainer.audit("predictions.csv", target="diagnosis", biases=["hospital"]).equal_odds
    """
    report_path = report and files.require_new_path(report)
    label_fields, input_fields = split_options(options, LABEL_OPTIONS)
    with convert_validation_errors():
        labels = DataOptions(**label_fields)
        InputFormat(**input_fields)
    predictor, classes = None, to_list(classes)
    if not is_predictions(model):
        predictor, _ = open_predictor(model, classes, preprocess, input_fields)
    source = None if data is None else read_source(resolve_data(data), progress=progress)
    if predictor is None:
        arguments = model, source, labels, prediction, classes, progress
        predictor, source = open_predictions(*arguments, needs_probabilities=threshold is not None)
    elif source is None:
        raise EvenhandError("A model needs DATA: labelled images to predict on.")
    assessment = evaluation.assess(predictor, source, labels, progress, threshold)
    if report_path:
        from trainer.reports import document

        name = Path(model).stem if isinstance(model, PathLike) else type(model).__name__
        files.write_text(report_path, document.render_audit_report(name, assessment))
    return assessment.metrics


def _label_with_predictions(
    predictor: Predictor, directory: DataDirectory, progress: Progress
) -> Source:
    """Return the unlabelled images of `directory`, with the model's predictions as labels."""
    if not predictor.class_names:
        option = format_option("classes")
        raise EvenhandError(f"List the classes in the order of the model's outputs ({option}).")
    paths = [file.path for file in directory.contents.images if directory.can_read(file.path)]
    column = predictor.card.target.name if isinstance(predictor, StoredPredictor) else "label"

    def create_source(class_indices: np.ndarray) -> Source:
        rows = [
            Row(path, path.name, (predictor.class_names[index],))
            for path, index in zip(paths, class_indices, strict=True)
        ]
        return Source("pictures", (column,), rows, name=directory.path.name, target=column)

    # An image without a prediction keeps the first class, and is reported and excluded later.
    class_indices = np.zeros(len(paths), int)
    dataset = loading.label_and_scan(create_source(class_indices), DataOptions(), progress)
    progress.start_stage("Predicting", len(dataset))
    predictions = predictor.predict(dataset, np.arange(len(dataset)), progress)
    class_indices[dataset.rows] = predictions.predicted.clip(min=0)
    return create_source(class_indices)
