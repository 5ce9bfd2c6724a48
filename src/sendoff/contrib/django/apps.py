"""The AppConfig of `sendoff.contrib.django`: schema migration and system checks."""

from contextlib import closing
from typing import Any, override

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.core.signals import setting_changed
from django.db.models.signals import post_migrate

from sendoff.contrib.django.database import is_test_run
from sendoff.contrib.django.project import app_state
from sendoff.errors import ConfigurationError


class SendoffConfig(AppConfig):
    """Migrates the store after `manage.py migrate`, and registers the system checks."""

    name = "sendoff.contrib.django"
    label = "sendoff"

    @override
    def ready(self) -> None:
        post_migrate.connect(_migrate_store, sender=self)
        setting_changed.connect(_reload_changed_setting)
        checks.register(_check_database)
        checks.register(_check_backend)


def _migrate_store(*, using: str, **signal_arguments: Any) -> None:
    if using != app_state.database.alias:
        return
    app_state.reset_connections()
    if not (is_test_run() or app_state.database.is_in_memory):
        # A separate connection also switches SQLite to WAL mode, while the file is not in use.
        with closing(app_state.store_url.open_store()) as store:
            store.migrate().check_compatible(store.display_name)
        return
    app_state.import_task_modules()
    store = app_state.database_producer.store
    store.migrate()
    # `flush` sends the same signal, with no plan, after each TransactionTestCase.
    if "plan" not in signal_arguments and is_test_run():
        store.reset_for_test()
    store.prepare()


def _reload_changed_setting(*, setting: str, **_: Any) -> None:
    if setting == "TASKS":
        app_state.reload_task_options()


def _check_backend(**_: Any) -> list[checks.CheckMessage]:
    if settings.is_overridden("TASKS"):
        return []
    message = "TASKS is not set, so Django runs each task immediately, in the enqueuing thread."
    hint = 'Add TASKS = {"default": {"BACKEND": "sendoff.contrib.django.Backend"}}.'
    return [checks.Warning(message, hint, id="sendoff.W002")]


def _check_database(**_: Any) -> list[checks.CheckMessage]:
    try:
        backend = app_state.store_url.backend
    except ConfigurationError as error:
        return [checks.Error(str(error), id="sendoff.E003")]
    mode = app_state.database.settings["OPTIONS"].get("transaction_mode") or "DEFERRED"
    if backend == "sqlite" and mode.upper() == "DEFERRED":
        message = (
            'A transaction that reads before it writes fails with "database is locked" '
            "if a worker has written meanwhile."
        )
        hint = (
            'Add "OPTIONS": {"transaction_mode": "IMMEDIATE"} '
            f'to DATABASES["{app_state.database.alias}"].'
        )
        return [checks.Warning(message, hint, id="sendoff.W001")]
    return []
