"""The stress test: how many predictions each image transform flips, and toward which class."""

from collections import Counter
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel

from trainer.audits.held_out import HeldOutSet
from trainer.audits.predictor import Predictor
from trainer.data.dataset import Dataset
from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE, UNKNOWN
from trainer.metrics.intervals import Interval, compute_rate_interval
from trainer.models.search_result import SearchResult
from trainer.shortcuts.interventions import (
    DEFAULT_STRENGTH,
    Intervention,
    make_transform_intervention,
)
from trainer.shortcuts.transforms import TRANSFORMS
from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import EvenhandError
from trainer.utils.notebook import NotebookResult
from trainer.utils.progress import SILENT, Progress

DEFAULT_IMAGE_COUNT = 96

_SCREENING_FRACTION = 0.25
_MIN_SCREENING_COUNT = 24
_FOLLOW_UP_COUNT = 3
_EXAMPLE_COUNT = 4
# With fewer predictions outside the most frequent class, the model counts as constant.
_MIN_MINORITY_PREDICTIONS = 5


class ClassTransition(BaseModel):
    """Of the `pictures` images predicted as the class `before`, `flipped` became `after`."""

    before: str
    after: str
    flipped: int
    pictures: int


class TransformResult(BaseModel):
    """One transform's flip rate, `share`: it flipped `flipped` of `pictures` predictions."""

    name: str
    title: str
    strength: float | None
    shortcut: int | None
    """The number of the shortcut that it reproduces. It then applies only to images without it."""
    pictures: int
    flipped: int
    share: float
    interval: Interval
    toward: dict[str, int]
    commonest: ClassTransition | None
    was_only_screened: bool

    @property
    def sentence(self) -> str:
        change = self.commonest
        if change is None or 2 * change.flipped < self.flipped:
            return f"{self.title} changes {self.flipped or 'none'} of {self.pictures} answers."
        return (
            f"{self.title} turns {change.flipped / change.pictures:.0%} of “{change.before}” into "
            f"“{change.after}” ({change.flipped} of {change.pictures})."
        )


class FlipExample(NamedTuple):
    before: Image.Image
    after: Image.Image
    predictions: tuple[str, str]


class _FlipTrial(NamedTuple):
    """The predicted classes of the images at `indices`, before and after `transform`."""

    transform: Intervention
    indices: np.ndarray
    before: np.ndarray
    after: np.ndarray


@dataclass(frozen=True, repr=False)
class StressResult(NotebookResult):
    """What `trainer.stress` returns."""

    edits: list[TransformResult]
    """By descending flip rate. Those that were only screened come last."""
    not_tested: str
    """A description of the shortcuts that no transform covers."""
    unmeasured: list[str]
    """One sentence per reason why a low flip rate is no evidence. Each misses any limit."""
    data_issues: list[DataIssue]
    _dataset: Dataset
    _predictor: Predictor
    _trials: list[_FlipTrial]

    @property
    def verdict(self) -> str:
        return " ".join([self.edits[0].sentence, *self.unmeasured])

    def get_examples(self, result: TransformResult) -> list[FlipExample]:
        """Return a few images whose prediction was flipped by `result`, one of `edits`."""
        transform, indices, before, after = self._trials[self.edits.index(result)]
        names, examples = self._predictor.get_classes(self._dataset.target).names, []
        for row in np.flatnonzero(before != after)[:_EXAMPLE_COUNT]:
            index = int(indices[row])
            image = self._predictor.load_image(self._dataset, index)
            predictions = names[before[row]], names[after[row]]
            examples.append(FlipExample(image, transform.apply(image, index), predictions))
        return examples

    def find_missed_limits(self, limit: float) -> list[str]:
        """Return a sentence per flip rate over `limit`, and per reason in `unmeasured`."""
        return self.unmeasured + [
            f"{result.title} flips {result.share:.4g} of the answers, and the limit is {limit:g}."
            for result in self.edits
            if result.share > limit
        ]

    def to_json(self) -> dict[str, Any]:
        """Return the object that `evenhand stress --json` prints."""
        return {
            "verdict": self.verdict,
            "not_tested": self.not_tested,
            "unmeasured": self.unmeasured,
            "data_issues": [issue.model_dump() for issue in self.data_issues],
            "edits": [result.model_dump() | {"sentence": result.sentence} for result in self.edits],
        }

    def __repr__(self) -> str:
        lines = [f"{r.share:4.0%} of {r.pictures} flipped: {r.title}" for r in self.edits]
        return "\n".join([self.verdict, *lines])


def run_stress_test(
    dataset: Dataset,
    search: SearchResult | None,
    predictor: Predictor,
    held_out: HeldOutSet,
    image_count: int,
    screen: bool,
    progress: Progress,
) -> StressResult:
    """Apply every transform, and every artifact that `search` found, to `image_count` images.

    `search` is of `dataset`, if one was possible. With `screen`, a transform that matches no
    finding is applied to a quarter of the images, and only those with the most flips continue.
    """
    mask, predicted = held_out.get_mask(dataset), np.full(len(dataset), UNKNOWN)

    def sample_indices(is_eligible: np.ndarray) -> np.ndarray:
        # Detecting faces in the sampled images only is much faster than in all of them.
        is_eligible = is_eligible.copy()
        while True:
            indices = mask.sample_indices(dataset.labels, is_eligible, image_count)
            is_unanswered = predictor.find_unanswered(dataset.take(indices))
            if not is_unanswered.any():
                return indices
            is_eligible[indices[is_unanswered]] = False

    def run_trial(transform: Intervention, indices: np.ndarray) -> _FlipTrial:
        pending = indices[predicted[indices] == UNKNOWN]
        predicted[pending] = predictor.predict(dataset, pending, SILENT).predicted
        after = predictor.predict(dataset, indices, progress, transform.apply).predicted
        return _FlipTrial(transform, indices, predicted[indices], after)

    sample = sample_indices(np.ones(len(dataset), bool))
    if not len(sample):
        raise EvenhandError("No face was found in any of the images.")
    targeted, unmeasured = [], []
    for shortcut in search.findings.search.shortcuts if search else ():
        if search and (transform := search.get_intervention(shortcut, predictor.crops_faces)):
            indices = sample_indices(np.asarray(transform.applies_to))
            if len(indices) < min(len(sample), MIN_RELIABLE_GROUP_SIZE):
                unmeasured.append(f"{transform.title} applies to only {len(indices)} images.")
            if len(indices):
                targeted.append((_clamp_strength(transform), indices))
    excluded = {transform.name for transform, _ in targeted}
    generic = [make_transform_intervention(name) for name in TRANSFORMS if name not in excluded]
    screening_count = max(round(_SCREENING_FRACTION * image_count), _MIN_SCREENING_COUNT)
    head, tail = np.split(sample, [screening_count if screen else image_count])
    total = sum(len(indices) for _, indices in targeted) + len(head) * len(generic)
    progress.start_stage("Editing images", total + len(tail) * _FOLLOW_UP_COUNT)
    screened = sorted((run_trial(transform, head) for transform in generic), key=_compute_agreement)
    complete = list(starmap(run_trial, targeted))
    if not len(tail):
        complete, screened = complete + screened, []
    for trial in screened[:_FOLLOW_UP_COUNT]:
        after = np.append(trial.after, run_trial(trial.transform, tail).after)
        complete.append(_FlipTrial(trial.transform, sample, predicted[sample], after))
    trials = sorted(complete, key=_compute_agreement) + screened[_FOLLOW_UP_COUNT:]

    names = predictor.get_classes(dataset.target).names
    results = [_count_flips(trial, names, i >= len(complete)) for i, trial in enumerate(trials)]
    issues = [*dataset.issues, *held_out.issues]
    if training_count := int(np.count_nonzero(~mask.mask[predicted != UNKNOWN])):
        message = (
            f"Too few images are held out, so {training_count:,} of the edited images are not. "
            "A model can be more stable on its training images."
        )
        issues.append(DataIssue(kind="leak", message=message, count=training_count))
    unmeasured = _check_sample(predicted[sample], names) + unmeasured
    not_tested = _describe_untested(search, [transform.shortcut for transform, _ in targeted])
    return StressResult(results, not_tested, unmeasured, issues, dataset, predictor, trials)


def _check_sample(predicted: np.ndarray, class_names: tuple[str, ...]) -> list[str]:
    """Return the reason, if any, why few flips of `predicted` would be no evidence of stability."""
    total = len(predicted)
    if total < MIN_RELIABLE_GROUP_SIZE:
        return [f"{total} images are too few: a flip rate needs {MIN_RELIABLE_GROUP_SIZE}."]
    counts = np.bincount(predicted)
    if total - counts.max() >= _MIN_MINORITY_PREDICTIONS:
        return []
    return [
        f"The model predicts “{class_names[counts.argmax()]}” for {counts.max()} of {total} "
        "unedited images, so a low flip rate does not show that it is stable."
    ]


def _clamp_strength(transform: Intervention) -> Intervention:
    """Return `transform`, with at least the `DEFAULT_STRENGTH` of the generic transforms."""
    if transform.strength is None or transform.strength >= DEFAULT_STRENGTH:
        return transform
    default = make_transform_intervention(transform.name)
    return transform._replace(apply=default.apply, strength=default.strength)


def _describe_untested(search: SearchResult | None, tested_numbers: list[int | None]) -> str:
    """Describe what no transform covers, including shortcuts that are not in `tested_numbers`."""
    text = "No edit tests a shortcut in the subject itself, such as its style or age."
    if not (search and search.findings.search.was_possible):
        return f"{text} No mark was looked for: that takes more images, of two or more classes."
    names = [f"“{item.name}”" for item in search.shortcuts if item.number not in tested_numbers]
    if names:
        text += f" Nor does any test {' or '.join(names)}, which the search found."
    return text


def _compute_agreement(trial: _FlipTrial) -> float:
    return float(np.mean(trial.before == trial.after))


def _count_flips(
    trial: _FlipTrial, names: tuple[str, ...], was_only_screened: bool
) -> TransformResult:
    """Summarise `trial`, whose classes are indices into `names`."""
    is_flipped = trial.before != trial.after
    transitions = Counter(zip(trial.before[is_flipped], trial.after[is_flipped], strict=True))
    flip_count, top_transition = transitions.total(), None
    if transitions:
        (before, after), count = transitions.most_common(1)[0]
        class_size = int(np.count_nonzero(trial.before == before))
        top_transition = ClassTransition(
            before=names[before], after=names[after], flipped=count, pictures=class_size
        )
    return TransformResult(
        name=trial.transform.name,
        title=trial.transform.title,
        strength=trial.transform.strength,
        shortcut=trial.transform.shortcut,
        pictures=len(trial.indices),
        flipped=flip_count,
        share=flip_count / len(trial.indices),
        interval=compute_rate_interval(flip_count, len(trial.indices)),
        toward=dict(Counter(names[label] for label in trial.after[is_flipped]).most_common()),
        commonest=top_transition,
        was_only_screened=was_only_screened,
    )
