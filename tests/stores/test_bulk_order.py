"""One bulk enqueue keeps the order of a key, whatever happens to that key during the call."""

import psycopg
import pytest

# Stands for a worker that takes the key's waiting job between two batches of the call.
DELETE_JOBS_ON_NEW_TASK = """
    CREATE FUNCTION delete_jobs() RETURNS trigger LANGUAGE plpgsql
    AS $$ BEGIN DELETE FROM sendoff.jobs; RETURN NULL; END $$;
    CREATE TRIGGER delete_jobs AFTER INSERT ON sendoff.task_queues
    FOR EACH ROW EXECUTE FUNCTION delete_jobs()
"""


@pytest.mark.stores("postgres")
def test_later_batch_does_not_overtake_when_a_waiting_job_disappears(app, url):
    calls = []
    first = app.task(name="first")(lambda label: calls.append(label))
    second = app.task(name="second")(lambda label: calls.append(label))
    first.using(order_key="a").enqueue("deleted")
    with psycopg.connect(url, autocommit=True) as connection:
        # As if a transaction that started after the next call had committed this job.
        connection.execute("UPDATE sendoff.jobs SET due_at = due_at + interval '1 hour'")
        connection.execute(DELETE_JOBS_ON_NEW_TASK)

    app.enqueue_many(
        task.using(order_key=key).job(f"{key} {task.name}")
        for task in (first, second)
        for key in "ab"
    )
    app.drain()

    assert [call for call in calls if call.startswith("a")] == ["a first", "a second"]
