"""Checking and repairing an ONNX model by command, in Python and in the browser.

Each interface starts with only the images' embeddings cached. The Python calls run in this process.
"""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from playwright.sync_api import Locator, Page

import trainer
from benchmarks import dashboard
from benchmarks.generated_tasks import IMAGE_SIZE, LOBE_COUNTS, TASKS, write_images
from benchmarks.measurement import Cost, Row, measure_call, measure_evenhand, use_empty_home

_IMAGE_COUNTS = (400, 4000)
_INPUT_SIZE, _STEP_COUNT, _BATCH_SIZE = 64, 60, 32
_CLASSES = [*LOBE_COUNTS]
_INPUT_FORMAT = {"resize": "stretch", "normalise": "0..1"}


def measure_interfaces(data: Path) -> Iterator[Row]:
    costs: dict[str, list[Cost]] = {}
    measures = {
        "as a command": _measure_commands,
        "in Python": _measure_calls,
        "in the browser": _measure_audit_page,
    }
    with tempfile.TemporaryDirectory() as directory, use_empty_home() as filled_home:
        table, model = Path(directory, "data.csv"), Path(directory, "model.onnx")
        task = TASKS["background-always"]._replace(skew=0.95)
        images = write_images(task, Path(directory, "images"), _IMAGE_COUNTS[-1], seed=2)
        _write_biased_model(images[: _IMAGE_COUNTS[0]], model)
        for count in _IMAGE_COUNTS:
            images[["path", "label"]][:count].to_csv(table, index=False)
            out = Path(directory, str(count))
            trainer.train(table, size=IMAGE_SIZE, methods=["lff"], out=out)  # It runs no search.
            for interface, measure in measures.items():
                with use_empty_home() as home:
                    shutil.copytree(filled_home / "cache", home / "cache")
                    for name, cost in measure(model, table, home / "repaired.onnx").items():
                        costs.setdefault(f"{name}, {interface}", []).append(cost)
    yield from (Row(work, small, large) for work, (small, large) in sorted(costs.items()))


def _write_biased_model(images: pd.DataFrame, path: Path) -> None:
    """Train a ResNet-18 on `images` for long enough to learn their shortcut, and export it."""
    torch.manual_seed(0)
    pixels = np.stack([Image.open(file).resize((_INPUT_SIZE,) * 2) for file in images["path"]])
    inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    labels = torch.tensor([_CLASSES.index(label) for label in images["label"]])
    network = timm.create_model("resnet18", num_classes=len(_CLASSES))
    optimiser = torch.optim.Adam(network.parameters())
    for rows in torch.randint(len(labels), (_STEP_COUNT, _BATCH_SIZE)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
        optimiser.step()
    options = {"dynamic_shapes": [{0: "batch"}], "external_data": False, "verbose": False}
    torch.onnx.export(network.eval(), (inputs[:2],), path, **options)


def _measure_commands(model: Path, table: Path, repaired: Path) -> dict[str, Cost]:
    flags = ["--classes", *_CLASSES, *(f"--{key}={value}" for key, value in _INPUT_FORMAT.items())]
    search_flags = [*flags, f"--search-size={IMAGE_SIZE}"]
    return {
        "`find --model`": measure_evenhand("find", table, "--model", model, *search_flags),
        "`repair`": measure_evenhand("repair", model, table, "--out", repaired, *search_flags),
        "`stress`": measure_evenhand("stress", model, table, *search_flags),
        "`diff`": measure_evenhand("diff", model, model, table, *search_flags),
    }


def _measure_calls(model: Path, table: Path, repaired: Path) -> dict[str, Cost]:
    options = {"classes": _CLASSES, "search_size": IMAGE_SIZE, **_INPUT_FORMAT}
    calls: dict[str, Callable[..., object]] = {
        "`find --model`": partial(trainer.find_shortcuts, table, model=model),
        "`repair`": partial(trainer.repair_model, model, table, out=repaired),
        "`stress`": partial(trainer.stress, model, table),
        "`diff`": partial(trainer.compare_models, model, model, table),
    }
    return {name: measure_call(partial(call, **options)) for name, call in calls.items()}


def _measure_audit_page(model: Path, table: Path, repaired: Path) -> dict[str, Cost]:
    """Time each job from the click to its result. The page has no `diff`."""
    with dashboard.launch_chromium() as browser, dashboard.start_server() as (url, _):
        page = dashboard.open_page(browser, f"{url}/audit", "Check a model")
        main = page.get_by_test_id("stMain")
        _fill_form(page, main, model, table)

        def measure_job(label: str) -> Cost:
            start_time = time.perf_counter()
            main.get_by_role("button", name=label, exact=True).click()
            main.get_by_text("This goes on if you leave the page").wait_for()
            main.get_by_text("This goes on if you leave the page").wait_for(state="detached")
            main.get_by_role("button", name="Download report").wait_for()
            return Cost(time.perf_counter() - start_time)

        costs = {"`find --model`": measure_job("Audit")}
        costs["`repair`"] = measure_job("Repair the model")
        dashboard.measure_rerun(page, main.get_by_text("Check a model").click)
        dashboard.measure_rerun(page, main.get_by_text("Which edits flip its answers?").click)
        return costs | {"`stress`": measure_job("Audit")}


def _fill_form(page: Page, main: Locator, model: Path, table: Path) -> None:
    def select_option(label: str, option: str) -> None:
        main.get_by_role("combobox", name=label).click()
        page.get_by_role("option", name=option).click()

    def enter_text(label: str, text: object) -> None:
        main.get_by_label(label).last.fill(str(text))
        main.get_by_label(label).last.blur()

    actions: list[Callable[[], object]] = [
        partial(main.locator("input[type=file]").first.set_input_files, model),
        partial(select_option, "Resize by", _INPUT_FORMAT["resize"]),
        partial(select_option, "Scale pixels as", _INPUT_FORMAT["normalise"]),
        partial(enter_text, "Classes in the order", "\n".join(_CLASSES)),
        partial(select_option, "Data", "A path on this machine"),
        partial(enter_text, "Table, directory or zip", table),
        partial(enter_text, "Image size for the search", IMAGE_SIZE),
    ]
    for action in actions:
        dashboard.measure_rerun(page, action)  # It waits for the rerun to end.
