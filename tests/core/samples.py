"""Argument values that a job must support or reject, each with its annotation."""

import enum
from collections import Counter, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, TypedDict
from uuid import UUID

import msgspec
import pydantic

UNANNOTATED = Parameter.empty
USER = UUID("7f1d2c9e-5b3a-4e68-9c01-d4a6b8e0f235")
TIMESTAMP = datetime(2030, 1, 2, 3, 4, 5, 678901, timezone(timedelta(hours=5, minutes=45)))


class Colour(enum.Enum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass
class Line:
    price: Decimal
    parts: list[Line]


@dataclass
class Discounted(Line):
    percent: int = 0


class Card(msgspec.Struct, tag=True, rename="camel"):
    last_digits: str


class Transfer(msgspec.Struct, tag=True):
    due: date


class Customer(pydantic.BaseModel, strict=True):
    id: UUID = pydantic.Field(alias="customerId")
    since: datetime
    credit: Decimal


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Visitor(pydantic.BaseModel):
    name: str = "Ada"
    _token: str = ""

    def sign_in(self):
        self._token = "token"
        return self


class Address(TypedDict):
    moved: date


Point = namedtuple("Point", "x y")
UserId = NewType("UserId", int)
type Users = list[UUID]


def create_handler(annotation, receive=print):
    """Return a handler whose one parameter, `value`, has `annotation`. It calls `receive`."""

    def handler(value):
        receive(value)

    handler.__annotations__ = {} if annotation is UNANNOTATED else {"value": annotation}
    return handler


def create_nested_list(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def create_circular_list():
    value = []
    value.append(value)
    return value


SUPPORTED_VALUES = {
    "plain": (UNANNOTATED, {"a": [1, 2.0, None, True, "b"], "": {}}),
    "none": (int | None, None),
    "large integers": (list[int], [2**31, 2**53 + 1, -(2**63) - 1, 10**40]),
    "floats": (list[float], [0.1 + 0.2, 5e-324, 1.7976931348623157e308, 1e22]),
    "control characters": (str, "\0 \\u0000 \r\n\t \x1b \x7f \u2028 \ufeff \uffff"),
    "quotes": (str, "'; \" \\ %s $1 :name {a,b} ]]"),
    "all Unicode planes": (str, "é e\u0301 中 🚀 \U0010ffff"),
    "bytes": (bytes, bytes(range(256))),
    "uuid": (UUID, USER),
    "decimal": (Decimal, Decimal("12345678901234567890.123456789012345678900")),
    "datetime": (datetime, TIMESTAMP),
    "naive datetime": (datetime, TIMESTAMP.replace(tzinfo=None)),
    "date": (date, date.min),
    "time": (time, time(23, 59, 59, 999999, UTC)),
    "durations": (list[timedelta], [timedelta(microseconds=-1), timedelta.max]),
    "enum": (Colour, Colour.RED),
    "flags": (Access, Access.READ | Access.WRITE),
    "path": (Path, Path("reports/2030 é.pdf")),
    "tuple": (tuple[int, UUID], (1, USER)),
    "named tuple": (Point, Point(1, 2)),
    "set": (frozenset[Colour], frozenset({Colour.RED})),
    "typed keys": (dict[int, dict[UUID, set[date]]], {1: {USER: {date.max}}}),
    "typed dict": (Address, {"moved": date.max}),
    "dataclass": (Line, Line(Decimal("1.10"), [Line(Decimal(0), [])])),
    "structs": (list[Card | Transfer], [Card("0042"), Transfer(date.max)]),
    "model": (Customer | None, Customer(customerId=USER, since=TIMESTAMP, credit=Decimal("0.10"))),
    "alias": (Users, [USER]),
    "new type": (UserId, UserId(7)),
    "annotated": (Annotated[UUID, "the user"], USER),
    "as text": ("list[Colour]", [Colour.RED]),
    "secret": (Login, Login(password="secret")),
    "counter": (Counter[str], Counter("aab")),
    "subclass": (Line, Discounted(Decimal(1), [], 5)),
    "deep": (Any, create_nested_list(99)),
    "brackets in text": (str, '[{\\"' * 200),
}

REJECTED_VALUES = {
    "wrong type": (int, "7"),
    "bool for int": (int, True),
    "none": (str, None),
    "literal": (Literal["a"], "b"),
    "nan": (float, float("nan")),
    "infinity that would become none": (float | None, float("inf")),
    "nan in a list": (UNANNOTATED, [float("nan")]),
    "decimal nan": (Decimal, Decimal("sNaN")),
    "rounded integer": (float, 2**53 + 1),
    "huge integer": (int, 10**5000),
    "lone surrogate": (str, "\ud800"),
    "untyped tuple": (UNANNOTATED, (1, 2)),
    "untyped keys": (dict, {1: "a"}),
    "colliding keys": (Any, {1: "a", "1": "b"}),
    "untyped uuid": (UNANNOTATED, USER),
    "untyped bytes": (UNANNOTATED, b"a"),
    "untyped dataclass": (UNANNOTATED, Line(Decimal(1), [])),
    "datetime for date": (date, TIMESTAMP),
    "wrong field": (Line, Line(Decimal(1), ["part"])),
    "private attribute": (Visitor, Visitor().sign_in()),
    "object": (UNANNOTATED, object()),
    "function": (UNANNOTATED, print),
    "iterator": (list[int], iter([1])),
    "too deep": (Any, create_nested_list(100)),
    "far too deep": (Any, create_nested_list(200_000)),
    "circular": (Any, create_circular_list()),
}
