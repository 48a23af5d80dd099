"""Shortcuts that the search leaves out because its plain probe is robust to them.

Another model may still rely on one: a small CNN reads a brightness that DINOv2 ignores.
"""

from dataclasses import replace

import numpy as np

from trainer.metrics.groups import count_groups, get_pair_counts
from trainer.shortcuts import deduplication, evaluation, search
from trainer.shortcuts.counterfactuals import Counterfactuals
from trainer.shortcuts.detectors import SearchData
from trainer.shortcuts.evaluation import Finding
from trainer.shortcuts.findings import COUNTERFACTUAL_SPLIT, Findings


def list_model_specific_candidates(data: SearchData, findings: Findings) -> list[Finding]:
    """Return the candidates that `findings` would mitigate if the plain probe relied on them."""
    if all(record.status != "not_relied_on" for record in findings.search.candidates):
        return []
    outcomes = search.evaluate_candidates(data, data.candidates)
    eligible = [
        item
        for item in outcomes
        if item.status == "not_relied_on" and not item.candidate.may_be_subject
        if item.is_reproduced or not item.candidate.is_continuous
        if not evaluation.find_ambiguity_reason(item)
    ]
    reported = [item for item in outcomes if item.is_reported]
    return deduplication.select_distinct(eligible, reported)


def append_finding(data: SearchData, findings: Findings, added: Finding) -> Findings:
    """Return `findings` with `added` as the last one, so that no number changes."""
    values, margins, boxes, inverse_weights = search.stack_candidates(data, [added])
    by_split = {}
    for split, old in findings.by_split.items():
        is_real = split != COUNTERFACTUAL_SPLIT
        rows = data.split_slices[split] if is_real else findings.originals[:, 0]
        by_split[split] = replace(
            old,
            attribute_values=np.hstack([old.attribute_values, values[rows]]),
            score_margins=np.hstack([old.score_margins, margins[rows]]),
            boxes=np.hstack([old.boxes, boxes[rows]]) if is_real else old.boxes,
        )
    shortcuts, index = list(findings.search.shortcuts), len(findings.search.shortcuts)
    value_counts = [*(len(item.train_counts[0]) for item in shortcuts), added.candidate.value_count]
    shape = [data.train_labels.max() + 1, *value_counts]
    counts = count_groups(data.train_labels, by_split["train"].attribute_values, shape)
    pairs = Counterfactuals.make_empty(data)
    if added.trial and added.is_reproduced:
        pairs = added.trial.pairs
    name = added.candidate.name or f"Shortcut {index + 1}"
    pair_counts = get_pair_counts(counts, index)
    shortcut = search.summarize_finding(added, index + 1, name, pair_counts, pairs)
    shortcuts.append(shortcut.model_copy(update={"is_model_specific": True}))
    update = {"shortcuts": shortcuts, "train_counts": counts.ravel().tolist()}
    return replace(
        findings,
        search=findings.search.model_copy(update=update),
        by_split=by_split,
        inverse_weights=np.vstack([findings.inverse_weights, inverse_weights]),
    )
