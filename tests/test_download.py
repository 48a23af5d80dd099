"""The backbone's download, from a local mock of the hub that fails or hangs."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import huggingface_hub
import pytest
from pages import click_button, get_visible_text, open_app

from trainer.encoders import dinov2, download
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import SILENT

CONTENT = b"weights" * 1000


class HubHandler(BaseHTTPRequestHandler):
    """Serves `CONTENT` at every path, with the fault that `server.fault` names."""

    def do_HEAD(self):
        self.server.request_count += 1
        if self.server.fault == "no response":
            self.server.is_closing.wait()
            return
        self.send_response({"forbidden": 403, "unavailable": 503}.get(self.server.fault, 200))
        self.send_header("X-Repo-Commit", dinov2.REVISION)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", len(CONTENT))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT[:100] if self.server.fault else CONTENT)
        if self.server.fault == "stalled":
            self.server.is_closing.wait()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The mock server, which this process and its children use as the hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.fault, server.request_count, server.is_closing = None, 0, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        constants = settings | {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        for name, value in (settings | {"HF_ENDPOINT": endpoint, "no_proxy": "*"}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("EVENHAND_BACKBONE", raising=False)
        yield server
        server.is_closing.set()
        server.shutdown()


@pytest.mark.parametrize("fault", ["no response", "stalled", "truncated", "unavailable"])
def test_a_failed_download_leaves_no_weights_and_can_be_repeated(fault, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(dinov2, "WEIGHTS_SHA256", hashlib.sha256(CONTENT).hexdigest())
    destination = tmp_path / "weights"
    hub.fault = fault
    with monkeypatch.context() as patch, mock.patch("time.sleep"):  # The client sleeps to retry.
        if fault == "no response":
            patch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
            patch.setattr(download, "_MIN_RESPONSE_TIMEOUT_SECONDS", 0)
        elif fault == "stalled":
            patch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
        with pytest.raises(EvenhandError, match=r"could not be downloaded.*set EVENHAND_BACKBONE"):
            download.fetch_dinov2_weights(destination, SILENT)
    assert not list(tmp_path.glob("*.safetensors")) and not destination.exists()
    assert fault != "no response" or hub.request_count <= 1

    hub.fault = None
    download.fetch_dinov2_weights(destination, SILENT)
    assert destination.read_bytes() == CONTENT


def test_the_try_page_reports_a_failed_download_and_wrong_weights(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENHAND_HOME", str(tmp_path / "home"))
    hub.fault = "forbidden"
    app = open_app()
    assert "could not be downloaded" in get_visible_text(app.main)
    assert "Review and train" in get_visible_text(app.sidebar)
    hub.fault = None
    assert "is not the expected backbone" in get_visible_text(click_button(app, "Try again").main)
    assert [path.suffix for path in (tmp_path / "home" / "backbones").iterdir()] in ([], [".lock"])
