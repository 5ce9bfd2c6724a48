"""The errors that code written for Celery gets."""

import re

import pytest

import sendoff
from sendoff.cli.loading import load_app
from sendoff.testing import Sandbox

pytestmark = pytest.mark.stores("memory")

registry = sendoff.TaskRegistry()


@pytest.fixture
def send(app):
    return app.task(lambda message: 7, name="send", keep=60, sensitive=["card"])


def test_celery_option_gets_its_equivalent(app, send):
    with pytest.raises(sendoff.ConfigurationError, match=r"'bind'.*sendoff\.current\(\)"):
        app.task(bind=True)
    with pytest.raises(sendoff.InvalidJob, match="'countdown', which is Celery's: pass delay="):
        send.using(countdown=60)
    with pytest.raises(sendoff.InvalidJob, match="`args` and `kwargs` are not options"):
        app.enqueue_by_name("send", kwargs={"message": "a"})


def test_celery_attribute_gets_its_equivalent(send):
    with pytest.raises(AttributeError, match=r"<task send> .*'delay'.*call enqueue"):
        send.delay("a")
    with pytest.raises(AttributeError, match="'Task' object has no attribute 'enqeue'"):
        send.enqeue("a")
    with pytest.raises(AttributeError, match=r"'get'.*call result\(\)"):
        send.enqueue("a").get()


def test_nested_tuple_is_located_unless_the_argument_is_sensitive(send):
    expected_text = "`message[1]['files'][0]` changes from tuple to list"
    with pytest.raises(sendoff.InvalidJob, match=re.escape(expected_text)):
        send.enqueue([{"files": []}, {"files": [("a.txt", "text")]}])
    with pytest.raises(sendoff.InvalidJob) as raised:
        send.enqueue({"card": {"4242": (1, 2)}})
    assert "4242" not in str(raised.value)


def test_result_in_a_sandbox_raises_instead_of_blocking(app, send):
    with Sandbox(app) as sandbox:
        handle = send.enqueue("a")
        with pytest.raises(sendoff.ResultTimeout, match=r"call sandbox\.run\(\)"):
            handle.result()
        sandbox.run()
        assert handle.result() == 7


def test_undecodable_job_is_not_logged_as_a_failed_attempt(app, caplog):
    app.enqueue_by_name("late", {"unknown": 1})
    app.task(lambda: None, name="late")
    app.drain()
    assert "job 1 (late) was not started, and runs again" in caplog.text


def test_registry_is_refused_as_the_target_of_a_command(monkeypatch):
    monkeypatch.syspath_prepend(".")
    with pytest.raises(sendoff.ConfigurationError, match="an App that includes this TaskRegistry"):
        load_app(f"{__name__}:registry")
