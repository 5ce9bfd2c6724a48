"""A service that subscribes to every European order."""

import time

from examples.services.common import OrderChanged, make_app

app = make_app("logistics")


@app.exchange("orders").subscribe("order.eu.*", name="ship", queue="logistics")
def ship(event: OrderChanged) -> None:
    if event.change == "created":
        time.sleep(0.2)  # The order key makes the later changes wait for this one.
    print(f"logistics: order {event.order} was {event.change}")
