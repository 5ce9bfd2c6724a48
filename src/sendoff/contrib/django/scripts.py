"""Finds the import path of the running script, so that a worker can import its tasks."""

import ast
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from django.conf import ENVIRONMENT_VARIABLE

SCRIPT_MODULES = ("__main__", "__mp_main__")


class ScriptModule(NamedTuple):
    """The module name under which a script's tasks are stored."""

    name: str
    # Why a worker cannot import it, if it cannot.
    import_error: str | None = None


@cache
def locate_script(module_name: str) -> ScriptModule:
    """Find the import path of the script that runs as `module_name`, one of SCRIPT_MODULES."""
    script = sys.modules[module_name]
    settings = sys.modules.get(os.environ.get(ENVIRONMENT_VARIABLE, ""))
    if settings is None or settings is script or not settings.__file__:
        # The script is the whole project, so only this process can run its jobs.
        return ScriptModule(module_name)
    if not (file := Path(getattr(script, "__file__", "")).resolve()).is_file():
        return ScriptModule(module_name, "it has no source file")
    # Every worker imports the settings, so their root is on its sys.path.
    depth = settings.__name__.count(".") + hasattr(settings, "__path__")
    root = Path(settings.__file__).resolve().parents[depth]
    if script.__spec__:
        parts = script.__spec__.name.split(".")
    elif file.is_relative_to(root) and file.suffix == ".py":
        parts = list(file.relative_to(root).with_suffix("").parts)
    else:
        return ScriptModule(module_name, f"{file} is not a module under {root}")
    name = ".".join(parts)
    is_valid = all(part.isidentifier() and part != "__main__" for part in parts)
    if not is_valid or parts[0] in sys.stdlib_module_names:
        return ScriptModule(module_name, f'"{name}" is not an importable module name')
    if not _has_main_guard(file):
        return ScriptModule(name, f'{file} has no `if __name__ == "__main__":` guard')
    return ScriptModule(name)


def _has_main_guard(file: Path) -> bool:
    """Whether `file` has a `__main__` guard. Without one, importing it reruns the script."""
    return any(
        isinstance(statement, ast.If)
        and ast.unparse(statement.test) in ("__name__ == '__main__'", "'__main__' == __name__")
        for statement in ast.parse(file.read_bytes()).body
    )
