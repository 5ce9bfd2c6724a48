import signal

import pytest

from tests.support.waiting import wait_until

on_sqlite = pytest.mark.stores("sqlite")


@pytest.mark.stores("sqlite", "postgres")
def test_worker_names_its_store_and_drains_it(shop, shop_module, confirm, url, store, project):
    project.use_store(url.replace("postgres@", "postgres:hunter2@"))
    confirm.enqueue(7)
    result = project.run_sendoff("worker", "shop:app", "--drain")
    assert (result.returncode, result.stdout) == (0, "confirmed 7\n")
    display_name = (
        url.removeprefix("sqlite:///") if store == "sqlite" else url.replace("postgres@", "")
    )
    assert f"serving {display_name}" in result.stderr
    assert "hunter2" not in result.stderr
    assert shop.jobs() == []


@pytest.mark.parametrize("target", ["shop", "shop.py"])
def test_default_store_is_named_by_its_absolute_path(shop_module, project, target):
    result = project.run_sendoff("worker", target, "--drain")
    assert result.returncode == 0
    assert f"serving {project.directory / 'sendoff.db'}" in result.stderr


@on_sqlite
def test_worker_serves_only_the_queues_named(shop, shop_module, confirm, url, project):
    project.use_store(url)
    for queue in ("a", "b", "c", "mail"):
        confirm.using(queue=queue).enqueue(1)
    options = ("--queues", "a, b", "--queues", "c", "--processes", "2", "--log-level", "error")
    result = project.run_sendoff("worker", "shop", "--drain", *options)
    assert (result.returncode, result.stderr) == (0, "")
    assert [job.queue for job in shop.jobs()] == ["mail"]


@pytest.mark.stores("sqlite", "postgres")
def test_worker_drains_the_queues_of_a_pattern_with_one_thread(
    shop, shop_module, confirm, url, project
):
    project.use_store(url)
    queues = [*(f"tenant.{index}" for index in range(30)), "mail"]
    shop.enqueue_many(confirm.using(queue=queue).job(1) for queue in queues * 3)
    options = ("--queues", "tenant.*", "--max-concurrency", "1", "--log-level", "error")
    result = project.run_sendoff("worker", "shop", "--drain", *options)
    assert (result.returncode, result.stderr) == (0, "")
    assert {job.queue for job in shop.jobs()} == {"mail"}


@pytest.mark.parametrize(
    ("arguments", "source", "reason"),
    [
        ("shpo:app", "", 'there is no module "shpo"'),
        ("shop/tasks:app", "", "is not MODULE:APP"),
        ("shop:ap", "app = sendoff.App()", "did you mean shop:app?"),
        ("shop", "", "name the module that has sendoff.App()"),
        ("shop", "one, two = sendoff.App(), sendoff.App()", "shop:one or shop:two"),
        ("shop", "app = sendoff.App('memory://')", "inside one process"),
        ("shop", "app = sendoff.App('jobs.db')", "no scheme"),
        ("shop", "raise SystemExit", "exits when it is imported"),
        ("shop --queues ,", "app = sendoff.App()", "queues is empty"),
    ],
)
def test_invalid_target_prints_one_line_and_creates_no_store(project, arguments, source, reason):
    project.write_file("shop.py", f"import sendoff\n{source}")
    result = project.run_sendoff("worker", *arguments.split())
    [line] = result.stderr.splitlines()
    assert (result.returncode, reason in line) == (1, True), line
    assert not list(project.directory.glob("*.db"))


def test_import_error_in_the_app_module_prints_its_traceback(project):
    project.write_file("shop.py", "import missing_library")
    result = project.run_sendoff("worker", "shop")
    assert result.returncode == 1
    assert 'shop.py", line 1' in result.stderr
    assert result.stderr.splitlines()[-1].startswith(
        "sendoff: importing shop raised ModuleNotFound"
    )


def test_ctrl_c_stops_the_worker_cleanly(shop_module, project):
    worker = project.start_sendoff("worker", "shop")
    wait_until(lambda: "has started" in worker.output)
    worker.signal_group(signal.SIGINT)
    assert worker.wait(60) == 0
    assert "Traceback" not in worker.output


@on_sqlite
def test_reload_survives_a_syntax_error_and_runs_the_new_code(
    shop, shop_module, confirm, url, project
):
    project.use_store(url)
    source = (project.directory / "shop.py").read_text()
    worker = project.start_sendoff("worker", "shop", "--reload")
    wait_until(lambda: "has started" in worker.output)
    project.write_file("shop.py", "def broken(")
    wait_until(lambda: "waiting for the code to change" in worker.output)
    project.write_file("shop.py", source.replace("confirmed", "welcomed at last"))
    wait_until(lambda: worker.output.count("has started") > 1)
    confirm.enqueue(7)
    wait_until(lambda: "welcomed at last 7" in worker.output)
