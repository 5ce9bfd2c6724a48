"""`sendoff pause`: stops workers from claiming the jobs of a queue or of one partition."""

from sendoff.cli.connection import open_client, require_queue
from sendoff.cli.options import PartitionFilter, QueueName, Url
from sendoff.core.text import escape_control_characters


def pause_queue(queue: QueueName, /, *, partition: PartitionFilter = None, url: Url = None) -> None:
    """Stop starting a queue's jobs. It still accepts new ones."""
    client = open_client(url)
    require_queue(client, queue)
    if partition is None:
        client.pause(queue)
        print(f'Paused queue "{queue}". Its running jobs finish.')
    else:
        client.configure_partition(queue, partition, paused=True)
        key = escape_control_characters(partition)
        print(f'Paused partition "{key}" of queue "{queue}". Its running jobs finish.')
