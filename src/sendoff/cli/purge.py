"""`sendoff purge`: deletes dead jobs or old attachments."""

from sendoff.app.client import Client
from sendoff.bus.system import list_systems_with_files
from sendoff.cli.connection import open_existing_store
from sendoff.cli.job_changes import NO_FILTERS, FilterFlags, JobChange, JobIds, apply_change
from sendoff.cli.options import Age, AsJson, Flag, Url
from sendoff.cli.output import print_json
from sendoff.core import validation
from sendoff.errors import ConfigurationError
from sendoff.monitoring.formatting import format_count


def purge_jobs(
    *job_ids: JobIds,
    filters: FilterFlags = NO_FILTERS,
    files: Flag = False,
    older_than: Age | None = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Delete dead jobs, which releases their order keys, or delete old attachments.

    Parameters
    ----------
    files
        Delete attachments that were sent over the bus, or whose enqueue rolled back.
    older_than
        Their minimum age, such as 30d. Receivers may still need newer ones.
    """
    if not files and older_than is None:
        change = JobChange(Client.purge, "purged", "dead jobs")
        apply_change(change, job_ids, filters, url=url, as_json=as_json)
        return
    if not files or older_than is None or job_ids or filters != NO_FILTERS:
        raise ConfigurationError("--files and --older-than go together, without job ids or filters")
    file_count = _purge_files(url, older_than)
    if as_json:
        print_json({"purged": file_count})
    else:
        print(f"Purged {format_count(file_count, 'file')}.")


def _purge_files(url: str | None, older_than: float) -> int:
    store = open_existing_store(url)
    if not (systems := list_systems_with_files(store)):
        raise ConfigurationError(
            "this store has had no worker with files=, so it knows of no files"
        )
    min_age = validation.validate_duration("--older-than", older_than)
    return sum(system.purge_files(store, min_age) for system in systems)
