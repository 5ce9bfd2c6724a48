"""`manage.py sendoff ...` runs Sendoff's commands on the project's App and database."""

import os
from argparse import REMAINDER, ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

from django.conf import settings
from django.core.management.base import BaseCommand, CommandError

from sendoff.cli.main import main
from sendoff.contrib.django.project import app_state
from sendoff.errors import Error

APP_PATH = "sendoff.contrib.django:app"
URL_VARIABLE = "SENDOFF_URL"


class Command(BaseCommand):
    """Forwards its arguments to the `sendoff` CLI."""

    help = "Run a worker, or inspect and change jobs."
    # Only a worker runs the project's code, and other commands must work when that is broken.
    requires_system_checks = ()

    @override
    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("arguments", nargs=REMAINDER)

    @override
    def run_from_argv(self, argv: list[str]) -> None:
        # Django has already applied these two options. The rest, even --help, are Sendoff's.
        django_parser = ArgumentParser(add_help=False, allow_abbrev=False)
        django_parser.add_argument("--settings")
        django_parser.add_argument("--pythonpath")
        super().run_from_argv([*argv[:2], "--", *django_parser.parse_known_args(argv[2:])[1]])

    @override
    def handle(self, *args: Any, arguments: list[str], **options: Any) -> None:
        arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
        match arguments:
            case ["worker", *rest]:
                self.check()
                main(["worker", APP_PATH, *rest])
            case ["systemd", *rest] if "--help" not in rest:
                main(["systemd", APP_PATH, *rest])
                print(f"\n[Service]\nEnvironment=DJANGO_SETTINGS_MODULE={settings.SETTINGS_MODULE}")
            case ["enqueue" | "routes" as name, *rest] if not _has_store_option(rest):
                main([name, "--app", APP_PATH, *rest])
            case _:
                with _use_project_store():
                    main(arguments)


def _has_store_option(arguments: list[str]) -> bool:
    return any(argument.startswith(("--url", "--app")) for argument in arguments)


@contextmanager
def _use_project_store() -> Iterator[None]:
    previous_url = os.environ.get(URL_VARIABLE)
    try:
        os.environ[URL_VARIABLE] = app_state.store_url.url
    except Error as error:
        raise CommandError(error) from None
    try:
        yield
    finally:
        del os.environ[URL_VARIABLE]
        if previous_url is not None:
            os.environ[URL_VARIABLE] = previous_url
