"""What the migration from release 0.1 does to PostgreSQL's routines and to their callers."""

from contextlib import closing

import psycopg
import pytest

import sendoff
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("postgres")

LIST_ROUTINE_OIDS = "SELECT oid FROM pg_proc WHERE pronamespace = 'sendoff'::regnamespace"
CREATE_TRIGGER = """
CREATE TABLE users (name text);
CREATE FUNCTION welcome_user() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM sendoff.enqueue('welcome', json_build_object('name', new.name));
    PERFORM sendoff.try_enqueue('audit', json_build_object('name', new.name));
    RETURN NULL;
END $$;
CREATE TRIGGER welcome_user AFTER INSERT ON users FOR EACH ROW EXECUTE FUNCTION welcome_user()"""
# Enqueues before and after the store is migrated, with and without a transaction.
PRODUCER = """
import sys, psycopg, sendoff
from pathlib import Path
from time import sleep

app = sendoff.App(sys.argv[1])
task = app.task(lambda value: None, name="record")
task.enqueue("before")
print("enqueued", flush=True)
while not Path("migrated").exists():
    sleep(0.01)
with psycopg.connect(sys.argv[1], autocommit=True) as connection:
    for options in {}, {"order_key": "key"}, {"tx": connection}:
        try:
            task.using(**options).enqueue("after")
        except (sendoff.StoreError, psycopg.Error):
            print("failed")
"""


def migrate(project, url):
    result = project.run_sendoff("migrate", "--url", url)
    assert result.returncode == 0, result.stderr


def list_jobs(url):
    with closing(sendoff.App(url)) as app:
        return [(job.task, job.payload) for job in app.jobs()]


def test_every_routine_is_replaced_and_triggers_keep_enqueueing(project, url, use_release_0_1):
    with use_release_0_1():
        migrate(project, url)
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(CREATE_TRIGGER)
        connection.execute("INSERT INTO users VALUES ('before')")
        old_oids = set(connection.execute(LIST_ROUTINE_OIDS))
        migrate(project, url)
        assert old_oids.isdisjoint(connection.execute(LIST_ROUTINE_OIDS))
        connection.execute("INSERT INTO users VALUES ('after')")
    assert list_jobs(url) == [
        (task, f'{{"name" : "{name}"}}')
        for name in ("before", "after")
        for task in ("welcome", "audit")
    ]


def test_running_0_1_producer_fails_and_stores_nothing(project, url, use_release_0_1):
    project.write_file("producer.py", PRODUCER)
    with use_release_0_1():
        producer = project.start_python("producer.py", url)
    wait_until(lambda: "enqueued" in producer.output)
    migrate(project, url)
    project.write_file("migrated", "")
    assert producer.wait(60) == 0, producer.output
    assert producer.output.split() == ["enqueued", "failed", "failed", "failed"]
    assert list_jobs(url) == [("record", '{"value":"before"}')]
