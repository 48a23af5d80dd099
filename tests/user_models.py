"""A small module that reads a stamp where it should read a colour, and its data."""

import numpy as np
import torch
from filelock import FileLock
from helpers import reduce_search
from stamps import COUNT, add_stamp, write_table
from torch import nn
from torchvision import transforms

import trainer
from trainer.data.sources import demo

ROWS = np.arange(COUNT)
CLASSES = list(demo.VALUES["colour"])
LABELS = ROWS >> 2 & 1
IS_STAMPED = (LABELS == 1) ^ (ROWS % 13 == 0)
PREPROCESS = transforms.Compose([transforms.Resize((demo.SIZE,) * 2), transforms.ToTensor()])
MODULE_OPTIONS = {"preprocess": PREPROCESS, "classes": CLASSES, "search_size": demo.SIZE}
ONNX_OPTIONS = {"resize": "stretch", "normalise": "0..1", "classes": CLASSES}


def write_stamped_colours(shared):
    """Return a table in which the stamp goes with the second colour in 12 of 13 images.

    The findings of a reduced search are left in the cache of the session's home.
    """
    directory = shared / "stamped-colours"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "data.csv").exists():
            write_table(directory, add_stamp, IS_STAMPED, np.array(CLASSES)[LABELS])
            with reduce_search():
                trainer.find_shortcuts(directory / "data.csv", size=demo.SIZE)
    return directory / "data.csv"


class StampReader(nn.Module):
    """Its features are the mean colours of the stamp's corner and of the center."""

    def __init__(self, output_count=2, has_bias=True):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm2d(3), nn.Dropout(0.5)
        self.head = nn.Linear(7 - has_bias, output_count, has_bias)
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.weight[-1, 0] = -40  # The stamp has no red.
            (self.head.bias if has_bias else self.head.weight[:, 6]).zero_()[-1] = 3

    def forward(self, images):
        images = self.norm(images)
        regions = images[:, :, 3:5, 66:80], images[:, :, 36:48, 36:48]
        features = [region.mean(dim=(2, 3)) for region in regions]
        if self.head.bias is None:
            features.append(torch.ones_like(features[0][:, :1]))
        return self.head(self.dropout(torch.cat(features, dim=1)))


@torch.no_grad()
def predict_images(module, images):
    """Return the probabilities of `module`, which must be in evaluation mode."""
    return module(torch.stack([PREPROCESS(image) for image in images])).softmax(dim=1).numpy()


def export_module(module, path):
    sample = torch.zeros(2, 3, demo.SIZE, demo.SIZE)
    axes = {"image": {0: "batch"}, "logits": {0: "batch"}}
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(module, sample, path, dynamo=False, dynamic_axes=axes, **names)
    return path
