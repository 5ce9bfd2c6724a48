"""`sendoff resume`: lets workers claim the jobs of a paused queue or partition."""

from sendoff.app.client import get_state
from sendoff.cli.connection import open_client, require_queue
from sendoff.cli.options import PartitionFilter, QueueName, Url
from sendoff.core import validation
from sendoff.core.text import escape_control_characters
from sendoff.errors import ConfigurationError
from sendoff.stores.partitions import SAMPLE_SIZE


def resume_queue(
    queue: QueueName, /, *, partition: PartitionFilter = None, url: Url = None
) -> None:
    """Let a paused queue's jobs start again."""
    client = open_client(url)
    require_queue(client, queue)
    if partition is None:
        client.resume(queue)
        print(f'Resumed queue "{queue}".')
        return
    key = validation.validate_key("--partition", partition)
    subject = f'partition "{escape_control_characters(key)}" of queue "{queue}"'
    if not get_state(client).store.get_partition(queue, key).paused:
        paused_keys = [
            status.key
            for status in client.list_partitions(queue, limit=SAMPLE_SIZE)
            if status.paused
        ]
        remedy = (
            validation.suggest_name(key, paused_keys)
            if paused_keys
            else "the queue has no paused partition"
        )
        raise ConfigurationError(f"{subject} is not paused: {remedy}")
    client.configure_partition(queue, key, paused=False)
    print(f"Resumed {subject}.")
