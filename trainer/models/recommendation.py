"""Recommending one of a task's models from its held-out results. The test split decides nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from trainer.methods import registry
from trainer.metrics import groups
from trainer.metrics.measures import Metrics
from trainer.metrics.selection import (
    CandidateResult,
    GroupResults,
    SelectionPolicy,
    get_selected,
    select_model,
)
from trainer.models.assessments import (
    assess_by_shortcuts,
    list_cross_validated_splits,
    list_vanilla_duplicates,
)
from trainer.models.bias_matching import list_unlabelled_shortcuts
from trainer.models.collection import ModelCollection, cache_per_collection
from trainer.models.worst_group import (
    WorstGroupEstimate,
    estimate_worst_group,
    get_held_out_scores,
)
from trainer.shortcuts.findings import COUNTERFACTUAL_SPLIT, Shortcut
from trainer.utils.text import format_names

_CONFIDENCE_LEVEL = 0.975
_SPLIT_DESCRIPTIONS = {
    "val": "validation images",
    "train": "validation and cross-fitted training images",
    COUNTERFACTUAL_SPLIT: "validation, cross-fitted and edited images",
}


@dataclass(frozen=True)
class Recommendation:
    """What `trainer.recommend` returns."""

    method: str
    within_noise: tuple[str, ...]
    """The other methods that it does not clearly beat."""
    reason: str
    untested: tuple[str, ...] = ()
    """The groups that have no validation image."""
    candidates: Sequence[CandidateResult] = field(default=(), repr=False)
    """Each model's result in the selection."""
    worst_group: WorstGroupEstimate = field(default=WorstGroupEstimate(None, ()), repr=False)
    worst_group_estimate: float | None = None
    """The accuracy on the worst group by any bias label or finding. None if no image can tell."""
    plain_accuracies: tuple[float, float] | None = None
    """Its accuracy on all held-out images, and vanilla's. None unless both exist and differ."""


class Grouping(NamedTuple):
    """One way to group the held-out images, with each method's metrics under it."""

    attribute_names: str
    train_counts: np.ndarray
    metrics: Mapping[str, Metrics]
    counterfactuals: Grouping | None = None
    """The same for the counterfactuals. Pooled with real images, easy ones would hide failures."""

    @property
    def untested(self) -> list[str]:
        names = next(iter(self.metrics.values())).untested
        copies = self.counterfactuals
        return [name for name in names if copies is None or name in copies.untested]

    def count_results(self) -> list[GroupResults]:
        """Return the results on real images, and then on any conflicting counterfactuals."""
        shape = self.train_counts.shape
        first = next(iter(self.metrics.values()))
        correct = {
            method: np.reshape([group.correct_count for group in metrics.groups], shape)
            for method, metrics in self.metrics.items()
        }
        image_counts = np.reshape([group.count for group in first.groups], shape)
        copies = self.counterfactuals.count_results() if self.counterfactuals else []
        real = GroupResults(correct, image_counts, self.train_counts)
        return [real, *(item.select_conflicts() for item in copies)]


def get_exclusion_reasons(collection: ModelCollection) -> dict[str, str]:
    """Return why a model cannot be recommended, by method name."""
    rejected = set(collection.search_model.card.rejected if collection.search_model else ())
    reasons = {}
    for name, model in collection.models.items():
        card = model.card
        if card.validation is None:
            purpose = " to judge its threshold on" if model.threshold else ""
            reasons[name] = f"it keeps no validation scores{purpose}"
        elif card.bias_labels == "validation":
            reasons[name] = "it was fitted on the validation images"
        elif card.search and rejected - set(card.rejected):
            reasons[name] = "it was trained against a shortcut that was then rejected"
    return reasons


@cache_per_collection
def recommend_model(collection: ModelCollection) -> Recommendation | None:
    """Return the method to use, or None if no eligible model has validation results."""
    excluded = {*get_exclusion_reasons(collection), *list_vanilla_duplicates(collection)}
    models = {name: model for name, model in collection.models.items() if name not in excluded}
    if not models:
        return None
    splits = ["val", *list_cross_validated_splits(models.values())]
    card = collection.card

    def get_grouping(names: str, shortcuts: Sequence[Shortcut]) -> Grouping | None:
        real = assess_splits(names, shortcuts, [s for s in splits if s != COUNTERFACTUAL_SPLIT])
        if real and COUNTERFACTUAL_SPLIT in splits:
            copies = assess_splits(names, shortcuts, [COUNTERFACTUAL_SPLIT])
            return real._replace(counterfactuals=copies)
        return real

    def assess_splits(
        names: str, shortcuts: Sequence[Shortcut], subset: list[str]
    ) -> Grouping | None:
        assessments = assess_by_shortcuts(collection, subset, shortcuts)
        if not assessments.keys() >= models.keys():
            return None
        counts = next(iter(assessments.values())).train_counts
        return Grouping(names, counts, {name: assessments[name].metrics for name in models})

    bias_names = ", ".join(bias.name for bias in card.biases)
    # Shipped models and those of format 1 store validation metrics, but no validation scores.
    stored = {name: m.card.validation for name, m in models.items() if m.card.validation}
    labelled = get_grouping(bias_names, []) or Grouping(bias_names, card.train_counts, stored)
    has_all_groups = bool(card.biases) and not labelled.untested
    unlabelled = list_unlabelled_shortcuts(collection)
    shortcuts = [
        shortcut
        for shortcut in collection.mitigated_shortcuts
        if not has_all_groups
        or collection.annotations.get(shortcut).checked
        or shortcut in unlabelled
    ]
    groupings = [labelled]
    if shortcuts and (inferred := get_grouping("the inferred shortcuts", shortcuts)):
        groupings = [labelled, inferred] if card.biases else [inferred]

    defaults: list[str] = []
    # Small, empty or inferred groups cannot decide on a small score difference.
    if not has_all_groups or any(model.get_scores("train") for model in models.values()):
        cards = {name: model.card for name, model in models.items()}
        if not unlabelled:
            defaults = [name for name, card in cards.items() if card.bias_labels == "training"]
        defaults = defaults or [name for name, card in cards.items() if card.has_inferred_proxies]
        defaults = defaults or [name for name, card in cards.items() if card.mitigated_shortcuts]
    result = recommend(groupings, collection.titles, defaults, _SPLIT_DESCRIPTIONS[splits[-1]])
    return result and _add_estimates(collection, result)


def _add_estimates(collection: ModelCollection, recommendation: Recommendation) -> Recommendation:
    """Return `recommendation` with its model's worst group, and its cost in plain accuracy."""

    def measure_accuracy(method: str) -> float:
        scores = get_held_out_scores(collection, method)
        return float(scores.is_correct[scores.is_answered].mean())

    method, accuracies = recommendation.method, None
    if method != registry.BASELINE and registry.BASELINE in collection.models:
        accuracies = measure_accuracy(method), measure_accuracy(registry.BASELINE)
    estimate = estimate_worst_group(collection, method)
    return replace(
        recommendation,
        worst_group=estimate,
        worst_group_estimate=estimate.worst.accuracy if estimate.worst else None,
        plain_accuracies=accuracies,
    )


def recommend(
    groupings: Sequence[Grouping],
    titles: Mapping[str, str],
    default_methods: Sequence[str] = (),
    split_description: str = _SPLIT_DESCRIPTIONS["val"],
) -> Recommendation | None:
    """Select a method by `groupings`, and state the reason. None if every group is empty.

    Args:
        groupings: the held-out metrics of the methods to choose among.
        titles: each method's display name.
        default_methods: those that were trained against every bias. See `SelectionPolicy`.
        split_description: what the reason calls the held-out images.
    """
    untested = tuple(name for grouping in groupings for name in grouping.untested)
    by_grouping = [grouping.count_results() for grouping in groupings]
    results = [item for items in by_grouping for item in items]
    policy = SelectionPolicy(default_methods, _CONFIDENCE_LEVEL, not untested, registry.BASELINE)
    candidates = select_model(results, policy)
    selected = get_selected(candidates)
    if selected.selection_score is None:
        return None
    others = [candidate for candidate in candidates if not candidate.is_selected]
    leader = max(candidates, key=lambda candidate: candidate.selection_score or 0)
    within_noise = tuple(candidate.name for candidate in others if not candidate.is_beaten)

    def format_accuracies(candidate: CandidateResult) -> str:
        return f"{candidate.worst_group_accuracy:.0%} and {candidate.average_group_accuracy:.0%}"

    totals = [np.sum([item.image_counts for item in items], axis=0) for items in by_grouping]
    image_count = max(counts.sum() for counts in totals)
    basis = " and by ".join(["class", *filter(None, (g.attribute_names for g in groupings))])
    reason = (
        f"On {image_count:,} {split_description} grouped by {basis}, its worst and average groups "
        f"score {format_accuracies(selected)}"
    )
    if others:
        reason += f", against {format_accuracies(others[0])} for {titles[others[0].name]}"
    sentences = [f"{reason}."]
    if selected.name == registry.BASELINE and leader.selection_score != selected.selection_score:
        sentences.append(f"{titles[leader.name]} scores higher here, but that could be chance.")
    elif leader.selection_score != selected.selection_score:
        sentences.append(
            f"{titles[leader.name]} scores higher here, but too few of these images go against "
            f"the shortcuts to decide, and {titles[selected.name]} was trained against them all."
        )
    elif within_noise:
        names = ", ".join(titles[name] for name in within_noise)
        sentences.append(f"The difference is within the noise for: {names}.")
    elif others and not untested:
        sentences.append("Its lead over every other model is beyond noise.")
    smallest_count = min(counts.min() for counts in totals)
    if untested:
        sentences.append(
            f"None of them tests {format_names(untested, 4)}, so any model may fail there."
        )
    elif smallest_count < groups.MIN_RELIABLE_GROUP_SIZE:
        sentences.append(f"Before any pooling, the smallest group has only {smallest_count}.")
    return Recommendation(selected.name, within_noise, " ".join(sentences), untested, candidates)
