"""A method's metadata and settings, as plain data that can be read without importing torch."""

from dataclasses import dataclass, field
from typing import Literal

from trainer.utils.errors import EvenhandError

# The value of every proxy component at inference.
INTERVENTION_VALUE = 0.5

Number = int | float
# Defaults for methods with slow steps, whose validation accuracy is the same with half as many.
FEWER_STEPS: dict[str, Number] = {"steps_per_epoch": 50, "learning_rate": 4e-3}
BiasLabels = Literal["never", "selection", "validation", "training"]
# Which defaults apply: fast mode's, full mode's, or those of full mode's `paper` preset.
Regime = Literal["fast", "full", "paper"]


@dataclass(frozen=True)
class Knob:
    """A numeric setting in [`low`, `high`]. It is an integer if `default` is.

    `full` and `paper` override `default` in full mode and in its `paper` preset.
    """

    default: Number
    low: Number
    high: Number
    help: str
    full: Number | None = None
    paper: Number | None = None
    fast_only: bool = False
    full_only: bool = False

    def get_default(self, regime: Regime) -> Number:
        overrides = {"fast": (), "full": (self.full,), "paper": (self.paper, self.full)}[regime]
        return next((value for value in overrides if value is not None), self.default)

    def validate(self, name: str, value: Number) -> Number:
        """Return `value` as this setting's type, or raise an error that names the setting."""
        is_integer = isinstance(self.default, int)
        if not self.low <= value <= self.high or (is_integer and value != int(value)):
            expected = "a whole number" if is_integer else "a number"
            raise EvenhandError(
                f"{name} is {value:g}. It must be {expected} from {self.low:g} to {self.high:g}."
            )
        return int(value) if is_integer else float(value)


@dataclass(frozen=True)
class About:
    """The metadata that a method's file assigns to `ABOUT`."""

    title: str
    summary: str
    bias_labels: BiasLabels = "never"
    """Where it receives bias labels. "selection": only to select among variants, if there are
    any. "validation": it fits on the validation split's. "training": on both splits'."""
    shortcuts: Literal["unused", "guard", "labels"] = "unused"
    """What it receives from the shortcut search. "labels": the attribute values, as bias labels.
    "guard": only each label's confidence. With either, vanilla is trained if none is found."""
    uses_edits: bool = False
    """Whether it receives `Samples.pairs` in fast mode, where a transform reproduces a bias."""
    can_fine_tune: bool = False
    """Whether its `Correction` captures all of its debiasing, as the best preset requires."""
    one_bias_only: bool = False
    knobs: dict[str, Knob] = field(default_factory=dict)
    defaults: dict[str, Number] = field(default_factory=dict)
    """Overrides of the shared settings' defaults, in fast mode."""
    variants: tuple[dict[str, Number], ...] = ({},)
    """Fast-mode settings that are each trained and compared. The first wins a tie."""
    search: dict[str, tuple[Number, ...]] = field(default_factory=dict)
    """Values to try when tuning. Weight decays fill the rest of the budget."""
    cost: float = 1
    """Its training time in full mode, as a multiple of vanilla's."""

    @property
    def needs_bias_labels(self) -> bool:
        return self.bias_labels in ("validation", "training")

    @property
    def uses_search(self) -> bool:
        return self.shortcuts != "unused"
