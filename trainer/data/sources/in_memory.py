"""Converting in-memory data: DataFrames, PIL images, arrays and other libraries' data sets.

Those libraries are detected by duck typing, so none of them has to be installed.
"""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.ImageFile
from PIL import Image, ImageOps

from trainer.data.imaging.image_io import EXTENSIONS
from trainer.data.source import ImageFile, InMemoryImage, Row, Source, normalize_column_name
from trainer.data.splits import parse_split
from trainer.data.tables.table_parsing import PATH_HEADERS
from trainer.utils import limits
from trainer.utils.errors import EvenhandError, ImageError
from trainer.utils.text import format_names

_IMAGE_TYPES = "a path, a PIL image, a file's bytes, or an array of H×W or H×W×C"


class _ImageTable(NamedTuple):
    layout: str
    images: list[ImageFile]
    columns: dict[str, list[str]]
    written_paths: Sequence[str] = ()


def convert_to_source(data: Any) -> Source:
    """Convert the labelled data set `data`, or a mapping of split names to data sets."""
    if isinstance(data, Mapping) and data and all(parse_split(str(name)) for name in data):
        return _concatenate_splits({str(name): convert_to_source(data[name]) for name in data})
    table = _convert_to_table(data)
    if table is None:
        raise EvenhandError(
            f"The data is {_describe_type(data)}. Give the path of a table, directory or zip; a "
            "DataFrame, a torchvision ImageFolder or a Hugging Face data set; or a dict of those "
            "by split. For embeddings, use trainer.DebiasedClassifier."
        )
    limits.check_limit(len(table.images), limits.MAX_ROWS, "images")
    source = Source(table.layout, tuple(table.columns), name="data")
    source.index = data.index if table.layout == "DataFrame" else None
    written_paths = table.written_paths or [""] * len(table.images)
    rows = zip(table.images, written_paths, *table.columns.values(), strict=True)
    for index, (image, written_path, *cells) in enumerate(rows):
        source.rows.append(Row(image, f"row {index}", tuple(cells), written_path))
    return source


def convert_to_images(data: Any) -> list[ImageFile]:
    """Convert `data`: one image, an iterable of images, a batch array or a data set."""
    if table := _convert_to_table(data):
        return table.images
    is_array = hasattr(data, "ndim") and getattr(data.dtype, "kind", "f") not in "OUS"
    is_grayscale_batch = is_array and data.ndim == 3 and _find_channel_axis(data.shape) is None
    if (_is_image(data) and not is_grayscale_batch) or not isinstance(data, Iterable):
        data = [data]
    if isinstance(data, Mapping):
        raise EvenhandError(f"Give one split at a time. There are {format_names(map(str, data))}.")
    return [convert_to_image(value, f"image {index}") for index, value in enumerate(data)]


def convert_to_image(value: Any, name: str) -> ImageFile:
    """Return the path of `value`, or else an `InMemoryImage` that messages refer to as `name`."""
    if not _is_image(value):
        raise EvenhandError(f"{name} is {_describe_type(value)}. An image is {_IMAGE_TYPES}.")
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or b""
    if isinstance(value, str | os.PathLike):
        return Path(value).expanduser()
    # Read a lazily opened PIL image from its file, which leaves the caller's object unloaded.
    is_unloaded = isinstance(value, PIL.ImageFile.ImageFile) and value.tile and not value.tell()
    if is_unloaded and value.filename and Path(os.fsdecode(value.filename)).is_file():
        return Path(os.fsdecode(value.filename))
    return InMemoryImage(name, partial(_encode_image, value))


def _convert_to_table(data: Any) -> _ImageTable | None:
    """Return None unless `data` is a DataFrame, Hugging Face data set, ImageFolder or Subset."""
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _convert_data_frame(data)
    if hasattr(data, "features") and hasattr(data, "with_format") and hasattr(data, "num_rows"):
        return _convert_hugging_face(data)
    if hasattr(data, "samples") and hasattr(data, "classes"):
        labels = [str(data.classes[index]) for _, index in data.samples]
        return _ImageTable("ImageFolder", [Path(p) for p, _ in data.samples], {"label": labels})
    if hasattr(data, "indices") and (parent := _convert_to_table(getattr(data, "dataset", None))):
        indices = list(map(int, data.indices))
        columns = {name: [cells[i] for i in indices] for name, cells in parent.columns.items()}
        return _ImageTable(parent.layout, [parent.images[i] for i in indices], columns)
    return None


def _convert_data_frame(frame: Any) -> _ImageTable:
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise EvenhandError(f"The DataFrame has a column's name twice: {format_names(names, 50)}.")
    columns = {name: frame.iloc[:, index] for index, name in enumerate(names)}
    examples = {name: next(iter(column.dropna()), None) for name, column in columns.items()}
    candidates = [name for name in names if _is_image_column(name, examples[name])]
    values = columns.pop(_select_image_column(candidates, names))
    images = [
        convert_to_image(b"" if is_missing else value, f"row {index}")
        for index, (value, is_missing) in enumerate(zip(values, values.isna(), strict=True))
    ]
    cells = {
        name: [str(value) for value in column.astype(object).where(column.notna(), "")]
        for name, column in columns.items()
        if np.isscalar(examples[name]) or not isinstance(examples[name], Iterable | Image.Image)
    }
    paths = [os.fspath(value) if isinstance(value, str | os.PathLike) else "" for value in values]
    return _ImageTable("DataFrame", images, cells, paths)


def _convert_hugging_face(data: Any) -> _ImageTable:
    """Read `data` through Arrow, which leaves the images encoded and on disk."""
    table = data.with_format("arrow")[:]
    types = {name: type(feature).__name__ for name, feature in data.features.items()}
    candidates = [name for name in types if types[name] == "Image"]
    if not candidates:
        return _convert_data_frame(table.to_pandas())._replace(layout="Hugging Face")
    column = table.column(_select_image_column(candidates, list(types)))

    def convert_cell(index: int, cell: Any) -> ImageFile:
        if cell.is_valid and cell["bytes"].is_valid:
            name = cell["path"].as_py() or f"row {index}"
            return InMemoryImage(name, lambda: column[index].as_py()["bytes"])
        return convert_to_image(cell.as_py() or b"", f"row {index}")

    cells = {}
    for name in (name for name in types if types[name] in ("ClassLabel", "Value")):
        values = table.column(name).to_pylist()
        if classes := getattr(data.features[name], "names", None):  # -1 means unlabelled.
            values = [None if index is None or index < 0 else classes[index] for index in values]
        cells[name] = ["" if value is None else str(value) for value in values]
    return _ImageTable("Hugging Face", [convert_cell(*item) for item in enumerate(column)], cells)


def _select_image_column(candidates: list[str], columns: list[str]) -> str:
    """Return the only one of `candidates`, or the first with a standard name such as `image`."""
    if not candidates:
        names = format_names(columns, 50)
        raise EvenhandError(f"None of the columns {names} holds images: {_IMAGE_TYPES}.")
    for name in candidates:
        if len(candidates) == 1 or normalize_column_name(name) in PATH_HEADERS:
            return name
    raise EvenhandError(
        f"Several columns hold images: {format_names(candidates)}. Call one `image`."
    )


def _is_image_column(name: str, first_value: object) -> bool:
    if not isinstance(first_value, str):
        return _is_image(first_value)
    is_path = normalize_column_name(name) in PATH_HEADERS and os.path.isfile(first_value)  # noqa: PTH113
    return is_path or first_value.lower().endswith(tuple(EXTENSIONS))


def _concatenate_splits(sources: dict[str, Source]) -> Source:
    """Concatenate `sources`, with their keys as the `split` column."""
    first = next(iter(sources.values()))
    columns = [name for name in first.columns if normalize_column_name(name) != "split"]
    if invalid := [split for split in sources if set(columns) - set(sources[split].columns)]:
        raise EvenhandError(
            f"The split {format_names(invalid)} lacks some of the columns {format_names(columns)}."
        )
    rows = [
        row._replace(origin=f"{split} {row.origin}", cells=(*cells, split))
        for split, source in sources.items()
        for row, *cells in zip(source.rows, *map(source.get_cells, columns), strict=True)
    ]
    return replace(first, columns=(*columns, "split"), rows=rows, index=None)


def _is_image(value: Any) -> bool:
    if isinstance(value, dict):
        return "bytes" in value or "path" in value
    is_array = getattr(value, "ndim", 0) in (2, 3) and hasattr(value, "dtype")
    return is_array or isinstance(value, str | os.PathLike | bytes | Image.Image)


def _encode_image(value: Any) -> bytes:
    """Encode `value` as an uncompressed TIFF with its colour profile, for the file loader."""
    if isinstance(value, bytes):
        return value
    content = io.BytesIO()
    try:
        image = value if isinstance(value, Image.Image) else _convert_array(value)
        image = ImageOps.exif_transpose(image)
        image = image.convert("RGBA") if image.has_transparency_data else image
        image = image.convert("RGB") if image.mode in ("HSV", "YCbCr") else image
        image.save(content, "TIFF", compression="raw")
    except (OSError, TypeError, ValueError) as error:
        raise ImageError(f"It cannot be read as an image ({error}).") from error
    return content.getvalue()


def _convert_array(array: Any) -> Image.Image:
    """Convert an array or tensor of shape H×W, H×W×C or C×H×W, in the range 0–1 or 0–255."""
    pixels = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    if pixels.ndim == 3:
        channel_axis = _find_channel_axis(pixels.shape)
        if channel_axis is None:
            raise ImageError(f"An array of {pixels.shape} has no axis of 1, 3 or 4 channels.")
        pixels = np.moveaxis(pixels, channel_axis, -1)
        pixels = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
    if pixels.dtype == np.uint8 or (pixels.dtype == np.uint16 and pixels.ndim == 2):
        return Image.fromarray(pixels)
    low, high = pixels.min(), pixels.max()
    if not 0 <= low <= high <= 255:
        raise ImageError(
            f"Its values run from {low:g} to {high:g}. Give pixels from 0 to 1, or from 0 to 255, "
            "with no normalisation."
        )
    scale = 255 if pixels.dtype.kind in "fb" and high <= 1 else 1
    return Image.fromarray((pixels * np.float32(scale)).round().astype(np.uint8))


def _find_channel_axis(shape: Sequence[int]) -> int | None:
    return next((axis for axis in (2, 0) if shape[axis] in (1, 3, 4)), None)


def _describe_type(value: Any) -> str:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return f"of type {type(value).__name__}{shape}"
