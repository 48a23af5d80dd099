"""Downloading weights from Hugging Face."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import httpx
from tqdm import tqdm

from trainer.encoders import dinov2
from trainer.utils import files, limits
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

_WEIGHTS_FILE = "model.safetensors"
_WEIGHTS_MEGABYTES = 88
_MIN_RESPONSE_TIMEOUT_SECONDS = 60
_MANUAL_STEPS = (
    f"save https://huggingface.co/{dinov2.NAME}/resolve/{dinov2.REVISION}/{_WEIGHTS_FILE} "
    "in a directory, set EVENHAND_BACKBONE to that directory, and start again."
)


def fetch_dinov2_weights(destination: Path, progress: Progress) -> None:
    """Copy the weights from EVENHAND_BACKBONE or the hub to `destination`, after a hash check."""
    if directory := os.environ.get("EVENHAND_BACKBONE"):
        weights = Path(directory).expanduser() / _WEIGHTS_FILE
        if not weights.is_file():
            raise EvenhandError(f"EVENHAND_BACKBONE has no {weights}. To get it, {_MANUAL_STEPS}")
    else:
        progress.start_stage("Downloading the DINOv2 backbone (MB)", _WEIGHTS_MEGABYTES)
        weights = download_from_hub(
            dinov2.NAME, dinov2.REVISION, _WEIGHTS_FILE, destination.parent, progress, _MANUAL_STEPS
        )
    with weights.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != dinov2.WEIGHTS_SHA256:
            raise EvenhandError(f"{weights} is not the expected backbone. Instead, {_MANUAL_STEPS}")
    shutil.copyfile(weights, destination)


def find_cached_file(model: str, filename: str, revision: str | None) -> Path | None:
    """Return the path of `filename` of `model` in the standard Hugging Face cache, if any."""
    path = huggingface_hub.try_to_load_from_cache(model, filename, revision=revision)
    return Path(path) if isinstance(path, str) else None


def download_from_hub(
    model: str, revision: str, filename: str, directory: Path, progress: Progress, manual_steps: str
) -> Path:
    """Download `filename` of `model` into `directory`, and advance `progress` once per megabyte.

    A file in the standard Hugging Face cache is copied from there. If the download fails, the error
    message ends with `manual_steps`.
    """
    is_offline = huggingface_hub.is_offline_mode()
    # Offline, the latest cached revision is the only alternative to failing.
    for candidate in (revision, None) if is_offline else (revision,):
        if cached_path := find_cached_file(model, filename, candidate):
            with files.create_file(directory / filename) as temporary_path:
                shutil.copyfile(cached_path, temporary_path)
            progress.advance(cached_path.stat().st_size // limits.MEGABYTE)
            return directory / filename
    if is_offline:
        raise EvenhandError(
            f"{model} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set. Unset it, run "
            f"`hf download {model}` online, or {manual_steps}"
        )

    class ProgressBar(tqdm):
        byte_count = 0

        def update(self, n: Any = 1) -> None:
            previous_megabytes = self.byte_count // limits.MEGABYTE
            self.byte_count += int(n)
            if megabytes := self.byte_count // limits.MEGABYTE - previous_megabytes:
                progress.advance(megabytes)

        def update_transfer(self, n: int = 1) -> None:
            """Ignore `n`. A Xet download would count each byte on arrival and again on write."""

        def set_transfer_postfix_str(self, *args: Any, **kwargs: Any) -> None:
            pass

    try:
        _require_response(huggingface_hub.hf_hub_url(model, filename, revision=revision))
        path = huggingface_hub.hf_hub_download(
            model, filename, revision=revision, local_dir=directory, tqdm_class=ProgressBar
        )
    except Exception as error:  # The client propagates the errors of several HTTP libraries.
        raise EvenhandError(
            f"{model} could not be downloaded ({type(error).__name__}). Check the "
            f"connection to huggingface.co and try again. Or, on any machine, {manual_steps}"
        ) from error
    return Path(path)


def _require_response(url: str) -> None:
    """Raise if a request to `url` times out. The hub's client would retry it for over 6 minutes."""
    timeout = max(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, _MIN_RESPONSE_TIMEOUT_SECONDS)
    # Other errors are immediate, and the download retries or reports them.
    with suppress(httpx.NetworkError, httpx.ProtocolError, huggingface_hub.errors.HfHubHTTPError):
        huggingface_hub.get_hf_file_metadata(url, timeout=timeout)
