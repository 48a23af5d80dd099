"""The results of a task's models by shared groups, from their stored scores."""

from collections.abc import Collection, Sequence

import numpy as np

from trainer.methods import registry
from trainer.metrics.measures import Assessment
from trainer.metrics.scores import Scores
from trainer.models.collection import ModelCollection, cache_per_collection
from trainer.models.model import Model
from trainer.shortcuts.findings import COUNTERFACTUAL_SPLIT, Shortcut


def get_selection_split(collection: ModelCollection) -> str:
    """Return "val", or "test" for models that store no other scores, such as shipped ones."""
    return "val" if all(model.get_scores("val") for model in collection.models.values()) else "test"


def list_cross_validated_splits(models: Collection[Model]) -> list[str]:
    """Return the splits for which all `models` store out-of-fold scores."""
    splits = ("train", COUNTERFACTUAL_SPLIT)
    return [split for split in splits if all(model.get_scores(split) for model in models)]


@cache_per_collection
def assess_models(collection: ModelCollection, split: str = "test") -> dict[str, Assessment]:
    """Assess each model on `split`, by the labelled biases or else by the findings."""
    shortcuts = collection.grouping_shortcuts if collection.has_inferred_groups else []
    return assess_by_shortcuts(collection, [split], shortcuts)


def assess_by_shortcuts(
    collection: ModelCollection, splits: Sequence[str], shortcuts: Sequence[Shortcut]
) -> dict[str, Assessment]:
    """Assess the models that have scores on all `splits`. Empty `shortcuts` uses bias labels."""
    card, annotations = collection.card, collection.annotations
    biases, train_counts = card.biases, card.train_counts
    scores_by_model = {}
    for name, model in collection.models.items():
        stored = list(filter(None, map(model.get_scores, splits)))
        if len(stored) == len(splits):
            scores_by_model[name] = Scores.concatenate(stored)
    if shortcuts:
        columns = []
        for shortcut in shortcuts:
            by_split = [annotations.get_attribute_values(split, shortcut) for split in splits]
            available = [values for values in by_split if values is not None]
            if len(available) < len(splits):
                return {}
            columns.append(np.concatenate(available))
        assert collection.search is not None
        biases = tuple(map(annotations.get_attribute, shortcuts))
        train_counts = collection.search.get_train_counts(shortcuts)
        scores_by_model = {
            name: scores.replace_bias_labels(np.column_stack(columns))
            for name, scores in scores_by_model.items()
            if len(scores.labels) == len(columns[0])
        }
    was_searched = bool(collection.search and collection.search.was_possible)
    issues = tuple(card.data_issues)
    return {
        name: Assessment(
            card.target, biases, train_counts, scores, was_searched=was_searched, data_issues=issues
        )
        for name, scores in scores_by_model.items()
    }


@cache_per_collection
def list_vanilla_duplicates(collection: ModelCollection) -> list[str]:
    """Return the methods that fell back on vanilla, and have its weights and threshold."""
    vanilla = collection.models.get(registry.BASELINE)
    return [
        name
        for name, model in collection.models.items()
        if vanilla and model.card.search and model.card.chosen == vanilla.card.chosen
        if model.threshold == vanilla.threshold and model.has_same_head(vanilla)
    ]
