"""Typed values arrive identical as arguments, batch items, results and message bodies."""

import enum
import json
from abc import ABC
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Network
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Self, TypedDict
from uuid import UUID, uuid4

import attrs
import msgspec
import numpy
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr

import sendoff
from sendoff.errors import UndecodableArguments
from tests.core.codec_helpers import build_codec, call_through_codec
from tests.core.samples import USER, Colour, create_handler


@dataclass
class Created:
    id: int


@dataclass
class Cancelled:
    id: int


@dataclass
class Reopened(Created):
    reason: str = ""


@dataclass(slots=True, frozen=True)
class Document:
    source: str | Path
    tags: Sequence[str] = field(default_factory=list)
    parent: Self | None = None


@dataclass
class Box[T]:
    item: T


class Shape(ABC):  # noqa: B024
    pass


@dataclass
class Circle(Shape):
    radius: float


@attrs.define
class Export:
    target: str | UUID
    columns: list[str] = attrs.Factory(list)


class Upload(msgspec.Struct, rename="camel", tag=True):
    file_name: str | Path


class Span(NamedTuple):
    start: date | datetime
    length: int = 1


class Filter(TypedDict):
    owner: str | UUID
    limit: NotRequired[int]


class Address(BaseModel):
    city: str | None = None
    postcode: str | None = Field(None, alias="zip")


class Office(Address):
    floor: int = 0


class Update(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    name: str | None = None
    address: Address | None = None
    previous: dict[str, list[Address]] = {}
    source: str | Path = ""


class Credentials(BaseModel):
    password: Annotated[SecretStr, Field(min_length=12)]
    key: pydantic.SecretBytes | None = None


class Page[T](BaseModel):
    items: list[T]


class Prefixed(BaseModel):
    name: Annotated[str, pydantic.AfterValidator(lambda name: f"user:{name}")]


class Blob(BaseModel):
    data: bytes


class Planet(enum.Enum):
    EARTH = (5.97, "blue")


class Sku(str):
    pass


type Tree = dict[str, Tree] | list[Tree] | UUID | int
type Pair[T] = tuple[T, T]

PASSWORD = "correct horse battery"
TYPED_VALUES = {
    "first dataclass": (Created | Cancelled, Created(1)),
    "second dataclass": (Created | Cancelled, Cancelled(1)),
    "subclass in union": (Created | Cancelled, Reopened(1, "typo")),
    "nested unions": (dict[str, list[Created | Cancelled | None]], {"a": [Cancelled(1), None]}),
    "models": (Address | Update, Update(name="Ada")),
    "path": (str | Path, Path("a.csv")),
    "text": (Path | str, "a.csv"),
    "uuid": (str | UUID, USER),
    "bytes": (str | bytes, b"\xff"),
    "decimal": (int | float | Decimal | str, Decimal("1.50")),
    "enum": (str | Colour, Colour.RED),
    "datetime": (date | datetime, datetime(2030, 1, 1, tzinfo=UTC)),
    "tuple in union": (list[int] | tuple[int, ...], (1, 2)),
    "sequence": (Sequence[UUID], (USER,)),
    "iterable": (Iterable[int], {1}),
    "abstract set": (AbstractSet[int], frozenset({1})),
    "deque": (deque[UUID], deque([USER])),
    "ordered dict": (OrderedDict[str, date], OrderedDict(b=date.min, a=date.max)),
    "mapping": (Mapping[int, str | Path], {1: Path("a")}),
    "dataclass fields": (Document, Document(Path("a"), ("x",), Document("b"))),
    "abstract base": (Shape, Circle(1.5)),
    "attrs": (Export, Export(USER)),
    "struct": (Upload, Upload(Path("a"))),
    "named tuple": (Span, Span(datetime(2030, 1, 1, tzinfo=UTC))),
    "typed dict": (Filter, {"owner": USER}),
    "recursive alias": (Tree, {"a": [USER, {"b": 1}]}),
    "generic alias": (Pair[str | Path], ("a", Path("a"))),
    "unset fields": (Update, Update(address=Address(zip="10115"))),
    "deep unset fields": (list[Update], [Update(previous={"a": [Address(), Address(city="")]})]),
    "any model": (BaseModel, Credentials(password=PASSWORD)),
    "unpacked tuple": (tuple[int, *tuple[UUID, ...], str], (1, USER, USER, "a")),
    "model subclass": (Update, Update(address=Office(floor=2), source=Path("a"))),
    "generic model": (Page[Address], Page[Address](items=[Address(city="Bonn")])),
    "root model": (pydantic.RootModel[list[Address]], pydantic.RootModel[list[Address]]([{}])),
    "validator": (Prefixed, Prefixed(name="ada")),
    "binary field": (Blob, Blob(data=b"\xff")),
    "secret fields": (Credentials, Credentials(password=PASSWORD, key=b"\xff")),
    "secret": (SecretStr | None, SecretStr(PASSWORD)),
    "email": (list[pydantic.EmailStr], ["Ada@EXAMPLE.com"]),
    "url": (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
    "constrained": (pydantic.PositiveInt, 7),
    "aware datetime": (pydantic.AwareDatetime, datetime(2030, 1, 1, tzinfo=UTC)),
    "json value": (pydantic.JsonValue, {"a": [1, 1.5, None, True]}),
    "any address": (pydantic.IPvAnyAddress, IPv4Address("192.0.2.1")),
    "network": (IPv6Network, IPv6Network("2001:db8::/32")),
    "path-like": (str | PathLike[str], Path("a")),
    "str subclass": (Sku, Sku("A-1")),
    "enum literal": (Literal[Colour.RED, 1], Colour.RED),
    "enum of tuples": (Planet, Planet.EARTH),
    "numpy annotation": (numpy.float32, numpy.float32(0.1)),
}
# A publisher has no annotation, and these depend on one.
TASK_ONLY_VALUES = {
    "uuid-like text": (str | UUID, str(USER)),
    "list members": (list[str] | list[UUID], [USER]),
    "generic dataclass": (Box[str | Path], Box(Path("a"))),
    "tuple keys": (dict[tuple[int, int], str], {(1, 2): "a"}),
    "union keys": (dict[int | str, bool], {1: True, "1": False}),
    "boolean keys": (dict[bool, int], {True: 1}),
    "default dict": (defaultdict[str, list[int]], defaultdict(list, a=[1])),
    "bounded deque": (deque[int], deque([1], maxlen=3)),
    "reserved key": (dict[str, Any], {"$hints": {}, "$value": 1}),
}


def describe_value(value):
    """Return a representation that includes classes, secrets and unset fields."""
    if isinstance(value, BaseModel):
        fields = {name: describe_value(item) for name, item in value}
        return type(value), fields, value.model_fields_set
    if isinstance(value, list | tuple):
        return type(value), list(map(describe_value, value))
    if isinstance(value, dict):
        return repr(value), list(map(describe_value, value.values()))
    return type(value), isinstance(value, datetime) or repr(value), value


@pytest.mark.parametrize("name", TYPED_VALUES | TASK_ONLY_VALUES)
def test_argument_batch_item_and_result_arrive_identical(name):
    annotation, value = (TYPED_VALUES | TASK_ONLY_VALUES)[name]
    app, received = sendoff.App("memory://"), []
    handler = create_handler(annotation, received.append)
    handler.__annotations__["return"] = annotation
    task_codec = app.task(handler, name="task", keep=60)._definition.codec
    batch = app.batch(size=2, name="batch")(create_handler(list[annotation], received.extend))
    batch_codec = batch._definition.codec

    task_codec.call_handler(payload := task_codec.encode_arguments((value,), {}))
    task_codec.call_handler(task_codec.validate_payload(payload.encode()))
    batch_codec.call_batch_handler([batch_codec.encode_arguments((value,), {})])
    received.append(task_codec.decode_result(task_codec.encode_result(value)))
    assert list(map(describe_value, received)) == [describe_value(value)] * 4


LEAVES = [
    (int, st.integers()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (str, st.text(max_size=4) | st.uuids().map(str) | st.just("red")),
    (bytes, st.binary(max_size=4)),
    (UUID, st.uuids()),
    (Path, st.just(Path("a"))),
    (date, st.dates()),
    (Colour, st.just(Colour.RED)),
    (SecretStr, st.builds(SecretStr, st.text(max_size=4))),
    (Created, st.builds(Created) | st.builds(Reopened)),
    (Cancelled, st.builds(Cancelled)),
    (Address, st.sampled_from([Address(), Address(city=None), Office(floor=1)])),
]


@st.composite
def draw_typed_value(draw, depth=3):
    kind = draw(st.sampled_from(["leaf", "union", "union", "list", "tuple", "dict", "box"]))
    if depth == 0 or kind == "leaf":
        annotation, values = draw(st.sampled_from(LEAVES))
        return annotation, draw(values)
    annotation, value = draw(draw_typed_value(depth - 1))
    other_annotation, other_value = draw(draw_typed_value(depth - 1))
    union = annotation | other_annotation
    return {
        "union": (union, draw(st.sampled_from([value, other_value]))),
        "list": (list[union], [value, other_value]),
        "tuple": (tuple[annotation, other_annotation], (value, other_value)),
        "dict": (dict[str, union], {"id": value, "city": other_value}),
        "box": (Box[annotation], Box(value)),
    }[kind]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(draw_typed_value())
def test_value_of_any_nested_union_arrives_identical(typed_value):
    annotation, value = typed_value
    received = []
    call_through_codec(create_handler(annotation, received.append), value)
    assert describe_value(received[0]) == describe_value(value)


def test_numpy_scalars_arrive_as_builtin_numbers():
    def handler(mean: float, counts: dict[int, int], flag: bool, key: int | str | Path, other):
        return mean, counts, flag, key, other

    one = numpy.int64(1)
    received = call_through_codec(handler, numpy.float64(2.5), {one: one}, numpy.True_, one, [one])
    assert repr(received) == "(2.5, {1: 1}, True, 1, [1])"


@pytest.mark.parametrize(
    ("annotation", "data", "expected"),
    [
        (str | Path, "a.csv", "a.csv"),
        (str | UUID, str(USER), USER),
        (str | UUID, "ada", "ada"),
        (float | int | Path, 1, 1),
        (Created | Reopened, {"id": 1, "reason": "typo"}, Reopened(1, "typo")),
        (Address | Update, {"zip": "10115"}, Address(zip="10115")),
        (Document, {"source": "a"}, Document("a")),
        (Export, {"target": "a"}, Export("a")),
        (SecretStr, PASSWORD, SecretStr(PASSWORD)),
        (Sequence[int], [1], [1]),
        (Address, {"city": None, "postcode": "1"}, Address(city=None, zip="1")),
        (pydantic.PositiveInt, -1, -1),
    ],
)
def test_plain_json_decodes_without_hints(annotation, data, expected):
    received = []
    build_codec(create_handler(annotation, received.append)).call_handler(
        json.dumps({"value": data})
    )
    assert describe_value(received[0]) == describe_value(expected)


def test_plain_json_that_fits_two_classes_is_undecodable():
    with pytest.raises(UndecodableArguments, match=r"both.*Created.*Cancelled"):
        build_codec(create_handler(Created | Cancelled)).call_handler('{"value":{"id":1}}')


def test_class_that_the_worker_does_not_know_is_undecodable():
    payload = build_codec(create_handler(Created | Cancelled)).encode_arguments((Cancelled(1),), {})
    for annotation in (Created, Created | Circle):
        with pytest.raises(UndecodableArguments, match="Cancelled"):
            build_codec(create_handler(annotation)).call_handler(payload)
    assert build_codec(create_handler(Cancelled)).decode_arguments(payload) == {
        "value": Cancelled(1)
    }


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (pydantic.PositiveInt, -1),
        (pydantic.EmailStr, PASSWORD),
        (str, SecretStr(PASSWORD)),
        (Colour | int, SecretStr(PASSWORD)),
        (SecretStr, PASSWORD),
        (Address, Credentials(password=PASSWORD)),
        (Created | Cancelled, Circle(1)),
        (Iterable[int], iter([1])),
    ],
)
def test_invalid_value_is_refused_without_revealing_secrets(annotation, value):
    with pytest.raises(sendoff.InvalidJob, match='argument "value"') as raised:
        call_through_codec(create_handler(annotation), value)
    assert PASSWORD not in str(raised.value)


def test_decode_error_does_not_reveal_secrets():
    payload = json.dumps({"value": {"password": "hunter2"}})
    with pytest.raises(UndecodableArguments, match="password") as raised:
        build_codec(create_handler(Credentials)).call_handler(payload)
    assert "hunter2" not in str(raised.value)
