"""Adapters of Pydantic's models and types. They are built only if Pydantic is already imported."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, override
from uuid import UUID

from msgspec import Raw, json

from sendoff.core.adapters.base import (
    Adapter,
    Dump,
    Hint,
    encode_raw,
    get_class_name,
    get_item_hint,
)
from sendoff.core.adapters.containers import split_object
from sendoff.core.encoding import convert_pydantic_error, validate_json
from sendoff.core.equality import is_equal, is_identical

# What a default factory may return in violation of its field's annotation.
_GENERATED_TYPES = (
    (bool | int | float | str | bytes | Decimal | UUID | Path | None)
    | (datetime | date | time | timedelta)
    | (list[Any] | tuple[Any, ...] | set[Any] | dict[str, Any])
)


class ModelAdapter(Adapter):
    """Uses the model's own JSON and validation, then corrects the fields that those alter.

    Such fields hold a secret, a subclass, an ambiguous union member or a model with unset fields.
    Unset fields are stored too, because a default factory would return another value. Pydantic
    does not validate defaults, so the JSON omits those that validation rejects or alters.
    """

    def __init__(self, model: Any, build_adapter: Callable[[Any], Adapter]) -> None:
        super().__init__(model)
        self._model = model
        self._build_adapter = build_adapter
        self._adapters: dict[str, Adapter] = {}
        fields = model.__pydantic_fields__
        aliases = (field.alias for field in fields.values() if field.alias)
        if not model.__pydantic_root_model__:
            self.field_names = frozenset((*fields, *aliases))

    @override
    def dump(self, value: Any) -> Dump:
        origin = self._model.__pydantic_generic_metadata__["origin"]
        if not issubclass(type(value), origin or self.cls):
            raise self.build_mismatch_error(value)
        fields = self._model.__pydantic_fields__
        data, decoded = None, None
        with suppress(Exception):  # A validator may raise anything for an unset field's default.
            data = encode_raw(value)
            decoded = validate_json(self._model.model_validate_json, bytes(data))
        members = {} if data is None else self._split_fields(data)
        hints = {}
        unset = [name for name in fields if name not in value.model_fields_set]
        has_altered_default = False
        for name, field in fields.items():
            item = vars(value).get(name)
            is_stored = not field.exclude if data is None else name in members
            if is_stored and (decoded is None or not is_identical(vars(decoded).get(name), item)):
                has_altered_default |= name in unset
                # If this fails too, the caller's round trip check reports the difference.
                with suppress(ValueError, TypeError, NameError):
                    members[name], hints[name] = self._get_adapter(name).dump(item)
        hint: Hint = {}
        if hints:
            hint = {"model": get_class_name(self.name), "items": hints}
            data = members["root"] if self.field_names is None else encode_raw(members)
        if unset:
            hint["unset"] = unset
        if has_altered_default and self.field_names is not None:
            return self._omit_invalid_defaults(value, members, hint)
        return encode_raw(value) if data is None else data, hint

    def _omit_invalid_defaults(self, value: Any, members: dict[str, Raw], hint: Hint) -> Dump:
        """Return the JSON of `members`, without the unset fields that would not round-trip."""
        unset, items = hint["unset"], vars(value)
        if self._restores_fields(members, hint, value, unset):
            return encode_raw(members), hint
        valid = {name: member for name, member in members.items() if name not in unset}
        for name in unset:
            if name in members:
                candidate = valid | {name: members[name]}
                if self._restores_fields(candidate, hint, value, [name]):
                    valid = candidate
        decoded = self.load(data := encode_raw(valid), hint)
        defaults = {
            name: self._dump_default(name, items[name])
            for name in unset
            if name in members and not is_identical(vars(decoded).get(name), items.get(name))
        }
        if defaults:
            hint |= {"model": get_class_name(self.name), "defaults": defaults}
        return data, hint

    def _restores_fields(
        self, members: dict[str, Raw], hint: Hint, value: Any, names: list[str]
    ) -> bool:
        with suppress(Exception):
            decoded = vars(self.load(encode_raw(members), hint))
            return all(is_identical(decoded.get(name), vars(value).get(name)) for name in names)
        return False

    def _dump_default(self, name: str, item: object) -> tuple[str, Hint, bool]:
        """Return the JSON and hint of a default, and whether it matches its field's annotation."""
        with suppress(ValueError, TypeError, NameError):
            data, hint = (adapter := self._get_adapter(name)).dump(item)
            if is_identical(adapter.load(data, hint), item):
                return bytes(data).decode(), hint, True
        data, hint = self._generated_adapter.dump(item)
        return bytes(data).decode(), hint, False

    @cached_property
    def _generated_adapter(self) -> Adapter:
        return self._build_adapter(_GENERATED_TYPES)

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        model = validate_json(self._model.model_validate_json, bytes(data))
        if "items" in hint or "each" in hint:
            # A subscriber may have a model of its own, whose validators must take effect.
            is_same_model = hint.get("model") == get_class_name(self.name)
            for name, member in self._split_fields(data).items():
                if name in vars(model) and ("each" in hint or name in hint["items"]):
                    with suppress(ValueError, TypeError, NameError):
                        item = self._get_adapter(name).load(member, get_item_hint(hint, name))
                        if is_same_model or is_equal(item, vars(model)[name]):
                            vars(model)[name] = item
        if "defaults" in hint and hint["model"] == get_class_name(self.name):
            for name, (text, item_hint, is_typed) in hint["defaults"].items():
                if name in vars(model):
                    adapter = self._get_adapter(name) if is_typed else self._generated_adapter
                    vars(model)[name] = adapter.load(Raw(text), item_hint)
        model.__pydantic_fields_set__.difference_update(hint.get("unset", ()))
        return model

    def _split_fields(self, data: Raw) -> dict[str, Raw]:
        if self.field_names is None:
            return {"root": data}
        return split_object(data) if bytes(data).startswith(b"{") else {}

    def _get_adapter(self, name: str) -> Adapter:
        if name not in self._adapters:
            self._adapters[name] = self._build_adapter(
                self._model.__pydantic_fields__[name].annotation
            )
        return self._adapters[name]


class PydanticTypeAdapter(Adapter):
    """Adapts a type that defines a Pydantic schema, such as `EmailStr` or `SecretStr`."""

    def __init__(self, annotation: Any) -> None:
        from pydantic import SecretBytes, TypeAdapter

        super().__init__(annotation)
        self._schema = TypeAdapter(annotation)
        self._is_secret_bytes = issubclass(self.cls, SecretBytes)

    @override
    def dump(self, value: Any) -> Dump:
        if hasattr(value, "get_secret_value") or hasattr(self.cls, "get_secret_value"):
            if not issubclass(type(value), self.cls):
                raise self.build_mismatch_error(value)
            return encode_raw(value.get_secret_value()), {}
        return Raw(self._schema.dump_json(value, round_trip=True, warnings=False)), {}

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        if self._is_secret_bytes:
            return self.cls(json.decode(data, type=bytes))
        value = validate_json(self._schema.validate_json, bytes(data))
        # EmailStr normalises its input, but the handler must receive what was passed.
        return json.decode(data) if type(value) is str else value


class ConstraintAdapter(Adapter):
    """Checks the Pydantic constraints of an `Annotated` type, without converting the value."""

    def __init__(self, annotation: Any, base: Adapter) -> None:
        from pydantic import TypeAdapter

        super().__init__(base.annotation)
        self.field_names = base.field_names
        self._base = base
        self._schema = TypeAdapter(annotation, config={"arbitrary_types_allowed": True})

    @override
    def dump(self, value: Any) -> Dump:
        try:
            self._schema.validate_python(value)
        except ValueError as error:
            raise convert_pydantic_error(error) from None
        return self._base.dump(value)

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        return self._base.load(data, hint)
