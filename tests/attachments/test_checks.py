"""A handler gets the file that was attached, from the configured file store, or an error."""

import json
import sys
from contextlib import closing

import msgspec
import pytest

import sendoff
from sendoff.attachments.storage import CHUNK_BYTES
from sendoff.core.attachment_reference import AttachmentReference
from tests.attachments.conftest import on_all_backends, on_s3

pytestmark = pytest.mark.stores("memory")
HEX = "0" * 32


def get_last_error(app):
    [job] = app.jobs(state="dead")
    return job.failures[-1].error.splitlines()[0]


@on_all_backends
@pytest.mark.parametrize(
    ("replacement", "expected_error"),
    [(b"CONTENT", "the checksum"), (b"conten", "the size"), (None, "cannot read jobs/")],
)
def test_changed_file_fails_the_job_until_it_is_restored(
    app, task_with_attachment, files, list_stored_paths, calls, replacement, expected_error
):
    task_with_attachment.enqueue()
    files.delete([path := list_stored_paths()[0]])
    if replacement:
        files.upload(path, [replacement])
    app.drain()
    assert "AttachmentError" in get_last_error(app)
    assert expected_error in get_last_error(app)
    assert calls == []

    files.delete([path])
    files.upload(path, [b"content"])
    app.retry()
    app.drain()
    assert calls == [{"a": b"content"}]


def test_file_that_is_truncated_while_it_is_read_is_an_error(app, location, list_stored_paths):
    @app.task(retry=sendoff.Retry(attempts=1))
    def read() -> None:
        with sendoff.current().attachments["a"].open() as file:
            (location / list_stored_paths()[0]).write_bytes(b"short")
            file.read()

    read.using(attachments={"a": bytes(2 * CHUNK_BYTES)}).enqueue()
    app.drain()
    assert "the size" in get_last_error(app)


@pytest.mark.parametrize(
    "path",
    [
        "../outside",
        f"/jobs/a/{HEX}/0",
        f"jobs/../{HEX}/0",
        f"jobs/a/{HEX}/0/../../../../outside",
        f"jobs/%2e%2e/{HEX}/0",
        f"jobs/a\\..\\../{HEX}/0",
        f"jobs/a/{HEX}/0\n",
        f"other/a/{HEX}/0",
        f"s3://other/jobs/a/{HEX}/0",
    ],
)
def test_reference_with_an_invalid_path_does_not_decode(path):
    with pytest.raises(msgspec.ValidationError, match="path must be like"):
        msgspec.json.decode(
            json.dumps({"path": path, "size": 0, "sha256": ""}), type=AttachmentReference
        )


@pytest.mark.parametrize("linked", ["file", "directory"])
def test_link_out_of_the_directory_is_neither_read_nor_deleted_through(
    app, task_with_attachment, location, list_stored_paths, calls, tmp_path, linked
):
    task_with_attachment.enqueue()
    file = location / list_stored_paths()[0]
    link = file if linked == "file" else file.parent
    link.symlink_to(outside := link.rename(tmp_path / "outside"))
    app.drain()
    assert "symbolic link to a target outside" in get_last_error(app)
    assert calls == []

    app.purge(all=True)
    app.drain()
    app.purge_files(older_than=0)
    assert (outside if linked == "file" else outside / "0").read_bytes() == b"content"


@pytest.mark.stores("sqlite")
def test_app_without_files_names_the_missing_option(app, url, task_with_attachment):
    task_with_attachment.enqueue()
    with closing(sendoff.App(url)) as app_without_files:

        @app_without_files.task(name="collect", retry=sendoff.Retry(attempts=1))
        def read_attachments() -> None:
            sendoff.current().attachments["a"].read()

        app_without_files.drain()
        assert "has no files=" in get_last_error(app)
        with pytest.raises(sendoff.InvalidJob, match="require a file store"):
            read_attachments.using(attachments={"a": b""})
        with pytest.raises(sendoff.ConfigurationError, match="has no files="):
            app_without_files.purge_files(0)


@pytest.mark.parametrize(
    "files",
    ["", 7, "s3://", "s3://id:secret@bucket", "s3://bucket?key=secret", "ftp://[", "file://a/b"],
)
def test_invalid_location_is_rejected_without_being_quoted(files):
    with pytest.raises(sendoff.ConfigurationError, match="must be a directory") as raised:
        sendoff.App("memory://", files=files)
    assert "secret" not in str(raised.value)


def test_only_s3_needs_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "boto3", None)
    assert sendoff.App("memory://", files=tmp_path.as_uri()).purge_files(0) == 0
    with pytest.raises(sendoff.ConfigurationError, match=r"sendoff\[files\]"):
        sendoff.App("memory://", files="s3://bucket")


@on_s3
@pytest.mark.usefixtures("location")
def test_missing_bucket_fails_the_enqueue_in_one_line_without_the_secret():
    app = sendoff.App("memory://", files="s3://missing")
    with pytest.raises(sendoff.AttachmentError, match=r"in s3://missing: .*404") as raised:
        app.exchange("orders").using(attachments={"a": b"content"}).publish("key", 1)
    assert "dummy-secret" not in str(raised.value)
    assert "\n" not in str(raised.value)
    assert app.jobs() == []


@on_s3
def test_endpoint_without_tls_requires_aws_allow_http(task_with_attachment, monkeypatch):
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with pytest.raises(sendoff.AttachmentError, match="set AWS_ALLOW_HTTP=true"):
        task_with_attachment.enqueue()
