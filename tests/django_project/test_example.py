"""The Django shop example under gunicorn, with a real worker and a real SMTP server."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest

import sendoff
from harness.ports import LOOPBACK, find_free_port
from harness.smtp import PERMANENT, TEMPORARY, SmtpServer
from tests.docs.pages import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite", "postgres")

# The master uses the database before it forks, as an application that enqueues at start-up does.
PRELOADED = """
from django.db import connections
from shop.wsgi import application
from sendoff.contrib.django import app
app.status()
connections.close_all()
"""


class Shop:
    def __init__(self, project, smtp):
        self._project = project
        self.smtp = smtp

    def manage(self, *arguments):
        process = self._project.run_python("manage.py", *arguments)
        assert process.returncode == 0, process.stderr

    def start_server(self, workers):
        self._port = find_free_port()
        options = [f"--bind={LOOPBACK}:{self._port}", "--preload", f"--workers={workers}"]
        server = self._project.start_python(
            "-m", "gunicorn", "--no-control-socket", *options, "preloaded"
        )
        wait_until(lambda: server.output.count("Booting worker") == workers, 60)
        return server

    def sign_up(self, email):
        with closing(HTTPConnection(LOOPBACK, self._port, timeout=60)) as client:
            form = {"Content-Type": "application/x-www-form-urlencoded"}
            client.request("POST", "/signup", urlencode({"email": email}), form)
            response = client.getresponse()
            return response.status, response.getheader("Retry-After")


@pytest.fixture
def url(url, store, project):
    return f"sqlite:///{project.directory}/shop.db" if store == "sqlite" else url


@pytest.fixture
def shop(project, url):
    ignored_files = shutil.ignore_patterns("shop.db*")
    shutil.copytree(
        ROOT / "examples/django_shop", project.directory, dirs_exist_ok=True, ignore=ignored_files
    )
    project.write_file("preloaded.py", PRELOADED)
    environment, parts = project.environment, urlsplit(url)
    environment.pop("PGDATABASE", None)
    if parts.port:
        environment.update(PGHOST=parts.hostname, PGPORT=str(parts.port))
        environment.update(PGUSER=parts.username, PGDATABASE=parts.path[1:])
    with SmtpServer() as smtp:
        environment.update(SMTP_HOST=smtp.host, SMTP_PORT=str(smtp.port), MAIL_CAPACITY="20")
        shop = Shop(project, smtp)
        shop.manage("migrate")
        yield shop


@pytest.fixture
def plain_app(url):
    with closing(sendoff.App(url)) as app:
        yield app


def test_email_outlives_the_server_and_smtp_errors_are_retried_or_dead_lettered(
    shop, project, plain_app
):
    shop.smtp.reject_recipient("busy@example.com", TEMPORARY)
    shop.smtp.reject_recipient("nobody@example.com", PERMANENT)
    server = shop.start_server(workers=1)
    statuses = [shop.sign_up(f"{name}@example.com")[0] for name in ("busy", "nobody", "ada")]
    server.signal_group(signal.SIGKILL)
    assert (statuses, server.wait(), shop.smtp.attempts) == ([201] * 3, -signal.SIGKILL, {})

    project.start_python("manage.py", "sendoff", "worker")
    wait_until(lambda: [job.state for job in plain_app.jobs()] == ["done", "dead", "done"], 60)
    assert sorted(message["To"] for message in shop.smtp.messages) == [
        "ada@example.com",
        "busy@example.com",
    ]
    assert sorted(shop.smtp.attempts.values()) == [1, 1, 2]
    assert "550" in plain_app.jobs(state="dead")[0].failures[0].error


def test_preloaded_workers_fill_the_queue_exactly_and_then_return_429(shop, plain_app):
    shop.start_server(workers=3)
    emails = [f"customer{number}@example.com" for number in range(30)]
    with ThreadPoolExecutor(6) as clients:
        responses = dict(zip(emails, clients.map(shop.sign_up, emails), strict=True))
    rejected = [email for email, (status, _) in responses.items() if status != 201]
    assert (len(rejected), len(plain_app.jobs())) == (10, 20)
    assert all(responses[email][0] == 429 and int(responses[email][1]) >= 1 for email in rejected)
    plain_app.cancel(all=True)
    assert shop.sign_up(rejected[0])[0] == 201, "the refused customer must have been rolled back"


@pytest.mark.stores("sqlite")
def test_examples_own_tests_pass(shop):
    shop.manage("test")
