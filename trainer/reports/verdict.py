"""The one layout of results: a verdict line, the findings, the models, and what to do next.

The terminal, the reports and the dashboard all show it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from trainer.methods import registry
from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE, is_aligned
from trainer.metrics.measures import PooledGroup
from trainer.models.assessments import assess_models
from trainer.models.bias_matching import list_undecided_shortcuts, list_unlabelled_shortcuts
from trainer.models.collection import ModelCollection, cache_per_collection
from trainer.models.data_verdict import DataVerdict, assess_training
from trainer.models.recommendation import recommend_model
from trainer.reports import finding_tables, labels, model_tables
from trainer.reports.tables import BulletList, Table, drop_empty
from trainer.shortcuts.findings import MIN_TRAIN_IMAGES, SearchSummary, Shortcut
from trainer.utils.text import format_names

NEXT_TITLE = "What to do next"
ISSUES_TITLE = "Problems in the data"
UNKNOWNS_TITLE = "What is still unknown"

# By descending severity: a finding's outcome, whether it is a warning, and the headline.
_HEADLINES = (
    (
        ("untestable", "not_fixed"),
        True,
        "Not safe to train on: the class goes with {names}, and training cannot fix that.",
    ),
    (
        ("untried",),
        True,
        "Not safe to train on, unless the class is meant to depend on {names}.",
    ),
    (
        ("unconfirmed",),
        True,
        "Not known to be safe: the class goes with {names}. {model} passes swapped backgrounds, "
        "but those can flatter it.",
    ),
    (("planned",), True, "Not safe for ordinary training: the class goes with {names}."),
    (
        ("countered",),
        False,
        "Not safe for ordinary training. On held-out images, the model {model} counters {names}.",
    ),
)


class VerdictText(NamedTuple):
    headline: str
    is_warning: bool
    tables: list[Table]
    """The findings, the models, and the images to collect."""
    lists: Sequence[BulletList] = ()
    """What to do next, the data's issues, any thresholds, and what is unknown."""
    evidence: Sequence[Table] = ()
    """Details that support the verdict."""
    question: str = "Is this data safe to train on?"


def describe_verdict(verdict: DataVerdict, issues: Sequence[str] = ()) -> VerdictText:
    """Return the result of a search without training. `issues` are the data's issue messages."""
    undecided = [item.attribute.name for item in verdict.findings if item.shortcut.doubt]
    steps = _list_data_steps(verdict, undecided)
    if any(item.outcome == "planned" for item in verdict.findings):
        steps.append("Train on this data: Echo PD works against the findings, and measures that.")
    findings = finding_tables.make_findings_table(verdict)
    return VerdictText(
        *_make_headline(verdict),
        drop_empty(findings, finding_tables.make_collection_table(verdict)),
        drop_empty(
            BulletList(NEXT_TITLE, steps),
            BulletList(ISSUES_TITLE, issues),
            BulletList(UNKNOWNS_TITLE, list_search_limits(verdict.search)),
        ),
        finding_tables.list_evidence_tables(verdict),
    )


@cache_per_collection
def describe_training(collection: ModelCollection) -> VerdictText:
    """Return the verdict on the data of `collection`, with the results of its models."""
    verdict = assess_training(collection)
    tables, evidence = [model_tables.make_models_table(collection)], []
    if verdict:
        findings = finding_tables.make_findings_table(verdict, collection)
        tables = [findings, *tables, finding_tables.make_collection_table(verdict)]
        evidence = finding_tables.list_evidence_tables(verdict)
    effects = (model_tables.describe_threshold_effect(collection, m) for m in collection.models)
    return VerdictText(
        *_make_headline(verdict, collection),
        drop_empty(*tables),
        drop_empty(
            BulletList(NEXT_TITLE, _list_model_steps(collection, verdict)),
            BulletList(ISSUES_TITLE, list_data_issues(collection)),
            BulletList("Thresholds", list(filter(None, effects))),
            BulletList(UNKNOWNS_TITLE, _list_unknowns(collection)),
        ),
        evidence,
    )


def describe_choice(collection: ModelCollection) -> str:
    """Return which model of `collection` to use, or why none should be used yet."""
    recommendation, verdict = recommend_model(collection), assess_training(collection)
    if recommendation is None:
        return "No model is recommended: that takes validation images in groups."
    title = collection.titles[recommendation.method]
    needs_images = verdict and any(item.needs_images for item in verdict.findings)
    if needs_images or list_undecided_shortcuts(collection):
        return f"Do not rely on any model yet. {title} is the best so far."
    if names := format_names(recommendation.untested, 4):
        return f"Use {title}, but first test it on the groups with no validation image: {names}."
    return f"Use {title}."


def list_data_issues(collection: ModelCollection) -> list[str]:
    """Return the distinct messages of the data issues in the cards of `collection`."""
    cards = [model.card for model in collection.models.values()]
    issues = [issue for card in cards for issue in (*card.data_issues, *card.metrics.data_issues)]
    return list(dict.fromkeys(issue.message for issue in issues))


def list_search_limits(search: SearchSummary) -> list[str]:
    """Return what `search` did and did not check."""
    sections = ("Not checked", search.unchecked), ("Checked", search.checked)
    lines = [f"{title}: {'; '.join(items)}." for title, items in sections if items]
    if search.doubtful_labels is None:
        lines.append("The training labels were not checked for errors.")
    elif search.doubtful_labels:
        lines.append(f"Training labels that are likely wrong: {search.doubtful_labels:,}.")
    return lines


def _make_headline(
    verdict: DataVerdict | None, collection: ModelCollection | None = None
) -> tuple[str, bool]:
    """Return the headline for the gravest outcome in `verdict`, and whether it is a warning."""
    findings = verdict.findings if verdict else []
    for outcomes, is_warning, template in _HEADLINES:
        if verdict and (names := [f.attribute.name for f in findings if f.outcome in outcomes]):
            return template.format(names=format_names(names), model=verdict.model_title), is_warning
    if collection and (failure := _find_baseline_failure(collection)):
        text = f"Vanilla gets only {failure.accuracy:.0%} right on the group {failure.name}."
        return f"Not safe for ordinary training: {text}", True
    if verdict is None:
        return "Unknown: no model searched for shortcuts. Echo PD does.", True
    if not verdict.search.was_possible:
        return f"Unknown: a search takes {MIN_TRAIN_IMAGES} training images or more.", True
    if names := [item.attribute.name for item in findings]:
        return f"The class goes with {format_names(names)}, but no cost is shown.", False
    if collection and collection.shortcuts:
        rejected = format_names(_get_names(collection, collection.shortcuts))
        return f"Safe only if the class is meant to depend on {rejected}, as the user said.", False
    if verdict.search.file_properties:
        return "No shortcut was found, but the files differ by class. Check why.", True
    return "No shortcut was found. That is no proof that there is none.", False


def _find_baseline_failure(collection: ModelCollection) -> PooledGroup | None:
    """Return vanilla's worst test group if it is conflicting, and below its aligned images."""
    if not (collection.card.biases and registry.BASELINE in collection.models):
        return None
    vanilla = assess_models(collection)[registry.BASELINE].remove_threshold()
    worst, mask = vanilla.metrics.worst_pooled_group, is_aligned(vanilla.train_counts).ravel()
    if worst is None or mask[worst.group_indices].any():
        return None
    aligned = [group for group, flag in zip(vanilla.metrics.groups, mask, strict=True) if flag]
    correct_count = sum(group.correct_count for group in aligned)
    return worst if worst.interval[1] * sum(g.count for g in aligned) < correct_count else None


def _list_data_steps(verdict: DataVerdict | None, undecided: Sequence[str]) -> list[str]:
    """Return what to do about the data. `undecided` names the ambiguous findings."""
    steps = [
        f"Look at the images of {name!r}, and decide if it is a shortcut." for name in undecided
    ]
    if verdict and verdict.collection_plan:
        steps.append("Collect the listed images, unless their finding is a part of the class.")
    return steps


def _list_model_steps(collection: ModelCollection, verdict: DataVerdict | None) -> list[str]:
    undecided = _get_names(collection, list_undecided_shortcuts(collection))
    steps = [describe_choice(collection), model_tables.describe_estimate(collection)]
    steps += _list_data_steps(verdict, undecided)
    return [*filter(None, steps), "Test on images from another source before you deploy a model."]


def _list_unknowns(collection: ModelCollection) -> list[str]:
    metrics = model_tables.get_test_groups(collection).metrics
    recommendation, lines = recommend_model(collection), labels.list_coverage_gaps(metrics)
    if recommendation and all(recommendation.worst_group):
        names = format_names(recommendation.worst_group.untested)
        lines.append(f"The worst group may be lower still: too few images go against {names}.")
    if small_count := labels.count_small_groups(metrics, MIN_RELIABLE_GROUP_SIZE):
        lines.append(
            f"Groups with under {MIN_RELIABLE_GROUP_SIZE} test images, too few to judge: "
            f"{small_count:,} of {len(metrics.groups):,}."
        )
    lines.append(model_tables.describe_higher_test_score(collection))
    if collection.has_inferred_groups:
        lines.append(labels.INFERRED)
    elif not metrics.has_biases:
        lines.append(labels.ONLY_CLASSES)
    if names := format_names(_get_names(collection, list_unlabelled_shortcuts(collection))):
        lines.append(f"The bias labels leave out {names}, which the search found.")
    search = collection.search
    lines += list_search_limits(search) if search else ["No search for other shortcuts was run."]
    return list(filter(None, lines))


def _get_names(collection: ModelCollection, shortcuts: Sequence[Shortcut]) -> list[str]:
    return [collection.annotations.get_attribute(shortcut).name for shortcut in shortcuts]
