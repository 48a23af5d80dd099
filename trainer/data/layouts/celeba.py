"""CelebA, in Kaggle's flat layout or in the official `Anno/`, `Eval/` and `Img/`.

CelebA is recognised by `list_attr_celeba.txt`, flat or in `Anno/`, or by Kaggle's `.csv`. It
defaults to face framing, the target `Smiling`, and the biases `Male` and `Young`.
"""

from pathlib import Path

from trainer.data.source import Row, Source
from trainer.data.sources.data_directory import DataDirectory
from trainer.utils import limits
from trainer.utils.errors import EvenhandError

CELEBA_TERMS = (
    "Trained on CelebA (Liu et al. 2015), labelled by its authors' annotators. CelebA and "
    "anything derived from it, this model included, are for non-commercial research only."
)
# The file suffix in each image directory, in order of preference.
_IMAGE_SUFFIXES = {"img_align_celeba": ".jpg", "img_align_celeba_png": ".png", "img_celeba": ".jpg"}


def read_directory(directory: DataDirectory) -> Source | None:
    """Read `directory` if it contains the attribute table `list_attr_celeba`."""
    official = [p for p in directory.subdirectories if p.name.lower() in ("anno", "eval", "img")]
    roots = [directory.path, *official]
    attribute_rows = _read_rows(directory, roots, "list_attr_celeba")
    if not attribute_rows:
        return None
    names = tuple(name for name in attribute_rows[0] if name != "image_id")
    extra_columns = {}
    for column, stem in (("split", "list_eval_partition"), ("identity", "identity_CelebA")):
        if rows := _read_rows(directory, roots, stem):
            extra_columns[column] = {row[0]: row[1] for row in rows}
    source = Source(
        "CelebA",
        (*names, *extra_columns),
        target="Smiling",
        biases=("Male", "Young"),
        framing="face",
        terms=CELEBA_TERMS,
    )
    image_directory = _find_image_directory(roots)
    for file, *signs in attribute_rows[1:]:
        if len(signs) != len(names):
            raise EvenhandError(f"CelebA's row {file} has {len(signs)} values, not {len(names)}.")
        values = ("0" if sign == "-1" else sign for sign in signs)
        cells = (*values, *(extra.get(file, "") for extra in extra_columns.values()))
        image_name = file.replace(".jpg", _IMAGE_SUFFIXES[image_directory.name])
        source.rows.append(Row(image_directory / image_name, file, cells))
    return source


def _read_rows(directory: DataDirectory, roots: list[Path], stem: str) -> list[list[str]]:
    """Return the multi-cell rows of the first `stem`.txt or `stem`.csv in `roots`, if any."""
    paths = (root / f"{stem}{suffix}" for root in roots for suffix in (".txt", ".csv"))
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        return []
    limits.check_limit(path.stat().st_size, limits.MAX_TABLE_BYTES, f"bytes in {path.name}")
    text = directory.check_path(path).read_text(encoding="utf-8-sig", errors="replace")
    return [row for row in map(str.split, text.replace(",", " ").splitlines()) if len(row) > 1]


def _find_image_directory(roots: list[Path]) -> Path:
    for path in (root / name for name in _IMAGE_SUFFIXES for root in roots):
        if path.is_dir():
            return path / path.name if (path / path.name).is_dir() else path
    raise EvenhandError("CelebA's images are missing. Unpack img_align_celeba.zip by its labels.")
