"""Encodes a handler's arguments and result as JSON, and decodes them by its annotations.

Arguments are stored by name. A payload may also have the keys "$hints", for what JSON does not
express, and "$positional", for the arguments that a decorated handler receives by position.
"""

from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, NoReturn

from msgspec import NODEFAULT, UNSET, DecodeError, Raw, ValidationError, defstruct, json
from msgspec.structs import asdict, astuple

from sendoff.core.adapters.base import Hint, call_at_path, encode_raw
from sendoff.core.adapters.containers import split_object
from sendoff.core.annotations import AnnotationResolver
from sendoff.core.encoding import (
    PayloadTooLarge,
    RoundTripMismatch,
    check_limits,
    create_decoder,
    encode_checked,
    encode_json,
)
from sendoff.core.equality import is_identical
from sendoff.core.masking import Masker
from sendoff.core.parameters import HandlerParameters, is_required
from sendoff.core.secret_fields import find_secret_names
from sendoff.core.text import MASK, get_first_line
from sendoff.core.value_codec import HINTS_KEY, NotNative, ValueCodec, explain_error, short_repr
from sendoff.errors import ConfigurationError, InvalidJob, UndecodableArguments

type HandlerKind = Literal["task", "batch", "subscriber"]

PAYLOAD_LIMIT = 1024 * 1024
POSITIONAL_KEY = "$positional"
UNTYPED_HINT: Hint = {"untyped": True}


class Codec:
    """Converts the calls of `function` to payloads of up to `limit` bytes, and back.

    It is built on first use, since annotations may name classes that are defined after the task.
    A call that msgspec restores exactly takes the fast path. Any other call is converted one
    argument at a time. Results are decoded by the return annotation, which `keep` checks at once.
    """

    def __init__(
        self, task: str, function: Callable[..., Any], limit: int, kind: HandlerKind, *, keep: bool
    ) -> None:
        self._task = task
        self.function = function
        self.payload_limit = limit
        self._kind = kind
        # Decides which arguments an error must not quote.
        self.masker = Masker()
        self._resolver = AnnotationResolver()
        self._parameters = parameters = HandlerParameters(function)
        self._value_codecs: dict[str, ValueCodec] = {}
        self._annotation_errors: dict[str, str] = {}
        self._required_names = self._build_value_codecs()
        # Most handlers take a struct's fields in order, which msgspec binds much faster.
        self._is_simple = parameters.is_simple or kind != "task"
        self._is_positional = self._is_simple and (parameters.are_all_required or kind != "task")
        self._has_fixed_shape = self._is_simple and (not parameters.is_wrapped or kind != "task")
        # A wrapper may shift positional arguments, so no annotation is allowed to convert them.
        self._is_binding_uncertain = parameters.is_open and kind == "task"
        self._needs_identity = self._is_binding_uncertain or any(
            codec.needs_identity for codec in self._value_codecs.values()
        )
        self._arguments_class = defstruct(
            "Arguments", self._list_fields(), **self._get_layout_options()
        )
        self._decode = create_decoder(self._arguments_class)
        if keep:
            self._result_codec = self._build_result_codec()

    def _build_result_codec(self) -> ValueCodec:
        is_typed = self._kind != "batch"
        get_result_type = self._parameters.resolve_result_type if is_typed else lambda _: Any
        return self._build_value_codec("the result", get_result_type)

    # Without `keep`, only a workflow's child stores a result.
    _result_codec = cached_property(_build_result_codec)

    def _build_value_codecs(self) -> list[str]:
        """Build a codec for each stored parameter. Return the names that a payload must have."""
        parameters = self._parameters
        declared = parameters.declared
        required = [name for name in declared if is_required(declared[name])]
        if parameters.is_open:
            required = []
        for name in parameters.names:
            get_type = partial(parameters.resolve_type, name)
            try:
                self._value_codecs[name] = self._build_value_codec(f'parameter "{name}"', get_type)
            except ConfigurationError as error:
                if name in required:
                    raise
                # The parameter has a default or is injected, so it may never be stored.
                self._annotation_errors[name] = str(error)
        return required

    def _build_value_codec(
        self, subject: str, get_type: Callable[[AnnotationResolver], Any]
    ) -> ValueCodec:
        try:
            is_lenient = self._kind == "subscriber" and subject != "the result"
            return ValueCodec(get_type(self._resolver), self._resolver, is_lenient=is_lenient)
        except NameError as error:
            raise ConfigurationError(
                f"{subject} of {self._task} is decoded by its annotation, but {error}: "
                "define or import that name in the module"
            ) from None
        except (TypeError, RecursionError) as error:
            raise ConfigurationError(
                f"{subject} of {self._task} has a type that JSON cannot be decoded into: {error}"
            ) from None

    def _list_fields(self) -> list[tuple[str, Any, Any]]:
        return [
            (
                name,
                self._value_codecs[name].native_type if name in self._value_codecs else NotNative,
                NODEFAULT if is_required(parameter) else UNSET,
            )
            for name, parameter in self._parameters.declared.items()
        ]

    def _get_layout_options(self) -> dict[str, Any]:
        return {"kw_only": not self._is_simple, "forbid_unknown_fields": True}

    def encode_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        """Return the payload of a call. Raises InvalidJob if it would not decode exactly."""
        if self._has_fixed_shape or (self._is_positional and not kwargs):
            try:
                arguments = self._arguments_class(*args, **kwargs)
                if not self._needs_identity:
                    return encode_checked(arguments, self._decode, self.payload_limit)
                check_limits(encoded := encode_json(arguments), self.payload_limit)
                if is_identical(self._decode(encoded), arguments):
                    return encoded.decode()
            except Exception:
                pass  # The general path stores the arguments, or reports which one is invalid.
        return self._encode_call(args, kwargs)

    def _encode_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        parameters, errors = self._parameters, []
        try:
            for values, positional in parameters.bind(args, kwargs):
                is_default = positional == parameters.list_default_positional(values)
                is_observable = parameters.is_wrapped and not is_default
                is_observable |= self._is_binding_uncertain and bool(args)
                try:
                    return self._encode_values(values, positional if is_observable else None)
                except (InvalidJob, ConfigurationError) as error:
                    errors.append(error)
        except TypeError as error:
            self._raise_signature_error(error)
        raise next((error for error in errors if isinstance(error, InvalidJob)), errors[0])

    def _raise_signature_error(self, error: TypeError) -> NoReturn:
        raise InvalidJob(f"{self._task}({', '.join(self._parameters.declared)}): {error}") from None

    def _encode_values(self, values: dict[str, Any], positional: list[str] | None) -> str:
        members: dict[str, Any] = {}
        hints = {}
        for name, value in values.items():
            members[name], hint = self._dump_argument(name, value)
            if self._is_binding_uncertain and name in (positional or ()):
                members[name], hint = self._prevent_conversion(name, value, members[name], hint)
            if hint is not None:
                hints[name] = hint
        if positional is not None:
            members[POSITIONAL_KEY] = positional
        if hints:
            members[HINTS_KEY] = hints
        encoded = json.encode(members)
        if len(encoded) > self.payload_limit:
            reason = explain_error(PayloadTooLarge.from_size(len(encoded), self.payload_limit))
            raise InvalidJob(f"the arguments of {self._task} together {reason}")
        return encoded.decode()

    def _dump_argument(self, name: str, value: object) -> tuple[Raw, Hint | None]:
        codec = self._get_value_codec(name)
        try:
            data, hint = codec.dump(value, self.payload_limit)
            # Measure its size and depth as they are within the payload.
            check_limits(b'{"%s":%s}' % (name.encode(), data), self.payload_limit)
        except Exception as error:
            if isinstance(error, RoundTripMismatch) and (
                self.masker.is_sensitive(name) or self.masker.has_name_fragment(short_repr(value))
            ):
                error.decoded, error.original = MASK, None
            reason = explain_error(error).replace("`$", f"`{name}")
            raise InvalidJob(f'argument "{name}" of {self._task} {reason}') from None
        return Raw(data), hint

    def _prevent_conversion(
        self, name: str, value: Any, data: Raw, hint: Hint | None
    ) -> tuple[Raw, Hint | None]:
        """Return `data` and `hint` if they decode identically, or else `value` as untyped JSON."""
        if is_identical(converted := self._load_argument(name, data, hint), value):
            return data, hint
        with suppress(ValueError, TypeError):
            if is_identical(
                self._load_argument(name, data := encode_raw(value), UNTYPED_HINT), value
            ):
                return data, UNTYPED_HINT
        raise InvalidJob(
            f"a positional argument of {self._task} would be converted to {short_repr(converted)} "
            f'by the annotation of "{name}", but a decorator may pass it to another parameter: '
            "pass it by keyword, or with exactly the annotated type"
        )

    def _load_argument(self, name: str, data: Raw, hint: Hint | None) -> Any:
        if hint != UNTYPED_HINT:
            return self._get_value_codec(name).load(data, hint)
        value = json.decode(data)
        return tuple(value) if name == self._parameters.args_name else value

    def _get_value_codec(self, name: str) -> ValueCodec:
        if name in self._annotation_errors:
            raise ConfigurationError(self._annotation_errors[name])
        if name not in self._value_codecs:
            raise ValidationError(f"Object contains unknown field `{name}`")
        return self._value_codecs[name]

    def _decode_values(self, payload: str) -> tuple[dict[str, Any], list[str] | None]:
        """Return the arguments by name, and the names of the positional ones if recorded."""
        members = split_object(payload)
        hints = json.decode(members.pop(HINTS_KEY, b"{}"))
        positional = json.decode(members.pop(POSITIONAL_KEY, b"null"), type=list[str] | None)
        for name in (*self._required_names, *(positional or ())):
            if name not in members:
                raise ValidationError(f"Object missing required field `{name}`")
        values = {
            name: call_at_path(f".{name}", self._load_argument, name, data, hints.get(name))
            for name, data in members.items()
        }
        return values, positional

    def decode_arguments(self, payload: str) -> dict[str, Any]:
        """Return the arguments in `payload` by parameter name."""
        return self._decode_values(payload)[0]

    def call_handler(self, payload: str) -> Any:
        """Call the handler with the arguments in `payload`, or raise UndecodableArguments."""
        try:
            decoded = self._decode(payload)
        except Exception:
            decoded = None
        if decoded is None:
            try:
                args, kwargs = self._parameters.build_call(*self._decode_values(payload))
            except Exception as error:
                raise self.build_decode_error(error) from None
            return self.function(*args, **kwargs)
        if self._is_positional:
            return self.function(*astuple(decoded))
        values = {name: value for name, value in asdict(decoded).items() if value is not UNSET}
        if self._is_simple:
            return self.function(**values)
        args, kwargs = self._parameters.build_call(values, None)
        return self.function(*args, **kwargs)

    def call_batch_handler(self, payloads: list[str]) -> Any:
        """Call a batch handler with one item for each of `payloads`."""
        raise TypeError(f"{self._task} is not a batch handler")

    def build_decode_error(self, error: Exception) -> UndecodableArguments:
        """Return the error for a payload whose decoding raised `error`."""
        return UndecodableArguments(
            f"the stored arguments do not match the signature of {self._task}: "
            f"{get_first_line(str(error))}"
        )

    def validate_payload(self, payload: bytes) -> str:
        """Validate arguments that are JSON already, and return their payload."""
        text = validate_untyped_payload(payload, self.payload_limit)
        try:
            values, positional = self._decode_values(text)
        except Exception as error:
            raise InvalidJob(f"the arguments of {self._task} {explain_error(error)}") from None
        return self._encode_values(values, positional)

    def list_sensitive_names(self, declared_names: Set[str]) -> Set[str]:
        """Return the names to mask in a payload: `declared_names`, and those of secret types."""
        names = set(declared_names)
        for name, codec in self._value_codecs.items():
            names |= find_secret_names(name, codec.adapter.annotation, self._resolver)
        return {name.lower() for name in names}

    def encode_result(self, result: object) -> str:
        """Return the handler's `result` as JSON, or raise InvalidJob."""
        try:
            return self._result_codec.encode(result, self.payload_limit)
        except Exception as error:
            raise InvalidJob(f"the result of {self._task} {explain_error(error)}") from None

    def decode_result(self, text: str) -> Any:
        """Return the result that `encode_result` stored as `text`."""
        return self._result_codec.decode(text)

    def build_encode_error(self, arguments: dict[str, Any], error: Exception) -> InvalidJob:
        """Return an error that names the invalid one of `arguments`, which raised `error`."""
        try:
            self._encode_values(arguments, None)
        except InvalidJob as argument_error:
            return argument_error
        return InvalidJob(f"the arguments of {self._task} together {explain_error(error)}")


def validate_untyped_payload(payload: bytes, limit: int = PAYLOAD_LIMIT) -> str:
    """Validate and compact JSON arguments without the task's code. Numbers keep every digit."""
    try:
        check_limits(payload, limit)
        json.decode(payload, type=dict[str, Any])
    except (DecodeError, UnicodeDecodeError) as error:
        raise InvalidJob(
            f'the arguments must be one JSON object, like {{"user": 7}} ({error})'
        ) from None
    except (PayloadTooLarge, RecursionError) as error:
        raise InvalidJob(f"the arguments {explain_error(error)}") from None
    return json.format(payload, indent=-1).decode()
