"""`sendoff status`: shows the job counts of each queue, once or continuously."""

import io
import sys
import time
from contextlib import redirect_stdout, suppress

from msgspec.structs import asdict
from rich.console import Console
from rich.live import Live
from rich.text import Text

from sendoff.bus.status import MessageStatus
from sendoff.cli.connection import (
    open_existing_store,
)
from sendoff.cli.options import AsJson, Flag, Url
from sendoff.cli.output import Preview, print_json, print_table
from sendoff.core.counters import QueueCounters
from sendoff.core.partitions import PartitionStatus
from sendoff.core.queue import QueueStatus
from sendoff.core.text import escape_control_characters
from sendoff.errors import StoreError
from sendoff.monitoring.formatting import format_duration, format_number, format_precise_duration
from sendoff.monitoring.snapshot import StoreSnapshot
from sendoff.stores.protocol import Store

REFRESH_INTERVAL = 1.0

_COUNT_HEADINGS = ("queue", "ready", "scheduled", "waiting", "running", "dead", "oldest")
_PARTITION_HEADINGS = ("queue", "partition", "ready", "running", "oldest", "notes")
_RATE_HEADINGS = ("in/s", "done/s", "failed/s", "wait", "run")


def show_status(*, watch: Flag = False, url: Url = None, as_json: AsJson = False) -> None:
    """Show each queue's counts, and its largest, throttled and paused partitions.

    Parameters
    ----------
    watch
        Refresh every second, with the last minute's rates, until Ctrl-C.
    """
    store = open_existing_store(url)
    if not watch:
        _print_status(StoreSnapshot(store), include_rates=False, as_json=as_json)
        return
    live = Live(console=Console(), auto_refresh=False, redirect_stdout=False)
    with suppress(KeyboardInterrupt):
        try:
            while True:
                frame = _render_frame(store, as_json)
                if sys.stdout.isatty() and not as_json:
                    live.start()
                    live.update(Text(frame.rstrip(), no_wrap=True), refresh=True)
                else:
                    print(frame, end="" if as_json else "\n", flush=True)
                time.sleep(REFRESH_INTERVAL)
        finally:
            live.stop()


def _render_frame(store: Store, as_json: bool) -> str:
    with redirect_stdout(io.StringIO()) as output:
        try:
            _print_status(StoreSnapshot(store), include_rates=True, as_json=as_json)
        except StoreError as error:
            if as_json:
                print_json({"error": str(error)})
            else:
                print(escape_control_characters(str(error)))
    text = output.getvalue()
    return "".join(line.strip() for line in text.splitlines()) + "\n" if as_json else text


def _print_status(snapshot: StoreSnapshot, *, include_rates: bool, as_json: bool) -> None:
    queues = list(snapshot.queues.values())
    if as_json:
        history = {
            name: {
                "last_minute": _build_counter_json(snapshot.recent_counters[name]),
                "total": _build_counter_json(total),
            }
            for name, total in snapshot.total_counters.items()
        }
        print_json(
            {
                "queues": queues,
                "partitions": snapshot.partitions,
                "messages": snapshot.messages,
                "history": history,
            }
        )
        return
    if not queues:
        print("There are no queues yet.")
    else:
        rows = [
            (
                *_build_count_cells(queue),
                *(_build_rate_cells(snapshot.recent_counters[queue.name]) if include_rates else ()),
                _format_notes(queue),
            )
            for queue in queues
        ]
        print_table((*_COUNT_HEADINGS, *(_RATE_HEADINGS if include_rates else ()), "notes"), rows)
    if snapshot.partitions:
        print()
        print_table(_PARTITION_HEADINGS, map(_build_partition_row, snapshot.partitions))
    if snapshot.messages != MessageStatus():
        _print_messages(snapshot.messages)


def _build_counter_json(counters: QueueCounters) -> dict[str, float | None]:
    counts = ("arrivals", "completions", "failures", "dead", "shed", "refused")
    means = {"mean_wait": counters.mean_wait, "mean_run": counters.mean_run}
    return {name: round(getattr(counters, name)) for name in counts} | means


def _build_rate_cells(counters: QueueCounters) -> list[str]:
    counts = (counters.observed_arrivals, counters.completions, counters.failures)
    return [
        *("-" if rate is None else format_number(rate) for rate in map(counters.get_rate, counts)),
        *(
            "-" if mean is None else format_precise_duration(mean)
            for mean in (counters.mean_wait, counters.mean_run)
        ),
    ]


def _print_messages(messages: MessageStatus) -> None:
    counts = {name: count for name, count in asdict(messages).items() if type(count) is int}
    if not messages.links:  # These two are tracked only with a bus.
        del counts["sent"], counts["applied"]
    if not messages.duplicates:
        del counts["duplicates"]
    title = "Messages (estimated):" if messages.estimated else "Messages:"
    print(f"\n{title}", ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    for link in messages.links:
        print(escape_control_characters(link.summary))


def _format_notes(queue: QueueStatus) -> str:
    notes = (
        queue.estimated and "counts are estimates",
        queue.paused and "paused",
        queue.held_keys and f"keys held by dead jobs: {queue.held_keys:,}",
        queue.capacity and f"capacity {queue.capacity:,} ({queue.overflow})",
        queue.shed and f"{queue.shed:,} shed",
        queue.ordered and "ordered",
        queue.global_concurrency and f"{queue.global_concurrency:,} at a time",
        queue.rate,
        queue.partition_concurrency and f"{queue.partition_concurrency:,} at a time per partition",
        queue.partition_rate and f"{queue.partition_rate} per partition",
        queue.done and f"{queue.done:,} kept",
    )
    return _join_notes(notes)


def _join_notes(notes: tuple[object, ...]) -> str:
    return ", ".join(str(note) for note in notes if note)


def _build_count_cells(queue: QueueStatus) -> tuple[object, ...]:
    counts = (queue.ready, queue.scheduled, queue.waiting, queue.running, queue.dead)
    return (queue.name, *counts, _format_age(queue.oldest_age))


def _build_partition_row(partition: PartitionStatus) -> tuple[object, ...]:
    notes = (
        partition.estimated and "ready is an estimate",
        partition.paused and "paused",
        partition.throttled_by and f"throttled by {partition.throttled_by}",
        partition.concurrency and f"{partition.concurrency:,} at a time",
        partition.rate,
    )
    counts = (partition.ready, partition.running, _format_age(partition.oldest_age))
    return (partition.queue, Preview(partition.key), *counts, _join_notes(notes))


def _format_age(age: float | None) -> str:
    return "-" if age is None else format_duration(age)
