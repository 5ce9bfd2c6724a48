"""Calls a function once a module is imported, without paying for that import in advance."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

type ModuleCallback = Callable[[ModuleType], None]


def call_after_import(module_name: str, callback: ModuleCallback) -> None:
    """Call `callback` with the module: now if it is imported, or else at the end of its import."""
    if module_name in sys.modules:
        # This waits if another thread is still importing it.
        callback(import_module(module_name))
    else:
        sys.meta_path.insert(0, _CallbackFinder(module_name, callback))


class _CallbackFinder:
    """A `sys.meta_path` entry whose loader calls `callback` after executing `module_name`."""

    def __init__(self, module_name: str, callback: ModuleCallback) -> None:
        self._module_name = module_name
        self._callback = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._module_name or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        loader: Any = spec.loader
        execute_module = loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute_module(module)
            # A zip archive has one loader for all of its modules.
            if module.__name__ == name:
                self._callback(module)

        loader.exec_module = execute_and_call
        return spec
