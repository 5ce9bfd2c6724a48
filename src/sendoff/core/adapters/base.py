"""The adapter interface, and the adapters of values that have no components."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, get_origin, override

from msgspec import Raw, ValidationError, json

from sendoff.core.encoding import create_decoder, encode_json
from sendoff.core.equality import is_identical

# What the JSON of a value does not express. It is stored beside the JSON, and may be empty.
#   type: the name of the union member or subclass    unset: a Pydantic model's unset fields
#   items: the components' hints, by key or index     each: the hint that all components share
#   option: a deque's maxlen, or the name of a defaultdict's factory
#   model: the name of the Pydantic model whose fields `items` corrects
#   defaults: the values of a Pydantic model's unset fields that bypass its validation
#   untyped: true for an argument that is decoded without its parameter's annotation
type Hint = dict[str, Any]
type Dump = tuple[Raw, Hint]

_MODULE_PREFIX = re.compile(r"[\w<>]+\.")


class Adapter(ABC):
    """Converts the values of one annotation. A mismatch raises ValueError or TypeError."""

    # The keys of its JSON object, if it has fixed ones.
    field_names: frozenset[str] | None = None

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        origin = get_origin(annotation) or annotation
        self.cls: type = origin if isinstance(origin, type) else object
        self.name = get_type_name(annotation)

    @abstractmethod
    def dump(self, value: Any) -> Dump:
        """Return the JSON of `value`, and the hint that `load` needs to restore it."""

    @abstractmethod
    def load(self, data: Raw, hint: Hint) -> Any:
        """Return the value of `data`. `hint` is empty for JSON that another program wrote."""

    def find_subclass(self, name: str) -> type | None:
        """Return the imported subclass of `cls` that is called `name`, if there is one."""
        if self.cls is object:
            return None
        subclasses: list[type] = type.__subclasses__(self.cls)
        for subclass in subclasses:
            subclasses += type.__subclasses__(subclass)
        # The last of a name wins: dataclass(slots=True) replaces the class that it decorates.
        by_name = {get_type_name(subclass): subclass for subclass in subclasses}
        if name in by_name or get_class_name(name) == get_class_name(self.name):
            return by_name.get(name)
        # A script's module is __main__ in one process, and has its own name in another.
        matches = [
            cls for key, cls in by_name.items() if get_class_name(key) == get_class_name(name)
        ]
        return matches[0] if len(matches) == 1 else None

    def build_mismatch_error(self, value: object) -> ValidationError:
        """Return the error for a `value` that does not match the annotation."""
        expected = strip_modules(self.name)
        return ValidationError(f"Expected `{expected}`, got `{type(value).__name__}`")


class NativeAdapter(Adapter):
    """Adapts a type that msgspec encodes and decodes by itself."""

    def __init__(self, annotation: Any) -> None:
        super().__init__(annotation)
        self._decode = create_decoder(annotation)

    @override
    def dump(self, value: Any) -> Dump:
        return encode_raw(value), {}

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        return self._decode(data)


class ChoiceAdapter(Adapter):
    """Adapts a `Literal` or an enum, whose values may have any mix of types."""

    def __init__(self, annotation: Any, choices: Iterable[Any]) -> None:
        super().__init__(annotation)
        self._choices = list(choices)

    @override
    def dump(self, value: Any) -> Dump:
        return encode_raw(value), {}

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        value = json.decode(data)
        for choice in self._choices:
            if is_identical(value, json.decode(encode_json(choice))):
                return choice
        raise self.build_mismatch_error(value)


class DeferredAdapter(Adapter):
    """Looks up its target on each use: a recursive reference, or an annotation that may fail."""

    def __init__(self, annotation: Any, get_target: Callable[[], Adapter]) -> None:
        super().__init__(annotation)
        self._get_target = get_target

    @override
    def dump(self, value: Any) -> Dump:
        return self._get_target().dump(value)

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        return self._get_target().load(data, hint)

    @override
    def find_subclass(self, name: str) -> type | None:
        return self._get_target().find_subclass(name)


def encode_raw(value: object) -> Raw:
    """Return `value` as JSON that can be embedded in another document."""
    return Raw(encode_json(value))


def get_type_name(annotation: Any) -> str:
    """Return the module-qualified name under which hints refer to `annotation`."""
    if isinstance(annotation, type):
        return f"{annotation.__module__}.{annotation.__name__}".removeprefix("builtins.")
    return repr(annotation)


def strip_modules(name: str) -> str:
    """Return "Page[Order]" for "shop.Page[shop.Order]"."""
    return _MODULE_PREFIX.sub("", name)


def get_class_name(name: str) -> str:
    """Return "Page" for "shop.Page[shop.Order]"."""
    return strip_modules(name.partition("[")[0])


def call_at_path[Result](segment: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function`, and prepend `segment` to the path in any validation error."""
    try:
        return function(*arguments)
    except ValidationError as error:
        message, _, path = str(error).partition(" - at `$")
        raise ValidationError(f"{message} - at `${segment}{path or '`'}") from None


def merge_hints(hints: dict[str, Hint]) -> Hint:
    """Return the hint of a value whose components have `hints`."""
    items = {key: hint for key, hint in hints.items() if hint}
    if not items:
        return {}
    first = next(iter(items.values()))
    if len(hints) > 1 and all(hint == first for hint in hints.values()):
        return {"each": first}
    return {"items": items}


def get_item_hint(hint: Hint, key: str) -> Hint:
    """Return the hint of the component at `key`, from the `hint` of its container."""
    item_hint: Hint = hint.get("each") or hint.get("items", {}).get(key, {})
    return item_hint
