"""Drawn shapes, some of which have a planted stamp or blur."""

import numpy as np
import pandas as pd
from PIL import ImageDraw, ImageFilter

from trainer.data.sources import demo

COUNT = 260


def draw_shape(index):
    """Draw a disc for an even `index` and a square for an odd one. Backgrounds and colours vary."""
    attributes = [values[index >> bit & 1] for bit, values in enumerate(demo.VALUES.values())]
    return demo.draw_shape(*attributes, seed=70_000 + index)


def add_stamp(image):
    draw = ImageDraw.Draw(image)
    draw.rectangle((64, 2, 81, 19), fill="darkgreen")
    draw.text((70, 5), "R", fill="white")
    return image


def add_blur(image):
    return image.filter(ImageFilter.GaussianBlur(1.5))


def write_stamp_classes(directory):
    """Write a table whose label is the presence of the stamp, and return its path."""
    is_stamped = np.arange(COUNT) >> 3 & 1
    return write_table(directory, add_stamp, is_stamped, np.where(is_stamped, "stamped", "plain"))


def write_table(directory, transform, is_transformed, labels=None, **columns):
    """Write a shape per entry of `is_transformed`, and return the path of their CSV table."""
    directory.mkdir(exist_ok=True)
    rows = np.arange(len(is_transformed))
    paths = [str(directory / f"{row}.png") for row in rows]
    for row, path in enumerate(paths):
        image = draw_shape(row)
        (transform(image) if is_transformed[row] else image).save(path)
    labels = np.where(rows % 2, "square", "disc") if labels is None else labels
    splits = np.select([rows < 20, rows < 40], ["test", "val"], "train")
    frame = pd.DataFrame({"path": paths, "label": labels, "split": splits, **columns})
    frame.to_csv(directory / "data.csv", index=False)
    return directory / "data.csv"
