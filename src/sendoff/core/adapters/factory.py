"""Construction of the adapter for an annotation."""

import sys
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, NewType, TypeVar, Union, get_args, get_origin

from msgspec.inspect import CustomType, type_info

from sendoff.core.adapters.base import Adapter, ChoiceAdapter, DeferredAdapter, NativeAdapter
from sendoff.core.adapters.containers import ARRAY_CLASSES, ArrayAdapter, MappingAdapter
from sendoff.core.adapters.models import ConstraintAdapter, ModelAdapter, PydanticTypeAdapter
from sendoff.core.adapters.records import RecordAdapter, SubclassAdapter, get_fields
from sendoff.core.adapters.unions import OptionalAdapter, UnionAdapter
from sendoff.core.annotations import AnnotationResolver, is_alias
from sendoff.core.encoding import SCALAR_BASES, is_text_class
from sendoff.core.equality import get_package, is_model_class

CONCRETE_CLASSES: dict[Any, tuple[Any, ...]] = {
    abc.Iterable: ARRAY_CLASSES,
    abc.Collection: ARRAY_CLASSES,
    abc.Iterator: (list,),
    abc.Generator: (list,),
    abc.Reversible: (list, tuple, deque),
    abc.Sequence: (list, tuple, deque),
    abc.MutableSequence: (list, deque),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set,),
}
QUALIFIERS = (typing.Required, typing.NotRequired, typing.ReadOnly, typing.Final)
UNCONSTRAINED = (Any, object, typing.Self, typing.NoReturn, typing.Never, abc.Hashable)
CONSTRAINT_PACKAGES = ("pydantic", "annotated_types")


def is_opaque(adapter: Adapter) -> bool:
    """Return whether `adapter` is for a class that has no fields and no JSON representation."""
    if not isinstance(getattr(adapter, "base", adapter), NativeAdapter):
        return False
    is_custom = isinstance(type_info(adapter.annotation), CustomType)
    return is_custom and not (is_text_class(adapter.cls) or issubclass(adapter.cls, SCALAR_BASES))


class AdapterFactory:
    """Builds the adapter of one annotation, and records what it finds within the annotation.

    `is_lenient` is for message bodies, whose hints may name another program's classes.
    """

    def __init__(self, resolver: AnnotationResolver, *, is_lenient: bool = False) -> None:
        self._resolver = resolver
        self._is_lenient = is_lenient
        self._adapters: dict[Any, Adapter | None] = {}
        # Whether msgspec's decoder may be tried in place of the adapter.
        self.allows_native = True
        # Whether `==` can miss a difference that the adapter preserves.
        self.needs_identity = False
        # Whether a hint can change the result. Subclasses of `record_classes` also can.
        self.uses_hints = False
        self.record_classes: list[type] = []

    def build(self, annotation: Any) -> Adapter:
        """Return the adapter for `annotation`. Raises TypeError if it is not supported."""
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if any(annotation is form for form in UNCONSTRAINED):
            return NativeAdapter(Any)
        if origin is Annotated:
            return self._build_annotated(annotation)
        if origin in QUALIFIERS:
            return self.build(arguments[0] if arguments else Any)
        if origin is Union:
            return self._build_union(annotation, arguments)
        if origin is Literal:
            return ChoiceAdapter(annotation, arguments)
        if isinstance(annotation, NewType):
            return self.build(annotation.__supertype__)
        if isinstance(annotation, TypeVar):
            if constraints := annotation.__constraints__:
                self.allows_native = False
                return self._build_union(annotation, constraints)
            return self.build(annotation.__bound__ or Any)
        if annotation is typing.LiteralString:
            return NativeAdapter(str)
        if is_alias(annotation) or (isinstance(origin, type) and get_fields(origin) is not None):
            return self._build_recursive(annotation)
        if isinstance(origin, type):
            return self._build_class(annotation, origin, arguments)
        return NativeAdapter(annotation)

    def _build_separately(self, annotation: Any) -> Adapter:
        """Build an adapter at run time. It shares no state with those of other threads."""
        return AdapterFactory(AnnotationResolver(), is_lenient=self._is_lenient).build(annotation)

    def _build_recursive(self, annotation: Any) -> Adapter:
        if annotation not in self._adapters:
            self._adapters[annotation] = None
            if is_alias(annotation):
                self._adapters[annotation] = self.build(self._resolver.expand_alias(annotation))
            else:
                self._adapters[annotation] = self._build_record(annotation)
        if adapter := self._adapters[annotation]:
            return adapter
        # msgspec overflows the stack on a recursive alias.
        self.allows_native &= not is_alias(annotation)
        return DeferredAdapter(annotation, lambda: self._build_recursive(annotation))

    def _build_record(self, annotation: Any) -> Adapter:
        cls = get_origin(annotation) or annotation
        fields = get_fields(cls) or {}
        annotations = self._resolver.resolve_fields(annotation, fields)
        adapters = {name: self.build(annotations.get(name, Any)) for name in fields}
        adapter = RecordAdapter(annotation, fields, adapters)
        return adapter if issubclass(cls, dict) else self._add_subclasses(adapter)

    def _add_subclasses(self, adapter: Adapter) -> Adapter:
        self.record_classes.append(adapter.cls)
        return SubclassAdapter(adapter, self._build_separately, self._is_lenient)

    def _build_class(self, annotation: Any, cls: Any, arguments: tuple[Any, ...]) -> Adapter:
        if is_model_class(cls):
            self.needs_identity = self.uses_hints = True
            if not hasattr(cls, "__pydantic_fields__"):  # BaseModel itself has no schema.
                self.allows_native = False
                return self._add_subclasses(NativeAdapter(cls))
            return self._add_subclasses(ModelAdapter(cls, self._build_separately))
        if hasattr(cls, "__get_pydantic_core_schema__") and "pydantic" in sys.modules:
            self.allows_native = False
            return PydanticTypeAdapter(annotation)
        if cls in CONCRETE_CLASSES:
            self.needs_identity |= cls is abc.Set
            item = arguments[0] if arguments else Any
            members = [
                concrete[item, ...] if concrete is tuple else concrete[item]
                for concrete in CONCRETE_CLASSES[cls]
            ]
            return self._build_union(annotation, members)
        if cls in ARRAY_CLASSES:
            self.uses_hints |= cls is deque
            if cls is tuple and annotation not in (tuple, typing.Tuple) and ... not in arguments:  # noqa: UP006
                return self._build_tuple(annotation, arguments)
            return ArrayAdapter(annotation, self.build(arguments[0] if arguments else Any))
        if cls in (dict, OrderedDict, defaultdict, Counter, abc.Mapping, abc.MutableMapping):
            key, value = (*arguments, Any, Any)[:2]
            concrete = dict[key, value] if cls.__module__ == abc.__name__ else annotation  # type: ignore[valid-type]
            return MappingAdapter(concrete, self.build(key), self.build(value))
        if (cls.__module__, cls.__name__) == ("os", "PathLike"):
            self.allows_native = False
            return NativeAdapter(Path)
        if issubclass(cls, Enum) and len(cls):
            with suppress(TypeError):
                return NativeAdapter(cls)
            return ChoiceAdapter(cls, cls)
        if get_package(cls) in sys.stdlib_module_names or is_text_class(cls):
            return NativeAdapter(annotation)
        # It may be the abstract base class of dataclasses or models.
        return self._add_subclasses(NativeAdapter(annotation))

    def _build_tuple(self, annotation: Any, arguments: tuple[Any, ...]) -> Adapter:
        adapters: list[Adapter] = []
        variadic_index = None
        for argument in arguments:
            if get_origin(argument) is typing.Unpack:
                self.allows_native = False
                items = get_args(get_args(argument)[0]) or (Any, ...)
                if ... in items:
                    variadic_index, items = len(adapters), items[:1]
                adapters += map(self.build, items)
            else:
                adapters.append(self.build(argument))
        return ArrayAdapter(annotation, adapters, variadic_index)

    def _build_annotated(self, annotation: Any) -> Adapter:
        base, *metadata = get_args(annotation)
        packages = {get_package(type(item)) for item in metadata}
        adapter = self.build(base)
        if "msgspec" in packages:
            with suppress(TypeError):
                return NativeAdapter(annotation)
        if packages.isdisjoint(CONSTRAINT_PACKAGES) or "pydantic" not in sys.modules:
            return adapter
        if is_opaque(adapter):
            # Only the metadata's validator and serializer can convert this class.
            self.allows_native = False
            return PydanticTypeAdapter(annotation)
        if isinstance(adapter, SubclassAdapter | RecordAdapter | UnionAdapter):
            return adapter
        self.allows_native = False
        return ConstraintAdapter(annotation, adapter)

    def _build_union(self, annotation: Any, annotations: abc.Iterable[Any]) -> Adapter:
        members: list[Adapter] = []
        for member in map(self.build, annotations):
            is_union = isinstance(member, UnionAdapter | OptionalAdapter)
            members += member.members if is_union else [member]  # type: ignore[attr-defined]
        required = [member for member in members if member.cls is not NoneType]
        if len(required) == 1:
            return OptionalAdapter(annotation, members) if len(members) > 1 else members[0]
        self.uses_hints = True
        return UnionAdapter(annotation, members, self._is_lenient)
