"""How often the face finder misses, by group: python -m benchmarks.face_detection DATA_DIRECTORY"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import skimage.data
from PIL import Image

from scripts import fit_face_probe
from trainer.encoders.faces import find_faces
from trainer.encoders.frames import Frame
from trainer.metrics.intervals import compute_rate_interval

_FOLDS = 4
_PER_GROUP = 100


def is_missed(frames: list[Frame], face: Frame) -> bool:
    """Return whether none of `frames` has about the position and size of `face`."""
    moves = [np.abs(face.compute_offset(frame)[:3]) for frame in frames]
    return not any((move < (0.2, 0.2, 0.4)).all() for move in moves)


def measure_fairface(directory: Path) -> pd.DataFrame:
    """The probe is fitted on these faces, so each is judged by a probe fitted without it."""
    table = pd.read_csv(directory / "labels.csv")
    paths = [directory / name for name in table["path"]]
    views = fit_face_probe.embed_training_views(paths)
    for fold in range(_FOLDS):
        is_held_out = np.arange(len(paths)) % _FOLDS == fold
        others = views._replace(
            faces=views.faces[~is_held_out],
            moves=views.moves[~is_held_out],
            parts=views.parts[~is_held_out],
        )
        probe = fit_face_probe.fit(others)
        for row in np.flatnonzero(is_held_out):
            image = Image.open(paths[row])
            face = Frame(*(image.width * value for value in fit_face_probe.FACE[:3]))
            table.loc[row, "missed"] = float(is_missed(find_faces(image, probe), face))
    over_50 = table["age"].str.extract(r"(\d+)")[0].astype(int) >= 50
    return table.assign(group=table["gender"] + np.where(over_50, ", 50 and over", ", under 50"))


def measure_celeba(directory: Path) -> pd.DataFrame:
    """Each face is put off centre and tilted in a scene, so that it has to be searched for."""
    table = pd.read_csv(directory / "smiling.csv").query("split == 'test'")
    table = table.groupby(["Male", "Young"]).sample(_PER_GROUP, random_state=0)
    random, scene = (
        np.random.default_rng(0),
        Image.fromarray(skimage.data.rocket()).resize((800, 600)),
    )
    missed = []
    for name in table["path"]:
        left, top, tilt = random.integers((150, 100, -20), (470, 280, 21)).tolist()
        image = scene.copy()
        image.paste(Image.open(directory / name), (left, top))
        face = Frame(left + 89, top + 118, 160)
        missed.append(is_missed(find_faces(image.rotate(tilt, center=face[:2])), face))
    names = np.where(table["Male"], "Male", "Female") + np.where(
        table["Young"], ", young", ", older"
    )
    return table.assign(group=names, missed=missed)


def print_misses(title: str, table: pd.DataFrame) -> None:
    for group, rows in table.groupby("group"):
        missed = rows["missed"].sum()
        low, high = compute_rate_interval(missed, len(rows))
        print(f"| {title} | {group} | {missed:.0f} of {len(rows)} | {low:.0%} to {high:.0%} |")


def main(data: Path) -> None:
    print("| Images | Group | Missed | 95% interval |\n|---|---|---|---|")
    print_misses("FairFace", measure_fairface(data / "fairface"))
    print_misses("CelebA in a scene", measure_celeba(data / "celeba"))
    for title, pattern, step in (
        ("CelebA crops", "celeba/img_align_celeba/*", 16),
        ("UTKFace crops", "utkface/*", 18),
        ("Car composites", "cars/*/test/*/*", 5),
        ("Car photos", "car-photos/test/*/*", 1),
    ):
        paths = sorted(data.glob(pattern))[::step]
        face_count = sum(bool(find_faces(Image.open(path).convert("RGB"))) for path in paths)
        print(f"{title}: a face was found in {face_count} of {len(paths)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    main(parser.parse_args().data_directory)
