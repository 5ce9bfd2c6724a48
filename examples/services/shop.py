"""Publishes three changes to one order, without importing either subscribing service."""

from examples.services.common import OrderChanged, make_app

app = make_app("shop")
orders = app.exchange("orders")

if __name__ == "__main__":
    in_order = orders.using(order_key="order:7")
    in_order.publish("order.eu.small", OrderChanged(7, "created"))
    in_order.publish("order.eu.large", OrderChanged(7, "updated"))
    in_order.publish("order.eu.large", OrderChanged(7, "cancelled"))
    # In production, a running worker routes each message as it is published.
    app.drain()
