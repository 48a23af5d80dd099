"""The cost of needless debiasing: python -m benchmarks.no_harm DATA_DIRECTORY"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import trainer
from scripts.ship_models import SEEDS, format_cell

METHODS = ("vanilla", "echoes", "echo-pd", "active-pd")
_NOISE_FRACTION = 0.1


def make_cases(celeba: Path) -> dict[str, pd.DataFrame]:
    """Each table has `path`, the target, its biases and `split`."""
    tables = {n: pd.read_csv(celeba / f"{n}.csv") for n in ("blond", "smiling", "attractive")}
    attributes = pd.read_csv(celeba / "list_attr_celeba.txt", sep=r"\s+", skiprows=1).clip(lower=0)
    natural = tables["blond"][["path", "split"]]
    natural = natural.join(
        attributes[["Smiling", "Male"]], on=natural["path"].str.split("/").str[1]
    )
    train = natural[natural["split"] == "train"].groupby(["Smiling", "Male"])
    balanced = pd.concat([train.head(train.size().min()), natural[natural["split"] != "train"]])
    balanced = balanced[["path", "Smiling", "Male", "split"]]
    return {
        "No shortcut": balanced,
        "No shortcut, 10% wrong labels": add_label_noise(balanced),
        "No shortcut, an easy class, 10% wrong labels": add_label_noise(
            balanced[["path", "Male", "Smiling", "split"]]
        ),
        "Smiling, 10% wrong labels": add_label_noise(tables["smiling"]),
        "Attractive as it comes, by Male": tables["attractive"].drop(columns="Young"),
        "The same, by Male and Young": tables["attractive"],
    }


def add_label_noise(table: pd.DataFrame) -> pd.DataFrame:
    is_flipped = np.random.default_rng(0).random(len(table)) < _NOISE_FRACTION
    target = table.columns[1]
    return table.assign(**{target: table[target] ^ (is_flipped & (table["split"] != "test"))})


def main(data_directory: Path) -> None:
    print(f"| | {' | '.join(METHODS)} | Shortcuts found |\n|---|---|---|---|---|---|")
    celeba = data_directory.resolve() / "celeba"
    for name, table in make_cases(celeba).items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            file, (_, target, *biases, _) = Path(temporary_directory, "table.csv"), table.columns
            table.assign(path=[celeba / path for path in table["path"]]).to_csv(file, index=False)
            options = {"target": target, "biases": biases, "methods": METHODS, "framing": "face"}
            runs = [
                trainer.train(file, **options, seed=s, out=f"{temporary_directory}/{s}")
                for s in SEEDS
            ]
        cells = [format_cell([run[method] for run in runs]) for method in METHODS]
        shortcut_counts = {len(run["echo-pd"].card.mitigated_shortcuts) for run in runs}
        print(
            f"| {name} | {' | '.join(cells)} | {', '.join(map(str, shortcut_counts))} |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    main(parser.parse_args().data_directory)
