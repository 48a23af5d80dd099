"""The interface through which every audit gets a model's predictions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.audits import ground_truth
from trainer.data.dataset import DataOptions, Dataset
from trainer.data.duplicates.training_index import TrainingIndex
from trainer.data.source import Source
from trainer.encoders import extraction
from trainer.encoders.preprocessing import Preprocessing
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.metrics.scores import Scores, predict_classes
from trainer.models.inferred_groups import InferredGroups
from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option
from trainer.utils.parallel import map_with_prefetch
from trainer.utils.progress import Progress
from trainer.utils.text import format_names

# Takes an image and a seed, and returns the transformed image.
type Transform = Callable[[Image.Image, int], Image.Image]


class Predictions(NamedTuple):
    """One entry per image in each field. Classes are indices into the model's outputs."""

    labels: np.ndarray
    predicted: np.ndarray
    """UNKNOWN for an image that has no prediction."""
    label_probabilities: np.ndarray
    """The probability of the label, or 1 and 0 if the model outputs only classes."""

    @classmethod
    def from_outputs(
        cls, labels: np.ndarray, outputs: np.ndarray, threshold: float | None = None
    ) -> Predictions:
        """`outputs` has a class index, or a row of probabilities, for each of `labels`."""
        if outputs.ndim == 1:
            return cls(labels, outputs, (outputs == labels).astype(np.float32))
        label_probabilities = outputs[np.arange(len(outputs)), labels]
        return cls(labels, predict_classes(outputs, threshold), label_probabilities)

    @classmethod
    def concatenate(cls, batches: Iterable[Predictions]) -> Predictions:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def is_answered(self) -> np.ndarray:
        return self.predicted != UNKNOWN

    @property
    def is_correct(self) -> np.ndarray:
        return self.predicted == self.labels

    def take(self, indices: np.ndarray) -> Predictions:
        return Predictions(*(column[indices] for column in self))


@dataclass(frozen=True)
class _ClassScores(Scores):
    """Scores without probabilities, which for many rows and classes would take gigabytes."""

    predicted: np.ndarray = field(kw_only=True)

    @property
    def predictions(self) -> np.ndarray:
        return self.predicted


class Predictor(ABC):
    """Maps the images of a data set to class probabilities.

    A subclass implements `compute_outputs`, and sets the attributes that are known of its model.
    """

    class_names: Sequence[str] = ()
    """In the order of the model's outputs."""
    threshold: float | None = None
    preprocessing: Preprocessing | None = None
    """Set if the model uses one of Evenhand's framings."""
    training_index: TrainingIndex | None = None
    """None if the model's training images are unknown."""
    biases: tuple[Attribute, ...] = ()
    """The labelled biases of the training data."""
    train_counts: np.ndarray | None = None
    """Training images per group of the class and `biases`."""
    inferred_groups: InferredGroups | None = None
    data_issues: Sequence[DataIssue] = ()
    reads_images = True
    has_default_backbone = False

    @abstractmethod
    def compute_outputs(
        self, dataset: Dataset, indices: np.ndarray, transform: Transform | None
    ) -> Iterator[np.ndarray]:
        """Yield batches with a row of probabilities, or a class index, for each of `indices`."""

    def resolve_options(self, source: Source, requested: DataOptions) -> DataOptions:
        """Return `requested`, with any defaults that the model has for reading `source`."""
        return requested

    def get_classes(self, target: Attribute) -> Attribute:
        """Return the data's `target` in the order of the model's outputs, which must be known."""
        classes = ground_truth.order_classes(target, self.class_names)
        if not self.class_names and not ground_truth.has_evident_order(classes):
            message = f"The data has {format_names(classes.values, 20)}."
            if "10" in classes.values:
                message += " Sorted as text, as by ImageFolder, 10 comes before 2."
            raise EvenhandError(
                "List the classes in the order of the model's outputs "
                f"({format_option('classes')}). {message}"
            )
        return classes

    def get_labels(self, dataset: Dataset) -> np.ndarray:
        """Return the labels of `dataset` as indices into the model's outputs."""
        classes = self.get_classes(dataset.target)
        return ground_truth.map_codes(dataset.labels, dataset.target, classes)

    def assign_inferred_values(self, dataset: Dataset, progress: Progress) -> np.ndarray | None:
        """Return a column of values per attribute of `inferred_groups`, or None if it cannot."""
        return None

    def get_covered_splits(self, splits: np.ndarray) -> set[str]:
        """Return the splits that can be predicted. `splits` has one entry per source row."""
        return set(splits.tolist())

    def find_unanswered(self, dataset: Dataset) -> np.ndarray:
        """Return a mask of the images of `dataset` for which the model has no prediction."""
        if self.preprocessing is None:
            return np.zeros(len(dataset), bool)
        paths, digests = dataset.paths, dataset.digests
        return extraction.find_images_without_face(paths, digests, self.preprocessing)

    @property
    def crops_faces(self) -> bool:
        return self.preprocessing is not None and self.preprocessing.framing == "face"

    def load_image(self, dataset: Dataset, index: int) -> Image.Image:
        """Return the input of a `Transform`: the face crop of a face model, or else the image."""
        assert self.preprocessing is not None
        path, digest = dataset.paths[index], dataset.digests[index]
        if self.crops_faces:
            return Image.fromarray(extraction.load_face_crop(path, digest, self.preprocessing))
        return self.preprocessing.load(extraction.read_unchanged(path, digest))

    def load_inputs(
        self,
        dataset: Dataset,
        indices: np.ndarray,
        transform: Transform | None,
        preprocess: Callable[[Image.Image], np.ndarray],
    ) -> Iterator[np.ndarray]:
        """Yield the image at each of `indices`, after any `transform` and then `preprocess`."""

        def load_input(index: int) -> np.ndarray:
            image = self.load_image(dataset, index)
            return preprocess(transform(image, index) if transform else image)

        return map_with_prefetch(load_input, indices.tolist())

    def predict(
        self,
        dataset: Dataset,
        indices: np.ndarray,
        progress: Progress,
        transform: Transform | None = None,
    ) -> Predictions:
        """Return the predictions at `indices`, and advance `progress` by one for each."""
        labels = self.get_labels(dataset)[indices]
        predictions = Predictions(labels, np.full(len(labels), UNKNOWN), np.zeros(len(labels)))
        pending = np.flatnonzero(~self.find_unanswered(dataset.take(indices)))
        progress.advance(len(indices) - len(pending))
        for outputs in self.compute_outputs(dataset, indices[pending], transform):
            batch, pending = np.split(pending, [len(outputs)])
            result = Predictions.from_outputs(labels[batch], outputs, self.threshold)
            predictions.predicted[batch] = result.predicted
            predictions.label_probabilities[batch] = result.label_probabilities
            progress.advance(len(batch))
        return predictions

    def compute_scores(
        self,
        dataset: Dataset,
        biases: Sequence[Attribute],
        bias_labels: np.ndarray,
        progress: Progress,
    ) -> Scores:
        """Return the scores of all of `dataset`. `bias_labels` has a column per bias."""
        labels, batches = self.get_labels(dataset), []
        class_count = len(self.get_classes(dataset.target).values)
        progress.start_stage("Predicting", len(dataset))
        for batch in self.compute_outputs(dataset, np.arange(len(dataset)), None):
            # Only a threshold needs probabilities, and only a binary model can have one.
            batches.append(batch.argmax(axis=1) if batch.ndim == 2 and class_count > 2 else batch)
            progress.advance(len(batch))
        outputs = np.concatenate(batches)
        if outputs.ndim == 2:
            return Scores.from_probabilities(labels, bias_labels, outputs, self.threshold)
        unknown = np.broadcast_to(np.float32("nan"), (len(labels), class_count))
        no_swaps = unknown[:, :0]
        return _ClassScores(labels, bias_labels, unknown, no_swaps, no_swaps, predicted=outputs)


class LookupPredictor(Predictor):
    """Looks up predictions that are already made. A subclass sets the three arrays."""

    reads_images = False
    _rows: np.ndarray
    """The source rows that the predictions cover."""
    _output_indices: np.ndarray
    """Per source row: its index in `_outputs`, or UNKNOWN."""
    _outputs: np.ndarray

    def get_classes(self, target: Attribute) -> Attribute:
        """Return `target` in the order of any `class_names`, which predictions do not require."""
        return ground_truth.order_classes(target, self.class_names)

    def get_covered_splits(self, splits: np.ndarray) -> set[str]:
        return set(splits[self._rows].tolist())

    def find_unanswered(self, dataset: Dataset) -> np.ndarray:
        return self._output_indices[dataset.rows] == UNKNOWN

    def compute_outputs(
        self, dataset: Dataset, indices: np.ndarray, transform: Transform | None
    ) -> Iterator[np.ndarray]:
        yield self._outputs[self._output_indices[dataset.rows[indices]]]


def get_output_counts(class_count: int) -> set[int]:
    """Return the numbers of scores that a model can have for `class_count` classes."""
    return {1, 2} if class_count == 2 else {class_count}
