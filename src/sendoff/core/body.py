"""Message bodies. A body is stored as JSON, from which the bytes that were sent can be restored."""

import codecs
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from msgspec import Raw, Struct, ValidationError, json

from sendoff.core.adapters.base import Dump, Hint, encode_raw, get_type_name, merge_hints
from sendoff.core.adapters.containers import ARRAY_CLASSES
from sendoff.core.annotations import AnnotationResolver
from sendoff.core.encoding import PayloadTooLarge, RoundTripMismatch, check_limits, encode_json
from sendoff.core.equality import is_numpy_scalar
from sendoff.core.value_codec import ValueCodec

JSON = "application/json"
BINARY = "application/octet-stream"

_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^\s";]+)', re.IGNORECASE)
_XML_ENCODING = re.compile(rb"""<\?xml[^>]{0,100}?encoding\s*=\s*["']([\w.:-]+)""")
_TEXT_SUBTYPE = re.compile(
    r"[/+](xml|(x-)?yaml|toml|csv|sql|graphql|javascript|(x-)?ndjson|jsonl|x-www-form-urlencoded"
    r"|edifact|edi-x12)$"
)
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
# Python's codecs that are not character sets. Some of them take quadratic time.
_NON_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined")
_SCALAR_CLASSES = frozenset({str, int, bool, type(None)})


class Content(Struct, frozen=True, omit_defaults=True):
    """How a stored body represents the data that was sent. Plain application/json needs none.

    `form` says whether the body is the JSON itself, a string of the text or a string of base64.
    `original` is the data, if encoding the body again would give other bytes.
    """

    type: str | None
    form: Literal["json", "text", "bytes"] = "json"
    original: bytes | None = None


@lru_cache(256)
def get_form(content_type: str | None) -> Literal["json", "text", "bytes"]:
    """Return whether data of `content_type` is stored as JSON, as text or as base64."""
    media_type = (content_type or JSON).partition(";")[0].strip().lower()
    if media_type.endswith(("/json", "+json")):
        return "json"
    is_text = media_type.startswith("text/") or _TEXT_SUBTYPE.search(media_type)
    return "text" if is_text or get_charset(content_type) else "bytes"


def get_charset(content_type: str | None) -> str | None:
    """Return the charset parameter of `content_type`, if it has one."""
    match = _CHARSET.search(content_type or "")
    return match[1] if match else None


def decode_text(data: bytes, content_type: str | None) -> str:
    """Decode by the charset parameter, byte order mark or XML declaration, or else as UTF-8."""
    charset = get_charset(content_type)
    if charset is None or charset.lower() in ("utf-8", "utf8"):
        marked = (name for marks, name in _BYTE_ORDER_MARKS if data.startswith(marks))
        charset = next(marked, charset)
    return data.decode(_find_codec(charset or _get_xml_encoding(data)))


def encode_text(text: str, content_type: str | None) -> bytes:
    """Encode `text` by the charset parameter or XML declaration, or else as UTF-8."""
    charset = get_charset(content_type) or _get_xml_encoding(text[:200].encode())
    return text.encode(_find_codec(charset))


def _get_xml_encoding(data: bytes) -> str:
    match = _XML_ENCODING.match(data)
    return match[1].decode() if match else "utf-8"


def _find_codec(charset: str) -> str:
    with suppress(LookupError):
        if (name := codecs.lookup(charset).name) not in _NON_CHARSETS:
            "".encode(name)  # Raises LookupError for codecs such as zlib.
            return name
    raise ValueError(f"charset {charset[:40]!r} is unknown")


def store_data(data: bytes, content_type: str | None) -> tuple[Raw, Content | None]:
    """Return the stored form of `data`. Raises ValueError or RecursionError for invalid JSON."""
    form = get_form(content_type)
    if form == "json":
        text = data.decode("utf-8-sig") if content_type in (None, JSON) else None
        encoded = (decode_text(data, content_type) if text is None else text).encode()
        check_limits(encoded, len(encoded))
        body = json.decode(encoded or b"null", type=Raw).copy()
        if b"\n" in encoded or b"\r" in encoded:  # Every payload is one line.
            body = Raw(json.format(encoded, indent=-1))
        original = None if bytes(body) == data else data
        is_plain = original is None and content_type in (None, JSON)
        return body, None if is_plain else Content(content_type, "json", original)
    if form == "text":
        # Text that is invalid in its charset is kept as bytes, for subscribers that take bytes.
        with suppress(ValueError):
            text = decode_text(data, content_type)
            original = None if encode_text(text, content_type) == data else data
            return encode_raw(text), Content(content_type, "text", original)
    return Raw(b'"%s"' % b64encode(data)), Content(content_type, "bytes")


def restore_data(body: Raw, content: Content | None) -> bytes:
    """Return the bytes that were sent."""
    if content is None:
        return bytes(body)
    if content.original is not None:
        return content.original
    if content.form == "text":
        return encode_text(json.decode(body), content.type)
    return b64decode(json.decode(body)) if content.form == "bytes" else bytes(body)


def load_body(codec: ValueCodec, body: Raw, content: Content | None, hints: str | None) -> Any:
    """Return a stored body as the type that a subscriber declares."""
    if content is None or content.form == "json":
        try:
            return codec.load(body, json.decode(hints) if hints else None)
        except ValueError:
            # A subscriber that takes text or bytes receives a JSON document unparsed.
            if codec.adapter.cls not in (str, bytes) or bytes(body).startswith(b'"'):
                raise
    data = restore_data(body, content)
    content_type = content.type if content else None
    is_binary = content is not None and content.form == "bytes"
    if codec.adapter.annotation is Any:
        return data if is_binary else decode_text(data, content_type)
    takes_text, takes_bytes = codec.accepts_class(str), codec.accepts_class(bytes, bytearray)
    if takes_bytes and (is_binary or not takes_text):
        return codec.load(encode_raw(data), {"type": "bytes"})
    try:
        text = decode_text(data, content_type)
    except ValueError as error:
        raise ValidationError(
            f"the {content_type} body is not text ({error}): annotate the parameter as bytes"
        ) from None
    return codec.load(encode_raw(text), {"type": "str"} if takes_text else None)


def encode_as_type(
    body: object, content_type: str, limit: int
) -> tuple[Raw, Content | None, str | None]:
    """Return the stored form and the hints of a body that is published as `content_type`.

    Text and bytes are sent as they are. Any other value is encoded, if the type is JSON.
    """
    hints = None
    if isinstance(body, str):
        data = encode_text(body, content_type)
    elif isinstance(body, bytes | bytearray | memoryview):
        data = bytes(body)
    elif get_form(content_type) == "json":
        encoded, hints = encode_value(body, limit)
        data = encode_text(bytes(encoded).decode(), content_type)
    else:
        raise TypeError(f"the body must be str or bytes, not {type(body).__name__}")
    if len(data) > limit:
        raise PayloadTooLarge(f"{len(data):,} bytes, over the limit of {limit:,}")
    return *store_data(data, content_type), hints


def encode_value(value: object, limit: int) -> tuple[Raw, str | None]:
    """Return the JSON of a published value, and its hints.

    A publisher cannot see its subscribers' annotations, so each part goes by its own class.
    """
    data, hint = _dump_value(value, limit)
    check_limits(bytes(data), limit)
    return data, json.encode(hint).decode() if hint else None


def _dump_value(value: Any, limit: int) -> Dump:
    cls = type(value)
    if cls in _SCALAR_CLASSES:
        return encode_raw(value), {}
    if is_numpy_scalar(value) and not is_numpy_scalar(item := value.item()):
        return _dump_value(item, limit)
    if not isinstance(value, (dict, *ARRAY_CLASSES)):
        if isinstance(value, str):
            return encode_raw(value), _get_class_hint(cls)
        encoded, own_hint = _get_codec(cls).dump(value, limit)  # type: ignore[arg-type]
        return Raw(encoded), (own_hint or {}) | _get_class_hint(cls)
    with suppress(TypeError):
        check_limits(encoded := encode_json(value), limit)
        if cls in (dict, list) and json.decode(encoded) == value:
            return Raw(encoded), {}
    if isinstance(value, dict):
        keys = json.decode(encode_json(dict.fromkeys(value)))
        if len(keys) != len(value):
            raise RoundTripMismatch(keys)
        members, hint = _dump_items(zip(keys, value.values(), strict=True), limit)
        return encode_raw(members), hint
    members, hint = _dump_items(((str(index), item) for index, item in enumerate(value)), limit)
    return encode_raw([*members.values()]), hint | _get_class_hint(cls)


def _get_class_hint(cls: type) -> Hint:
    return {} if cls in (float, list) else {"type": get_type_name(cls)}


def _dump_items(items: Iterable[tuple[str, Any]], limit: int) -> tuple[dict[str, Raw], Hint]:
    members, hints = {}, {}
    for key, item in items:
        members[key], hints[key] = _dump_value(item, limit)
    return members, merge_hints(hints)


@lru_cache(256)
def _get_codec(cls: type) -> ValueCodec:
    return ValueCodec(cls, AnnotationResolver())
