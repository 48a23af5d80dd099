"""The training loop that every method and mode uses."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.methods.base import Method, TwoStage
from trainer.methods.loop_parts import draw_indices
from trainer.training.distributed import fork_rng
from trainer.utils import files, parallel
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

# Receives the method, the epoch's number and its mean loss.
type EpochCallback = Callable[[Method, int, float], None]

_EPOCHS_PER_DECAY = 10
_MIN_TRAIN_TO_SAVE_RATIO = 30


def fit(
    method: Method,
    seed: int,
    progress: Progress,
    on_epoch_end: EpochCallback | None = None,
    checkpoint: Path | None = None,
) -> None:
    """Train `method`, resuming from `checkpoint` exactly, since each epoch has its own seed.

    A two-stage method's first stage has negative epoch numbers and does not call `on_epoch_end`.
    """
    settings, first_epochs = method.settings, method.settings.get("first_epochs", 0)
    start_epoch, next_save_time = -first_epochs, 0.0
    if checkpoint and checkpoint.exists():
        start_epoch = _load_checkpoint(method, checkpoint)
    progress.skip((start_epoch + first_epochs) * _count_epoch_steps(settings, len(method.data)))
    for epoch in range(start_epoch, settings["epochs"]):
        with fork_rng(seed, 1 + first_epochs + epoch):
            if epoch == 0:
                method.start()
            loss = _train_epoch(method, epoch, first_epochs, progress)
        if not math.isfinite(loss):
            raise EvenhandError("Training diverged. Lower learning_rate and try again.")
        now = time.monotonic()
        if checkpoint and parallel.is_main_process() and now >= next_save_time:
            _save_checkpoint(method, epoch + 1, checkpoint)
            next_save_time = get_next_save_time(now, time.monotonic(), method.data.labels.device)
        if on_epoch_end and epoch >= 0:
            on_epoch_end(method, epoch + 1, loss)


def get_next_save_time(start: float, end: float, device: torch.device) -> float:
    """Throttle checkpoints on a GPU, given that the last was written from `start` to `end`."""
    return 0 if device.type == "cpu" else end + _MIN_TRAIN_TO_SAVE_RATIO * (end - start)


def count_steps(settings: Mapping[str, Any], sample_count: int) -> int:
    """Return the number of updates in all epochs, including those of any first stage."""
    epoch_count = settings["epochs"] + settings.get("first_epochs", 0)
    return epoch_count * _count_epoch_steps(settings, sample_count)


def get_learning_rate(settings: Mapping[str, Any], epoch: float, epoch_count: int) -> float:
    """Return the rate at the fractional `epoch`: any warm-up, with step or cosine decay."""
    rate, warm_up_epochs = settings["learning_rate"], settings.get("warm_up_share", 0) * epoch_count
    if warm_up_epochs:
        rate *= min((epoch + 1 / settings["steps_per_epoch"]) / warm_up_epochs, 1)
    if settings["rate_factor"]:
        return rate * settings["rate_factor"] ** (epoch // _EPOCHS_PER_DECAY)
    return rate * (1 + math.cos(math.pi * epoch / epoch_count)) / 2


def _train_epoch(method: Method, epoch: int, first_epochs: int, progress: Progress) -> float:
    update, stage_epoch, epoch_count = method.update, epoch, method.settings["epochs"]
    if epoch < 0:
        assert isinstance(method, TwoStage)
        update, stage_epoch, epoch_count = (
            method.update_reference,
            epoch + first_epochs,
            first_epochs,
        )
    batches, losses = _sample_batches(method), []
    for step, rows in enumerate(batches):
        rate = get_learning_rate(method.settings, stage_epoch + step / len(batches), epoch_count)
        for optimiser in method.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate * group.get("speed", 1)
        losses.append(update(method.data.get_batch(rows)))
        progress.advance()
    if epoch >= 0:
        method.end_epoch()
    return float(torch.stack(losses).mean())


def _sample_batches(method: Method) -> tuple[Tensor, ...]:
    """Return the row indices of each batch of one epoch of `method`."""
    row_count = len(method.data)
    batch_size = min(method.settings["batch_size"], row_count)
    draw_count = method.settings["steps_per_epoch"] * batch_size or row_count
    if method.sampling_weights.any():
        rows = draw_indices(method.sampling_weights, draw_count)
    else:
        passes = [torch.randperm(row_count) for _ in range(math.ceil(draw_count / row_count))]
        rows = torch.cat(passes)[:draw_count]
    return rows.split(batch_size)[: _count_epoch_steps(method.settings, row_count)]


def _count_epoch_steps(settings: Mapping[str, Any], sample_count: int) -> int:
    batch_count, remainder = divmod(sample_count, min(settings["batch_size"], sample_count))
    if remainder >= 2 * parallel.get_process_count():  # Batch norm needs two images on every rank.
        batch_count += 1
    return settings["steps_per_epoch"] or batch_count


def _save_checkpoint(method: Method, epoch: int, checkpoint: Path) -> None:
    optimisers = [optimiser.state_dict() for optimiser in method.optimisers]
    # Through a Python file object, a full disk raises an OSError that names its cause.
    with files.create_file(checkpoint) as temporary_path, temporary_path.open("wb") as file:
        torch.save({"done": epoch, "method": method.state_dict(), "optimisers": optimisers}, file)


def _load_checkpoint(method: Method, checkpoint: Path) -> int:
    """Restore `method` and its optimisers from `checkpoint`, and return the next epoch."""
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    method.load_state_dict(state["method"])
    for optimiser, optimiser_state in zip(method.optimisers, state["optimisers"], strict=True):
        optimiser.load_state_dict(optimiser_state)
    return state["done"]
