"""Tests use a local directory, unless they are marked `on_all_backends` or `on_s3`."""

import os
from contextlib import closing
from http.client import HTTPConnection
from uuid import uuid4

import pytest

import sendoff
from harness.ports import LOOPBACK
from sendoff.attachments.storage import FileStore

on_all_backends = pytest.mark.parametrize("file_backend", ["local", "s3"])
on_s3 = pytest.mark.parametrize("file_backend", ["s3"])


@pytest.fixture(scope="session")
def s3_port():
    """A throwaway S3-compatible server on loopback."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(LOOPBACK, port=0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def file_backend():
    return "local"


@pytest.fixture
def location(file_backend, tmp_path, request, monkeypatch):
    if file_backend == "local":
        return tmp_path / "files"
    port, bucket = request.getfixturevalue("s3_port"), uuid4().hex
    # With an endpoint and keys, the client asks no other host for either.
    environment = {
        "AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "eu-west-1",
        "AWS_ACCESS_KEY_ID": "dummy-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "NO_PROXY": LOOPBACK,
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with closing(HTTPConnection(LOOPBACK, port)) as connection:
        connection.request("PUT", f"/{bucket}")
        assert connection.getresponse().status == 200
    return f"s3://{bucket}/some/prefix"


@pytest.fixture
def app(url, location):
    with closing(sendoff.App(url, files=location)) as app:
        yield app


@pytest.fixture
def files(location):
    return FileStore(location)


@pytest.fixture
def list_stored_paths(files):
    """A function that returns the paths of all stored files."""
    return lambda: sorted(
        path for prefix in ("jobs", "bus") for page in files.list(prefix) for path in page
    )


@pytest.fixture
def calls():
    return []


@pytest.fixture
def read_attachments(app, calls):
    """A task that adds its attachments' contents to `calls`, and has one attempt."""

    @app.task(name="collect", retry=sendoff.Retry(attempts=1))
    def read_attachments(fail: bool = False) -> None:
        calls.append({name: file.read() for name, file in sendoff.current().attachments.items()})
        if fail:
            raise ValueError("requested failure")

    return read_attachments


@pytest.fixture
def task_with_attachment(read_attachments):
    return read_attachments.using(attachments={"a": b"content"})
