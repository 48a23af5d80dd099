"""Fast mode: heads train on a frozen encoder's projected embeddings."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load, save
from torch import nn

from trainer.data.dataset import SPLITS
from trainer.encoders.backbones import default
from trainer.methods.classifier import Classifier
from trainer.models import ood_detection
from trainer.shortcuts.attribute_classifier import parse_classifiers
from trainer.shortcuts.findings import Findings
from trainer.shortcuts.unsampled import SampleSearch, extend_findings
from trainer.training import search
from trainer.training.base import Trainer
from trainer.training.export import ExportedModel, export_head
from trainer.training.features import Features
from trainer.training.hard_examples import TrainingExtension, extend_sample
from trainer.training.plan import SplitLabels
from trainer.utils import cache
from trainer.utils.progress import Progress
from trainer.utils.source_hash import hash_source


class HeadTrainer(Trainer):
    """Trains heads on feature arrays from any source."""

    def __init__(
        self,
        features: Mapping[str, np.ndarray],
        splits: Mapping[str, SplitLabels],
        progress: Progress,
    ) -> None:
        tensors = {split: torch.from_numpy(rows) for split, rows in features.items()}
        super().__init__(tensors, splits, progress)

    @contextmanager
    def use_device(self) -> Iterator[None]:
        """Use one thread: a head's steps are too small to parallelise."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        # Inactive units' weights decay to denormal numbers, on which a CPU is many times slower.
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
            torch.set_num_threads(thread_count)

    def create_encoder(self, settings: Mapping[str, Any]) -> tuple[nn.Module, int]:
        width, unit_count = self.samples["train"].inputs.shape[1], settings["layer_units"]
        if unit_count:
            return nn.Sequential(nn.Linear(width, unit_count), nn.ReLU()), unit_count
        return nn.Identity(), width


class FastTrainer(HeadTrainer):
    """Trains heads on a dataset's `features`, and exports them for its encoder."""

    def __init__(self, features: Features, progress: Progress) -> None:
        self.features, self.projection = features, features.projection
        self.dataset, self.encoder, self.embeddings, _ = features.embeddings
        splits = {name: self.dataset.split(name) for name in SPLITS}
        super().__init__(features.by_split, splits, progress)
        self._extension = extend_sample(features, progress) if self.dataset.unsampled else None
        self._extended_findings: tuple[Findings, Findings] | None = None
        """The last argument and result of `extend_findings`, which a run's methods share."""
        if self._extension:
            self._extend_samples(self._extension)

    def _extend_samples(self, extension: TrainingExtension) -> None:
        train = self.dataset.split("train").concatenate(extension.dataset)
        arrays = np.vstack([self.features.by_split["train"], extension.features]), train.labels
        rows = np.append(np.arange(len(train)), extension.repeated_rows)
        inputs, labels, bias_labels = (
            torch.from_numpy(array[rows]) for array in (*arrays, train.bias_labels)
        )
        self.samples["train"] = replace(
            self.samples["train"], inputs=inputs, labels=labels, bias_labels=bias_labels
        )
        self.original_rows = torch.from_numpy(rows)

    def extend_findings(self, findings: Findings) -> Findings:
        if not self._extension:
            return findings
        if self._extended_findings is None or self._extended_findings[0] is not findings:
            self._extended_findings = findings, self._assign_extension(findings, self._extension)
        return self._extended_findings[1]

    def _assign_extension(self, findings: Findings, extension: TrainingExtension) -> Findings:
        classifiers = parse_classifiers(findings.classifiers_json)
        fitted = classifiers, self.features.embeddings.training_encoder, self.projection
        sample_search = SampleSearch(self.dataset, findings.by_split, *fitted, self.progress)
        added = sample_search.assign_images(extension.dataset)
        assignments = findings.by_split["train"].concatenate(added).take(self.original_rows.numpy())
        train = self.samples["train"]
        return extend_findings(findings, assignments, train.inputs.numpy(), train.labels.numpy())

    def get_or_compute(self, key: str, compute: Callable[[], bytes]) -> bytes:
        if unsampled := self.dataset.unsampled:  # A model trains on some of them too.
            key += unsampled.compute_fingerprint()
        return search.get_or_compute(self.features, key, compute)

    def export(self, network: Classifier, temporary_directory: Path) -> ExportedModel:
        """Convert `network` to an ONNX head that takes the encoder's embeddings."""
        sample = self.embeddings["train"][:512]
        inputs = torch.from_numpy(self.projection(sample))
        head, weights = export_head(network, inputs, sample, self.projection, network.encoder)
        path = None if self.encoder.card in default.CARDS else self.encoder.get_graph()
        return ExportedModel(head, weights, self.embeddings, self._ood_detector, path)

    @cached_property
    def _ood_detector(self) -> ood_detection.OodDetector:
        encoder, labels = self.encoder, self.splits["train"].labels

        def embed_blank_images() -> bytes:
            images = ood_detection.make_blank_images(encoder.preprocessing.size)
            return encoder.encode(images).tobytes()

        def fit() -> bytes:
            content = cache.get_or_compute(encoder.key, "blanks", embed_blank_images)
            blanks = np.frombuffer(content, np.float32).reshape(-1, encoder.layout.width)
            inputs = self.embeddings["train"], blanks, encoder.layout, labels
            arrays = vars(ood_detection.fit_detector(*inputs))
            # safetensors writes an array's memory as it is, and reads it as row-major.
            return save({name: np.array(array, order="C") for name, array in arrays.items()})

        key = f"ood/{hash_source('models/ood_detection.py')}"
        return ood_detection.OodDetector(**load(search.get_or_compute(self.features, key, fit)))
