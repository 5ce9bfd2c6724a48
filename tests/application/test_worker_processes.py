"""`sendoff worker` with an App factory, process limits and dedicated processes."""

import signal
from collections import Counter
from contextlib import closing

import pytest

import sendoff
from sendoff.runtime.resources import count_usable_cpus
from sendoff.worker.dedicated import list_dedicated_queues
from tests.support.waiting import wait_until

SHOP = """
import asyncio
import os
import time
from pathlib import Path

import sendoff

registry = sendoff.TaskRegistry()
leaked = []


def write_event(kind, label=""):
    with open("events", "a") as file:
        file.write(f"{kind} {label} {os.getpid()}\\n")


def run_job(label):
    assert sendoff.current().attempt == 1
    write_event("start", label)
    while label.startswith("held") and not Path("release").exists():
        time.sleep(0.01)
    write_event("end", label)


@registry.worker_lifespan
async def record_lifespan():
    if Path("refuse").exists():
        raise ConnectionError("refused")
    write_event("opened")
    yield
    write_event("closed")


registry.task(run_job, name="work")
registry.task(run_job, name="other", queue="other")


@registry.task(name="leak")
def leak(label):
    leaked.append(b"x" * 300_000_000)
    run_job(label)


def create_app():
    app = sendoff.App()
    app.include_registry(registry)
    return app
"""

DEDICATED_TASKS = """
@registry.task(name="render", dedicated_process=True)
def render(label):
    run_job(label)
    if label == "parent":
        registry_task.enqueue("child")


registry_task = registry.task(lambda label: render.enqueue("grandchild"), name="enqueue_render")
"""


class Shop:
    def __init__(self, project, url):
        self.project = project
        self.app = sendoff.App(url)
        project.use_store(url)
        project.write_file("shop.py", SHOP)

    def close(self):
        self.app.close()

    def enqueue(self, task, *labels, **options):
        for label in labels:
            self.app.enqueue_by_name(task, {"label": str(label)}, **options)

    def start_worker(self, *options):
        return self.project.start_sendoff("worker", "--factory", "shop:create_app", *options)

    def drain(self, *options):
        worker = self.start_worker("--drain", *options)
        assert worker.wait() == 0
        return worker.output

    def list_events(self, kind):
        """Return the label and the pid of each event of `kind`."""
        rows = [line.split(" ") for line in self.project.read_lines("events")]
        return [(label, int(pid)) for event_kind, label, pid in rows if event_kind == kind]

    def get_pids(self, kind):
        return dict(self.list_events(kind))

    def assert_each_job_ran_once(self, labels):
        for kind in ("start", "end"):
            assert sorted(label for label, _ in self.list_events(kind)) == sorted(map(str, labels))
        assert self.app.jobs() == []


@pytest.fixture
def shop(project, url):
    with closing(Shop(project, url)) as shop:
        yield shop


on_sqlite = pytest.mark.stores("sqlite")


@pytest.mark.stores("sqlite", "postgres")
def test_process_is_replaced_at_its_job_count_and_keys_keep_their_order(shop):
    shop.enqueue("work", *range(6), order_key="a")
    shop.enqueue("other", *range(6, 12), queue="other")
    output = shop.drain("--max-jobs-per-process", 5)
    shop.assert_each_job_ran_once(range(12))
    assert max(Counter(shop.get_pids("end").values()).values()) <= 5
    assert [label for label in shop.get_pids("end") if int(label) < 6] == list("012345")
    assert "it has reached --max-jobs-per-process 5" in output
    assert sorted(shop.list_events("closed")) == sorted(shop.list_events("opened"))


@on_sqlite
def test_process_is_replaced_for_its_memory_while_its_running_job_continues(shop):
    shop.project.environment |= {"SENDOFF_MAX_MEMORY": "250MiB", "SENDOFF_GRACE": "0s"}
    shop.enqueue("work", "held")
    shop.enqueue("leak", "leak")
    worker = shop.start_worker()
    wait_until(lambda: len(shop.list_events("opened")) == 2)
    shop.enqueue("work", "later")
    wait_until(lambda: "later" in shop.get_pids("end"))
    shop.project.write_file("release", "")
    wait_until(lambda: shop.list_events("closed") and not shop.app.jobs())
    shop.assert_each_job_ran_once(["held", "leak", "later"])
    pids = shop.get_pids("end")
    assert pids["held"] == pids["leak"] != pids["later"]
    assert "over --max-memory 250 MiB" in worker.output


@on_sqlite
def test_long_jobs_neither_stall_the_queue_nor_multiply_processes(shop):
    shorten_timeout = "import sendoff.worker.process_limits\n"
    shorten_timeout += "sendoff.worker.process_limits.REPLACEMENT_TIMEOUT = 0.5"
    shop.project.write_file("shop.py", SHOP + shorten_timeout)
    labels = [f"held-{index}" for index in range(5)]
    shop.enqueue("work", *labels)
    worker = shop.start_worker("--max-jobs-per-process", 1, "--drain")
    wait_until(lambda: len(shop.list_events("start")) == len(labels))
    assert len(set(shop.get_pids("start").values())) <= 3
    shop.project.write_file("release", "")
    assert worker.wait() == 0
    shop.assert_each_job_ran_once(labels)
    assert "keeps claiming jobs beyond its limit" in worker.output


@pytest.mark.stores("memory")
def test_invalid_uses_of_dedicated_process_are_refused(app):
    async def render() -> None: ...

    with pytest.raises(sendoff.ConfigurationError, match="define it with `def`"):
        app.task(render, dedicated_process=True)
    app.task(render)
    app.task(lambda: None, name="dedicated", dedicated_process=True)
    app.queue("default", concurrency=1)
    with pytest.raises(sendoff.ConfigurationError, match="a queue of their own"):
        list_dedicated_queues(app._state.build_worker_config(None, 0, drain=True))


@on_sqlite
def test_dedicated_jobs_run_in_parallel_with_a_process_each(shop):
    shop.project.write_file("shop.py", SHOP + DEDICATED_TASKS)
    labels = ["held-1", "held-2", "held-3"]
    shop.enqueue("render", *labels)
    worker = shop.start_worker("--dedicated-processes", 2)
    wait_until(lambda: len(shop.list_events("start")) == 2)
    shop.enqueue("work", "ordinary")
    wait_until(lambda: "ordinary" in shop.get_pids("end"))
    assert len(set(shop.get_pids("start").values())) == len(shop.list_events("start")) == 3
    shop.project.write_file("release", "")
    wait_until(lambda: not shop.app.jobs())
    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 0
    shop.assert_each_job_ran_once([*labels, "ordinary"])
    assert len(shop.list_events("closed")) == 3


@on_sqlite
def test_drain_follows_jobs_between_dedicated_and_ordinary_processes(shop):
    shop.project.write_file("shop.py", SHOP + DEDICATED_TASKS)
    shop.enqueue("render", "parent")
    shop.drain("--dedicated-processes", 1)
    shop.assert_each_job_ran_once(["parent", "grandchild"])


@on_sqlite
def test_drain_with_dedicated_tasks_ends_although_a_job_snoozes(shop):
    task = """
@registry.task(name="poll")
def poll(label):
    write_event("start", label)
    raise sendoff.Snooze(3600)


@registry.worker_lifespan
def make_snoozed_job_due():
    sendoff.App().run_now(all=True)
    yield
"""
    shop.project.write_file("shop.py", SHOP + DEDICATED_TASKS + task)
    shop.enqueue("poll", "snoozed")
    shop.drain("--dedicated-processes", 1)
    assert len(shop.list_events("start")) >= 2


@on_sqlite
def test_worker_reads_its_options_from_variables_and_logs_what_it_serves(shop):
    shop.app.queue("default", rate="10/s", capacity=100)
    shop.enqueue("work", "served")
    shop.enqueue("other", "not-served", queue="other")
    shop.project.write_file("shop.py", SHOP + 'registry.queue("default", capacity=100)')
    shop.project.environment |= {
        "SENDOFF_APP": "shop:create_app",
        "SENDOFF_FACTORY": "true",
        "SENDOFF_DRAIN": "1",
        "SENDOFF_QUEUES": "default,tenant.*",
        "SENDOFF_GRACE": "2m",
        "SENDOFF_LOG_LEVEL": "INFO",
        "SENDOFF_MAX_CONCURRENCY": "9",
    }
    result = shop.project.run_sendoff("worker", "--max-concurrency", 3)
    assert list(shop.get_pids("end")) == ["served"], result.stderr
    messages = [line.partition(" sendoff: ")[2] for line in result.stderr.splitlines()]
    assert messages[1:5] == [
        'queue "default": concurrency=20, capacity=100, rate=10/s; tasks: leak, work',
        "each process runs up to 3 sync handlers",
        "options: --processes 1 --grace 120s",
        "queue \"default\" has the stored limit rate='10/s', which this App does not declare and "
        'which still applies: declare it, or remove it with app.queue("default", rate=None)',
    ]


@on_sqlite
@pytest.mark.parametrize(
    ("statement", "expected_text"),
    [
        ('logging.info("imported")', '"message": "handled"'),
        ('logging.basicConfig(format="own %(message)s")', "own handled"),
    ],
)
def test_log_options_apply_unless_the_application_configures_logging(
    shop, statement, expected_text
):
    task = 'registry.task(lambda label: logging.warning(label), name="log")'
    shop.project.write_file("shop.py", f"{SHOP}import logging\n{statement}\n{task}")
    shop.enqueue("log", "handled")
    assert expected_text in shop.drain("--log-format", "json")


@on_sqlite
def test_worker_exits_with_the_traceback_of_a_lifespan_that_fails_to_start(shop):
    shop.project.write_file("refuse", "")
    worker = shop.start_worker()
    assert worker.wait() == 1
    assert "in record_lifespan" in worker.output
    assert "sendoff: a worker_lifespan failed to start: ConnectionError: refused" in worker.output


@pytest.mark.parametrize(
    ("content", "expected"), [("50000 100000\n", 1), ("max 100000\n", 8), ("250000 100000\n", 3)]
)
def test_cpu_count_respects_the_limit_of_a_container(tmp_path, monkeypatch, content, expected):
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    (tmp_path / "cpu.max").write_text(content)
    assert count_usable_cpus(tmp_path / "cpu.max") == expected
