"""The options of a training run, from which the command line and the form are generated."""

import shlex
from pathlib import Path
from typing import Any, Literal, Self

from trainer.data.dataset import DATA_PLACEHOLDER, DataConfig
from trainer.data.source import Framing
from trainer.data.sources import demo
from trainer.encoders import dinov2
from trainer.encoders.backbones import EncoderRequest, default, onnx_file
from trainer.encoders.local_weights import PREFIX, parse_directory
from trainer.encoders.preprocessing import Normalisation
from trainer.methods import registry, settings
from trainer.methods.about import Number, Regime
from trainer.utils import parallel
from trainer.utils.errors import EvenhandError
from trainer.utils.limits import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from trainer.utils.options import Option, define_option, list_options
from trainer.utils.text import format_names

Mode = Literal["fast", "full"]
Preset = Literal["stable", "accurate", "best", "paper"]

_PREFERRED_FOR_FINE_TUNING = ("echo-pd", "active-pd")


class TrainConfig(DataConfig):
    """The options that determine a run's models.

    A field made by `define_option` is an argument of `trainer.train`, an option of `evenhand train`
    and a control in the sidebar. It is saved in the card, and printed in the report's command.
    """

    methods: tuple[str, ...] = define_option(
        (), "a name from `evenhand list`, or your own FILE.py", flag="--method", metavar="NAME"
    )
    mode: Mode | None = define_option(None, "a head on a frozen backbone, or a whole network")
    preset: Preset = define_option(
        "stable",
        "accurate takes richer features; best goes on to fine-tune the backbone; paper is Echoes' "
        "own recipe, in full mode",
    )
    backbone: str | None = define_option(
        None, "for fast mode: a timm name, hf-hub:REPO, local-dir:DIR, or FILE.onnx", metavar="NAME"
    )
    normalise: Normalisation | None = define_option(
        None, "how an ONNX backbone's float pixels are scaled; default imagenet"
    )
    network: str | None = define_option(
        None, "for full mode: timm/NAME or torchvision/NAME", metavar="NAME"
    )
    pretrained: bool | None = define_option(
        None, "fine-tune the network; the default but for the paper preset", off="--from-scratch"
    )
    size: int | None = define_option(
        None,
        "default 210; 126 for faces and some tiny images; or a backbone's own",
        metavar="PIXELS",
        ge=MIN_IMAGE_SIZE,
        le=MAX_IMAGE_SIZE,
    )
    framing: Framing | None = define_option(
        None, "the whole image, the default, or its largest face"
    )
    embed_all: bool = define_option(
        False, "embed every image of a large data set, and not a sample and the hard ones"
    )
    seed: int = define_option(0, "the seed for training", metavar="N", ge=0, lt=2**32)
    settings: dict[str, Number] = define_option(
        {}, "a setting, as in weight_decay=0.1", flag="--set", metavar="NAME=NUMBER"
    )
    tune: bool = define_option(False, "try six settings of each method", off="--no-tune")
    words: bool = define_option(
        False, "also search an image-text model's vocabulary, as for age; downloads 813 MB, once"
    )
    rejected: tuple[int, ...] = define_option(
        (), "a found shortcut that no method should counter", flag="--reject", metavar="NUMBER"
    )
    accepted: tuple[int, ...] = define_option(
        (),
        "an unclear finding that is a shortcut, to be countered",
        flag="--accept",
        metavar="NUMBER",
    )
    name: str | None = define_option(None, "what to call the task")
    terms: str | None = define_option(
        None, "the data's terms of use, for the cards", metavar="TEXT"
    )

    @property
    def regime(self) -> Regime:
        if self.preset == "paper":
            return "paper"
        is_full = self.mode == "full" or self.network or self.pretrained is not None
        return "full" if is_full else "fast"

    @property
    def is_pretrained(self) -> bool:
        return self.preset != "paper" if self.pretrained is None else self.pretrained

    @property
    def default_methods(self) -> tuple[str, ...]:
        """The methods to train if `methods` is empty. From scratch, none may need the backbone."""
        return tuple(
            name
            for name in registry.DEFAULT_METHODS
            if self.is_pretrained or name != registry.DEFAULT_LABEL_FREE
        )

    @property
    def fine_tuned_methods(self) -> list[str]:
        """The methods to fine-tune. Each takes minutes, so proxy methods exclude all others."""
        methods = (self.methods or self.default_methods) if self.preset == "best" else ()
        supported = [name for name in methods if registry.get_about(name).can_fine_tune]
        return [name for name in supported if name in _PREFERRED_FOR_FINE_TUNING] or supported

    @property
    def local_directories(self) -> dict[str, Path]:
        """The directory of each option that names a network by timm's `local-dir:`."""
        directories = {
            name: parse_directory(getattr(self, name)) for name in ("backbone", "network")
        }
        return {name: path for name, path in directories.items() if path}

    def get_preset(self, method: str) -> Preset:
        is_frozen = self.preset == "best" and method not in self.fine_tuned_methods
        return "stable" if is_frozen else self.preset

    def get_settings(self, method: str) -> dict[str, Number]:
        is_fine_tuned = method in self.fine_tuned_methods
        # An untrained network has no features to fit Echoes' biased model on.
        overrides = self.settings if self.is_pretrained else {"rounds": 0, **self.settings}
        return settings.resolve_settings(method, self.regime, overrides, is_fine_tuned)

    def get_variants(self, method: str) -> list[dict[str, Number]]:
        return settings.list_variants(method, self.regime, self.settings, self.tune)

    def make_encoder_request(self, framing: Framing, data_size: int | None) -> EncoderRequest:
        """Return fast mode's encoder. The data's layout supplies `framing` and `data_size`."""
        name, is_accurate = self.backbone or dinov2.NAME, self.preset == "accurate"
        framing = self.framing or framing
        return EncoderRequest(name, framing, self.size, data_size, is_accurate, self.normalise)

    def check(self) -> None:
        """Raise `EvenhandError` if the options conflict. It reads no image."""
        if self.mode == "fast" and self.regime != "fast":
            raise EvenhandError("A network, pretraining and the paper preset are for full mode.")
        if self.preset in ("accurate", "best") and self.regime != "fast":
            raise EvenhandError(f"The {self.preset} preset is for fast mode.")
        if self.preset == "best" and onnx_file.claims(self.backbone or ""):
            raise EvenhandError("The best preset cannot fine-tune an ONNX file. Name a timm model.")
        if self.preset == "best" and parallel.get_process_count() > 1:
            raise EvenhandError("The best preset runs in one process. Start it without torchrun.")
        if self.backbone and self.regime != "fast":
            raise EvenhandError("A backbone is for fast mode. Full mode trains a network instead.")
        if self.preset == "accurate" and not default.claims(self.backbone or dinov2.NAME):
            raise EvenhandError("The accurate preset is for the default backbone.")
        if self.normalise and not onnx_file.claims(self.backbone or ""):
            raise EvenhandError("Only an ONNX backbone needs to be told how to normalise.")
        methods = self.methods or self.default_methods
        if len({registry.get_name(method) for method in methods}) < len(set(methods)):
            raise EvenhandError("Two of the methods' files have the same name. Rename one.")
        if conflicting := set(self.rejected) & set(self.accepted):
            raise EvenhandError(f"Shortcut {min(conflicting)} is both accepted and rejected.")
        has_decisions = self.rejected or self.accepted
        if has_decisions and not any(registry.get_about(name).uses_search for name in methods):
            raise EvenhandError(
                "Only echo-pd and echoes use the shortcuts found, and neither is being trained."
            )
        if self.preset == "best" and not self.fine_tuned_methods:
            names = [name for name, about in registry.list_methods().items() if about.can_fine_tune]
            raise EvenhandError(f"The best preset can only fine-tune {format_names(names)}.")
        settings.validate_setting_names(map(self.get_settings, methods), self.settings)

    def resolve_paths(self) -> Self:
        """Return a copy with absolute method and backbone paths, for use in another process."""
        update: dict[str, Any] = {"methods": tuple(map(registry.resolve_method, self.methods))}
        if self.backbone and onnx_file.claims(self.backbone):
            update["backbone"] = str(Path(self.backbone).expanduser().absolute())
        update |= {name: f"{PREFIX}{path}" for name, path in self.local_directories.items()}
        return self.model_copy(update=update)

    def make_card_config(self, method: str) -> Self:
        """Return a copy that trains only `method` and holds no local path."""
        uses_search = registry.get_about(method).uses_search
        resolved = self.get_settings(method)
        is_file = onnx_file.claims(self.backbone or "")
        return self.model_copy(
            update={
                "data": demo.NAME if self.data == demo.NAME else DATA_PLACEHOLDER,
                "confine_to": None,
                "methods": (Path(method).name,),
                "preset": self.get_preset(method),
                "backbone": Path(self.backbone or "").name if is_file else self.backbone,
                "settings": {name: v for name, v in resolved.items() if name in self.settings},
                "rejected": self.rejected if uses_search else (),
                "accepted": self.accepted if uses_search else (),
            }
            | {name: PREFIX + path.name for name, path in self.local_directories.items()}
        )

    def to_command(self) -> str:
        """Return the equivalent `evenhand train` command, without the default options."""
        arguments = ["evenhand", "train", str(self.data)]
        for option in list_options(type(self)):
            value = getattr(self, option.name)
            if value != option.default:
                arguments += _format_option(option, value)
        return shlex.join(arguments)


def _format_option(option: Option, value: Any) -> list[str]:
    if isinstance(value, bool) or value == ():
        return [option.flag if value else option.off]
    if isinstance(value, dict):
        value = tuple(f"{key}={','.join(map(str, _to_tuple(item)))}" for key, item in value.items())
    return [f"{option.flag}={item}" for item in _to_tuple(value)]


def _to_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
