"""Selects queues by name, or by a pattern in which `*` matches any text."""

import fnmatch
import glob
from collections.abc import Iterable, Sequence

WILDCARD = "*"


def select_queues(patterns: Iterable[str], known_queues: Sequence[str]) -> list[str]:
    """Return the plain names in `patterns`, and the `known_queues` that the other entries match."""
    selected: list[str] = []
    for pattern in patterns:
        if WILDCARD in pattern:
            escaped = WILDCARD.join(map(glob.escape, pattern.split(WILDCARD)))
            selected += fnmatch.filter(known_queues, escaped)
        else:
            selected.append(pattern)
    return list(dict.fromkeys(selected))
