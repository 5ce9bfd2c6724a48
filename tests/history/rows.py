"""Reads the history's rows as they are stored."""

from sendoff.core.history import decode_chunks


def read_history_text(app):
    store = app._get_store()
    records = store.read_history_rows(
        [row.id for row in store.list_history_rows().rows], []
    ).records
    return records.decode()


def list_recorded_ids(app):
    """Return the job id of every record in ascending order, including duplicates."""
    chunks = decode_chunks(read_history_text(app))
    return sorted(entry.id for chunk in chunks for entry in chunk.list_entries())
