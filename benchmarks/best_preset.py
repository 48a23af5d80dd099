"""The best preset's test figures: python -m benchmarks.best_preset DATA_DIRECTORY [TASK...]

With `--balanced` it measures a face task's ceiling instead: Active PD, on training images that
are as near balanced as the data allows. The validation and test images stay the task's own.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

import trainer
from scripts.ship_models import TASKS, format_cell

_PER_GROUP = 300


def make_balanced_table(table: Path, columns: list[str]) -> pd.DataFrame:
    """The table with other training images, of people who are not in its other splits."""
    directory = table.parent
    labels = pd.read_csv(directory / "list_attr_celeba.txt", sep=r"\s+", skiprows=1)[columns] > 0
    people = pd.read_csv(directory / "identity_CelebA.txt", sep=r"\s+", header=None, index_col=0)[1]
    held_out = pd.read_csv(table).query("split != 'train'")
    held_out_people = people[[Path(path).name for path in held_out["path"]]]
    pool = labels[~people[labels.index].isin(held_out_people)].astype(int)
    train = pool.sample(frac=1, random_state=0).groupby(columns).head(_PER_GROUP)
    rows = pd.concat(
        [train.assign(path="img_align_celeba/" + train.index, split="train"), held_out]
    )
    return rows.assign(path=[directory / path for path in rows["path"]])[
        ["path", *columns, "split"]
    ]


def measure_task(task: str, data_directory: Path, is_balanced: bool, **encoder: Any) -> str:
    method = "active-pd" if is_balanced else "echo-pd"
    options: dict[str, Any] = TASKS[task] | {"methods": [method]} | encoder
    data, cells = data_directory / options.pop("data"), []
    with tempfile.TemporaryDirectory() as temporary_directory:
        if is_balanced:
            table = make_balanced_table(data, [options["target"], *options["biases"]])
            table.to_csv(data := Path(temporary_directory, "balanced.csv"), index=False)
        for preset in ("stable", "best"):
            start_time = time.perf_counter()
            model = trainer.train(
                data, **options, preset=preset, out=Path(temporary_directory, preset)
            )[method]
            cells.append(format_cell([model]))
    smallest = model.card.train_counts.min()
    facts = f"{model.card.is_fine_tuned} | {smallest} | {time.perf_counter() - start_time:.0f}"
    return f"| {task} | {' | '.join(cells)} | {facts} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--balanced", action="store_true")
    parser.add_argument("--backbone")
    parser.add_argument("--size", type=int)
    arguments = parser.parse_args()
    encoder = {"backbone": arguments.backbone, "size": arguments.size}
    print("| | Fast | Best | Fine-tuned | Smallest training group | Seconds |\n" + "|---" * 6 + "|")
    for name in arguments.tasks or [
        t for t in TASKS if "target" in TASKS[t] or not arguments.balanced
    ]:
        print(
            measure_task(name, arguments.data_directory.resolve(), arguments.balanced, **encoder),
            flush=True,
        )
