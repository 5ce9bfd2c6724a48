"""What can be attached, and what a handler reads."""

import array
import asyncio
import hashlib
import io
import random

import pytest

import sendoff
from sendoff.attachments.s3 import PART_BYTES
from tests.attachments.conftest import on_all_backends

pytestmark = pytest.mark.stores("memory")
LARGE = random.Random(0).randbytes(PART_BYTES + 12_345)


class Upload(io.BytesIO):
    """Like a file uploaded to Django, which has `open` although it is open."""

    def open(self):
        return self


def yield_reused_buffer():
    buffer = bytearray(b"one")
    yield buffer
    buffer[:] = b"two"
    yield buffer


@on_all_backends
def test_every_kind_of_content_is_delivered(app, read_attachments, calls, tmp_path):
    (path := tmp_path / "original").write_bytes(LARGE)
    (partly_read := io.BytesIO(b"skip rest")).read(5)
    cases = {
        "empty": (b"", b""),
        "path": (path, LARGE),
        "array": (array.array("H", [0x6161, 0x6262]), b"aabb"),
        "strided": (memoryview(b"abcdef")[::2], b"ace"),
        "stream": (partly_read, b"rest"),
        "upload": (Upload(b"posted"), b"posted"),
        "list": ([b"a", b"", b"b"], b"ab"),
        "refilled": (yield_reused_buffer(), b"onetwo"),
        "../../naïve name.txt": (b"text", b"text"),
    }
    read_attachments.using(
        attachments={name: content for name, (content, _) in cases.items()}
    ).enqueue()
    path.unlink()
    app.drain()
    assert calls == [{name: expected for name, (_, expected) in cases.items()}]


@on_all_backends
def test_file_can_be_read_in_any_order(app, calls):
    @app.task
    def seek_and_read() -> None:
        with sendoff.current().attachments["a"].open() as file:
            for offset, whence in (-4, 2), (3_000_000, 0), (-2_000_000, 1), (50, 2), (0, 0):
                calls.append((file.seek(offset, whence), file.read(8)))
            calls.append(file.read() == LARGE[8:])

    seek_and_read.using(attachments={"a": LARGE}).enqueue()
    app.drain()
    positions = [len(LARGE) - 4, 3_000_000, 1_000_008, len(LARGE) + 50, 0]
    assert calls == [*((start, LARGE[start : start + 8]) for start in positions), True]


@on_all_backends
def test_async_code_attaches_and_reads(app, calls):
    @app.task
    async def read() -> None:
        attachment = sendoff.current().attachments["a"]
        calls.extend([await attachment.aread(), [chunk async for chunk in attachment.achunks()]])

    async def main():
        await read.using(attachments={"a": LARGE[:1_500_000]}).aenqueue()
        await app.adrain()

    asyncio.run(main())
    whole, chunks = calls
    assert whole == b"".join(chunks) == LARGE[:1_500_000]
    assert len(chunks) == 2


def test_nothing_is_fetched_until_it_is_read(app, files, list_stored_paths, calls):
    @app.task
    def read_metadata() -> None:
        attachment = sendoff.current().attachments["a"]
        calls.extend([attachment.name, attachment.size, attachment.sha256])

    read_metadata.using(attachments={"a": b"content"}).enqueue()
    files.delete(list_stored_paths())
    app.drain()
    assert calls == ["a", 7, hashlib.sha256(b"content").hexdigest()]


def test_handler_forwards_its_attachments(app, read_attachments, calls, list_stored_paths):
    @app.task
    def forward() -> None:
        read_attachments.using(attachments=sendoff.current().attachments).enqueue()

    forward.using(attachments={"a": b"content"}).enqueue()
    app.drain()
    assert (calls, list_stored_paths()) == ([{"a": b"content"}], [])


@pytest.mark.parametrize(
    ("attachments", "expected_error"),
    [
        ({"a": "text"}, "is a str"),
        ({"a": io.StringIO()}, "is a StringIO"),
        ({"a": None}, "is a NoneType"),
        ({"": b""}, "attachment's name"),
        ({7: b""}, "attachment's name"),
        ([b"content"], "names to contents"),
        (dict.fromkeys(map(str, range(101)), b""), "up to 100"),
    ],
)
def test_invalid_attachments_are_rejected(read_attachments, attachments, expected_error):
    with pytest.raises(sendoff.InvalidJob, match=expected_error):
        read_attachments.using(attachments=attachments)


def yield_then_raise():
    yield LARGE
    raise LookupError("source failed")


@on_all_backends
def test_failed_upload_leaves_no_job_and_no_file(
    app, read_attachments, list_stored_paths, tmp_path
):
    for content, error, expected_error in [
        (tmp_path / "missing", sendoff.AttachmentError, "No such file.*missing"),
        (["text"], sendoff.AttachmentError, "'bad' yielded a str"),
        (yield_then_raise(), LookupError, "source failed"),
    ]:
        with pytest.raises(error, match=expected_error):
            read_attachments.using(attachments={"good": b"content", "bad": content}).enqueue()
        assert (app.jobs(), list_stored_paths()) == ([], [])


@pytest.mark.parametrize("stream", [io.BytesIO, Upload, lambda content: iter([content])])
def test_stream_is_not_attached_twice(read_attachments, stream):
    task = read_attachments.using(attachments={"a": stream(b"content")})
    task.enqueue()
    with pytest.raises(sendoff.AttachmentError, match="earlier enqueue"):
        task.using(priority=1).enqueue()


def test_schedule_cannot_have_attachments(app, task_with_attachment):
    with pytest.raises(sendoff.ConfigurationError, match="no attachments"):
        app.cron("* * * * *", task_with_attachment.job())
