"""JSON encoding and decoding, with checks of size, nesting depth and round-trip equality."""

import re
from collections.abc import Callable
from typing import Any, get_origin

import msgspec

from sendoff.core.equality import get_package, is_equal, is_model_class, is_numpy_scalar

NESTING_LIMIT = 100
SCALAR_BASES = (str, int, float, bytes)

_STRINGS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[]{}"))
# Standard classes that are constructed from their own str(), by the name of their package.
_TEXT_PACKAGES = ("fractions", "ipaddress", "pathlib", "zoneinfo")


def is_text_class(cls: type) -> bool:
    """Return whether instances of `cls` are stored as their `str()`."""
    return cls is complex or any(get_package(base) in _TEXT_PACKAGES for base in cls.__mro__)


def _encode_custom_type(value: Any) -> Any:
    cls: type = type(value)
    if is_model_class(cls):
        return msgspec.Raw(value.model_dump_json(by_alias=False, round_trip=True, warnings=False))
    if is_numpy_scalar(value):
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)
    if base := next((base for base in SCALAR_BASES if isinstance(value, base)), None):
        return base(value)
    if is_text_class(cls):
        return str(value)
    raise TypeError(f"{cls.__qualname__} has no JSON representation")


def _decode_custom_type(cls: Any, value: Any) -> Any:
    cls = get_origin(cls) or cls
    if is_model_class(cls):
        return validate_json(cls.model_validate_json, encode_json(value))
    if isinstance(value, cls):
        return value
    if is_text_class(cls):
        return cls(msgspec.convert(value, str))
    for base in SCALAR_BASES:
        if issubclass(cls, base):
            return cls(msgspec.convert(value, base))
    if get_package(cls) == "numpy" and isinstance(value, int | float | str):
        return cls(value)
    raise TypeError(f"{cls.__qualname__} has no JSON representation")


def validate_json(validate: Callable[..., Any], data: bytes) -> Any:
    """Call Pydantic's `validate`. Its own error quotes the input, which may be a secret."""
    try:
        return validate(data, by_name=True)
    except ValueError as error:
        raise convert_pydantic_error(error) from None


def convert_pydantic_error(error: Any) -> msgspec.ValidationError:
    """Return Pydantic's first three errors as one ValidationError, without the input values."""
    messages = (
        ": ".join(filter(None, (".".join(map(str, detail["loc"])), detail["msg"])))
        for detail in error.errors(include_input=False)[:3]
    )
    return msgspec.ValidationError("; ".join(messages))


encode_json = msgspec.json.Encoder(enc_hook=_encode_custom_type).encode


def create_decoder(annotation: Any) -> Callable[[bytes | str | msgspec.Raw], Any]:
    """Return a function that decodes JSON into the type `annotation`."""
    return msgspec.json.Decoder(annotation, dec_hook=_decode_custom_type).decode


def encode_checked(value: object, decode: Callable[[bytes], object], limit: int) -> str:
    """Return `value` as JSON. Raises if it exceeds a limit, or if `decode` does not restore it."""
    encoded = encode_json(value)
    if len(encoded) > NESTING_LIMIT:
        check_limits(encoded, limit)
    decoded = decode(encoded)
    if decoded != value and not is_equal(decoded, value):
        raise RoundTripMismatch(decoded, value)
    return encoded.decode()


class RoundTripMismatch(ValueError):
    """Raised when the JSON of a value decodes to `decoded`, which differs from `original`."""

    def __init__(self, decoded: object, original: object = None) -> None:
        self.decoded = decoded
        self.original = original


class PayloadTooLarge(ValueError):
    """Raised when the JSON of a value exceeds the payload limit."""

    @classmethod
    def from_size(cls, size: int, limit: int) -> PayloadTooLarge:
        """Return the error for `size` bytes, where at most `limit` are allowed."""
        return cls(f"{size:,} bytes as JSON, over the limit of {limit:,}")


def check_limits(encoded: bytes, limit: int) -> None:
    """Raise PayloadTooLarge over `limit` bytes, and RecursionError over `NESTING_LIMIT` levels."""
    if len(encoded) > limit:
        raise PayloadTooLarge.from_size(len(encoded), limit)
    if encoded.count(b"[") + encoded.count(b"{") > NESTING_LIMIT:
        brackets = _STRINGS.sub(b"", encoded).translate(_BRACES_TO_BRACKETS, _NON_BRACKET_BYTES)
        for _ in range(NESTING_LIMIT):
            brackets = brackets.replace(b"[]", b"")
        if brackets:
            raise RecursionError
