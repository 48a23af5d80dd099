"""BFFHQ, Colored MNIST and corrupted CIFAR-10: `0.5pct/{align,conflict}/ID_LABEL_BIAS.png`.

BFFHQ is recognised by directories such as `0.5pct/`. The lowest percentage is used, unless
another's directory is passed. It defaults to 126 px, the target `age` and the bias `gender`.

Colored MNIST has BFFHQ's layout and `mnist` in its directory's name, with the target `digit` and
the bias `colour`. Corrupted CIFAR-10 has `cifar` there, with `object` and `corruption`.
"""

import re
from dataclasses import replace

from trainer.data.imaging.image_io import is_image_file
from trainer.data.source import Row, SkippedFile, Source
from trainer.data.sources import listing
from trainer.data.sources.data_directory import DataDirectory

_FILE_NAME = re.compile(r".+_(\d+)_(\d+)\.")
# A variant is named after its percentage of bias-conflicting training images.
_VARIANT_NAME = re.compile(r"\d+(\.\d+)?pct")


def read_directory(directory: DataDirectory) -> Source | None:
    """Read `directory` if it is a variant, or else its variant with the lowest percentage."""
    if _VARIANT_NAME.fullmatch(directory.path.name):
        variants = [directory.path]
        directory = replace(directory, path=directory.path.parent)
    else:
        variants = [path for path in directory.subdirectories if _VARIANT_NAME.fullmatch(path.name)]
    if not variants:
        return None
    variant = min(variants, key=lambda path: float(path.name.removesuffix("pct")))
    split_paths = [("train", variant / "align"), ("train", variant / "conflict")]
    for split, name in (("val", "valid"), ("test", "test")):
        common_path = directory.path / name
        split_paths.append((split, common_path if common_path.is_dir() else variant / name))
    rows, skipped = [], []
    for split, split_path in split_paths:
        for path, origin in map(directory.get_file, listing.walk_files(split_path)):
            if not is_image_file(path):
                skipped.append(SkippedFile(origin, "Not an image."))
            elif match := _FILE_NAME.match(path.name):
                rows.append(Row(path, origin, (*match.groups(), split)))
            else:
                skipped.append(SkippedFile(origin, "Its name is not ID_LABEL_BIAS."))
    if not rows:
        return None
    layout, target, bias = _identify_dataset(directory.path.name.lower(), rows)
    source = Source(layout, (target, bias, "split"), rows, skipped, target=target, biases=(bias,))
    source.notes.append(f"The files' names are read as ID_{target.upper()}_{bias.upper()}.")
    if len(variants) > 1:
        source.notes.append(f"Training on {variant.name}. Pass another variant's path to use it.")
    if layout == "BFFHQ":
        terms = "Trained on BFFHQ, which is derived from FFHQ and is for non-commercial use only."
        return replace(source, size=126, terms=terms)
    return source


def _identify_dataset(directory_name: str, rows: list[Row]) -> tuple[str, str, str]:
    """Return the layout, target and bias names, from `directory_name` and the labels of `rows`."""
    if "mnist" in directory_name:
        return "Colored MNIST", "digit", "colour"
    if "cifar" in directory_name:
        return "Corrupted CIFAR-10", "object", "corruption"
    if "dog" in directory_name or {cell for row in rows for cell in row.cells[:2]} - {"0", "1"}:
        return "align and conflict folders", "label", "bias"
    return "BFFHQ", "age", "gender"
