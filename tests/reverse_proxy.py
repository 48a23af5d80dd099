"""A reverse proxy on the loopback address that serves an app under a path prefix."""

import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

PREFIX = "/tools/evenhand"


class _ProxyHandler(socketserver.StreamRequestHandler):
    """Forwards one request, or one websocket, for each connection."""

    def handle(self):
        head = b""
        while line := self.rfile.readline().rstrip(b"\r\n"):
            head += line + b"\r\n"
        head, match_count = re.subn(rb"^(\w+ )%s/" % PREFIX.encode(), rb"\1/", head)
        if not match_count:
            self.wfile.write(b"HTTP/1.1 404 Not Found\r\nConnection: close\r\n\r\n")
            return
        head = re.sub(rb"(?im)^connection: keep-alive", b"Connection: close", head)
        with suppress(OSError), socket.create_connection(self.server.upstream) as upstream:
            upstream.sendall(head + b"X-Forwarded-For: 127.0.0.1\r\n\r\n")
            sender = threading.Thread(target=_relay, args=(self.rfile.read1, upstream))
            sender.start()
            _relay(upstream.recv, self.connection)
            sender.join()


def _relay(read, destination):
    with suppress(OSError):
        while chunk := read(65536):
            destination.sendall(chunk)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


@contextmanager
def start_proxy(upstream_url):
    """Yield the URL at which the proxy serves `upstream_url`."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _ProxyHandler) as server:
        upstream = urlsplit(upstream_url)
        server.upstream, server.daemon_threads = (upstream.hostname, upstream.port), True
        server.socket.listen(100)  # A page load opens many connections at once.
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}{PREFIX}"
        finally:
            server.shutdown()
