"""Adam for the training loop, and L-BFGS for small convex problems."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.optim.adam import adam

_ADAM_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Adam:
    """`torch.optim.Adam(fused=True)`, through torch's functional form of it.

    The class in torch imports the compiler, which takes as long as importing torch itself.
    """

    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        self.param_groups: list[dict[str, Any]] = []
        self._state: dict[Tensor, tuple[Tensor, ...]] = {}
        for group in groups:
            self.add_param_group(group)

    def add_param_group(self, group: dict[str, Any]) -> None:
        """Add `group["params"]`, without zero-size tensors, which would double a step's time."""
        if parameters := [parameter for parameter in group["params"] if parameter.numel()]:
            self.param_groups.append({"lr": 1e-3, "weight_decay": 0, **group, "params": parameters})

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            rows = [(p, p.grad, *self._get_state(p)) for p in group["params"] if p.grad is not None]
            if rows:
                *tensors, step_counts = map(list, zip(*rows, strict=True))
                rates = {name: group[name] for name in ("lr", "weight_decay")}
                adam(*tensors, [], step_counts, fused=True, **rates, **_ADAM_DEFAULTS)

    def state_dict(self) -> list[Tensor]:
        parameters = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        return [tensor for parameter in parameters for tensor in self._get_state(parameter)]

    def load_state_dict(self, state: list[Tensor]) -> None:
        for tensor, saved in zip(self.state_dict(), state, strict=True):
            tensor.copy_(saved)

    def _get_state(self, parameter: Tensor) -> tuple[Tensor, ...]:
        """Return the two moments and the step count of `parameter`, which start at zero."""
        if parameter not in self._state:
            moments = torch.zeros_like(parameter), torch.zeros_like(parameter)
            self._state[parameter] = *moments, parameter.new_zeros((), dtype=torch.float32)
        return self._state[parameter]


def minimise(parameters: Iterable[Tensor], loss: Callable[[], Tensor]) -> None:
    """Minimise `loss()` over `parameters`, in place, with up to 50 L-BFGS iterations."""
    from scipy.optimize import minimize

    tensors = list(parameters)

    @torch.no_grad()
    def set_parameters(vector: np.ndarray) -> None:
        chunks = torch.from_numpy(vector).split([tensor.numel() for tensor in tensors])
        for tensor, chunk in zip(tensors, chunks, strict=True):
            tensor.copy_(chunk.view_as(tensor))

    def evaluate_loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        set_parameters(vector)
        value = loss()
        return value.item(), _to_vector(torch.autograd.grad(value, tensors, materialize_grads=True))

    limits = {"maxiter": 50, "maxls": 8, "ftol": 1e-7}
    fit = minimize(evaluate_loss, _to_vector(tensors), method="L-BFGS-B", jac=True, options=limits)
    set_parameters(fit.x)


def _to_vector(tensors: Iterable[Tensor]) -> np.ndarray:
    return parameters_to_vector(t.contiguous() for t in tensors).detach().cpu().double().numpy()
