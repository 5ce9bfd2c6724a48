"""Encodes and decodes one annotated value, with msgspec where that is exact, or else adapters."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from reprlib import Repr
from typing import Any

from msgspec import Raw, Struct, ValidationError, field, json

from sendoff.core.adapters.base import Hint
from sendoff.core.adapters.factory import AdapterFactory
from sendoff.core.annotations import AnnotationResolver
from sendoff.core.encoding import (
    NESTING_LIMIT,
    PayloadTooLarge,
    RoundTripMismatch,
    check_limits,
    create_decoder,
    encode_json,
)
from sendoff.core.equality import find_class_change, is_equal, is_identical
from sendoff.core.secret_fields import find_secret_names
from sendoff.core.text import format_exception, get_first_line

HINTS_KEY = "$hints"
_HINTED_PREFIX = f'{{"{HINTS_KEY}":'

short_repr = Repr(maxother=120, maxstring=60).repr


class NotNative:
    """A type that no JSON decodes into, so that msgspec's decoder defers to the adapter."""


class HintedValue(Struct, omit_defaults=True):
    """The stored form of a value that needs a hint to be decoded exactly, or that has a secret."""

    hint: Hint = field(name=HINTS_KEY)
    data: Raw = field(name="$value", default=Raw())
    # Replaces `data` if the type has a secret. A reader without that type masks it by its name.
    secret_data: Raw = field(name="$secret", default=Raw())


class ValueCodec:
    """Converts the values of `annotation` to and from JSON.

    Raises NameError or TypeError if `annotation` cannot be evaluated or is not supported.
    """

    def __init__(
        self, annotation: Any, resolver: AnnotationResolver, *, is_lenient: bool = False
    ) -> None:
        factory = AdapterFactory(resolver, is_lenient=is_lenient)
        self.adapter = factory.build(annotation)
        self._resolver = resolver
        self.needs_identity = factory.needs_identity
        self._uses_hints = factory.uses_hints
        self._record_classes = factory.record_classes
        self.native_type: Any = NotNative
        self._decode_native: Callable[[bytes | str | Raw], Any] | None = None
        if factory.allows_native:
            with suppress(TypeError, NameError):
                self._decode_native = create_decoder(annotation)
                self.native_type = annotation

    @cached_property
    def has_secret_type(self) -> bool:
        """Whether the annotation is or contains a type such as Pydantic's `SecretStr`."""
        return bool(find_secret_names("value", self.adapter.annotation, self._resolver))

    def can_use_hints(self) -> bool:
        """Return whether a hint could change the value that `load` returns."""
        return self._uses_hints or any(map(type.__subclasses__, self._record_classes))

    def accepts_class(self, *classes: type) -> bool:
        """Return whether the annotation, or a member of its union, is one of `classes`."""
        members = getattr(self.adapter, "members", [self.adapter])
        return any(member.cls in classes for member in members)

    def dump(self, value: object, limit: int) -> tuple[bytes, Hint | None]:
        """Return the JSON of `value`, and the hint that `load` needs, if any.

        Raises if the JSON is over `limit` bytes, is too deep or would not decode to `value`.
        """
        if self._decode_native:
            try:
                encoded = encode_json(value)
                if len(encoded) > NESTING_LIMIT:
                    check_limits(encoded, limit)
                compare = is_identical if self.needs_identity else is_equal
                if compare(self._decode_native(encoded), value):
                    return encoded, None
            except PayloadTooLarge, RecursionError:
                raise
            except Exception:
                pass  # A model's validator may raise anything. The adapter reports a real error.
        data, hint = self.adapter.dump(value)
        check_limits(bytes(data), limit)
        if not is_equal(decoded := self.adapter.load(data, hint), value):
            raise RoundTripMismatch(decoded, value)
        # Even an empty hint makes `load` skip the native decoder, which has just failed.
        return bytes(data), hint if hint or self._decode_native else None

    def load(self, data: Raw, hint: Hint | None) -> Any:
        """Return the value for the JSON `data` and the `hint` that `dump` returned."""
        if hint is None and self._decode_native:
            with suppress(ValueError, TypeError):
                return self._decode_native(data)
        return self.adapter.load(data, hint or {})

    def encode(self, value: object, limit: int) -> str:
        """Return one JSON document for `value`, which includes its hint if it needs one."""
        data, hint = self.dump(value, limit)
        if self.has_secret_type:
            return json.encode(HintedValue(hint or {}, secret_data=Raw(data))).decode()
        text = data.decode()
        if hint is None and not text.startswith(_HINTED_PREFIX):
            return text
        return json.encode(HintedValue(hint or {}, Raw(data))).decode()

    def decode(self, text: str) -> Any:
        """Return the value of a JSON document that `encode` returned."""
        if not text.startswith(_HINTED_PREFIX):
            return self.load(Raw(text), None)
        hinted = json.decode(text, type=HintedValue)
        return self.load(hinted.data or hinted.secret_data, hinted.hint)


def explain_error(error: Exception) -> str:
    """Return why a value cannot be stored, as the predicate of a sentence."""
    match error:
        case PayloadTooLarge():
            return (
                f"would take {error}: pass large data as using(attachments=), "
                "or raise App(payload_limit=)"
            )
        case RecursionError():
            return f"would be nested over {NESTING_LIMIT} levels deep: flatten the value"
        case RoundTripMismatch():
            change = error.original is not None and find_class_change(error.decoded, error.original)
            return (
                f"would arrive changed, as {short_repr(error.decoded)}"
                f"{f', in which {change}' if change else ''}: "
                "pass the annotated type or annotate the passed one, and avoid NaN and infinity"
            )
        case ValidationError() if "`float`, got `null`" in str(error):
            return "would not be a float: for NaN or infinity pass None, and annotate it `| None`"
        case ValidationError():
            return f"would not match the handler's annotations: {get_first_line(str(error))}"
    reason = get_first_line(format_exception(error))
    return f"cannot be stored as JSON ({reason}): pass an id or plain data"
