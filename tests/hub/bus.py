"""Adapts a hub to the transport suite, by adding a route for each subscription."""

from uuid import uuid4

from sendoff.bus.deduplicated_insert import insert_deduplicated
from sendoff.bus.transports.http.transport import HubTransport
from sendoff.core.hub_registry import Route
from tests.hub.environment import HubEnvironment


class HubBus(HubEnvironment):
    """A hub that routes the events of every system to every subscriber."""

    def __init__(self, directory, monkeypatch):
        super().__init__(f"sqlite:///{directory}/hub.db", directory / "hub-files")
        self._subscriptions = []
        self._http_clients = {}
        original_open_consumer = HubTransport.open_consumer

        def open_consumer(transport, bindings, window):
            if pairs := [(transport.system, binding) for binding in bindings]:
                self._subscriptions += [pair for pair in pairs if pair not in self._subscriptions]
                self._add_routes()
            return original_open_consumer(transport, bindings, window)

        async def unbind(transport, bindings):
            for binding in bindings:
                self._subscriptions.remove((transport.system, binding))
                for source in self.tokens:
                    self.admin.remove_route(Route(source, binding, transport.system).id)

        def insert_in_new_scope(store, plan_insert, scope, now):
            return insert_deduplicated(store, plan_insert, uuid4().hex, now)

        # Otherwise the hub would drop the duplicates with which the suite tests the inbox.
        monkeypatch.setattr("sendoff.hub.fanout.insert_deduplicated", insert_in_new_scope)
        monkeypatch.setattr(HubTransport, "open_consumer", open_consumer)
        monkeypatch.setattr(HubTransport, "unbind", unbind)

    def get_url(self, system):
        url = super().get_url(system)
        self._add_routes()
        return url

    def crash(self):
        """Restart the server. test_process.py kills a real process instead."""
        self.stop()
        self.start()

    def send_event(self, data, content_type="application/json", source="plain", **attributes):
        if source not in self._http_clients:
            self._http_clients[source] = self.create_client(source)
            self._add_routes()
        attributes = {"exchange": "orders", "type": "order"} | attributes
        headers = {f"ce-{name}": value for name, value in attributes.items()}
        headers["content-type"] = content_type
        self._http_clients[source].post(
            "/v1/events", content=data, headers=headers
        ).raise_for_status()

    def _add_routes(self):
        admin = self.admin
        for receiver, binding in self._subscriptions[:]:
            for source in [*self.tokens]:
                if Route(source, binding, receiver) not in admin.registry.routes:
                    admin.add_route(source, binding, receiver)
