"""Any event from a bus is either stored as a delivery or dead-lettered."""

import json
from contextlib import closing

import pytest

import sendoff
from sendoff.bus.inbox import Inbox
from sendoff.core import cloudevents

INVALID_VALUES = [
    *(b"", b"null", b"true", b"-1", b"1e999", b"9" * 5000, b"NaN", b"[]", b"{}", b"1 2", b'""'),
    *(rb'"\ud800"', rb'"\u0000"', b'"\xff"', b'"a\nb"', b'"\xed\xa0\x80"', b"\xef\xbb\xbf1"),
    *(b'"0001-01-01T00:00:00+23:59"', b'"2030-01-01"', b"[" * 2000 + b"]" * 2000),
]
MEMBERS = (
    *("id", "source", "time", "expirytime", "priority", "partitionkey", "attachments"),
    *("sendoff", "datacontenttype", "data", "data_base64"),
)


def decode_event(event):
    try:
        return cloudevents.decode_binary_event(
            *cloudevents.unwrap_structured_event(event), "orders", "order", {}
        )
    except cloudevents.InvalidEvent as error:
        return cloudevents.build_undecodable_message(error, event, "orders", "order", {})


@pytest.fixture
def depot(url):
    with closing(sendoff.App(url, name="depot")) as app:
        yield app


def test_invalid_value_in_any_member_is_delivered_or_dead_lettered(depot):
    depot.exchange("orders").subscribe("#", name="record", queue="record")(lambda body: None)
    depot.pause("record")
    depot.drain()
    messages = []
    for member in MEMBERS:
        for value in INVALID_VALUES:
            valid_members = {"id": str(len(messages)), "source": "till"}
            valid_members.pop(member, None)
            prefix = json.dumps(valid_members).encode()[:-1]
            messages.append(decode_event(b'%s, "%s": %s}' % (prefix, member.encode(), value)))
    assert Inbox(depot._get_store(), "depot").store_messages(messages, 0) == len(messages)
    counts = depot.messages()
    assert counts.received + counts.dead == len(messages)
    assert counts.received > 0
    depot.resume("record")
    depot.drain()
    assert all(job.failures for job in depot.jobs(limit=len(messages)))
