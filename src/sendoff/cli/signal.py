"""`sendoff signal`: sends a signal to a workflow."""

from msgspec import DecodeError, Raw, json

from sendoff.app.client import get_state
from sendoff.cli.connection import describe_job_state, open_client
from sendoff.cli.options import AsJson, JobId, Url
from sendoff.cli.output import print_json
from sendoff.core.text import escape_control_characters
from sendoff.errors import InvalidJob, WorkflowNotFound
from sendoff.monitoring.snapshot import StoreSnapshot


def send_signal(
    id: JobId, name: str, value: str = "null", /, *, url: Url = None, as_json: AsJson = False
) -> None:
    """Send a signal to a workflow, which receives it from wait_for_signal.

    Parameters
    ----------
    id
        The workflow's job.
    name
        The signal's name.
    value
        The signal's value, as JSON.
    """
    try:
        json.decode(encoded := value.encode())
    except (DecodeError, UnicodeEncodeError, RecursionError) as error:
        raise InvalidJob(
            f"""the value must be JSON, like '{{"approved": true}}' or '"text"' ({error})"""
        ) from None
    client = open_client(url)
    snapshot = StoreSnapshot(get_state(client).store)
    job = snapshot.get_job(id)
    if job and (task_info := snapshot.get_task_info(job)) and not task_info.is_workflow:
        raise WorkflowNotFound(f"{describe_job_state(client, id)}: only a workflow takes signals")
    client.send_signal(id, name, Raw(encoded))
    if as_json:
        print_json({"id": id, "signal": name})
    else:
        print(escape_control_characters(f'Sent signal "{name}" to job {id}.'))
