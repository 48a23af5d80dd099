"""The shipped models' OOD flags: python -m benchmarks.ood_detection DATA_DIRECTORY"""

import argparse
from pathlib import Path

import pandas as pd

import trainer
from trainer.data.dataset import DataConfig
from trainer.data.loading import load_dataset
from trainer.metrics.intervals import compute_rate_interval

_PER_GROUP = 100


def print_flags(model: str, title: str, table: pd.DataFrame, *groupings: list[str]) -> None:
    """Print the flag rates by `groupings`, for the images in `table` that have a prediction."""
    records = pd.DataFrame(trainer.predict(f"{model}/vanilla", list(table["path"])))
    flags = records.reindex(columns=["unfamiliar"])["unfamiliar"].notna()
    table = table.assign(flagged=flags.to_numpy())[records["label"].notna().to_numpy()]
    subsets = [(", ".join(map(str, n)), rows) for by in groupings for n, rows in table.groupby(by)]
    for name, rows in [("all", table), *subsets]:
        low, high = compute_rate_interval(count := rows["flagged"].sum(), len(rows))
        print(f"| {model} | {title} | {name} | {count} of {len(rows)} | {low:.0%} to {high:.0%} |")


def load_image_table(
    source: Path, split: str | None, group_size: int = _PER_GROUP, **options: object
) -> pd.DataFrame:
    """Up to `group_size` images of each group, with a column per label."""
    data = load_dataset(DataConfig.model_validate({"data": str(source), **options}))
    data = data.split(split) if split else data
    pairs = zip((data.target, *data.biases), (data.labels, *data.bias_labels.T), strict=True)
    labels = {
        attribute.name: [attribute.names[index] for index in column] for attribute, column in pairs
    }
    return pd.DataFrame({"path": data.paths, **labels}).groupby(list(labels)).head(group_size)


def measure_cars(data: Path, scenes_directory: Path | None) -> None:
    faces = [*sorted(data.glob("utkface/*"))[::70], *sorted(data.glob("fairface/*.jpg"))]
    print_flags("cars", "Faces", pd.DataFrame({"path": faces}))
    print_flags("cars", "Car photos", load_image_table(data / "car-photos/test", None), ["label"])
    test_images = load_image_table(data / "cars", "test", group_size=25)
    print_flags("cars", "Test split", test_images, ["car", "scene", "object"])
    if scenes_directory:
        paths = sorted(scenes_directory.glob("*/*"))
        scenes = pd.DataFrame({"path": paths, "scene": [path.parent.name for path in paths]})
        print_flags("cars", "Scenes", scenes, ["scene"])


def measure_smiling(data: Path) -> None:
    utkface = load_image_table(data / "utkface", None, target="race", biases=["gender"])
    celeba = load_image_table(
        data / "celeba/smiling.csv", "test", target="Smiling", biases=["Male", "Young"]
    )
    print_flags("smiling", "Test split", celeba, ["Smiling", "Male", "Young"])
    print_flags("smiling", "UTKFace", utkface, ["race"], ["gender"])
    print_flags("smiling", "FairFace", pd.DataFrame({"path": sorted(data.glob("fairface/*.jpg"))}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--task", choices=("cars", "smiling"), help="by default, both")
    parser.add_argument("--scenes", type=Path, help="a directory with one subdirectory per scene")
    arguments = parser.parse_args()
    print("| Models | Images | Group | Flagged | 95% interval |\n|---|---|---|---|---|")
    if arguments.task != "smiling":
        measure_cars(arguments.data_directory, arguments.scenes)
    if arguments.task != "cars":
        measure_smiling(arguments.data_directory)
