"""The types of the public functions' `**options`, for type checkers and `inspect.signature`.

The fields of `TrainConfig` and `InputFormat` validate the values and supply the defaults.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, get_args

from trainer.audits.input_format import InputFormat, Resize
from trainer.data.source import Framing
from trainer.encoders.preprocessing import Normalisation
from trainer.models.config import Mode, Preset, TrainConfig


class LabelKeywords(TypedDict, total=False):
    target: str | None
    biases: Sequence[str] | None
    bias_text: Sequence[str]
    bins: Mapping[str, Sequence[float]]


class DataKeywords(LabelKeywords, total=False):
    id_column: str | None
    skew: float | None
    equal_classes: bool
    fraction: float
    split_seed: int


class EmbeddingKeywords(DataKeywords, total=False):
    preset: Preset
    backbone: str | Path | None
    normalise: Normalisation | None
    size: int | None
    framing: Framing | None
    embed_all: bool
    seed: int


class TrainKeywords(EmbeddingKeywords, total=False):
    methods: Sequence[str]
    mode: Mode | None
    network: str | None
    pretrained: bool | None
    settings: Mapping[str, float]
    tune: bool
    words: bool
    rejected: Sequence[int]
    accepted: Sequence[int]
    name: str | None
    terms: str | None


class InputKeywords(TypedDict, total=False):
    size: int | None
    resize: Resize | None
    crop_share: float
    normalise: Normalisation | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    bgr: bool


class SearchKeywords(EmbeddingKeywords, InputKeywords):
    pass


class RepairKeywords(SearchKeywords, total=False):
    words: bool
    rejected: Sequence[int]
    accepted: Sequence[int]


class AuditKeywords(LabelKeywords, InputKeywords):
    pass


def expand_options[F: Callable[..., Any]](**overrides: Any) -> Callable[[F], F]:
    """Return a decorator that shows each key of `**options: Unpack[...]` in the signature.

    `overrides` has the defaults that differ from the fields' own. Calls are not affected.
    """
    fields = InputFormat.model_fields | TrainConfig.model_fields
    defaults = {name: field.default for name, field in fields.items()} | overrides

    def set_signature(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, options = signature.parameters.values()
        parameters += [
            inspect.Parameter(name, options.KEYWORD_ONLY, default=defaults[name], annotation=hint)
            for name, hint in get_args(options.annotation)[0].__annotations__.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return set_signature
