"""Django is set up once in this process, and each test points it at a database of its own."""

import shutil
from pathlib import Path

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connections

from tests.django_project.settings import TASKS, build_database_settings

settings.configure(
    INSTALLED_APPS=["sendoff.contrib.django", f"{__package__}.library"],
    DATABASES={"default": build_database_settings("sqlite:///:memory:")},
    TASKS=TASKS,
    LOGGING_CONFIG=None,
)
django.setup()


@pytest.fixture
def app(url):
    """The project's App, on a migrated database."""
    from sendoff.contrib.django import app
    from tests.django_project.library import tasks

    # In place, as Django's test runner does it.
    connections.settings["default"].clear()
    connections.settings["default"] |= connections.configure_settings(
        {"default": build_database_settings(url)}
    )["default"]
    connections["default"] = connections.create_connection("default")
    call_command("migrate", run_syncdb=True, verbosity=0)
    yield app
    connections.close_all()
    registry = app._state.registry
    for state in (
        tasks.calls,
        registry.queue_configs,
        registry.concurrency,
        registry.schedules,
        registry.hooks,
    ):
        state.clear()


@pytest.fixture
def manage(project, url):
    """Copies the project to a directory, and runs its manage.py from another directory."""
    shutil.copytree(Path(__file__).with_name("library"), project.directory / "site" / "library")
    project.write_file(
        "site/settings.py",
        f"""
        INSTALLED_APPS = ["sendoff.contrib.django", "library"]
        DATABASES = {{"default": {build_database_settings(url)}}}
        TASKS = {TASKS}
        SECRET_KEY = "none"
        """,
    )
    script = project.write_file(
        "site/manage.py",
        """
        from django.core.management import execute_from_command_line

        if __name__ == "__main__":
            execute_from_command_line()
        """,
    )

    def manage(*arguments, status=0, settings="settings"):
        process = project.run_python(script, *arguments, f"--settings={settings}")
        assert process.returncode == status, process.stdout + process.stderr
        return process.stdout + process.stderr

    return manage
