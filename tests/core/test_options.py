"""An invalid option or definition raises immediately, with its name and a remedy."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import sendoff
from sendoff import ConfigurationError, InvalidJob, Retry

pytestmark = pytest.mark.stores("memory")


def greet(name: str = "Ada") -> str:
    """Says hello."""
    return f"hello {name}"


def test_task_is_named_after_its_function_and_can_still_be_called(app):
    async def agreet():
        return "hello"

    task = app.task(greet)
    assert (task.name, task.__doc__) == (f"{__name__}.greet", "Says hello.")
    assert (task("Bob"), asyncio.run(app.task(agreet)())) == ("hello Bob", "hello")
    with pytest.raises(InvalidJob, match=r"add \.enqueue"):
        task.using(delay=60)("Bob")
    assert app.jobs() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dealy": 1}, "did you mean 'delay'"),
        ({"delay": "5m"}, "delay='5m': pass seconds or a timedelta"),
        ({"delay": float("nan")}, "delay=nan"),
        ({"delay": timedelta.max}, "100 years"),
        ({"delay": 1, "at": datetime(2030, 1, 1, tzinfo=UTC)}, "only one"),
        ({"at": datetime.fromisoformat("2030-01-01")}, "time zone"),
        ({"expires": datetime.fromisoformat("2030-01-01")}, "time zone"),
        ({"delay": 60, "expires": 10}, "expire before it is due"),
        ({"priority": 2**31}, "priority=2147483648"),
        ({"priority": "high"}, "an integer"),
        ({"queue": ""}, "not empty"),
        ({"queue": "a\nb"}, "printable"),
        ({"queue": "é" * 128}, "256 bytes"),
        ({"order_key": 7}, "order_key=7"),
        ({"idempotency_key": "a\0"}, "NUL"),
        ({"headers": {"a": [1]}}, "headers map strings"),
        ({"headers": {"a": float("nan")}}, "finite"),
        ({"block_for": None}, "block_for=None"),
    ],
)
def test_invalid_job_option_is_refused(app, options, message):
    with pytest.raises(InvalidJob, match=message):
        app.task(greet).using(**options)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda app: app.task(retries=3), "did you mean 'retry'"),
        (lambda app: app.task(greet, retry=3), r"sendoff.Retry\(attempts="),
        (lambda app: app.task(greet, timeout=0), "more than 0 s"),
        (lambda app: app.task(greet, keep=True), "keep=True"),
        (lambda app: app.task("mail"), "pass options by name"),
        (lambda app: app.task(lambda: None), "pass name="),
        (lambda app: app.task(lambda: (yield), name="steps"), "yields"),
        (lambda app: [app.task(greet), app.task(greet)], "two tasks are named"),
        (lambda app: app.worker(queues=[]).__enter__(), "queues is empty"),
        (lambda app: Retry(attempts=0), "attempts=0"),
        (lambda app: Retry(base=-1), "base=-1"),
        (lambda app: Retry(when=OSError), "isinstance"),
    ],
)
def test_invalid_definition_is_refused(app, define, message):
    with pytest.raises(ConfigurationError, match=message):
        define(app)


def test_enqueue_many_takes_only_its_own_apps_jobs(app):
    task, other_app_task = app.task(greet), sendoff.App("memory://").task(greet)
    for invalid, message in [(other_app_task.job(), "another App"), (task("Ada"), r"task\.job")]:
        with pytest.raises(InvalidJob, match=message):
            app.enqueue_many([task.job(), invalid])
    assert app.jobs() == []


@pytest.mark.parametrize(
    "invalid",
    ["jobs.db", "sqlite://jobs.db", "sqlite:///:memory:", "mysql://ada:secret@127.0.0.1/shop"],
)
def test_invalid_url_error_shows_an_example_and_hides_the_password(invalid):
    with pytest.raises(ConfigurationError, match="sqlite:///") as raised:
        sendoff.App(invalid)
    assert "secret" not in str(raised.value)


def test_url_argument_overrides_environment_which_overrides_default_file(tmp_path, monkeypatch):
    def list_files_after_use(*url):
        app = sendoff.App(*url)
        app.status()
        app.close()
        return sorted(path.stem for path in tmp_path.glob("*.db"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SENDOFF_URL", "sqlite:///environment.db")
    assert list_files_after_use("sqlite:///argument.db") == ["argument"]
    assert list_files_after_use() == ["argument", "environment"]
    monkeypatch.delenv("SENDOFF_URL")
    assert list_files_after_use() == ["argument", "environment", "sendoff"]


def test_every_error_derives_from_one_base():
    exported = [getattr(sendoff, name) for name in sendoff.__all__]
    errors = [
        member for member in exported if isinstance(member, type) and issubclass(member, Exception)
    ]
    assert sendoff.QueueFull in errors
    assert all(issubclass(error, sendoff.Error) for error in errors)
