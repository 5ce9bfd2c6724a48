"""`sendoff.enqueue` and `sendoff.try_enqueue`, for triggers and other languages."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import asyncpg
import psycopg
import pytest
from psycopg import errors

import sendoff
from tests.support.clock import START
from tests.support.waiting import get_queue_status, wait_until
from tests.testing.conftest import sandbox, sandbox_url, shop, test_database

__all__ = ["sandbox", "sandbox_url", "shop", "test_database"]
pytestmark = pytest.mark.stores("postgres")

TRIGGER = """
CREATE TEMPORARY TABLE users (id int, name text);
CREATE FUNCTION pg_temp.greet() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM sendoff.enqueue('welcome', jsonb_build_object('name', NEW.name),
        order_key => 'users', idempotency_key => NEW.id::text);
    RETURN NULL;
END $$;
CREATE TRIGGER greet AFTER INSERT ON users FOR EACH ROW EXECUTE FUNCTION pg_temp.greet()"""
ADA = """'welcome', '{"name": "ada"}'"""


@pytest.fixture
def calls():
    return []


@pytest.fixture
def welcome(shop, calls):
    @shop.task(name="welcome", queue="mail", priority=4, idempotency_window=60)
    def welcome(name: str):
        calls.append(name)
        if name == "bad":
            raise sendoff.Permanent

    return welcome


@pytest.fixture
def connection(welcome, sandbox, sandbox_url):
    with psycopg.connect(sandbox_url, autocommit=True) as connection:
        connection.execute(TRIGGER)
        yield connection


def try_enqueue(connection, options=""):
    return connection.execute(f"SELECT * FROM sendoff.try_enqueue({ADA}{options})").fetchone()


def test_triggers_job_commits_and_rolls_back_with_its_row(connection, sandbox, calls):
    with connection.transaction(force_rollback=True):
        connection.execute("INSERT INTO users VALUES (1, 'undone')")
    connection.execute("INSERT INTO users VALUES (1, %s)", [name := 'O\'Neil "é" \\ \x1e \n'])
    assert (sandbox.run(), calls) == (1, [name])


def test_triggers_jobs_keep_their_order_and_wait_behind_a_dead_one(
    connection, shop, sandbox, calls
):
    connection.execute("INSERT INTO users VALUES (1, 'ada'), (2, 'bad'), (3, 'cy')")
    assert (sandbox.run(), calls) == (2, ["ada", "bad"])
    shop.purge(all=True)
    assert (sandbox.run(), calls[2:]) == (1, ["cy"])


def test_idempotency_key_is_shared_with_python_for_the_tasks_own_window(
    connection, sandbox, welcome
):
    job, admission, _ = try_enqueue(connection, ", idempotency_key => '1'")
    duplicate = welcome.using(idempotency_key="1").enqueue("ada")
    assert (admission, duplicate.admission, duplicate.id) == ("accepted", "duplicate", job)
    assert try_enqueue(connection, ", idempotency_key => '1'") == (job, "duplicate", None)
    assert sandbox.advance(61) == 1
    assert try_enqueue(connection, ", idempotency_key => '1'")[1] == "accepted"


def test_key_held_by_an_open_transaction_is_contended(connection, sandbox_url):
    options = ", idempotency_key => 'a', block_for => '0'"
    with psycopg.connect(sandbox_url) as other:
        try_enqueue(other, options)
        assert try_enqueue(connection, options)[:2] == (None, "contended")
        with pytest.raises(errors.LockNotAvailable, match="idempotency key"):
            connection.execute(f"SELECT sendoff.enqueue({ADA}{options})")


@pytest.mark.parametrize("overflow", ["reject", "block"])
def test_full_queue_fails_enqueue_but_not_try_enqueue(connection, sandbox, overflow):
    sandbox.queue("mail", capacity=1, overflow=overflow)
    try_enqueue(connection)
    with connection.transaction():
        assert try_enqueue(connection, ", block_for => '50 ms'")[:2] == (None, "full")
        with pytest.raises(errors.ConfigurationLimitExceeded, match='queue "mail" is full'):
            connection.execute(f"SELECT sendoff.enqueue({ADA}, block_for => '0')")
    assert len(sandbox.enqueued()) == 1


def test_blocked_enqueue_continues_once_capacity_is_free(connection, shop, sandbox, sandbox_url):
    sandbox.queue("mail", capacity=1)
    first = try_enqueue(connection)[0]
    sleep_query = "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'PgSleep'"
    with psycopg.connect(sandbox_url) as other, ThreadPoolExecutor() as pool:
        backend_pid = other.info.backend_pid
        blocked = pool.submit(try_enqueue, other, ", block_for => '60 s'")
        wait_until(lambda: connection.execute(sleep_query, [backend_pid]).rowcount)
        shop.cancel(first)
        assert blocked.result()[1] == "accepted"


def test_shedding_queue_keeps_the_rows_and_counts_the_jobs(connection, shop, sandbox):
    sandbox.queue("mail", capacity=2, overflow="shed")
    connection.execute("INSERT INTO users SELECT generate_series(1, 5), 'ada'")
    assert (len(sandbox.enqueued()), get_queue_status(shop, "mail").shed) == (2, 3)
    assert try_enqueue(connection) == (None, "shed", None)


def test_options_reach_the_job(connection, shop, sandbox):
    try_enqueue(
        connection, """, queue => 'q', priority => -1, delay => '1 h', headers => '{"a": 1}'"""
    )
    try_enqueue(connection, ", at => '2030-01-02 00:00Z', expires => '2 days'")
    assert [(job.queue, job.priority, job.due_at, job.headers) for job in sandbox.enqueued()] == [
        ("q", -1, START + timedelta(hours=1), {"a": 1}),
        ("mail", 4, START + timedelta(days=1), {}),
    ]
    assert shop.jobs()[1].expires_at == START.timestamp() + 2 * 86400


def test_sql_uses_the_queue_that_a_worker_stored_for_the_task(postgres_url):
    with closing(sendoff.App(postgres_url)) as app:
        app.task(name="welcome", queue="mail", priority=4)(lambda name: None)
        app.drain()
        with psycopg.connect(postgres_url) as connection:
            try_enqueue(connection)
            connection.execute("SELECT sendoff.enqueue('unknown_task')")
        assert [(job.queue, job.priority) for job in app.jobs()] == [("mail", 4), ("default", 0)]


def test_driver_with_typed_parameters_can_pass_text_json_or_jsonb(
    connection, sandbox, sandbox_url, calls
):
    async def enqueue():
        connection = await asyncpg.connect(sandbox_url)
        for cast in "", "::text", "::json", "::jsonb":
            sql = f"SELECT sendoff.enqueue($1, $2{cast})"
            await connection.fetchval(sql, "welcome", ' {"name": "ada"}\n')
        await connection.close()

    asyncio.run(enqueue())
    assert (sandbox.run(), calls) == (4, ["ada"] * 4)


def test_arguments_that_do_not_match_the_signature_fail_as_an_attempt(connection, sandbox, calls):
    connection.execute("""SELECT sendoff.enqueue('welcome', '{"name": 7}')""")
    sandbox.run()
    assert (calls, len(sandbox.errors)) == ([], 1)


def test_role_with_no_privileges_enqueues_through_a_security_definer_trigger(connection, sandbox):
    with connection.transaction(force_rollback=True):
        connection.execute("ALTER FUNCTION pg_temp.greet SECURITY DEFINER SET search_path = ''")
        connection.execute(
            "CREATE ROLE clerk; GRANT INSERT ON users TO clerk; SET LOCAL ROLE clerk"
        )
        connection.execute("INSERT INTO users VALUES (1, 'ada')")
        with pytest.raises(errors.InsufficientPrivilege), connection.transaction():
            try_enqueue(connection)


def test_sql_rejects_the_same_arguments_as_python(connection, sandbox):
    expected_errors = {
        "NULL": "printable name",
        "''": "0 bytes long",
        "'sendoff:x'": "does not begin",
        "'t', '[1]'": "one JSON object",
        "'t', NULL": "one JSON object",
        "'t', '{'": "invalid input syntax",
        "'t', json_build_object('a', repeat('x', 1048576))": "over the limit",
        "'t', queue => E'a\\nb'": "printable name",
        "'t', order_key => repeat('é', 513)": "1026 bytes long",
        "'t', idempotency_key => ''": "0 bytes long",
        """'t', headers => '{"a": [1]}'""": "headers map",
        "'t', headers => '1'": "headers map",
        "'t', delay => '1 s', at => now()": "pass one",
        "'t', delay => '-1 s'": "up to 100 years",
        "'t', at => 'infinity'": "from 1971",
        "'t', priority => 2000000000": "within a billion",
        "'t', delay => '1 h', expires => '1 min'": "expire before it is due",
    }
    for arguments, message in expected_errors.items():
        with pytest.raises(psycopg.Error, match=message):
            connection.execute(f"SELECT sendoff.enqueue({arguments})")
    assert sandbox.enqueued() == []


def test_partition_key_is_stored_and_validated(connection, shop):
    connection.execute(f"SELECT sendoff.enqueue({ADA}, partition_key => 'acme')")
    assert [job.partition_key for job in shop.jobs()] == ["acme"]
    with pytest.raises(errors.InvalidParameterValue, match="partition_key"):
        connection.execute(f"SELECT sendoff.enqueue({ADA}, partition_key => '')")


def test_debounced_jobs_collapse_with_those_of_python(connection, sandbox, welcome, calls):
    welcome.using(debounce_key="user:1", debounce_delay=5).enqueue("earlier")
    sandbox.advance(4)
    options = ", debounce_key => 'user:1', debounce_delay => '5 s', debounce_max_delay => '7 s'"
    try_enqueue(connection, options)
    assert (sandbox.advance(2.9), sandbox.advance(0.2), calls) == (0, 1, ["ada"])


def test_a_debounced_job_belongs_to_the_only_app_that_has_its_task(store, postgres_url, calls):
    with closing(sendoff.App(postgres_url, name="shop")) as app:
        task = app.task(lambda name: calls.append(name), name="welcome")
        app.drain()
        task.using(debounce_key="user:1").enqueue("earlier")
        with psycopg.connect(postgres_url) as connection:
            try_enqueue(connection, ", debounce_key => 'user:1'")
        app.drain()
    assert calls == ["ada"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("debounce_delay => '1 s'", "require debounce_key"),
        ("debounce_key => 'a', order_key => 'a'", "mutually exclusive"),
        ("debounce_key => 'a', debounce_delay => '-1 s'", "up to 100 years"),
        ("debounce_key => 'a', debounce_delay => '2 s', debounce_max_delay => '1 s'", "less than"),
        ("debounce_key => 'a', debounce_delay => '2 s', expires => '1 s'", "would expire"),
    ],
)
def test_invalid_debounce_options_are_refused(connection, options, message):
    with pytest.raises(errors.InvalidParameterValue, match=message):
        try_enqueue(connection, f", {options}")
