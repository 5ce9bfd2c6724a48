"""Comparison of a decoded value with the value that was encoded.

Pydantic and NumPy are recognised by attributes and module names, so neither is imported.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

type Compare = Callable[[Any, Any], bool]

_SCALAR_CLASSES = frozenset({str, int, float, bool, bytes, type(None)})


def get_package(cls: type) -> str:
    """Return the name of the top-level package that defines `cls`."""
    return cls.__module__.partition(".")[0]


@lru_cache(1024)
def is_model_class(cls: type) -> bool:
    """Return whether `cls` is a Pydantic model."""
    return hasattr(cls, "model_validate_json")


def is_numpy_scalar(value: Any) -> bool:
    """Return whether `value` is a NumPy value with no dimensions."""
    return get_package(type(value)) == "numpy" and getattr(value, "ndim", None) == 0


def is_equal(decoded: Any, original: Any) -> bool:
    """Return whether the values are equal by `==`, or else component by component."""
    if decoded == original:
        return True
    cls: type = type(original)
    return type(decoded) is cls and _get_comparison(cls)(decoded, original, is_equal)  # type: ignore[arg-type]


def is_identical(decoded: Any, original: Any) -> bool:
    """Like `is_equal`, but classes and Pydantic's set fields must also match at every depth."""
    cls: type = type(original)
    if type(decoded) is not cls:
        return is_numpy_scalar(original) and is_identical(decoded, original.item())
    if cls in _SCALAR_CLASSES:
        return bool(decoded == original)
    return _get_comparison(cls)(decoded, original, is_identical)  # type: ignore[arg-type]


def find_class_change(decoded: Any, original: Any, path: str = "$") -> str | None:
    """Describe the first element of nested dicts and sequences that differs in value and class."""
    if type(decoded) is not type(original):
        if is_equal(decoded, original):
            return None
        return f"`{path}` changes from {type(original).__name__} to {type(decoded).__name__}"
    keys: Iterable[Any] = ()
    if isinstance(original, dict):
        keys = filter(decoded.__contains__, original)
    elif isinstance(original, list | tuple) and len(decoded) == len(original):
        keys = range(len(original))
    changes = (
        find_class_change(decoded[key], original[key], f"{path}[{key!r:.60}]") for key in keys
    )
    return next(filter(None, changes), None)


@lru_cache(1024)
def _get_comparison(cls: type) -> Callable[[Any, Any, Compare], bool]:
    for bases, comparison in (
        (datetime, _compare_datetimes),
        ((set, frozenset), _compare_sets),
        ((list, tuple, deque), _compare_sequences),
        (dict, _compare_dicts),
        (Struct, _compare_structs),
    ):
        if issubclass(cls, bases):
            return comparison
    if is_model_class(cls):
        return _compare_models
    return _compare_dataclasses if is_dataclass(cls) else _compare_values


def _compare_values(decoded: Any, original: Any, compare: Compare) -> bool:
    return bool(decoded == original)


def _compare_datetimes(decoded: Any, original: Any, compare: Compare) -> bool:
    # In the repeated hour of a DST change, `==` is false for any two time zones.
    return bool(decoded == original or decoded.isoformat() == original.isoformat())


def _compare_sets(decoded: Any, original: Any, compare: Compare) -> bool:
    elements = {element: element for element in decoded}
    return decoded == original and all(compare(elements[key], key) for key in original)


def _compare_sequences(decoded: Any, original: Any, compare: Compare) -> bool:
    return len(decoded) == len(original) and all(map(compare, decoded, original, strict=True))


def _compare_dicts(decoded: Any, original: Any, compare: Compare) -> bool:
    if not _compare_sets(decoded.keys(), original.keys(), compare):
        return _compare_sequences([*decoded.items()], [*original.items()], compare)
    return all(compare(decoded[key], value) for key, value in original.items())


def _compare_structs(decoded: Any, original: Any, compare: Compare) -> bool:
    return _compare_sequences(astuple(decoded), astuple(original), compare)


def _compare_models(decoded: Any, original: Any, compare: Compare) -> bool:
    if compare is is_identical and decoded.model_fields_set != original.model_fields_set:
        return False
    names = type(original).__pydantic_fields__
    return (
        all(
            map(compare, map(vars(decoded).get, names), map(vars(original).get, names), strict=True)
        )
        and compare(decoded.__pydantic_extra__, original.__pydantic_extra__)
        and compare(decoded.__pydantic_private__, original.__pydantic_private__)
    )


def _compare_dataclasses(decoded: Any, original: Any, compare: Compare) -> bool:
    return _compare_dicts(_get_attributes(decoded), _get_attributes(original), compare)


def _get_attributes(record: Any) -> dict[str, Any]:
    attributes = {field.name: getattr(record, field.name, None) for field in fields(record)}
    return attributes | getattr(record, "__dict__", {})
