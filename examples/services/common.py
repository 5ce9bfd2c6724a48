"""Shared by the services. Without $BUS_URL they use one database; with it, each has its own."""

import os
from dataclasses import dataclass

import sendoff


@dataclass
class OrderChanged:
    order: int
    change: str


def make_app(name: str) -> sendoff.App:
    bus = os.environ.get("BUS_URL")
    return sendoff.App(f"sqlite:///{name if bus else 'shared'}.db", name=name, bus=bus)
