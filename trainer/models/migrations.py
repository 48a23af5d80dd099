"""Opening the models of earlier card formats. `stored_splits` recovers their data splits.

| Format | Adds to a model directory |
|---|---|
| 2 | validation scores and the search's findings |
| 3 | the OOD detector, and annotations, which were in the user's home directory |
| 4 | `trained_as`, the inferred groups and the training index |
"""

from pathlib import Path

import numpy as np

from trainer.methods import registry
from trainer.models.annotations import ModelAnnotations, load_user_defaults
from trainer.models.card import FORMAT_VERSION, Card
from trainer.models.inferred_groups import InferredGroups
from trainer.shortcuts.label_noise import can_check_labels
from trainer.utils.files import read_versioned


def read_card(path: Path) -> Card:
    """Read the card at `path`, and fill in the fields that its format does not store."""
    card = read_versioned(path, Card, FORMAT_VERSION)
    if not card.trained_as:
        is_fallback = "was trained as vanilla is" in card.selection
        card.trained_as = registry.BASELINE if is_fallback else card.method
    if card.method_title is None and (about := registry.list_methods().get(card.method)):
        card.method_title, card.bias_labels = about.title, about.bias_labels
    # Formats 2 and 3 store a count even if the labels were not checked.
    if card.search and not can_check_labels(card.data.pictures["train"], len(card.target.values)):
        card.search.doubtful_labels = None
    return card


def migrate_annotations(card: Card, annotations: ModelAnnotations) -> ModelAnnotations:
    """Return `annotations`, with those in the home directory added if `card` has format 2."""
    if card.format_version >= 3 or not card.search:
        return annotations
    shortcuts = load_user_defaults(card.search.shortcuts).shortcuts | annotations.shortcuts
    return annotations.model_copy(update={"shortcuts": shortcuts})


def recover_inferred_groups(card: Card, annotations: ModelAnnotations) -> InferredGroups | None:
    """Return the groups of a `card` of format 2 or 3, which has no hashes of its test images."""
    if card.biases or not card.search or not card.search.was_possible:
        return None
    attributes = tuple(map(annotations.get_attribute, card.mitigated_shortcuts))
    counts = card.search.get_train_counts(card.mitigated_shortcuts)
    return InferredGroups(attributes, counts, np.empty(0), np.empty((0, len(attributes)), int))


def has_ood_detector(card: Card) -> bool:
    return card.format_version >= 3
