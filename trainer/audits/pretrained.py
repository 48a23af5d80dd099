"""Loading and saving timm and transformers classifiers. Only safetensors weights are read."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors.torch import save_model
from torch import nn

from trainer.audits.torch_model import ModulePredictor, is_transformers_model
from trainer.encoders.torch_device import choose_device
from trainer.utils import files
from trainer.utils.errors import EvenhandError

_CONFIG_FILE, _WEIGHTS_FILE = "config.json", "model.safetensors"


def load_pretrained(name: str) -> nn.Module:
    """Return the classifier in the directory `name`, or else in that repository of the hub."""
    try:
        config = json.loads(_fetch_file(name, _CONFIG_FILE).read_bytes())
        module = _load_transformers(name) if "model_type" in config else _load_timm(name, config)
    except EvenhandError:
        raise
    except Exception as error:  # The libraries' errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise EvenhandError(
            f"{name} cannot be loaded as a timm or transformers classifier with {_CONFIG_FILE} and "
            f"{_WEIGHTS_FILE}: {cause}"
        ) from error
    return module.to(choose_device())


def require_savable(module: nn.Module, destination: Path) -> None:
    """Raise unless `save_module` can write `module` to `destination`."""
    has_config = is_transformers_model(module) or hasattr(module, "loaded_model_args")
    if destination.suffix != ".safetensors" and (destination.suffix == ".onnx" or not has_config):
        raise EvenhandError(
            f"A module cannot be saved as {destination.name}. Name a .safetensors file for its "
            "weights, or a directory for a transformers model or a timm model's name."
        )


def save_module(module: Any, predictor: ModulePredictor, destination: Path) -> None:
    """Write the weights of `module` to a .safetensors file, or else a directory for its library."""
    if destination.suffix == ".safetensors":
        with files.create_file(destination) as path:
            save_model(module, str(path))
        return
    with files.create_directory(destination) as directory:
        if is_transformers_model(module):
            module.save_pretrained(directory)
            if hasattr(predictor.preprocess, "save_pretrained"):
                predictor.preprocess.save_pretrained(directory)
        else:
            from timm.models import save_for_hf

            config = {"label_names": list(predictor.class_names)} if predictor.class_names else {}
            save_for_hf(
                module, directory, config, module.loaded_model_args, safe_serialization=True
            )


def _fetch_file(name: str, file_name: str) -> Path:
    """Return `file_name` in the directory `name`, or else download it from that repository."""
    if Path(name).is_dir():
        return Path(name, file_name)
    return Path(huggingface_hub.hf_hub_download(name, file_name))


def _load_transformers(name: str) -> nn.Module:
    from transformers import AutoModelForImageClassification

    module, report = AutoModelForImageClassification.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:  # The library would fill them with random values.
        raise EvenhandError(f"{name} is no classifier: it lacks {min(report['missing_keys'])}.")
    return module


def _load_timm(name: str, config: dict[str, Any]) -> nn.Module:
    import timm

    _fetch_file(name, _WEIGHTS_FILE).stat()  # timm would fall back on pickled weights.
    prefix = "local-dir" if Path(name).is_dir() else "hf-hub"
    module = timm.create_model(f"{prefix}:{name}", pretrained=True)
    if not module.num_classes:
        raise EvenhandError(f"{name} is no classifier: it has no classes.")
    # timm does not keep the arguments that it needs to create the same network again.
    module.loaded_model_args = config.get("model_args")
    return module
