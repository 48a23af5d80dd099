"""UTKFace, whose files are named AGE_GENDER_RACE_DATE.

UTKFace is recognised by names like `AGE_GENDER_RACE_DATE`. It defaults to 126 px, the target `age`,
cut at 35 and 55, and the bias `gender`. It also has the column `race`.
"""

import re

from trainer.data.imaging.image_io import is_image_file
from trainer.data.source import Row, SkippedFile, Source
from trainer.data.sources.data_directory import DataDirectory

_FILE_NAME = re.compile(r"(\d{1,3})_([01])_([0-4])_\d{15,}\D")
_RACES = {"0": "White", "1": "Black", "2": "Asian", "3": "Indian", "4": "Other"}


def read_directory(directory: DataDirectory) -> Source | None:
    """Read `directory` if more than half of its file names match the UTKFace pattern."""
    # Kaggle's copy has the full set in UTKFace/, next to partial copies of it.
    full_set = directory.path / "UTKFace"
    paths = (directory.get_subdirectory(full_set) if full_set.is_dir() else directory).children
    if 2 * sum(bool(_FILE_NAME.match(path.name)) for path in paths) <= len(paths):
        return None
    source = Source(
        "UTKFace",
        ("age", "gender", "race"),
        target="age",
        biases=("gender",),
        bins={"age": (35, 55)},
        value_names={"gender": {"0": "Male", "1": "Female"}, "race": _RACES},
        # No face framing: the faces are already aligned, and cropped more tightly.
        size=126,
        terms="Trained on UTKFace (Zhang et al. 2017), which is for non-commercial research only.",
    )
    for path in paths:
        if not is_image_file(path):
            source.skipped.append(SkippedFile(directory.get_file(path).origin, "Not an image."))
        elif match := _FILE_NAME.match(path.name):
            source.rows.append(Row(path, path.name, match.groups()))
        else:
            source.skipped.append(SkippedFile(path.name, "Its name is not AGE_GENDER_RACE_DATE."))
    return source
