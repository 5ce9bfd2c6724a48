"""A service that subscribes to every large order."""

from examples.services.common import OrderChanged, make_app

app = make_app("fraud")


@app.exchange("orders").subscribe("order.*.large", name="screen", queue="fraud")
def screen(event: OrderChanged) -> None:
    print(f"fraud: order {event.order} was {event.change}")
