"""Echo PD's weights, offsets and transforms for a user's own training loop, and their file."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import BaseModel

from trainer.data.dataset import Dataset
from trainer.data.tables.attributes import find_value_index
from trainer.encoders.backbones import default
from trainer.metrics.groups import UNKNOWN, Attribute
from trainer.shortcuts import weights
from trainer.shortcuts.findings import Findings, Shortcut
from trainer.shortcuts.value_transforms import ValueTransform
from trainer.utils import files
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

if TYPE_CHECKING:
    from trainer.methods.loop_parts import OffsetLoss, RandomShortcuts, WeightedSampler

FORMAT_VERSION = 1
# Full weights repeat the few conflicting images until a network has memorised them. The offsets
# correct the skew that remains.
_WEIGHT_POWER = 0.5


class Mitigation(BaseModel):
    """Makes the parts for a training loop. Rows are those of the searched data, in its order."""

    format_version: int = FORMAT_VERSION
    classes: Attribute
    shortcuts: list[Shortcut]
    """The findings that the parts mitigate."""
    labels: list[int]
    """Per row: an index into `classes`, or UNKNOWN if the search did not use the row."""
    train_rows: list[int]
    weights: list[float]
    """One for each of `train_rows`."""
    domains: list[int]
    """Per row: an index into `offsets`."""
    offsets: list[list[float]]
    """Per combination of the shortcuts' values: an offset per class. The last is all zeros."""
    transforms: list[ValueTransform]

    @classmethod
    def from_findings(
        cls,
        dataset: Dataset,
        findings: Findings,
        shortcuts: Sequence[Shortcut],
        transforms: Sequence[ValueTransform],
    ) -> Self:
        """Mitigate `shortcuts`, which are among the `findings` of `dataset`."""
        indices = [shortcut.number - 1 for shortcut in shortcuts]
        train, positions = dataset.split("train"), dataset.source.get_row_order().argsort()
        values = findings.by_split["train"].attribute_values[:, indices]
        confidence = findings.label_confidence
        row_weights = findings.compute_sample_weights(indices)
        if row_weights is None:
            row_weights = weights.compute_balancing_weights(train.labels, values.T, confidence)
        row_weights = row_weights**_WEIGHT_POWER * confidence ** (1 - _WEIGHT_POWER)
        class_count = len(dataset.target.values)
        offsets, domains = weights.compute_offsets(train.labels, values, row_weights, class_count)
        labels = np.full(len(positions), UNKNOWN)
        labels[positions[dataset.rows]] = dataset.labels
        all_domains = np.full(len(positions), len(offsets))
        all_domains[positions[train.rows]] = domains
        return cls(
            classes=dataset.target,
            shortcuts=list(shortcuts),
            labels=labels.tolist(),
            train_rows=positions[train.rows].tolist(),
            weights=row_weights.tolist(),
            domains=all_domains.tolist(),
            offsets=[*offsets.tolist(), [0] * class_count],
            transforms=list(transforms),
        )

    def make_sampler(self, *, seed: int = 0) -> WeightedSampler:
        """Return a Sampler of the training rows that draws conflicting images more often.

        It draws by the square root of Echo PD's weights, since the full weights would make the
        network memorise the few conflicting images. Each pass is a new epoch, and `set_epoch`
        resumes at one. It replaces `DistributedSampler`: under torch.distributed, each rank gets
        its own part of an epoch.
        """
        import torch

        from trainer.methods.loop_parts import WeightedSampler

        return WeightedSampler(torch.tensor(self.train_rows), torch.tensor(self.weights), seed)

    def make_loss(self, classes: Sequence[str] = ()) -> OffsetLoss:
        """Return `loss(logits, labels, indices)`, which corrects the skew that the sampler leaves.

        It is cross-entropy with an offset on each row's logits. Use the model without offsets
        afterwards. `classes` is the order of the logits. By default it is that of `self.classes`.
        """
        import torch

        from trainer.methods.loop_parts import OffsetLoss

        values = self.classes.values
        order = [find_value_index(self.classes, str(name)) for name in classes or values]
        if sorted(order) != list(range(len(values))):
            raise EvenhandError(f"`classes` must name each of {format_names(values, 20)} once.")
        labels = np.append(np.argsort(order), UNKNOWN)[self.labels]
        offsets = torch.tensor(self.offsets, dtype=torch.float32)[:, order]
        return OffsetLoss(offsets, torch.tensor(self.domains), torch.from_numpy(labels))

    def make_transform(self) -> RandomShortcuts:
        """Return a function from a PIL image to one with a random value of each shortcut.

        Apply it before any resizing. A shortcut that no transform reproduces is left unchanged. A
        background swap runs the backbone once per image in each worker, so pass
        `persistent_workers=True` to the DataLoader.
        """
        from trainer.methods.loop_parts import RandomShortcuts

        return RandomShortcuts(self.transforms)

    def save(self, file: str | Path) -> None:
        """Write this to the new JSON `file`. It holds up to 50 training images per transform."""
        path = files.require_new_path(file)
        if any(item.backbone not in (None, *default.CARDS) for item in self.transforms):
            raise EvenhandError("A background's transform is saved only with the default backbone.")
        files.write_text(path, self.model_dump_json())

    def __repr__(self) -> str:
        names = [shortcut.name for shortcut in self.shortcuts]
        return f"Mitigation(shortcuts={names}, train_row_count={len(self.train_rows)})"


def load_search(file: str | Path) -> Mitigation:
    """Open a search that `findings.save` wrote. It needs neither the data nor its embeddings.

    Args:
        file: the JSON file.

    Example:
        >>> sampler = trainer.load_search("search.json").make_sampler()
    """
    path = files.resolve_path(file)
    path.stat()  # A missing file is not a damaged one.
    return files.read_versioned(path, Mitigation, FORMAT_VERSION)
