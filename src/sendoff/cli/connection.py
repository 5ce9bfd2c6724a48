"""Opens the store that a command acts on, and looks up its queues and jobs for error messages."""

from sendoff.app.client import Client, get_state
from sendoff.bus.system import System
from sendoff.cli.loading import require_durable
from sendoff.core import validation
from sendoff.errors import ConfigurationError
from sendoff.stores.protocol import Store


def open_client(url: str | None, app_name: str | None = None) -> Client:
    """Return a client of an existing store. With `app_name`, it skips other Apps' jobs."""
    client = Client(url, System(app_name, None, None))
    require_durable(client)
    get_state(client).store.prepare(create=False)
    return client


def open_existing_store(url: str | None) -> Store:
    """Return the store at `url`, without creating it."""
    return get_state(open_client(url)).store


def require_queue(client: Client, queue: str) -> None:
    """Raise ConfigurationError unless `queue` exists, so that a misspelled name is reported."""
    names = [status.name for status in client.status()]
    if queue not in names:
        remedy = validation.suggest_name(queue, names) if names else "its first job creates it"
        raise ConfigurationError(f"there is no queue {queue!r}: {remedy}")


def describe_job_state(client: Client, job_id: int) -> str:
    """Return a clause that gives the task, state and queue of a job."""
    if not (jobs := client.jobs(job_id)):
        return f"there is no job {job_id}"
    return f'job {job_id} ({jobs[0].task}) is {jobs[0].state} in queue "{jobs[0].queue}"'
