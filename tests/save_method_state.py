"""A script for torchrun, with the arguments TABLE OUTPUT_DIRECTORY COMMANDS_JSON.

Each rank trains two methods and saves their state dicts. Then it runs each `evenhand` command.
"""

import json
import sys
from pathlib import Path

import torch
from helpers import run_fit_stages

from trainer.cli import main
from trainer.models.config import TrainConfig
from trainer.utils import parallel


def train_methods(table):
    """Return the state dict of each trained method, by name."""
    # This network has no batch normalisation, whose statistics are per process on CPUs.
    config = TrainConfig(
        data=str(table),
        target="colour",
        biases=["background"],
        methods=["echoes", "group-dro"],
        network="timm/test_efficientnet_gn",
        pretrained=False,
        size=32,
        settings={"epochs": 3, "batch_size": 25, "t_error": 1, "group_step": 0.3, "bf16": 0},
    )
    return {name: run_fit_stages(config, name)[1].method.state_dict() for name in config.methods}


if __name__ == "__main__":
    table, output_directory, commands = sys.argv[1:]
    torch.save(train_methods(table), Path(output_directory, f"{parallel.get_rank()}.pt"))
    sys.exit(any(map(main, json.loads(commands))))
