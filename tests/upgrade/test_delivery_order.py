"""A key's new deliveries wait for those that release 0.1 left pending."""

import pytest

SOURCE = """
    import sendoff

    app = sendoff.App(name="archive")
    documents = app.exchange("documents").using(order_key="doc:7")
    app.queue("created", capacity=1)

    @documents.subscribe("created", name="created")
    def handle_created(number: int) -> None:
        print(number)

    @documents.subscribe("changed", name="changed")
    def handle_changed(number: int) -> None:
        print(number)
"""


@pytest.mark.stores("sqlite", "postgres")
def test_new_delivery_waits_for_those_of_release_0_1(project, url, use_release_0_1):
    def run_python(code):
        result = project.run_python("-c", f"from archive import *\n{code}")
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    project.use_store(url)
    project.write_file("archive.py", SOURCE)
    with use_release_0_1():
        # The queue takes one delivery, and the others wait in its overflow queue.
        run_python(
            "documents.publish_many(('created', number) for number in range(3))\n"
            "app.drain(queues=['none'])"
        )
    assert project.run_sendoff("migrate").returncode == 0
    assert run_python("documents.publish('changed', 3); app.drain(queues=['changed'])") == []
    assert run_python("app.drain()") == ["0", "1", "2", "3"]
