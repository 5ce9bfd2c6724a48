"""Adapters of sequences, sets and mappings."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any, override

from msgspec import Raw, ValidationError, json

from sendoff.core.adapters.base import (
    Adapter,
    Dump,
    Hint,
    call_at_path,
    encode_raw,
    get_item_hint,
    merge_hints,
)
from sendoff.core.equality import is_identical

ARRAY_CLASSES = (list, tuple, set, frozenset, deque)
DEFAULT_FACTORIES = {cls.__name__: cls for cls in (list, set, dict, int, float, str, bool)}

_split_array = json.Decoder(list[Raw]).decode
split_object = json.Decoder(dict[str, Raw]).decode


class ArrayAdapter(Adapter):
    """Adapts a sequence or a set as a JSON array.

    `items` is one adapter for all elements, or one for each element of a tuple. The adapter at
    `variadic_index` applies to any number of a tuple's elements.
    """

    def __init__(
        self, annotation: Any, items: Adapter | list[Adapter], variadic_index: int | None = None
    ) -> None:
        super().__init__(annotation)
        self._items = items
        self._variadic_index = variadic_index

    @override
    def dump(self, value: Any) -> Dump:
        if not isinstance(value, ARRAY_CLASSES):
            raise self.build_mismatch_error(value)
        elements, hints = [], {}
        for index, (adapter, element) in enumerate(self._pair_with_adapters(list(value))):
            data, hints[str(index)] = call_at_path(f"[{index}]", adapter.dump, element)
            elements.append(data)
        hint = merge_hints(hints)
        if isinstance(value, deque) and value.maxlen is not None:
            hint["option"] = value.maxlen
        return encode_raw(elements), hint

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        elements = [
            call_at_path(f"[{index}]", adapter.load, element, get_item_hint(hint, str(index)))
            for index, (adapter, element) in enumerate(self._pair_with_adapters(_split_array(data)))
        ]
        return deque(elements, hint.get("option")) if self.cls is deque else self.cls(elements)

    def _pair_with_adapters(self, elements: list[Any]) -> Iterable[tuple[Adapter, Any]]:
        if isinstance(self._items, Adapter):
            return zip(repeat(self._items), elements)
        adapters = self._items
        if (index := self._variadic_index) is not None:
            repeated = [adapters[index]] * (len(elements) - len(adapters) + 1)
            adapters = adapters[:index] + repeated + adapters[index + 1 :]
        if len(elements) != len(adapters):
            raise ValidationError(
                f"Expected `array` of length {len(adapters)}, got {len(elements)}"
            )
        return zip(adapters, elements, strict=True)


class MappingAdapter(Adapter):
    """Adapts a mapping as a JSON object, or as [key, value] pairs if its keys are not text."""

    def __init__(self, annotation: Any, keys: Adapter, values: Adapter) -> None:
        super().__init__(annotation)
        self._keys = keys
        self._values = values
        self._pairs = ArrayAdapter(list, ArrayAdapter(tuple, [keys, values]))

    @override
    def dump(self, value: Any) -> Dump:
        if not isinstance(value, Mapping):
            raise self.build_mismatch_error(value)
        data, hint = self._dump_object(value) or self._pairs.dump(list(value.items()))
        if self.cls is defaultdict and (factory := getattr(value, "default_factory", None)):
            if factory not in DEFAULT_FACTORIES.values():
                raise TypeError(f"default_factory must be one of {', '.join(DEFAULT_FACTORIES)}")
            hint["option"] = factory.__name__
        return data, hint

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        if bytes(data).startswith(b"["):
            if not (mapping := dict(self._pairs.load(data, hint))):
                raise ValidationError("Expected `object`, got `array`")
        else:
            mapping = {
                self._load_key(key): call_at_path(
                    "[...]", self._values.load, item, get_item_hint(hint, key)
                )
                for key, item in split_object(data).items()
            }
        if self.cls is defaultdict:
            return defaultdict(DEFAULT_FACTORIES.get(hint.get("option", "")), mapping)
        return self.cls(mapping)

    def _dump_object(self, mapping: Mapping[Any, Any]) -> Dump | None:
        members, hints = {}, {}
        for key, item in mapping.items():
            data, key_hint = self._keys.dump(key)
            text = json.decode(data)
            if key_hint or not isinstance(text, str | int | float):
                return None
            text = text if isinstance(text, str) else bytes(data).decode()
            if not is_identical(self._load_key(text), self._keys.load(data, {})):
                if self._keys.annotation is Any:
                    raise ValidationError(f"Expected a `str` key, got `{type(key).__name__}`")
                return None
            members[text], hints[text] = call_at_path("[...]", self._values.dump, item)
        return encode_raw(members), merge_hints(hints)

    def _load_key(self, text: str) -> Any:
        with suppress(ValidationError):
            return self._keys.load(encode_raw(text), {})
        return self._keys.load(Raw(text), {})
