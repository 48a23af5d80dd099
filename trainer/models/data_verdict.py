"""Whether a data set is safe to train on, from a search alone or from trained models too."""

from typing import Literal, NamedTuple

from trainer.methods import registry
from trainer.metrics.counts import Accuracy
from trainer.metrics.groups import Attribute
from trainer.models.collection import ModelCollection
from trainer.models.collection_plan import CollectionTarget, plan_collection
from trainer.models.recommendation import recommend_model
from trainer.models.worst_group import measure_finding
from trainer.shortcuts.config import SearchConfig
from trainer.shortcuts.findings import SearchSummary, Shortcut

# "planned": training would work against it, and no model has been measured. "untried": the
# recommended model was not trained against it, as it is ambiguous. "unconfirmed": the model
# passes counterfactuals that are too easy to count as a test.
type Outcome = Literal[
    "planned", "harmless", "countered", "unconfirmed", "untried", "not_fixed", "untestable"
]


class FindingOutcome(NamedTuple):
    shortcut: Shortcut
    attribute: Attribute
    """Its display names."""
    outcome: Outcome
    baseline_accuracy: float | None
    """On conflicting images: vanilla's, or else that of the search's plain probe."""
    accuracy: Accuracy | None = None
    """The same for the recommended model."""

    @property
    def needs_images(self) -> bool:
        return self.outcome in ("unconfirmed", "untried", "not_fixed", "untestable")


class DataVerdict(NamedTuple):
    target: Attribute
    search: SearchSummary
    findings: list[FindingOutcome]
    model_title: str | None = None
    """The recommended model, if any was trained."""

    @property
    def collection_plan(self) -> list[CollectionTarget]:
        """The groups to collect for the findings that training is not known or planned to fix."""
        open_findings = [
            (item.shortcut, item.attribute) for item in self.findings if item.needs_images
        ]
        return plan_collection(self.target, open_findings, self.search.sampled_fraction)


def assess_search(target: Attribute, search: SearchSummary, named: list[Shortcut]) -> DataVerdict:
    """Return the verdict of `search` before any training. `named` are its renamed findings."""
    findings = []
    for shortcut in named:
        accuracy = shortcut.probe_accuracy[1] if shortcut.probe_accuracy else None
        outcome: Outcome = "untestable" if accuracy is None else "untried"
        outcome = "planned" if shortcut.countered else outcome
        findings.append(FindingOutcome(shortcut, shortcut.default_attribute, outcome, accuracy))
    return DataVerdict(target, search, findings)


def assess_training(collection: ModelCollection) -> DataVerdict | None:
    """Return the verdict given the recommended model of `collection`. None without a search."""
    if collection.search is None or collection.search_model is None:
        return None
    recommendation = recommend_model(collection)
    method = recommendation.method if recommendation else collection.search_model.card.method
    findings = [_assess_finding(collection, method, s) for s in collection.unrejected_shortcuts]
    return DataVerdict(
        collection.card.target, collection.search, findings, collection.titles[method]
    )


def _assess_finding(collection: ModelCollection, method: str, shortcut: Shortcut) -> FindingOutcome:
    result = measure_finding(collection, method, shortcut)
    accuracy, baseline = result.conflicting_accuracy, None
    if registry.BASELINE in collection.models:
        vanilla = measure_finding(collection, registry.BASELINE, shortcut).conflicting_accuracy
        baseline = vanilla and vanilla.rate
    elif shortcut.probe_accuracy:
        baseline = shortcut.probe_accuracy[1]

    outcome: Outcome = "untestable"
    if accuracy and result.aligned_accuracy.image_count:
        config = (collection.search and collection.search.config) or SearchConfig()
        is_failing = result.aligned_accuracy.rate - accuracy.rate >= config.min_accuracy_drop
        # A model that has lost the class altogether is equally wrong on both kinds of image.
        is_failing |= accuracy.interval[0] <= 1 / len(collection.card.target.values)
        if is_failing:
            outcome = "not_fixed" if shortcut in collection.mitigated_shortcuts else "untried"
        elif result.is_tested:
            has_gain = baseline is not None and accuracy.interval[0] > baseline
            outcome = "countered" if has_gain else "harmless"
        elif result.counterfactual.images.any():
            outcome = "unconfirmed"
    return FindingOutcome(shortcut, result.attribute, outcome, baseline, accuracy)
