"""The OpenAPI document, and valid and invalid requests generated from it."""

import re

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.mark.parametrize("mode", GenerationMode)
def test_no_request_gets_a_server_error_or_an_undocumented_response(hub, erp, monkeypatch, mode):
    monkeypatch.setattr("sendoff.hub.api.MAX_LONG_POLL_DURATION", 0)
    hub.add_route("erp", "erp")
    schema = schemathesis.openapi.from_url(f"{hub.address}/openapi.json")
    schema.validate()
    operations = [result.ok() for result in schema.get_all_operations()]
    with_input = [operation for operation in operations if operation.body or operation.query]

    @settings(
        max_examples=120,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(operation.as_strategy(mode) for operation in with_input))
    def check_case(case):
        case.call_and_validate(headers={"Authorization": f"Bearer {erp.token}"}, checks=CHECKS)

    check_case()


def test_document_has_the_names_that_generated_clients_use(erp):
    response = erp.get("/openapi.json")
    paths, schemas = response.json()["paths"], response.json()["components"]["schemas"]
    operation_ids = [
        operation["operationId"] for path_item in paths.values() for operation in path_item.values()
    ]
    assert sorted(operation_ids) == [
        *("acknowledge", "download", "health", "live", "openapi", "publish", "queue", "ready"),
        *("receive", "return", "system", "trace", "traceIds", "upload", "uploadAt", "uploadBatch"),
    ]
    assert sorted(schemas) == [
        *(
            "Acknowledgement",
            "Delivery",
            "Event",
            "EventTrace",
            "PendingDelivery",
            "Problem",
            "Profile",
            "Published",
        ),
        *("QueueState", "Reference", "Result", "Return", "TraceRequest", "TraceResponse"),
    ]
    assert set(re.findall(r"#/components/schemas/(\w+)", response.text)) == schemas.keys()
