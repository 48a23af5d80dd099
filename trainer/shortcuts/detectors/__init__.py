"""The shortcut detectors. Each module here implements `Detector`, and cards store its name."""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import numpy as np

from trainer.encoders.patches import select_mapped_rows
from trainer.shortcuts.config import SearchConfig
from trainer.shortcuts.findings import MIN_TRAIN_IMAGES, CandidateStatus, TransformKind
from trainer.shortcuts.linear import ProbeFunction, compute_margins, fit_ridge, predict_out_of_fold
from trainer.shortcuts.subjects import SubjectMasks, fit_subject_masks
from trainer.shortcuts.transforms import CalibratedTransform
from trainer.shortcuts.weights import compute_balancing_weights

if TYPE_CHECKING:
    from trainer.shortcuts.features import FeatureExtractor
    from trainer.shortcuts.search_images import SearchImages


@dataclass(frozen=True)
class SearchData:
    """A detector's input: every image, with the training split first, and no bias label.

    A detector fits on the rows `train` alone, and only scores the others.
    """

    embeddings: np.ndarray
    """Principal components, by decreasing variance."""
    labels: np.ndarray
    sizes: Mapping[str, int]
    """The row count of each split, in row order."""
    images: SearchImages | None = None
    """None if the input has only embeddings."""
    class_names: Sequence[str] = ()
    config: SearchConfig = field(default_factory=SearchConfig)
    balanced_attributes: Sequence[np.ndarray] = ()
    """Training values of shortcuts that the plain probe must not use, as they hide weaker ones."""

    @property
    def train(self) -> slice:
        return slice(self.sizes["train"])

    @property
    def train_embeddings(self) -> np.ndarray:
        return self.embeddings[self.train]

    @property
    def train_labels(self) -> np.ndarray:
        return self.labels[self.train]

    @property
    def split_slices(self) -> dict[str, slice]:
        bounds = pairwise(accumulate(self.sizes.values(), initial=0))
        return dict(zip(self.sizes, starmap(slice, bounds), strict=True))

    @cached_property
    def probe_scores(self) -> np.ndarray:
        """The plain probe's out-of-fold class scores. Like vanilla, it balances the classes."""
        weights = compute_balancing_weights(self.train_labels, self.balanced_attributes)
        return predict_out_of_fold(self.train_embeddings, self.train_labels, weights)

    @property
    def probe_predictions(self) -> np.ndarray:
        return self.probe_scores.argmax(axis=1)

    @cached_property
    def sample_rows(self) -> np.ndarray:
        """A class-balanced sample of training rows, whose whole patch maps are cached."""
        return select_mapped_rows(self.train_labels)

    @cached_property
    def subjects(self) -> SubjectMasks | None:
        """The masks of `sample_rows`, or None unless the images have a distinct subject."""
        images, rows = self.images, self.sample_rows
        if not (images and images.encoder.layout.patch):
            return None
        if images.encoder.preprocessing.framing == "face":  # The crop has next to no background.
            return None
        masks = fit_subject_masks(rows, images.get_patch_maps(rows), images.aspect_ratios[rows])
        return masks if masks.r2 >= self.config.min_subject_r2 else None

    @cached_property
    def candidates(self) -> dict[str, list[Candidate]]:
        """The result of `run_detectors`, which the steps of an audit share.

        The search does not read it: a candidate refers to this object, and that cycle would keep
        its arrays in memory during training.
        """
        return run_detectors(self)

    def fit_probe_without(self, held_out_rows: np.ndarray) -> ProbeFunction:
        """Fit the plain probe on all training rows except `held_out_rows`."""
        weights = compute_balancing_weights(self.train_labels, self.balanced_attributes)
        weights[held_out_rows] = 0
        return fit_ridge(self.train_embeddings, self.train_labels, weights)


class Rejection(NamedTuple):
    status: CandidateStatus
    reason: str


@dataclass(frozen=True)
class Candidate:
    """An attribute that a detector proposes. The search tests whether it is a shortcut."""

    scores: np.ndarray
    """A row per image and a column per attribute value. The highest score gives the value."""
    name: str | None = None
    value_names: tuple[str, ...] = ()
    evidence: Mapping[str, float] = field(default_factory=dict)
    """The detector's metrics, which are shown to the user."""
    features: Sequence[FeatureExtractor] = ()
    """Those of which `scores` are a linear function. Empty means the embeddings."""
    is_continuous: bool = False
    """Whether its two values are the ends of a unimodal score."""
    is_exact: bool = False
    """Whether its values are recorded, as in a column, and not estimated from the pixels."""
    is_supervised: bool = False
    """Whether `scores` were fitted to the labels, and so miss some of its conflicting images."""
    is_composite: bool = False
    """Whether it combines several symptoms, so that the transform of one cannot remove it."""
    has_noisy_values: bool = False
    """Whether a model can see it better than `scores` do. Its conflicting images may then be errors
    of `scores`, so they count only if the plain probe fails on them."""
    family: str | None = None
    """Candidates of one family, such as two colour casts, respond to the same transforms."""
    rejection: Rejection | None = None
    """Set if the detector has ruled it out. It is then only listed."""
    ambiguity_reason: str = ""
    """The detector's reason, if any, not to mitigate it unless the user accepts it."""
    may_be_subject: bool = False
    """Whether a part of the subject would look the same, as a beak does in a class of birds.
    It is then reported only on the evidence of a transform."""
    inverse_weights: np.ndarray | None = None
    """Of a latent attribute, per training image: 1 if it is aligned, and more if it conflicts."""
    boxes: np.ndarray | None = None
    """Per image, a `transforms.Box` in the encoder's crop, or NaN."""

    transform_kind: TransformKind | None = None
    make_counterfactual: Callable[[int], np.ndarray | None] | None = None
    """Maps a training row to its crop with another attribute value, or to None if it cannot."""
    target_values: np.ndarray | None = None
    """Each row's value after `make_counterfactual`. None flips a binary value."""
    calibrate_transform: Callable[[], CalibratedTransform] | None = None
    """Returns the transform that `make_counterfactual` applies, if that is in `TRANSFORMS`."""
    erase: Callable[[int], np.ndarray] | None = None
    """Maps a training row to a crop that does not reveal its attribute value."""
    is_fully_erasable: bool = False
    """Whether `erase` leaves no trace. It does leave one of a blur or a colour cast."""
    transformable_rows: np.ndarray | None = None
    """The rows that `make_counterfactual` and `erase` take. None means all training rows."""
    alternatives: Sequence[Candidate] = ()
    """The same attribute with other transforms. The one that best reproduces it is kept."""

    @property
    def is_latent(self) -> bool:
        return self.inverse_weights is not None

    @property
    def counterfactual_values(self) -> np.ndarray:
        return 1 - self.attribute_values if self.target_values is None else self.target_values

    @property
    def value_count(self) -> int:
        return self.scores.shape[1]

    @cached_property
    def attribute_values(self) -> np.ndarray:
        return self.scores.argmax(axis=1)

    @cached_property
    def attribute_score(self) -> np.ndarray:
        """Of a binary attribute, per image: the continuous score, or else -1 or 1."""
        difference = np.diff(self.scores)[:, 0]
        return difference.clip(-3, 3) if self.is_continuous else np.sign(difference)

    @cached_property
    def score_margin(self) -> np.ndarray:
        return compute_margins(self.scores)


class Detector(Protocol):
    CHECKS: str
    """A description of what it checks, for the user."""

    def find(self, data: SearchData) -> list[Candidate] | None:
        """Return the candidates in `data`, or None if `data` lacks the input that it needs."""


def list_detectors() -> dict[str, Detector]:
    """Return the detectors by module name, in alphabetical order."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: cast(Detector, importlib.import_module(f"{__name__}.{name}")) for name in names}


def run_detectors(data: SearchData) -> dict[str, list[Candidate]]:
    """Return the candidates in `data` by detector name, for the detectors that can run on it."""
    if data.sizes["train"] < MIN_TRAIN_IMAGES:
        return {}
    results = {name: detector.find(data) for name, detector in list_detectors().items()}
    return {name: candidates for name, candidates in results.items() if candidates is not None}


def get_coverage(data: SearchData, detector_names: Collection[str]) -> tuple[list[str], list[str]]:
    """Return descriptions of what the search of `data` checked, and of what it did not check.

    `detector_names` are those that ran. One that can skip input defines its own `get_coverage`.
    """
    checked, unchecked = [], []
    for name, detector in list_detectors().items():
        if name not in detector_names:
            unchecked.append(detector.CHECKS)
        elif hasattr(detector, "get_coverage"):
            detector_checked, detector_unchecked = detector.get_coverage(data)
            checked += detector_checked
            unchecked += detector_unchecked
        else:
            checked.append(detector.CHECKS)
    return checked, unchecked


def make_binary_scores(values: np.ndarray) -> np.ndarray:
    """Return `Candidate.scores` for a binary attribute that is 1 where `values` are positive."""
    return np.column_stack([np.zeros_like(values), values])
