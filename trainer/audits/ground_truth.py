"""Mapping the classes and bias values of a data set to those of a model."""

from collections.abc import Sequence

import numpy as np

from trainer.data.tables.attributes import find_value_index, normalize_value
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names


def order_classes(target: Attribute, class_names: Sequence[str]) -> Attribute:
    """Return `target` in the order of `class_names`, which may add classes that the data lacks."""
    if not class_names:
        return target
    pairs = [(name, find_value_index(target, name)) for name in class_names]
    keys = {normalize_value(name) if index == UNKNOWN else index for name, index in pairs}
    if len(keys) < len(pairs):
        raise EvenhandError("The list of classes names one of them twice.")
    if missing := [value for index, value in enumerate(target.values) if index not in keys]:
        raise EvenhandError(f"The data has class {format_names(missing)}, which the list lacks.")
    return Attribute(
        name=target.name,
        values=tuple(name if index == UNKNOWN else target.values[index] for name, index in pairs),
        names=tuple(name if index == UNKNOWN else target.names[index] for name, index in pairs),
    )


def has_evident_order(target: Attribute) -> bool:
    """Whether `target` is no and yes, or 0, 1, 2… in an order that sorting as text preserves.

    torchvision's ImageFolder sorts classes as text, which puts 10 before 2.
    """
    values = list(target.values)
    is_sequential = all(find_value_index(target, str(i)) == i for i in range(len(values)))
    return is_sequential and values == sorted(values)


def map_codes(codes: np.ndarray, in_data: Attribute, in_model: Attribute) -> np.ndarray:
    """Convert `codes` from indices into `in_data.values` to indices into `in_model.values`."""
    mapping = np.array([*(find_value_index(in_model, value) for value in in_data.values), UNKNOWN])
    present = np.unique(codes[codes != UNKNOWN])
    if unknown := [in_data.values[code] for code in present if mapping[code] == UNKNOWN]:
        raise EvenhandError(
            f"{in_data.name!r} has the value {format_names(unknown)}, which the model does not "
            f"know. It knows {format_names(in_model.values)}."
        )
    return mapping[codes]
