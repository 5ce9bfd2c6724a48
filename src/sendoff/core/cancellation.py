"""Cancellation of jobs that a worker holds.

Only the worker knows whether a claimed job has started. The client therefore stores a request,
the worker responds, and the client counts the jobs that the responses deleted.

A request that `interrupts` stays stored while its job is pending. The worker stops the handler and
then releases the job, and the store deletes a job with such a request in the commit that releases
or reschedules it. The job therefore keeps its keys until it has stopped, and a crash of the worker
does not make it run again.
"""

from msgspec import Struct

# Seconds after which the requests of a client that crashed are ignored and deleted.
REQUEST_RETENTION = 3600.0


class CancellationRequest(Struct):
    """A request to cancel `job_id`. All jobs of one `cancel` call share a `request_id`."""

    request_id: int
    job_id: int
    interrupts: bool = False


class CancellationResponse(Struct):
    """A worker's response: the jobs that it will never start, keeps running, or is stopping."""

    worker_id: int
    accepted: list[CancellationRequest]
    declined: list[CancellationRequest]
    interrupted: list[CancellationRequest] = []
