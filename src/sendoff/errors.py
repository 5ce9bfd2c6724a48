"""The exception classes that Sendoff raises."""


class Error(Exception):
    """The base class of all Sendoff errors."""


class ConfigurationError(Error, ValueError):
    """Raised when a URL, an option or a task definition is invalid."""


class InvalidJob(Error, ValueError):
    """Raised when a job's arguments or options are invalid or not storable. Nothing was stored."""


class UndecodableArguments(Error):
    """Raised when a stored payload does not match the signature. The handler was not called.

    Internal: only `Codec.call_handler` and `Codec.call_batch_handler` raise it.
    """


class UndecodableCheckpoint(UndecodableArguments):
    """Raised when a workflow's code cannot use a stored step. The step is kept.

    Internal. Without `has_timeout`, the job waits indefinitely for code that can.
    """

    def __init__(self, message: str, *, has_timeout: bool = True) -> None:
        super().__init__(message)
        self.has_timeout = has_timeout


class QueueFull(Error):
    """Raised when `queue` is at capacity, so nothing was stored. `retry_after` is in seconds."""

    def __init__(self, message: str, queue: str = "", retry_after: float = 0) -> None:
        super().__init__(message)
        self.queue = queue
        self.retry_after = retry_after


class QueueNotEmpty(Error):
    """Raised when `delete_queue` was called for a queue that has jobs."""


class TransactionError(Error):
    """Raised when the job cannot be written through this `tx`. The transaction is still usable."""


class StoreError(Error):
    """Raised when the store cannot be reached, or refused a statement."""


class OutcomeUnknown(StoreError):
    """Raised when the connection broke during a commit, so the write may or may not be stored."""


class BusError(Error):
    """Raised when the bus cannot be reached, or refused a request."""


class AttachmentError(Error):
    """Raised when a file cannot be stored or read, or differs from the file that was attached."""


class SchemaError(Error):
    """Raised when the store is missing, or its schema is too old or too new for this code."""


class LifespanError(Error):
    """Raised when a `worker_lifespan` has failed to start, or has ended before its worker."""


class ClaimLost(Error):
    """Raised when this worker no longer holds the job, so the handler must roll back."""


class JobTimeout(Error, TimeoutError):
    """Raised when a handler exceeded its `timeout`."""


class JobCancelled(Error):
    """Raised by `complete(tx=...)` and in hooks, after `cancel(interrupt=True)` reached the job."""


class JobFailed(Error):
    """Raised when the job is dead, so it has no result."""


class WorkflowNotFound(Error, LookupError):
    """Raised when a signal is for a job that is not a pending or dead workflow."""


class RetryRefused(Error):
    """Raised when a dead workflow cannot resume, because it has compensations."""


class NoResult(Error):
    """Raised when the job has no stored result, and never will."""


class ResultTimeout(Error, TimeoutError):
    """Raised when the job did not finish within the time given to `result()`."""


class ResultDeadlock(ResultTimeout):
    """Raised when a handler waits for a job that cannot finish until a waiting handler ends."""
