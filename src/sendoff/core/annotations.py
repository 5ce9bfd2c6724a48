"""Evaluation of annotations, including names that are imported only under TYPE_CHECKING."""

import ast
import linecache
import sys
import typing
from annotationlib import Format, call_evaluate_function, get_annotations
from collections.abc import Iterator, Mapping
from importlib import import_module
from types import SimpleNamespace
from typing import Annotated, Any, get_args, get_origin

type Namespace = dict[str, Any]

# Searched for a name when the source of the annotated code has no import of it.
STANDARD_MODULES = ("collections.abc", "typing", "datetime", "decimal", "pathlib", "uuid")


class AnnotationResolver:
    """Evaluates annotations. An undefined name raises NameError.

    `may_import` is false while a module is still being imported, since its TYPE_CHECKING imports
    may be circular.
    """

    def __init__(self, *, may_import: bool = True) -> None:
        self._may_import = may_import

    def resolve(self, annotation: Any, namespace: Namespace, *owners: Any) -> Any:
        """Evaluate the forward references in `annotation`. `owners` supply type parameters."""
        names = {
            parameter.__name__: parameter
            for owner in owners
            for parameter in getattr(owner, "__type_params__", ())
        }
        names |= {owner.__name__: owner for owner in owners if isinstance(owner, type)}
        holder = SimpleNamespace(__annotations__={"value": annotation})
        while True:
            try:
                return typing.get_type_hints(holder, namespace, names, include_extras=True)["value"]
            except NameError as error:
                if not self._may_import or not error.name or error.name in names:
                    raise
                names[error.name] = _import_name(error.name, namespace)

    def resolve_fields(self, annotation: Any, names: typing.Container[str]) -> dict[str, Any]:
        """Return the annotations of a class's fields `names`, with type arguments substituted."""
        cls = get_origin(annotation) or annotation
        resolved: dict[str, Any] = {}
        arguments: dict[Any, Any] = {typing.Self: annotation}
        _collect_type_arguments(annotation, arguments)
        for base in reversed(cls.__mro__):
            for name, field in get_annotations(base, format=Format.FORWARDREF).items():
                if name in names:
                    field = self.resolve(field, get_module_namespace(base), base)
                    resolved[name] = substitute_type_arguments(field, arguments)
        return resolved

    def expand_alias(self, annotation: Any) -> Any:
        """Return the value of a `type` statement's alias, with type arguments substituted."""
        alias = get_origin(annotation) or annotation
        evaluate = getattr(alias, "evaluate_value", None)
        value = call_evaluate_function(evaluate, Format.FORWARDREF) if evaluate else alias.__value__
        arguments = dict(zip(alias.__type_params__, get_args(annotation), strict=False))
        resolved = self.resolve(value, get_module_namespace(alias), alias)
        return substitute_type_arguments(resolved, arguments)

    def unwrap(self, annotation: Any) -> Any:
        """Remove the aliases and `Annotated` metadata around `annotation`."""
        if is_alias(annotation):
            return self.unwrap(self.expand_alias(annotation))
        if get_origin(annotation) is Annotated:
            return self.unwrap(get_args(annotation)[0])
        return annotation


def is_alias(annotation: Any) -> bool:
    """Return whether `annotation` is a `type` statement's alias, with or without arguments."""
    # By name, since typing_extensions has a class of its own.
    return type(get_origin(annotation) or annotation).__name__ == "TypeAliasType"


def get_module_namespace(owner: Any) -> Namespace:
    """Return the globals of the module that defines `owner`."""
    return getattr(sys.modules.get(getattr(owner, "__module__", "")), "__dict__", {})


def substitute_type_arguments(annotation: Any, arguments: Mapping[Any, Any]) -> Any:
    """Return `annotation` with its type variables replaced by their values in `arguments`."""
    if isinstance(annotation, typing.TypeVar) or annotation is typing.Self:
        return arguments.get(annotation, annotation)
    origin = get_origin(annotation)
    if origin is None or origin is typing.Literal or not (original := get_args(annotation)):
        return annotation
    substituted = tuple(substitute_type_arguments(argument, arguments) for argument in original)
    return (
        annotation
        if substituted == original
        else origin[substituted if len(substituted) > 1 else substituted[0]]
    )


def _collect_type_arguments(annotation: Any, arguments: dict[Any, Any]) -> None:
    cls = get_origin(annotation) or annotation
    parameters = getattr(cls, "__parameters__", ())
    for parameter, argument in zip(parameters, get_args(annotation), strict=False):
        arguments[parameter] = substitute_type_arguments(argument, arguments)
    for base in vars(cls).get("__orig_bases__", getattr(cls, "__bases__", ())):
        _collect_type_arguments(base, arguments)


def _import_name(name: str, namespace: Namespace) -> Any:
    """Run the import of `name` that the module of `namespace` skipped, and return the object."""
    scope = {key: namespace.get(key) for key in ("__name__", "__package__", "__spec__")}
    for statement in _find_imports(name, namespace):
        try:
            exec(compile(ast.Module([statement], []), "<annotation>", "exec"), scope)
        except ImportError as error:
            raise NameError(f"importing {name!r} failed ({error})") from None
    if name in scope:
        return scope[name]
    for module in map(import_module, STANDARD_MODULES):
        if name in getattr(module, "__all__", vars(module)):
            return getattr(module, name)
    raise NameError(f"name {name!r} is not defined")


def _find_imports(name: str, namespace: Namespace) -> Iterator[ast.stmt]:
    source = "".join(linecache.getlines(namespace.get("__file__") or "", namespace))
    for block in ast.parse(source).body:
        if isinstance(block, ast.If) and "TYPE_CHECKING" in ast.unparse(block.test):
            for statement in block.body:
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    statement.names = [
                        alias
                        for alias in statement.names
                        if (alias.asname or alias.name.partition(".")[0]) == name
                    ]
                    if statement.names:
                        yield statement
