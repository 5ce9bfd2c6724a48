"""Last run times and the ownership of attachments carry over from release 0.1."""

import pytest

from tests.stores.database import execute
from tests.upgrade.test_application_store import check_output, run_code

pytestmark = pytest.mark.stores("sqlite", "postgres")

SOURCE = """
    import sendoff

    app = sendoff.App(name="shop", files="files")

    @app.task
    def report(label: str) -> None:
        print(label)

    app.cron("@yearly", report.job("missed"))
    app.cron("@yearly", report.job("current"))
"""


def test_missed_run_survives_and_old_attachments_are_deleted(project, url, store, use_release_0_1):
    project.use_store(url)
    project.write_file("shop.py", SOURCE)
    table = "sendoff_schedules" if store == "sqlite" else "sendoff.schedules"
    with use_release_0_1():
        code = "app.drain(); report.using(attachments={'a': b'1'}).enqueue('attached')"
        name = run_code(project, f"{code}; print(next(iter(app._schedules)))").strip()
    execute(url, f"UPDATE {table} SET last_tick = last_tick - 366 * 86400 WHERE name = '{name}'")
    check_output(project.run_sendoff("migrate"))
    assert run_code(project, "app.drain(); app.drain()").split() == ["attached", "missed"]
    assert list(project.directory.glob("files/jobs/*/*")) == []
