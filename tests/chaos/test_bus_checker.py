"""Each check of the run on a bus can fail."""

import pytest

from chaos.checker.bus import find_violations

ORDERS = ["1", "2", "10", "301", "310"]


@pytest.mark.parametrize(
    ("effects", "broken"),
    [
        (["2", "310", "1", "301", "10"], []),
        (ORDERS[1:], ["no message was lost"]),
        ([*ORDERS, "2"], ["no message was applied twice"]),
        ([*ORDERS, "void 3"], ["no other message was applied"]),
        (ORDERS[::-1], ["every key is in order"]),
    ],
)
def test_checker_names_just_the_broken_property(effects, broken):
    result = find_violations(ORDERS, {"depot": effects, "audit": ["301"]}, {})
    assert [title for title, cases in result.items() if cases] == broken


def test_receiver_that_starts_late_may_lack_only_earlier_orders():
    required_orders = {"depot": lambda order: int(order) >= 301}
    result = find_violations(ORDERS, {"depot": ["2", "310"]}, required_orders)
    assert [case for cases in result.values() for case in cases] == ["depot: 301 was never applied"]
