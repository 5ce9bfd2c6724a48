"""Structural rules of the PostgreSQL store's SQL."""

from importlib.resources import files

import pytest

from sendoff.stores.schema import POSTGRES_FUNCTION_FILES

pytestmark = pytest.mark.stores("postgres")

FIND_FUNCTIONS = """
SELECT proname FROM pg_proc WHERE pronamespace = 'sendoff'::regnamespace AND prosrc ~ %s"""
FIND_INDEXES = "SELECT indexname FROM pg_indexes WHERE tablename = 'jobs' AND indexdef ~ %s"


def test_every_function_file_is_loaded(store):
    directory = files("sendoff.stores.postgres") / "functions"
    actual = sorted(path.name for path in directory.iterdir())
    assert actual == sorted(f"{name}.sql" for name in POSTGRES_FUNCTION_FILES)


def test_only_finish_jobs_ends_a_job(app, admin):
    app.status()
    pattern = r"DELETE FROM sendoff\.jobs|SET\s+state = ('dead'|'done'|\w+\.state)"
    assert admin.execute(FIND_FUNCTIONS, [pattern]).fetchall() == [("finish_jobs",)]


def test_no_index_covers_the_columns_that_a_claim_updates(app, admin):
    app.status()
    priority_indexes = admin.execute(FIND_INDEXES, ["sort_priority"]).fetchall()
    assert sorted(priority_indexes) == [("jobs_ready",), ("jobs_scheduled_priority",)]
    assert admin.execute(FIND_INDEXES, ["worker_id|claim_token"]).fetchall() == []
