"""The router agrees with a naive matcher, and its cost does not grow with its binding count."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sendoff.core.routing import MATCH_MODES, Binding, Router, split_routing_key

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
keys = st.lists(st.sampled_from(["a", "b", "", "*", "#", "a#"]), max_size=5).map(".".join)
header_tables = st.dictionaries(
    st.sampled_from(["a", "b", "x-c"]), st.sampled_from([None, True, 1, "1", ""])
)


def create_topic_binding(pattern):
    return Binding("e", "topic", pattern)


def create_headers_binding(headers, match="all"):
    return Binding("e", "headers", headers=headers, match=match)


def create_router(bindings):
    return Router((binding, index) for index, binding in enumerate(bindings))


def matches_topic(pattern, key):
    if pattern[:1] == ["#"]:
        return any(matches_topic(pattern[1:], key[start:]) for start in range(len(key) + 1))
    if not pattern or not key:
        return pattern == key
    return pattern[0] in ("*", key[0]) and matches_topic(pattern[1:], key[1:])


def matches_headers(required, match, headers):
    return (all if match.startswith("all") else any)(
        name in headers and (value is None or repr(headers[name]) == repr(value))
        for name, value in required.items()
        if match.endswith("with-x") or not name.startswith("x-")
    )


def count_route_steps(router, key, headers):
    """Return the number of Python lines that routing one message executes, and its targets."""
    count, previous_trace = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        assert count < 5_000_000
        return trace

    sys.settrace(trace)
    try:
        targets = router.route("e", key, headers)
    finally:
        sys.settrace(previous_trace)
    return count, targets


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("#", ["", "a", "a.b", "."], []),
        ("*", ["a", "#"], ["", "a.b", "."]),
        ("", [""], ["a", "."]),
        ("a.*.b", ["a.x.b", "a..b"], ["a.b", "a.x.y.b"]),
        ("a.#.#.b", ["a.b", "a.b.b", "a.x.y.b"], ["a", "a.b.c"]),
        ("a*.b#", ["a*.b#"], ["a.b", "ax.bx"]),
    ],
)
def test_topic_wildcards_match_whole_words(pattern, matching, others):
    router = create_router([create_topic_binding(pattern)])
    assert [key for key in matching + others if router.route("e", key, {})] == matching


@seeded
@given(st.lists(keys, max_size=8), keys)
def test_topics_match_as_by_trying_every_split(patterns, key):
    expected = [
        index
        for index, pattern in enumerate(patterns)
        if matches_topic(split_routing_key(pattern), split_routing_key(key))
    ]
    assert create_router(map(create_topic_binding, patterns)).route("e", key, {}) == expected


@seeded
@given(st.lists(st.tuples(header_tables, st.sampled_from(MATCH_MODES)), max_size=8), header_tables)
def test_headers_match_as_by_comparing_each(conditions, headers):
    expected = [
        index for index, condition in enumerate(conditions) if matches_headers(*condition, headers)
    ]
    assert (
        create_router(create_headers_binding(*condition) for condition in conditions).route(
            "e", "", headers
        )
        == expected
    )


@pytest.mark.parametrize("pattern", ["#.a." * 63 + "b", "#.*." * 63 + "b", "#." * 127 + "b"])
def test_non_matching_pattern_takes_no_exponential_time(pattern):
    count, targets = count_route_steps(
        create_router([create_topic_binding(pattern)]), ".".join("a" * 128), {}
    )
    assert targets == []
    assert count < 25 * 128**2


@pytest.mark.parametrize(
    ("binding", "key", "headers"),
    [
        (lambda index: Binding("e", "direct", f"user{index}"), "user7", {}),
        (lambda index: create_topic_binding(f"order.{index}.*"), "order.7.large", {}),
        (lambda index: create_topic_binding(f"#.{index}.#"), "order.7.large", {}),
        (
            lambda index: create_headers_binding({"zone": "eu", "user": index}),
            "",
            {"zone": "eu", "user": 7},
        ),
        (lambda index: create_headers_binding({"user": index}, "any"), "", {"user": 7}),
    ],
)
def test_ten_thousand_bindings_take_as_many_steps_as_ten(binding, key, headers):
    few, many = (
        count_route_steps(create_router(map(binding, range(size))), key, headers)
        for size in (10, 10_000)
    )
    assert few == many
    assert many[1] == [7]
