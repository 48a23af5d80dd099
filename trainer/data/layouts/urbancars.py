"""UrbanCars: a directory per split, containing a directory per (car, scene, object) group.

UrbanCars is recognised by `obj-…_bg-…_co_occur_obj-…` directories. Masks and `_bg_only` files are
ignored. It defaults to the target `car`, and the biases `scene` and `object`.
"""

import re

from trainer.data.imaging.image_io import is_image_file
from trainer.data.source import Row, SkippedFile, Source
from trainer.data.sources import listing
from trainer.data.sources.data_directory import DataDirectory
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

_GROUP_NAME = re.compile(r"obj-([a-z]+)_bg-([a-z]+)_co_occur_obj-([a-z]+)")
# Each composite image is stored with the masks and backgrounds that it was made from.
_LAYER_SUFFIXES = ("_mask", "_only")


def read_directory(directory: DataDirectory) -> Source | None:
    """Read the splits in `directory` or in its variants, such as `bg-0.95_co_occur_obj-0.95`."""
    variants = [p for p in directory.subdirectories if re.match(r"bg-[\d.]+_co_occur", p.name)]
    groups = {
        group: (*match.groups(), split.name)
        for variant in variants or [directory.path]
        for split in listing.list_subdirectories(variant)
        for group in listing.list_subdirectories(split)
        if (match := _GROUP_NAME.fullmatch(group.name))
    }
    if not groups:
        return None
    train_variants = sorted({group.parts[-3] for group in groups if group.parent.name == "train"})
    if len(train_variants) > 1:
        raise EvenhandError(
            f"Several directories hold a train split: {format_names(train_variants)}. Keep one."
        )
    source = Source(
        "UrbanCars",
        ("car", "scene", "object", "split"),
        target="car",
        biases=("scene", "object"),
        value_names={
            column: {"urban": f"Urban {column}", "country": f"Country {column}"}
            for column in ("car", "scene", "object")
        },
        terms="Trained on data in UrbanCars' layout. Its source photographs set the terms.",
    )
    layer_count = 0
    for group, cells in groups.items():
        for path, origin in map(directory.get_file, listing.walk_files(group)):
            if path.stem.endswith(_LAYER_SUFFIXES):
                layer_count += 1
            elif is_image_file(path):
                source.rows.append(Row(path, origin, cells))
            else:
                source.skipped.append(SkippedFile(origin, "Not an image."))
    if layer_count:
        source.notes.append(f"{layer_count:,} masks and bare backgrounds are not used.")
    return source
