"""Adapters of classes with named fields: dataclasses, attrs, structs, TypedDict and NamedTuple."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, get_origin, override

from msgspec import NODEFAULT, UNSET, Raw, Struct, ValidationError, defstruct, json
from msgspec.structs import asdict

from sendoff.core.adapters.base import (
    Adapter,
    Dump,
    Hint,
    call_at_path,
    encode_raw,
    get_class_name,
    get_item_hint,
    get_type_name,
    merge_hints,
)


class RecordField(NamedTuple):
    """A field of a record class: its JSON key, and its default if it has one."""

    json_name: str
    is_required: bool
    get_default: Callable[[], Any] | None = None


def get_fields(cls: Any) -> dict[str, RecordField] | None:
    """Return the fields of `cls` by attribute name, or None if it is not a record class."""
    if issubclass(cls, Struct):
        names, defaults = cls.__struct_fields__, cls.__struct_defaults__
        padded = (NODEFAULT,) * (len(names) - len(defaults)) + defaults
        columns = zip(names, cls.__struct_encode_fields__, padded, strict=True)
        return {
            name: RecordField(json_name, value is NODEFAULT) for name, json_name, value in columns
        }
    if hasattr(cls, "__required_keys__"):
        names = sorted(cls.__required_keys__ | cls.__optional_keys__)
        return {name: RecordField(name, name in cls.__required_keys__) for name in names}
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return {name: RecordField(name, name not in cls._field_defaults) for name in cls._fields}
    if dataclasses.is_dataclass(cls):
        return {
            field.name: _build_field(
                field.name, field.default, field.default_factory, dataclasses.MISSING
            )
            for field in dataclasses.fields(cls)
        }
    if hasattr(cls, "__attrs_attrs__"):
        from attrs import NOTHING

        return {
            field.name: _build_field(
                field.name, field.default, getattr(field.default, "factory", NOTHING), NOTHING
            )
            for field in cls.__attrs_attrs__
        }
    return None


def _build_field(name: str, default: Any, factory: Any, missing: object) -> RecordField:
    if factory is not missing:
        return RecordField(name, False, factory)
    return (
        RecordField(name, True) if default is missing else RecordField(name, False, lambda: default)
    )


class RecordAdapter(Adapter):
    """Reads and writes the same JSON as msgspec, but converts each field with its own adapter."""

    def __init__(
        self, annotation: Any, fields: dict[str, RecordField], adapters: dict[str, Adapter]
    ) -> None:
        super().__init__(annotation)
        self._record_class = cls = get_origin(annotation) or annotation
        if issubclass(cls, dict):
            self.cls = dict
        self._fields = fields
        self._adapters = adapters
        self.field_names = frozenset(field.json_name for field in fields.values())
        self._hint_keys = {
            name: str(index) if issubclass(cls, tuple) else field.json_name
            for index, (name, field) in enumerate(fields.items())
        }
        options: dict[str, Any] = {"array_like": issubclass(cls, tuple)}
        if config := getattr(cls, "__struct_config__", None):
            names = ("array_like", "tag", "tag_field", "forbid_unknown_fields")
            options = {name: getattr(config, name) for name in names}
        # A TypedDict's keys need not be identifiers, so the layout's attributes are numbered.
        attributes = {f"field_{index}": field for index, field in enumerate(fields.values())}
        self._layout = defstruct(
            "Layout",
            [
                (name, Raw, NODEFAULT if field.is_required else UNSET)
                for name, field in attributes.items()
            ],
            rename={name: field.json_name for name, field in attributes.items()},
            kw_only=True,
            **options,
        )
        self._split_fields = json.Decoder(self._layout).decode

    @override
    def dump(self, value: Any) -> Dump:
        if not isinstance(value, self.cls):
            raise self.build_mismatch_error(value)
        members, hints = {}, {}
        for index, (name, field) in enumerate(self._fields.items()):
            item = value.get(name, UNSET) if isinstance(value, dict) else getattr(value, name)
            if item is not UNSET:
                dumped = call_at_path(f".{name}", self._adapters[name].dump, item)
                members[f"field_{index}"], hints[self._hint_keys[name]] = dumped
            elif field.is_required:
                raise ValidationError(f"Object missing required field `{name}`")
        return encode_raw(self._layout(**members)), merge_hints(hints)

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        members = zip(self._fields, asdict(self._split_fields(data)).values(), strict=True)
        keys = self._hint_keys
        values = {
            name: call_at_path(
                f".{name}", self._adapters[name].load, member, get_item_hint(hint, keys[name])
            )
            for name, member in members
            if member is not UNSET
        }
        return self._construct_record(values)

    def _construct_record(self, values: dict[str, Any]) -> Any:
        cls = self._record_class
        if issubclass(cls, Struct | tuple | dict):
            return cls(**values)
        # Like msgspec, bypass __init__: it may omit fields or convert their values again.
        record = object.__new__(cls)
        for name, field in self._fields.items():
            if name not in values and field.get_default:
                values[name] = field.get_default()
            object.__setattr__(record, name, values[name])
        has_init_variables = len(getattr(cls, "__match_args__", ())) > len(self._fields)
        for hook in ("__post_init__", "__attrs_post_init__"):
            if hasattr(record, hook) and not has_init_variables:
                getattr(record, hook)()
        return record


class SubclassAdapter(Adapter):
    """Adds the subclasses of a class to its adapter `base`. No module is imported to find one.

    With `is_lenient`, a value of an unknown subclass is loaded as the base class.
    """

    def __init__(
        self, base: Adapter, build_adapter: Callable[[type], Adapter], is_lenient: bool
    ) -> None:
        super().__init__(base.annotation)
        self.base = base
        self.field_names = base.field_names
        self._build_adapter = build_adapter
        self._is_lenient = is_lenient
        self._adapters: dict[type, Adapter] = {self.cls: base}

    @override
    def dump(self, value: Any) -> Dump:
        cls = type(value)
        if cls is self.cls or self.cls not in cls.__mro__:
            return self.base.dump(value)
        data, hint = self._get_adapter(cls).dump(value)
        return data, hint | {"type": get_type_name(cls)}

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        name = hint.get("type", self.name)
        if name != self.name and (subclass := self.find_subclass(name)):
            return self._get_adapter(subclass).load(data, hint)
        if self._is_lenient or get_class_name(name) == get_class_name(self.name):
            return self.base.load(data, hint)
        raise ValidationError(f"Expected `{self.name}` or an imported subclass, got `{name}`")

    def _get_adapter(self, cls: type) -> Adapter:
        if cls not in self._adapters:
            adapter = self._build_adapter(cls)
            self._adapters[cls] = adapter.base if isinstance(adapter, SubclassAdapter) else adapter
        return self._adapters[cls]
