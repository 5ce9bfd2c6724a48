"""Codecs of the handlers that take one input: a list of batch items, or a message body."""

from collections.abc import Mapping, Set
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Any, get_args, get_origin, override

from msgspec import NODEFAULT, Raw, Struct, ValidationError, json

from sendoff.core.adapters.factory import AdapterFactory, is_opaque
from sendoff.core.annotations import AnnotationResolver
from sendoff.core.body import Content, load_body
from sendoff.core.codec import Codec, HandlerKind
from sendoff.core.parameters import HandlerParameters
from sendoff.errors import ConfigurationError


def find_input_parameter(
    task: str, parameters: HandlerParameters, kind: HandlerKind, resolver: AnnotationResolver | None
) -> str:
    """Return the name of the parameter that receives the batch or the message body.

    If a decorator supplies other parameters, their annotations decide. With no `resolver`, only
    the number of parameters is checked.
    """
    candidates = parameters.list_input_candidates()
    if not candidates:
        raise ConfigurationError(
            f"{task} handles batches, so it takes one list as its only argument"
            if kind == "batch"
            else f"{task} subscribes, so it takes the message as its only argument: "
            "sendoff.current() has its routing key and its headers"
        )
    if len(candidates) == 1 or len(parameters.declared) == 1 or resolver is None:
        return candidates[-1]
    typed, untyped = [], []
    for name in candidates:
        with suppress(NameError, TypeError):
            annotation = resolver.unwrap(parameters.resolve_type(name, resolver))
            if annotation is Any:
                untyped.append(name)
            elif kind == "batch":
                origin = get_origin(annotation) or annotation
                typed += [name] * (isinstance(origin, type) and issubclass(list, origin))
            elif not is_opaque(AdapterFactory(resolver).build(annotation)):
                typed.append(name)
    if len(typed) > 1:
        raise ConfigurationError(
            f'{task} is decorated, and either "{typed[0]}" or "{typed[1]}" could be its input: '
            "make the parameter that the decorator supplies keyword-only"
        )
    return (typed or untyped or candidates)[0]


class InputCodec(Codec):
    """The base class of the codecs that store one value for one handler parameter."""

    @override
    def _build_value_codecs(self) -> list[str]:
        name = find_input_parameter(self._task, self._parameters, self._kind, self._resolver)
        parameter = self._parameters.declared.get(name)
        self._name = name
        self._is_keyword = parameter is not None and parameter.kind is Parameter.KEYWORD_ONLY
        self._input_codec = self._build_value_codec(
            f'parameter "{name}"', self._resolve_stored_type
        )
        self._value_codecs[name] = self._input_codec
        return [name]

    def _resolve_stored_type(self, resolver: AnnotationResolver) -> Any:
        annotation = self._parameters.resolve_type(self._name, resolver)
        parameter = self._parameters.declared.get(self._name)
        if parameter and parameter.kind is Parameter.VAR_POSITIONAL:
            return get_args(annotation)[0]
        return annotation


class BatchCodec(InputCodec):
    """Stores one item for each job, under the name of the handler's list parameter."""

    @override
    def _resolve_stored_type(self, resolver: AnnotationResolver) -> Any:
        list_type = resolver.unwrap(super()._resolve_stored_type(resolver))
        return next(iter(get_args(list_type)), Any)

    @override
    def _list_fields(self) -> list[tuple[str, Any, Any]]:
        return [(self._name, self._input_codec.native_type, NODEFAULT)]

    @override
    def _encode_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
        signature = Signature([Parameter(self._name, Parameter.POSITIONAL_OR_KEYWORD)])
        try:
            values = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            self._raise_signature_error(error)
        return self._encode_values(values, None)

    @override
    def call_batch_handler(self, payloads: list[str]) -> Any:
        decode, name = self._decode, self._name
        items = []
        for payload in payloads:
            try:
                items.append(getattr(decode(payload), name))
            except Exception:
                try:
                    items.append(self.decode_arguments(payload)[name])
                except Exception as error:
                    raise self.build_decode_error(error) from None
        return self.function(**{name: items}) if self._is_keyword else self.function(items)


class StoredBody(Struct):
    """The fields of a stored message that determine its body."""

    body: Raw
    content: Content | None = None
    hints: str | None = None


_decode_stored_body = json.Decoder(StoredBody).decode


class SubscriberCodec(InputCodec):
    """Decodes the body of a stored message."""

    @override
    def _list_fields(self) -> list[tuple[str, Any, Any]]:
        # Only a plain JSON body has no `content`, so the native decoder rejects all others.
        body = ("body", self._input_codec.native_type, NODEFAULT)
        return [body, ("content", None, None), ("hints", str | None, None)]

    @override
    def _get_layout_options(self) -> dict[str, Any]:
        return {}

    @override
    def decode_arguments(self, payload: str) -> dict[str, Any]:
        stored = _decode_stored_body(payload)
        return {self._name: load_body(self._input_codec, stored.body, stored.content, stored.hints)}

    @override
    def call_handler(self, payload: str) -> Any:
        try:
            message = self._decode(payload)
            if message.hints and self._input_codec.can_use_hints():
                raise ValidationError("the native decoder ignores hints")
            body = message.body
        except Exception:
            try:
                body = self.decode_arguments(payload)[self._name]
            except Exception as error:
                raise self.build_decode_error(error) from None
        return self.function(**{self._name: body}) if self._is_keyword else self.function(body)

    @override
    def list_sensitive_names(self, declared_names: Set[str]) -> Set[str]:
        names = super().list_sensitive_names(declared_names)
        return names | {"body"} if self._name.lower() in names else names

    @override
    def _decode_values(self, payload: str) -> tuple[dict[str, Any], list[str] | None]:
        return self.decode_arguments(payload), None

    @override
    def _encode_values(self, values: dict[str, Any], positional: list[str] | None) -> str:
        data, hint = self._dump_argument(self._name, values[self._name])
        hints = json.encode(hint).decode() if hint else None
        return json.encode(StoredBody(data, hints=hints)).decode()


CODEC_CLASSES: dict[HandlerKind, type[Codec]] = {
    "task": Codec,
    "batch": BatchCodec,
    "subscriber": SubscriberCodec,
}
