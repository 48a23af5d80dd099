"""The papers' analyses, by name. The command's help reads this, so it imports nothing slow."""

import pkgutil
from typing import TYPE_CHECKING, NamedTuple

from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option

if TYPE_CHECKING:
    from trainer.experiments.experiment import Experiment
    from trainer.experiments.result import ExperimentResult


class Study(NamedTuple):
    question: str
    function: str
    """The `module:function` in this package that computes the result."""

    def run(self, experiment: Experiment) -> ExperimentResult:
        if not experiment.dataset.biases:
            option = format_option("biases")
            raise EvenhandError(f"A study measures groups, so it needs a bias ({option}).")
        result = pkgutil.resolve_name(f"{__package__}.{self.function}")(experiment)
        title = f"{self.question}: {experiment.config.name or experiment.dataset.name}"
        return result.model_copy(update={"title": title})


STUDIES = {
    "biased-models": Study(
        "ERM, GCE and the echo chamber as biased models", "diagnostics:compare_biased_models"
    ),
    "data-fraction": Study("Training on less data", "sweeps:sweep_data_fraction"),
    "alpha": Study("Echoes by alpha", "sweeps:sweep_alpha"),
    "class-balance": Study("Echoes with and without class balancing", "sweeps:sweep_class_balance"),
    "conflict-share": Study("BFFHQ's protocol of very few conflicts", "sweeps:sweep_conflicts"),
    "naive-active": Study("Naive against Active Proxy Debiasing", "sweeps:compare_proxy_methods"),
    "bias-count": Study("One bias against two", "sweeps:sweep_bias_count"),
    "exchange": Study("Target and bias exchanged", "sweeps:swap_target_and_bias"),
    "skew": Study("Pr(T|B) from 0.3 to 0.9", "sweeps:sweep_skew"),
    "proxy-size": Study("Active PD by the size of its proxies", "sweeps:sweep_proxy_size"),
    "tsne": Study("t-SNE of the representation", "diagnostics:inspect_representation"),
}


def get_study(name: str) -> Study:
    if name not in STUDIES:
        raise EvenhandError(f"There is no study {name!r}. Choose from {', '.join(STUDIES)}.")
    return STUDIES[name]
