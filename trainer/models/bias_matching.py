"""Matching the search's findings to the data's labelled biases."""

from typing import NamedTuple

import numpy as np

from trainer.metrics import groups
from trainer.metrics.groups import Attribute
from trainer.metrics.scores import Scores
from trainer.models.assessments import get_selection_split
from trainer.models.collection import ModelCollection
from trainer.shortcuts.findings import Shortcut


class BiasMatch(NamedTuple):
    agreement: float
    """The fraction of images whose inferred value maps to their bias label."""
    bias: Attribute
    bias_values: np.ndarray
    """The bias value for each value of the finding."""


def find_matching_bias(collection: ModelCollection, shortcut: Shortcut) -> BiasMatch | None:
    """Return the labelled bias that best matches `shortcut` on the held-out images, if any.

    It reads the test split only for models that store no other, and then decides nothing.
    """
    model = collection.search_model
    if model is None:
        return None
    split_scores, split_values = [], []
    for split in (get_selection_split(collection), "train"):
        stored, assignments = model.get_scores(split), model.get_assignments(split)
        if stored and assignments:
            split_scores.append(stored)
            split_values.append(assignments.attribute_values[:, shortcut.number - 1])
    if not split_scores:
        return None
    scores, values = Scores.concatenate(split_scores), np.concatenate(split_values)
    matches = []
    for bias, column in zip(collection.card.biases, scores.bias_labels.T, strict=True):
        shape = (*np.shape(shortcut.train_counts), len(bias.values))
        table = groups.count_groups(scores.labels, np.column_stack([values, column]), shape)
        if (bias_values := groups.match_attribute_values(table)) is not None:
            agreement = table.sum(axis=0).max(axis=1).sum() / table.sum()
            matches.append(BiasMatch(agreement, bias, bias_values))
    return max(matches, key=lambda match: match.agreement, default=None)


def list_unlabelled_shortcuts(collection: ModelCollection) -> list[Shortcut]:
    """Return the mitigated findings that match none of the data's bias labels, if it has any."""
    if not collection.card.biases or get_selection_split(collection) == "test":
        return []
    return [s for s in collection.mitigated_shortcuts if not find_matching_bias(collection, s)]


def list_undecided_shortcuts(collection: ModelCollection) -> list[Shortcut]:
    """Return the ambiguous findings that neither the user nor a bias label has decided."""
    card = collection.search_model.card if collection.search_model else collection.card
    return [
        shortcut
        for shortcut in collection.shortcuts
        if shortcut.doubt and shortcut.number not in (*card.accepted, *card.rejected)
        if not find_matching_bias(collection, shortcut)
    ]


def describe_bias_match(collection: ModelCollection, shortcut: Shortcut) -> str | None:
    """Return a sentence on which labelled bias `shortcut` matches. None without bias labels."""
    match = find_matching_bias(collection, shortcut)
    if match is None:
        return "The bias labels leave it out." if collection.card.biases else None
    value_names = collection.annotations.get_attribute(shortcut).values
    pairs = zip(value_names, match.bias_values, strict=True)
    mapping = "; ".join(f"{name} is {groups.format_value_name(match.bias, v)}" for name, v in pairs)
    split = "test" if get_selection_split(collection) == "test" else "held-out"
    return (
        f"It matches the label {match.bias.name} on {match.agreement:.0%} of {split} images "
        f"({mapping})."
    )
