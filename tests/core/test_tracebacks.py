import json
import traceback

import pytest

from sendoff.core.tracebacks import format_traceback


def raise_with_cause():
    try:
        json.loads("{")
    except ValueError as error:
        raise KeyError("key") from error


def raise_with_context():
    try:
        {}["first"]
    finally:
        [][0]


def raise_group():
    try:
        raise_with_cause()
    except KeyError as error:
        raise ExceptionGroup("group", [error]) from None


def recurse(depth=10):
    return recurse(depth - 1) if depth else 1 / 0


@pytest.mark.parametrize("function", [raise_with_cause, raise_with_context, raise_group, recurse])
def test_cached_traceback_equals_that_of_the_standard_library(function):
    for _ in range(2):
        with pytest.raises((LookupError, ExceptionGroup, ArithmeticError)) as raised:
            function()
        expected = "".join(traceback.format_exception(raised.value))
        assert format_traceback(raised.value, raised.value.__traceback__) == expected
