"""The errors for common mistakes in a workflow's code."""

from math import nan
from uuid import uuid4

import pytest

import sendoff

pytestmark = pytest.mark.stores("memory")


def measure_ratio() -> float | None:
    return nan


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (uuid4, "has the type UUID, .* annotates its return type"),
        (lambda: (1, 2), "has the type tuple, .* annotates its return type"),
        (measure_ratio, "has the type float, .* without NaN"),
    ],
)
def test_a_step_result_that_would_change_names_the_remedy(app, sandbox, function, expected):
    handle = app.workflow(lambda workflow: workflow.run_step("a", function), name="run").enqueue()
    sandbox.run()
    with pytest.raises(sendoff.JobFailed, match=expected):
        handle.result(0)


def test_a_first_parameter_that_is_meant_for_an_argument_is_refused(app):
    def fulfil(order_id: int, count: int = 1): ...

    with pytest.raises(sendoff.ConfigurationError, match="no parameter for the Workflow object"):
        app.workflow(fulfil)
