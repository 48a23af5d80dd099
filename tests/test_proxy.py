"""A dashboard on the loopback address refuses forwarded requests unless sign-in is on."""

import http.client
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from helpers import wait_until

import trainer
from trainer.runs.access import AccessPolicy

APP_PATH = Path(trainer.__file__).parents[1] / "streamlit_app" / "app.py"
WEBSOCKET_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Protocol": "streamlit",
}
FORWARDED_HEADERS = [
    {"X-Forwarded-For": "192.0.2.7"},
    {"X-Forwarded-Proto": "https"},
    {"Forwarded": "for=192.0.2.7"},
    {"X-Real-IP": "192.0.2.7"},
    {"CF-Connecting-IP": "192.0.2.7"},
    {"Via": "1.1 proxy"},
    {"Host": "dashboard.example"},
    {"Origin": "http://localhost:80"},
]


@pytest.fixture(scope="module")
def port():
    """The port of a dashboard that plain `streamlit run` serves, with no token."""
    with socket.create_server(("127.0.0.1", 0)) as unused_socket:
        port = unused_socket.getsockname()[1]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "streamlit", "run", APP_PATH, f"--server.port={port}"]
    with subprocess.Popen(command) as server:
        try:
            wait_until(is_listening)
            yield port
        finally:
            server.kill()


def send_request(port, path, headers, method="GET"):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("headers", FORWARDED_HEADERS, ids=lambda headers: next(iter(headers)))
def test_a_forwarded_request_is_refused_on_every_route(port, headers):
    status, body = send_request(port, "/", headers)
    assert (status, "EVENHAND_TOKEN" in body) == (403, True)
    assert send_request(port, "/_stcore/upload_file/a/b", headers, "PUT") == (status, body)
    assert send_request(port, "/_stcore/stream", WEBSOCKET_HEADERS | headers)[0] == 403


@pytest.mark.parametrize("host", ["127.0.0.1:{port}", "localhost:9000", "[::1]:{port}"])
def test_a_local_browser_and_an_ssh_tunnel_are_served(port, host):
    host = host.format(port=port)
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert send_request(port, "/", headers)[0] == 200
    assert send_request(port, "/_stcore/stream", WEBSOCKET_HEADERS | headers)[0] == 101


@pytest.mark.parametrize("headers", FORWARDED_HEADERS, ids=lambda headers: next(iter(headers)))
def test_only_a_token_admits_forwarded_requests(headers, tmp_path):
    assert AccessPolicy("127.0.0.1", "", [tmp_path]).rejects_request(headers)
    assert not AccessPolicy("127.0.0.1", "a token for this test", []).rejects_request(headers)
