"""Zero-shot names for the shortcuts that a search found."""

from collections.abc import Callable, Iterator, Sequence

from trainer.data.dataset import Dataset
from trainer.data.source import Framing
from trainer.models.annotations import ShortcutAnnotation
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery
from trainer.shortcuts.findings import AttributeAssignments, Shortcut
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress
from trainer.zero_shot import naming


def iter_suggestions(
    shortcuts: Sequence[Shortcut],
    get_annotation: Callable[[Shortcut], ShortcutAnnotation],
    dataset: Dataset,
    assignments: AttributeAssignments,
    framing: Framing,
    phrases: Sequence[str],
    progress: Progress,
) -> Iterator[tuple[Shortcut, naming.Suggestion]]:
    """Yield a suggestion for each unnamed one of `shortcuts`, from `dataset` and its `assignments`.

    The suggested names are unique, because a swap identifies its proxies by name.
    """
    used_names = [get_annotation(shortcut).name or shortcut.name for shortcut in shortcuts]
    for shortcut in shortcuts:
        if not shortcut.is_nameless:
            continue
        values = assignments.attribute_values[:, shortcut.number - 1]
        margins = assignments.score_margins[:, shortcut.number - 1]
        value_count = len(shortcut.default_attribute.values)
        suggestion = naming.suggest_name(
            dataset, values, margins, value_count, framing, phrases, progress
        )
        if suggestion.topic and suggestion.topic in used_names:
            topic = f"{suggestion.topic} {shortcut.number}"
            suggestion = suggestion.model_copy(update={"topic": topic})
        used_names.append(suggestion.topic)
        yield shortcut, suggestion


def suggest_for_models(
    collection: ModelCollection, gallery: Gallery, phrases: Sequence[str], progress: Progress
) -> None:
    """Store a suggestion with the models of `collection` for each of their unnamed shortcuts."""
    model, annotations = collection.search_model, collection.annotations
    assignments = model.get_assignments(gallery.get_example_split(model)) if model else None
    if not (model and assignments):
        raise EvenhandError("None of these models searched for shortcuts. Echo PD does.")
    dataset = gallery.splits[gallery.get_example_split(model)]
    framing = model.card.preprocessing.framing
    for shortcut, suggestion in iter_suggestions(
        collection.shortcuts, annotations.get, dataset, assignments, framing, phrases, progress
    ):
        annotations.save_suggestion(shortcut, suggestion)
