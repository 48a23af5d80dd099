"""Training a whole module on a repair's training set."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainer.audits.torch_model import ModulePredictor
from trainer.methods.loop_parts import draw_indices
from trainer.repair.last_layer_fit import PAIR_WEIGHT, expand_binary_logits
from trainer.repair.training_set import TrainingSet
from trainer.repair.views import ViewSource
from trainer.training.distributed import fork_rng
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

_BATCH_SIZE = 24
_STEP_RANGE = (100, 1000)
# Batch normalisation tolerates larger steps than a transformer does.
_BATCH_NORM_RATE, _OTHER_RATE = 5e-4, 3e-5
_WARM_UP_FRACTION = 0.15
_MAX_GRADIENT_NORM = 1.0


def fine_tune_module(
    predictor: ModulePredictor,
    layer_name: str,
    source: ViewSource,
    data: TrainingSet,
    seed: int,
    progress: Progress,
) -> None:
    """Train the module of `predictor` in place. `layer_name` is its refitted last layer."""
    module = predictor.module
    dtype = next(module.parameters()).dtype
    # Half precision would lose the small updates.
    module.float().requires_grad_(True)
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())
    rate = _BATCH_NORM_RATE if has_batch_norm else _OTHER_RATE
    step_count = int(np.clip(len(data.views) / _BATCH_SIZE, *_STEP_RANGE))
    optimiser = torch.optim.AdamW(module.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, step_count, pct_start=_WARM_UP_FRACTION, cycle_momentum=False
    )
    # The layer's own output is logits, whatever the module applies to it afterwards.
    outputs: list[Tensor] = []
    layer = module.get_submodule(layer_name)
    progress.start_stage("Fine-tuning the model", step_count)
    with (
        fork_rng(seed),
        layer.register_forward_hook(lambda *call: outputs.append(call[2])),
    ):
        draws = draw_indices(torch.from_numpy(data.weights), step_count * _BATCH_SIZE).numpy()
        for step, indices in enumerate(draws.reshape(step_count, -1)):
            is_copy = data.original_indices[indices] != indices
            views = [data.views[i] for i in (*indices, *data.original_indices[indices[is_copy]])]
            # A new seed gives a copy a new donor. A mixture's seed must stay that of its label.
            views = [v if v.bias_index is None else v._replace(seed=v.seed + step) for v in views]
            predictor.run_module(list(source.load_inputs(views)))
            logits = expand_binary_logits(outputs.pop().flatten(1))
            logits, originals = logits[: len(indices)], logits[len(indices) :]
            loss = cross_entropy(logits, torch.from_numpy(data.targets[indices]).to(logits))
            shifts = logits[is_copy] - originals
            loss += PAIR_WEIGHT / 2 * shifts.square().sum() / max(len(shifts), 1)
            if not loss.isfinite():
                raise EvenhandError("Fine-tuning diverged. Refit only the last layer.")
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(module.parameters(), _MAX_GRADIENT_NORM)
            optimiser.step()
            schedule.step()
            progress.advance()
    module.zero_grad()
    module.to(dtype)
