"""Runs the webhook sender against a loopback server that plays five tenants' endpoints."""

import hmac
import importlib
import json
import logging
import os
import secrets
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EVENT_COUNTS = {"bulk": 60, "small": 3, "flaky": 3, "throttling": 3, "gone": 3}
# The status with which an endpoint responds to the first attempt of each webhook.
FIRST_STATUSES = {"flaky": HTTPStatus.BAD_GATEWAY, "throttling": HTTPStatus.TOO_MANY_REQUESTS}
SECRETS = {tenant: secrets.token_hex() for tenant in EVENT_COUNTS}
RESPONSE_DELAY = 0.05

lock = threading.Lock()
attempt_counts: Counter[str] = Counter()
active_counts: Counter[str] = Counter()
peak_counts: Counter[str] = Counter()
# The tenant of each accepted webhook, in order of arrival.
deliveries: list[str] = []


class EndpointHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        tenant = self.path.removeprefix("/")
        with lock:
            active_counts[tenant] += 1
            peak_counts[tenant] = max(peak_counts[tenant], active_counts[tenant])
        status = self.choose_status(tenant, self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(RESPONSE_DELAY)
        with lock:
            active_counts[tenant] -= 1
            if status == HTTPStatus.OK:
                deliveries.append(tenant)
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()

    def choose_status(self, tenant: str, body: bytes) -> HTTPStatus:
        webhook_id = self.headers["Webhook-Id"]
        signature = sender.sign_webhook(SECRETS[tenant], webhook_id, body)
        if not hmac.compare_digest(signature, self.headers["Webhook-Signature"]):
            return HTTPStatus.UNAUTHORIZED
        if tenant == "gone":
            return HTTPStatus.GONE
        attempt_counts[webhook_id] += 1
        if attempt_counts[webhook_id] == 1:
            return FIRST_STATUSES.get(tenant, HTTPStatus.OK)
        return HTTPStatus.OK

    def log_message(self, format: str, *arguments: object) -> None:
        """Suppress the access log."""


logging.getLogger("sendoff").setLevel(logging.ERROR)

with (
    tempfile.TemporaryDirectory() as directory,
    ThreadingHTTPServer(("127.0.0.1", 0), EndpointHandler) as server,
):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoints = {
        tenant: {"url": f"http://127.0.0.1:{server.server_port}/{tenant}", "secret": secret}
        for tenant, secret in SECRETS.items()
    }
    os.environ["SENDOFF_URL"] = f"sqlite:///{directory}/webhooks.db"
    os.environ["WEBHOOK_ENDPOINTS"] = json.dumps(endpoints)
    os.environ["no_proxy"] = "127.0.0.1"
    sender = importlib.import_module("sender")  # It reads the environment on import.

    with closing(sender.app) as app:
        for tenant, event_count in EVENT_COUNTS.items():
            for number in range(event_count):
                sender.send_webhook(tenant, {"type": "invoice.paid", "invoice": number})
        with app.worker():
            while any(job.partition_key != "gone" for job in app.jobs()):
                time.sleep(0.05)
        pending_counts = Counter(job.partition_key for job in app.jobs())
    server.shutdown()

print("tenant      delivered  pending  peak concurrency")
for tenant in EVENT_COUNTS:
    print(
        f"{tenant:<10}{deliveries.count(tenant):>11}{pending_counts[tenant]:>9}"
        f"{peak_counts[tenant]:>18}"
    )
earlier_count = deliveries[: deliveries.index("small")].count("bulk")
print(f'"small" was enqueued after 60 webhooks of "bulk", and waited for {earlier_count} of them.')
