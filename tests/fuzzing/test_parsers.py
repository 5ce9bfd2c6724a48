"""Each parser returns a valid value or raises its documented error, whatever the input."""

import json
import math
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from sendoff.app.client import get_state
from sendoff.bus.hosts import split_bus_urls
from sendoff.bus.transports.rabbitmq.connection import parse_amqp_url
from sendoff.bus.url import parse_bus_url
from sendoff.cli.job_input import JobInputParser
from sendoff.core import cloudevents
from sendoff.core.cron import CronExpression
from sendoff.core.message import decode_message
from sendoff.core.rate_limit import parse_rate
from sendoff.errors import ConfigurationError, InvalidJob
from sendoff.stores.backends import parse_store_url
from sendoff.stores.postgres.url import parse_url
from tests.fuzzing.mutation import fuzz_parser

PASSWORD = "Zq7pw"


def test_store_url():
    examples = ["sqlite:///jobs.db", "sqlite+aiosqlite:////tmp/a.db?timeout=5", "sqlite:///~/a.db"]
    accepted, _ = fuzz_parser(parse_store_url, examples, ConfigurationError)
    for _, url in accepted:
        assert url.backend != "sqlite" or Path(url.target).is_absolute()
        assert parse_store_url(url.url) == url


@pytest.mark.parametrize(
    ("parse", "examples"),
    [
        (
            parse_url,
            [
                f"postgresql://user:{PASSWORD}@host:5432/name?sslmode=require&timeout=3",
                f"postgresql://user:{PASSWORD}@/name?host=a:1&host=[::1]:2&options=-c+a%3Db",
            ],
        ),
        (
            lambda url: [*map(parse_amqp_url, split_bus_urls([url]))],
            [
                f"amqp://user:{PASSWORD}@host:5672/vhost?heartbeat=5",
                f"amqp://user:{PASSWORD}@a:1,[::1]:2/vhost;amqps://user:{PASSWORD}@c/",
            ],
        ),
        (lambda url: parse_bus_url(url, "shop"), [f"https://shop:{PASSWORD}@hub.example:8443/a"]),
    ],
    ids=["postgres", "amqp", "hub"],
)
def test_server_url_error_omits_the_password(parse, examples):
    _, errors = fuzz_parser(parse, examples, ConfigurationError)
    assert not [error for error in errors if PASSWORD in error]


def test_rate():
    accepted, _ = fuzz_parser(parse_rate, ["100/s", "5 / 10 min", "7/Days"], ConfigurationError)
    for text, rate in accepted:
        count, multiple, unit = re.fullmatch(r"(\d+)/(\d*)(.).*", "".join(text.split())).groups()
        period = int(multiple or 1) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[unit.lower()]
        assert rate.refill == pytest.approx(int(count) / period, rel=0.03)


def test_cron_expression():
    now = datetime(2030, 1, 1, tzinfo=UTC).timestamp()

    def get_next_run(text):
        return CronExpression(text, "Europe/Berlin", "once").get_next_run(now)

    examples = ["30 2 * * sat-sun", "*/5 0 8-18/2 1,15,L jan-jun *", "0 0 * * 5#2", "@daily"]
    accepted, _ = fuzz_parser(get_next_run, examples, ConfigurationError)
    assert all(now < run_at < math.inf for _, run_at in accepted)


def test_structured_cloud_event():
    def decode_event(text):
        event = cloudevents.unwrap_structured_event(text.encode(errors="surrogateescape"))
        return cloudevents.decode_binary_event(*event, "orders", "created", {})

    required = {"specversion": "1.0", "id": "a1", "source": "/shop", "type": "created"}
    variants = [
        {"data": {"total": 1.5, "items": ["a"]}, "partitionkey": "o:1", "priority": 3},
        {"data": "<a/>", "datacontenttype": "text/xml; charset=latin-1", "subject": "s"},
        {"data_base64": "AAEC", "time": "2030-01-01T00:00:00Z", "expirytime": "2031-01-01T00:00Z"},
    ]
    examples = [json.dumps(required | variant) for variant in variants]
    accepted, _ = fuzz_parser(decode_event, examples, cloudevents.InvalidEvent)
    for text, message in accepted:
        stored = decode_message(message.to_payload())
        assert stored.id == message.id
        assert stored.id == json.loads(text, parse_int=str)["id"]


@pytest.mark.stores("sqlite", "postgres")
def test_json_lines_that_are_accepted_can_be_stored(app):
    @app.task(name="confirm")
    def confirm(user: int, note: str = "") -> None: ...

    app.status()

    def store_line(text):
        parser = JobInputParser(app, None, None)
        parser.add_job(text)
        return get_state(app).get_checked_store().insert_jobs(parser.batches)

    examples = [
        '{"task": "confirm", "arguments": {"user": 7, "note": "a"}, "priority": 5, "delay": 1.5}',
        '{"task": "confirm", "arguments": {"user": 7}, "order_key": "k", "headers": {"a": 1}}',
        '{"task": "confirm", "arguments": {"user": 7}, "at": "2030-01-01T00:00:00Z", "expires": 9}',
    ]
    accepted, _ = fuzz_parser(store_line, examples, (InvalidJob, ConfigurationError))
    assert len(app.jobs(limit=len(accepted) + 1)) == len(accepted)
