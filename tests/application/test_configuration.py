"""Settings that an App receives after its construction, and passwords that rotate."""

from contextlib import closing

import pytest

import sendoff
from sendoff.testing import Sandbox


@pytest.fixture
def unconfigured_app(tmp_path, monkeypatch):
    """An App with no URL, and with declarations that must not open its store."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SENDOFF_URL", raising=False)
    with closing(sendoff.App(name="shop")) as app:
        app.queue("default", capacity=5)
        app.cron("@daily", app.task(lambda: None, name="report").job())
        app.exchange("orders").subscribe("#", name="ship")(lambda body: None)
        assert "sendoff.db" in repr(app)
        yield app


def test_configure_selects_the_store_of_earlier_declarations(unconfigured_app, url, tmp_path):
    unconfigured_app.configure(url=url)
    unconfigured_app.enqueue_by_name("report")
    assert [(queue.ready, queue.capacity) for queue in unconfigured_app.status()] == [(1, 5)]
    assert not (tmp_path / "sendoff.db").exists()


def test_url_variable_is_read_at_first_use(unconfigured_app, tmp_path, monkeypatch):
    monkeypatch.setenv("SENDOFF_URL", "sqlite:///late.db")
    unconfigured_app.enqueue_by_name("report")
    monkeypatch.setenv("SENDOFF_URL", "sqlite:///later.db")
    assert len(unconfigured_app.jobs()) == 1
    assert [path.name for path in tmp_path.glob("*.db")] == ["late.db"]


def test_change_of_directory_before_first_use_keeps_the_file(
    unconfigured_app, tmp_path, monkeypatch
):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    unconfigured_app.enqueue_by_name("report")
    assert (tmp_path / "sendoff.db").exists()


@pytest.mark.parametrize(
    "settings", [{"url": "sqlite:///other.db"}, {"files": "files"}, {"password_provider": str}]
)
def test_change_after_first_use_is_refused(unconfigured_app, settings):
    unconfigured_app.configure(url="memory://")
    unconfigured_app.enqueue_by_name("report")
    unconfigured_app.configure(url="memory://")
    with pytest.raises(sendoff.ConfigurationError, match="has used its store already"):
        unconfigured_app.configure(**settings)
    assert len(unconfigured_app.jobs()) == 1


def test_sandbox_does_not_count_as_a_use(unconfigured_app, tmp_path):
    with Sandbox(unconfigured_app) as sandbox:
        unconfigured_app.configure(url="sqlite:///shop.db")
        unconfigured_app.enqueue_by_name("report")
        assert sandbox.run() == 1
    assert list(tmp_path.iterdir()) == []


def test_late_bus_and_files_apply_to_earlier_exchanges(unconfigured_app, tmp_path):
    orders = unconfigured_app.exchange("orders")
    unconfigured_app.configure(bus="amqp://localhost")
    unconfigured_app.configure(url="memory://", files=tmp_path / "files")
    orders.using(attachments={"invoice": b"%PDF"}).publish("order.new", 7)
    assert [job.queue for job in unconfigured_app.jobs()] == ["sendoff:outbox:shop"]


def test_late_bus_is_refused_once_a_message_is_built(unconfigured_app):
    unconfigured_app.cron("@daily", unconfigured_app.exchange("orders").message("order.due", 7))
    with pytest.raises(sendoff.ConfigurationError, match="configure the bus first"):
        unconfigured_app.configure(bus="amqp://localhost")


def test_password_provider_is_ignored_without_postgresql():
    app = sendoff.App("memory://", password_provider=lambda: 1 / 0)
    assert app.status() == []
    with pytest.raises(sendoff.ConfigurationError, match="not callable") as raised:
        sendoff.App("memory://", password_provider="hunter2")
    assert "hunter2" not in str(raised.value)
