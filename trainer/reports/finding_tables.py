"""The tables and lists that describe a search's findings, and the evidence for them."""

import numpy as np

from trainer.methods import registry
from trainer.metrics.groups import compute_aligned_fraction
from trainer.models.bias_matching import describe_bias_match
from trainer.models.collection import ModelCollection
from trainer.models.data_verdict import DataVerdict
from trainer.reports.labels import format_interval
from trainer.reports.tables import Table, drop_empty
from trainer.shortcuts.findings import SearchSummary, Shortcut
from trainer.utils.text import format_names

_VIEW_TITLES = {
    "file_properties": "File properties",
    "borders": "Borders",
    "background": "Background",
}
_OUTCOME_TEXTS = {
    "planned": "Training will work against it",
    "harmless": "No cost is shown",
    "countered": "Training counters it",
    "unconfirmed": "Passes swaps; no real image tests it",
    "untried": "Unclear, so training leaves it alone",
    "not_fixed": "Training does not fix it",
    "untestable": "Nothing can test it",
}


def make_findings_table(verdict: DataVerdict, collection: ModelCollection | None = None) -> Table:
    """Return a row per finding. `collection` holds the trained models, and any rejected finding."""
    has_vanilla = collection and registry.BASELINE in collection.models
    has_model_column = verdict.model_title not in (None, "Vanilla")
    titles = ["Vanilla" if has_vanilla else "Linear probe"]
    titles += [verdict.model_title or ""] if has_model_column else []
    rows: list[tuple[str, ...]] = [
        ("Finding", "Goes with the class", *(f"{t} against it" for t in titles), "Outcome")
    ]
    for shortcut, attribute, outcome, baseline, accuracy in verdict.findings:
        cells = ["unknown" if baseline is None else f"{baseline:.0%}"]
        if has_model_column:
            cells += [f"{accuracy.rate:.0%} of {accuracy.image_count:,}" if accuracy else "unknown"]
        rows.append((*_describe_finding(shortcut, attribute.name), *cells, _OUTCOME_TEXTS[outcome]))
    if collection:
        rejected = [s for s in collection.shortcuts if s not in collection.unrejected_shortcuts]
        for shortcut in rejected:
            names = _describe_finding(shortcut, collection.annotations.get_attribute(shortcut).name)
            rows.append((*names, *["not measured"] * len(titles), "Rejected by the user"))
    baseline_name = "Vanilla is the ordinary model" if has_vanilla else "The probe is a quick model"
    note = (
        "Against it: the accuracy on held-out images, or edited copies, where the finding points "
        f"to the wrong class. {baseline_name}, trained with no debiasing."
    )
    return Table("Findings", rows, note).truncate()


def make_collection_table(verdict: DataVerdict) -> Table:
    names = dict(zip(verdict.target.values, verdict.target.names, strict=True))
    rows: list[tuple[str, ...]] = [("Class", "Finding", "Value", "Images now", "Images needed")]
    for label, attribute, value, image_count, required_count in verdict.collection_plan:
        rows.append((names[label], attribute, value, f"{image_count:,}", f"{required_count:,}"))
    return Table("What to collect", rows).truncate()


def list_evidence_tables(verdict: DataVerdict) -> list[Table]:
    """Return the tables of what tells the class apart from the subject."""
    accuracies: list[tuple[str, ...]] = [("From", "Accuracy", "95% interval", "Chance")]
    for item in verdict.search.subject_free_accuracies:
        rates = f"{item.accuracy:.0%}", format_interval(item.interval), f"{item.chance:.0%}"
        accuracies.append((f"{_VIEW_TITLES[item.view]} alone", *rates))
    note = (
        "Above chance, a model can score without looking at the subject. That is harmless if the "
        "subject fills the image, as a scene or a texture does."
    )
    properties = verdict.search.file_properties
    by_class: list[tuple[str, ...]] = [("Class", *(item.name for item in properties))]
    if properties:
        by_class += zip(verdict.target.names, *(item.values for item in properties), strict=True)
    return drop_empty(
        Table("The class, without seeing the subject", accuracies, note),
        Table("File properties that differ by class", by_class).truncate(),
    )


def make_candidates_table(search: SearchSummary) -> Table:
    """Return the candidates of `search` that are not findings, with the reason for each."""
    others = [item for item in search.candidates if item.status not in ("mitigated", "ambiguous")]
    rows = [(item.name, f"{item.class_correlation:.2f}", item.reason) for item in others]
    header = "Candidate", "Correlation with the class", "Why it is no finding"
    return Table(f"Other candidates that were set aside: {len(rows):,}", [header, *rows])


def list_finding_facts(shortcut: Shortcut, collection: ModelCollection | None = None) -> list[str]:
    """Return the details of `shortcut` that the findings table omits, a sentence each."""
    facts = [shortcut.doubt]
    if shortcut.strength is not None and shortcut.strength_interval:
        low, high = shortcut.strength_interval
        facts.append(
            f"Its correlation with the class is {shortcut.strength:.2f} "
            f"(95% interval {low:.2f} to {high:.2f})."
        )
    if shortcut.has_false_conflicts:
        facts.append("The images that seem to go against it are likely sorted wrongly.")
    if shortcut.symptoms:
        facts.append(f"It also shows as {format_names(shortcut.symptoms)}.")
    if shortcut.is_gradual:
        facts.append("It is a matter of degree, and its sides are the two ends of a scale.")
    if collection:
        facts.append(describe_bias_match(collection, shortcut) or "")
        if shortcut.doubt and shortcut in collection.mitigated_shortcuts:
            facts[0] = f"It was accepted as a shortcut, though the search was unsure. {facts[0]}"
    return list(filter(None, facts))


def _describe_finding(shortcut: Shortcut, name: str) -> tuple[str, str]:
    """Return the numbered `name` of `shortcut`, and its fraction of aligned training images."""
    counts = np.array(shortcut.train_counts)
    fraction = compute_aligned_fraction(counts)
    return f"{shortcut.number}. {name}", f"in {fraction:.0%} of {counts.sum():,} images"
