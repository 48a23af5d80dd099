"""The result of a shortcut search, together with the images that were searched."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.data.dataset import SPLITS, Dataset
from trainer.encoders.preprocessing import Preprocessing
from trainer.models import annotations, gallery, image_table, name_suggestions
from trainer.models.collection_plan import plan_collection, to_frame
from trainer.models.data_verdict import DataVerdict, assess_search
from trainer.models.mitigation import Mitigation
from trainer.shortcuts.attribute_classifier import parse_classifiers
from trainer.shortcuts.detectors import SearchData
from trainer.shortcuts.findings import AttributeAssignments, Findings, Shortcut
from trainer.shortcuts.interventions import Intervention, make_finding_intervention
from trainer.shortcuts.unsampled import SampleSearch, extend_findings
from trainer.shortcuts.value_transforms import DonorSource, Segmentation
from trainer.utils.data_issues import DataIssue
from trainer.utils.notebook import NotebookResult
from trainer.utils.progress import Progress

if TYPE_CHECKING:
    import pandas as pd

    from trainer.methods.loop_parts import OffsetLoss, RandomShortcuts, WeightedSampler


@dataclass(frozen=True, repr=False)
class SearchResult(NotebookResult):
    """What `trainer.find_shortcuts` returns."""

    dataset: Dataset
    """In the order of `data`: train, val, test."""
    findings: Findings
    data: SearchData
    preprocessing: Preprocessing

    @property
    def shortcuts(self) -> Sequence[Shortcut]:
        """The findings under the user's or the suggested names, mitigated ones first."""
        shortcuts = self.findings.search.shortcuts
        return [annotations.load_user_default(shortcut).rename(shortcut) for shortcut in shortcuts]

    @property
    def verdict(self) -> str:
        return self.findings.search.verdict

    @property
    def data_verdict(self) -> DataVerdict:
        search = self.findings.search
        named = [annotations.load_user_default(item).rename(item) for item in search.shortcuts]
        return assess_search(self.dataset.target, search, named)

    @property
    def collection_plan(self) -> pd.DataFrame:
        """A row per group of class and attribute value that has too few training images."""
        findings = [(item.shortcut, item.attribute) for item in self.data_verdict.findings]
        fraction = self.findings.search.sampled_fraction
        return to_frame(plan_collection(self.dataset.target, findings, fraction))

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per image, in the data's order, with its value and score for each shortcut."""
        dataset, _ = self._all_rows
        return image_table.build_source_table(dataset, self._make_columns())

    @cached_property
    def assignments(self) -> AttributeAssignments:
        """The assignments of all splits, in the order of `dataset`."""
        return AttributeAssignments.concatenate(*(self.findings.by_split[s] for s in SPLITS))

    def get_donors(self, shortcut: Shortcut, takes_face_crops: bool = False) -> DonorSource:
        """Return the images from which a transform of `shortcut` copies, training ones first."""
        assert self.data.images is not None
        masks = self.data.subjects if shortcut.transform_kind == "background" else None
        segmentation = masks and Segmentation(masks.segmenter, self.data.images.encoder)
        searched = self.dataset, self.assignments, self.preprocessing
        return DonorSource(*searched, takes_face_crops, segmentation)

    def get_intervention(self, shortcut: Shortcut, takes_face_crops: bool) -> Intervention | None:
        return make_finding_intervention(shortcut, self.get_donors(shortcut, takes_face_crops))

    def make_mitigation(
        self, *, accepted: Collection[int] = (), rejected: Collection[int] = ()
    ) -> Mitigation:
        """Return the parts for a training loop, given `accepted` and `rejected` finding numbers."""
        shortcuts = self.findings.search.get_checked_mitigated(rejected, accepted)
        sources = [(item, self.get_donors(item)) for item in shortcuts if item.edited_pictures]
        transforms = [donors.make_transform(item) for item, donors in sources]
        return Mitigation.from_findings(*self._all_rows, shortcuts, transforms)

    def make_sampler(self, *, seed: int = 0) -> WeightedSampler:
        """Return a torch Sampler of the training rows; see `Mitigation.make_sampler`."""
        return self._mitigation.make_sampler(seed=seed)

    def make_loss(self, classes: Sequence[str] = ()) -> OffsetLoss:
        """Return an nn.Module, `loss(logits, labels, indices)`; see `Mitigation.make_loss`."""
        return self._mitigation.make_loss(classes)

    def make_transform(self) -> RandomShortcuts:
        """Return a function that applies the found shortcuts to a PIL image at random."""
        return self._mitigation.make_transform()

    def save(self, file: str | Path) -> None:
        """Write what the three parts need to the new JSON `file`, for `trainer.load_search`."""
        self._mitigation.save(file)

    @cached_property
    def _all_rows(self) -> tuple[Dataset, Findings]:
        """`dataset` and `findings`, extended to any images outside the searched sample."""
        findings, images = self.findings, self.data.images
        if not (self.dataset.unsampled and images and images.project):
            return self.dataset, findings
        fitted = parse_classifiers(findings.classifiers_json), images.encoder, images.project
        search = SampleSearch(self.dataset, findings.by_split, *fitted, images.progress)
        dataset, by_split = search.merge_unsampled()
        train = dataset.split("train")
        inputs = search.compute_features(train)
        findings = extend_findings(findings, by_split["train"], inputs, train.labels)
        return dataset, replace(findings, by_split=findings.by_split | by_split)

    @cached_property
    def _mitigation(self) -> Mitigation:
        return self.make_mitigation()

    @property
    def data_issues(self) -> Sequence[DataIssue]:
        return self.dataset.issues

    def load_crops(self, rows: np.ndarray, shortcut: Shortcut | None = None) -> list[np.ndarray]:
        """Return the search's inputs for `rows`, with any bounding boxes of `shortcut` drawn."""
        crops = gallery.load_row_crops(self.dataset, rows, self.preprocessing)
        return gallery.draw_boxes(crops, self.assignments, shortcut, rows) if shortcut else crops

    def suggest_names(self, phrases: Sequence[str], progress: Progress) -> None:
        """Run zero-shot naming with the extra `phrases`, and store the results as user defaults."""
        for shortcut, suggestion in name_suggestions.iter_suggestions(
            self.findings.search.shortcuts,
            annotations.load_user_default,
            self.dataset.split("train"),
            self.findings.by_split["train"],
            self.preprocessing.framing,
            phrases,
            progress,
        ):
            annotation = annotations.load_user_default(shortcut)
            annotation.suggestion = suggestion
            annotations.save_user_default(shortcut, annotation)

    def to_json(self) -> dict[str, Any]:
        """Return the output of `evenhand find --json`."""
        summary = self.findings.search.model_dump(exclude={"train_counts", "shortcuts"})
        return summary | {
            "verdict": self.verdict,
            "shortcuts": to_records(self.shortcuts),
            "collection_plan": self.collection_plan.to_dict("records"),
            "data_issues": [issue.model_dump() for issue in self.data_issues],
        }

    def _make_columns(self, shortcuts: Sequence[Shortcut] | None = None) -> dict[str, Any]:
        named = [(item, item.default_attribute.values) for item in shortcuts or self.shortcuts]
        (dataset, all_findings), search = self._all_rows, self.findings.search
        by_split = all_findings.by_split
        columns = image_table.make_finding_columns(named, by_split, dataset)
        findings = search.shortcuts, search.get_mitigated((), ())
        return columns | image_table.make_manifest_columns(*findings, by_split, dataset)

    def __repr__(self) -> str:
        return " ".join([self.verdict, *(f"{shortcut.name}." for shortcut in self.shortcuts)])


def to_records(shortcuts: Sequence[Shortcut]) -> list[dict[str, Any]]:
    return [shortcut.model_dump() | {"countered": shortcut.countered} for shortcut in shortcuts]
