"""Everything that accepts job options agrees with their declaration."""

import json
from datetime import UTC, datetime

import pytest

import sendoff
from sendoff.app.exchange import PublishOptions
from sendoff.app.options import JobOptions
from sendoff.cli.enqueue import JobFlags
from sendoff.cli.job_input import JobInputParser
from sendoff.core.job import JobAttributes
from sendoff.core.options import JOB_OPTIONS, OPTION_NAMES, build_attribute_changes

START_TIME = datetime(2100, 1, 1, tzinfo=UTC)
SAMPLE_VALUES = {
    "queue": "mail",
    "priority": 3,
    "order_key": "user:7",
    "idempotency_key": "order:9",
    "delay": 5.0,
    "at": START_TIME,
    "expires": 60.0,
    "partition_key": "acme",
    "debounce_key": "doc:1",
    "debounce_delay": 5.0,
    "debounce_max_delay": 60.0,
    "headers": {"region": "eu"},
}


def test_typed_dicts_list_the_declared_options():
    assert JobOptions.__optional_keys__ == set(OPTION_NAMES)
    assert PublishOptions.__optional_keys__ ^ set(OPTION_NAMES) == {
        "queue",
        "content_type",
        "subject",
        "debounce_key",
        "debounce_delay",
        "debounce_max_delay",
    }


def test_every_option_except_headers_has_a_command_line_flag():
    assert vars(JobFlags()).keys() == JOB_OPTIONS.keys() - {"headers"}


@pytest.mark.parametrize("name", JOB_OPTIONS)
def test_python_and_json_lines_set_the_same_attributes(name):
    app = sendoff.App("memory://")
    task = app.task(lambda: None, name="task")
    options = {name: SAMPLE_VALUES[name]}
    if name.startswith("debounce_"):
        options["debounce_key"] = SAMPLE_VALUES["debounce_key"]
    changes = build_attribute_changes(options)
    assert any(changes.values())
    assert changes.keys() <= set(JobAttributes.__struct_fields__)

    parser = JobInputParser(app, None, JobFlags())
    parser.add_job(json.dumps({"task": "task", **options}, default=datetime.isoformat))
    for attributes in parser.batches[0].attributes, task.using(**options)._attributes:
        assert {field: getattr(attributes, field) for field in changes} == changes
