"""Finds a task by the import path that is stored on its jobs."""

import logging
import sys
from functools import cache
from importlib import import_module
from typing import Any

from django.tasks import Task

log = logging.getLogger("sendoff")


@cache
def import_task(path: str) -> Task[..., Any] | None:
    """Return the Django task that is defined at `path`, or None for any other object."""
    module, _, name = path.rpartition(".")
    parts = module.split(".")
    if parts[0] in sys.stdlib_module_names or "__main__" in parts:
        return None
    if not all(part.isidentifier() for part in parts):
        return None
    try:
        task = vars(import_module(module)).get(name)
    except (Exception, SystemExit) as error:
        # A missing module is expected: it belongs to another program, or to a later release.
        if not (isinstance(error, ModuleNotFoundError) and path.startswith(f"{error.name}.")):
            log.exception("Cannot import the module of task %r. Its jobs stay in their queue", path)
        return None
    return task if isinstance(task, Task) and task.module_path == path else None
