"""Run by release 0.1: leaves every kind of row that an application's store can hold."""

import os
import sys
import time
from datetime import date
from decimal import Decimal

import shop
from shop import app, fail_until_fixed, orders, run_job

if sys.argv[1:] == ["crash"]:
    shop.exit_until_fixed.enqueue()
    app.drain(queues=["crashing"])
    os._exit(1)

invoice = shop.Invoice(Decimal("4.50"), date(2030, 1, 31))
shop.double_invoice.enqueue(invoice)
run_job.using(idempotency_key="finished").enqueue("finished")
fail_until_fixed.using(order_key="account").enqueue("key 0")
shop.retry_tomorrow.enqueue()
run_job.using(expires=0.001).enqueue("expired")
time.sleep(0.01)
orders.publish("refund.issued", 0)
app.pause("audit")
for number in 1, 2, 3:
    orders.using(order_key="order").publish("order.created", number)
app.drain(queues=["default"])

for index in 1, 2, 3:
    run_job.using(order_key="account", priority=index).enqueue(f"key {index}")
    run_job.using(queue="serial").enqueue(f"serial {index}")
    run_job.using(queue="bounded").enqueue(f"bounded {index}")
run_job.using(queue="limited", idempotency_key="pending").enqueue("limited")
run_job.using(at=shop.FAR_FUTURE, order_key="delayed").enqueue("delayed")
shop.double_invoice.enqueue(invoice, 2, 3, note="é")
shop.read_attachment.using(attachments={"note": b"intact"}, headers={"tenant": 7}).enqueue()
orders.using(order_key="order").publish("order.changed", 4)
orders.using(at=shop.FAR_FUTURE).publish("order.reviewed", 5)
