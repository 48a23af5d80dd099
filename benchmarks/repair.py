"""A last-layer repair against `find --model`, both with an empty cache."""

from collections.abc import Iterator
from pathlib import Path

import timm

from benchmarks.generated_tasks import IMAGE_SIZE, LOBE_COUNTS, TASKS, write_images
from benchmarks.measurement import Cost, Row, measure_evenhand, use_empty_home

_IMAGE_COUNT, _INPUT_SIZE = 800, 96


def measure_repair(data: Path) -> Iterator[Row]:
    """Time both commands on generated images with scratches. The weights do not affect the time."""
    costs: dict[str, Cost] = {}
    for command in ("find", "repair"):
        with use_empty_home() as home:
            table, model = home / "data.csv", home / "model"
            images = write_images(TASKS["scratches"], home / "images", _IMAGE_COUNT, seed=0)
            images[["path", "label"]].to_csv(table, index=False)
            network = timm.create_model("resnet18", num_classes=len(LOBE_COUNTS))
            timm.models.save_for_hf(network, model, {"label_names": [*LOBE_COUNTS]}, None, True)
            arguments = (
                (table, "--model", model)
                if command == "find"
                else (model, table, "--out", home / "out")
            )
            sizes = f"--size={_INPUT_SIZE}", f"--search-size={IMAGE_SIZE}"
            costs[command] = measure_evenhand(command, *arguments, *sizes)
    work = f"Repairing a ResNet-18 on {_IMAGE_COUNT} images, against `find --model`"
    yield Row(work, costs["find"], costs["repair"], within=2)
