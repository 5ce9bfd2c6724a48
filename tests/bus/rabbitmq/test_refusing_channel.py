"""A channel that refuses every message, as one does that first published during an election."""

from aiormq import Channel
from aiormq.exceptions import DeliveryError
from pamqp.commands import Basic

from tests.bus.systems import group_numbers_by_key, publish_numbers


def test_refusing_channel_is_replaced(shop, orders, depot, monkeypatch):
    original_publish, channels = Channel.basic_publish, []

    async def refuse_on_first_channel(channel, *arguments, **options):
        channels.append(channel)
        if channel is channels[0]:
            raise DeliveryError(None, Basic.Nack())
        return await original_publish(channel, *arguments, **options)

    monkeypatch.setattr(Channel, "basic_publish", refuse_on_first_channel)
    publish_numbers(orders, range(20), keys=4)
    with shop.worker(), depot.app.worker():
        depot.wait_for_bodies(20)
    assert depot.group_by_key() == group_numbers_by_key(20, keys=4)
