"""A sampler, a loss and a transform that mitigate shortcuts in any PyTorch training loop."""

import math
from collections.abc import Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Sampler

from trainer.metrics.groups import UNKNOWN
from trainer.shortcuts.value_transforms import ValueTransform
from trainer.utils.errors import EvenhandError

# Each check waits for the device, so only the first batches are checked.
_CHECKED_BATCH_COUNT = 10
_TRANSFORM_PROBABILITY = 0.8
_MAX_SEED = 2**31


def draw_indices(weights: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
    """Return `count` indices, drawn with replacement in proportion to `weights`."""
    return torch.multinomial(weights, count, replacement=True, generator=generator)


class WeightedSampler(Sampler[int]):
    """Draws one epoch of `rows` by `weights`. Under torch.distributed, each rank gets a shard."""

    def __init__(self, rows: Tensor, weights: Tensor, seed: int = 0) -> None:
        self.rows, self.weights, self.seed, self.epoch = rows, weights, seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Set the next epoch. It otherwise advances with each pass."""
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / _get_rank_and_count()[1])

    def __iter__(self) -> Iterator[int]:
        rank, rank_count = _get_rank_and_count()
        generator = torch.Generator().manual_seed(hash((self.seed, self.epoch)) % _MAX_SEED)
        self.epoch += 1
        indices = draw_indices(self.weights, len(self) * rank_count, generator)
        yield from self.rows[indices[rank::rank_count]].tolist()


class OffsetLoss(nn.Module):
    """Cross-entropy of the logits plus each row's offsets, which say what its shortcuts predict.

    The network then gains nothing from predicting the same. Inference uses no offsets.
    """

    offsets: Tensor
    domains: Tensor
    expected_labels: Tensor | None

    def __init__(
        self, offsets: Tensor, domains: Tensor | None = None, labels: Tensor | None = None
    ) -> None:
        """`domains` has each row's index into `offsets`, and `labels` its expected class."""
        super().__init__()
        domains = torch.arange(len(offsets)) if domains is None else domains
        for name, tensor in {
            "offsets": offsets,
            "domains": domains,
            "expected_labels": labels,
        }.items():
            self.register_buffer(name, tensor, persistent=False)
        self._call_count = 0

    def forward(self, logits: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        """Return the mean loss of a batch. `indices` are its rows in the data."""
        indices = torch.as_tensor(indices, device=self.offsets.device)
        if self.expected_labels is not None and self._call_count < _CHECKED_BATCH_COUNT:
            self._check_batch(logits, labels, self.expected_labels[indices])
            self._call_count += 1
        offsets = self.offsets[self.domains[indices]].to(logits.device)
        return cross_entropy(logits + offsets, labels)

    def _check_batch(self, logits: Tensor, labels: Tensor, expected: Tensor) -> None:
        if logits.shape[1:] != self.offsets.shape[1:]:
            raise EvenhandError(
                f"`logits` has the shape {tuple(logits.shape)}, and needs a column for each of "
                f"{self.offsets.shape[1]} classes."
            )
        is_known = expected != UNKNOWN
        if labels.ndim == 1 and (labels.to(expected.device) != expected)[is_known].any():
            raise EvenhandError(
                "`labels` differs from the searched data's labels at `indices`. The indices must "
                "be rows of that data, and `make_loss(classes)` must have the order of the logits."
            )


class RandomShortcuts:
    """Gives a PIL image a random value of each finding that has a transform."""

    def __init__(self, transforms: Sequence[ValueTransform]) -> None:
        self.transforms = list(transforms)

    def __call__(self, image: Image.Image) -> Image.Image:
        # DataLoader seeds torch's generator differently in each worker and epoch.
        for transform in self.transforms:
            value, seed = (int(torch.randint(n, ())) for n in (transform.value_count, _MAX_SEED))
            if torch.rand(()) < _TRANSFORM_PROBABILITY and value in transform.target_values:
                mode = "L" if image.mode == "L" else "RGB"
                image = transform.apply(image.convert("RGB"), value, seed).convert(mode)
        return image


def _get_rank_and_count() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1
