"""Descriptions of a run's non-default options, and of those that differ between runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.models.config import TrainConfig
from trainer.runs.store import Run
from trainer.utils.errors import EvenhandError
from trainer.utils.options import list_options

# Options that do not affect the model.
_METADATA_OPTIONS = ("name", "terms")
_OPTION_LABELS = {
    "rejected": "rejected finding",
    "accepted": "accepted finding",
    "id_column": "kept together by",
    "bins": "bands",
    "settings": "",
}


def describe_differences(runs: Sequence[Run]) -> dict[Run, str]:
    """Describe, for each of `runs`, the options that vary among the runs on its data, if any."""
    configs_by_data: dict[object, dict[Run, TrainConfig]] = defaultdict(dict)
    for run in runs:
        with suppress(EvenhandError):  # A damaged run is reported when it is opened.
            config = run.read_record().config
            configs_by_data[config.data][run] = config
    descriptions = dict.fromkeys(runs, "")
    for configs in configs_by_data.values():
        varying = [
            field.name
            for field in list_options(TrainConfig)
            if field.name not in _METADATA_OPTIONS
            if len({repr(getattr(config, field.name)) for config in configs.values()}) > 1
        ]
        if varying:
            for run, config in configs.items():
                descriptions[run] = (
                    "; ".join(describe_options(config, varying)) or "default options"
                )
    return descriptions


def describe_options(config: TrainConfig, names: Iterable[str]) -> list[str]:
    """Format each option in `names` that is not at its default in `config`, as in "seed 3"."""
    return [
        _format_option(name, getattr(config, name))
        for name in names
        if getattr(config, name) != TrainConfig.model_fields[name].default
    ]


def _format_option(name: str, value: Any) -> str:
    label = _OPTION_LABELS.get(name, name.replace("_", " "))
    if name == "id_column" and not value:
        return "no id column"
    if isinstance(value, bool):
        return label if value else f"not {label}"
    if value == ():
        return f"no {label}"
    if name in ("methods", "backbone"):  # They may be paths, of which the file name suffices.
        value = tuple(Path(path).name for path in (value if name == "methods" else [value]))
    return f"{label} {_format_value(value)}".strip()


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_value(item)}" for key, item in value.items())
    if isinstance(value, tuple):
        return ", ".join(map(_format_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
