"""Formats tracebacks as the standard library does, but each distinct frame only once.

Formatting a frame parses its source line, and the jobs of a failing task repeat the same frames.
"""

from functools import lru_cache
from traceback import FrameSummary, StackSummary, TracebackException
from types import TracebackType
from typing import Any, override


class _CachedStackSummary(StackSummary):
    @override
    def format_frame_summary(self, frame_summary: FrameSummary, **options: Any) -> str:
        frame = frame_summary
        return _format_frame(
            frame.filename, frame.name, frame.lineno, frame.end_lineno, frame.colno, frame.end_colno
        )


def format_traceback(error: BaseException, frames: TracebackType | None) -> str:
    """Return the traceback of `error` from `frames`, with its causes and contexts."""
    summary = TracebackException(type(error), error, frames, lookup_lines=False, compact=True)
    chained: TracebackException | None = summary
    while chained:
        chained.stack = _CachedStackSummary(chained.stack)
        chained = chained.__cause__ or chained.__context__
    return "".join(summary.format())


@lru_cache(maxsize=1024)
def _format_frame(
    filename: str,
    name: str,
    line: int | None,
    end_line: int | None,
    column: int | None,
    end_column: int | None,
) -> str:
    frame = FrameSummary(
        filename, line, name, end_lineno=end_line, colno=column, end_colno=end_column
    )
    return StackSummary().format_frame_summary(frame)
