import re
import signal
import socket
from pathlib import Path

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import sendoff
from harness import Postgres
from harness.ports import find_free_port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
SHOP_SOURCE = """
    import pathlib, time, sendoff
    app = sendoff.App()

    @app.task
    def hold():
        pathlib.Path("started").touch()
        time.sleep(60)
"""


def scrape_metrics(app):
    registry = CollectorRegistry()
    registry.register(app.collector())
    return generate_latest(registry).decode()


def get_sample_value(text, name, **labels):
    samples = (
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    )
    return next(
        sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)
    )


def http_get(port, path):
    try:
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=30)
    except httpx.ConnectError:
        return httpx.Response(599)


def test_metrics_count_job_outcomes(app):
    queue = 'mail "eu" \\ {x}'

    @app.task(queue=queue, retry=sendoff.Retry(attempts=1))
    def send(fails: bool):
        if fails:
            raise OSError("refused")

    app.enqueue_many([send.job(False), send.job(False), send.using(order_key="k").job(True)])
    send.using(delay=1000).enqueue(False)
    app.drain()
    text = scrape_metrics(app)
    expected = {"arrivals": 4, "completions": 2, "failures": 1, "deaths": 1, "runs": 3}
    assert {
        name: get_sample_value(text, f"sendoff_{name}_total", queue=queue) for name in expected
    } == expected
    assert get_sample_value(text, "sendoff_jobs", queue=queue, state="scheduled") == 1
    assert get_sample_value(text, "sendoff_queue_held_keys", queue=queue) == 1
    assert get_sample_value(text, "sendoff_workers") == 0


def test_each_task_has_counters_and_histograms(app, clock, record_call, failing_task):
    app.enqueue_many([record_call.job(1), record_call.job(2), failing_task.job()])
    clock.advance(100)
    app.drain()
    text = scrape_metrics(app)
    expected = {
        ("completions_total", "note"): 2,
        ("failures_total", "failing_task"): 1,
        ("deaths_total", "failing_task"): 1,
        ("run_seconds_count", "note"): 2,
    }
    assert {
        (name, task): get_sample_value(text, f"sendoff_task_{name}", task=task)
        for name, task in expected
    } == expected
    assert [
        get_sample_value(text, "sendoff_task_wait_seconds_bucket", task="note", le=bound)
        for bound in ("60.0", "300.0", "+Inf")
    ] == [0, 2, 2]


@pytest.mark.stores("memory")
def test_manual_and_alert_rules_name_only_real_metrics(app):
    exported_names = set(re.findall(r"^# TYPE (\w+)", scrape_metrics(app), re.MULTILINE))
    manual, rules = (ROOT / "docs/monitoring.md"), (ROOT / "examples/alerts.yml")
    assert set(re.findall(r"sendoff_\w+", manual.read_text())) == exported_names
    assert set(re.findall(r"sendoff_\w+", rules.read_text())) < exported_names


def test_worker_is_alive_but_not_ready_during_an_outage_or_while_it_stops(project):
    port = find_free_port()
    project.write_file("shop.py", SHOP_SOURCE)
    with Postgres({"fsync": "off"}) as server:
        project.use_store(server.create_database())
        worker = project.start_sendoff("worker", "shop", "--metrics-port", port)
        wait_until(lambda: http_get(port, "/health/ready").status_code == 200)
        wait_until(lambda: "sendoff_workers 1.0" in http_get(port, "/metrics").text)
        selected = http_get(
            port, "/metrics?name[]=sendoff_workers&name%5B%5D=sendoff_store_up"
        ).text
        samples = [line for line in selected.splitlines() if not line.startswith("#")]
        assert samples == ["sendoff_store_up 1.0", "sendoff_workers 1.0"]
        assert http_get(port, "/other").status_code == 404

        server.stop()
        wait_until(lambda: "store does not answer" in http_get(port, "/health/ready").text)
        wait_until(
            lambda: get_sample_value(http_get(port, "/metrics").text, "sendoff_store_up") == 0
        )
        assert http_get(port, "/health/live").status_code == 200

        server.start()
        wait_until(lambda: http_get(port, "/health/ready").status_code == 200)
        project.run_python("-c", "import shop; shop.hold.enqueue()", check=True)
        wait_until((project.directory / "started").exists)
        worker.send_signal(signal.SIGTERM)
        wait_until(lambda: "stopping" in http_get(port, "/health/ready").text)
        assert http_get(port, "/health/ready").status_code == 503


def test_port_in_use_prints_one_error_line(project):
    project.write_file("shop.py", SHOP_SOURCE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = project.run_sendoff("worker", "shop", "--metrics-port", listener.getsockname()[1])
    assert result.returncode == 1
    assert re.fullmatch(r"sendoff: cannot listen .* another --metrics-port\n", result.stderr)


def test_registry_selects_every_metric_by_name(app, record_call):
    record_call.enqueue(1)
    app.drain()
    registry = CollectorRegistry()
    registry.register(app.collector())
    names = {sample.name for family in registry.collect() for sample in family.samples}
    assert {"sendoff_jobs", "sendoff_completions_total"} <= names
    for name in names:
        selected = registry.restricted_registry([name]).collect()
        assert {sample.name for family in selected for sample in family.samples} == {name}
