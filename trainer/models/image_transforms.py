"""Applying the stress test's transforms to a single image."""

import numpy as np
from PIL import Image

from trainer.encoders.preprocessing import Preprocessing, pad_to_square
from trainer.models.collection import ModelCollection
from trainer.models.gallery import Gallery
from trainer.models.model import Model
from trainer.shortcuts.interventions import (
    Intervention,
    make_calibrated_intervention,
    make_finding_intervention,
    make_transform_intervention,
)
from trainer.shortcuts.transforms import TRANSFORMS
from trainer.shortcuts.value_transforms import DonorSource, Segmentation


def list_interventions(
    collection: ModelCollection, gallery: Gallery | None
) -> dict[str, Intervention]:
    """Return the interventions by name, starting with those that reproduce a shortcut.

    A shortcut without a calibrated transform needs `gallery`, from which it is copied.
    """
    model = collection.search_model
    by_name = {}
    for shortcut in collection.shortcuts:
        intervention = None
        if shortcut.edit:
            intervention = make_calibrated_intervention(shortcut.edit, shortcut.number)
        elif gallery and model:
            split = gallery.get_example_split(model)
            dataset, preprocessing = gallery.splits[split], model.card.preprocessing
            if assignments := model.get_assignments(split):
                segmentation = _get_segmentation(model)
                donors = DonorSource(dataset, assignments, preprocessing, True, segmentation)
                intervention = make_finding_intervention(shortcut, donors)
        if intervention:
            by_name[intervention.name] = intervention
    generic = [name for name in TRANSFORMS if name not in by_name]
    return by_name | {name: make_transform_intervention(name) for name in generic}


def _get_segmentation(model: Model) -> Segmentation | None:
    classifiers, encoder = model.attribute_classifiers, model.search_encoder
    segmenter = classifiers and classifiers.segmenter
    return Segmentation(segmenter, encoder) if segmenter and encoder else None


def compute_transformed_crop(
    content: bytes, crop: np.ndarray, transform: Intervention, preprocessing: Preprocessing
) -> np.ndarray:
    """Return the model's input after `transform`, for the image file `content` and its `crop`.

    A face model's transform applies to `crop`, so that it cannot move the frame or change the face.
    """
    is_face = preprocessing.framing == "face"
    image = Image.fromarray(crop) if is_face else preprocessing.load(content)
    return pad_to_square(transform.apply(image, 0), preprocessing.size)
