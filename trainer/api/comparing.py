"""The public function that compares two versions of a model."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from trainer.api.arguments import PathLike, to_list, write_outline
from trainer.api.keywords import AuditKeywords, expand_options
from trainer.api.predictors import (
    Preprocess,
    adapt_config,
    is_predictions,
    make_search_config,
    open_predictions,
    open_predictor,
    split_options,
)
from trainer.audits import evaluation
from trainer.audits.held_out import select_held_out
from trainer.audits.input_format import InputFormat
from trainer.audits.model_comparison import AttributeColumns, ModelComparison, compare_predictors
from trainer.audits.predictor import Predictor
from trainer.data import loading
from trainer.data.dataset import LABEL_OPTIONS, DataOptions, Dataset
from trainer.data.source import Source
from trainer.data.sources.discovery import read_source, resolve_data
from trainer.metrics.groups import UNKNOWN
from trainer.reports import model_changes
from trainer.training import pipeline
from trainer.utils import files
from trainer.utils.errors import EvenhandError, NotLearnableError, convert_validation_errors
from trainer.utils.progress import INTERACTIVE, Progress
from trainer.utils.text import format_names
from trainer.zero_shot.attribute_labels import add_zero_shot_biases


@expand_options()
def compare_models(
    first: Any,
    second: Any,
    data: Any,
    *,
    preprocess: Preprocess = None,
    classes: Sequence[str] = (),
    second_options: Mapping[str, Any] | None = None,
    search_size: int | None = None,
    report: PathLike | None = None,
    progress: Progress = INTERACTIVE,
    **options: Unpack[AuditKeywords],
) -> ModelComparison:
    """Compare two models on the same held-out images, by group.

    The groups are by class, and by the labelled biases or else the shortcuts that a search finds.

    Args:
        first: the earlier model: anything that `audit` takes, predictions included.
        second: the later model.
        data: the images and their labels.
        preprocess: maps a PIL image to the input tensor of each model that is a module.
        classes: the class names, in the order of the models' outputs.
        second_options: those of `preprocess`, `classes` and the fields of `InputFormat` that
            differ for `second`.
        search_size: the backbone's image size, if the groups need a search.
        report: a new HTML file, with the images that changed.
        options: those of `audit`.

    Returns:
        `table`, with each group's change in accuracy and its paired interval; and
        `changed_images`, with the images on which the models disagree.

    Example:
        >>> trainer.compare_models("my-models/vanilla", "my-models/echo-pd", "photos").table
    """
    report_path = report and files.require_new_path(report)
    label_fields, shared = split_options(options, LABEL_OPTIONS)
    shared |= {"preprocess": preprocess, "classes": classes}
    with convert_validation_errors():
        requested = labels = DataOptions(**label_fields)
    source = read_source(resolve_data(data), progress=progress)
    predictors = [
        _open_model(model, model_options, source, requested, progress)
        for model, model_options in ((first, shared), (second, shared | dict(second_options or {})))
    ]
    for predictor in predictors:
        labels = predictor.resolve_options(source, requested) if labels is requested else labels
    held_out = [select_held_out(predictor, source, labels, progress) for predictor in predictors]
    # A table's selection opens no image, so it may include rows that cannot be read.
    dataset, other = sorted((item.dataset for item in held_out), key=lambda d: not d.digests.any())
    dataset = dataset.take(np.isin(dataset.rows, other.rows))
    issues = [*dataset.issues, *held_out[0].issues]
    issues += [issue for issue in held_out[1].issues if issue not in issues]
    if not len(dataset):
        causes = " ".join(issue.message for issue in issues)
        raise EvenhandError(f"No image is held out from both models. {causes}".strip())
    dataset = add_zero_shot_biases(dataset, progress)

    labelled = loading.label_rows(source, labels)
    known = (evaluation.group_images(p, dataset, labelled, requested, progress) for p in predictors)
    groupings: list[AttributeColumns]
    if grouping := next((item for item in known if item.biases), None):
        groupings = [(grouping.biases, grouping.bias_labels)]
    else:
        groupings = _search_groupings(dataset, predictors[0], labels, search_size, progress)
    names = [attribute.name for attributes, _ in groupings for attribute in attributes]
    description = f"The groups are by class, and by {format_names(names)}."
    if not names:
        description = "The groups are by class alone: no bias is labelled, and none was found."
    for issue in issues:
        progress.report_issue(issue)
    result = compare_predictors(predictors, dataset, groupings, description, issues, progress)
    if report_path:
        outline = model_changes.make_comparison_outline(result)
        write_outline(report_path, f"two models on {dataset.name}", outline)
    return result


def _open_model(
    model: Any, options: Mapping[str, Any], source: Source, labels: DataOptions, progress: Progress
) -> Predictor:
    """Return the predictor of `model`, which ignores the `options` that it has no use for."""
    input_fields = dict(options)
    classes, preprocess = to_list(input_fields.pop("classes")), input_fields.pop("preprocess")
    with convert_validation_errors():
        InputFormat(**input_fields)
    if is_predictions(model):
        return open_predictions(model, source, labels, None, classes, progress)[0]
    return open_predictor(model, classes, preprocess, input_fields)[0]


def _search_groupings(
    dataset: Dataset,
    predictor: Predictor,
    labels: DataOptions,
    search_size: int | None,
    progress: Progress,
) -> list[AttributeColumns]:
    """Return a grouping of `dataset` for each finding in its source."""
    options = {"target": labels.target, "bins": labels.bins}
    config = make_search_config(dataset.source, options, search_size)
    try:
        search = pipeline.find_shortcuts(adapt_config(config, predictor, dataset.source), progress)
    except NotLearnableError:
        return []
    values = np.full((len(dataset.source.rows), len(search.shortcuts)), UNKNOWN)
    values[search.dataset.rows] = search.assignments.attribute_values
    return [
        ([item.default_attribute], values[dataset.rows, item.number - 1, None])
        for item in search.shortcuts
    ]
