"""Recovering a stored model's rows and splits from its data.

From card format 4 on, a model stores its rows. Earlier ones store `seen.npy` and a fingerprint, so
their splits are made again in each way that those releases had, until the fingerprint matches.
No other module knows how earlier releases read data.
"""

import io
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from trainer.data import loading, resampling, splits
from trainer.data.dataset import DataConfig, DataOptions, Dataset
from trainer.data.duplicates import near_duplicates, split_groups
from trainer.data.duplicates.alignment import align_oriented
from trainer.data.duplicates.training_index import TrainingIndex, compute_label_checksums
from trainer.data.imaging import bit_depth, image_io, scanning
from trainer.data.layouts.class_directories import label_directories
from trainer.data.layouts.table_files import add_directory_columns
from trainer.data.source import Row, SkippedFile, Source
from trainer.data.sources import demo, discovery
from trainer.data.sources.data_directory import DataDirectory
from trainer.data.sources.name_parsing import find_extra_splits
from trainer.data.tables import column_roles
from trainer.data.tables.attributes import normalize_value
from trainer.data.tables.table_parsing import SUFFIXES
from trainer.data.tables.table_source import read_table
from trainer.models.card import Card
from trainer.models.model import Model
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

_SPLIT_DIRECTORIES = {
    *("train", "training", "val", "valid", "validation", "validate", "dev", "test", "testing")
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls")


def recover_dataset(model: Model, config: DataConfig, progress: Progress) -> Dataset:
    """Return the rows of `config.data` that `model` used, in the order of its stored scores."""
    card, index = model.card, model.training_index
    if len(index.row_hashes):
        source = discovery.read_source(config.data, config.confine_to, progress)
        scanned = loading.label_and_scan(source, config.get_options(), progress)
        if dataset := _select_stored_rows(scanned, index):
            return dataset
    elif card.format_version >= 4:  # A shipped model, whose rows are withheld.
        dataset = loading.load_dataset(config, progress)
        has_same_rows = len(dataset.split("test")) == len(model.scores.labels)
        if has_same_rows and dataset.compute_fingerprint() == card.data.fingerprint:
            return dataset
    else:
        for scanned in _scan_candidates(card, config, progress):
            for dataset in _split_candidates(card, scanned, index.pixel_hashes, progress):
                if dataset.compute_fingerprint() == card.data.fingerprint:
                    return dataset
    raise EvenhandError(
        "That data does not hold the images and labels that these models were trained on."
    )


def _select_stored_rows(scanned: Dataset, index: TrainingIndex) -> Dataset | None:
    """Return None if `scanned` lacks a row of `index`."""
    available: dict[tuple, deque[int]] = defaultdict(deque)
    keys = (scanned.pixel_hashes, compute_label_checksums(scanned), scanned.splits)
    for row, key in enumerate(zip(*keys, strict=True)):
        available[key].append(row)
    rows = []
    for *identity, split in zip(
        index.row_hashes, index.row_checksums, index.row_splits, strict=True
    ):
        # A split that Evenhand made has its rows from train.
        if not (matches := available[*identity, split] or available[*identity, "train"]):
            return None
        rows.append(matches.popleft())
    unused = scanned.take(np.delete(np.arange(len(scanned)), rows))
    reason = "Left out: it repeats an image or a subject of another split."
    repeats = [SkippedFile(origin, reason) for origin in unused.origins[unused.splits != "train"]]
    options = scanned.options
    is_resampled = options.skew is not None or options.equal_classes or options.fraction < 1
    if not is_resampled:
        repeats += [SkippedFile(origin, reason) for origin in unused.split("train").origins]
    with suppress(EvenhandError):
        repeats += splits.drop_repeats(scanned).repeats  # Their reasons name the other row.
    dataset = replace(scanned.take(np.array(rows)), splits=index.row_splits, repeats=repeats)
    is_sampled = np.arange(len(rows)) < len(rows) - index.unsampled_count
    unsampled = dataset.take(~is_sampled) if index.unsampled_count else None
    return replace(dataset.take(is_sampled), unsampled=unsampled)


def _split_candidates(
    card: Card, scanned: Dataset, training_hashes: np.ndarray, progress: Progress
) -> Iterator[Dataset]:
    """Yield the splits that card formats 1 to 3 may have had, the quickest to compute first."""
    if not np.isin(training_hashes, scanned.pixel_hashes).all():
        return
    options = scanned.options
    # These formats ignored `equal_classes` without a skew.
    options = options.model_copy(
        update={"equal_classes": options.equal_classes and options.skew is not None}
    )
    for use_hints, use_ids in itertools.product((False, True), (True, False)):
        with suppress(EvenhandError):
            dataset = splits.drop_repeats(scanned, use_ids)
            hints = []
            if use_hints and card.format_version == 3:
                pairs = near_duplicates.find_pairs_by_class(dataset, _match_thumbnails, progress)
                hints = [split_groups.find_pairs_by_name(dataset), pairs]
            dataset = splits.complete_splits(dataset, options.split_seed, hints)
            yield resampling.resample_train(dataset, options)


def _match_thumbnails(_: tuple[int, int], thumbnails: np.ndarray, orientation: int) -> bool:
    """Format 3 paired images on their thumbnails alone."""
    return align_oriented(thumbnails, orientation) is not None


def _scan_candidates(card: Card, config: DataConfig, progress: Progress) -> Iterator[Dataset]:
    """Yield the data as it may have been read for `card`."""
    if card.format_version == 3:
        for source in _read_format_3(config, progress):
            with suppress(EvenhandError):
                id_column = card.data.options.id_column or ""
                options = config.get_options().model_copy(update={"id_column": id_column})
                yield loading.label_and_scan(source, options, progress)
        return
    for source in _read_format_2(card, config, progress):
        with suppress(EvenhandError):
            options = card.data.options.model_copy(
                update={"id_column": card.data.options.id_column or ""}
            )
            dataset = loading.label_and_scan(_keep_used_columns(source, options), options, progress)
            # Any text was an id, "unknown" included.
            ids = np.array([key and f"id {key}" for key in dataset.ids], object)
            hashes = map(_hash_format_2, dataset.paths, dataset.pixel_hashes, strict=True)
            dataset = replace(dataset, ids=ids, pixel_hashes=np.fromiter(hashes, np.uint64))
            yield dataset.take(np.lexsort((dataset.rows, dataset.labels, dataset.pixel_hashes)))


def _read_format_3(config: DataConfig, progress: Progress) -> Iterator[Source]:
    """Yield the data as it is read now, then as format 3 read it: without lists or merged rows."""
    if isinstance(config.data, Source) or config.data == demo.NAME:
        yield discovery.read_source(config.data, config.confine_to, progress)
        return
    path, directory, _ = discovery.locate_data(config.data, config.confine_to, progress)
    with suppress(EvenhandError):
        yield discovery.read_source(config.data, config.confine_to, progress)
    for table_path in directory.children if path.is_dir() else [path]:
        if table_path.suffix.lower() in SUFFIXES:
            for table in itertools.islice(_read_table(table_path, directory), 1):
                yield _merge_extra_splits(add_directory_columns(table, directory))
    if path.is_dir():
        files = [file for file in directory.contents.images if directory.can_read(file.path)]
        labels = label_directories({file.directory_names for file in files})
        pairs = [
            (file, labels[file.directory_names]) for file in files if file.directory_names in labels
        ]
        rows = [Row(*file, (label, split or "train")) for file, (label, split) in pairs]
        yield Source("class folders", ("label", "split"), rows, target="label")


def _merge_extra_splits(table: Source) -> Source:
    """Return `table` with a split such as `id_test` renamed to `test`."""
    if not (column := table.find_column(*column_roles.SPLIT_HEADERS)):
        return table
    index = table.columns.index(column)
    extra_names = find_extra_splits(set(table.get_cells(column)))
    names = {name: splits.parse_split(name) or name for name in extra_names}
    rows = [
        row._replace(
            cells=tuple(names.get(c, c) if i == index else c for i, c in enumerate(row.cells))
        )
        for row in table.rows
    ]
    return replace(table, rows=rows)


def _read_format_2(card: Card, config: DataConfig, progress: Progress) -> Iterator[Source]:
    """Yield sources for formats 1 and 2, which knew fewer layouts and took masks for images."""
    if card.data.layout not in ("class folders", "table") or isinstance(config.data, Source):
        source = discovery.read_source(config.data, config.confine_to, progress)
        yield source
        if card.data.layout == "UrbanCars":
            cells = {
                row.path.parent: row.cells for row in source.rows if isinstance(row.path, Path)
            }
            backgrounds = [path for parent in cells for path in parent.glob("*_only.*")]
            extra_rows = [Row(path, path.name, cells[path.parent]) for path in backgrounds]
            yield replace(source, rows=[*source.rows, *extra_rows])
        return
    path, directory, _ = discovery.locate_data(config.data, config.confine_to, progress)
    if not path.is_dir():
        yield from _read_table(path, directory)
        return
    while True:
        for child in directory.children:
            if card.data.layout == "table" and child.suffix.lower() in _TABLE_SUFFIXES:
                yield from _read_table(child, directory)
        if len(directory.subdirectories) != 1:
            break
        directory = directory.get_subdirectory(directory.subdirectories[0])
    has_splits = {child.name.casefold() for child in directory.subdirectories} <= _SPLIT_DIRECTORIES
    header = ("split", "label") if has_splits else ("label",)
    rows = [
        Row(directory.check_path(file.path), file.origin, file.directory_names[: len(header)])
        for file in (*directory.contents.images, *directory.contents.masks)
        if len(file.directory_names) >= len(header)
    ]
    yield Source("class folders", header, rows, target="label")


def _read_table(path: Path, directory: DataDirectory) -> Iterator[Source]:
    """Yield the table whole, then without the rows that name a file by another extension."""
    with suppress(EvenhandError):
        source = read_table(path, directory)
        discovery.require_readable(source, directory)
        yield source
        exact_rows = [
            row
            for row in source.rows
            if row.written.casefold().endswith(Path(str(row.path)).suffix.casefold())
        ]
        if len(exact_rows) < len(source.rows):
            yield replace(source, rows=exact_rows)


def _keep_used_columns(source: Source, options: DataOptions) -> Source:
    """Drop the columns in which only later formats find splits and ids, and ignore letter case."""
    split_column = source.find_column(*column_roles.SPLIT_HEADERS)
    used = (options.target, *(options.biases or ()), options.id_column, split_column)
    header = tuple(dict.fromkeys(source.get_column(name) for name in used if name))
    table = [source.get_cells(name) for name in header]
    spellings = {normalize_value(cell): cell for cell in table[0]}
    table[0] = [spellings[normalize_value(cell)] for cell in table[0]]
    rows = [
        row._replace(cells=cells)
        for row, cells in zip(source.rows, zip(*table, strict=True), strict=True)
    ]
    absent = [row._replace(cells=("",) * len(header)) for row in source.absent]
    return replace(source, columns=header, rows=rows, absent=absent)


def _hash_format_2(path: Path, pixel_hash: int) -> int:
    """Return the pixel hash of formats 1 and 2, which differs for more than 8 bits per channel."""
    if not bit_depth.is_high_bit_depth(content := image_io.read_image_file(path)):
        return pixel_hash
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=("PNG", "TIFF"))
        image.load()
    except OSError:
        return pixel_hash
    metadata = {"exif": image.getexif(), "icc_profile": image.info.get("icc_profile")}
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        levels = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        brightest = np.nanmax(values)
        white = next((level for level in levels if brightest <= level), brightest)
        image = Image.fromarray(bit_depth.apply_window(values, 0, white))
    image.save(reduced := io.BytesIO(), "PNG", compress_level=0, **metadata)
    return scanning.hash_pixels(image_io.load_image(reduced.getvalue(), scanning.DECODING_SIZE))
