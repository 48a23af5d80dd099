"""The behaviour of other operating systems and devices, simulated with mocks."""

import shutil
import subprocess
import sys
import threading
from pathlib import Path

import cv2.data
import onnxruntime
import pytest
import timm
import torch
from helpers import load_portrait

from trainer.encoders import download, faces, runtime
from trainer.encoders.base import BackboneCard
from trainer.encoders.networks import PixelEncoder, get_memory_format
from trainer.training.distributed import convert_batch_norm
from trainer.utils import files
from trainer.utils.progress import Progress


def test_replacing_a_locked_file_is_retried(tmp_path, monkeypatch):
    errors = [PermissionError()] * 2
    original_replace = Path.replace

    def replace_unless_locked(source, destination):
        if errors:
            raise errors.pop()
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    files.write_text(tmp_path / "state.json", "new")
    assert (tmp_path / "state.json").read_text() == "new"
    errors += [PermissionError()] * 99
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)
    with pytest.raises(PermissionError):
        files.write_text(tmp_path / "state.json", "newer")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_the_cascade_loads_from_a_non_ascii_directory(tmp_path, monkeypatch):
    directory = shutil.copytree(cv2.data.haarcascades, tmp_path / "Пётр")
    classifier_class = cv2.CascadeClassifier

    def create_as_on_windows(path=""):
        return classifier_class(path) if path and path.isascii() else classifier_class()

    monkeypatch.setattr(cv2.data, "haarcascades", str(directory))
    monkeypatch.setattr(cv2, "CascadeClassifier", create_as_on_windows)
    monkeypatch.setattr(faces, "_thread_local", threading.local())
    frames = faces._propose_frames(load_portrait().convert("L"), 1, 0)
    assert any(abs(frame.x - 222) < 25 and abs(frame.y - 115) < 40 for frame in frames)


def test_sync_batch_norm_keeps_timm_s_activations():
    network = timm.create_model("test_efficientnet").eval()
    pixels = torch.randn(2, 3, 32, 32)
    expected = network.forward_features(pixels)
    converted = convert_batch_norm(network).eval()
    assert any(isinstance(module, torch.nn.SyncBatchNorm) for module in converted.modules())
    assert torch.allclose(converted.forward_features(pixels), expected, rtol=1e-4, atol=1e-12)


def test_the_memory_format_is_channels_last_except_on_mps():
    card = BackboneCard(name="timm/test_resnet", revision="", features="", pretrained=False)
    weight = next(PixelEncoder(card, 32).move_to_device(torch.device("cpu")).parameters())
    assert weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()
    assert get_memory_format(torch.device("mps")) == torch.contiguous_format


def test_cuda_opens_on_this_process_s_gpu_and_prints_no_result(monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(runtime, "can_use_cuda", lambda: True)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load"))
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda model, options, providers: providers
    )
    (_, options), _ = runtime.open_session(b"", prefer_cuda=True)
    assert options["device_id"] == "3"
    assert tuple(capsys.readouterr()) == ("", "Failed to load\n")


def test_a_xet_download_counts_each_byte_once(tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub", "2")  # Earlier ones have no such reporter.
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    class CountingProgress(Progress):
        total = 0

        def advance(self, amount=1):
            self.total += amount

    class Report:
        total_bytes = total_bytes_completed = total_transfer_bytes_completed = 5_000_000
        total_bytes_completion_rate = total_transfer_bytes_completion_rate = 1

    def download_with_xet(*arguments, tqdm_class, **options):
        bars = XetDownloadProgressReporter(
            reconstruction_desc="", log_level=0, tqdm_class=tqdm_class
        )
        bars.update_progress(Report)
        return tmp_path

    monkeypatch.setattr(download, "_require_response", lambda url: None)
    monkeypatch.setattr(download.huggingface_hub, "hf_hub_download", download_with_xet)
    progress = CountingProgress()
    download.download_from_hub("a/b", "main", "weights", tmp_path, progress, "")
    assert progress.total == 5


@pytest.mark.parametrize(("requested", "expected"), [("1500000000", 86_400), ("30", 30)])
def test_the_hub_timeout_is_capped_at_one_day(requested, expected, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", requested)
    program = "import trainer, huggingface_hub.constants as hub; print(hub.HF_HUB_ETAG_TIMEOUT)"
    assert int(subprocess.check_output([sys.executable, "-c", program])) == expected
