"""Finds the arguments and fields whose type is a secret, such as Pydantic's `SecretStr`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args, get_origin

from sendoff.core.adapters.records import get_fields
from sendoff.core.annotations import AnnotationResolver
from sendoff.core.equality import is_model_class


def find_secret_names(name: str, annotation: Any, resolver: AnnotationResolver) -> set[str]:
    """Return the JSON names of the secrets in a value called `name`, which may be one itself."""
    secret_names: set[str] = set()
    pending: list[tuple[str, Any]] = [(name, annotation)]
    visited: list[tuple[str, Any]] = []
    while pending:
        if (entry := pending.pop()) in visited:
            continue
        visited.append(entry)
        name, annotation = entry[0], resolver.unwrap(entry[1])
        cls = get_origin(annotation) or annotation
        if hasattr(cls, "get_secret_value"):
            secret_names.add(name)
            continue
        # The secrets in a union or a container are masked under the name of the whole value.
        components = (*get_args(annotation), getattr(annotation, "__supertype__", None))
        pending += [(name, component) for component in components]
        if isinstance(cls, type):
            # A published body needs no annotations that can be resolved.
            with suppress(NameError, TypeError):
                pending += _list_fields(name, annotation, cls, resolver)
    return secret_names


def _list_fields(
    name: str, annotation: Any, cls: Any, resolver: AnnotationResolver
) -> Iterator[tuple[str, Any]]:
    """Yield the JSON name and the annotation of each field of `cls`, in a value called `name`."""
    if is_model_class(cls):
        is_root = getattr(cls, "__pydantic_root_model__", False)
        for field_name, field in getattr(cls, "__pydantic_fields__", {}).items():
            yield name if is_root else field_name, field.annotation
            if field.alias:
                yield field.alias, field.annotation
    elif fields := get_fields(cls):
        # These are encoded as arrays, in which fields have no names.
        config = getattr(cls, "__struct_config__", None)
        is_array = issubclass(cls, tuple) or bool(config and config.array_like)
        for field_name, field_type in resolver.resolve_fields(annotation, fields).items():
            yield name if is_array else fields[field_name].json_name, field_type
