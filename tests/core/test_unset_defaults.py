"""A Pydantic model round-trips even if its unset defaults would not pass validation."""

import json
from itertools import count
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, field_validator

import sendoff
from sendoff.core.equality import is_identical
from tests.core.codec_helpers import build_codec, call_through_codec
from tests.core.samples import create_handler


class Patch(BaseModel):
    name: str = None
    age: int | None = None
    id: UUID = Field(default_factory=uuid4)


class Constrained(BaseModel):
    quantity: int = Field(0, gt=0, alias="qty")
    ratio: float = "auto"


class Normalized(BaseModel):
    name: str = None

    @field_validator("name", mode="before")
    @classmethod
    def strip_name(cls, name):
        return name.strip()


class Generated(BaseModel):
    index: int = Field(default_factory=count(-1, -1).__next__, gt=0)
    id: str = Field(default_factory=uuid4)


class Nested(BaseModel):
    patches: list[Patch]
    parent: Patch = None


@pytest.mark.parametrize(
    "value",
    [
        Patch(age=3),
        Patch(name="Ada"),
        Constrained(),
        Normalized(),
        Generated(),
        Nested(patches=[Patch(), Patch(age=None)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unset_default_round_trips(value):
    app, received = sendoff.App("memory://"), []
    handler = create_handler(type(value), received.append)
    app.task(handler, name="task").enqueue(value)
    batch_handler = create_handler(list[type(value)], received.extend)
    app.batch(size=1, name="batch")(batch_handler).enqueue(value)
    app.drain()
    assert is_identical(received, [value] * 2)


def test_only_invalid_defaults_are_omitted_from_the_payload():
    payload = build_codec(create_handler(Patch, print)).encode_arguments((Patch(),), {})
    assert next(iter(json.loads(payload).values())).keys() == {"age", "id"}


def test_invalid_value_that_was_set_is_refused():
    patch = Patch()
    patch.name = None
    with pytest.raises(sendoff.InvalidJob, match="name"):
        call_through_codec(create_handler(Patch, print), patch)


@pytest.mark.parametrize("value", [Patch(age=3), Normalized(), Generated()])
def test_unset_default_round_trips_in_a_message_body(value):
    app, received = sendoff.App("memory://"), []
    exchange = app.exchange("updates", type="fanout")
    exchange.subscribe(name="subscriber")(create_handler(type(value), received.append))
    exchange.publish(value)
    app.drain()
    assert is_identical(received, [value])
