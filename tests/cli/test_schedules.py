from contextlib import closing

import pytest

import sendoff

pytestmark = pytest.mark.stores("sqlite", "postgres")


def test_schedules_are_listed_paused_run_and_deleted(shop, confirm, run_cli):
    assert run_cli("schedules").text == "There are no schedules.\n"
    shop.upsert_schedule("report:acme", "0 8 * * *", confirm.job(7), overlap="skip")
    shop.upsert_schedule("report:zeta", "@every 5m", confirm.job(8))
    assert run_cli("schedules pause report:acme").status == 0
    assert run_cli("schedules").text.splitlines()[1].split()[::9] == ["report:acme", "paused"]
    assert "--limit" in run_cli("schedules --limit 1").err
    job_id = run_cli("schedules run report:acme --json").json["id"]
    assert f"already has job {job_id}" in run_cli("schedules run report:acme").text
    assert [job.payload for job in shop.jobs()] == ['{"user":7}']
    assert run_cli("schedules resume report:acme").status == 0
    [status] = run_cli("schedules list --search acme --json").json
    assert (status["paused"], status["last_job_id"]) == (False, job_id)
    assert run_cli("schedules delete report:acme --json").json["deleted"]
    assert [status["name"] for status in run_cli("schedules --json").json] == ["report:zeta"]
    assert "no schedule 'report'" in run_cli("schedules pause report").error_line


def test_name_that_two_apps_use_needs_an_app_name(shop, confirm, url, run_cli):
    shop.upsert_schedule("report", "@daily", confirm.job(1))
    with closing(sendoff.App(url, name="depot")) as depot:
        depot.upsert_schedule("report", "@daily", depot.task(name="count")(lambda: None).job())
    assert "--app-name with one of '', 'depot'" in run_cli("schedules delete report").error_line
    assert run_cli("schedules delete report --app-name depot").status == 0
    assert [status["app"] for status in run_cli("schedules --json").json] == [None]
