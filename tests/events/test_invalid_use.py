"""Invalid use of an exchange raises immediately, with the remedy."""

import pytest

import sendoff

pytestmark = pytest.mark.stores("memory")


@pytest.mark.parametrize(
    ("invalid_call", "error"),
    [
        (lambda orders: orders.publish({"id": 1}), "a routing key and a body"),
        (lambda orders: orders.publish(7, 1), "routing key=7"),
        (lambda orders: orders.publish("é" * 128, 1), "256 bytes"),
        (lambda orders: orders.publish("key", object()), 'exchange "orders"'),
        (lambda orders: orders.publish("key", [float("nan")]), 'exchange "orders"'),
        (lambda orders: orders.publish("key", "x" * 2**20), "attachment"),
        (lambda orders: orders.publish_many([("key", 1), 2]), "pass each as"),
        (lambda orders: orders.publish_many([("key", 1), ("key", 2, 3)]), "a routing key and"),
        (lambda orders: orders.using(queue="mail"), "queue"),
        (lambda orders: orders.using(order_key=""), "not empty"),
        (lambda orders: orders.using(headers={"CC": "a"}), "reserved on the bus"),
        (lambda orders: orders.using(headers={"CE-id": "a"}), "reserved on the bus"),
        (lambda orders: orders.using(headers={"": "a"}), "1 to 128 bytes"),
        (lambda orders: orders.using(headers={"a": 2**63}), "64 bits"),
        (lambda orders: orders.using(headers={"a": [1]}), "headers map strings"),
    ],
)
def test_invalid_message_is_refused(app, orders, invalid_call, error):
    with pytest.raises(sendoff.InvalidJob, match=error):
        invalid_call(orders)
    assert app.jobs() == []


@pytest.mark.parametrize(
    ("exchange_type", "patterns", "options", "error"),
    [
        ("topic", [], {}, r'subscribe\("order.created"\)'),
        ("direct", ["a"], {"headers": {}}, "is a direct exchange"),
        ("headers", [], {}, r"subscribe\(headers="),
        ("headers", ["a"], {"headers": {}}, r"subscribe\(headers="),
        ("headers", [], {"headers": {}, "match": "some"}, "match="),
        ("fanout", [print], {}, "with its parentheses"),
        ("topic", [["a", "b"]], {}, "pass a string"),
        ("topic", ["a"], {"queu": "mail"}, "did you mean"),
        ("topic", ["a"], {"queue": "sendoff:outbox"}, "is reserved"),
    ],
)
def test_invalid_subscription_is_refused(
    app, subscribe_recorder, exchange_type, patterns, options, error
):
    with pytest.raises(sendoff.ConfigurationError, match=error):
        subscribe_recorder(app.exchange("orders", type=exchange_type), "ship", *patterns, **options)


def test_subscriber_takes_one_message(orders):
    with pytest.raises(sendoff.ConfigurationError, match="the message as its only argument"):
        orders.subscribe("#", name="ship")(lambda key, body: None)


def test_stacked_subscriptions_cannot_disagree(orders):
    ship = orders.subscribe("a", name="ship", queue="one")(lambda body: None)
    with pytest.raises(sendoff.ConfigurationError, match="different options"):
        orders.subscribe("b", queue="other")(ship)


def test_exchange_is_declared_with_one_set_of_options(app, orders):
    assert app.exchange("orders") is orders
    with pytest.raises(sendoff.ConfigurationError, match="declared twice"):
        app.exchange("orders", type="fanout")
