"""Epochs of the Echoes paper's recipe as a plain loop: TABLE. Prints the last one's seconds."""

import sys
import time

import pandas as pd
import torch
from torch.nn.functional import cross_entropy
from torchvision.models import resnet18
from torchvision.transforms import v2

from benchmarks.baselines.image_dataset import ImageDataset

EPOCHS = 2


def measure_epoch(file: str) -> float:
    table = pd.read_csv(file).query("split == 'train'")
    labels = torch.tensor(pd.factorize(table["label"])[0])
    steps = [v2.Resize((224, 224)), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3)]
    images = ImageDataset(table["path"].tolist(), v2.Compose(steps))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    biased, target = (resnet18(num_classes=2).to(device) for _ in range(2))
    optimiser = torch.optim.Adam([*biased.parameters(), *target.parameters()], 3e-4)
    weights = torch.ones(len(labels))
    for _ in range(EPOCHS):
        start_time = time.perf_counter()
        biased.train()
        for batch, rows in images.make_loader(256, shuffle=True):
            optimiser.zero_grad()
            for model, weight in ((biased, weights[rows]), (target, weights.min() / weights[rows])):
                losses = cross_entropy(
                    model(batch.to(device)).cpu(), labels[rows], reduction="none"
                )
                (weight * losses).mean().backward()
            optimiser.step()
        biased.eval()
        with torch.inference_mode():
            logits = torch.cat(
                [biased(batch.to(device)).cpu() for batch, _ in images.make_loader(256)]
            )
        weights[logits.argmax(dim=1) != labels] *= 0.5
    return time.perf_counter() - start_time


if __name__ == "__main__":
    print(measure_epoch(sys.argv[1]))
