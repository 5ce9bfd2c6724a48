"""Which jobs `cancel`, `purge` and `retry` select."""

import pytest

import sendoff


@pytest.mark.parametrize("method", ["cancel", "purge", "retry"])
@pytest.mark.parametrize("parameter", ["id", "queue", "task"])
@pytest.mark.stores("memory")
def test_none_filter_is_refused(app, record_call, method, parameter):
    record_call.enqueue(1)
    with pytest.raises(sendoff.ConfigurationError, match=f"{parameter}=None"):
        getattr(app, method)(**{parameter: None}, all=True)
    assert len(app.jobs()) == 1


@pytest.mark.parametrize("method", ["cancel", "purge"])
@pytest.mark.stores("memory")
def test_deletion_without_filter_requires_all(app, record_call, method):
    record_call.enqueue(1)
    with pytest.raises(sendoff.ConfigurationError, match="all=True"):
        getattr(app, method)()
    assert len(app.jobs()) == 1


def test_deleting_all_jobs_preserves_messages(app, record_call):
    @app.task
    def charge_card():
        raise sendoff.Permanent("card expired")

    orders = app.exchange("orders")
    charge_card.enqueue()
    orders.publish("order.created", 1)
    app.drain()
    orders.publish("order.created", 2)
    record_call.enqueue(1)
    record_call.using(queue="other", delay=600).enqueue(2)

    assert (app.cancel(all=True), app.purge(all=True)) == (2, 1)
    messages = app.messages()
    assert (messages.waiting, messages.unroutable, len(app.jobs())) == (1, 1, 2)
