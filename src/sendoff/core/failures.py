"""A job's failed attempts, and the references with which a store avoids repeating a traceback.

When a store appends an error that an earlier entry has too, it replaces that entry's text with
REFERENCE_PREFIX and the distance to the new entry. The first and the last entry are always whole,
so a preview needs no other entry, and dropping the second oldest breaks no reference.
"""

from msgspec import Struct

REFERENCE_PREFIX = "\x1f"


class Failure(Struct):
    """One failed attempt of a job. `at` is a Unix timestamp."""

    attempt: int
    at: float
    error: str


def resolve_references(failures: list[Failure]) -> None:
    """Replace each reference in `failures` with the error that it refers to."""
    for index in reversed(range(1, len(failures) - 1)):
        error = failures[index].error
        if error.startswith(REFERENCE_PREFIX) and error[1:].isdecimal():
            failures[index].error = failures[min(index + int(error[1:]), len(failures) - 1)].error
