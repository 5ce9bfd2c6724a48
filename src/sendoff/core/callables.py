"""Inspection of a handler through its decorators, partials, bound methods and `__call__`."""

import ast
import inspect
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from textwrap import dedent
from types import FunctionType
from typing import Any

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


def get_signature(function: Any, *, follow_wrapped: bool = True) -> inspect.Signature:
    """Return the signature of `function`, with undefined annotations as forward references."""
    return inspect.signature(
        function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
    )


class CallableLayer:
    """One function in a chain of decorators. `wrapped` is None for the handler itself."""

    def __init__(self, target: Any) -> None:
        while isinstance(target, partial | staticmethod | classmethod) or inspect.ismethod(target):
            # update_wrapper gives a partial the full signature, including the bound parameters.
            if isinstance(target, partial) and target.args and hasattr(target, "__wrapped__"):
                break
            target = target.func if isinstance(target, partial) else target.__func__
        self._is_partial = isinstance(target, partial)
        self.wrapped = getattr(target, "__wrapped__", None)
        self.is_instance = not inspect.isroutine(target)
        if self.is_instance:
            target = target.__init__ if isinstance(target, type) else type(target).__call__  # type: ignore[misc]
            self.wrapped = self.wrapped or getattr(target, "__wrapped__", None)
        # None for a callable that is implemented in C, such as the wrapper of functools.cache.
        self.function = target if isinstance(target, FunctionType) else None

    @cached_property
    def syntax_tree(self) -> FunctionNode | None:
        """The function's definition, or None if its source is not available."""
        if self.function is None:
            return None
        try:
            node = ast.parse(dedent(inspect.getsource(self.function.__code__))).body[0]
        except OSError, SyntaxError:
            return None
        return node if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else None

    def is_generator(self) -> bool:
        """Return whether this function is a sync or async generator function."""
        function = self.function
        return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)

    def forwards_arguments(self) -> bool:
        """Return whether this wrapper provably passes `*args, **kwargs` on unchanged."""
        if self.function is None:
            return not self._is_partial
        if (tree := self.syntax_tree) is None:
            return False
        parameters = tree.args
        named = parameters.posonlyargs + parameters.args + parameters.kwonlyargs
        if named or not parameters.vararg or not parameters.kwarg:
            return False
        names = (parameters.vararg.arg, parameters.kwarg.arg)
        calls = self._find_wrapped_calls(tree)
        expected = [f"*{names[0]}", f"**{names[1]}"]
        if any([*map(ast.unparse, (*call.args, *call.keywords))] != expected for call in calls):
            return False
        nodes = [node for statement in tree.body for node in ast.walk(statement)]
        use_count = sum(isinstance(node, ast.Name) and node.id in names for node in nodes)
        read_count = sum(
            isinstance(node, ast.Subscript)
            and isinstance(node.ctx, ast.Load)
            and ast.unparse(node.value) in names
            for node in nodes
        )
        return bool(calls) and use_count == 2 * len(calls) + read_count

    def forwards_result(self) -> bool:
        """Return whether this wrapper provably returns the wrapped function's result as it is."""
        if (tree := self.syntax_tree) is None:
            return False
        nested = (ast.FunctionDef, ast.AsyncFunctionDef)
        nodes = [node for statement in tree.body for node in ast.walk(statement)]
        if any(isinstance(node, nested) for node in nodes):
            return False
        returned = [node.value for node in nodes if isinstance(node, ast.Return)]
        calls = self._find_wrapped_calls(tree)
        return bool(calls) and all(call in returned for call in calls)

    def get_source_annotation(self, name: str) -> Any:
        """Return the annotation of parameter `name`, which functools.wraps has overwritten."""
        for node in ast.walk(self.syntax_tree.args) if self.syntax_tree else ():
            if isinstance(node, ast.arg) and node.arg == name and node.annotation:
                return ast.unparse(node.annotation)
        return inspect.Parameter.empty

    def _find_wrapped_calls(self, tree: FunctionNode) -> list[ast.Call]:
        assert self.function
        scope = dict(self.function.__globals__)
        cells = zip(
            self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True
        )
        for name, cell in cells:
            with suppress(ValueError):  # The variable is not assigned yet.
                scope[name] = cell.cell_contents
        return [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.Call)
            and isinstance(node.func, ast.Name)
            and scope.get(node.func.id) is self.wrapped
        ]


def list_layers(function: Callable[..., Any]) -> list[CallableLayer]:
    """Return the wrappers of `function`, outermost first, and then the handler itself."""
    layers = [CallableLayer(function)]
    while layers[-1].wrapped is not None:
        layers.append(CallableLayer(layers[-1].wrapped))
    return layers


def is_async_callable(function: Callable[..., Any]) -> bool:
    """Return whether `function`, or its `__call__`, is a coroutine function."""
    return any(map(inspect.iscoroutinefunction, (function, CallableLayer(function).function)))


def returns_generator(function: Callable[..., Any]) -> bool:
    """Return whether calling `function` provably creates a generator and does not iterate it."""
    layers = list_layers(function)
    for index, layer in enumerate(layers):
        if layer.is_generator():
            return all(wrapper.forwards_result() for wrapper in layers[:index])
    return False
