from collections import defaultdict
from contextlib import ExitStack, closing

import pytest

import sendoff


@pytest.fixture
def calls():
    """The bodies that each subscriber has received, by its name."""
    return defaultdict(list)


@pytest.fixture
def subscribe_recorder(calls):
    """Subscribes a function called `name` that appends each body to `calls[name]`."""

    def subscribe_recorder(exchange, name, *patterns, **options):
        exchange.subscribe(*patterns, name=name, **options)(lambda body: calls[name].append(body))

    return subscribe_recorder


@pytest.fixture
def orders(app):
    return app.exchange("orders")


@pytest.fixture
def create_app(app, url):
    """Creates Apps on this store, which represent other processes or versions of the code."""

    def create_app(name=None):
        other = sendoff.App(url, name=name)
        if url == "memory://":
            other._state.settings.freeze_url()
            other._state._producers.set(app._producer)
            return other
        return apps.enter_context(closing(other))

    with ExitStack() as apps:
        yield create_app
