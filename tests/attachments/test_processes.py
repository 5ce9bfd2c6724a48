"""Attachments in subprocesses: use after a fork, and peak memory."""

import pytest

from tests.attachments.conftest import on_all_backends

SHOP = """
    import hashlib, sys
    import sendoff

    app = sendoff.App("memory://", files=sys.argv[1])
    digests = []

    @app.task(retry=sendoff.Retry(attempts=1))
    def digest() -> None:
        with sendoff.current().attachments["a"].open() as file:
            digests.append(hashlib.file_digest(file, "sha256"))

    def upload_and_read(content):
        digests.clear()
        digest.using(attachments={"a": content}).enqueue()
        app.drain()
        assert len(digests) == 1
"""


@pytest.fixture
def run_script(location, request):
    # Requested after `location`, so that it inherits the AWS_ variables.
    project = request.getfixturevalue("project")
    project.write_file("shop.py", SHOP)

    def run_script(source):
        process = project.run_python(project.write_file("script.py", source), location)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_script


@on_all_backends
def test_children_and_grandchildren_can_use_files_after_their_parent(run_script, list_stored_paths):
    source = """
        import os, signal, sys
        from shop import upload_and_read

        for generation in range(3):
            signal.alarm(60)
            upload_and_read(b"before")
            if child := generation < 2 and os.fork():
                assert os.waitpid(child, 0)[1] == 0
                upload_and_read(b"after")
                break
        print(generation)
    """
    assert (run_script(source).split(), list_stored_paths()) == (["2", "1", "0"], [])


@on_all_backends
def test_large_file_is_streamed_in_constant_memory(run_script):
    source = """
        import resource, sys
        from shop import upload_and_read

        def measure_peak(megabytes):
            upload_and_read(bytes([number]) * 2**20 for number in range(megabytes))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            return peak / (2**20 if sys.platform == "darwin" else 2**10)

        print(measure_peak(24), measure_peak(96))
    """
    smaller, larger = map(float, run_script(source).split())
    assert larger - smaller < (96 - 24) / 2
