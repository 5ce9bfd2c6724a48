"""Runs scripts in separate processes, against a small application."""

import pytest

SHOP = """
    import sendoff

    app = sendoff.App()

    @app.task
    def record(text: str):
        with open("records", "a") as records:
            print(text, file=records)
"""


@pytest.fixture
def shop(project, url):
    """A project on the store, with a task that appends its argument to the file `records`."""
    project.use_store(url)
    project.write_file("shop.py", SHOP)
    return project


def run_script(project, source):
    """Run a script that must succeed, and return its output."""
    result = project.run_python(project.write_file("script.py", source))
    assert result.returncode == 0, result.stderr
    return result.stdout


def drain_shop(project):
    """Drain the `shop` project, and return the sorted values that its jobs recorded."""
    run_script(project, "import shop; shop.app.drain()")
    return sorted(project.read_lines("records"))
