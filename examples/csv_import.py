"""A CSV import fans out in chunks, reports progress, can be cancelled, and sends one summary."""

import csv
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import sendoff

CHUNK_SIZE = 100

directory = tempfile.TemporaryDirectory()
DATABASE = Path(directory.name) / "contacts.db"
app = sendoff.App(f"sqlite:///{DATABASE}")


@dataclass
class ChunkResult:
    imported_count: int
    skipped_count: int


@contextmanager
def open_transaction() -> Iterator[sqlite3.Connection]:
    with closing(sendoff.configure_sqlite(sqlite3.connect(DATABASE))) as connection, connection:
        yield connection


@app.task
def import_chunk(import_id: int, rows: list[list[str]]) -> ChunkResult:
    valid_rows = [(import_id, name, email) for name, email in rows if "@" in email]
    result = ChunkResult(len(valid_rows), len(rows) - len(valid_rows))
    with open_transaction() as connection:
        connection.executemany("INSERT INTO contacts VALUES (?, ?, ?)", valid_rows)
        sendoff.current().complete(tx=connection, result=result)
    return result


@app.task
def remove_import(import_id: int) -> None:
    with open_transaction() as connection:
        cursor = connection.execute("DELETE FROM contacts WHERE import_id = ?", [import_id])
    print(f"cancelled: removed the {cursor.rowcount} rows imported so far")


def generate_jobs(import_id: int, path: str) -> Iterator[sendoff.Job[ChunkResult]]:
    with Path(path).open(newline="") as file:
        for index, rows in enumerate(batched(csv.reader(file), CHUNK_SIZE, strict=False)):
            # Two queues let this example stop halfway, by serving only the first.
            queue = "default" if index < 3 else "bulk"
            yield import_chunk.using(queue=queue).job(import_id, list(rows))


@app.workflow
def import_file(workflow: sendoff.Workflow, path: str) -> None:
    workflow.add_compensation("remove", remove_import.job(workflow.id))
    results = workflow.run_jobs("chunks", generate_jobs(workflow.id, path))
    imported_count = sum(result.imported_count for result in results)
    skipped_count = sum(result.skipped_count for result in results)
    summary = f"summary: imported {imported_count} rows, skipped {skipped_count}"
    workflow.run_step("summary", print, summary)


def main() -> None:
    path = Path(directory.name) / "contacts.csv"
    rows = (f"user {n},{'unknown' if n % 400 == 0 else f'{n}@example.com'}\n" for n in range(1000))
    path.write_text("".join(rows))
    with open_transaction() as connection:
        connection.execute("CREATE TABLE contacts (import_id, name, email)")

    handle = import_file.enqueue(str(path))
    app.drain(queues=["default"])
    if progress := handle.get_progress():
        print(f"progress: {progress.completed} of {progress.total} chunks")
    app.drain()

    handle = import_file.enqueue(str(path))
    app.drain(queues=["default"])
    handle.cancel(interrupt=True)
    app.drain()


if __name__ == "__main__":
    with directory, closing(app):
        main()
