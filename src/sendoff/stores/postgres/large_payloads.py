"""Separates the large payloads from a claim's JSON response.

PostgreSQL escapes JSON one character at a time, so `embed_large_payloads` sends each large payload
as it is, between two separators. A payload is JSON text, which has no raw control characters.
"""

from collections.abc import Iterable
from itertools import chain

from sendoff.core.claim import ClaimedJob

SEPARATOR = b"\x1e"


def extract_payloads(response: bytes) -> tuple[bytes, dict[str, str]]:
    """Return `response` as valid JSON, and the payload for each placeholder in it."""
    view, parts, payloads, offset = memoryview(response), [], dict[str, str](), 0
    # `find` and the view are several times faster than `split`, which copies byte by byte.
    while (start := response.find(SEPARATOR, offset)) >= 0:
        stop = response.index(SEPARATOR, start + 1)
        parts += [response[offset:start], b'"\\u0000%d"' % start]
        # No stored text contains a NUL, so a placeholder equals no payload.
        payloads[f"\0{start}"] = str(view[start + 1 : stop], "utf-8")
        offset = stop + 1
    return b"".join([*parts, response[offset:]]), payloads


def restore_payloads(job_lists: Iterable[list[ClaimedJob]], payloads: dict[str, str]) -> None:
    """Replace each placeholder in the jobs with its entry of `payloads`."""
    for job in chain.from_iterable(job_lists) if payloads else ():
        job.payload = payloads.get(job.payload, job.payload)
