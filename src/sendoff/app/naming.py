"""Derives default task names, which are equal whether a module is imported or run as a script."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sendoff.errors import ConfigurationError


def get_task_name(function: Callable[..., Any]) -> str:
    """Return `module.function` for `function`."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise ConfigurationError(f"{function!r} has no usable `__name__`: pass name= for this task")
    return f"{resolve_module_name(function.__module__)}.{name}"


def resolve_module_name(module: str) -> str:
    """Return `module`, or the name under which it can be imported if it is the running script."""
    if module in ("__main__", "__mp_main__"):
        script = sys.modules[module]
        if spec := getattr(script, "__spec__", None):
            module = spec.name
        elif Path(file := getattr(script, "__file__", "")).is_file():
            module = locate_module(Path(file))[1]
    return module


def locate_module(file: Path) -> tuple[Path, str]:
    """Return the directory from which `file` is imported, and its module name."""
    file = file.resolve()
    root = file.parent
    while (root / "__init__.py").exists() and root not in (Path.cwd(), root.parent):
        root = root.parent
    return root, ".".join(file.relative_to(root).with_suffix("").parts)
