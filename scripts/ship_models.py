"""Train the shipped models: python scripts/ship_models.py DATA_DIRECTORY

It trains three seeds of each, copies seed 0 to exported_models/, and prints the results table.
With `--preset accurate` it only prints. With no DATA_DIRECTORY, it trains nothing and only
applies FINDING_NAMES to the shipped models. docs/results.md describes DATA_DIRECTORY.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import trainer
from trainer.data.layouts import CELEBA_TERMS
from trainer.methods.registry import DEFAULT_METHODS
from trainer.models import annotations
from trainer.models.model import CLASSIFIERS_FILE, GROUPS_FILE, TRAINING_INDEX_FILE, Model
from trainer.utils import files, paths
from trainer.utils.progress import TerminalProgress

SEEDS = (0, 1, 2)
CAR_TERMS = (
    "Trained on composites of Stanford Cars (Krause et al. 2013), Intel Image Classification "
    "scenes, Weizmann Horses and Road Sign Detection (Make ML). For non-commercial research only. "
    "They follow UrbanCars' recipe with other photographs, and are not UrbanCars."
)


def make_face_task(task: str, target: str, *biases: str) -> dict[str, Any]:
    options: dict[str, Any] = {
        "target": target,
        "biases": biases,
        "framing": "face",
        "terms": CELEBA_TERMS,
    }
    if "Young" in biases:  # Only the vocabulary finds age, as an unclear second finding.
        options |= {"words": True, "accepted": [2]}
    return {"data": f"celeba/{task}.csv", **options}


TASKS = {
    "smiling": make_face_task("smiling", "Smiling", "Male", "Young"),
    "narrow-eyes": make_face_task("narrow-eyes", "Narrow_Eyes", "Male", "Young"),
    "arched-eyebrows": make_face_task("arched-eyebrows", "Arched_Eyebrows", "Male", "Young"),
    "blond": make_face_task("blond", "Blond_Hair", "Male"),
    "cars": {"data": "cars", "terms": CAR_TERMS},
}
# By a finding's default name: its shipped name, and the shipped name of each of its values.
FINDING_NAMES = {
    "Mark at the right": ("Object beside the car", {"without": "a road sign", "with": "a horse"}),
    "Apparent age": (
        "Apparent age",
        {"a girl": "younger", "an elderly person": "older", "a wrinkled face": "older"},
    ),
}


def train_seeds(
    task: str, data_directory: Path, output_directory: Path, preset: str
) -> list[dict[str, Model]]:
    """Train `task` once per seed, each in a subdirectory of `output_directory`."""
    options: dict[str, Any] = {**TASKS[task], "data": data_directory / TASKS[task]["data"]}
    options |= {"name": task, "preset": preset, "progress": TerminalProgress()}
    return [trainer.train(**options, seed=seed, out=output_directory / str(seed)) for seed in SEEDS]


def ship_task(task: str, data_directory: Path, models_directory: Path) -> None:
    """Replace the shipped models of `task` with those in `models_directory`."""
    trainer.name_shortcuts(models_directory, data_directory / TASKS[task]["data"])
    destination = paths.SHIPPED_MODELS / task
    for directory in files.list_visible_directories(destination):  # Keeps task.json and the sample.
        files.delete_directory(directory)
    # The labels and the perceptual hashes may not be redistributed. Only the test scores ship.
    # The findings' classifiers stay behind too, since they would predict gender and age.
    private_files = GROUPS_FILE.format("*"), TRAINING_INDEX_FILE, CLASSIFIERS_FILE
    ignore = shutil.ignore_patterns("*-train.npz", "*-val.npz", "*-edited.npz", *private_files)
    shutil.copytree(models_directory, destination, ignore=ignore, dirs_exist_ok=True)
    name_findings(destination)


def name_findings(task_directory: Path) -> None:
    """Write FINDING_NAMES to the annotations of each model in `task_directory`."""
    for directory in files.list_visible_directories(task_directory):
        search, path = Model(directory).card.search, directory / annotations.FILE
        if search is None:
            continue
        # `read_annotations` would prefer the notes in this machine's home directory.
        stored = annotations.ModelAnnotations.model_validate_json(path.read_bytes())
        for shortcut in (item for item in search.shortcuts if item.name in FINDING_NAMES):
            name, value_names = FINDING_NAMES[shortcut.name]
            stored.shortcuts[shortcut.key] = annotations.ShortcutAnnotation(
                name=name, sides=[value_names[value] for value in shortcut.side_names]
            )
        path.write_text(stored.model_dump_json(indent=1), encoding="utf-8")


def format_cell(models: list[Model]) -> str:
    """Return the mean worst-group accuracy of `models`, and their average-group one in brackets."""
    worst = mean(model.card.metrics.worst_group_accuracy or 0 for model in models)
    average = mean(model.card.metrics.average_group_accuracy or 0 for model in models)
    return f"{100 * worst:.1f} ({100 * average:.1f})"


def main(data_directory: Path | None, preset: str) -> None:
    if data_directory is None:
        for task in TASKS:
            name_findings(paths.SHIPPED_MODELS / task)
        return
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        results = [train_seeds(task, data_directory, root / task, preset) for task in TASKS]
        if preset == "stable":
            for task in TASKS:
                ship_task(task, data_directory, root / task / "0")
    print("| | " + " | ".join(TASKS) + " |\n" + "|---" * (len(TASKS) + 1) + "|")
    for method in DEFAULT_METHODS:
        cells = [format_cell([run[method] for run in runs]) for runs in results]
        print(f"| `{method}` | " + " | ".join(cells) + " |")
    if preset == "stable":
        for method in DEFAULT_METHODS:
            metrics = trainer.evaluate(f"cars/{method}", data_directory / "car-photos")
            print(f"cars/{method} on {metrics.count} plain photos: {metrics.accuracy:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, nargs="?")
    parser.add_argument("--preset", choices=("stable", "accurate"), default="stable")
    main(**vars(parser.parse_args()))
