"""Adapters of unions, and of abstract collections as unions of their concrete classes."""

from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from types import NoneType
from typing import Any, override

from msgspec import Raw, ValidationError, json

from sendoff.core.adapters.base import (
    Adapter,
    Dump,
    Hint,
    get_class_name,
    get_type_name,
    strip_modules,
)
from sendoff.core.encoding import encode_json
from sendoff.core.equality import is_equal, is_identical

JSON_CLASSES = (str, int, float, bool, NoneType, list, dict)


class OptionalAdapter(Adapter):
    """Adapts a union of None and one other type."""

    def __init__(self, annotation: Any, members: list[Adapter]) -> None:
        super().__init__(annotation)
        self.members = members
        self._member = next(member for member in members if member.cls is not NoneType)

    @override
    def dump(self, value: Any) -> Dump:
        return (Raw(b"null"), {}) if value is None else self._member.dump(value)

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        return None if bytes(data) == b"null" else self._member.load(data, hint)


class UnionAdapter(Adapter):
    """Selects the member that the hint names, or else the one that fits the JSON best.

    With `is_lenient`, a name that matches no member is ignored.
    """

    def __init__(self, annotation: Any, members: list[Adapter], is_lenient: bool) -> None:
        super().__init__(annotation)
        self.members = sorted(members, key=_get_match_rank)
        self._is_lenient = is_lenient

    @override
    def dump(self, value: Any) -> Dump:
        member, data, hint = self._dump_member(value)
        if type(value) in JSON_CLASSES:
            with suppress(ValueError, TypeError):
                if is_identical(self.load(data, hint), value):
                    return data, hint
        return data, {"type": member.name} | hint

    @override
    def load(self, data: Raw, hint: Hint) -> Any:
        members = self._find_members(hint["type"]) if "type" in hint else self.members
        if len(members) == 1:
            return members[0].load(data, hint)
        return self._load_best_member(members, data, hint)

    def _dump_member(self, value: Any) -> tuple[Adapter, Raw, Hint]:
        ancestors = type(value).__mro__
        members = [member for member in self.members if member.cls in ancestors]
        members.sort(key=lambda member: ancestors.index(member.cls))
        errors, equal_results = [], []
        # Containers are tried only for their own class, or nested unions take exponential time.
        others = [member for member in self.members if member not in members]
        for member in members if members and members[0].cls is not object else members + others:
            try:
                data, hint = member.dump(value)
                decoded = member.load(data, hint)
            except (ValueError, TypeError) as error:
                errors.append(error)
                continue
            if is_identical(decoded, value):
                return member, data, hint
            if is_equal(decoded, value):
                equal_results.append((member, data, hint))
        if equal_results:
            return equal_results[0]
        raise errors[0] if errors and members else self.build_mismatch_error(value)

    def _find_members(self, name: str) -> list[Adapter]:
        class_name = get_class_name(name)
        members = (
            [member for member in self.members if member.name == name]
            or [
                member
                for member in self.members
                if strip_modules(member.name) == strip_modules(name)
            ]
            or [member for member in self.members if get_class_name(member.name) == class_name]
            or [
                member
                for member in self.members
                if get_class_name(get_type_name(member.cls)) == class_name
            ]
            or [member for member in self.members if member.find_subclass(name)]
        )
        if not members and not self._is_lenient:
            raise ValidationError(f"Expected `{strip_modules(self.name)}`, got `{name}`")
        return members or self.members

    def _load_best_member(self, members: list[Adapter], data: Raw, hint: Hint) -> Any:
        """Prefer a member that encodes to `data` again, then one with the fewest unknown keys."""
        parsed = json.decode(data)
        if isinstance(parsed, dict):
            members = sorted(members, key=lambda member: _count_unknown_keys(member, parsed))
        matches = []
        for member in members:
            with suppress(ValueError, TypeError):
                matches.append((member, value := member.load(data, hint)))
                if isinstance(parsed, list) or _is_same_json(
                    json.decode(encode_json(value)), parsed
                ):
                    matches.insert(0, matches.pop())
                    break
        if not matches:
            raise self.build_mismatch_error(parsed)
        member, value = matches[0]
        for other in members[members.index(member) + 1 :]:
            if member.field_names is not None and other.field_names == member.field_names:
                _check_distinct(member, other, data, value)
        return value


def _check_distinct(member: Adapter, other: Adapter, data: Raw, value: Any) -> None:
    try:
        other_value = other.load(data, {})
    except ValueError, TypeError:
        return
    if not is_identical(other_value, value):
        raise ValidationError(
            f"the JSON fits both `{member.name}` and `{other.name}`: "
            "add a Literal field that distinguishes them"
        )


def _is_same_json(left: object, right: object) -> bool:
    return type(left) is type(right) and left == right


def _count_unknown_keys(member: Adapter, keys: dict[str, Any]) -> int:
    return 0 if member.field_names is None else len(keys.keys() - member.field_names)


def _get_match_rank(member: Adapter) -> int:
    """Classes that accept almost any string come after `str`, and `str` after all others."""
    if member.annotation is Any or issubclass(member.cls, PurePath | bytes | bytearray | Decimal):
        return 2
    return 1 if member.cls is str else 0
