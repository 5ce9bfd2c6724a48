"""Encoding arguments as JSON, and decoding them."""

import fractions
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from operator import itemgetter
from typing import TYPE_CHECKING, Any
from uuid import UUID

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sendoff
from sendoff.errors import UndecodableArguments
from tests.core.codec_helpers import build_codec, call_through_codec
from tests.core.samples import (
    UNANNOTATED,
    USER,
    Card,
    Colour,
    Line,
    create_handler,
    create_nested_list,
)

if TYPE_CHECKING:
    from collections import abc
    from fractions import Fraction

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=100)

LEAVES = [
    (int, st.integers()),
    (bool, st.booleans()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (str, st.text()),
    (bytes, st.binary()),
    (UUID, st.uuids()),
    (Decimal, st.decimals(allow_nan=False)),
    (datetime, st.datetimes(timezones=st.sampled_from([None, UTC]))),
    (timedelta, st.timedeltas()),
    (Colour, st.sampled_from(Colour)),
    (Card, st.builds(Card, st.text())),
    (Line, st.builds(Line, st.decimals(allow_nan=False), st.just([]))),
]


def create_container_strategy(typed_strategy):
    annotation, values = typed_strategy
    return st.sampled_from(
        [
            (list[annotation], st.lists(values, max_size=3)),
            (tuple[annotation, str], st.tuples(values, st.text())),
            (dict[int, annotation], st.dictionaries(st.integers(), values, max_size=3)),
            (annotation | None, st.none() | values),
        ]
    )


# An annotation, and a strategy for its values.
typed_values = st.recursive(
    st.sampled_from(LEAVES), lambda inner: inner.flatmap(create_container_strategy)
)
any_value = st.recursive(
    st.one_of(*(values for _, values in LEAVES), st.floats(), st.decimals(), st.none()),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=4,
)


@deterministic
@given(typed_values, st.data())
def test_value_of_the_annotated_type_arrives_equal(typed_strategy, data):
    annotation, values = typed_strategy
    value, received = data.draw(values), []
    call_through_codec(create_handler(annotation, received.append), value)
    assert [(type(item), item) for item in received] == [(type(value), value)]


@settings(deterministic, max_examples=200)
@given(st.sampled_from([Any, UNANNOTATED, list, dict]) | typed_values.map(itemgetter(0)), any_value)
def test_any_value_arrives_equal_or_error_names_the_argument(annotation, value):
    received = []
    try:
        call_through_codec(create_handler(annotation, received.append), value)
    except sendoff.InvalidJob as error:
        assert 'argument "value"' in str(error)
    else:
        assert received == [value]


@deterministic
@given(st.integers(90, 110), st.text('[]{}"\\', max_size=30))
def test_brackets_in_strings_do_not_count_toward_the_nesting_limit(depth, text):
    codec, value = build_codec(create_handler(Any)), [text, create_nested_list(depth - 2), text]
    if depth <= 100:
        assert codec.encode_arguments((value,), {})
    else:
        with pytest.raises(sendoff.InvalidJob, match="100 levels"):
            codec.encode_arguments((value,), {})


def test_every_kind_of_parameter_is_bound_as_in_a_direct_call():
    def handler(a: UUID, b=1, /, c=2, *rest: UUID, d: Decimal, e=4, **kwargs: UUID):
        return a, b, c, rest, d, e, kwargs

    def keyword_handler(a=1, b=2, *, c=3):
        return a, b, c

    for args, kwargs in [
        ((USER,), {}),
        ((USER,), {"c": 9, "e": None}),
        ((USER, 5, 6, USER, USER), {"a": USER, "self": USER}),
    ]:
        kwargs["d"] = Decimal("0.5")
        assert call_through_codec(handler, *args, **kwargs) == handler(*args, **kwargs)
    assert call_through_codec(keyword_handler, b=7) == keyword_handler(b=7)


def test_subclass_of_str_arrives_as_its_text():
    class Markup(str):
        pass

    assert call_through_codec(lambda body: body, Markup("<p>")) == "<p>"


def test_unserializable_default_is_never_stored():
    missing = object()
    assert call_through_codec(lambda first=missing, second=0: first, second=1) is missing


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "user"),
        ((1, 2, 3), {}, "positional"),
        ((1,), {"lcoale": "en"}, "lcoale"),
        ((1,), {"user": 1}, "user"),
    ],
)
def test_call_that_does_not_match_the_signature_is_refused(args, kwargs, message):
    with pytest.raises(sendoff.InvalidJob, match=rf"task\(user, locale\): .*{message}"):
        call_through_codec(lambda user, locale="en": None, *args, **kwargs)


def test_error_names_the_argument_and_the_path_within_it():
    def handler(user: int, lines: list[Line]):
        pass

    with pytest.raises(sendoff.InvalidJob, match=r'argument "lines".*lines\[1\]\.parts'):
        call_through_codec(handler, 7, [Line(Decimal(1), []), Line(Decimal(1), "none")])


def test_arguments_that_are_too_large_only_together_are_refused():
    with pytest.raises(sendoff.InvalidJob, match=r"together.*1,024"):
        build_codec(lambda a, b: None, payload_limit=1024).encode_arguments(
            ("x" * 600, "x" * 600), {}
        )


def test_annotation_may_name_a_class_that_is_defined_after_the_task():
    app, received = sendoff.App("memory://"), []

    @app.task
    def ship(order: Order):
        received.append(order)

    @dataclass
    class Order:
        id: UUID

    ship.enqueue(Order(USER))
    app.drain()
    assert received == [Order(USER)]


def test_undefined_annotation_is_named_with_a_remedy():
    with pytest.raises(sendoff.ConfigurationError, match=r'"value".*Undefined.*import'):
        build_codec(create_handler("list[Undefined]"))


def test_annotation_imported_under_type_checking_is_resolved():
    def handler(share: Fraction, shares: abc.Sequence[Fraction], session: Undefined = None):  # noqa: F821
        return share, shares

    third = fractions.Fraction(1, 3)
    assert call_through_codec(handler, third, (third,)) == (third, (third,))


@pytest.mark.parametrize("payload", ["{}", '{"user":"7"}', '{"user":7,"locale":"en"}', "["])
def test_payload_that_does_not_match_the_signature_is_undecodable(payload):
    def handler(user: int):
        pytest.fail("the handler must not be called")

    with pytest.raises(UndecodableArguments, match="signature of task"):
        build_codec(handler).call_handler(payload)


def test_validation_error_of_the_handler_is_not_undecodable():
    with pytest.raises(msgspec.ValidationError):
        call_through_codec(lambda text: msgspec.json.decode(text, type=int), '"7"')
