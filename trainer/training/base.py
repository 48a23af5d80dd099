"""The fit stage: a `Trainer` holds each split's inputs, and fits any method on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.methods.base import Method
from trainer.methods.classifier import Classifier
from trainer.methods.samples import Samples
from trainer.shortcuts.findings import Findings
from trainer.training import loop
from trainer.training.distributed import fork_rng
from trainer.training.plan import SplitLabels
from trainer.utils.progress import Progress


class Trainer(ABC):
    def __init__(
        self, inputs: Mapping[str, Tensor], splits: Mapping[str, SplitLabels], progress: Progress
    ) -> None:
        """`inputs` has features or uint8 images, and `splits` their labels, both by split name."""
        self.splits, self.progress = splits, progress
        self.baselines: dict[str, Any] = {}
        """Trained vanilla models by their settings, which every fallback reuses."""
        self.samples: dict[str, Samples] = {}
        self.original_rows = torch.arange(len(inputs["train"]))
        """Per row of `samples["train"]`: its own index, or that of the row that it repeats."""
        with self.use_device():
            for name, split in splits.items():
                labels = torch.tensor(split.labels), torch.tensor(split.bias_labels)
                shape = split.group_shape
                self.samples[name] = Samples(inputs[name], *labels, shape[0], shape[1:])

    @abstractmethod
    def use_device(self) -> AbstractContextManager[object]:
        """Return a context that selects the device and the thread count for training."""

    @abstractmethod
    def create_encoder(self, settings: Mapping[str, Any]) -> tuple[nn.Module, int]:
        """Return a new module to go under the head, and its output width."""

    def get_or_compute(self, key: str, compute: Callable[[], bytes]) -> bytes:
        """Call `compute`. A subclass that can identify its data caches the result under `key`."""
        return compute()

    def extend_findings(self, findings: Findings) -> Findings:
        """Return `findings` for all of `samples["train"]`, which a subclass may have extended."""
        return findings

    def fit(
        self,
        method_class: type[Method],
        data: Samples,
        settings: Mapping[str, Any],
        seed: int,
        progress: Progress,
        on_epoch_end: loop.EpochCallback | None = None,
        checkpoint: Path | None = None,
    ) -> Method:
        """Create a `method_class` with new networks, and train it on `data` with `loop.fit`."""

        def create_network(**overrides: Any) -> Classifier:
            options = {"hidden_units": settings["hidden_units"]} | overrides
            return Classifier(*self.create_encoder(settings), data.classes, **options)

        with fork_rng(seed):
            method = method_class(data, settings, create_network)
        loop.fit(method, seed, progress, on_epoch_end, checkpoint)
        return method
