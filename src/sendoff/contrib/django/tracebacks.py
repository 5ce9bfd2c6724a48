"""Converts a stored failure to a django.tasks TaskError."""

import re

from django.tasks.base import TaskError

from sendoff.core.retry import Permanent
from sendoff.errors import JobFailed, JobTimeout

# The line after a stack's last frame. An exception group's own lines have the margin "  | ".
_EXCEPTION_LINE = re.compile(r"^  .*\n(?:  \| )?([\w.<>]+)(?::|$)", re.MULTILINE)


class InvalidResult(Permanent):
    """A return value cannot be stored, so the job is not retried.

    The message is the original error as "ClassName: message". Django reports that class.
    """


def get_class_path(exception_class: type) -> str:
    """Return the dotted import path of `exception_class`."""
    return f"{exception_class.__module__}.{exception_class.__qualname__}"


def parse_failure(failure: str) -> TaskError:
    """Parse `failure`: a summary line that starts with the class name, and then a traceback."""
    summary, _, traceback = failure.partition("\n")
    class_name = summary.partition(":")[0]
    if class_name == InvalidResult.__name__:
        traceback = traceback.replace(f"{get_class_path(InvalidResult)}: ", "")
        paths = _EXCEPTION_LINE.findall(traceback)
    else:
        paths = [
            path
            for path in _EXCEPTION_LINE.findall(traceback)
            if path.rpartition(".")[2] == class_name
        ]
    if class_name == JobTimeout.__name__:
        path = get_class_path(JobTimeout)
    elif paths:
        # The raised exception follows its causes. A built-in class is printed with no module.
        path = paths[-1] if "." in paths[-1] else f"builtins.{paths[-1]}"
    else:  # A job that expired or crashed raised nothing.
        path = get_class_path(JobFailed)
    text = (traceback or summary).removesuffix("\n")
    return TaskError(exception_class_path=path, traceback=f"{text}\n")
