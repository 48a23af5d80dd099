"""Every method trains a small convolutional network on images that have a known shortcut."""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from trainer.methods import registry
from trainer.models.config import TrainConfig
from trainer.shortcuts import search
from trainer.shortcuts.detectors import SearchData
from trainer.training import plan
from trainer.training.base import Trainer
from trainer.training.distributed import ShardedEncoder, fork_rng
from trainer.training.selection import train_and_select
from trainer.utils.progress import SILENT

SETTINGS = {"epochs": 12, "batch_size": 128, "learning_rate": 0.05, "weight_decay": 0.01}
# AFR upweights its first fit's errors, so that fit must stop while it still relies on the shortcut.
METHOD_SETTINGS = {"afr": {"epochs": 8, "learning_rate": 0.01}}
WIDTH = 8


def make_split(image_count, aligned_fraction, seed):
    """Return 2×2 images whose red channel weakly shows the class, and green strongly the bias.

    The class means are 3 standard deviations apart, so red alone gives an accuracy of Φ(1.5) = 93%.
    """
    random = np.random.default_rng(seed)
    labels = np.arange(image_count) % 2
    biases = labels ^ (np.arange(image_count) >= aligned_fraction * image_count)
    means = np.column_stack([15 * (2 * labels - 1), 80 * (2 * biases - 1), 0 * labels])
    pixels = 128 + means[:, None, None] + random.normal(0, 20, (image_count, 2, 2, 3))
    return SimpleNamespace(
        images=torch.from_numpy(pixels.clip(0, 255).astype(np.uint8)),
        labels=labels,
        bias_labels=biases[:, None],
        group_shape=(2, 2),
    )


class SmallNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, WIDTH, 2), nn.BatchNorm2d(WIDTH), nn.Flatten())

    def forward(self, images):
        return self.layers(images.permute(0, 3, 1, 2) / 64 - 2)


class ArrayTrainer(Trainer):
    """Full mode on arrays. The search runs on the pixels in place of embeddings."""

    def __init__(self):
        splits = {"train": (1024, 0.95, 0), "val": (400, 0.5, 1), "test": (2000, 0.5, 2)}
        splits = {name: make_split(*values) for name, values in splits.items()}
        super().__init__({name: split.images for name, split in splits.items()}, splits, SILENT)

    def find_shortcuts(self):
        pixels = np.concatenate([split.images.flatten(1) for split in self.splits.values()])
        labels = np.concatenate([split.labels for split in self.splits.values()])
        sizes = {name: len(split.labels) for name, split in self.splits.items()}
        return search.search_shortcuts(
            SearchData(pixels.astype(np.float32) / 16 - 8, labels, sizes, None)
        )

    def use_device(self):
        return nullcontext()

    def create_encoder(self, settings):
        return ShardedEncoder(SmallNetwork()), WIDTH


@cache
def train_network(method):
    """Return the network that `method` trains, and its aligned and conflicting test accuracies."""
    settings = SETTINGS | METHOD_SETTINGS.get(method, {})
    if "first_epochs" in registry.get_about(method).knobs:
        settings["first_epochs"] = 3
    config = TrainConfig(
        data="demo", methods=[method], mode="full", pretrained=False, settings=settings
    )
    trainer = ArrayTrainer()
    findings = trainer.find_shortcuts() if plan.mitigates_findings(config, method) else None
    network = train_and_select(trainer, config, method, findings).method.network
    accuracies = trainer.samples["test"].compute_group_accuracies(network)
    return network, accuracies[[0, 3]].mean().item(), accuracies[[1, 2]].mean().item()


@pytest.mark.parametrize("method", registry.list_methods())
def test_every_method_trains_the_encoder_and_learns_the_class(method):
    network, aligned_accuracy, conflicting_accuracy = train_network(method)
    # Chance gives 0.5 on the balanced test split, and so does the shortcut alone.
    assert (aligned_accuracy + conflicting_accuracy) / 2 > 0.68
    with fork_rng(0):
        untrained = SmallNetwork()
    assert not torch.equal(next(network.encoder.parameters()), next(untrained.parameters()))


# DebiAN at most doubles a sample's weight, which cannot offset a skew of 19 to 1.
@pytest.mark.parametrize("method", sorted({*registry.list_methods()} - {"vanilla", "debian"}))
def test_every_debiasing_method_beats_vanilla_on_conflicting_images(method):
    *_, vanilla_accuracy = train_network("vanilla")
    *_, accuracy = train_network(method)
    assert accuracy > vanilla_accuracy + 0.1
