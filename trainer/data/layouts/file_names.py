"""The class in each file name, as in BAR's `train/climbing_0.jpg` or in `cat.12.jpg`.

With no class directories, the class is read from file names such as BAR's `train/climbing_0.jpg`,
or `cat.12.jpg`.
"""

import re
from collections import Counter

from trainer.data.source import Row, SkippedFile, Source
from trainer.data.sources.data_directory import DataDirectory
from trainer.data.sources.name_parsing import GENERIC_WORDS, assign_splits, split_words

_LABELLED_STEM = re.compile(r"(\D*[^\W\d_])[ ._(-]+\d+\)?|(\D{2,}[^\W\d_])\d+")
# Default file name prefixes of cameras and programs.
_PREFIXES = {"dsc", "dscn", "dscf", "pxl", "dji", "gopr", "mvimg", "screenshot", "frame", "scan"}
_MIN_LABELLED_FRACTION = 0.9


def read_directory(directory: DataDirectory) -> Source | None:
    """Read `directory` if nearly all training file names consist of a class and a number."""
    images = directory.contents.images
    splits = assign_splits({name for file in images for name in file.directory_names})
    rows = []
    for file in images:
        split = next((splits[name] for name in file.directory_names if name in splits), "train")
        rows.append((_parse_label(file.path.stem), split))
    labels = [label for label, split in rows if split == "train"] or [label for label, _ in rows]
    counts = {label: count for label, count in Counter(labels).items() if label and count > 1}
    if len(counts) < 2 or sum(counts.values()) < _MIN_LABELLED_FRACTION * len(labels):
        return None
    columns = ("label", "split") if splits else ("label",)
    source = Source("file names", columns, skipped=directory.contents.skipped, target="label")
    for file, cells in zip(images, rows, strict=True):
        if cells[0] in counts:
            source.rows.append(Row(file.path, file.origin, cells[: len(columns)]))
        else:
            source.skipped.append(SkippedFile(file.origin, "Its name has none of the classes."))
    first = source.rows[0]
    source.notes.append(f"The classes are in the names: {first.origin!r} is {first.cells[0]!r}.")
    return source


def _parse_label(stem: str) -> str:
    """Return the text before the number in `stem`, or "" if it is absent or generic."""
    match = _LABELLED_STEM.fullmatch(stem)
    label = (match[1] or match[2]) if match else ""
    return label if set(split_words(label)) - GENERIC_WORDS - _PREFIXES else ""
