"""Zero-shot bias labels from a description, such as "scene: in a city / in the countryside".

The image-text model scores a few hundred images, which are chosen by active learning. A linear
probe on the backbone's embeddings then labels all images.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from trainer.data.bias_descriptions import parse_description
from trainer.data.dataset import Dataset
from trainer.encoders import dinov2
from trainer.encoders.backbones import EncoderRequest, open_encoder
from trainer.encoders.extraction import extract_embeddings
from trainer.encoders.projection import fit_projection
from trainer.metrics import groups
from trainer.shortcuts import evidence, mixture, statistics
from trainer.shortcuts.config import SearchConfig
from trainer.shortcuts.linear import encode_one_hot
from trainer.utils import limits
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress
from trainer.zero_shot import image_text

_INITIAL_QUERY_SIZE, _QUERY_SIZE, _QUERY_ROUNDS = 96, 48, 4
_COMPONENT_COUNT = 384
_EXAMPLE_COUNT = 3
_MIN_IMAGES_PER_VALUE = 3
_RIDGE_ALPHA = 100
_CALIBRATION_STEPS = 10


def add_zero_shot_biases(
    dataset: Dataset, progress: Progress, request: EncoderRequest | None = None
) -> Dataset:
    """Return `dataset` with a bias for each `bias_text`. This may download the image-text model.

    `request` selects the probe's encoder, so that training can reuse the embeddings.
    """
    biases = [parse_description(text) for text in dataset.options.bias_text]
    if not biases:
        return dataset
    group_count = math.prod([*dataset.group_shape, *(len(bias.values) for bias in biases)])
    limits.check_limit(group_count, limits.MAX_GROUPS, "groups (classes times bias values)")
    request = request or EncoderRequest(
        dinov2.NAME, dataset.framing, data_size=dataset.size, value_range=dataset.value_range
    )
    encoder = open_encoder(request, progress)
    framing = encoder.preprocessing.framing
    embeddings = extract_embeddings(dataset.paths, dataset.digests, encoder, progress)
    inputs = fit_projection(embeddings, _COMPONENT_COUNT)(embeddings)
    phrase_embeddings = [image_text.embed_phrases(bias.values, progress) for bias in biases]

    def query_model(rows: np.ndarray) -> list[np.ndarray]:
        image_embeddings = image_text.embed_images(dataset.take(rows), framing, progress)
        return [image_embeddings @ embeddings.T for embeddings in phrase_embeddings]

    scores_by_bias = propagate_scores(inputs, dataset.labels, query_model)
    columns = [assign_values(inputs, dataset.labels, scores) for scores in scores_by_bias]
    for bias, values in zip(biases, columns, strict=True):
        _require_two_values(bias, values)
        progress.log_info(_format_examples(dataset, bias, values))
    return replace(
        dataset,
        biases=(*dataset.biases, *biases),
        bias_labels=np.column_stack([dataset.bias_labels, *columns]),
        zero_shot_bias_count=len(biases),
    )


def propagate_scores(
    inputs: np.ndarray, labels: np.ndarray, query_model: Callable[[np.ndarray], list[np.ndarray]]
) -> list[np.ndarray]:
    """Return an images×values score matrix per bias, from `query_model` on a subset of the rows.

    Args:
        inputs: the principal components of the images, in random order.
        labels: their classes, which only determine the rows that are queried.
        query_model: a slow function from row indices to a rows×values similarity matrix per bias.
    """
    queried = groups.interleave_groups(labels)[:_INITIAL_QUERY_SIZE]
    similarities = query_model(queried)
    for round_index in range(_QUERY_ROUNDS):
        remaining = np.setdiff1d(np.arange(len(labels)), queried)
        if not len(remaining):
            break
        # Only bias-conflicting images distinguish the bias from the class. The early rounds
        # query those (the lowest margins), and the later rounds the most uncertain images.
        ranks = []
        for matrix in similarities:
            margins = _compute_margins(_predict_scores(inputs, queried, matrix), labels)[remaining]
            priorities = margins if round_index < _QUERY_ROUNDS // 2 else np.abs(margins)
            ranks.append(_rank_within_classes(priorities, labels[remaining]))
        rows = remaining[np.argsort(np.min(ranks, axis=0), kind="stable")[:_QUERY_SIZE]]
        similarities = list(map(np.vstack, zip(similarities, query_model(rows), strict=True)))
        queried = np.concatenate([queried, rows])
    return [_predict_scores(inputs, queried, matrix) for matrix in similarities]


def assign_values(inputs: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each image's value: the argmax of `scores`, refined by any clusters in `inputs`.

    Without the refinement, zero-shot errors would outnumber the few bias-conflicting images.
    """
    initial_values = scores.argmax(axis=1)
    if len(labels) <= _INITIAL_QUERY_SIZE + _QUERY_ROUNDS * _QUERY_SIZE:  # Too few to cluster.
        return initial_values
    class_count, value_count = labels.max() + 1, scores.shape[1]
    components = evidence.get_leading_components(inputs).astype(np.float64)
    design_matrix = encode_one_hot(labels, class_count)
    responsibilities = encode_one_hot(initial_values, value_count).astype(np.float64)
    model = mixture.fit_mixture(components, design_matrix, responsibilities, class_count)
    values = model.compute_log_posteriors(components, design_matrix).argmax(axis=1)
    shape = (class_count, value_count, value_count)
    counts = groups.count_groups(labels, np.column_stack([values, initial_values]), shape)
    mapping = groups.match_attribute_values(counts)
    is_consistent = mapping is not None and (mapping == np.arange(len(mapping))).all()
    evaluation = evidence.evaluate_mixture(model, components, labels, values, np.ones(len(labels)))
    return values if is_consistent and evaluation.is_attribute(SearchConfig()) else initial_values


def _predict_scores(inputs: np.ndarray, rows: np.ndarray, similarities: np.ndarray) -> np.ndarray:
    """Extend the `similarities` of `rows` to all `inputs` by ridge regression, and calibrate."""
    from sklearn.linear_model import Ridge

    centered = similarities - similarities.mean(axis=1, keepdims=True)
    scores = Ridge(_RIDGE_ALPHA).fit(inputs[rows], centered).predict(inputs)
    scores[rows] = centered
    return scores - _estimate_phrase_offsets(centered[:_INITIAL_QUERY_SIZE])


def _estimate_phrase_offsets(similarities: np.ndarray) -> np.ndarray:
    """Return an offset per column of `similarities`, since some phrases score high on any image.

    Subtracting the offsets moves the decision boundary halfway between the means of the values.
    """
    offsets = np.zeros(similarities.shape[1])
    for _ in range(_CALIBRATION_STEPS):
        values = (similarities - offsets).argmax(axis=1)
        if np.bincount(values, minlength=len(offsets)).min() < _MIN_IMAGES_PER_VALUE:
            break
        means = statistics.compute_class_means(similarities, values)
        if (means.argmax(axis=1) != np.arange(len(means))).any():
            break
        offsets = means.mean(axis=0)
    return offsets


def _compute_margins(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return per row of `scores` the score of its class's aligned value minus the best other."""
    aligned_values = statistics.compute_class_means(scores, labels).argmax(axis=1)
    is_aligned = aligned_values[labels, None] == np.arange(scores.shape[1])
    return scores[is_aligned] - np.where(is_aligned, -np.inf, scores).max(axis=1)


def _rank_within_classes(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    return groups.rank_within_groups(labels[order])[np.argsort(order)]


def _require_two_values(bias: groups.Attribute, values: np.ndarray) -> None:
    counts = np.bincount(values)
    if np.count_nonzero(counts >= _MIN_IMAGES_PER_VALUE) < 2:
        raise EvenhandError(
            f"{bias.name}: nearly every image fits {bias.values[counts.argmax()]!r} best. Try "
            "other phrases."
        )


def _format_examples(dataset: Dataset, bias: groups.Attribute, values: np.ndarray) -> str:
    lines = [f"{bias.name} is a guess. Look at some of its images:"]
    for index, name in enumerate(bias.values):
        paths = dataset.paths[values == index]
        examples = f", such as {', '.join(map(str, paths[:_EXAMPLE_COUNT]))}" if len(paths) else ""
        lines.append(f"  {name}: {len(paths):,}{examples}")
    return "\n".join(lines)
