"""`evenhand app`: start the Streamlit server, and open a browser once it accepts connections."""

import os
import runpy
import secrets
import signal
import socket
import sys
import threading
import time
import webbrowser
from collections.abc import Sequence
from pathlib import Path

from trainer.runs import access
from trainer.utils import bootstrap
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

_APP_PATH = Path(__file__).resolve().parents[2] / "streamlit_app" / "app.py"
_DEFAULT_PORTS = range(8501, 8601)


def run_app(
    progress: Progress,
    port: int | None = None,
    host: str = "127.0.0.1",
    data_roots: Sequence[Path] = (),
    model_directories: Sequence[Path] = (),
    open_browser: bool = True,
) -> None:
    """Serve the dashboard in this process. Any `host` but loopback requires an access token."""
    host = host.strip("[]")  # URLs put an IPv6 address in brackets.
    _export_directories(access.ROOTS_VARIABLE, data_roots)
    _export_directories(access.MODELS_VARIABLE, model_directories)
    if not access.is_loopback(host) and not os.environ.get(access.TOKEN_VARIABLE):
        os.environ[access.TOKEN_VARIABLE] = secrets.token_urlsafe(24)
        os.environ[access.PRINTED_VARIABLE] = "1"
        progress.log_info(f"Access token: {os.environ[access.TOKEN_VARIABLE]}")
    policy = access.AccessPolicy.from_environment(host)
    policy.require_usable_token()

    port = _find_free_port(host, [port] if port else _DEFAULT_PORTS)
    client_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    threading.Thread(target=_print_url, args=(client_host, port, open_browser), daemon=True).start()
    # With a token, any Host header is safe. Without one, only loopback names are allowed.
    allowed_hosts = ["*"] if policy.needs_login else [host, "localhost", "127.0.0.1", "::1"]
    sys.argv = ["streamlit", "run", str(_APP_PATH), f"--server.address={host}"]
    sys.argv += [f"--server.port={port}", *(f"--server.allowedHosts={h}" for h in allowed_hosts)]
    # The server raises SIGINT again after a clean shutdown, which Streamlit reports as an abort.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
    bootstrap.load_package("streamlit_app")
    runpy.run_module("streamlit", run_name="__main__")


def _export_directories(variable: str, directories: Sequence[Path]) -> None:
    """Set the environment `variable` to the list of `directories`, if there are any."""
    for directory in directories:
        if not directory.is_dir():
            raise EvenhandError(f"There is no directory {str(directory)!r}.")
    if directories:
        os.environ[variable] = os.pathsep.join(str(path.resolve()) for path in directories)


def _find_free_port(host: str, ports: Sequence[int]) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            socket.create_server((host, port), family=family).close()
            return port
        except OSError as error:
            cause = error.strerror
    raise EvenhandError(f"Cannot listen on {host}, port {port}: {cause}.")


def _print_url(host: str, port: int, open_browser: bool) -> None:
    """Wait until the server accepts connections, then print its URL and optionally open it."""
    while True:
        try:
            socket.create_connection((host, port), timeout=1).close()
            break
        except OSError:
            time.sleep(0.05)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"Evenhand is at {url} (Ctrl+C stops it)", file=sys.stderr, flush=True)
    has_display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)
    if open_browser and has_display:
        webbrowser.open(url)
