import csv
import io
import itertools
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import trainer
from trainer.cli import main
from trainer.data.dataset import DataConfig
from trainer.data.loading import load_dataset
from trainer.data.sources import demo
from trainer.shortcuts.config import SearchConfig
from trainer.shortcuts.detectors import SearchData
from trainer.training.pipeline import Pipeline
from trainer.training.plan import depends_on_search
from trainer.utils.progress import SILENT

PORTRAIT_PATH = Path(trainer.__file__).parent / "models" / "sample_portrait.jpg"
QUICK = {"size": 56, "settings": {"epochs": 2, "steps_per_epoch": 30}}
QUICK_FLAGS = ["--size", "56", "--set", "epochs=2", "--set", "steps_per_epoch=30"]
SHAPE_FLAGS = ["--target", "shape", "--bias", "background", "--bias", "colour"]


@contextmanager
def reduce_search():
    """Make a search encode fewer counterfactuals, and skip the subject-free accuracies.

    The findings are cached by their data alone, so use this for a data set's first search always,
    or never.
    """
    config = SearchConfig(trial_pair_count=12, max_pairs_per_finding=40)
    with (
        mock.patch("trainer.training.search.SearchData", partial(SearchData, config=config)),
        mock.patch("trainer.shortcuts.search.measure_subject_free_accuracies", return_value=[]),
    ):
        yield


def write_shapes(directory, scale=1):
    """96 training images with two shortcuts, and 2 val and 4 test images a group."""
    (directory / "images").mkdir(parents=True)
    rows = [("path", *demo.VALUES, "split")]
    for group in itertools.product(range(2), repeat=3):
        cells = [values[index] for values, index in zip(demo.VALUES.values(), group, strict=True)]
        train = (2, 7, 32)[sum(value == group[0] for value in group[1:])] * scale
        for split in ["train"] * train + ["val"] * 2 + ["test"] * 4:
            name = f"images/{len(rows)}.png"
            demo.draw_shape(*cells, seed=50_000 + len(rows)).save(directory / name)
            rows.append((name, *cells, split))
    return write_csv(directory / "shapes.csv", rows)


def write_demo_table(directory, change):
    """The demo as a table, with each row's cells changed. `change` drops a row by giving None."""
    rows = [(row.path, change(*row.cells)) for row in demo.read_source(SILENT).rows]
    table = [(path, *cells) for path, cells in rows if cells]
    return write_csv(directory / "demo.csv", [("path", *demo.VALUES, "split"), *table])


def copy_models(models, directory):
    """Models that a test may change."""
    return {
        name: trainer.load_model(shutil.copytree(model.folder, directory / "copied" / name))
        for name, model in models.items()
    }


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def write_noise(path, seed):
    """A tiny image that differs from that of every other seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(pixels).save(path, "PNG")
    return path


def load_test_dataset(source, **options):
    return load_dataset(DataConfig(data=str(source), **options))


def run_fit_stages(config, method):
    """Run the stages up to selection for `method`. Return the trainer and the selection."""
    from trainer.training.selection import train_and_select  # It imports torch.

    pipeline = Pipeline(SILENT)
    resolved = pipeline.resolve_configs(config)[method]
    model_trainer = pipeline.create_trainer(config, resolved)
    findings = pipeline.search_shortcuts(config, resolved) if depends_on_search(resolved) else None
    return model_trainer, train_and_select(model_trainer, config, method, findings)


def encode_image(image, format="PNG", **options):
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def load_portrait():
    return Image.open(PORTRAIT_PATH).convert("RGB")


def draw_two_faces():
    """The astronaut, and to her right a smaller copy."""
    image = Image.new("RGB", (900, 512), "grey")
    image.paste(load_portrait())
    image.paste(load_portrait().resize((330, 330)), (550, 100))
    return image


def make_command(*arguments):
    return [sys.executable, "-m", "trainer", *map(str, arguments)]


def run_evenhand(*arguments, **options):
    return subprocess.run(make_command(*arguments), capture_output=True, text=True, **options)


def run_cli(*arguments):
    """As `run_evenhand`, but in this process, which avoids the seconds that imports take."""
    arguments = [str(argument) for argument in arguments]
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        try:
            exit_code = main(arguments)
        except SystemExit as error:  # Raised by argparse.
            exit_code = error.code
    return subprocess.CompletedProcess(arguments, exit_code, stdout.getvalue(), stderr.getvalue())


def wait_until(condition, seconds=420):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.05)
    return result
