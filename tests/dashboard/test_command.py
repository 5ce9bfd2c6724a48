import re
import signal

import httpx
import pytest

from sendoff import ConfigurationError
from sendoff.cli.dashboard import dashboard
from tests.dashboard.fixtures import BEARER, SECRET, create_failing_task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.stores("sqlite")


@pytest.fixture
def start(project, app, url):
    project.environment.pop("SENDOFF_DASHBOARD_TOKEN", None)

    def start(*options):
        create_failing_task(app).enqueue("x")
        program = project.start_sendoff("dashboard", "--url", url, "--port", "0", *options)
        return program, wait_until(lambda: re.search(r"http\S+", program.output))[0]

    return start


@pytest.fixture
def visitor():
    with httpx.Client(follow_redirects=True, timeout=60) as client:
        yield client


def test_printed_link_opens_it_and_ctrl_c_ends_it_quietly(start, visitor):
    program, link = start()
    assert link.startswith("http://127.0.0.1:")
    assert visitor.get(link.partition("?")[0]).status_code == 401
    assert "1 queue" in visitor.get(link).text
    program.send_signal(signal.SIGINT)
    assert program.wait(30) == 0
    assert program.output == f"The dashboard is at {link}\n"


def test_lasting_token_is_not_printed_and_options_apply(start, visitor, project):
    project.environment["SENDOFF_DASHBOARD_TOKEN"] = SECRET
    program, link = start("--read-only", "--allow-host", "ops.example")
    path, headers = link.partition("?")[0], BEARER | {"Host": "ops.example"}
    assert visitor.get(path, headers=headers).status_code == 200
    assert visitor.post(f"{path}cancel?id=1", headers=headers).status_code == 403
    assert SECRET not in program.output


def test_mistakes_are_refused_with_the_remedy(app, url, server):
    app.status()
    taken = httpx.URL(server.address).port
    for options, remedy in (
        ({"port": taken}, "give another --port"),
        ({"port": 70_000}, "from 0 to 65,535"),
        ({"host": "0.0.0.0", "port": 70_000, "no_token": True}, "keep the token"),
    ):
        with pytest.raises(ConfigurationError, match=remedy):
            dashboard(url=url, **options)


def test_missing_extra_is_one_line(project, url):
    script = "import sys; sys.modules['litestar'] = None; from sendoff.cli.main import main; main()"
    result = project.run_python("-c", script, "dashboard", "--url", url)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert '"sendoff[dashboard]"' in result.stderr
