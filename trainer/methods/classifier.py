"""The network that every method trains: an encoder, and a head that may also take proxies."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.methods.about import INTERVENTION_VALUE

# Adam takes equal steps in all parameters, but an intercept must move much further than a weight.
# If it lags, the weights encode the class prior along the shortcut's direction.
_INTERCEPT_RATE_FACTOR = 20
_HIDDEN_DECAY_FACTOR = 3


class Proxies(nn.Module):
    """One vector per value of each bias. Each bias's vectors always average to exactly 0.5."""

    row_offsets: Tensor

    def __init__(self, bias_values: Sequence[int], size: int) -> None:
        """`bias_values` has each bias's number of values, and `size` is each vector's length."""
        super().__init__()
        self.width = size * len(bias_values)
        self.free = nn.ParameterList(_initialize_proxies(count, size) for count in bias_values)
        row_offsets = torch.tensor([0, *bias_values[:-1]]).cumsum(dim=0)
        self.register_buffer("row_offsets", row_offsets, persistent=False)

    def get_centred_tables(self) -> list[Tensor]:
        return [table - table.mean(dim=0) for table in self.free]

    def get_tables(self) -> list[Tensor]:
        return [table + INTERVENTION_VALUE for table in self.get_centred_tables()]

    def forward(self, bias_labels: Tensor) -> Tensor:
        pairs = zip(self.get_tables(), bias_labels.T, strict=True)
        return torch.cat([table.index_select(0, values) for table, values in pairs], dim=1)

    def compute_shifts(self, bias_labels: Tensor, weight: Tensor, *, learn: bool) -> Tensor:
        """Return `(self(bias_labels) - 0.5) @ weight`, with one product per value, not per sample.

        Gradients reach the proxies only if `learn` is true.
        """
        with torch.set_grad_enabled(learn):
            centred = torch.block_diag(*self.get_centred_tables())
        rows = bias_labels + self.row_offsets
        return weight.new_zeros(len(rows), len(centred)).scatter_(1, rows, 1) @ (centred @ weight)


def _initialize_proxies(value_count: int, size: int) -> Tensor:
    """Return all zeros and all ones for two values, and disjoint sets of ones for more.

    If they were collinear, a linear head could not treat a middle value independently.
    """
    if value_count == 2:
        return torch.arange(2.0)[:, None].repeat(1, size)
    return (torch.arange(size) % value_count == torch.arange(value_count)[:, None]).float()


def _initialize_weight(fan_in: int, fan_out: int) -> nn.Parameter:
    """Draw a `fan_in` × `fan_out` matrix from the uniform distribution that `nn.Linear` uses."""
    weight = (2 * torch.rand(fan_in, fan_out) - 1) / max(fan_in, 1) ** 0.5
    # With few columns, a CPU multiplies several times faster in column-major order.
    return nn.Parameter(weight.T.contiguous().T)


class ClassifierHead(nn.Module):
    """A linear layer on the representation and the proxy, plus an optional parallel hidden layer.

    The two inputs have separate weights, because only the representation's have weight decay.
    """

    def __init__(
        self, width: int, classes: int, hidden_units: int = 0, proxy_width: int = 0
    ) -> None:
        super().__init__()
        self.classes = classes
        # The first `classes` columns are logits, and the others feed the hidden layer.
        self.weight = _initialize_weight(width, classes + hidden_units)
        self.proxy_weight = _initialize_weight(proxy_width, classes + hidden_units)
        self.intercept = nn.Parameter(torch.zeros(classes))
        self.hidden_bias = nn.Parameter(torch.zeros(hidden_units))
        self.hidden_output = nn.Parameter(torch.zeros(hidden_units, classes))
        with torch.no_grad():
            self.proxy_weight[:, :classes] = 0

    def forward(self, representation: Tensor, proxy: Tensor | None = None) -> Tensor:
        """Return logits. Omitting `proxy` equals setting all of it to `INTERVENTION_VALUE`."""
        sums = representation @ self.weight
        return self.compute_logits(sums if proxy is None else sums + self.compute_shift(proxy))

    def compute_shift(self, proxy: Tensor) -> Tensor:
        """Return the term that `proxy` adds to the first layer's weighted sums."""
        return (proxy - INTERVENTION_VALUE) @ self.proxy_weight

    @property
    def is_linear(self) -> bool:
        return not len(self.hidden_bias)

    def compute_logits(self, sums: Tensor) -> Tensor:
        """Apply the biases and any hidden layer to the first layer's weighted `sums`."""
        if self.is_linear:
            return sums + self.intercept
        direct, hidden = sums.split([self.classes, len(self.hidden_bias)], dim=1)
        return direct + self.intercept + (hidden + self.hidden_bias).relu() @ self.hidden_output


class Classifier(nn.Module):
    def __init__(
        self,
        encoder: nn.Module,
        width: int,
        classes: int,
        hidden_units: int = 0,
        proxies: Proxies | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.width = width
        self.proxies = proxies
        self.head = ClassifierHead(width, classes, hidden_units, proxies.width if proxies else 0)
        if isinstance(encoder, nn.Identity):  # A convex problem needs no random start.
            nn.init.zeros_(self.head.weight[:, :classes])

    def forward(self, inputs: Tensor, proxy: Tensor | None = None) -> Tensor:
        return self.head(self.encoder(inputs), proxy)

    def get_parameter_groups(self, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return optimiser groups, with weight decays and learning-rate factors (`speed`)."""
        head, decay = self.head, settings["weight_decay"]
        speed = getattr(self.encoder, "speed", 1)
        is_free = settings["free_intercept"]
        intercept = {"speed": _INTERCEPT_RATE_FACTOR} if is_free else {"weight_decay": decay}
        return [
            {"params": list(self.encoder.parameters()), "weight_decay": decay, "speed": speed},
            {"params": [head.weight], "weight_decay": decay},
            {"params": [head.hidden_output], "weight_decay": decay * _HIDDEN_DECAY_FACTOR},
            {"params": [head.proxy_weight, head.hidden_bias]},
            {"params": [head.intercept], **intercept},
        ]
