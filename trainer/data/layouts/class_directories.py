"""A directory per class, optionally with split directories above or below it.

`train/cat`, `cat/train`, `cat_train` and `seg_train/seg_train/cat` all mean the class `cat` in the
train split. `eval` and `holdout` are the test split, or val if there is a test and no val. `pred/`,
`unlabelled/` and a `test/` with no class directories are excluded.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from trainer.data.layouts.directory_levels import add_second_level, list_levels_below
from trainer.data.source import Row, SkippedFile, Source
from trainer.data.sources import name_parsing
from trainer.data.sources.data_directory import DataDirectory
from trainer.data.sources.name_parsing import (
    SPLIT_WORDS,
    assign_splits,
    find_split_in_name,
    split_words,
)
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

PathParts = tuple[str, ...]
# Maps the full path of each image directory to its tail: the parts that are not yet interpreted.
Subtree = dict[PathParts, PathParts]
_UNLABELLED_WORDS = {"unlabeled", "unlabelled", "unsorted", "unclassified"}
# Next to splits these mark unlabelled images. Next to classes they may be a class.
_INFERENCE_WORDS = {
    *("pred", "predict", "prediction", "predictions", "inference", "submission", "unknown")
}


class DirectoryLabel(NamedTuple):
    label: str
    split: str = ""


def read_directory(directory: DataDirectory) -> Source | None:
    """Read `directory` if its subdirectory names are class labels."""
    contents = directory.contents
    labels = label_directories({file.directory_names for file in contents.images})
    if not labels:
        return None
    pairs = set(labels.values())
    has_splits = any(split for _, split in pairs)
    columns = ("split", "label") if has_splits else ("label",)
    source = Source("class folders", columns, skipped=contents.skipped, target="label")
    split_notes: dict[str, str] = {}
    split_cells = _get_split_cells(labels)
    levels = {path: list_levels_below(path, pair.label) for path, pair in labels.items()}
    row_levels = []
    unlabelled_counts: Counter[str] = Counter()
    for file in contents.images:
        if pair := labels.get(file.directory_names):
            label, split = pair
            split_cell = split_cells[file.directory_names]
            source.rows.append(Row(*file, (split_cell, label) if has_splits else (label,)))
            row_levels.append(levels[file.directory_names])
            if split not in split_notes:
                suffix = f" in {split}" if split else ""
                split_notes[split] = f"{file.origin!r} is read as the class {label!r}{suffix}."
        else:
            source.skipped.append(SkippedFile(file.origin, "It is in no class directory."))
            unlabelled_counts["/".join(file.directory_names) or "."] += 1
    # Siblings `A` and `a` are two classes, but `train/Cat` and `test/cat` are one.
    source.case_sensitive = len({(label.casefold(), split) for label, split in pairs}) < len(pairs)
    source.notes = list(split_notes.values())
    source = add_second_level(source, row_levels)
    if split_like := sorted({label for label, _ in pairs if label.lower() in SPLIT_WORDS}):
        source.notes.append(f"{format_names(split_like)} is read as a class, not a split.")
    if count := unlabelled_counts.total():
        source.notes.append(f"{count:,} images in {format_names(unlabelled_counts)} have no class.")
    if masks := contents.masks:
        source.notes.append(f"{len(masks):,} masks such as {masks[0].origin!r} are not used.")
    return source


def _get_split_cells(labels: dict[PathParts, DirectoryLabel]) -> dict[PathParts, str]:
    """Return the split of each directory in `labels`. One like `id_test` keeps its own name."""
    names = {
        path: next((name for name in path if name != label and find_split_in_name(name)), split)
        if label in path  # Otherwise the name holds the class too, as in `cats_test`.
        else split
        for path, (label, split) in labels.items()
    }
    variants = name_parsing.find_split_variants(set(names.values()))
    return {path: name if name in variants else labels[path].split for path, name in names.items()}


def label_directories(paths: Collection[PathParts]) -> dict[PathParts, DirectoryLabel]:
    """Infer the class and split of each image directory in `paths`, from the names alone.

    Directories without a class are omitted. The layouts tried are `train/cat`, then `cat_train`,
    then `cat/train` or `cat`.
    """
    subtrees: dict[str, Subtree] = defaultdict(dict)
    for path, tail in sorted(_strip_wrappers({path: path for path in paths}).items()):
        if tail:
            subtrees[tail[0]][path] = tail[1:]
    splits = assign_splits(subtrees)
    train_subtrees = [_strip_wrappers(subtrees[name]) for name in splits if splits[name] == "train"]
    train_classes = _get_classes(*train_subtrees)
    split_subtrees = {name: _strip_wrappers(subtrees[name], train_classes) for name in splits}
    if candidates := [name for name in splits if _get_classes(split_subtrees[name])]:
        classes = train_classes or _get_classes(*split_subtrees.values())
        if _is_split_level(subtrees, splits, candidates, classes):
            return _label_classes_under_splits(split_subtrees, splits, classes)
    if splits.keys() == subtrees.keys() and len(set(splits.values())) > 1:
        labels = {name: " ".join(name_parsing.get_distinctive_words(name)) for name in splits}
        distinct_labels = set(labels.values()) - {""}
        if len(distinct_labels) < 2 or all(map(str.isdigit, distinct_labels)):
            return {}
        if len(set(labels.values())) < len(labels):  # As in `cats_train` and `cats_test`.
            return {
                path: DirectoryLabel(labels[name], splits[name])
                for name in splits
                for path in subtrees[name]
            }
    if len(subtrees) == 1 and _is_wrapper(*subtrees):
        return {}
    return _label_splits_under_classes(subtrees)


def _is_split_level(
    subtrees: dict[str, Subtree], splits: dict[str, str], candidates: list[str], classes: set[str]
) -> bool:
    """Return whether the top-level directories in `splits` are splits rather than classes.

    `classes` are their subdirectory names. If ambiguous, raise an error that names `candidates`.
    """
    ignored_words = _UNLABELLED_WORDS | _INFERENCE_WORDS
    siblings = {
        name: _get_classes(_strip_wrappers(subtree, classes))
        for name, subtree in subtrees.items()
        if name not in splits and ignored_words.isdisjoint(split_words(name))
    }
    overlapping = [name for name in siblings if siblings[name] & classes]
    if not siblings or (len(set(splits.values())) > 1 and not overlapping):
        return True
    if len(splits) == 1 and not overlapping and all(siblings.values()):
        return False  # Every class has its own subdirectories.
    if len(splits) == 1 and classes <= SPLIT_WORDS.keys():
        return False  # A class named `train` contains splits, like its siblings.
    raise EvenhandError(
        f"{format_names(candidates)} could be a split or a class, since it has sibling directories "
        f"({format_names(overlapping or siblings)}). Move those into a split or out of the data, "
        "or rename it."
    )


def _label_classes_under_splits(
    subtrees: dict[str, Subtree], splits: dict[str, str], classes: set[str]
) -> dict[PathParts, DirectoryLabel]:
    """Label the layout `train/cat`. `classes` are the known class names, case-folded."""
    labels = {}
    for name, subtree in subtrees.items():
        split_classes = _get_classes(subtree)
        if len(split_classes) == 1 and not split_classes & classes:
            continue  # A dummy class directory, which other loaders require for unlabelled images.
        excluded = _INFERENCE_WORDS - classes
        for path, tail in subtree.items():
            if tail and not _is_unlabelled(tail[0]) and tail[0].casefold() not in excluded:
                labels[path] = DirectoryLabel(tail[0], splits[name])
    return labels


def _label_splits_under_classes(subtrees: dict[str, Subtree]) -> dict[PathParts, DirectoryLabel]:
    """Label each top-level directory as a class, with splits if all contain only `train` etc."""
    entries = [
        (path, name, tail[0] if tail else "")
        for name, subtree in subtrees.items()
        for path, tail in subtree.items()
        if not _is_unlabelled(name)
    ]
    child_names = {child for _, _, child in entries}
    splits = assign_splits(child_names)
    if child_names - splits.keys() or len(set(splits.values())) < 2:
        splits = {}
    return {path: DirectoryLabel(name, splits.get(child, "")) for path, name, child in entries}


def _strip_wrappers(subtree: Subtree, classes: Collection[str] = ()) -> Subtree:
    """Remove the leading directories common to all tails in `subtree`, up to one of `classes`."""
    while len(heads := {tail[0] for tail in subtree.values() if tail}) == 1:
        (head,) = heads
        is_leaf = all(len(tail) < 2 for tail in subtree.values())
        if head.casefold() in classes or (is_leaf and not _is_wrapper(head)):
            break
        subtree = {path: tail[1:] for path, tail in subtree.items()}
    return subtree


def _is_wrapper(name: str) -> bool:
    """Return whether `name` is generic (`images`) or a split, rather than a class."""
    is_generic = not name_parsing.get_distinctive_words(name)
    return not name.isdigit() and (is_generic or bool(find_split_in_name(name)))


def _is_unlabelled(name: str) -> bool:
    return not _UNLABELLED_WORDS.isdisjoint(split_words(name))


def _get_classes(*subtrees: Subtree) -> set[str]:
    """Return the case-folded names of the first-level directories of `subtrees`."""
    return {tail[0].casefold() for subtree in subtrees for tail in subtree.values() if tail}
