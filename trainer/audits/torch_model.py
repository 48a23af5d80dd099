"""The predictor of a PyTorch module, including timm's and transformers' classifiers."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trainer.audits import onnx_metadata
from trainer.audits.external_model import ExternalPredictor, convert_scores, get_logits
from trainer.audits.input_format import InputFormat
from trainer.encoders.preprocessing import Preprocessing
from trainer.metrics.groups import Attribute
from trainer.utils.errors import EvenhandError, convert_validation_errors
from trainer.utils.option_names import format_option

type ImageToTensor = Callable[[Image.Image], Any]


class ModulePredictor(ExternalPredictor):
    """Runs `module`, a copy of `original` in evaluation mode, so that `original` never changes."""

    def __init__(
        self,
        original: nn.Module,
        preprocess: ImageToTensor | None,
        input_format: InputFormat,
        class_names: Sequence[str] = (),
    ) -> None:
        """`preprocess` defaults to what `input_format` states, or else to the model's own."""
        self.original, self.module = original, deepcopy(original).eval()
        if preprocess is None:
            preprocess = _make_preprocess(original, input_format)
            if input_format.resize == "face":
                with convert_validation_errors():
                    self.preprocessing = Preprocessing(framing="face", size=input_format.size or 0)
        elif not callable(preprocess):
            raise EvenhandError("`preprocess` must be a function from a PIL image to a tensor.")
        self.preprocess, stored_names = preprocess, _read_class_names(original)
        onnx_metadata.require_same_order(class_names, stored_names)
        self.class_names = class_names or stored_names

    def preprocess_image(self, image: Image.Image) -> Tensor:
        result = self.preprocess(image)
        if isinstance(result, Mapping):  # From a transformers image processor.
            result = result["pixel_values"][0]
        if not isinstance(result, Tensor | np.ndarray):
            raise EvenhandError(f"`preprocess` must return a tensor, not {type(result).__name__}.")
        tensor = torch.as_tensor(result).detach().cpu()
        return tensor.float() if tensor.is_floating_point() else tensor

    @torch.no_grad()
    def score_batch(self, inputs: Sequence[Tensor], classes: Attribute) -> np.ndarray:
        return convert_scores(self.run_module(inputs), len(inputs), classes)

    def run_module(self, inputs: Sequence[Tensor]) -> Any:
        """Return the module's first output for `inputs`, on its own device and in its own dtype."""
        parameter = next(self.module.parameters(), inputs[0])
        try:
            batch = torch.stack(list(inputs)).to(parameter.device)
            output = self.module(batch.to(parameter.dtype) if batch.is_floating_point() else batch)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise EvenhandError(f"The model failed on these images: {error}") from error
        return get_logits(output[0] if isinstance(output, tuple | list) else output)


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(module, "save_pretrained") and hasattr(module, "config")


def _read_class_names(module: Any) -> tuple[str, ...]:
    """Return the class names in the configuration of `module`, unless they are placeholders."""
    if is_transformers_model(module):
        names = [name for _, name in sorted(module.config.id2label.items())]
    else:
        names = getattr(module, "pretrained_cfg", {}).get("label_names") or []
    is_placeholder = names == [f"LABEL_{index}" for index in range(len(names))]
    return () if is_placeholder else tuple(map(str, names))


def _make_preprocess(module: Any, input_format: InputFormat) -> ImageToTensor:
    """Return the preprocessing that `input_format` states, or else that which `module` records."""
    if input_format.resize:
        if not input_format.size:
            raise EvenhandError(f"Give the model's training size ({format_option('size')}).")
        return partial(_apply_input_format, input_format, input_format.get_scaling(3))
    stated = {name for name in input_format.model_fields_set if getattr(input_format, name)}
    if hasattr(module, "pretrained_cfg") and stated <= {"size"}:
        from timm.data import create_transform, resolve_model_data_config

        config = resolve_model_data_config(module)
        # A vision transformer that is created at another size keeps its original configuration.
        fixed_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
        if size := (input_format.size and (input_format.size,) * 2) or fixed_size:
            config["input_size"] = (config["input_size"][0], *size)
        return create_transform(**config)
    if is_transformers_model(module) and module.name_or_path and not stated:
        from transformers import AutoImageProcessor

        try:
            return AutoImageProcessor.from_pretrained(module.name_or_path, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = f"{module.name_or_path} has no image processor."
            raise EvenhandError(f"{cause} {_describe_preprocess_options()}") from error
    raise EvenhandError(_describe_preprocess_options())


def _describe_preprocess_options() -> str:
    options = ", ".join(map(format_option, ("resize", "size", "normalise")))
    return (
        f"Say how the model's images are prepared: with all of {options}, or in Python with "
        "`preprocess`, a function from a PIL image to a tensor."
    )


def _apply_input_format(
    input_format: InputFormat, scaling: tuple[np.ndarray, np.ndarray], image: Image.Image
) -> np.ndarray:
    assert input_format.size
    pixels = np.asarray(input_format.resize_image(image, (input_format.size,) * 2))
    pixels = (pixels / np.float32(255) - scaling[0]) / scaling[1]
    return np.ascontiguousarray(
        (pixels[..., ::-1] if input_format.bgr else pixels).transpose(2, 0, 1)
    )
