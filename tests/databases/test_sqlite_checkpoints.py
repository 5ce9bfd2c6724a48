import sqlite3
from contextlib import closing

import pytest

from sendoff.stores.sqlite import connection
from sendoff.stores.sqlite.checkpoints import CHECKPOINT_THRESHOLD_BYTES, has_wal_reset_race


@pytest.mark.parametrize(
    ("version", "affected"),
    {
        (3, 40, 1): True,
        (3, 44, 5): True,
        (3, 44, 6): False,
        (3, 45, 9): True,
        (3, 50, 7): False,
        (3, 51, 2): True,
        (3, 51, 3): False,
        (3, 53, 0): False,
    }.items(),
)
def test_versions_with_the_wal_reset_race_are_known(version, affected):
    assert has_wal_reset_race(version) == affected


@pytest.mark.stores("sqlite")
def test_checkpoints_of_our_own_keep_the_wal_small(app, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "has_wal_reset_race", lambda version: True)
    store = app.task(lambda text: None, name="store")
    sizes = []
    for _ in range(100):
        store.enqueue("x" * 200_000)
        sizes.append((tmp_path / "jobs.db-wal").stat().st_size)
    assert CHECKPOINT_THRESHOLD_BYTES < max(sizes) < 1.2 * CHECKPOINT_THRESHOLD_BYTES
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as other:
        assert other.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    assert app.status()[0].ready == 100
