"""A job queue that lives in your application's own database."""

from sendoff.app.app import App
from sendoff.app.exchange import Exchange
from sendoff.app.handle import Handle
from sendoff.app.job_factory import Job
from sendoff.app.task import BatchTask, Task
from sendoff.app.task_registry import TaskRegistry
from sendoff.app.workflows.task import WorkflowHandle, WorkflowTask
from sendoff.app.workflows.workflow import Workflow
from sendoff.attachments.reader import Attachment
from sendoff.bus.status import MessageStatus
from sendoff.core.failure_callbacks import FailedJob
from sendoff.core.job import JobRecord
from sendoff.core.message_trace import MessageTrace, TraceEntry
from sendoff.core.partitions import PartitionStatus
from sendoff.core.progress import Progress
from sendoff.core.queue import QueueStatus
from sendoff.core.retry import Permanent, Retry, RetryIn, Snooze
from sendoff.core.schedules import ScheduleStatus
from sendoff.core.search import SearchResult
from sendoff.core.workflow_errors import ChildFailed, ChildFailure, SignalTimeout, StepFailed
from sendoff.core.workflows import StepRecord, WorkflowStatus
from sendoff.errors import (
    AttachmentError,
    BusError,
    ClaimLost,
    ConfigurationError,
    Error,
    InvalidJob,
    JobCancelled,
    JobFailed,
    JobTimeout,
    LifespanError,
    NoResult,
    OutcomeUnknown,
    QueueFull,
    QueueNotEmpty,
    ResultDeadlock,
    ResultTimeout,
    RetryRefused,
    SchemaError,
    StoreError,
    TransactionError,
    WorkflowNotFound,
)
from sendoff.stores.sqlite.configuration import configure_sqlite
from sendoff.worker.current import CurrentJob, current
from sendoff.worker.logs import JobContext, JsonFormatter

__all__ = [
    "App",
    "Attachment",
    "AttachmentError",
    "BatchTask",
    "BusError",
    "ChildFailed",
    "ChildFailure",
    "ClaimLost",
    "ConfigurationError",
    "CurrentJob",
    "Error",
    "Exchange",
    "FailedJob",
    "Handle",
    "InvalidJob",
    "Job",
    "JobCancelled",
    "JobContext",
    "JobFailed",
    "JobRecord",
    "JobTimeout",
    "JsonFormatter",
    "LifespanError",
    "MessageStatus",
    "MessageTrace",
    "NoResult",
    "OutcomeUnknown",
    "PartitionStatus",
    "Permanent",
    "Progress",
    "QueueFull",
    "QueueNotEmpty",
    "QueueStatus",
    "ResultDeadlock",
    "ResultTimeout",
    "Retry",
    "RetryIn",
    "RetryRefused",
    "ScheduleStatus",
    "SchemaError",
    "SearchResult",
    "SignalTimeout",
    "Snooze",
    "StepFailed",
    "StepRecord",
    "StoreError",
    "Task",
    "TaskRegistry",
    "TraceEntry",
    "TransactionError",
    "Workflow",
    "WorkflowHandle",
    "WorkflowNotFound",
    "WorkflowStatus",
    "WorkflowTask",
    "configure_sqlite",
    "current",
]
