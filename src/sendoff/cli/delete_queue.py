"""`sendoff delete-queue`: removes an empty queue from the store."""

from sendoff.cli.connection import open_client, require_queue
from sendoff.cli.options import QueueName, Url


def delete_queue(queue: QueueName, /, *, url: Url = None) -> None:
    """Delete an empty queue, with its settings. A new job creates it again."""
    client = open_client(url)
    require_queue(client, queue)
    client.delete_queue(queue)
    print(f'Deleted queue "{queue}".')
