"""The parameters of a handler and its decorators, and the mapping of a call's arguments to them."""

from collections import abc
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any, ParamSpecArgs, ParamSpecKwargs, Unpack, get_args, get_origin

from sendoff.core.annotations import AnnotationResolver
from sendoff.core.callables import CallableLayer, get_signature, list_layers

# Hold the arguments that only a decorator accepts. No parameter can have these names.
EXTRA_ARGS, EXTRA_KWARGS = "$args", "$kwargs"
POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

# Arguments by parameter name, and the names of those that were passed by position.
type BoundValues = tuple[dict[str, Any], list[str]]


def is_required(parameter: Parameter) -> bool:
    """Return whether a call must supply `parameter`."""
    return parameter.default is Parameter.empty and parameter.kind not in VARIADIC_KINDS


class HandlerParameters:
    """The parameters of `function`, including those that its decorators add or supply."""

    def __init__(self, function: Callable[..., Any]) -> None:
        *wrappers, self._handler = list_layers(function)
        self.signature = get_signature(function)
        self.declared = dict(self.signature.parameters)
        # A wrapper can observe which arguments are positional.
        self.is_wrapped = bool(wrappers)
        # A wrapper may supply arguments to the handler, or accept others than the handler does.
        self.is_open = not hasattr(function, "__signature__") and not all(
            wrapper.forwards_arguments() for wrapper in wrappers
        )
        self._wrapper_parameters: dict[str, tuple[Parameter, CallableLayer]] = {}
        self._outer_signature = self.signature
        if self.is_open:
            self._find_wrapper_parameters(wrappers)
            with suppress(ValueError):  # A wrapper that is implemented in C has no signature.
                self._outer_signature = get_signature(function, follow_wrapped=False)
        kinds = {parameter.kind: name for name, parameter in self.declared.items()}
        self.args_name = kinds.get(Parameter.VAR_POSITIONAL, EXTRA_ARGS)
        self._kwargs_name = kinds.get(Parameter.VAR_KEYWORD, EXTRA_KWARGS)
        variadic = self.declared.get(self._kwargs_name)
        self._has_unpacked_kwargs = (
            variadic is not None and not self.is_open and "Unpack[" in str(variadic.annotation)
        )
        self.names = [
            *self.declared,
            *self._wrapper_parameters,
            *(EXTRA_ARGS, EXTRA_KWARGS) * self.is_open,
        ]
        self.is_simple = set(kinds) <= {Parameter.POSITIONAL_OR_KEYWORD}
        self.are_all_required = all(map(is_required, self.declared.values()))

    def _find_wrapper_parameters(self, wrappers: list[CallableLayer]) -> None:
        function = self._handler.function
        handler_names = {*self.declared, *(get_signature(function).parameters if function else ())}
        for wrapper in wrappers:
            if wrapper.function:
                signature = get_signature(wrapper.function, follow_wrapped=False)
                for parameter in list(signature.parameters.values())[wrapper.is_instance :]:
                    if parameter.name not in handler_names and parameter.kind not in VARIADIC_KINDS:
                        self._wrapper_parameters.setdefault(parameter.name, (parameter, wrapper))

    def resolve_type(self, name: str, resolver: AnnotationResolver) -> Any:
        """Return the type of the value that is stored under `name`."""
        if name in self._wrapper_parameters:
            layer = self._wrapper_parameters[name][1]
            return _resolve_annotation(layer.get_source_annotation(name), layer, resolver)
        annotation = Any
        if name in self.declared:
            annotation = _resolve_annotation(
                self.declared[name].annotation, self._handler, resolver
            )
        if name not in (self.args_name, self._kwargs_name):
            return annotation
        if isinstance(annotation, ParamSpecArgs | ParamSpecKwargs):
            annotation = Any
        elif get_origin(annotation) is Unpack:
            (unpacked,) = get_args(annotation)
            if name == self._kwargs_name or get_origin(resolver.unwrap(unpacked)) is tuple:
                return unpacked
            annotation = Any
        return tuple[annotation, ...] if name == self.args_name else dict[str, annotation]  # type: ignore[valid-type]

    def resolve_result_type(self, resolver: AnnotationResolver) -> Any:
        """Return the type of the handler's result, after it is awaited."""
        annotation = _resolve_annotation(self.signature.return_annotation, self._handler, resolver)
        if get_origin(annotation) in (abc.Awaitable, abc.Coroutine):
            return (Any, *get_args(annotation))[-1]
        return annotation

    def list_input_candidates(self) -> list[str]:
        """Return the parameters that may receive the one argument of a batch or subscriber."""
        signature = self._outer_signature
        required = [
            name for name, parameter in signature.parameters.items() if is_required(parameter)
        ]
        if len(required) > 1:
            return []
        if required and (required[0] in self.declared or not self.is_open):
            return required
        if self.is_open and (declared := self._list_positional(self.declared)):
            candidates = [name for name in declared if is_required(self.declared[name])]
            return [*required, *(candidates or declared[:1])]
        return required or list(self.declared)[:1]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[BoundValues]:
        """Yield each way in which the arguments may reach the parameters, most likely first.

        There are several if a wrapper may insert or consume positional arguments. Raises
        TypeError if the call does not match the signature.
        """
        self._outer_signature.bind(*args, **kwargs)
        declared = self._list_positional(self.declared)
        if not self.is_open:
            yield self._bind_names(declared, args, kwargs)
            return
        added = {name: parameter for name, (parameter, _) in self._wrapper_parameters.items()}
        leading = self._list_positional(self._outer_signature.parameters)
        leading = [name for name in leading or self._list_positional(added) if name in self.names]
        trailing = [name for name in declared if name not in leading]
        orders = [leading + trailing[offset:] for offset in range(len(trailing) + 1)]
        orders += [declared[offset:] for offset in range(len(declared))]
        with suppress(TypeError):
            self.signature.bind(*args, **kwargs)
            orders.insert(0, declared)
        # Arguments that have no parameter have no annotation to be checked against.
        has_variadic = self.args_name != EXTRA_ARGS
        complete = [names for names in orders if has_variadic or len(names) >= len(args)]
        usable = [names for names in complete if kwargs.keys().isdisjoint(names[: len(args)])]
        for names in usable or [[]]:
            yield self._bind_names(names, args, kwargs)

    def _bind_names(
        self, names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> BoundValues:
        values = dict(zip(names, args, strict=False))
        if extra_args := args[len(names) :]:
            values[self.args_name] = extra_args
        positional = list(values)
        if self._has_unpacked_kwargs:  # Its TypedDict may have required keys.
            values[self._kwargs_name] = {}
        for name, value in kwargs.items():
            parameter = self.declared.get(name)
            if name in self._wrapper_parameters or (parameter and parameter.kind in KEYWORD_KINDS):
                values[name] = value
            else:
                values.setdefault(self._kwargs_name, {})[name] = value
        return values, positional

    def build_call(
        self, values: dict[str, Any], positional: list[str] | None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `args` and `kwargs`. `positional` is None if the payload does not record it."""
        if positional is None:
            positional = self.list_default_positional(values)
        args: list[Any] = []
        for name in positional:
            args += values[name] if name == self.args_name else [values[name]]
        kwargs = {name: value for name, value in values.items() if name not in positional}
        kwargs.update(kwargs.pop(self._kwargs_name, {}))
        return tuple(args), kwargs

    def list_default_positional(self, values: dict[str, Any]) -> list[str]:
        """Return the names in `values` that are passed by position unless a payload says so."""
        if self.is_simple:
            is_complete = self.are_all_required and self.declared.keys() <= values.keys()
            return list(self.declared) if is_complete else []
        names = []
        for name, parameter in self.declared.items():
            if name not in values or parameter.kind > Parameter.VAR_POSITIONAL:
                break
            names.append(name)
        return names

    @staticmethod
    def _list_positional(parameters: Mapping[str, Parameter]) -> list[str]:
        return [
            name for name, parameter in parameters.items() if parameter.kind in POSITIONAL_KINDS
        ]


def _resolve_annotation(annotation: Any, layer: CallableLayer, resolver: AnnotationResolver) -> Any:
    if annotation is Parameter.empty:
        return Any
    return resolver.resolve(annotation, getattr(layer.function, "__globals__", {}), layer.function)
