"""Sentry's SDK and structlog, each in a process of its own, since both have global state."""

import json

SENTRY_PROGRAM = """
import json
import logging
from contextvars import ContextVar

import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

import sendoff


class FileTransport(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            with open("events", "a") as file:
                print(json.dumps(event), file=file)


sentry_sdk.init(
    transport=FileTransport(),
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
    auto_enabling_integrations=False,
)
request_id = ContextVar("request_id")
app = sendoff.App("sqlite:///jobs.db")
app.propagate_context(request_id)


@app.task(name="charge", retry=sendoff.Retry(attempts=2))
def charge() -> None:
    if sendoff.current().attempt == 1:
        raise sendoff.RetryIn(0)
    raise ValueError("card declined")


if __name__ == "__main__":
    request_id.set("request-7")
    charge.enqueue()
"""

STRUCTLOG_PROGRAM = """
import logging
import sys

import structlog
from structlog.contextvars import bound_contextvars, merge_contextvars

import sendoff

renderer = structlog.processors.JSONRenderer()
structlog.configure(processors=[merge_contextvars, renderer])
handler = logging.StreamHandler(sys.stdout)
handler.setFormatter(
    structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=[merge_contextvars])
)
logging.basicConfig(handlers=[handler])
app = sendoff.App("memory://")


@app.task(name="charge")
def charge(label: str) -> None:
    structlog.get_logger().info(label)
    if label == "bound":
        structlog.contextvars.bind_contextvars(step="capture")
        raise sendoff.Permanent("declined")


with bound_contextvars(request_id="request-7", connection=object(), api_token="hunter2"):
    charge.enqueue("bound")
    app.propagate_context(structlog=False)
    charge.enqueue("disabled")
    app.propagate_context(structlog=True)
app.drain()
"""


def test_dead_job_is_one_sentry_event_with_its_exception_and_context(project):
    project.write_file("shop.py", SENTRY_PROGRAM)
    assert project.run_python("shop.py").returncode == 0
    worker = project.run_sendoff("worker", "shop:app", "--drain")
    assert worker.returncode == 0, worker.stderr
    (event,) = map(json.loads, project.read_lines("events"))
    exception = event["exception"]["values"][-1]
    assert (exception["type"], exception["value"]) == ("ValueError", "card declined")
    assert exception["stacktrace"]["frames"][-1]["function"] == "charge"
    assert (event["extra"]["job_task"], event["extra"]["request_id"]) == ("charge", "request-7")


def test_structlog_context_reaches_the_handler_and_the_record_of_its_death(project):
    project.write_file("shop.py", STRUCTLOG_PROGRAM)
    result = project.run_python("shop.py")
    assert result.returncode == 0, result.stderr
    entries = {entry.pop("event"): entry for entry in _parse_objects(result.stdout)}
    assert entries.pop("bound") == {"request_id": "request-7"}
    assert entries.pop("disabled") == {}
    (death,) = entries.values()
    assert (death["request_id"], death["step"]) == ("request-7", "capture")


def _parse_objects(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
