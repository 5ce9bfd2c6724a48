"""Cached codecs for the results of steps and the values of signals."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, reduce
from operator import or_
from types import GenericAlias, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from sendoff.core.annotations import AnnotationResolver
from sendoff.core.encoding import check_limits, encode_json
from sendoff.core.parameters import HandlerParameters
from sendoff.core.secret_fields import find_secret_names
from sendoff.core.value_codec import ValueCodec

_result_codecs: WeakKeyDictionary[object, ValueCodec] = WeakKeyDictionary()


def get_type_codec(annotation: Any) -> ValueCodec:
    """Return the codec of `annotation`. Raises NameError or TypeError if it is not supported."""
    try:
        # Unions that differ only in order are equal, but decode differently.
        return _build_cached_codec(annotation, repr(annotation))
    except TypeError:  # `Annotated` can have metadata that is not hashable.
        return ValueCodec(annotation, AnnotationResolver())


def get_result_codec(function: Callable[..., Any]) -> ValueCodec:
    """Return the codec of the return annotation of `function`. A class returns its instances."""
    key = function.__func__ if type(function) is MethodType else function
    with suppress(KeyError, TypeError):
        return _result_codecs[key]
    codec = get_type_codec(_resolve_result_type(function))
    with suppress(TypeError):  # Not every callable has a hash and weak references.
        _result_codecs[key] = codec
    return codec


def encode_signal(value: object, limit: int) -> str:
    """Return `value` as JSON of up to `limit` bytes. The type that receives it is not known yet."""
    value_type = _infer_type(value)
    # Pydantic's own JSON has asterisks instead of a secret's value.
    if find_secret_names("value", value_type, AnnotationResolver()):
        return get_type_codec(value_type).encode(value, limit)
    check_limits(encoded := encode_json(value), limit)
    return encoded.decode()


def _infer_type(value: object) -> Any:
    """Return the class of `value`, with the classes of a container's items as its arguments."""
    if not isinstance(value, dict | list | tuple) or not value:
        return type(value)
    items = value.values() if isinstance(value, dict) else value
    item_type = reduce(or_, dict.fromkeys(map(_infer_type, items)))
    if isinstance(value, dict):
        return GenericAlias(dict, (str, item_type))
    return (
        GenericAlias(list, item_type)
        if isinstance(value, list)
        else GenericAlias(tuple, (item_type, ...))
    )


@lru_cache(maxsize=1024)
def _build_cached_codec(annotation: Any, _text: str) -> ValueCodec:
    return ValueCodec(annotation, AnnotationResolver())


def _resolve_result_type(function: Callable[..., Any]) -> Any:
    if isinstance(function, type):
        return function
    if getattr(function, "__name__", "") == "<lambda>":
        return Any
    try:
        parameters = HandlerParameters(function)
    except ValueError:  # A function that is implemented in C may have no signature.
        return Any
    return parameters.resolve_result_type(AnnotationResolver())
