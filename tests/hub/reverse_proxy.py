"""A reverse proxy on loopback that behaves like nginx with its default settings."""

import threading
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.ports import LOOPBACK

MAX_BODY_BYTES = 1024 * 1024
HOP_HEADERS = ("host", "connection", "transfer-encoding", "content-length", "date", "server")


class ReverseProxy(ThreadingHTTPServer):
    """Forwards the requests under `prefix` to `upstream_port`."""

    def __init__(self, upstream_port, prefix=""):
        super().__init__((LOOPBACK, 0), ForwardingHandler)
        self.upstream_port = upstream_port
        self.prefix = prefix
        self.strips_prefix = True
        self.added_headers = {}
        self.blocked_path = None
        self.max_body_bytes = MAX_BODY_BYTES
        self.origin = f"http://{LOOPBACK}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def get_bus_url(self, token):
        return self.origin.replace("://", f"://:{token}@") + self.prefix

    def close(self):
        self.shutdown()
        self.server_close()


class ForwardingHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_blocked = proxy.blocked_path and proxy.blocked_path in self.path
        if is_blocked or not self.path.startswith(f"{proxy.prefix}/"):
            self.send_error(404)
        elif len(body) > proxy.max_body_bytes:
            self.send_error(413)
        else:
            self.call_upstream(proxy, body)

    def call_upstream(self, proxy, body):
        path = self.path.removeprefix(proxy.prefix) if proxy.strips_prefix else self.path
        headers = filter_headers(self.headers.items()) | proxy.added_headers
        upstream = HTTPConnection(LOOPBACK, proxy.upstream_port)
        # A long poll outlives its client, or the hub.
        with closing(upstream), suppress(ConnectionError):
            upstream.request(self.command, path, body, headers)
            response = upstream.getresponse()
            content = response.read()
            self.send_response(response.status)
            for name, value in filter_headers(response.getheaders()).items():
                self.send_header(name, value)
            self.send_header("content-length", len(content))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = handle_request

    def log_message(self, *arguments):
        """Keep requests out of the test's output."""


def filter_headers(headers):
    return {name: value for name, value in headers if name.lower() not in HOP_HEADERS}
