"""The store role that reads schedules, and writes them together with the jobs of their runs."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

from msgspec import Struct, json
from msgspec.structs import replace

from sendoff.core.admission import CapacityExceeded, LockConflict
from sendoff.core.job import InsertBatch, InsertResult
from sendoff.core.schedules import ScheduleRecord, ScheduleStatus
from sendoff.runtime.operations import Operation
from sendoff.stores.transactions import TransactionAdapter

BATCH_SIZE = 500
MAX_BATCH_JOB_LENGTH = 4 * 1024 * 1024


class NamedSchedules(Struct, tag="named"):
    """Selects the rows of `app` that have one of `names`, even removed and deleted ones."""

    app: str
    names: list[str]


class DeclaredSchedules(Struct, tag="declared"):
    """Selects the rows with a declaration that belong to `app` or to no App."""

    app: str


class DueSchedules(Struct, tag="due"):
    """Selects a batch of the upserted rows of `app`, or of no App, that a worker must evaluate.

    `due_by` defaults to the store's time. Rows that another transaction has locked are skipped.
    The batch ends when its jobs exceed `max_job_length` characters.
    """

    app: str
    due_by: float | None = None
    excluded_queues: list[str] = []
    limit: int = BATCH_SIZE
    max_job_length: int = MAX_BATCH_JOB_LENGTH


class ListedSchedules(Struct, tag="listed"):
    """Selects up to `limit` current rows whose (app, name) follows `after`, in that order.

    `app` is None for every App. `text` is a case-sensitive substring of the name or the task.
    """

    app: str | None = None
    text: str = ""
    after: tuple[str, str] = ("", "")
    limit: int = BATCH_SIZE


type ScheduleQuery = NamedSchedules | DeclaredSchedules | DueSchedules | ListedSchedules


class SchedulePage(Struct):
    """The rows that a query selects. `now` is the store's time, which no row is ahead of."""

    records: list[ScheduleRecord]
    # The `last_job_id`s that have not ended, of the rows with overlap="skip".
    pending_job_ids: set[int]
    # The first `next_run_at` after `due_by`, for a `DueSchedules` query.
    next_due_at: float | None = None
    now: float = 0


class ScheduleWrite(Struct):
    """Stores or deletes `record` if its `revision` is current, and inserts `batch` as its run."""

    record: ScheduleRecord
    batch: InsertBatch | None = None
    is_deletion: bool = False


class AppliedWrites(Struct, tag=True):
    """The indexes of the writes whose revision was current, and a result for each of their jobs."""

    indexes: list[int]
    results: list[InsertResult]


type ScheduleWriteResult = AppliedWrites | CapacityExceeded | LockConflict

# SQLite has no boolean type, which needs the lax mode.
decode_page = json.Decoder(SchedulePage, strict=False).decode


class ScheduleStore(Protocol):
    """Stores schedules and enqueues their runs."""

    @abstractmethod
    def read_schedules(self, query: ScheduleQuery) -> SchedulePage:
        """Return the rows that `query` selects."""

    def iterate_schedules(self, query: ListedSchedules) -> Iterator[ScheduleStatus]:
        """Yield every schedule from `query.after` on, reading `query.limit` rows at a time."""
        while True:
            page = self.read_schedules(query)
            yield from (record.build_status(page.now) for record in page.records)
            if len(page.records) < query.limit:
                return
            query = replace(query, after=(page.records[-1].app, page.records[-1].name))

    @abstractmethod
    def write_schedules(
        self, writes: Sequence[ScheduleWrite], *, skip_locked: bool = False
    ) -> ScheduleWriteResult:
        """Apply the `writes` whose revision is current in one commit, or none if a job is refused.

        A row's `last_job_id` becomes the id of its inserted job. With `skip_locked`, a row that
        another transaction has locked counts as changed.
        """

    @abstractmethod
    def read_schedules_in_transaction(
        self, transaction: TransactionAdapter, query: NamedSchedules
    ) -> Operation[SchedulePage]:
        """Like `read_schedules`, in the application's `transaction`, which is about to write."""

    @abstractmethod
    def write_schedule_in_transaction(
        self, transaction: TransactionAdapter, write: ScheduleWrite
    ) -> Operation[ScheduleWriteResult]:
        """Like `write_schedules`, in the application's `transaction`."""
